"""One device's share of the loss: embedding, layers, pipeline stages and the head.

Gradients are reduced by hand. Left to itself, JAX would transpose each gather into a reduction of
the same dtype, and XLA's partitioner would choose where the sums over replicas go. We want to
choose both: the dtype sets the traffic, and the place sets what can overlap it. So this code runs
under `shard_map` with `check_vma=False`, where JAX adds no collective of its own, and every weight
comes in through `fetch` or `replicated`, whose backward pass sums its gradient over the devices
that used it. A weight that came in any other way would silently train on one device's gradient.

At long sequences the logits and their gradient are the largest arrays of a step, so the loss can
take a chunk of the sequence at a time. It is the step's last operation, so a chunk's gradients are
taken at once, while its logits exist. The backward pass only scales them, and no matmul runs twice.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrig import fp8
from jaxrig.config import layout
from jaxrig.config.schema import BATCH_AXES, COMPUTE_PRECISIONS, PRECISIONS, Config
from jaxrig.data.batch import Batch
from jaxrig.llama import kernels, memory, sharding
from jaxrig.llama.config import ROWS
from jaxrig.llama.kernels import Kernel
from jaxrig.llama.layers import LOW_RANK, Block, Head, rope_angles
from jaxrig.llama.sharding import Placement, fetch, is_packed, replicated, split_axes, stacked

_ROWS_TIMES_MATRIX = (((2,), (0,)), ((), ()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainedRows:
    """LoRA's rows in place of some of a frozen table's. Put into the table, they would cost the
    gradient of all of it."""

    values: jax.Array  # [tokens, width]
    tokens: tuple[int, ...] = field(metadata={"static": True})

    def places(self, vocab: int) -> np.ndarray:
        """Of each token among the values, or -1."""
        places = np.full(vocab, -1, np.int32)
        places[list(self.tokens)] = range(len(self.tokens))
        return places

    def logits(self, x: jax.Array) -> jax.Array:
        return jnp.dot(x, self.values.T, preferred_element_type=jnp.float32)


def total(logits: jax.Array, targets: jax.Array, weights: jax.Array | None) -> jax.Array:
    """In fp32, but only inside fused kernels. Indexing would make the gradient a scatter, which
    needs all the logits in fp32 in memory; a mask does not."""
    logits = logits.astype(jnp.float32)
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
    return (losses if weights is None else losses * weights).sum()


def _total_with_rows(
    logits: jax.Array, x: jax.Array, rows: TrainedRows, targets: jax.Array, weights: Any
) -> jax.Array:
    """`total`, with the rows' logits in place of their tokens'. Masks spare a scatter here too."""
    vocab = logits.shape[-1]
    frozen, own = rows.places(vocab) < 0, rows.logits(x)
    logits = logits.astype(jnp.float32)
    of_frozen = jax.nn.logsumexp(jnp.where(frozen, logits, -jnp.inf), axis=-1)
    losses = jnp.logaddexp(of_frozen, jax.nn.logsumexp(own, axis=-1))
    losses -= jnp.where((targets[..., None] == jnp.arange(vocab)) & frozen, logits, 0).sum(axis=-1)
    losses -= jnp.where(targets[..., None] == np.array(rows.tokens), own, 0).sum(axis=-1)
    return (losses if weights is None else losses * weights).sum()


def _of_chunk(linear: Kernel, x: jax.Array, head: Any, labels: Any) -> jax.Array:
    """`head` is the kernel, and its TrainedRows or None."""
    kernel, rows = head
    logits = linear(x, kernel, _ROWS_TIMES_MATRIX)
    return total(logits, *labels) if rows is None else _total_with_rows(logits, x, rows, *labels)


def _forward(linear: Kernel, chunks: jax.Array, head: Any, labels: Any) -> tuple[Any, Any]:
    def add(sums: Any, chunk: Any) -> tuple[Any, Any]:
        with_gradients = jax.value_and_grad(partial(_of_chunk, linear), argnums=(0, 1))
        loss, (of_x, of_head) = with_gradients(chunk[0], head, chunk[1])
        return jax.tree.map(jnp.add, sums, of_head), (loss, of_x)

    zeros = jax.tree.map(lambda weight: jnp.zeros(weight.shape, jnp.float32), head)
    of_head, (losses, of_chunks) = jax.lax.scan(add, zeros, (chunks, labels))
    return losses.sum(), (of_chunks, of_head)


def _backward(_: Kernel, gradients: Any, g: jax.Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda each: (g * each).astype(gradients[0].dtype), gradients), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _of_chunks(linear: Kernel, chunks: jax.Array, head: Any, labels: Any) -> jax.Array:
    return jax.lax.map(lambda c: _of_chunk(linear, c[0], head, c[1]), (chunks, labels)).sum()


_of_chunks.defvjp(_forward, _backward)


def in_chunks(
    count: int,
    linear: Kernel,
    x: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: Any,
    rows: TrainedRows | None = None,
) -> jax.Array:
    """`total` of the logits of `x`, which is [B, T, D]."""

    def split(values: jax.Array) -> jax.Array:
        return values.reshape(count, 1, -1, *values.shape[2:])

    return _of_chunks(linear, split(x), (kernel, rows), jax.tree.map(split, (targets, weights)))


DTYPES = {name: getattr(jnp, PRECISIONS[name].dtype) for name in COMPUTE_PRECISIONS}
_MAKE_WHOLE_WEIGHTS = ("all_gather", "convert_element_type", "custom_vjp_call")  # primitives
Packing = tuple[jax.Array, jax.Array] | None  # the segments and the positions, each [B, T]
Stage = Callable[[jax.Array, Packing], jax.Array]


def _remat_policy(config: Config) -> Callable[..., bool]:
    """What a layer keeps for its backward pass. Gathered weights are never among it."""
    kept = config.model.kept
    named = jax.checkpoint_policies.save_only_these_names(*kept, fp8.SCALE, LOW_RANK)
    # An FP8 operand that was kept would be kept in bf16, and then multiplied in bf16.
    everything = config.model.remat == "none" and config.precision.matmuls != "fp8"

    def keep(primitive: Any, *arguments: Any, **parameters: Any) -> bool:
        if everything:
            return primitive.name not in _MAKE_WHOLE_WEIGHTS
        # cuDNN's softmax statistics cannot be named from outside, so its primitive is.
        if primitive.name.startswith("dot_product_attention_fwd"):
            return "attention" in kept
        return named(primitive, *arguments, **parameters)

    return keep


class Forward:
    """Call its methods under `shard_map`.

    Over the `deferred` mesh axes it neither gathers weights nor sums gradients: the caller does
    both, once for several calls. Over the `gathered` ones it only sums.
    """

    def __init__(
        self,
        config: Config,
        sizes: Mapping[str, int],
        deferred: tuple[str, ...] = (),
        gathered: tuple[str, ...] = (),
    ) -> None:
        self.config, self.sizes, self.deferred = config, sizes, deferred
        self.placement = Placement(config, sizes)
        self.dtype = DTYPES[config.precision.name]
        self.fetch = partial(
            fetch, dtype=self.dtype, reduce_dtype=DTYPES[config.precision.reduce], gathered=gathered
        )
        self.kernels, self.cp = kernels.choose(config), layout.of(config).cp
        if self.cp > 1:
            attention = sharding.across_devices(self.kernels.attention, sizes, self.cp)
            self.kernels = replace(self.kernels, attention=attention, sequence_parts=self.cp)
        model, tp = config.model, sizes["tp"]
        self.block = nnx.graphdef(
            nnx.eval_shape(lambda: Block(model, self.dtype, tp, nnx.Rngs(0), self.kernels))
        )
        self.head = nnx.graphdef(
            nnx.eval_shape(lambda: Head(model, self.dtype, nnx.Rngs(0), self.kernels))
        )

    def total(self, params: Any, batch: Batch) -> jax.Array:
        """The sum of the losses of this device's counted tokens."""

        def inputs(values: jax.Array) -> jax.Array:
            return self._share(sharding.own_part(values, self.cp), "tp")

        labels = (batch.targets, batch.weights)
        targets, weights = jax.tree.map(lambda values: self._share(inputs(values), "pp"), labels)
        packing = () if batch.segments is None else ((batch.segments, batch.positions),)
        chunks = self.config.model.loss_chunks or 1
        if chunks == 1 and not self.config.lora.tokens:
            return total(self.logits(params, inputs(batch.tokens), *packing), targets, weights)
        x, head = self._before_the_head(params, inputs(batch.tokens), *packing)
        with jax.named_scope("head"):
            linear, kernel = self.kernels.head_linear, head.logits.kernel[...]
            rows = self._rows(params, "head", self.dtype)
            return in_chunks(chunks, linear, head.norm(x), kernel, targets, weights, rows)

    def count(self, rows: jax.Array | Batch) -> Any:
        """The counted tokens of all devices. With no weights, it is known before the step runs."""
        counted = jax.lax.psum(Batch.of(rows).count(), split_axes(self.sizes, *BATCH_AXES))
        return jnp.maximum(counted // self.cp, 1)

    def logits(self, params: Any, inputs: jax.Array, packing: Packing = None) -> jax.Array:
        """[B, T/(cp tp)] to [B, T/(cp tp pp), vocab]."""
        x, head = self._before_the_head(params, inputs, packing)
        with jax.named_scope("head"):
            logits = head(x)
            if rows := self._rows(params, "head", self.dtype):
                own = rows.logits(head.norm(x)).astype(logits.dtype)
                return logits.at[..., np.array(rows.tokens)].set(own)
            return logits

    def _rows(self, params: Any, part: str, dtype: Any) -> TrainedRows | None:
        """Of the embedding or the head."""
        if not self.config.lora.tokens:
            return None
        values = params["embed" if self.config.model.tied else part][ROWS]
        values = self._replicated(values, *self.sizes).astype(dtype)
        return TrainedRows(values, self.config.lora.tokens)

    def _before_the_head(
        self, params: Any, inputs: jax.Array, packing: Packing = None
    ) -> tuple[jax.Array, Head]:
        whole = partial(
            self.fetch, gather=self._axes("tp", "fsdp"), replicas=self._axes("dp", "pp")
        )
        with jax.named_scope("embed"):
            table = whole(params["embed"]["embedding"], axis=self.placement.embedding_axis)
            # Through fp32, so that the gradient of a frequent token is not summed in bf16.
            x = table.astype(jnp.float32)[inputs].astype(self.dtype)
            if rows := self._rows(params, "embed", jnp.float32):
                places = jnp.asarray(rows.places(len(table)))[inputs]
                x = jnp.where(places[..., None] < 0, x, rows.values[places].astype(self.dtype))
        stage = self._stage(params["layers"])
        x = self._pipeline(stage, x, packing) if self.sizes["pp"] > 1 else stage(x, packing)
        with jax.named_scope("head"):
            head = params["head"]
            norm = self._replicated(head["norm"], *self.sizes)
            kernel = table.T if self.config.model.tied else whole(head["logits"]["kernel"])
            return x, nnx.merge(self.head, {"norm": norm, "logits": {"kernel": kernel}})

    def _axes(self, *axes: str) -> tuple[str, ...]:
        """Those of the axes that need a collective here."""
        return tuple(axis for axis in split_axes(self.sizes, *axes) if axis not in self.deferred)

    def _replicated(self, weights: Any, *axes: str) -> Any:
        same = partial(replicated, replicas=self._axes(*axes))
        return jax.tree.map(same, weights, is_leaf=is_packed)

    def _vectors(self, layers: dict[str, Any]) -> dict[str, Any]:
        """Norm scales and biases. Their gradients are tiny, so they are summed outside the loop."""
        vectors = {}
        for name, module in layers.items():
            if "scale" in module:
                vectors[name] = self._replicated(module, "dp", "fsdp", "tp")
            elif "bias" in module:  # each tp device has columns of its own
                vectors[name] = {"bias": self._replicated(module["bias"], "dp", "fsdp")}
        return vectors

    def _adapters(self, layers: dict[str, Any]) -> dict[str, Any]:
        """LoRA's A and B, ready to multiply. Like the vectors, they are summed outside the loop."""
        adapters: dict[str, Any] = {}
        for each in self.placement.table:
            if each.path[-1] in ("lora_a", "lora_b"):
                _, name, key = each.path
                copies = ("dp", "fsdp") if "tp" in each.axes else ("dp", "fsdp", "tp")
                matrix = self._replicated(layers[name][key], *copies)
                if key == "lora_b":
                    matrix *= self.config.lora.scale
                adapters.setdefault(name, []).append(matrix.astype(self.dtype))
        return adapters

    def _stage(self, layers: dict[str, Any]) -> Stage:
        """This device's layers as one function."""
        model = self.config.model
        vectors, adapters = self._vectors(layers), self._adapters(layers)
        matrices = {
            name: stacked(module["kernel"]) for name, module in layers.items() if "kernel" in module
        }

        # Summing a layer's gradient over dp inside the loop lets the next layer's compute hide it.
        # Where nothing overlaps, or where a pipeline runs each layer many times, once is better.
        replicas = self._axes("dp")
        if (self.sizes["pp"] > 1 or not self.kernels.overlaps) and not adapters:
            matrices, replicas = self._replicated(matrices, "dp"), ()
        whole = partial(self.fetch, gather=self._axes("fsdp"), replicas=replicas)
        same_in_a_loop = self.sizes["pp"] > 1 or not self._axes("fsdp") or bool(model.gather_once)

        # Without a loop between them, XLA merges a recomputed value with the forward pass's. The
        # barrier against that also stops prefetching, so it is only for where memory is the aim.
        barrier = memory.is_unrolled(self.config) and not memory.keeps_all_matmuls(model)

        @partial(jax.checkpoint, policy=_remat_policy(self.config), prevent_cse=barrier)
        def layer(shared: tuple[Any, Any], x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            own_vectors, own_matrices, own_adapters = own
            beside = jax.lax.stop_gradient(x) if same_in_a_loop else None
            weights = dict(own_vectors)
            for name, shard in own_matrices.items():
                weights[name] = {**own_vectors.get(name, {}), "kernel": whole(shard, beside=beside)}
            return nnx.merge(self.block, weights)(x, *shared, own_adapters), None

        def stage(x: jax.Array, packing: Packing) -> jax.Array:
            segments, positions = packing or (None, None)
            seq_len = self.config.train.seq_len
            if self.cp > 1:
                whole_row = jnp.arange(seq_len)[None] if positions is None else positions
                positions = sharding.own_part(whole_row, self.cp)
            rope = rope_angles(model, seq_len, positions)
            each, per_layer = partial(layer, (rope, segments)), (vectors, matrices, adapters)
            with jax.named_scope("layers"):
                return jax.lax.scan(each, x, per_layer, unroll=model.unroll or 1)[0]

        return stage

    def _pipeline(self, stage: Stage, x: jax.Array, packing: Packing) -> jax.Array:
        """GPipe: at tick t, stage s works on microbatch t - s. The backward pass runs it back."""
        stages, microbatches = self.sizes["pp"], layout.of(self.config).microbatches
        index = jax.lax.axis_index("pp")
        chain = [(source, source + 1) for source in range(stages - 1)]

        def tick(previous: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
            fresh, own_packing = given
            arrived = jnp.where(index == 0, fresh, jax.lax.ppermute(previous, "pp", chain))
            output = stage(arrived, own_packing)
            return output, output

        def by_tick(rows: jax.Array) -> jax.Array:
            split = rows.reshape(microbatches, -1, *rows.shape[1:])
            return jnp.pad(split, [(0, stages - 1)] + [(0, 0)] * rows.ndim)

        feed = by_tick(x)
        delayed = jax.tree.map(lambda rows: jnp.roll(by_tick(rows), index, axis=0), packing)
        outputs = jax.lax.scan(tick, jnp.zeros_like(feed[0]), (feed, delayed))[1][stages - 1 :]
        # Only the last stage has results. It deals them out, so all stages share the head's work.
        results = jnp.where(index == stages - 1, outputs.reshape(x.shape), 0)
        return jax.lax.psum_scatter(results, "pp", scatter_dimension=1, tiled=True)

    def _share(self, tokens: jax.Array, axis: str) -> jax.Array:
        """This device's part of the sequence."""
        if self.sizes[axis] == 1:
            return tokens
        length = tokens.shape[1] // self.sizes[axis]
        return jax.lax.dynamic_slice_in_dim(tokens, jax.lax.axis_index(axis) * length, length, 1)
