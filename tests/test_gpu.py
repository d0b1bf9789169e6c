"""Real runs on this host's GPUs: `make test-gpu`. The GPU report rehearses them on the CPU."""

import os

import pytest

from support import losses

REHEARSAL = bool(os.environ.get("JAXRIG_REHEARSAL"))
PLATFORM = "cpu" if REHEARSAL else "gpu"
MODEL = ("model.cpu_kernels=false",) if REHEARSAL else ("model=llama_150m", "model.layers=4")
pytestmark = pytest.mark.ranks if REHEARSAL else pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu(shared_cli):
    return lambda *words: shared_cli(*words, JAXRIG_PLATFORM=PLATFORM)


@pytest.fixture(scope="module")
def trained(gpu):
    """The words of a job that has run for 60 steps and saved."""
    words = (*MODEL, "checkpoint.dir=saved", "run_dir=out")
    gpu(*words, "train.steps=60").ok()
    return words


def test_the_host_is_ready(gpu):
    assert f"{PLATFORM.upper()} devices gave the right sums" in gpu("doctor").ok().out


def test_a_run_uses_every_gpu_and_learns(shared_cli, gpu, trained):
    settings = gpu("env", "--json").json()
    count = settings["processes"] if REHEARSAL else len(settings["gpus"])
    summary = shared_cli.read("out/summary.json")
    assert summary["platform"] == PLATFORM
    assert summary["processes"] == summary["devices"] == count
    assert summary["last_loss"] < summary["first_loss"] * 2 / 3
    assert summary["mfu"] is None or 0 < summary["mfu"] < 1


def test_the_defaults_compute_what_the_plainest_settings_do(shared_cli, gpu, trained):
    words = ("xla=none", "precision=fp32", "model.attention=xla", "launch.mode=per_node")
    gpu(*MODEL, *words, "train.steps=10", "run_dir=plain").ok()
    fast, plain = losses(shared_cli.folder / "out"), losses(shared_cli.folder / "plain")
    assert {step: fast[step] for step in range(1, 11)} == pytest.approx(plain, rel=2e-2)


ATTENTIONS = """
import jax, numpy as np
from functools import partial

def loss(params, tokens):
    q, bias = params
    attend = partial(jax.nn.dot_product_attention, q, q[:, :, :2], q[:, :, 2:])
    windowed = attend(bias=bias, is_causal=True, local_window_size=(99, 0))
    return (attend(is_causal=True) + attend(mask=tokens[:, None, None]) + windowed).sum()

params = np.ones((2, 320, 4, 64), np.float32), np.ones((4, 320, 320), np.float32)
jax.jit(jax.grad(loss)).trace(params, np.ones((2, 320), bool))
"""


def test_cudnn_gives_the_values_and_gradients_of_the_attentions_that_it_replaces(shared_cli, gpu):
    script = shared_cli.write("attentions.py", ATTENTIONS)
    words = ("rewrite=flash", "rewrite.min_flops=0", "run_dir=fused", "--", script)
    assert "rewrite: 3 of 3 attentions fused" in gpu(*words).ok().err


def test_a_checkpoint_resumes(shared_cli, gpu, trained):
    assert "resuming after step 60" in gpu(*trained, "train.steps=63").ok().err
    assert list(losses(shared_cli.folder / "out")) == list(range(1, 64))
