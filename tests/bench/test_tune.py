import pytest
import yaml

from support import EXAMPLE

pytestmark = pytest.mark.ranks
SCRIPT = """
import os, time
mode = os.environ.get("MODE", "")
assert mode != "crash"
for step in range(6):
    start = time.perf_counter()
    time.sleep({"good": 0.02, "bad": 0.06, "cheat": 0.005}.get(mode, 0.04))
    print(f"loss={1 if mode == 'cheat' else 4} step_time={time.perf_counter() - start}")
"""


def tune(cli, *words):
    script = cli.write("job.py", SCRIPT)
    return cli("tune", "--json", "launch.processes=1", "run_dir=out", *words, "--", script).json()


def test_a_planted_setting_is_found_confirmed_and_loadable(cli):
    result = tune(cli, "++env.MODE=choice(a,bad,crash,good,cheat,b)", "tune.name=mine")
    assert result["winner"] == "env.MODE=good"
    assert result["dropped"]["env.MODE=cheat"].startswith("wrong")
    assert result["dropped"]["env.MODE=crash"].startswith("failed")
    assert len(list(cli.folder.glob("out/race/arm-2-*"))) == 1  # the slow one went early
    assert len(list(cli.folder.glob("out/confirm/*"))) == 12
    tuned = yaml.safe_load((cli.folder / "presets/xla/mine.yaml").read_text())["tuned"]
    assert (tuned["gpu"], tuned["devices"], tuned["method"]) == ("cpu", 1, "measured on CPU")
    same = cli("env", "--json", "xla=mine", "launch.processes=1")
    assert (same.json()["env"]["MODE"], same.err) == ("good", "")
    assert "tuned for devices 1 (now 2)" in cli("env", "xla=mine").ok().err


def test_no_gain_is_reported_where_there_is_none(cli):
    result = tune(cli, "++env.MODE=choice(a,b,c,bad)", "bench.min_effect=0.05")
    assert result["winner"] is None
    assert "Nothing beats the default" in result["conclusion"]
    assert not list(cli.folder.glob("presets/xla/*"))


def test_a_budget_too_small_to_confirm_writes_nothing(cli):
    result = tune(cli, "++env.MODE=choice(good,a,b,c)", "tune.seconds=1")
    assert (result["winner"], "raise tune.seconds" in result["conclusion"]) == (None, True)


def test_a_candidate_that_compiles_to_the_same_program_is_never_run(cli):
    words = (EXAMPLE, "xla=none,triton,cublas", "launch.processes=1", "run_dir=out")
    result = cli("tune", "--json", *words).json()
    assert result["dropped"]["xla=cublas"] == "the same program as default"
    assert not list(cli.folder.glob("out/*/arm-*"))


@pytest.mark.compiler
def test_with_a_target_it_ranks_by_the_estimate_and_says_so(cli):
    words = ("target.gpu=a100", "model=llama_1b", "model.layers=4")
    slow = "flags: {xla_gpu_enable_latency_hiding_scheduler: false}"
    cli.write("presets/xla/slow.yaml", slow)
    sweep = "++xla.flags.xla_gpu_enable_latency_hiding_scheduler=choice(false,true)"
    result = cli("tune", "--json", *words, "xla=slow", sweep).json()
    assert (result["method"], result["winner"][-5:]) == ("estimated", "=true")
    assert "estimated, not measured" in (cli.folder / "presets/xla/tuned.yaml").read_text()
