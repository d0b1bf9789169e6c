"""A decoder in plain JAX, with RoPE and attention written out, as a tutorial has them."""

import jax
import jax.numpy as jnp
import optax
from training import counting_tokens, options, train

VOCAB, WIDTH, HEADS, LAYERS, LENGTH, ROWS = 32000, 1024, 16, 8, 2048, 4
if options.small:
    VOCAB, WIDTH, HEADS, LAYERS, LENGTH, ROWS = 64, 128, 2, 2, 64, 8
HEAD = WIDTH // HEADS
DTYPE = jnp.bfloat16 if options.by_hand else jnp.float32
optimizer = optax.adamw(3e-4)


def first_params(key):
    keys = iter(jax.random.split(key, 4 * LAYERS + 2))

    def matrix(rows, columns):
        return 0.02 * jax.random.normal(next(keys), (rows, columns))

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}  # in widths
    layers = [
        {name: matrix(WIDTH * rows, WIDTH * columns) for name, (rows, columns) in shapes.items()}
        for _ in range(LAYERS)
    ]
    return {"embed": matrix(VOCAB, WIDTH), "layers": layers, "head": matrix(WIDTH, VOCAB)}


def norm(x):
    x = x.astype(jnp.float32)
    return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)).astype(DTYPE)


def rope(x):
    """Of [rows, heads, tokens, head]."""
    rates = 10000.0 ** (-jnp.arange(0, HEAD, 2) / HEAD)
    angles = jnp.einsum("t,f->tf", jnp.arange(LENGTH, dtype=jnp.float32), rates)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(DTYPE)


def attention(q, k, v):
    if options.by_hand:
        qkv = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")
    scores = q @ k.swapaxes(-1, -2) / jnp.sqrt(HEAD)
    scores = jnp.where(jnp.tril(jnp.ones((LENGTH, LENGTH))) == 0, -jnp.inf, scores)
    return (jax.nn.softmax(scores) @ v).swapaxes(1, 2)


def loss_of(params, tokens):
    params = jax.tree.map(lambda weights: weights.astype(DTYPE), params)
    x = params["embed"][tokens[:, :-1]]
    for layer in params["layers"]:
        parts = jnp.split(norm(x) @ layer["qkv"], 3, -1)
        q, k, v = (part.reshape(ROWS, LENGTH, HEADS, HEAD).swapaxes(1, 2) for part in parts)
        x += attention(rope(q), rope(k), v).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(norm(x) @ layer["up"]) @ layer["down"]
    logits = (norm(x) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def train_step(params, moments, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
    updates, moments = optimizer.update(gradients, moments, params)
    return optax.apply_updates(params, updates), moments, loss


params = jax.jit(first_params)(jax.random.key(0))
moments = jax.jit(optimizer.init)(params)


def step(tokens):
    global params, moments
    params, moments, loss = train_step(params, moments, tokens)
    return loss


train(lambda: counting_tokens(ROWS, LENGTH, VOCAB), step)
