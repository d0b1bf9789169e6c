"""A function's value and gradient under a rewrite, in this process, and what was recorded."""

import contextlib
from dataclasses import dataclass

import jax
import numpy as np

import support.devices  # noqa: F401 (it sets up the CPU devices)
from jaxrig.rewrite import passes
from jaxrig.rewrite.record import Record
from jaxrig.rewrite.settings import Settings


@contextlib.contextmanager
def installed(**settings):
    record = Record()
    restore = passes.Rewriter(Settings(**settings), record).install()
    try:
        yield record
    finally:
        restore()


@dataclass
class Outcome:
    value: object
    gradients: object
    record: dict

    def count(self, side, operation):
        return sum(row["count"] for row in self.record[side] if row["operation"] == operation)

    @property
    def reasons(self):
        return [row["reason"] for row in self.record["left"]]


def differentiate(function, params, *data, **settings):
    """`function` may give any array. Its gradient is that of a fixed random projection."""

    def step(params, *data):
        value, pull_back = jax.vjp(lambda params: function(params, *data), params)
        cotangent = np.random.default_rng(1).standard_normal(value.shape).astype(value.dtype)
        return value, pull_back(cotangent)[0]

    if not settings:
        return Outcome(*jax.device_get(jax.jit(step)(params, *data)), {})
    with installed(**settings) as record:
        return Outcome(*jax.device_get(jax.jit(step)(params, *data)), record.to_json())


def distance(one, other):
    """The largest relative error in the value or in a gradient."""
    leaves = (jax.tree.leaves([each.value, each.gradients]) for each in (one, other))
    pairs = [[np.asarray(x, np.float32) for x in pair] for pair in zip(*leaves, strict=True)]
    floor = 1e-2 * max(np.linalg.norm(b) for _, b in pairs)  # a key's bias has no true gradient
    return max(np.linalg.norm(a - b) / max(np.linalg.norm(b), floor) for a, b in pairs)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)
