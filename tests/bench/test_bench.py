"""Benches of scripts, on real processes. The scripts print made-up times."""

import csv
import shlex
from html.parser import HTMLParser

import pytest

from support import RANKS, wait_for

pytestmark = pytest.mark.processes
SCRIPT = """
import os, time
mode = os.environ.get("MODE", "")
if mode == "crash":
    error = RuntimeError("RESOURCE_EXHAUSTED: planted")
    error.add_note("For simplicity: JAX has removed its internal frames")
    raise error
time.sleep(600 if mode == "hang" else 0)
pace = {"slow": 0.052, "wrong": 0.01, "fast": 0.02}.get(mode, 0.04)
for step in range(8):
    print(f"loss={(5 if mode == 'wrong' else 4) - step / 10} step_time={pace if step else 9}")
"""
ONE = "launch.processes=1"


def verdicts(result):
    return [arm["verdict"] for arm in result["arms"]]


def test_a_slower_script_is_slower_and_an_identical_one_is_no_different(here):
    words = ("++env.MODE=choice(same,same,slow)", "bench.trials=2", ONE)
    result = here("bench", "--json", *words, "--", here.write("job.py", SCRIPT)).json()
    assert verdicts(result) == ["control", "no_difference", "slower"]
    assert (result["platform"], result["timed_by"]) == ("cpu", "printed")
    assert result["winner"] == result["arms"][0]["name"]


def test_failing_arms_get_their_verdict_and_the_rest_go_on(cli):
    words = ("++env.MODE=choice(same,crash,hang,wrong,fast)", "bench.timeout_seconds=4", ONE)
    words += ("bench.trials=2",)
    result = cli("bench", *words, "run_dir=out", "--", cli.write("job.py", SCRIPT)).ok()
    saved = cli.read("out/bench.json")
    assert verdicts(saved) == ["control", "failed", "failed", "wrong", "faster"]
    causes = [arm["cause"] for arm in saved["arms"]]
    assert "RuntimeError: RESOURCE_EXHAUSTED: planted" in causes[1]
    assert "out of memory" in causes[1]
    assert "did not finish in 4 s" in causes[2]
    assert "loss 1 is 5" in causes[3]
    assert "tells nothing of speed on a GPU" in result.out
    winner = shlex.split(result.out.splitlines()[-1])
    assert "++env.MODE=fast" in winner
    assert "step_time" in cli(*winner[1:]).ok().out
    cli.assert_no_process_left()


def test_a_failed_control_leaves_no_winner(here):
    words = ("--json", "++env.MODE=choice(crash,fast)", "bench.trials=2", "run_dir=out", ONE)
    assert here("bench", *words, "--", here.write("job.py", SCRIPT)).code == 1
    assert verdicts(here.read("out/bench.json")) == ["failed", None]


@pytest.mark.slow
def test_finished_trials_survive_kill_9_and_the_bench_resumes(cli):
    stall_once = """
import glob, os, time
if len(glob.glob("outputs/*/trials/*/trial.json")) == 3 and not os.path.exists("stalled"):
    open("stalled", "w").close()
    time.sleep(600)
"""
    script = cli.write("job.py", stall_once + SCRIPT)
    words = ("bench", "--json", "++env.MODE=choice(same,fast)", "bench.trials=3", ONE, "--", script)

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
    assert len(finished()) == 6
    assert finished().items() >= before.items()
    (folder,) = cli.folder.glob("outputs/*")
    cli.write("job.py", SCRIPT + "# edited")
    cli("bench", f"run_dir={folder}", *words[1:]).refused("other arms, code or hardware")


def test_a_silent_script_is_timed_by_the_wall_in_shuffled_rounds(here):
    code = "import os\nopen('order', 'a').write(os.environ['ARM'])"
    words = (
        "--json",
        "++env.ARM=choice(a,b,c,d)",
        "bench.trials=5",
        ONE,
        "--",
        here.write("job.py", code),
    )
    assert here("bench", *words).json()["timed_by"] == "wall"
    order = (here.folder / "order").read_text()
    rounds = [order[start : start + 4] for start in range(0, 20, 4)]
    assert [sorted(each) for each in rounds] == [list("abcd")] * 5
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
    secret = "not-for-the-page"
    code = "import os, sys\nsys.exit(\"=1+1\" if os.environ['NOTE'] == 'b' else 0)"
    words = (f"++env.NOTE=choice(a,'{hostile}',b)", "bench.trials=2", "run_dir=out", ONE)
    result = cli(
        "bench",
        *words,
        f"++env.HF_TOKEN={secret}",
        "--",
        cli.write("job.py", code),
        "--api-key",
        secret,
        XLA_FLAGS="--xla_dump_hlo_pass_re==<b>",
    ).ok()
    assert hostile in result.out
    written = [path.read_text() for path in cli.folder.glob("out/**/*.*")]
    assert secret not in "".join([result.out, result.err, *written])
    page = Page((cli.folder / "out/bench.html").read_text())
    assert hostile in page.text
    assert "=<b>" in page.text
    assert not page.tags & {"script", "b", "link", "img"}
    assert not page.attributes & {"src", "href"}
    with (cli.folder / "out/bench.csv").open(newline="") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert names[1] == f"env.NOTE={hostile}"


