"""The built-in Workload: the decoder, trained with AdamW on next-token prediction.

`train_step` is the step. What it calls is in these files:

    data/batch.py          what it trains on, and how the loss is counted
    llama/gradients.py     one device's loss and gradients, over the microbatches
    llama/forward.py       embedding, layers, head and loss; a layer is in layers.py
    llama/sharding.py      where each weight and each part of a sequence lives
    llama/lora.py          the adapter and the frozen base, where lora.rank is set
    llama/inputs.py        the data and the pretrained weights, and what a checkpoint says of them
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrig.config import layout
from jaxrig.config.schema import Config, TrainConfig
from jaxrig.data import corpus as data
from jaxrig.data.batch import Batch
from jaxrig.llama import lora
from jaxrig.llama.config import ROWS
from jaxrig.llama.forward import Forward
from jaxrig.llama.gradients import Gradients, Rows
from jaxrig.llama.inputs import Inputs
from jaxrig.llama.layers import init_params
from jaxrig.llama.sharding import BATCH, Placement, is_matrix, names_in, own_rows, split_axes
from jaxrig.llama.sizing import LlamaSizing, flops_per_token
from jaxrig.train import protocol
from jaxrig.util.errors import UsageError

_FINAL_RATE = 0.1  # of train.learning_rate, where it decays
State = dict[str, Any]


def _learning_rate(train: TrainConfig, count: Any) -> jax.Array:
    """After `count` updates. It never depends on train.steps, so a run can be resumed with more."""
    rate = train.learning_rate * jnp.minimum(1, (count + 1) / max(train.warmup_steps, 1))
    if train.decay_steps is not None:
        steps = max(train.decay_steps - train.warmup_steps, 1)
        cosine = optax.cosine_decay_schedule(1.0, steps, alpha=_FINAL_RATE)
        rate *= cosine(jnp.maximum(count - train.warmup_steps, 0))
    return rate


def _count(state: State) -> jax.Array:
    """Of our optimizer's updates so far."""
    (_, count), *_ = optax.tree.get_all_with_path(state["optimizer"], "count")
    return count


def _frozen(state: State) -> tuple[Any, ...]:
    """LoRA's base, as further arguments."""
    return (state["base"],) if "base" in state else ()


