"""rewrite=fp8. The CPU multiplies the same numbers as a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import ROOT
from support.rewriting import differentiate, distance, normal

FP8 = {"passes": ("fp8", "bf16"), "fp8_width": 32, "tolerance": 0.05, "fp8_tolerance": 0.25}
X = normal(2, 16, 32)
W = {"layers": normal(2, 32, 32) / 6, "heads": normal(32, 4, 8) / 6, "head": normal(32, 48) / 6}


def layer(x, w):
    return x + jnp.tanh(x @ w), None


MODELS = {
    "looped": (lambda w, x: layer(layer(x, w["layers"][0])[0], w["layers"][1])[0] @ w["head"], 2),
    "scanned": (lambda w, x: jax.lax.scan(layer, x, w["layers"])[0] @ w["head"], 1),
    "by heads": (
        lambda w, x: jnp.einsum("btd,dhk->bthk", x, w["heads"]).reshape(x.shape) @ w["head"],
        1,
    ),
    "weight first": (
        lambda w, x: (
            jnp.einsum("oi,bti->bto", w["layers"][0], layer(x, w["layers"][1])[0]) @ w["head"]
        ),
        2,
    ),
    "a head in chunks": (
        lambda w, x: jax.lax.map(lambda x: x @ w["head"], layer(x, w["layers"][0])[0][None]),
        1,
    ),
}


def in_fp8(outcome):
    return sum(row["count"] for row in outcome.record["changed"] if row["rewrite"] == "fp8")


@pytest.mark.parametrize(("model", "count"), MODELS.values(), ids=MODELS)
def test_all_but_the_head_is_in_fp8(model, count):
    outcome = differentiate(model, W, X, **FP8)
    assert in_fp8(outcome) == count
    assert outcome.reasons == ["the head is never in FP8"]
    assert 0.02 < distance(outcome, differentiate(model, W, X)) < 0.12


def test_a_narrow_model_is_as_in_bf16():
    model, _ = MODELS["looped"]
    outcome = differentiate(model, W, X, **FP8 | {"fp8_width": 64})
    assert "3 left: narrower than rewrite.fp8_width" in outcome.record["summary"]
    assert distance(outcome, differentiate(model, W, X, passes=("bf16",))) == 0


@pytest.mark.every_jax
def test_a_matmul_that_fp8_would_spoil_is_in_bf16():
    def offset(w, x):
        return jax.nn.standardize(x @ (w["layers"][0] + np.float32(2))) @ w["head"]

    outcome = differentiate(offset, W, X, **FP8)
    assert "2 matmuls in bf16; 1 left: in FP8 it would be" in outcome.record["summary"]
    assert in_fp8(outcome) == 0


SCRIPT = ("--", ROOT / "benchmarks/programs/large_gpt.py")
SIZES = ("--layers=2", "--width=256", "--head=64", "--vocab=512", "--length=256", "--rows=8")


def test_an_older_gpu_is_refused(cli):
    cli("plan", "target.gpu=a100", "rewrite=fp8", *SCRIPT).refused("rewrite=fp8 needs FP8 matmul")


@pytest.mark.compiler
def test_a_split_step_compiles_to_fp8_matmuls_and_a_select(cli):
    words = ("target.gpu=h100", "target.count=2", "rewrite=[auto,fp8]", "rewrite.fp8_width=256")
    (arm,) = cli("plan", "--json", *words, *SCRIPT, *SIZES).json()["arms"]
    tokens, flops = 4 * 256, arm["matmul_flops_by_precision"]
    assert flops["fp8"] == 2 * 6 * tokens * 12 * 256**2
    assert "1 lookup of labels by a select" in arm["rewrites"]["summary"]
