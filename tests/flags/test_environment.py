import itertools
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest

from jaxrig.config import groups
from jaxrig.config.compose import compose
from jaxrig.config.overrides import parse
from jaxrig.flags import check, installed
from jaxrig.util.errors import UsageError
from support import job_on

SCHEDULER = "xla_gpu_enable_latency_hiding_scheduler"
GATHER = "xla_gpu_all_gather_combine_threshold_bytes"
PIPELINE = "xla_gpu_pipeline_all_gather"
OPTIONS = groups.options("xla", groups.packaged_dir())


pytestmark = [pytest.mark.processes, pytest.mark.every_jax]  # XLA's parser is asked in a child


@cache
def composed(words, generation):
    return compose(parse(words.split()), generation, None)


def settled(config, hosts=1, **environ):
    return job_on(config, 8 * hosts, hosts, nvlink=True, **environ).environment


def resolve(words="xla=none", generation="hopper", **environ):
    return settled(composed(words, generation), **environ)


def with_options(generation, *names):
    """As `xla=[names]` composes it, but from one composition of them all."""
    config = composed(f"xla=[{','.join(OPTIONS)}]", generation)
    options = {name: config.xla.options[name] for name in names}
    return replace(config, xla=replace(config.xla, options=options))


def pipelining(environment):
    """Under whichever name the installed XLA has for it."""
    flags = environment.flag_values
    return flags.get(PIPELINE) or {"true": "on", "false": "off"}[flags[check.OLDER_NAMES[PIPELINE]]]


def xla_accepts(text):
    code = "from jaxlib import xla_client; xla_client.CompileOptions()"
    environ = os.environ | {"XLA_FLAGS": text}
    return (
        subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True).returncode
        == 0
    )


def test_precedence_is_flag_by_flag():
    own = {
        "XLA_FLAGS": f"--{GATHER}=1 --{SCHEDULER}=false",
        "NCCL_DEBUG": "INFO",
        "NCCL_PROTO": "LL",
    }
    merged = resolve(
        f"xla=pipelined ++xla.flags.{GATHER}=2 ++env.NCCL_PROTO=SIMPLE,LL", "ampere", **own
    )
    assert (merged.flag_values[GATHER], merged.flag_values[SCHEDULER]) == ("2", "false")
    assert pipelining(merged) == "on"
    assert merged.values().items() >= {"NCCL_DEBUG": "INFO", "NCCL_PROTO": "SIMPLE,LL"}.items()
    origins = merged.origins()
    assert origins[GATHER] == "the command line"
    assert origins[SCHEDULER] == "XLA_FLAGS in your environment"
    assert origins["NCCL_LL_BUFFSIZE"].startswith("nccl=auto")


def test_the_last_of_combined_options_wins():
    assert resolve("xla=[triton,cublas]").flag_values["xla_gpu_enable_triton_gemm"] == "false"
    assert resolve("xla=[cublas,triton]").flag_values["xla_gpu_enable_triton_gemm"] == "true"


def test_none_drops_the_gpu_groups_tuning():
    assert resolve("xla=cublas", "ampere").origins()[SCHEDULER] == "gpu=ampere"
    assert resolve("xla=none", "ampere").flags == {}


def test_a_baked_value_is_not_the_users_until_it_is_changed():
    baked = {"XLA_FLAGS": f"--{SCHEDULER}=true", "NCCL_LL_BUFFSIZE": "-2"}
    image = baked | {f"JAXRIG_BAKED_{name}": value for name, value in baked.items()}
    assert resolve("xla=none nccl=none", **image).applied_to(image) == {"XLA_FLAGS": ""}
    changed = resolve("xla=none nccl=none", **image | {"NCCL_LL_BUFFSIZE": "4096"})
    assert changed.variable_values == {"NCCL_LL_BUFFSIZE": "4096"}


def test_only_one_memory_variable_reaches_the_ranks():
    own = {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".6"}
    environ = resolve("xla=toolbox", **own).applied_to(own)
    assert [(k, v) for k, v in environ.items() if "FRACTION" in k] == [
        ("XLA_CLIENT_MEM_FRACTION", ".6")
    ]


def test_old_names_and_slips_come_out_as_xla_accepts_them():
    retired = ("simplify_all_fp_conversions", "enable_dot_strength_reduction")
    retired += ("deterministic_reductions", "enable_triton_softmax_fusion")
    words = [
        f"--{SCHEDULER}=no --{GATHER}=1.5GB --xla_gpu_all_reduce_combine_threshold_bytes=1e9",
        "--xla_gpu_cuda_graph_level=0 --xla_gpu_graph_level=2",
        "--xla_gpu_enable_async_all_gather=false --xla_gpu_enable_async_all_reduce=false",
        *(f"--xla_gpu_{name}" for name in retired),
    ]
    merged = resolve(XLA_FLAGS=" ".join(words))
    assert merged.flag_values == {
        SCHEDULER: "false",
        GATHER: "1610612736",
        "xla_gpu_all_reduce_combine_threshold_bytes": "1000000000",
        "xla_gpu_enable_command_buffer": "",
        "xla_gpu_disable_async_collectives": "ALLGATHER,ALLREDUCE",
    }
    for mention in ("as false", "as 1610612736", "cuda_graph_level is an old name", *retired):
        assert mention in " ".join(merged.notes)
    assert "dropped xla_gpu_graph_level, which XLA has retired" in " ".join(merged.notes)
    assert xla_accepts(merged.values()["XLA_FLAGS"])


