import pytest
import yaml

pytestmark = pytest.mark.processes
SCRIPT = """
import os
mode = os.environ.get("MODE", "")
assert mode != "crash"
pace = {"good": 0.02, "bad": 0.06, "cheat": 0.005}.get(mode, 0.04)
print(f"loss={1 if mode == 'cheat' else 4} step_time={pace}")
"""


def tune(here, *words):
    script = here.write("job.py", SCRIPT)
    return here(
        "tune",
        "--json",
        "launch.processes=1",
        "run_dir=out",
        "bench.trials=3",
        *words,
        "--",
        script,
    ).json()


def test_a_planted_setting_is_found_confirmed_and_loadable(here):
    result = tune(here, "++env.MODE=choice(a,bad,crash,good,cheat)", "tune.name=mine")
    assert result["winner"] == "env.MODE=good"
    assert result["dropped"]["env.MODE=cheat"].startswith("wrong")
    assert result["dropped"]["env.MODE=crash"].startswith("failed")
    assert len(list(here.folder.glob("out/race/arm-2-*"))) == 1  # the slow one went early
    assert len(list(here.folder.glob("out/confirm/*"))) == 6
    tuned = yaml.safe_load((here.folder / "presets/xla/mine.yaml").read_text())["tuned"]
    assert (tuned["gpu"], tuned["devices"], tuned["method"]) == ("cpu", 1, "measured on CPU")
    same = here("env", "--json", "xla=mine", "launch.processes=1")
    assert (same.json()["env"]["MODE"], same.err) == ("good", "")
    assert "tuned for devices 1 (now 2)" in here("env", "xla=mine").ok().err


def test_no_gain_is_reported_where_there_is_none(here):
    result = tune(here, "++env.MODE=choice(a,bad)")
    assert result["winner"] is None
    assert "Nothing beats the default" in result["conclusion"]
    assert not list(here.folder.glob("presets/xla/*"))


def test_a_budget_too_small_to_confirm_writes_nothing(here):
    result = tune(here, "++env.MODE=choice(good,a)", "tune.seconds=1")
    assert (result["winner"], "raise tune.seconds" in result["conclusion"]) == (None, True)


def test_a_winner_with_an_added_key_or_a_null_loads_again(cli):
    code = "import os\nprint('step_time', 0.1 if os.environ.get('MODE') else 0.2)"
    words = ("+workload.width=32,32", "train.decay_steps=null,null", "++env.MODE=choice(a,a)")
    words += ("bench.trials=2", "launch.processes=1", "--", cli.write("job.py", code))
    assert cli("tune", "--json", *words).json()["speedup"] == pytest.approx(2)
    cli("run", "xla=tuned", "run_dir=out", "launch.processes=1", "--", "job.py").ok()
    config = yaml.safe_load((cli.folder / "out/config.yaml").read_text())
    assert (config["workload"]["width"], config["train"]["decay_steps"]) == (32, None)
