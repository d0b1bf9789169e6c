"""JAX's call of cuDNN's attention: its checks of the GPU, a bias's gradient, and how it is split.

The rule for splitting takes each operand as it finds it. It raises during the compile if the keys
are split otherwise than the queries, or the sequence at all, and it hands each device the whole of
a mask or of the lengths beside a part of the batch. A script's own attention had no such limits. So
the rule is shown every operand split like the queries, over batch and heads alone, and XLA moves
what is not. `test_sharded_attention` fails if JAX's private rule changes.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from jax._src.cudnn import fused_attention_stablehlo as attention
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

_RULES = ("_dot_product_attention_fwd_partition", "_dot_product_attention_bwd_partition")
_LAYOUT_ARGUMENT, _TOKENS_FIRST = 5, 0
_BIAS, _LENGTHS, _STATISTICS = 3, (4, 5), 10
_LIKE_QUERIES = (0, 1, 2, 11, 12)  # queries, keys, values, the result and its gradient
_OFFSETS = 6  # of packed rows, which are a script's own call
_bias_is_fixed = ContextVar("bias_is_fixed", default=False)


def check_against(capability: tuple[int, int]) -> None:
    """JAX asks its default backend for the compute capability. Under `plan` that is the CPU, so it
    would refuse all that needs Hopper."""

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    attention.check_compute_capability = lambda text: capability >= version(text)
    attention.is_cuda_compute_capability_equal = lambda text: capability == version(text)


@functools.cache
def _heed_fixed_bias() -> None:
    call = attention._dot_product_attention
    signature = inspect.signature(call)

    def heeding(*arguments: Any, **named: Any) -> Any:
        bound = signature.bind(*arguments, **named)
        if _bias_is_fixed.get():
            has_bias, _ = bound.arguments["variadic_args"]
            bound.arguments["variadic_args"] = (has_bias, False)
        return call(*bound.args, **bound.kwargs)

    attention._dot_product_attention = heeding  # type: ignore[assignment]


@contextlib.contextmanager
def fixed_bias(is_fixed: bool = True) -> Iterator[None]:
    """In here cuDNN is not asked for a bias's gradient, whose workspace is as large as the scores.
    JAX asks for it even under `stop_gradient`, and up to 0.11.0 for a mask's too."""
    _heed_fixed_bias()
    before = _bias_is_fixed.set(is_fixed)
    try:
        yield
    finally:
        _bias_is_fixed.reset(before)


def _dividing(mesh: Any, axes: Any, *sizes: int) -> Any:
    names = axes if isinstance(axes, tuple) else (axes,)
    devices = math.prod(mesh.shape[name] for name in names if name)
    return axes if all(size % devices == 0 for size in sizes) else None


def _aligned(mesh: Any, operands: Sequence[Any]) -> list[Any]:
    query, key = operands[:2]
    batch, _, heads, _ = (*getattr(query.sharding, "spec", ()), None, None, None, None)[:4]
    batch, heads = _dividing(mesh, batch, query.shape[0]), _dividing(mesh, heads, key.shape[2])

    def spec(index: int, shape: Sequence[int]) -> tuple[Any, ...]:
        if not math.prod(shape):  # it is not used
            return (None,) * len(shape)
        if index in _LIKE_QUERIES:
            return batch, None, heads, None
        if index == _BIAS:
            return batch if shape[0] > 1 else None, heads if shape[1] > 1 else None, None, None
        return (batch,) if index in _LENGTHS else (batch, heads, None)

    return [
        jax.ShapeDtypeStruct(
            each.shape,
            each.dtype,
            sharding=NamedSharding(mesh, PartitionSpec(*spec(n, each.shape))),
        )
        for n, each in enumerate(operands)
    ]


def _with_aligned_operands(rule: Callable[..., Any]) -> Callable[..., Any]:
    def aligned_rule(*arguments: Any) -> Any:
        *static, mesh, operands, results = arguments
        arrays, structure = jax.tree.flatten(operands)  # jax 0.12 has an empty tuple among them
        is_ours = static[_LAYOUT_ARGUMENT] == _TOKENS_FIRST and arrays[0].ndim == 4
        if is_ours and not any(each.size for each in arrays[_OFFSETS:_STATISTICS]):
            operands = jax.tree.unflatten(structure, _aligned(mesh, arrays))
        return rule(*static, mesh, operands, results)

    return aligned_rule


@functools.cache
def align_operands() -> None:
    call = custom_partitioning.__call__

    def aligning_call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(self.partition, "__name__", None) in _RULES:
            self.partition = _with_aligned_operands(self.partition)
        return call(self, *arguments, **keywords)

    custom_partitioning.__call__ = aligning_call  # type: ignore[method-assign]
