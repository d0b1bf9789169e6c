"""Checkpoints and what can go wrong with them, on real processes."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support import losses, wait_for

pytestmark = pytest.mark.ranks
STEPS = 40
# A sharded state whose loss depends on every step before it. It compiles at once, and can be
# slowed so that a signal finds it in mid-run.
WORKLOAD = """
import os, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P

class Counter:
    def __init__(self, config, mesh):
        def shape(size, *spec):
            return jax.ShapeDtypeStruct(size, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))
        self.state_shapes = {"w": shape((4096,), mesh.axis_names), "best": shape(())}
        self.batch_shapes = shape((2,))
        self.seed, self.skipped = config.train.seed, 0
        open(f"pid-{os.environ['JAXRIG_RANK']}", "w").write(str(os.getpid()))
    def init(self, key):
        return {"w": jnp.sin(jnp.arange(4096.0)), "best": jnp.float32(jnp.inf)}
    def step(self, state, batch):
        return state | {"w": state["w"] + batch[0]}, state["w"][0] + batch[1]
    def batch(self, step):
        time.sleep(float(os.environ.get("PACE", 0)))
        nan = os.environ.get("NAN", "")
        return np.array([np.nan if nan == f"state {step}" else self.position(step),
                         np.nan if nan == f"loss {step}" else 0])
    def position(self, step):
        return self.skipped + step
    def seek(self, step, position):
        self.skipped = position - step
    def data_identity(self):
        return {"train.seed": self.seed}
