import os
import signal
from pathlib import Path

import pytest

from support import SMALL, losses, wait_for

pytestmark = pytest.mark.ranks
STEPS = 60
# The built-in transformer, slowed so that a signal finds it in mid-run, and printing its pid.
PACED = """
import os, time
from jaxrig.workload.transformer import Transformer
class Paced(Transformer):
    def batch(self, step):
        if step == 1:
            open(f"pid-{os.environ['JAXRIG_RANK']}", "w").write(str(os.getpid()))
        time.sleep(float(os.environ.get("PACE", 0)))
        return super().batch(step)
"""
JOB = (*SMALL, "parallel=fsdp", f"train.steps={STEPS}", "run_dir=out")
SAVING = (*JOB, "checkpoint.dir=saved", "workload._target_=paced.Paced")


@pytest.fixture(scope="module")
def uninterrupted(shared_cli):
    shared_cli(*JOB).ok()
    return losses(shared_cli.folder / "out")


@pytest.fixture
def saved(cli):
    cli.write("paced.py", PACED)
    return lambda: sorted(int(p.name) for p in cli.folder.glob("saved/*") if p.name.isdigit())


def test_sigterm_saves_and_the_run_resumes_on_any_number_of_ranks(cli, saved, uninterrupted):
    job = cli.start(*SAVING, PACE="0.1")
    wait_for(lambda: len(losses(cli.folder / "out")) >= 3)
    job.process.terminate()
    result = job.finish(60)
    (step,) = saved()
    assert (result.code, f"step {step} is saved" in result.err) == (143, True)
    assert 3 <= step == max(losses(cli.folder / "out")) < STEPS - 20
    cli(*SAVING, f"train.steps={step + 10}").ok()
    assert losses(cli.folder / "out") == {n: uninterrupted[n] for n in range(1, step + 11)}
    cli(*SAVING, "launch.processes=1", "train.batch_per_device=8").ok()
    assert losses(cli.folder / "out") == pytest.approx(uninterrupted, abs=1e-4)


def test_after_kill_9_during_a_save_the_last_whole_checkpoint_loads(cli, saved, uninterrupted):
    def partial():
        return [path for path in cli.folder.glob("saved/*tmp*") if path.is_dir()]

    job = cli.start(*SAVING, "checkpoint.every=1", "checkpoint.keep=100")
    wait_for(saved)
    ranks = [int(Path(cli.folder, f"pid-{rank}").read_text()) for rank in (0, 1)]

    def caught_saving():
        os.kill(ranks[0], signal.SIGSTOP)
        wait_for(lambda: ") T" in Path(f"/proc/{ranks[0]}/stat").read_text())
        return partial() or os.kill(ranks[0], signal.SIGCONT)

    wait_for(caught_saving)
    job.process.kill()
    cli.assert_no_process_left()
    assert partial()
    whole = saved()[-1]
    assert f"resuming after step {whole} " in cli(*SAVING).ok().err
    resumed = losses(cli.folder / "out")
    assert all(resumed[step] == uninterrupted[step] for step in range(whole + 1, STEPS + 1))


def test_with_restarts_a_killed_rank_costs_only_the_steps_since_the_checkpoint(
    cli, saved, uninterrupted
):
    job = cli.start(*SAVING, "checkpoint.every=20", "launch.restarts=1", PACE="0.1")
    wait_for(lambda: saved() and max(losses(cli.folder / "out")) > 22)
    os.kill(int((cli.folder / "pid-1").read_text()), signal.SIGKILL)
    result = job.finish().ok()
    assert "rank 1 was killed by SIGKILL" in result.err
    assert "resuming after step 20 " in result.err
    assert losses(cli.folder / "out") == uninterrupted
    assert cli.read("out/summary.json")["restarts"] == 1


def test_a_checkpoint_of_another_model_or_format_is_refused_and_left_alone(cli, saved):
    words = (*SMALL, "launch.processes=1", "train.steps=2", "checkpoint.dir=saved")
    cli(*words).ok()

    def contents():
        return {path: path.read_bytes() for path in cli.folder.glob("saved/**/*") if path.is_file()}

    before = contents()
    cli(*words, "model.rope_theta=500").refused("model.rope_theta is 10000.0 there, and 500.0 here")
    assert contents() == before
    cli.write("saved/jaxrig.json", '{"format": 99, "identity": {}}')
    cli(*words).refused("format 99")
    assert saved() == [2]
