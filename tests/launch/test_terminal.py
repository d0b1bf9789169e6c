"""The terminal's state never decides a job's fate."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from support import RANKS, wait_for

pytestmark = pytest.mark.processes

# It fills any pipe and the launcher's queue, and then saves when told to stop.
TALKER = """
import os, signal, sys, time
def save(*_):
    print("saving", file=sys.stderr)
    time.sleep(0.3)
    open("saved" + os.environ["RANK"], "w").close()
    sys.exit()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGINT, save)
for stream in (sys.stdout, sys.stderr):
    stream.write(("x" * 99 + "\\n") * 30_000)
open("ready" + os.environ["RANK"], "w").close()
if sys.argv[1:] == ["forever"]:
    time.sleep(600)
"""


@pytest.fixture
def start(cli):
    started = []

    def start(*words, **streams):
        command = [sys.executable, "-P", "-m", "jaxrig", "run_dir=out", *words]
        streams.setdefault("stdin", subprocess.DEVNULL)
        started.append(subprocess.Popen(command, cwd=cli.folder, env=cli.environ, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("reader", "number"),
    [("gone", signal.SIGINT), ("asleep", signal.SIGTERM), ("hung up", signal.SIGHUP)],
)
def test_a_signal_saves_whatever_has_become_of_the_reader(cli, start, reader, number):
    ours, theirs = pty.openpty() if reader == "hung up" else os.pipe()
    job = start("--", cli.write("job.py", TALKER), "forever", stdout=theirs, stderr=theirs)
    os.close(theirs)
    wait_for(lambda: len(list(cli.folder.glob("ready*"))) == 2, seconds=30)
    if reader != "asleep":
        os.close(ours)
    job.send_signal(number)
    assert job.wait(5) == 128 + number
    assert len(list(cli.folder.glob("saved*"))) == 2
    assert cli.read("out/summary.json")["status"] == "stopped"
    if reader == "asleep":
        os.close(ours)


def test_a_job_goes_on_after_head_has_left(cli, start):
    ours, theirs = os.pipe()
    os.close(ours)
    job = start("--", cli.write("job.py", TALKER), stdout=theirs, stderr=theirs)
    os.close(theirs)
    assert job.wait(30) == 0
    assert (cli.folder / "out/rank-1.log").stat().st_size == 6_000_000


def test_a_reader_that_comes_late_gets_everything_in_order(cli, start):
    script = cli.write("job.py", "print(*range(50_000), sep='\\n')")
    job = start("launch.output=first", RANKS, "--", script, stdout=subprocess.PIPE)
    wait_for((cli.folder / "out/summary.json").exists, seconds=30)
    assert job.stdout.read().decode().splitlines() == [f"[rank 0] {n}" for n in range(50_000)]
    assert job.wait(5) == 0
    assert (cli.folder / "out/rank-1.log").read_text().endswith("49999\n")


def test_prompts_and_pdb_show_with_one_rank(cli, start):
    script = cli.write("job.py", "name = input('Name? ')\nbreakpoint()\nprint('bye')")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    job, shown = start("launch.processes=1", "--", script, **pipes), b""
    for prompt, answer in [(b"Name? ", b"ada\n"), (b"(Pdb) ", b"p name\n"), (b"'ada'", b"c\n")]:
        while prompt not in shown:
            assert select.select([job.stdout], [], [], 30)[0], shown
            shown += job.stdout.read(1000)
        job.stdin.write(answer)
    assert (shown + job.stdout.read()).count(b"Name? ") == 1
    assert job.wait(5) == 0


def test_several_ranks_cannot_ask_and_are_told_so(cli):
    result = cli(RANKS, "--", cli.write("job.py", "input('Name? ')"))
    assert "keyboard" in result.err.splitlines()[-1]
