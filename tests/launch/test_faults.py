"""The fault table of docs/jobs.md, on real processes.

The limits are the stated times. They bound a hang; they are no speed targets.
"""

import os
import signal
import time

import pytest

from support import H100, SMALL, wait_for

pytestmark = pytest.mark.ranks

# Rank 1 goes wrong while rank 0 waits for it in a collective. Each has a child of its own.
SCRIPT = """
import ctypes, os, signal, subprocess, sys, time
subprocess.Popen(["sleep", "600"])
def fault():
    open("fault", "w").close()
    exec(sys.argv[2])
if sys.argv[1] == "before" and os.environ["JAXRIG_RANK"] == "1":
    fault()
import jax
from jax.experimental.multihost_utils import sync_global_devices
sync_global_devices("first")
print("running")
if jax.process_index() == 1:
    fault()
sync_global_devices("second")
"""


@pytest.mark.parametrize(
    ("when", "fault", "setting", "code", "seconds", "cause"),
    [
        ("after", "raise KeyError('boom')", "", 1, 5, "rank 1 raised KeyError"),
        ("after", "sys.exit(7)", "", 7, 5, "rank 1 exited with code 7"),
        ("after", "ctypes.string_at(0)", "", 139, 5, "rank 1 was killed by SIGSEGV"),
        ("after", "os.kill(os.getpid(), 9)", "", 137, 5, "rank 1 was killed by SIGKILL"),
        (
            "after",
            "os.kill(os.getpid(), signal.SIGSTOP)",
            "stall",
            124,
            10,
            "rank 1 has been frozen",
        ),
        ("after", "time.sleep(600)", "stall", 124, 10, "made no progress for 5 s"),
        ("after", "sys.exit(0)", "exit", 124, 10, "rank 1 exited early with code 0"),
        ("after", "os._exit(0)", "", 1, 5, "rank 1 exited early"),
        ("before", "time.sleep(600)", "join", 124, 15, "rank 1 never joined in 5 s"),
        ("before", "sys.exit(0)", "", 124, 10, "rank 1 exited with code 0 and never joined"),
    ],
)
def test_a_rank_goes_wrong(cli, when, fault, setting, code, seconds, cause):
    limit = [f"launch.{setting}_seconds=5"] if setting else []
    result = cli("run_dir=out", *limit, "--", cli.write("job.py", SCRIPT), when, fault)
    assert time.time() - (cli.folder / "fault").stat().st_mtime < seconds
    assert result.code == code
    assert cause in result.err.rpartition("\nerror: ")[2]
    assert cause in cli.read("out/summary.json")["error"]
    if code == 124:
        assert 'job.py", line' in (cli.folder / "out/rank-0.log").read_text()
    if "sleep" in fault or "SIGSTOP" in fault:
        assert "in fault" in (cli.folder / "out/rank-1.log").read_text()
    if "boom" in fault:
        assert result.err.endswith("KeyError: 'boom'\n")
    cli.assert_no_process_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_launcher_gets_a_signal(cli, number):
    job = cli.start("--", cli.write("job.py", SCRIPT), "after", "time.sleep(600)")
    job.wait_to_print("running", times=2).process.send_signal(number)
    result = job.finish(seconds=5)
    if number != signal.SIGKILL:
        assert (result.code, number.name in result.err) == (128 + number, True)
    cli.assert_no_process_left()


def test_ranks_that_ignore_sigterm_are_killed_after_the_grace(cli):
    code = "from signal import *; signal(SIGTERM, SIG_IGN); print('running'); pause()"
    job = cli.start("launch.stop_seconds=1", "--", cli.write("job.py", code))
    job.wait_to_print("running", times=2).process.terminate()
    assert job.finish(seconds=6).code == 143
    cli.assert_no_process_left()


def test_a_quiet_but_busy_script_is_not_a_stall(cli):
    code = "import time\nfor _ in range(12): time.sleep(0.4)"
    cli("launch.stall_seconds=3", "launch.processes=1", "--", cli.write("job.py", code)).ok()


def test_an_unwritable_output_folder(cli):
    cli("run_dir=/proc/jaxrig").refused("/proc/jaxrig", "run_dir")
    cli.assert_no_process_left()


def test_a_full_output_folder(cli):
    (cli.folder / "out").mkdir()
    (cli.folder / "out/rank-1.log").symlink_to("/dev/full")
    job = cli.start("run_dir=out", "--", cli.write("job.py", SCRIPT), "after", "time.sleep(600)")
    result = job.wait_to_print("[rank 1]").finish(seconds=5)
    assert result.code == 1
    assert "No space left on device\nremedy: free space" in result.err
    cli.assert_no_process_left()


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate", "train.batch_per_device"),
        ("NCCL operation ncclGroupEnd() failed: unhandled system error", "nccl=no_p2p"),
        ("NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
    ],
)
def test_a_common_failure_ends_with_its_remedy(cli, message, remedy):
    result = cli("--", cli.write("job.py", f"raise RuntimeError({message!r})"))
    assert remedy in result.err.splitlines()[-1]


@pytest.mark.compiler
def test_a_rank_without_the_planned_gpu_never_trains_on_cpu(cli, host):
    result = cli(*SMALL, "run_dir=out", **host(H100))
    assert result.code != 0
    assert "was planned" in result.err or "Unable to initialize backend" in result.err
    assert not (cli.folder / "out/metrics.jsonl").exists()


@pytest.mark.compiler
def test_ranks_share_one_gpu_list_and_are_bound_near_their_gpu(cli, host):
    code = """
        import os
        print(os.environ["CUDA_VISIBLE_DEVICES"].count("GPU-"), os.sched_getaffinity(0))
    """
    out = cli("--", cli.write("job.py", code), **host(H100, H100, affinity=1)).ok().out
    allowed = os.sched_getaffinity(0)
    assert sorted(out.splitlines()) == [f"[rank {i}] 2 {allowed & {i} or allowed}" for i in (0, 1)]


def test_a_gigabyte_of_output_does_not_grow_the_launcher(cli):
    code = r"""
    import os, sys, time
    def step(name):
        print("\n" + name, file=sys.stderr)
        while not os.path.exists(name):
            time.sleep(0.02)
    step("before")
    for chunk in [b"\xff\xfe" * 2**19] * 512 + [(b"x" * 127 + b"\n") * 2**13] * 512:
        sys.stdout.buffer.write(chunk)
    step("after")
    """
    words = ("run_dir=out", "launch.processes=1", "--", cli.write("job.py", code))
    job = cli.start(*words, under=["sh", "-c", 'exec "$@" >/dev/null', "sh"])
    peaks = []
    for name in ("before", "after"):
        job.wait_to_print(name)
        with open(f"/proc/{job.process.pid}/status") as status:
            peaks.append(next(int(line.split()[1]) for line in status if "VmHWM" in line))
        cli.write(name, "")
    job.finish().ok()
    log = cli.folder / "out/rank-0.log"
    assert wait_for(lambda: log.stat().st_size) >= 2**30
    log.unlink()
    assert peaks[1] - peaks[0] < 10 * 1024  # KiB