"""
JOB = (
    "workload._target_=counter.Counter",
    "checkpoint.dir=saved",
    "run_dir=out",
    f"train.steps={STEPS}",
)
ALONE = (*JOB, "launch.processes=1")


def uninterrupted(last=STEPS):
    return {step: step * (step - 1) / 2 for step in range(1, last + 1)}


@pytest.fixture
def saved(cli):
    cli.write("counter.py", WORKLOAD)
    return lambda: sorted(int(p.name) for p in cli.folder.glob("saved/*") if p.name.isdigit())


def test_sigterm_saves_a_second_job_is_refused_and_the_run_resumes_on_fewer_ranks(cli, saved):
    job = cli.start(*JOB, "train.steps=100000", "checkpoint.every=100000", PACE="0.1")
    wait_for(lambda: len(losses(cli.folder / "out")) >= 3)
    cli(*JOB, "run_dir=other").refused("another job is saving")
    job.process.terminate()
    result = job.finish(60)
    (step,) = saved()
    assert (result.code, f"step {step} is saved" in result.err) == (143, True)
    assert step == max(losses(cli.folder / "out"))
    cli(*ALONE, f"train.steps={step + 10}").ok()
    assert losses(cli.folder / "out") == uninterrupted(step + 10)


def test_after_kill_9_during_a_save_the_lock_is_free_and_the_last_whole_step_loads(cli, saved):
    def partial():
        return [path for path in cli.folder.glob("saved/*tmp*") if path.is_dir()]

    job = cli.start(*ALONE, "checkpoint.every=1", "checkpoint.keep=100", PACE="0.05")
    wait_for(saved)
    rank = int(Path(cli.folder, "pid-0").read_text())

    def caught_saving():
        os.kill(rank, signal.SIGSTOP)
        wait_for(lambda: ") T" in Path(f"/proc/{rank}/stat").read_text())
        return partial() or os.kill(rank, signal.SIGCONT)

    wait_for(caught_saving)
    job.process.kill()
    cli.assert_no_process_left()
    assert partial()
    whole = saved()[-1]
    assert f"resuming after step {whole} " in cli(*ALONE).ok().err
    assert losses(cli.folder / "out").items() >= {(n, n * (n - 1) / 2) for n in (whole + 1, STEPS)}
    assert not partial()


@pytest.mark.slow
def test_with_restarts_a_killed_rank_costs_only_the_steps_since_the_checkpoint(cli, saved):
    job = cli.start(*JOB, "checkpoint.every=5", "launch.restarts=1", PACE="0.1")
    wait_for(lambda: saved() and max(losses(cli.folder / "out")) > 7)
    os.kill(int((cli.folder / "pid-1").read_text()), signal.SIGKILL)
    result = job.finish().ok()
    assert "rank 1 was killed by SIGKILL" in result.err
    assert "resuming after step " in result.err
    assert losses(cli.folder / "out") == uninterrupted()
    assert cli.read("out/summary.json")["restarts"] == 1


@pytest.mark.parametrize(
    ("nan", "words", "cause", "kept"),
    [
        ("loss 7", (*JOB, "checkpoint.every=4"), "the loss is nan at step 7", [4]),
        ("state 4", (*ALONE, "checkpoint.every=1"), "w is not finite after step 4", [1, 2, 3]),
    ],
)
def test_what_is_not_finite_is_never_saved_or_restarted(cli, saved, nan, words, cause, kept):
    result = cli(*words, "launch.restarts=3", NAN=nan)
    assert (result.code, cause in result.err, saved()) == (1, True, kept)
    assert "Traceback" not in result.err
    summary = cli.read("out/summary.json")
    assert (summary["status"], summary["restarts"]) == ("failed", 0)
    assert max(losses(cli.folder / "out")) == int(nan.split()[1])


def test_damaged_steps_are_set_aside_and_the_users_folders_are_left_alone(cli, saved):
    mine = [cli.write(f"saved/{name}/notes.txt", "mine") for name in (1, 8, 2024)]
    words = (*JOB, "checkpoint.every=2", "checkpoint.keep=3")
    cli(*words, "train.steps=8").ok()
    assert saved() == [1, 4, 6, 8, 2024]
    for path in cli.folder.glob("saved/8-jaxrig/state/ocdbt.process_1/d/*"):
        path.write_bytes(b"")  # only one of the two ranks will notice
    shutil.rmtree(cli.folder / "saved/6/state")  # and this one loads, with the wrong numbers
    shutil.copytree(cli.folder / "saved/4/state", cli.folder / "saved/6/state")
    mine.append(cli.write("saved/4/notes.txt", "mine"))

    result = cli(*words, "train.steps=12").ok()
    for text in (
        "set aside as 8-jaxrig.damaged",
        "w is not what was saved",
        "resuming after step 4 ",
    ):
        assert text in result.err
    assert losses(cli.folder / "out") == uninterrupted(12)
    assert [(cli.folder / name).read_text() for name in mine] == ["mine"] * 4
    assert not (cli.folder / "saved/4/state").exists()
    assert (cli.folder / "saved/6.damaged/state").is_dir()


def test_other_data_is_read_from_its_start_and_nothing_is_dropped_where_all_is_damaged(cli, saved):
    cli(*ALONE, "train.steps=5").ok()
    assert "train.seed was 0 and is 1" in cli(*ALONE, "train.steps=7", "train.seed=1").ok().err
    assert losses(cli.folder / "out")[7] == sum(range(6)) + 1
    for step in saved():
        (cli.folder / f"saved/{step}/data/metadata").write_text("")
    cli(*ALONE).refused("every checkpoint")
    assert saved() == [5, 7]


def test_another_model_a_newer_format_and_an_address_are_refused_before_any_rank(cli):
    shutil.copytree(Path(__file__).parents[1] / "released/dba54bb/llama", cli.folder / "saved")

    def contents():
        return {path: path.read_bytes() for path in cli.folder.glob("saved/**/*") if path.is_file()}

    before = contents()
    cli("checkpoint.dir=saved").refused("model.width is 8 there, and 128 here")
    assert contents() == before
    cli.write("saved/jaxrig.json", '{"format": 99, "identity": {}}')
    cli("checkpoint.dir=saved").refused("format 99")
    cli("checkpoint.dir=gs://bucket/run").refused("gs://bucket/run")
    assert not [*cli.folder.glob("gs*"), *cli.folder.glob("outputs/*/rank-*")]
