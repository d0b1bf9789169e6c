"""Real runs on this host's GPUs: `make test-gpu`."""

import pytest

from support import losses

pytestmark = pytest.mark.gpu
MODEL = ("model=llama_150m", "model.layers=4")


@pytest.fixture
def gpu(cli):
    return lambda *words: cli(*words, JAXRIG_PLATFORM="gpu")


def test_the_host_is_ready(gpu):
    assert "GPU devices gave the right sums" in gpu("doctor").ok().out


def test_a_run_uses_every_gpu_and_learns(cli, gpu):
    count = len(gpu("env", "--json").json()["gpus"])
    gpu(*MODEL, "train.steps=60", "run_dir=out").ok()
    summary = cli.read("out/summary.json")
    assert (summary["platform"], summary["processes"], summary["devices"]) == ("gpu", count, count)
    assert summary["last_loss"] < summary["first_loss"] * 2 / 3
    assert summary["mfu"] is None or 0 < summary["mfu"] < 1


def test_the_defaults_compute_what_the_plainest_settings_do(cli, gpu):
    plain = ("xla=none", "precision=fp32", "model.attention=xla", "launch.mode=per_node")
    for name, words in (("fast", ()), ("plain", plain)):
        gpu(*MODEL, "train.steps=10", f"run_dir={name}", *words).ok()
    assert losses(cli.folder / "fast") == pytest.approx(losses(cli.folder / "plain"), rel=2e-2)


def test_a_checkpoint_resumes(cli, gpu):
    for steps in (3, 6):
        gpu(*MODEL, f"train.steps={steps}", "checkpoint.dir=saved", "run_dir=out").ok()
    assert list(losses(cli.folder / "out")) == [1, 2, 3, 4, 5, 6]
