"""A stop signal that reaches one rank, and not its launcher, stops the job all the same."""

import os
import signal
from pathlib import Path

import pytest

from support import EXAMPLE, free_port, losses, wait_for

ENDLESS = ("run_dir=out", "launch.restarts=1")
SLEEPS = "import time\nprint('running')\nwhile True: time.sleep(0.05)"


def signal_rank(cli, rank, number):
    for pid in cli.processes():
        if f"JAXRIG_RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            os.kill(pid, number)


def assert_stopped(cli, job, number):
    result = job.finish(60)
    summary = cli.read("out/summary.json")
    assert (result.code, summary["status"], summary["restarts"]) == (128 + number, "stopped", 0)
    return summary


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_workload_saves_its_step(cli, ranks, number):
    words = (EXAMPLE, "train.steps=999999", "checkpoint.dir=out", "checkpoint.every=999999")
    job = cli.start(*ENDLESS, *words, f"launch.processes={ranks}")
    wait_for(lambda: len(losses(cli.folder / "out")) > 3)
    signal_rank(cli, ranks - 1, number)
    step = assert_stopped(cli, job, number)["last_step"]
    assert (cli.folder / f"out/{step}/_CHECKPOINT_METADATA").exists()


@pytest.mark.ranks
def test_a_script_that_leaves_on_the_preemption_notice(cli):
    code = """
        import itertools, time
        from jax.experimental.multihost_utils import reached_preemption_sync_point
        for step in itertools.count():
            if reached_preemption_sync_point(step):
                break
            print("running")
            time.sleep(0.02)
        import jax
        jax.distributed.shutdown()
    """
    job = cli.start(*ENDLESS, "launch.processes=1", "--", cli.write("job.py", code))
    job.wait_to_print("running", times=3)
    signal_rank(cli, 0, signal.SIGTERM)
    assert_stopped(cli, job, signal.SIGTERM)


@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_rank_that_dies_of_it_stops_every_host(cli, number):
    words = (*ENDLESS, "launch.nodes=2", f"launch.coordinator=127.0.0.1:{free_port()}")
    words += ("launch.processes=1", "launch.mode=per_gpu", "--", cli.write("job.py", SLEEPS))
    jobs = [cli.start(f"launch.node_rank={node}", *words) for node in (0, 1)]
    for job in jobs:
        job.wait_to_print("running")
    signal_rank(cli, 1, number)
    for job in jobs:
        assert_stopped(cli, job, number)


@pytest.mark.processes
@pytest.mark.parametrize("code", [0, 143])
def test_a_script_that_leaves_from_its_own_handler(cli, code):
    handler = f"import signal\nsignal.signal(signal.SIGTERM, lambda *_: exit({code}))\n"
    job = cli.start(*ENDLESS, "launch.processes=1", "--", cli.write("job.py", handler + SLEEPS))
    job.wait_to_print("running")
    signal_rank(cli, 0, signal.SIGTERM)
    assert_stopped(cli, job, signal.SIGTERM)
