"""The fault table of docs/jobs.md, on real processes.

The limits are the stated times. They bound a hang; they are no speed targets.
"""

import signal
import sys
import time

import pytest

from support import RANKS, wait_for

pytestmark = pytest.mark.processes

# Rank 1 goes wrong while rank 0 waits for it. Each has a child of its own.
FAULT = """
import ctypes, os, signal, subprocess, sys, time
subprocess.Popen(["sleep", "600"])
def fault():
    if os.environ["RANK"] == "1":
        open("fault", "w").close()
        exec(sys.argv[1])
"""
WITHOUT_JAX = FAULT + "print('running')\nfault()\ntime.sleep(600)"
BEFORE_JOINING = FAULT + "fault()\nimport jax"
IN_A_COLLECTIVE = (
    FAULT
    + """
from jax.experimental.multihost_utils import sync_global_devices
sync_global_devices("first")
print("running")
fault()
sync_global_devices("second")
"""
)
SCRIPTS = {"plain": WITHOUT_JAX, "joining": BEFORE_JOINING, "collective": IN_A_COLLECTIVE}


# It is woken to print its stack, and must then still be where it was.
STOP = "os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)"


PEER_DIED = "Terminating process because the JAX distributed service detected fatal errors."


def with_jax(*row):
    return pytest.param(*row, marks=pytest.mark.ranks)


@pytest.mark.parametrize(
    ("script", "fault", "setting", "code", "seconds", "cause"),
    [
        with_jax("collective", "raise KeyError('boom')", "", 1, 5, "rank 1 raised KeyError"),
        ("plain", "sys.exit(7)", "", 7, 5, "rank 1 exited with code 7"),
        ("plain", "ctypes.string_at(0)", "", 139, 5, "rank 1 was killed by SIGSEGV"),
        with_jax("collective", "os.kill(os.getpid(), 9)", "", 137, 5, "1 was killed by SIGKILL"),
        ("plain", STOP, "stall", 124, 7, "1 has been frozen"),
        ("plain", "time.sleep(600)", "stall", 124, 7, "made no progress for 2 s"),
        with_jax("collective", "sys.exit(0)", "exit", 124, 7, "rank 1 exited early with code 0"),
        with_jax("collective", "os._exit(0)", "", 1, 5, "rank 1 exited early"),
        with_jax("joining", "time.sleep(600)", "join", 124, 12, "rank 1 never joined in 2 s"),
        with_jax("joining", "sys.exit(0)", "", 124, 10, "1 exited with code 0 and never joined"),
    ],
)
def test_a_rank_goes_wrong(cli, script, fault, setting, code, seconds, cause):
    limit = [f"launch.{setting}_seconds=2"] if setting else []
    result = cli("run_dir=out", *limit, "--", cli.write("job.py", SCRIPTS[script]), fault)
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


@pytest.mark.parametrize(
    ("script", "number"),
    [("plain", signal.SIGINT), with_jax("collective", signal.SIGTERM), ("plain", signal.SIGKILL)],
)
def test_the_launcher_gets_a_signal(cli, script, number):
    job = cli.start("--", cli.write("job.py", SCRIPTS[script]), "time.sleep(600)")
    job.wait_to_print("running", times=2).process.send_signal(number)
    result = job.finish(seconds=5)
    if number != signal.SIGKILL:
        assert (result.code, number.name in result.err) == (128 + number, True)
    cli.assert_no_process_left()


# Process 1 of its namespace. The launcher dies in the worst place: its second rank has started,
# and the guardian has not heard of it. A bystander shows that the guardian kills nothing else.
KILLED_WHILE_STARTING = """
import os, subprocess, sys, time
assert os.getpid() == 1, "this test needs a PID namespace of its own"
LAUNCHER = '''
import os, sys
from jaxrig import cli
from jaxrig.launch.process import Guardian
guard, started = Guardian.guard, []
def guard_or_die(self, pid):
    started.append(pid)
    if len(started) == 2:
        for nonsense in ("1", "0", "", "-1", "01"):
            guard(self, nonsense)
        os.kill(os.getpid(), 9)
    guard(self, pid)
Guardian.guard = guard_or_die
cli.main(["launch.mode=per_gpu", "--", "job.py"])
'''
bystander = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(subprocess.run([sys.executable, "-c", LAUNCHER]).returncode)
def others():
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}
deadline = time.monotonic() + 5
while others() != {bystander.pid} and time.monotonic() < deadline:
    time.sleep(0.05)
print(others() == {bystander.pid})
"""


