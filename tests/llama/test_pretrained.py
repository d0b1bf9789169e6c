"""The first loss from Hugging Face weights, against Transformers' (pretrained/make.py)."""

import json

import jax
import numpy as np
import pytest

from jaxrig.train import protocol
from support import models
from support.devices import build

pytestmark = pytest.mark.ranks


def first_loss(model):
    state, batch = protocol.initial_state(model, 0), protocol.device_batch(model, 1)
    return float(jax.jit(model.evaluate)(state, batch))


@pytest.mark.parametrize("family", models.EXPECTED)
def test_each_family_gives_transformers_loss(tmp_path, family):
    """Alone from one file, and under fsdp and tp from three."""
    alone = build(*models.write_model(tmp_path / "one", family))
    words = models.write_model(tmp_path / "three", family, files=3)
    sharded = build(*words, "parallel=fsdp", "parallel.tp=2", devices=4)
    for model in (alone, sharded):
        assert first_loss(model) == pytest.approx(models.EXPECTED[family]["loss"], abs=1e-4)


@pytest.mark.slow  # it downloads the model
def test_smollm2_gives_transformers_loss_on_three_devices(tmp_path):
    """test_fine_tuning.py has it on one."""
    expected = json.loads((models.FOLDER / "smollm2.json").read_text())
    np.save(tmp_path / "ids.npy", expected["ids"])
    words = (f"data.path={tmp_path / 'ids.npy'}", f"train.seq_len={len(expected['ids']) - 1}")
    model = build(
        f"model.pretrained={expected['model']}",
        *words,
        "parallel=tp",
        "train.eval_every=0",
        devices=3,
    )
    assert first_loss(model) == pytest.approx(expected["loss"], abs=1e-4)
