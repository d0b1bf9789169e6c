"""A run changes only the files that jaxrig wrote."""

import pytest

from jaxrig.job import files
from jaxrig.util.errors import UsageError
from support import RANKS

pytestmark = pytest.mark.processes


def test_a_users_files_stay_and_jaxrigs_are_replaced(cli):
    own = {"config.yaml": "rate: 1\n", "environment.json": "not JSON", "metrics.jsonl": "{}\n"}
    for name, text in own.items():
        cli.write(name, text)
    script = cli.write("job.py", "open('summary.json', 'w').write('mine')")
    for ranks in (1, 2):
        said = cli("run_dir=.", f"launch.processes={ranks}", RANKS, "--", script).ok().err
        assert "config.yaml is not jaxrig's" in said
        assert cli.read("jaxrig-summary.json")["processes"] == ranks
    for name, text in (own | {"summary.json": "mine"}).items():
        assert (cli.folder / name).read_text() == text
    assert not (cli.folder / "jaxrig-versions.json").exists()
    assert "launch:" in files.find(cli.folder, "config.yaml").read_text()


@pytest.mark.parametrize("name", ["rank-0.log", "rank-12.flags.json", "metrics.jsonl"])
def test_a_file_that_cannot_give_way_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"epoch": 1}\n')
    with pytest.raises(UsageError, match=f"did not write .*{name}"):
        files.check(tmp_path, trains=True)


@pytest.mark.parametrize("text", ["", '{"st', '{"step": 1, "loss": 2.0, "seconds": 1.0}\n{"step'])
def test_the_metrics_of_a_crashed_run_are_still_jaxrigs(tmp_path, text):
    (tmp_path / "metrics.jsonl").write_text(text)
    files.check(tmp_path, trains=True)
    assert files.find(tmp_path, "metrics.jsonl")


def test_a_second_job_is_refused_before_it_changes_anything(cli):
    script = cli.write("job.py", "import time\nprint('running')\nwhile True: time.sleep(0.05)")
    folder = cli.folder / "out/train.seed=2"
    cli.start("run_dir='out/train.seed=2'", "--", script).wait_to_print("running")
    before = {path: path.read_bytes() for path in folder.glob("*.*[nl]")}
    for words in (["run"], ["bench"], ["plan", "target.gpu=h100"]):
        second = cli.start(*words, "run_dir='out/train.seed=2'", "--", script)
        second.finish(60).refused("another job is writing to")
    sweep = cli.start("-m", "train.seed=1,2", "run_dir=out", "--", script)
    sweep.finish(60).refused("another job is writing to")
    assert {path: path.read_bytes() for path in folder.glob("*.*[nl]")} == before != {}
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *((["plan", "target.gpu=h100"], name) for name in ("plan.json", "plan.html", "arm-0.log")),
        (["tune", "target.gpu=h100"], "tune.json"),
        (["bench", "bench.ceilings=true"], "ceilings.json"),
        (["run"], "tensorboard"),
        (["run"], "profile/step.hlo"),
    ],
)
def test_no_command_writes_over_a_users_file(cli, words, name):
    text = '{"format": 1, "versions": ["mine"]}'
    cli.write(f"out/{name}", text)
    cli(*words, "run_dir=out").refused("did not write", name)
    assert (cli.folder / "out" / name).read_text() == text


def test_an_interrupted_plan_is_no_obstacle_but_a_users_later_file_is(tmp_path):
    files.claim_for_arms(tmp_path, "plan.html")
    (tmp_path / "arm-0.hlo").write_text("HloModule jit_step")
    (tmp_path / "plan.html").write_text("<!doctype html>\n<title>jaxrig plan</title>")
    files.claim_for_arms(tmp_path, "plan.html")
    (tmp_path / "plan.html").write_text("<title>my plan</title>")
    with pytest.raises(UsageError, match=r"plan\.html"):
        files.claim_for_arms(tmp_path, "plan.html")
