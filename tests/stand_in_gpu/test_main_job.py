"""`jaxrig run` with no other word, on the stand-in driver, and `plan` held against what it did."""

import collections
import re

import pytest

from support import H100, stand_in

pytestmark = [pytest.mark.stand_in, pytest.mark.slow]
STEPS = 200
# All that a good run may say. The warning is of the tests' own machine.
CLEAN = re.compile(
    r"warning: only \d+ CPU cores? for .*|\d x NVIDIA H100 .*: llama_1b .*, bf16, .*"
    r"|compiled in .*|step \d+/200 .*|results: .*"
)
NCCL_NAMES = {"ncclAllGather": "all-gather", "ncclReduceScatter": "reduce-scatter"}
NCCL_NAMES["ncclAllReduce"] = "all-reduce"


def planned(cli, count, *words):
    return cli("plan", "--json", "target.gpu=h100", f"target.count={count}", *words).json()["arms"][
        -1
    ]


def live_traffic(calls):
    """The bytes of each kind of collective, by its larger side."""
    traffic = collections.Counter()
    for name, *details in calls:
        if name in NCCL_NAMES:
            size, _, ranks, _ = details
            traffic[NCCL_NAMES[name]] += int(size) * (1 if name == "ncclAllReduce" else int(ranks))
    return traffic


@pytest.mark.parametrize("count", [1, 2])
def test_the_main_job_runs_twice_and_as_planned(cli, gpus, count):
    environ = gpus(count, H100, log=cli.folder) | {"JAXRIG_CACHE_DIR": str(cli.folder / "cache")}
    kept = []
    for run_dir in ("cold", "warm"):
        result = cli(f"run_dir={run_dir}", **environ).ok()
        assert [line for line in result.err.splitlines() if not CLEAN.fullmatch(line)] == []
        summary = cli.read(f"{run_dir}/summary.json")
        assert (summary["platform"], summary["processes"]) == ("gpu", count)
        assert summary["last_step"] == STEPS
        kept.append({path.name for path in cli.folder.glob("cache/xla/jit_*")})
    assert kept[0] == kept[1]
    assert {name.partition("-")[0] for name in kept[0]} >= {"jit_step", "jit_init"}

    plan = planned(cli, count)
    assert (plan["attention"], plan["unroll"]) == ("cudnn", 20)
    assert plan["peak_bytes"] == pytest.approx(
        cli.read("cold/summary.json")["peak_bytes"], rel=0.01
    )
    calls = stand_in.calls(cli.folder, rank=count - 1)
    assert any(name == "cudnnBackendExecute" for name, *_ in calls)
    traffic = collections.Counter()
    for each in plan["collectives"]:
        traffic[each["kind"]] += each["bytes"] * each["times"] * 2 * STEPS
    assert live_traffic(calls) == pytest.approx(traffic, rel=0.01)


def test_the_peak_of_a_scanned_fp8_step_is_as_planned(cli, gpus):
    words = ("precision=fp8", "model.unroll=1", "train.accumulate=2")
    cli(*words, "launch.mode=per_node", "train.steps=4", "run_dir=out", **gpus(2, H100)).ok()
    plan = planned(cli, 2, *words)
    assert plan["matmul_flops_by_precision"]["fp8"] > 0
    assert plan["peak_bytes"] == pytest.approx(cli.read("out/summary.json")["peak_bytes"], rel=0.01)
