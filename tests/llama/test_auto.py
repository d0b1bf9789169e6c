"""What xla=auto chooses for a GPU, model and layout."""

import pytest

from jaxrig.config import presets
from jaxrig.config.compose import compose
from jaxrig.config.layout import Devices
from jaxrig.config.overrides import parse
from jaxrig.config.sizing import Sizing
from jaxrig.llama.sizing import LlamaSizing
from jaxrig.util.errors import UsageError
from support import config_of, job_on

FRACTION = "XLA_CLIENT_MEM_FRACTION"


def settled(*words, generation="hopper", gib=80, devices=8, **more):
    config = compose(parse(words), generation, gib * 2**30)
    job = job_on(config, devices, max(devices // 8, 1), gib, **more)
    return job.config, job.environment


def chosen(*words, **machine):
    config, environment = settled(*words, **machine)
    pipelined = any("pipeline" in name for name in environment.flags)
    return config.model.unroll, pipelined, environment.variable_values.get(FRACTION)


@pytest.mark.parametrize(
    ("words", "machine", "expected"),
    [
        ("model=llama2_7b", {}, (32, False, None)),
        ("model=llama3_8b", {}, (32, False, "0.9")),
        ("model=llama3_8b", {FRACTION: "0.75"}, (1, True, "0.75")),
        (f"model=llama3_8b ++env.{FRACTION}=0.75", {}, (1, True, "0.75")),
        ("model=llama2_7b", {"gib": 40}, (1, True, "0.9")),
        ("model=llama3_70b", {"devices": 128}, (1, True, "0.9")),
        ("model=llama2_7b model.unroll=2", {}, (2, True, None)),
        ("model=llama2_7b model.remat=full", {}, (1, True, None)),
        ("model=llama2_7b xla=none", {}, (1, False, None)),
        ("model=llama2_7b xla=pipelined", {}, (1, True, None)),
        ("model=llama_1b", {"devices": 1}, (20, False, None)),
        ("model=llama3_8b", {"script": True}, (None, False, None)),
    ],
)
def test_layers_are_unrolled_where_they_fit_and_pipelined_elsewhere(words, machine, expected):
    assert chosen(*words.split(), **machine) == expected


def test_a_tuned_preset_keeps_the_unrolling(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRIG_PRESETS", str(tmp_path))
    presets.write(presets.path_for("mine"), unroll=True, flags={})
    assert chosen("model=llama2_7b", "xla=mine")[0] == 32


@pytest.mark.parametrize(
    ("generation", "hosts", "combined"),
    [("ampere", 1, True), ("hopper", 1, False), ("hopper", 4, True)],
)
def test_where_unrolled_layers_travel_whole(generation, hosts, combined):
    flags = settled("model=llama2_7b", generation=generation, devices=8 * hosts)[1].flags
    assert ("xla_gpu_all_gather_combine_threshold_bytes" in flags) == combined


def test_a_global_batch_reaches_any_sizing_and_is_no_business_of_a_script():
    config = compose(parse(["train.global_batch=24"]), "cpu", None)
    assert Sizing().settle(config, Devices(count=2, per_host=2)).train.accumulate == 3
    assert settled("train.global_batch=7", script=True)[0].train.accumulate == 1


def test_a_model_that_does_not_fit_is_told_of_lora():
    def notes(gib, *words):
        config = config_of("model=llama3_8b", "train.seq_len=2048", *words, generation="ada")
        return LlamaSizing().describe(config, gib * 2**30).notes

    assert notes(24)[0].endswith("or lora.rank=16")
    assert notes(16)[0].endswith("or lora.rank=16 lora.base=int8")
    assert notes(24, "lora.rank=16", "model.remat=full") == ()


def test_fp8_on_an_a100_is_refused_for_our_model_and_is_nothing_to_a_script():
    with pytest.raises(UsageError, match="came with Ada, and this is ampere"):
        settled("precision=fp8", generation="ampere")
    assert settled("precision=fp8", generation="ampere", script=True)[0].precision.matmul == "fp8"


@pytest.mark.parametrize(("generation", "attention"), [("hopper", "cudnn"), ("ampere", "xla")])
def test_heads_of_256_are_fused_where_cudnn_takes_them(generation, attention):
    config = config_of("model=llama_1b", "model.head_dim=256", generation=generation)
    assert config.model.attention == attention
    notes = LlamaSizing().describe(config).notes
    assert any("not fused" in note for note in notes) == (attention == "xla")
