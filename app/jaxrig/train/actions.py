"""What training does between steps, now and then. The loop knows these only as `Action`s."""

import statistics
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.config.schema import Config
from jaxrig.data.batch import Batch
from jaxrig.train import protocol

if TYPE_CHECKING:  # Orbax takes seconds to import
    from jaxrig.train.checkpoints import Checkpoints

DEFAULT_EVAL_EVERY = 100


class Action:
    """All ranks run an action at the same steps, once that step's loss is known to be finite."""

    def is_due(self, step: int) -> bool:
        raise NotImplementedError

    def run(self, step: int, state: Any) -> dict[str, float]:
        """Returns metrics to record with the step."""
        raise NotImplementedError

    def end(self, step: int, state: Any) -> None:
        """Training has finished or was stopped after `step`."""

    def close(self) -> None:
        """Called last, also when training has diverged."""


class Saving(Action):
    def __init__(self, checkpoints: "Checkpoints", every: int) -> None:
        self.checkpoints, self.every = checkpoints, every

    def is_due(self, step: int) -> bool:
        self.checkpoints.check()
        return step % self.every == 0

    def run(self, step: int, state: Any) -> dict[str, float]:
        self.checkpoints.save(step, state)
        return {}

    def end(self, step: int, state: Any) -> None:
        self.checkpoints.save(step, state)

    def close(self) -> None:
        self.checkpoints.close()


class Validation(Action):
    """The first step and the last are scored too, so that even a short run shows a trend."""

    def __init__(self, config: Config, workload: Any, mesh: Mesh, batches: list[Any]) -> None:
        self.every = config.train.eval_every or DEFAULT_EVAL_EVERY
        self.last_step = config.train.steps
        self.shapes, self.batches = workload.batch_shapes, batches
        self.loss = jax.jit(workload.evaluate, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step in (1, self.last_step)

    def run(self, step: int, state: Any) -> dict[str, float]:
        losses, counts = [], []
        for batch in self.batches:
            shapes, count = self.shapes, 1
            if isinstance(batch, Batch):  # its loss is a mean over its own counted tokens
                like = jax.tree.leaves(self.shapes)[0]
                shapes, count = jax.tree.map(lambda _, like=like: like, batch), int(batch.count())
            losses.append(self.loss(state, jax.tree.map(_placed, shapes, batch)))
            counts.append(count)
        return {"val_loss": statistics.fmean(map(float, losses), counts)}


def _placed(training: jax.ShapeDtypeStruct, leaf: Any) -> jax.Array:
    """Like a leaf of a training batch, but it may have another number of rows."""
    shape = jax.ShapeDtypeStruct(np.shape(leaf), training.dtype, sharding=training.sharding)
    return protocol.on_devices(shape, leaf)


def validation(config: Config, workload: Any, mesh: Mesh) -> list[Action]:
    able = hasattr(workload, "evaluate") and hasattr(workload, "validation_batches")
    if config.train.eval_every and not able:
        protocol.note(
            "train.eval_every does nothing: the workload lacks evaluate or validation_batches"
        )
    if not able or config.train.eval_every == 0:
        return []
    batches = list(workload.validation_batches())
    return [Validation(config, workload, mesh, batches)] if batches else []
