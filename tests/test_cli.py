import subprocess
import sys

import pytest

from jaxrig.cli import interpret
from support import H100


@pytest.mark.parametrize(
    ("words", "mentions"),
    [
        ("benhc", "bench"),
        ("train.py", "jaxrig run -- train.py"),
        ("-- missing.py", "missing.py"),
        ("--", "no script"),
        ("--xla_gpu_triton_gemm_any=true", "++xla.flags.xla_gpu_triton_gemm_any"),
        ("xla=pipelind", "closest: pipelined"),
        ("xla=none,pipelined", "sweep"),
        ("train.step=5", "closest: train.steps"),
        ("steps=5", "train.steps"),
        ("++train.step=5", "closest: steps"),
        ("train.steps=many", "whole number"),
        ("train.steps=0", "1 or more"),
        ("train.learning_rate=nan", "learning_rate"),
        ("train.steps=(", "cannot read"),
        ("launch.mode=per_host", "per_node"),
        ("launch.nodes=2", "launch.node_rank"),
        ("launch.nodes=2 launch.node_rank=1", "launch.coordinator"),
        ("launch.processes=3 parallel=fsdp", "one of 1"),
        ("data.path=nowhere", "nowhere"),
        ("model.attention=cudnn", "gpu=cpu"),
        ("plan target.gpu=h1000", "closest: h100"),
        ("plan target.gpu=h100 target.count=12", "hosts"),
        ("bench bench.trials=1", "2 or more"),
        ("tune tune.name=auto", "built-in"),
    ],
)
def test_bad_input_exits_2_before_any_rank_starts(cli, words, mentions):
    cli(*words.split()).refused(mentions)
    assert not list(cli.folder.glob("outputs/*/rank-*"))


def test_the_command_line_overrides_jaxrig_args():
    invocation = interpret(["train.steps=2"], "bench train.steps=1 'data.path=my data'")
    assert invocation.command == "bench"
    assert [str(o) for o in invocation.overrides] == ["data.path=my data", "train.steps=2"]


def test_export_lines_keep_values_as_text(cli):
    value = "a b'c\"$(touch hit)`touch hit`${x}"
    lines = cli("env", "--export", f"++env.NOTE={value}").ok().out
    shell = subprocess.run(
        ["sh", "-c", f'{lines}\nprintf %s "$NOTE"'], cwd=cli.folder, capture_output=True, text=True
    )
    assert shell.stdout == value
    assert not (cli.folder / "hit").exists()


def test_env_lists_each_value_with_its_origin(cli, host):
    out = cli("env", "xla=overlap", NCCL_DEBUG="INFO", **host(H100, H100)).ok().out
    lines = {line.split()[0]: line for line in out.splitlines() if line.startswith("  ")}
    assert lines["--xla_gpu_enable_latency_hiding_scheduler=true"].endswith("xla=overlap")
    assert lines["NCCL_DEBUG=INFO"].endswith("your environment")


def test_the_parent_never_imports_jax(cli):
    code = """
import sys
from jaxrig.cli import main
from jaxrig.commands import bench, doctor, env, plan, run, tune
from jaxrig.workload import preflight
assert main(["env", "xla=pipelined"]) == 0
assert not {"jax", "jaxlib"} & set(sys.modules)
"""
    cli.spawn([sys.executable, "-c", code]).finish().ok()
