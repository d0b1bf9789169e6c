"""A 6.7B-parameter transformer in plain JAX, its state sharded over all GPUs. It knows no jaxrig.

jaxrig plan target.gpu=h100 target.count=8 xla=none,pipelined -- examples/fsdp_script.py
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--vocab", type=int, default=32000)
parser.add_argument("--length", type=int, default=4096, help="tokens in a row")
parser.add_argument("--rows", type=int, default=2, help="on each device")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

VOCAB, HEAD_WIDTH = args.vocab, 128
ATTENTION = "cudnn" if jax.default_backend() == "gpu" else "xla"
mesh = Mesh(np.array(jax.devices()), ("fsdp",))
optimizer = optax.adamw(3e-4)


def sharded(*axes):
    return NamedSharding(mesh, P(*axes))


def init():
    layers, width = args.layers, args.width
    shapes = {
        "embed": (VOCAB, width),
        "qkv": (layers, width, 3 * width),
        "out": (layers, width, width),
        "up": (layers, width, 4 * width),
        "down": (layers, 4 * width, width),
        "head": (width, VOCAB),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = {
        name: 0.02 * jax.random.normal(key, shape)
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return params, optimizer.init(params)


def by_rows(array):
    """Each matrix is split along its first axis."""
    return sharded(*[None] * (array.ndim - 2), "fsdp") if array.ndim > 1 else sharded()


def gathered(weight):
    return jax.lax.with_sharding_constraint(weight.astype(jnp.bfloat16), sharded())


def norm(x):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


@jax.checkpoint
def layer(x, weights):
    qkv, out, up, down = map(gathered, weights)
    heads = (norm(x) @ qkv).reshape(*x.shape[:2], -1, HEAD_WIDTH)
    q, k, v = jnp.split(heads, 3, axis=2)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=ATTENTION)
    x += mixed.reshape(x.shape) @ out
    x += jax.nn.gelu(norm(x) @ up) @ down
    return jax.lax.with_sharding_constraint(x, sharded("fsdp")), None


def loss_of(params, tokens):
    x = gathered(params["embed"])[tokens[:, :-1]]
    x, _ = jax.lax.scan(layer, x, [params[name] for name in ("qkv", "out", "up", "down")])
    logits = (norm(x) @ gathered(params["head"])).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


shardings = jax.tree.map(by_rows, jax.eval_shape(init))


@partial(jax.jit, out_shardings=(shardings, sharded()), donate_argnums=0)
def train_step(state, tokens):
    params, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
    updates, moments = optimizer.update(gradients, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


state = jax.jit(init, out_shardings=shardings)()
random = np.random.default_rng(0)
for step in range(args.steps):
    tokens = random.integers(VOCAB, size=(args.rows * mesh.size, args.length + 1), dtype=np.int32)
    state, loss = train_step(state, jax.device_put(tokens, sharded("fsdp")))
    print(f"step {step} loss {loss:.3f}")
