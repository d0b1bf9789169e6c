"""Benches on real processes."""

import csv
import shlex
from html.parser import HTMLParser

import pytest

from support import EXAMPLE, SMALL, wait_for

pytestmark = pytest.mark.ranks
SCRIPT = """
import os, time
mode = os.environ.get("MODE", "")
if mode == "crash":
    raise RuntimeError("RESOURCE_EXHAUSTED: planted")
time.sleep(600 if mode == "hang" else 0)
for step in range(8):
    start = time.perf_counter()
    time.sleep({"slow": 0.052, "wrong": 0.01, "fast": 0.02}.get(mode, 0.04))
    loss = (5 if mode == "wrong" else 4) - step / 10
    print(f"loss={loss} step_time={time.perf_counter() - start}")
"""
ONE = "launch.processes=1"


def verdicts(result):
    return [arm["verdict"] for arm in result["arms"]]


def test_a_slower_script_is_slower_and_an_identical_one_is_no_different(cli):
    # Of two identical arms, one bench in twenty may differ by chance; hence the 5% floor here.
    words = ("++env.MODE=choice(same,same,slow)", "bench.min_effect=0.05", ONE)
    result = cli("bench", "--json", *words, "--", cli.write("job.py", SCRIPT)).json()
    assert verdicts(result) == ["control", "no_difference", "slower"]
    assert (result["platform"], result["timed_by"]) == ("cpu", "printed")
    assert result["winner"] == result["arms"][0]["name"]


def test_failing_arms_get_their_verdict_and_the_rest_go_on(cli):
    words = ("++env.MODE=choice(same,crash,hang,wrong,fast)", "bench.timeout_seconds=4", ONE)
    result = cli("bench", *words, "run_dir=out", "--", cli.write("job.py", SCRIPT)).ok()
    saved = cli.read("out/bench.json")
    assert verdicts(saved) == ["control", "failed", "failed", "wrong", "faster"]
    causes = [arm["cause"] for arm in saved["arms"]]
    assert "out of memory" in causes[1]
    assert "did not finish in 4 s" in causes[2]
    assert "loss 1 is 5" in causes[3]
    assert "tells nothing of speed on a GPU" in result.out
    winner = shlex.split(result.out.splitlines()[-1])
    assert "++env.MODE=fast" in winner
    assert "step_time" in cli(*winner[1:]).ok().out
    cli.assert_no_process_left()


def test_a_failed_control_leaves_no_winner(cli):
    words = ("--json", "++env.MODE=choice(crash,fast)", "bench.trials=2", "run_dir=out", ONE)
    assert cli("bench", *words, "--", cli.write("job.py", SCRIPT)).code == 1
    assert verdicts(cli.read("out/bench.json")) == ["failed", None]


def test_finished_trials_survive_kill_9_and_the_bench_resumes(cli):
    stall_once = """
import glob, os, time
if len(glob.glob("outputs/*/trials/*/trial.json")) == 3 and not os.path.exists("stalled"):
    open("stalled", "w").close()
    time.sleep(600)
"""
    script = cli.write("job.py", stall_once + SCRIPT)
    words = ("bench", "--json", "++env.MODE=choice(same,fast)", ONE, "--", script)

    def finished():
        return {path: path.read_text() for path in cli.folder.glob("outputs/*/trials/*/trial.json")}

    job = cli.start(*words)
    wait_for((cli.folder / "stalled").exists)
    job.process.kill()
    cli.assert_no_process_left()
    before = finished()
    resumed = cli(*words)
    assert verdicts(resumed.json()) == ["control", "faster"]
    assert resumed.err.count("from the interrupted run") == len(before) == 3
    assert len(finished()) == 12
    assert finished().items() >= before.items()
    (folder,) = cli.folder.glob("outputs/*")
    cli.write("job.py", SCRIPT + "# edited")
    cli("bench", f"run_dir={folder}", *words[1:]).refused("other arms, code or hardware")