class Transformer:
    sizing = LlamaSizing

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self._cp = layout.of(config).cp
        self._batch_spec = BATCH
        if self._cp > 1:  # `own_rows` goes on from there
            self._batch_spec = P("dp")
        self._placement = Placement(config, mesh.shape)
        self._gradients = Gradients(config, mesh.shape)
        self.optimizer = self.optimizer_for(partial(_learning_rate, config.train))
        self._with_our_rate = None  # a subclass's optimizer may have a rate of its own
        if type(self).optimizer_for is Transformer.optimizer_for:
            self._with_our_rate = self.optimizer
        self.rows = layout.global_rows(config)
        self.tokens_per_step = self.rows * config.train.seq_len
        self.flops_per_step = self.tokens_per_step * flops_per_token(config)
        self.layer_parameters = config.model.layer_parameters
        self.state_shapes = jax.tree.map_with_path(
            lambda path, leaf: jax.ShapeDtypeStruct(
                leaf.shape,
                leaf.dtype,
                sharding=NamedSharding(mesh, self._placement.spec(path, leaf)),
            ),
            jax.eval_shape(lambda: self.init(jax.random.key(0))),
        )
        self.batch_shapes = self._batch_shapes()
        self.unsaved_state = ("base",) if config.lora.rank else ()
        self._skipped_rows = 0

    def _batch_shapes(self) -> Any:
        def rows(length: int) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(self.mesh, self._batch_spec)
            return jax.ShapeDtypeStruct((self.rows, length), jnp.int32, sharding=sharding)

        seq_len, isolates = self.config.train.seq_len, self.config.data.isolates
        if not (self.config.data.conversations or isolates):
            return rows(seq_len + 1)
        part = rows(seq_len)
        return Batch(part, part, part, part, part) if isolates else Batch(part, part, part)

    def optimizer_for(self, learning_rate: optax.Schedule) -> optax.GradientTransformation:
        """A subclass may return another. Its state is sharded like the weights that it mirrors."""
        train = self.config.train

        def matrices(params: Any) -> Any:
            if self.config.lora.rank:  # not the rows of lora.tokens, which do not start at zero
                return jax.tree.map_with_path(lambda path, _: ROWS not in names_in(path), params)
            return jax.tree.map_with_path(lambda path, _: is_matrix(path), params)

        return optax.chain(
            optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
            optax.adamw(learning_rate, b2=0.95, weight_decay=train.weight_decay, mask=matrices),
        )

    def train_step(self, state: State, batch: Rows) -> tuple[State, jax.Array, dict[str, Any]]:
        """The next state, the loss, and more to record."""
        loss, gradients = self.loss_and_gradients(state["params"], batch, *_frozen(state))
        with jax.named_scope("optimizer"):
            updates, moments = self.optimizer.update(gradients, state["optimizer"], state["params"])
            if self.config.lora.tokens and self.optimizer is self._with_our_rate:
                updates = lora.with_faster_rows(updates, state["base"], _count(state))
            params = optax.apply_updates(state["params"], updates)
            # Before clipping, and spelt as the clipping does, so that XLA computes it once.
            metrics = {"grad_norm": jnp.sqrt(optax.tree.norm(gradients, squared=True))}
        if self.optimizer is self._with_our_rate:
            metrics["learning_rate"] = _learning_rate(self.config.train, _count(state))
        return state | {"params": params, "optimizer": moments}, loss, metrics

    def loss_and_gradients(self, params: Any, batch: Rows, *base: Any) -> tuple[jax.Array, Any]:
        """The loss is the mean over the counted tokens of all devices and microbatches."""

        def on_device(*arguments: Any) -> tuple[jax.Array, Any]:
            share, gradients = self._gradients(*arguments)
            return self._total(share), gradients

        results = (P(), self._placement.specs(params))
        return self._on_each_device(on_device, results, params, batch, *base)

    def evaluate(self, state: State, batch: Rows) -> jax.Array:
        def on_device(*arguments: Any) -> jax.Array:
            return self._total(self._gradients.loss(*arguments))

        return self._on_each_device(on_device, P(), state["params"], batch, *_frozen(state))

    def step(self, state: State, batch: Rows) -> tuple[State, jax.Array]:
        return self.train_step(state, batch)[:2]

    def metrics(self, state: State, batch: Rows) -> tuple[State, jax.Array, dict[str, Any]]:
        return self.train_step(state, batch)

    @property
    def forward(self) -> Forward:
        return self._gradients.forward

    @forward.setter
    def forward(self, _: Any) -> None:
        raise UsageError(
            f"{type(self).__name__} sets `forward`, which training would not use",
            remedy="override `step`, or write a Workload (docs/workloads.md)",
        )

    def _on_each_device(self, function: Any, results: Any, params: Any, *rest: Any) -> Any:
        """`function(params, batch, *base)` on each device's shards. llama/forward.py says why."""

        def on_own_rows(params: Any, rows: Rows, *base: Any) -> Any:
            return function(params, own_rows(rows, self.mesh.shape, self._cp), *base)

        weights, *base = map(self._placement.specs, (params, *rest[1:]))
        specs = (weights, self._batch_spec, *base)
        return jax.shard_map(
            on_own_rows, mesh=self.mesh, in_specs=specs, out_specs=results, check_vma=False
        )(params, *rest)

    def _total(self, share: jax.Array) -> jax.Array:
        return jax.lax.psum(share, split_axes(self.mesh.shape, *self.mesh.axis_names))

    def _state_of(self, params: Any) -> State:
        return {"params": params, "optimizer": self.optimizer.init(params)}

    def init(self, key: jax.Array) -> State:
        if self.config.lora.rank is None:
            return self._state_of(init_params(self.config.model, key))
        base = lora.random_base(self.config, key)
        return self._state_of(lora.init_adapters(self.config, key, base)) | {"base": base}

    def load(self) -> State | None:
        if self.config.model.pretrained is None:
            return None
        weights, shapes = self._inputs.weights, self.state_shapes
        assert weights is not None
        if self.config.lora.rank is None:
            params = jax.tree.map(protocol.on_devices, shapes["params"], weights.tree())
            moments = protocol.shardings(shapes["optimizer"])
            init = jax.jit(self.optimizer.init, out_shardings=moments)
            state = {"params": params, "optimizer": init(params)}
        else:
            trained = protocol.shardings({key: shapes[key] for key in ("params", "optimizer")})
            base = lora.pretrained_base(self.config, weights.tree())
            base = jax.tree.map(protocol.on_devices, shapes["base"], base)
            state = jax.jit(
                lambda key, base: self._state_of(lora.init_adapters(self.config, key, base)),
                out_shardings=trained,
            )(jax.random.key(self.config.train.seed), base)
            state["base"] = base
        weights.check_unchanged()
        return state

    def validation_batches(self) -> list[Any]:
        """Whole microbatches. The rows that fill the last one do not count."""
        held_out = self._inputs.validation
        if held_out is None:
            return []
        rows = self.rows // self.config.train.accumulate
        wanted = min(held_out.windows, self.config.train.eval_sequences)
        takes_weights = type(self).evaluate is Transformer.evaluate
        batches = []
        for first in range(0, wanted, rows):
            numbers = np.arange(first, first + rows)
            batch = data.stacked([held_out.sequence(int(n) % wanted) for n in numbers])
            if wanted % rows and (takes_weights or isinstance(batch, Batch)):
                batch = Batch.of(batch).of_rows(numbers < wanted)
            batches.append(batch)
        return batches

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.config)

    def fix_inputs(self) -> dict[str, Any]:
        return self._inputs.record()

    def data_identity(self) -> dict[str, Any]:
        return self._inputs.identity

    def source_files(self) -> dict[str, Path]:
        return self._inputs.source_files()

    def batch(self, step: int) -> Any:
        rows = data.Rows(self._inputs.training, self.position(step - 1), self.rows)
        return rows.parts(self.batch_shapes) if isinstance(self.batch_shapes, Batch) else rows

    def position(self, step: int) -> int:
        """How many sequences have been read when `step` is done."""
        return self._skipped_rows + step * self.rows

    def seek(self, step: int, position: int) -> None:
        """Go on from a checkpoint, which another global batch may have written."""
        self._skipped_rows = position - step * self.rows
