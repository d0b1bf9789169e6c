"""The rank that answers prompts, with one compiled program for all of its models.

It runs training's own `Block`, with an attention that keeps each layer's keys and values. Prompts
are padded on the left, so that all of them write to the same place of that cache. A long prompt is
read a chunk at a time. Shapes are as in layers.py; L is the layers, and S the cache's length.
"""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrig.llama import generate_source
from jaxrig.llama.config import ModelConfig, parameters
from jaxrig.llama.forward import DTYPES
from jaxrig.llama.generate_source import REQUEST, Request, Source
from jaxrig.llama.kernels import Kernels
from jaxrig.llama.layers import Block, Head, rope_angles
from jaxrig.rank import channel
from jaxrig.rank.spec import RankSpec

_CHUNK = 64  # tokens
Cache = tuple[jax.Array, jax.Array]  # the keys and the values, each [L, B, S, K, H]


def _on_devices(source: Source, dtype: Any, mesh: Mesh) -> dict[str, Any]:
    """Matrices are split as under tensor parallelism. The host holds one parameter at a time."""
    model, params = source.model, {}
    owners = {name: each for each in parameters(model) for name in each.names(model)}
    waiting: dict[str, np.ndarray] = {}
    for name, value in source.tensors:
        each = owners[name]
        value = value.T if each.transposed else value
        waiting[name] = value.astype(dtype) if each.is_matrix else value
        if not waiting.keys() >= {*each.names(model)}:
            continue
        parts = [waiting.pop(name) for name in each.names(model)]
        whole = np.stack(parts) if each.stacked else parts[0]
        axes: list[str | None] = [None] * whole.ndim
        axis = -1 if each.axes[-1:] == ("tp",) else -2
        if each.is_matrix and whole.shape[axis] % mesh.size == 0:
            axes[axis] = "tp"
        params[each.path] = jax.device_put(whole, NamedSharding(mesh, P(*axes)))
    return traverse_util.unflatten_dict(params)


def _read(
    model: ModelConfig, params: Any, padding: jax.Array, tokens: jax.Array, first: Any, cache: Cache
) -> tuple[jax.Array, Cache]:
    """`tokens` [B, T] go into the cache from place `first` on. Gives the last one's state."""
    own, places = first + jnp.arange(tokens.shape[1]), jnp.arange(cache[0].shape[2])
    rope = rope_angles(model, tokens.shape[1], own - padding[:, None])
    back = own[:, None] - places
    visible = (back >= 0) & (back < (model.window or len(places)))
    visible = visible & (places >= padding[:, None, None, None])  # [B, 1, T, S]

    def layer(carried: tuple[jax.Array, Cache], given: Any) -> tuple[Any, None]:
        (x, (keys, values)), (number, weights) = carried, given

        def attention(q: jax.Array, k: jax.Array, v: jax.Array, _: Any) -> jax.Array:
            nonlocal keys, values
            keys = jax.lax.dynamic_update_slice(keys, k[None], (number, 0, first, 0, 0))
            values = jax.lax.dynamic_update_slice(values, v[None], (number, 0, first, 0, 0))
            return jax.nn.dot_product_attention(q, keys[number], values[number], mask=visible)

        kernels = Kernels(attention=attention)
        block = nnx.eval_shape(lambda: Block(model, x.dtype, 1, nnx.Rngs(0), kernels))
        x = nnx.merge(nnx.graphdef(block), weights)(x, rope)
        return (x, (keys, values)), None

    layers = (jnp.arange(model.layers), params["layers"])
    (x, cache), _ = jax.lax.scan(layer, (params["embed"]["embedding"][tokens], cache), layers)
    return x[:, -1], cache


def _continued(
    model: ModelConfig, request: Request, params: Any, prompts: jax.Array, padding: jax.Array
) -> jax.Array:
    """[B, request.tokens]. What follows a row's first stop means nothing."""
    (rows, length), table = prompts.shape, params["embed"]["embedding"]
    read = partial(_read, model, params, padding)
    shape = nnx.eval_shape(lambda: Head(model, table.dtype, nnx.Rngs(0), Kernels()))
    tied = {"logits": {"kernel": table.T}} if model.tied else {}

    def chunk(number: jax.Array, state: Any) -> Any:
        tokens = jax.lax.dynamic_slice_in_dim(prompts, number * _CHUNK, _CHUNK, 1)
        return read(tokens, number * _CHUNK, state[1])

    def step(state: Any) -> Any:
        count, stopped, answers, (x, cache) = state
        logits = nnx.merge(nnx.graphdef(shape), params["head"] | tied)(x).astype(jnp.float32)
        if request.temperature:
            key = jax.random.fold_in(jax.random.key(request.seed), count)
            logits += request.temperature * jax.random.gumbel(key, logits.shape)
        token = logits.argmax(axis=-1)
        stopped |= jnp.isin(token, jnp.array(request.stops, jnp.int32))
        answers = answers.at[:, count].set(token)
        return count + 1, stopped, answers, read(token[:, None], length + count, cache)

    def goes_on(state: Any) -> jax.Array:
        return (state[0] < request.tokens) & ~state[1].all()

    heads = (model.kv_heads, model.head_width)
    empty = jnp.zeros((model.layers, rows, length + request.tokens, *heads), table.dtype)
    nothing = (jnp.zeros((rows, model.width), table.dtype), (empty, empty))
    prompted = jax.lax.fori_loop(0, length // _CHUNK, chunk, nothing)
    answers = jnp.zeros((rows, request.tokens), jnp.int32)
    return jax.lax.while_loop(goes_on, step, (0, jnp.zeros(rows, bool), answers, prompted))[2]


def _through_its_stop(ids: list[int], stops: list[int]) -> list[int]:
    return ids[: next((n + 1 for n, token in enumerate(ids) if token in stops), None)]


def answers(request: Request, precision: str, devices: Any) -> list[list[list[int]]]:
    """For each of the request's models, the answer to each prompt."""
    length = -(-max(map(len, request.prompts)) // _CHUNK) * _CHUNK
    padding = np.array([length - len(ids) for ids in request.prompts], np.int32)
    prompts = np.array([[0] * (length - len(ids)) + ids for ids in request.prompts], np.int32)
    mesh, program, found = Mesh(np.array(devices), ("tp",)), None, []
    for source in map(generate_source.opened, request.models):
        program = program or jax.jit(partial(_continued, source.model, request))
        # A GPU would multiply fp32 as TF32.
        with jax.default_matmul_precision("highest" if precision == "fp32" else None):
            rows = program(_on_devices(source, DTYPES[precision], mesh), prompts, padding).tolist()
        found.append([_through_its_stop(ids, request.stops) for ids in rows])
    return found


def task(spec: RankSpec) -> None:
    assert spec.config is not None
    request = pickle.loads(Path(spec.run_dir, REQUEST).read_bytes())  # from this rank's launcher
    channel.emit("result", answers=answers(request, spec.config.precision.name, jax.devices()))
