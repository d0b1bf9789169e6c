"""What `fast` does between matmuls and in the loss: bf16 activations, and the select."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrig.hooks import jaxprs
from jaxrig.rewrite import flash
from support.rewriting import differentiate, distance, installed, normal

BOTH = {"passes": ("bf16", "activations")}
X = normal(8, 16)
W = {
    "up": normal(16, 64) / 4,
    "bias": normal(64),
    "down": normal(64, 16) / 8,
    "head": normal(16, 4),
}


def block(w, x):
    return x + jnp.tanh(jax.nn.standardize(x) @ w["up"] + w["bias"]) @ w["down"]


def model(w, x):
    return jax.nn.log_softmax(jax.nn.standardize(block(w, x)) @ w["head"])


def in_bf16(function, *data):
    """The primitives that give bf16 in its gradient, as a GPU gets it."""
    with installed(capability=(9, 0), **BOTH):
        jaxpr = jax.make_jaxpr(jax.grad(lambda w: function(w, *data).sum()))(W)
    equations = jaxprs.equations_of(jaxpr)
    return {e.primitive.name for e in equations if e.outvars[0].aval.dtype == jnp.bfloat16}


@pytest.mark.every_jax
def test_activations_are_in_bf16_and_norms_softmaxes_and_sums_are_not():
    narrow = in_bf16(model, X)
    assert {"tanh", "add"} <= narrow
    assert narrow.isdisjoint({"reduce_sum", "rsqrt", "exp", "log", "square", "reduce_max"})
    outcome = differentiate(model, W, X, tolerance=0.05, **BOTH)
    assert outcome.record["summary"] == "activations in bf16; 3 matmuls in bf16"
    assert 0 < distance(outcome, differentiate(model, W, X, passes=("bf16",))) < 0.02


@pytest.mark.parametrize(
    "end",
    [
        lambda w, x: x,
        lambda w, x: jnp.exp(x) @ w["head"],
        lambda w, x: jnp.matmul(x, w["head"], precision="highest"),
        lambda w, x: jnp.square(x - X).mean() + x @ w["head"],
    ],
    ids=["returned", "exponential", "fp32 matmul", "loss"],
)
def test_a_residual_stream_stays_in_fp32_where_it_is_needed_so(end):
    narrow = in_bf16(lambda w, x: end(w, block(w, x)), X)
    assert "tanh" in narrow
    assert "add" not in narrow


def test_a_sum_that_bf16_would_spoil_is_measured_and_kept():
    def offset(w, x):
        return model(w, x + 300)  # the norms take it away again

    outcome = differentiate(offset, W, X, tolerance=0.05, **BOTH)
    assert [row["operation"] for row in outcome.record["left"]] == ["activation"]
    assert "3 matmuls in bf16; 1 kept in fp32" in outcome.record["summary"]
    wanted = differentiate(offset, W, X)
    assert distance(outcome, wanted) < 0.03 < distance(differentiate(offset, W, X, **BOTH), wanted)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"bias": normal(1, 4, 8, 8)}])
def test_large_scores_are_measured_a_head_at_a_time(monkeypatch, options):
    qkv = normal(2, 8, 4, 16), normal(2, 8, 2, 16), normal(2, 8, 2, 16, seed=1)
    monkeypatch.setattr(flash, "_MOST_MEASURED_SCORES", 0)
    wanted = jax.nn.dot_product_attention(*qkv, **options)
    np.testing.assert_allclose(flash._for_measuring(False, *qkv, **options), wanted, atol=1e-5)


LOGITS = normal(2, 3, 300)
LABELS = np.array([[0, 299, 7], [-1, 300, -400]])  # the last two are out of range
ROWS, COLUMNS = np.arange(2)[:, None], np.arange(3)
PICKS = {
    "optax": (lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS % 300), 1),
    "filled": (lambda x: jnp.take_along_axis(x, LABELS[..., None], -1, fill_value=5), 1),
    "clipped": (lambda x: jnp.take_along_axis(x, LABELS[..., None], -1, mode="clip"), 1),
    "bytes": (lambda x: jnp.take_along_axis(x, np.full((2, 3, 1), 200, np.uint8), -1), 1),
    "another axis": (lambda x: jnp.take_along_axis(x.swapaxes(1, 2), LABELS[:, None] % 300, 1), 1),
    "vmap": (lambda x: jax.vmap(jax.vmap(lambda row, n: row[n]))(x, LABELS % 300), 1),
    "arange": (lambda x: x[ROWS, COLUMNS, LABELS % 300], 1),
    "rows in another order": (lambda x: x[ROWS, COLUMNS[::-1], LABELS % 300], 0),
    "two of a row": (lambda x: jnp.take_along_axis(x, np.zeros((2, 3, 2), int), -1), 0),
    "an embedding": (lambda x: x.reshape(6, 300).T[LABELS % 300], 0),
}


@pytest.mark.every_jax
@pytest.mark.parametrize(("pick", "selects"), PICKS.values(), ids=PICKS)
def test_a_select_gives_the_gathers_numbers(pick, selects):
    outcome = differentiate(pick, LOGITS, passes=("select",))
    assert outcome.count("changed", "lookup") == selects
    assert distance(outcome, differentiate(pick, LOGITS)) < 1e-6


def test_a_frozen_copys_labels_are_picked_alike():
    def margins(w, frozen):
        pick = PICKS["optax"][0]
        return pick(normal(2, 3, 4) @ w) - pick(normal(2, 3, 4) @ frozen)

    outcome = differentiate(margins, normal(4, 300), normal(4, 300), passes=("select",))
    assert outcome.count("changed", "lookup") == 2
    assert not outcome.value.any()
