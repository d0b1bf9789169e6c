"""What the ranks run to try the machine: its ceilings for `bench`, and its health for `doctor`.

Every result is checked.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxrig.hardware.inventory import abilities
from jaxrig.rank import channel
from jaxrig.rank.spec import RankSpec

Row = dict[str, Any]
_MATMUL_SIZE = {"cpu": 1024, "gpu": 8192}
_MESSAGE_BYTES = {"cpu": (2**16, 2**20, 2**24), "gpu": (2**20, 2**24, 2**27, 2**30)}
_FP8_KERNEL = "__cublas$lt$matmul$f8"
_REPEATS, _CALLS = 5, 5
_COLLECTIVES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "all-reduce": lambda x: jax.lax.psum(x, "all"),
    "all-gather": lambda x: jax.lax.all_gather(x, "all", tiled=True),
    "reduce-scatter": lambda x: jax.lax.psum_scatter(x, "all", tiled=True),
}
_ATTENTION_SHAPE = (1, 128, 2, 64)  # batch, tokens, heads, head width
_ATTENTION_TOLERANCE = 0.05  # of the gradient's norm, in bf16


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median of several bursts of calls, each timed to completion."""
    bursts = []
    for _ in range(_REPEATS + 1):
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = function(*arguments)
        jax.block_until_ready(result)
        bursts.append((time.perf_counter() - start) / _CALLS)
    return float(np.median(bursts[1:]))


def _operands(dtype: Any, size: int) -> tuple[jax.Array, jax.Array]:
    """Random values: a GPU multiplies zeros with less power, and so at a higher clock."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    return jnp.asarray(a).astype(dtype), jnp.asarray(b).astype(dtype)


def _rate(multiply: Callable[..., jax.Array], a: jax.Array, b: jax.Array, right: Any) -> Row:
    """`right` is `b` the way round that makes the result `a @ right`."""
    expected = np.asarray(a[:8], np.float32) @ np.asarray(right, np.float32)
    error = np.linalg.norm(np.asarray(multiply(a, b)[:8], np.float32) - expected)
    if not error < 0.01 * np.linalg.norm(expected):
        raise RuntimeError(f"a {a.dtype} matmul gave a wrong result")
    tflops = 2 * len(a) ** 3 / _seconds(multiply, a, b) / 1e12
    return {"dtype": str(a.dtype), "size": len(a), "tflops": tflops}


def _matmul(dtype: Any, size: int) -> Row:
    a, b = _operands(dtype, size)
    return _rate(jax.jit(jnp.matmul), a, b, right=b)


def _scaled_matmul(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    """The form that XLA hands to cuBLAS as FP8, with `b` transposed as that kernel takes it."""
    return jnp.einsum("ik,jk->ij", a.astype(scale.dtype) * scale, b.astype(scale.dtype) * scale)


def fp8_matmul(size: int) -> tuple[Row, bool]:
    """Its rate, and whether it ran as FP8: XLA falls back to bf16 without a word."""
    a, b = _operands(jnp.float8_e4m3fn, size)
    scale = jnp.ones((), jnp.bfloat16)
    lowered = jax.jit(_scaled_matmul).lower(a, b, scale)
    compiled = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    row = _rate(lambda a, b: compiled(a, b, scale), a, b, right=b.T)
    return row, _FP8_KERNEL in (compiled.as_text() or "")


def _collective(kind: str, size: int) -> Row:
    """`size` is the bytes of the larger side, and bus bandwidth is defined as in nccl-tests."""
    count = jax.device_count()
    mesh = Mesh(np.array(jax.devices()), ("all",))
    part = max(size // 4 // count, 1)
    length = part if kind == "all-gather" else part * count
    sharded = partial(jax.shard_map, mesh=mesh, in_specs=P("all"), out_specs=P("all"))

    def values() -> jax.Array:  # small whole numbers, whose sums are exact
        return (jax.lax.axis_index("all") + jnp.arange(length) % 7).astype(jnp.float32)

    def mistakes(got: jax.Array) -> jax.Array:
        position = jnp.arange(got.size)
        if kind == "all-gather":
            expected = position // part + position % part % 7
        else:
            position += jax.lax.axis_index("all") * part * (kind == "reduce-scatter")
            expected = count * (count - 1) // 2 + count * (position % 7)
        return jnp.sum(got != expected, keepdims=True)

    data = jax.jit(sharded(values, in_specs=()))()
    run = jax.jit(sharded(_COLLECTIVES[kind], check_vma=False))
    wrong = jax.jit(sharded(mistakes, check_vma=False))(run(data))
    if any(np.asarray(shard.data).any() for shard in wrong.addressable_shards):
        raise RuntimeError(f"the {kind} of {size} bytes gave a wrong result")
    seconds = _seconds(run, data)
    traffic = 4 * part * (count - 1) * (2 if kind == "all-reduce" else 1)
    return {
        "kind": kind,
        "bytes": 4 * part * count,
        "seconds": seconds,
        "bus_gb_per_second": traffic / seconds / 1e9,
    }


def measure(spec: RankSpec) -> None:
    dtypes = (jnp.float32, jnp.bfloat16, jnp.float16)
    sizes = _MESSAGE_BYTES[spec.platform] if spec.devices > 1 else ()
    collectives = [_collective(kind, size) for kind in _COLLECTIVES for size in sizes]
    matmuls = [_matmul(dtype, _MATMUL_SIZE[spec.platform]) for dtype in dtypes]
    assert spec.config is not None
    if "fp8" in abilities(spec.config.gpu.name).matmul_units:
        row, as_fp8 = fp8_matmul(_MATMUL_SIZE[spec.platform])
        matmuls += [row] if as_fp8 else []
    channel.emit("result", matmuls=matmuls, collectives=collectives)


def _gradient(x: jax.Array, implementation: Any) -> jax.Array:
    """It takes both of cuDNN's kernels, the forward one and the backward."""
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation=implementation)
    return jax.vjp(lambda x: attend(x, x, x), x)[1](x)[0].astype(jnp.float32)


def _attention_error(x: jax.Array) -> jax.Array:
    expected = _gradient(x, "xla")
    return jnp.linalg.norm(_gradient(x, "cudnn") - expected) / jnp.linalg.norm(expected)


def _cudnn_fault() -> str | None:
    x = np.random.default_rng(0).standard_normal(_ATTENTION_SHAPE).astype(jnp.bfloat16)
    try:
        error = float(jax.jit(_attention_error)(x))
    except (RuntimeError, NotImplementedError) as failure:
        return str(failure).strip().partition("\n")[0]
    if error < _ATTENTION_TOLERANCE:
        return None
    return f"its attention is {error:.0%} off XLA's own"


def check(spec: RankSpec) -> None:
    """For `doctor`: an all-reduce, and cuDNN against XLA's own code."""
    assert spec.config is not None
    channel.emit("result", **_collective("all-reduce", 2**20))
    if abilities(spec.config.gpu.name).cudnn_attention:
        channel.emit("result", cudnn_fault=_cudnn_fault())
