"""`jaxrig run` with no other word, on the stand-in driver, and `plan` held against what it did."""

import collections
import re

import pytest

from support import H100, stand_in

pytestmark = [pytest.mark.stand_in, pytest.mark.slow]
STEPS = 200
SHORT = ("model=llama_150m", "train.batch_per_device=2", "train.steps=4")
# All that a good run may say. The warning is of the tests' own machine.
CLEAN = re.compile(
    r"warning: only \d+ CPU cores? for .*|\d x NVIDIA H100 .*: llama_(1b|150m) .*, bf16, .*"
    r"|compiled in .*|step \d+/\d+ .*|results: .*"
)
NCCL_NAMES = {"ncclAllGather": "all-gather", "ncclReduceScatter": "reduce-scatter"}
NCCL_NAMES["ncclAllReduce"] = "all-reduce"


def planned(cli, count, *words):
    target = ("target.gpu=h100", f"target.count={count}")
    return cli("plan", "--json", *target, *words).json()["arms"][-1]


def live_traffic(calls):
    """The bytes of each kind of collective, by its larger side."""
    traffic = collections.Counter()
    for name, *details in calls:
        if name in NCCL_NAMES:
            size, _, ranks, _ = details
            traffic[NCCL_NAMES[name]] += int(size) * (1 if name == "ncclAllReduce" else int(ranks))
    return traffic


def run_cleanly(cli, run_dir, *words, **environ):
    result = cli(*words, f"run_dir={run_dir}", **environ).ok()
    assert [line for line in result.err.splitlines() if not CLEAN.fullmatch(line)] == []
    return cli.read(f"{run_dir}/summary.json")


def test_the_main_job_runs_on_two_gpus_as_planned(cli, no_ranks, gpus):
    summary = run_cleanly(cli, "out", **gpus(2, H100, log=cli.folder))
    assert summary.items() >= {"platform": "gpu", "processes": 2, "last_step": STEPS}.items()
    assert cli.read("out/environment.json")["env"]["JAX_COMPILATION_CACHE_DIR"]

    plan = planned(no_ranks, 2)
    assert (plan["attention"], plan["unroll"]) == ("cudnn", 20)
    assert plan["peak_bytes"] == pytest.approx(summary["peak_bytes"], rel=0.01)
    calls = stand_in.calls(cli.folder, rank=1)
    assert any(name == "cudnnBackendExecute" for name, *_ in calls)
    traffic = collections.Counter()
    for each in plan["collectives"]:
        traffic[each["kind"]] += each["bytes"] * each["times"] * STEPS
    assert live_traffic(calls) == pytest.approx(traffic, rel=0.01)


def test_a_job_on_one_gpu_compiles_only_once_and_runs_as_planned(cli, no_ranks, gpus):
    words = (*SHORT, "model.layers=1")
    environ = gpus(1, log=cli.folder) | {"JAXRIG_CACHE_DIR": str(cli.folder / "cache")}
    kept = []
    for run_dir in ("cold", "warm"):
        summary = run_cleanly(cli, run_dir, *words, **environ)
        assert summary.items() >= {"platform": "gpu", "processes": 1, "last_step": 4}.items()
        kept.append({path.name for path in cli.folder.glob("cache/xla/jit_*")})
    assert kept[0] == kept[1]
    assert {name.partition("-")[0] for name in kept[0]} >= {"jit_step", "jit_init"}
    plan = planned(no_ranks, 1, *words)
    assert plan["peak_bytes"] == pytest.approx(summary["peak_bytes"], rel=0.01)
    calls = stand_in.calls(cli.folder, rank=0)
    assert any(name == "cudnnBackendExecute" for name, *_ in calls)
    assert (live_traffic(calls), plan["collectives"]) == ({}, [])


def test_the_peak_of_a_scanned_fp8_step_is_as_planned(cli, no_ranks, gpus):
    words = (*SHORT, "model.layers=4", "precision=fp8", "model.unroll=1", "train.accumulate=2")
    cli(*words, "launch.mode=per_node", "run_dir=out", **gpus(2)).ok()
    plan = planned(no_ranks, 2, *words)
    assert plan["matmul_flops_by_precision"]["fp8"] > 0
    assert plan["peak_bytes"] == pytest.approx(cli.read("out/summary.json")["peak_bytes"], rel=0.01)
