"""A small training under the rewrites that make a step fit, in this process."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import support.devices  # noqa: F401 (it sets up the CPU devices)
from jaxrig.rewrite.fitting import Gauge
from jaxrig.rewrite.passes import Rewrites
from jaxrig.rewrite.settings import Settings

GIB = 2**30
WIDTH, LAYERS, VOCABULARY = 32, 3, 64
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (16, 9), np.int32)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


@contextlib.contextmanager
def fitted(gauge=None, **settings):
    """Gives a function that returns the record. JAX's caches would carry placements across."""
    jax.clear_caches()
    rewrites = Rewrites(Settings(**{"min_bytes": 1024} | settings), gauge=gauge)
    try:
        yield rewrites.finish
    finally:
        rewrites.remove()
        jax.clear_caches()


def new_params():
    def normal(seed, *shape):
        return 0.2 * jax.random.normal(jax.random.key(seed), shape)

    layers = {
        "up": normal(1, LAYERS, WIDTH, 4 * WIDTH),
        "down": normal(2, LAYERS, 4 * WIDTH, WIDTH),
    }
    return {"table": normal(0, VOCABULARY, WIDTH), "layers": layers}


def layer(x, weights_and_key):
    weights, key = weights_and_key
    hidden = jnp.tanh(jax.nn.standardize(x) @ weights["up"])
    return x + (hidden * jax.random.bernoulli(key, 0.9, hidden.shape)) @ weights["down"], None


def loss_of(params, tokens, scanned=False, layer=layer):
    x = params["table"][tokens[:, :-1]]
    stacked = params["layers"], jax.random.split(jax.random.key(3), LAYERS)
    if scanned:
        x, _ = jax.lax.scan(layer, x, stacked)
    else:
        for index in range(LAYERS):
            x, _ = layer(x, jax.tree.map(lambda each, index=index: each[index], stacked))
    logits = jax.nn.standardize(x) @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def new_step(**options):
    @jax.jit
    def step(state, tokens):
        params, moments, count = state
        loss, gradients = jax.value_and_grad(lambda p: loss_of(p, tokens, **options))(params)
        updates, moments = OPTIMIZER.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments, count + 1), loss

    return step


def new_state():
    params = new_params()
    return params, OPTIMIZER.init(params), 0


def train(step, state=None, tokens=TOKENS, steps=3):
    """The last state, and the losses."""
    state, losses = state or new_state(), []
    for _ in range(steps):
        state, loss = step(state, tokens)
        losses.append(float(loss))
    return state, losses


def needing(*gibibytes):
    """A device of 10 GiB, on which each try of the step needs the next of these."""
    peaks = iter(gibibytes)

    def parts(_):
        return {"arguments": 2 * GIB, "results": 2 * GIB, "temporaries": (next(peaks) - 4) * GIB}

    return Gauge(parts=parts, pool_bytes=lambda: 10 * GIB)