def test_a_retired_flag_stays_for_as_long_as_xla_knows_it():
    name = "xla_gpu_enable_llvm_module_compilation_parallelism"  # jax 0.10.2 has it, and 0.11.2 not
    merged = resolve(XLA_FLAGS=f"--{name}")
    if xla_accepts(f"--{name}"):
        assert (merged.flag_values, merged.notes) == ({name: "true"}, ())
    else:
        assert merged.flag_values == {}
        assert f"dropped {name}" in merged.notes[0]


def test_what_xla_accepts_gets_no_note():
    merged = resolve(XLA_FLAGS=f"--{SCHEDULER}=True --xla_dump_hlo_as_text --xla_dump_to='a \"b\"'")
    assert list(merged.flag_values.values()) == ["true", "true", 'a "b"']
    assert merged.notes == ()
    assert xla_accepts(merged.values()["XLA_FLAGS"])


def test_a_list_flag_says_which_entries_it_drops():
    passes = "--xla_disable_hlo_passes"
    (note,) = resolve("xla=maxtext", XLA_FLAGS=f"{passes}=algsimp").notes
    assert "drops rematerialization (xla=maxtext)" in note
    assert resolve("xla=maxtext", XLA_FLAGS=f"{passes}=algsimp,rematerialization").notes == ()
    (note,) = resolve(XLA_FLAGS=f"{passes}=cse,algsimp {passes}=algsimp").notes
    assert "drops cse " in note


def test_a_precisions_flags_beat_the_options_and_stay_out_of_presets():
    gemm = "xla_gpu_enable_triton_gemm"
    assert resolve("xla=none precision=fp8").origins()[gemm] == "precision=fp8"
    merged = resolve("xla=[triton,overlap] precision=fp8")
    assert merged.flag_values[gemm] == "false"
    assert gemm not in merged.for_preset()["flags"]
    assert SCHEDULER in merged.for_preset()["flags"]
    own = resolve("xla=none precision=fp8", XLA_FLAGS=f"--{gemm}=true")
    assert own.flag_values[gemm] == "true"
    assert resolve("xla=none precision=fp8", "cpu").flags == {}


@pytest.mark.parametrize(
    "text",
    [
        "--xla_gpu_enable_pipelined_collectives=false",
        "--xla_gpu_enable_pipelined_all_gather=false",
        "--xla_gpu_pipeline_all_gather=false",
        "--xla_gpu_pipeline_all_gather=off --xla_gpu_enable_pipelined_collectives=true",
    ],
)
def test_any_spelling_of_a_flag_overrides_the_presets(text):
    merged = resolve("xla=pipelined", XLA_FLAGS=text)
    assert pipelining(merged) == "off"
    assert len(merged.flags) == len(resolve("xla=pipelined").flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--xla_gpu_enable_triton_gem=true", "closest: xla_gpu_enable_triton_gemm\n"),
        ("--enable_latency_hiding_scheduler=true", f"closest: {SCHEDULER}"),
        ("--xla_tpu_enable_data_parallel_all_reduce_opt=true", "TPU"),
        (f"--{SCHEDULER}=maybe", "'maybe'"),
        (f"--{GATHER}", "no value"),
    ],
)
def test_the_rest_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        resolve(XLA_FLAGS=text)


def test_every_option_is_accepted_unrepaired_on_every_generation():
    merged = []
    for generation in groups.options("gpu", groups.packaged_dir()):
        merged.append(settled(with_options(generation, *OPTIONS)))
        merged += [settled(with_options(generation, option)) for option in OPTIONS]
        merged.append(settled(with_options(generation, "auto"), hosts=2))
    assert [note for environment in merged for note in environment.notes] == []
    texts = [text for environment in merged if (text := environment.values()["XLA_FLAGS"])]
    assert set(installed.ask(texts).values()) == {installed.ACCEPTED}


def test_any_two_options_combine():
    alone = {option: settled(with_options("hopper", option)).flag_values for option in OPTIONS}
    for first, second in itertools.combinations(OPTIONS, 2):
        both = settled(with_options("hopper", first, second))
        assert both.flag_values == alone[first] | alone[second]


@pytest.mark.ranks
def test_jax_accepts_the_variables_of_the_options():
    environ = os.environ | resolve("xla=[o1,pgle]").values()
    code = "import jax; print(jax.config.jax_optimization_level, jax.config.jax_enable_pgle)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environ).split() == [
        b"O1",
        b"True",
    ]