def test_a_launcher_killed_while_it_starts_its_ranks_leaves_none(cli):
    cli.write("job.py", "import time; time.sleep(600)")
    namespace = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    init = [sys.executable, cli.write("init.py", KILLED_WHILE_STARTING)]
    assert cli.spawn([*namespace, *init]).finish().ok().out.split() == ["-9", "True"]


@pytest.mark.parametrize(
    ("keeper", "setting", "named"),
    [
        ("Thread(target=Event().wait, name='loader').start()", "exit", "threads (loader)"),
        ("Thread(target=exec, args=['while 1: sum(range(9))']).start()", "stall", "its threads"),
        ("atexit.register(Event().wait)", "exit", "an exit handler"),
    ],
)
def test_a_script_that_outlives_its_last_line(cli, keeper, setting, named):
    script = cli.write("job.py", f"import atexit\nfrom threading import *\n{keeper}\nprint('end')")
    job = cli.start(f"launch.{setting}_seconds=1.5", RANKS, "--", script).wait_to_print(
        "end", times=2
    )
    result = job.finish(seconds=1.5 + 5)
    assert (result.code, named in result.err.splitlines()[-1]) == (124, True)
    cli.assert_no_process_left()


def test_a_thread_may_finish_its_work_after_the_last_line(cli):
    code = "import threading\nthreading.Timer(1, print, ['saved']).start()"
    assert cli(RANKS, "--", cli.write("job.py", code)).ok().out.count("saved") == 2


@pytest.mark.slow
def test_an_exit_handler_may_save_after_sigterm(cli):
    code = """
        import atexit, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        atexit.register(lambda: print("saved", time.sleep(3.5)))
        print("running")
        time.sleep(600)
    """
    job = cli.start(RANKS, "--", cli.write("job.py", code)).wait_to_print("running", times=2)
    job.process.terminate()
    assert job.finish(seconds=20).out.count("saved") == 2


def test_a_fatal_error_is_plain_and_never_restarted(cli):
    code = "from jaxrig.rank.channel import Fatal\nraise Fatal('no good', remedy='mend it', code=3)"
    result = cli("launch.restarts=2", RANKS, "--", cli.write("job.py", code))
    assert (result.code, result.err.splitlines()[1:]) == (3, ["error: no good", "remedy: mend it"])


def test_a_rank_that_jax_aborts_because_its_peer_has_died_is_not_blamed(cli):
    script = """
        import atexit, os, resource, sys, time
        from jaxrig.rank.channel import Fatal
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.001)
        if os.environ["RANK"] == "0":
            wait_for("started")
            atexit.register(open, "failed", "w")
            raise Fatal("no good", code=3)
        open("started", "w").close()
        wait_for("failed")
        print(sys.argv[1], file=sys.stderr)
        os.abort()
    """
    assert cli(RANKS, "--", cli.write("job.py", script), PEER_DIED).code == 3


def test_ranks_that_ignore_sigterm_are_killed_after_the_grace(cli):
    code = "from signal import *; signal(SIGTERM, SIG_IGN); print('running'); pause()"
    job = cli.start("launch.stop_seconds=1", RANKS, "--", cli.write("job.py", code))
    job.wait_to_print("running", times=2).process.terminate()
    assert job.finish(seconds=6).code == 143
    cli.assert_no_process_left()


def test_a_quiet_but_busy_script_is_not_a_stall(cli):
    code = "import time\nfor _ in range(8): time.sleep(0.4)"
    cli("launch.stall_seconds=2.5", "launch.processes=1", "--", cli.write("job.py", code)).ok()


def test_an_unwritable_output_folder(cli):
    cli("run_dir=/proc/jaxrig").refused("/proc/jaxrig", "run_dir")
    cli.assert_no_process_left()


def test_a_full_output_folder(cli):
    (cli.folder / "out").mkdir()
    (cli.folder / "out/rank-1.log").symlink_to("/dev/full")
    job = cli.start("run_dir=out", "--", cli.write("job.py", WITHOUT_JAX), "time.sleep(600)")
    result = job.wait_to_print("[rank 1]").finish(seconds=5)
    assert result.code == 1
    assert "No space left on device\nremedy: free space" in result.err
    cli.assert_no_process_left()


@pytest.mark.slow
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