def test_a_cell_that_starts_like_a_formula_is_defused():
    from jaxrig.report.bench import to_csv

    arm = dict.fromkeys(("verdict", "step_seconds", "compile_seconds", "peak_bytes", "interval"))
    arm |= {"name": '=cmd|"x"', "cause": "@a", "speedup": -1.0, "env": {"XLA_FLAGS": "--xla_a=1"}}
    (row,) = csv.DictReader(to_csv({"arms": [arm], "hardware": {"platform": "cpu"}}).splitlines())
    assert [row[key] for key in ("name", "cause", "XLA_FLAGS", "speedup")] == [
        '\'=cmd|"x"',
        "'@a",
        "'--xla_a=1",
        "-1.0",
    ]


def test_a_changed_module_however_far_away_starts_the_bench_anew(cli):
    cli.write("elsewhere/.hidden/pace.py", "SECONDS = 0.25")
    code = """
        import sys
        sys.path.insert(0, "elsewhere/.hidden")
        import pace
        print(f"step_time={pace.SECONDS}")
    """
    words = ("++env.A=1", "bench.trials=2", ONE, "--", cli.write("scripts/job.py", code))

    def again():
        for finished in cli.folder.glob("outputs/*/bench.json"):
            finished.unlink()  # as if it had been killed at the last moment
        result = cli("bench", "--json", *words)
        return result.json()["arms"][0]["step_seconds"], "interrupted" in result.err

    assert [again(), again()] == [(0.25, False), (0.25, True)]
    cli.write("elsewhere/.hidden/pace.py", "SECONDS = 0.5")
    assert again() == (0.5, False)


def test_known_formats_and_a_nan(here):
    code = """
        import os
        mode = os.environ["MODE"]
        pace = 0.25 if mode == "slow" else 0.125
        for step in range(1, 49):
            loss = "nan" if mode == "nan" else 5 - step / 20
            if step * pace % 1 == 0:
                print(f"\\r{step}/48 [00:01<00:04, {1 / pace:5.2f}it/s, train_loss={loss}]", end="")
    """
    words = ("++env.MODE=choice(slow,fast,nan)", "bench.trials=2", RANKS)
    result = here("bench", "--json", *words, "--", here.write("job.py", code)).json()
    assert verdicts(result) == ["control", "faster", "wrong"]
    assert (result["winner"], result["arms"][1]["step_seconds"]) == (
        "env.MODE=fast",
        pytest.approx(0.125),
    )
    assert "read as: tqdm" in result["method"]


CACHING = """
import os, pathlib
cache = os.environ.get("JAX_COMPILATION_CACHE_DIR")
if os.environ["JAX_ENABLE_COMPILATION_CACHE"] == "true":
    pathlib.Path(cache, "program").touch()
    print(cache, file=open("caches", "a"))
if not os.environ.get("SILENT"):
    print("step_time=0.25")
"""


@pytest.mark.parametrize(
    ("environ", "compiles"),
    [
        ({}, 2),
        ({"SILENT": "1"}, 3),
    ],
    ids=["safe", "timed by the wall"],
)
def test_a_script_gets_a_cache_for_each_arm_and_compile_where_that_is_safe(here, environ, compiles):
    words = ("++env.A=1", "bench.trials=3", "run_dir=out", ONE)
    result = here("bench", "--json", *words, "--", here.write("job.py", CACHING), **environ).json()
    assert [arm["compiles"] for arm in result["arms"]] == [compiles] * 2
    if compiles == 2:
        caches = (here.folder / "caches").read_text().split()
        assert (len(caches), len(set(caches))) == (6, 4)
    assert "compile-0" not in str(result)
    assert not (here.folder / "out/trials/programs").exists()


def test_a_budget_goes_to_the_undecided_arm_and_a_wide_interval_is_put_in_words(here):
    code = """
        import os
        round = int(os.environ["JAXRIG_RUN_DIR"].rpartition("-")[2])
        pace = {"same": 0.2, "fast": 0.1, "noisy": 0.1 if round % 2 else 0.4}
        print("step_time", pace[os.environ["MODE"]])
        if round == 4 and os.environ["MODE"] == "noisy" and os.environ.get("LAST"):
            raise SystemExit(1)
    """
    words = ("++env.MODE=choice(same,fast,noisy)", "bench.trials=2", ONE)
    script = ("--", here.write("job.py", code))
    spare = here("bench", *words, "bench.seconds=300", "run_dir=out", *script, LAST="1").ok()
    assert [len(list(here.folder.glob(f"out/trials/arm-{arm}-*"))) for arm in range(3)] == [4, 2, 4]
    assert "within about 5 min" in spare.err
    assert "left, to the end of round 2" in spare.err.splitlines()[3]
    cut = here("bench", *words, "bench.trials=500", "bench.seconds=1", *script).ok()
    assert "env.MODE=noisy: too wide to tell: it may run at" in cut.out


def test_an_arm_with_the_controls_settings_is_left_out(here):
    words = ("xla=none,auto", "launch.processes=1", "--", here.write("job.py", SCRIPT))
    result = here("bench", "--json", *words).json()
    assert result["left_out"] == {"xla=auto": "it has the same settings as xla=none"}
    assert verdicts(result) == ["control"]


def test_the_users_files_in_run_dir_are_left_alone(here):
    name = "bench.csv"
    here.write(f"mine/{name}", "[1]")
    here("bench", "++env.A=1", "run_dir=mine", "--", here.write("job.py", "")).refused(
        "did not write"
    )
    assert (here.folder / "mine" / name).read_text() == "[1]"
