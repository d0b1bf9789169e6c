"""A save to a slow disk, with the real Orbax in this process."""

import threading
from types import SimpleNamespace

import jax
import orbax.checkpoint as ocp
import pytest

from jaxrig.rank.channel import Fatal
from jaxrig.train.checkpoints import Checkpoints
from support import config_of

pytestmark = pytest.mark.ranks


def test_a_save_past_its_limit_names_the_key_that_raises_it(tmp_path, monkeypatch):
    disk_answers, write = threading.Event(), ocp.JsonCheckpointHandler._save_fn

    async def slow_write(*arguments):
        disk_answers.wait(60)
        return await write(*arguments)

    monkeypatch.setattr(ocp.JsonCheckpointHandler, "_save_fn", slow_write)
    config = config_of(f"checkpoint.dir={tmp_path}", "checkpoint.timeout_seconds=1")
    state = {"w": jax.numpy.ones(4)}
    checkpoints = Checkpoints(config, SimpleNamespace(state_shapes=state))
    checkpoints.save(1, state)
    with pytest.raises(Fatal, match=r"step 1 .* more than 1 s") as raised:
        checkpoints.close()
    disk_answers.set()
    assert "raise checkpoint.timeout_seconds" in raised.value.remedy
    assert not (tmp_path / "1").exists()
