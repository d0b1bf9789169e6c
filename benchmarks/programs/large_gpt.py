"""The model of examples/fsdp_script.py for one device: fp32, with attention written out, an eager
initializer, and no mesh, checkpoint or donation."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

parser = argparse.ArgumentParser(description=__doc__)
SIZES = {"layers": 32, "width": 4096, "head": 128, "vocab": 32000, "length": 4096, "rows": 16}
for size, default in SIZES.items():
    parser.add_argument(f"--{size}", type=int, default=default)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--loop", action="store_true", help="over the layers, in place of a scan")
args = parser.parse_args()

MATRICES = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}  # in widths
optimizer = optax.adamw(3e-4)
keys = iter(jax.random.split(jax.random.key(0), len(MATRICES) * args.layers + 2))


def random_weights(*shape):
    return 0.02 * jax.random.normal(next(keys), shape)


def new_layer(*stack):
    return {
        name: random_weights(*stack, rows * args.width, columns * args.width)
        for name, (rows, columns) in MATRICES.items()
    }


def layer(x, weights):
    heads = (jax.nn.standardize(x) @ weights["qkv"]).reshape(*x.shape[:2], -1, args.head)
    q, k, v = jnp.split(heads, 3, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / args.head**0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(args.length, dtype=bool), scores, -jnp.inf))
    x += jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"], None


def loss_of(params, tokens):
    x = params["embed"][tokens[:, :-1]]
    if args.loop:
        for weights in params["layers"]:
            x, _ = layer(x, weights)
    else:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def train_step(params, moments, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
    updates, moments = optimizer.update(gradients, moments, params)
    return optax.apply_updates(params, updates), moments, loss


params = {
    "embed": random_weights(args.vocab, args.width),
    "layers": [new_layer() for _ in range(args.layers)] if args.loop else new_layer(args.layers),
    "head": random_weights(args.width, args.vocab),
}
moments = optimizer.init(params)
random = np.random.default_rng(0)
for step in range(args.steps):
    tokens = random.integers(args.vocab, size=(args.rows, args.length + 1), dtype=np.int32)
    params, moments, loss = train_step(params, moments, tokens)
    print(f"step={step} loss={loss:.6f}")
