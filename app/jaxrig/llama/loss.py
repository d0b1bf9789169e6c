"""The head's cross-entropy, whole or a chunk of the sequence at a time.

At long sequences the logits and their gradient are the largest arrays of a step. The loss is the
step's last operation, so a chunk's gradients can be taken at once, while its logits exist. The
backward pass then only scales them, and no matmul runs twice.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.llama.kernels import Kernel

_ROWS_TIMES_MATRIX = (((2,), (0,)), ((), ()))


def total(logits: jax.Array, targets: jax.Array, weights: jax.Array | None) -> jax.Array:
    """In fp32, but only inside fused kernels. Indexing would make the gradient a scatter, which
    needs all the logits in fp32 in memory; a mask does not."""
    logits = logits.astype(jnp.float32)
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
    return (losses if weights is None else losses * weights).sum()


def _of_chunk(linear: Kernel, x: jax.Array, kernel: jax.Array, labels: Any) -> jax.Array:
    return total(linear(x, kernel, _ROWS_TIMES_MATRIX), *labels)


def _forward(linear: Kernel, chunks: jax.Array, kernel: jax.Array, labels: Any) -> tuple[Any, Any]:
    def add(sums: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        with_gradients = jax.value_and_grad(partial(_of_chunk, linear), argnums=(0, 1))
        loss, (of_x, of_kernel) = with_gradients(chunk[0], kernel, chunk[1])
        return sums + of_kernel, (loss, of_x)

    zeros = jnp.zeros(kernel.shape, jnp.float32)
    of_kernel, (losses, of_chunks) = jax.lax.scan(add, zeros, (chunks, labels))
    return losses.sum(), (of_chunks, of_kernel)


def _backward(_: Kernel, gradients: Any, g: jax.Array) -> tuple[Any, ...]:
    return *((g * each).astype(gradients[0].dtype) for each in gradients), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _of_chunks(linear: Kernel, chunks: jax.Array, kernel: jax.Array, labels: Any) -> jax.Array:
    return jax.lax.map(lambda c: _of_chunk(linear, c[0], kernel, c[1]), (chunks, labels)).sum()


_of_chunks.defvjp(_forward, _backward)


def in_chunks(
    count: int, linear: Kernel, x: jax.Array, kernel: jax.Array, targets: jax.Array, weights: Any
) -> jax.Array:
    """`total` of the logits of `x`, which is [B, T, D]."""

    def split(values: jax.Array) -> jax.Array:
        return values.reshape(count, 1, -1, *values.shape[2:])

    return _of_chunks(linear, split(x), kernel, jax.tree.map(split, (targets, weights)))