def test_a_silent_script_is_timed_by_the_wall_in_shuffled_rounds(cli):
    code = "import os\nopen('order', 'a').write(os.environ['ARM'])"
    words = ("--json", "++env.ARM=choice(a,b,c,d)", ONE, "--", cli.write("job.py", code))
    assert cli("bench", *words).json()["timed_by"] == "wall"
    order = (cli.folder / "order").read_text()
    rounds = [order[start : start + 4] for start in range(0, 24, 4)]
    assert [sorted(each) for each in rounds] == [list("abcd")] * 6
    assert len(set(rounds)) > 1


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_and_values_stay_text_in_the_terminal_html_and_csv(cli):
    hostile = '<script>alert("x")</script>[bold]'
    code = "import os, sys\nsys.exit(\"=1+1\" if os.environ['NOTE'] == 'b' else 0)"
    words = (f"++env.NOTE=choice(a,'{hostile}',b)", "bench.trials=2", "run_dir=out", ONE)
    result = cli(
        "bench", *words, "--", cli.write("job.py", code), XLA_FLAGS="--xla_dump_hlo_pass_re==<b>"
    ).ok()
    assert hostile in result.out
    page = Page((cli.folder / "out/bench.html").read_text())
    assert hostile in page.text
    assert "=<b>" in page.text
    assert not page.tags & {"script", "b", "link", "img"}
    assert not page.attributes & {"src", "href"}
    with (cli.folder / "out/bench.csv").open(newline="") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert names[1] == f"env.NOTE={hostile}"


def test_a_cell_that_starts_like_a_formula_is_defused():
    from jaxrig.report.bench_text import to_csv

    arm = dict.fromkeys(("verdict", "step_seconds", "compile_seconds", "peak_bytes", "interval"))
    arm |= {"name": '=cmd|"x"', "cause": "@a", "speedup": -1.0, "env": {"XLA_FLAGS": "--xla_a=1"}}
    (row,) = csv.DictReader(to_csv({"arms": [arm], "hardware": {"platform": "cpu"}}).splitlines())
    assert [row[key] for key in ("name", "cause", "XLA_FLAGS", "speedup")] == [
        '\'=cmd|"x"',
        "'@a",
        "'--xla_a=1",
        "-1.0",
    ]


@pytest.mark.parametrize("workload", [SMALL, [EXAMPLE]], ids=["builtin", "example"])
def test_a_workload_is_timed_apart_from_its_compile(cli, workload):
    words = (
        "precision=fp32,bf16",
        "bench.trials=2",
        "bench.steps=4",
        "profile=true",
        "run_dir=out",
    )
    result = cli("bench", "--json", *workload, *words, ONE).json()
    for arm in result["arms"]:
        assert arm["verdict"] not in ("failed", "wrong")
        assert arm["losses_compared"]
        assert min(arm["step_seconds"], arm["compile_seconds"], arm["warmup_seconds"]) > 0
    assert len(cli.read("out/trials/arm-1-round-2/trial.json")["losses"]) == 1 + 3 + 4
    assert len(list(cli.folder.glob("out/trials/*/profile/**/*.xplane.pb"))) == 4


def test_pgles_profiling_and_recompile_count_as_warm_up(cli):
    words = ("xla=pgle", "bench.trials=2", "bench.steps=2", "bench.warmup=0", "run_dir=out", ONE)
    cli("bench", EXAMPLE, *words).ok()
    steps = [len(cli.read(f"out/trials/arm-{arm}-round-1/trial.json")["losses"]) for arm in (0, 1)]
    assert steps == [1 + 2, 1 + 3 + 1 + 2]


def test_ceilings(cli):
    result = cli("bench", "--json", "bench.ceilings=true").json()
    assert [row["dtype"] for row in result["matmuls"]] == ["float32", "bfloat16", "float16"]
    for row in result["collectives"]:  # for two ranks, nccl-tests' factors are 1 and 1/2
        factor = 1 if row["kind"] == "all-reduce" else 0.5
        assert row["bus_gb_per_second"] == pytest.approx(
            factor * row["bytes"] / row["seconds"] / 1e9
        )
    assert len({(row["kind"], row["bytes"]) for row in result["collectives"]}) == 9
