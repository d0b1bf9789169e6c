"""Which matmuls go to bf16 and which stay exact, on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from support.rewriting import differentiate, distance, installed, normal

pytestmark = pytest.mark.ranks
W, X = normal(16, 16) / 4, normal(8, 16)


def layer(w, x):
    return jnp.tanh(x @ w)


def outcomes(function, params=W, **settings):
    return differentiate(function, params, passes=("bf16",), **settings), differentiate(
        function, params
    )


def on_two_devices(w):
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    return jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))(w, X)


def convolution(w):
    return jax.lax.conv(X.reshape(2, 4, 4, 4), w.reshape(16, 4, 2, 2), (1, 1), "SAME")


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "function",
    [
        lambda w: jax.jit(layer)(w, X),
        lambda w: jax.lax.scan(lambda x, _: (layer(w, x), None), X, length=2)[0],
        lambda w: jax.lax.scan(lambda x, _: (layer(W, x) + w[0], None), X, length=2)[0],
        lambda w: jax.checkpoint(layer)(w, X),
        lambda w: jax.lax.cond(w.sum() < 99, lambda: layer(w, X), lambda: jnp.asarray(X)),
        lambda w: jax.vmap(layer, (None, 0))(w, X),
        on_two_devices,
        convolution,
    ],
)
def test_it_reaches_into(function):
    found, expected = outcomes(function)
    assert [row["count"] for row in found.record["changed"]] == [1], found.reasons
    assert 1e-4 < distance(found, expected) < 2e-2
    assert found.value.dtype == found.gradients.dtype == np.float32


@pytest.mark.every_jax
def test_a_gradient_inside_pmap():
    def step(w, x):
        return jax.lax.pmean(jax.grad(lambda w: layer(w, x).sum())(w), "data")

    def gradient():
        return np.asarray(
            jax.pmap(lambda *x: step(*x), "data", in_axes=(None, 0))(W, X.reshape(2, 4, 16))
        )

    with installed(passes=("bf16",)) as record:
        found = gradient()
    assert record.to_json()["summary"] == "1 matmul in bf16"
    assert 0 < np.abs(found - gradient()).max() < 0.05


@jax.custom_vjp
def own_rule(w):
    return X @ w


own_rule.defvjp(lambda w: (X @ w, None), lambda _, gradient: (X.T @ gradient,))
POSITIONS = np.arange(4000, 4008, dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w: jnp.cos(jnp.einsum("t,f->tf", POSITIONS, W[0])) * w[:8], "does not depend"),
        (lambda w: jnp.cos(jnp.einsum("t,f->tf", POSITIONS, w[0])), "an outer product"),
        (lambda w: jnp.sin(30 * (X @ w)), "an angle"),
        (lambda w: jnp.matmul(X, w, precision="highest"), "states a precision"),
        (lambda w: jnp.linalg.solve(w.T @ w + jnp.eye(16), X.T), "goes into a linear solve"),
        (lambda w: jnp.linalg.lstsq(w, X.T)[0], "inside a linear solve"),
        (lambda w: (jax.nn.one_hot(w.argmax(1), 16) @ (4001.0 + np.arange(16))) * w, "not depend"),
        (own_rule, "inside custom_vjp"),
    ],
)
def test_what_must_be_exact_is(function, reason):
    found, expected = outcomes(function)
    assert found.record["changed"] == []
    assert any(reason in each for each in found.reasons), found.reasons
    assert distance(found, expected) == 0
    assert found.record["summary"].startswith("nothing was changed")


def test_a_cast_up_is_respected_and_weights_that_are_only_stored_in_bf16_are_none():
    half = W.astype(jnp.bfloat16)
    cast_up, _ = outcomes(lambda w: jnp.tanh(X.astype(w.dtype) * w[0]).astype("f4") @ W, half)
    assert cast_up.reasons == ["the script casts it up to fp32"]
    stored, _ = outcomes(lambda w: X @ w.astype("f4").T, half)
    assert stored.count("changed", "matmul") == 1


@pytest.mark.parametrize("precision", ["default", "bfloat16"])
def test_the_fastest_precision_is_none(precision):
    with jax.default_matmul_precision(precision):
        found, _ = outcomes(lambda w: X @ w)
    assert found.count("changed", "matmul") == 1


def test_a_matmul_under_vmap_counts_with_all_examples():
    with installed(passes=("bf16",), min_flops=2 * 8 * 16 * 16) as record:
        jax.make_jaxpr(jax.vmap(jax.grad(lambda w, x: layer(w, x).sum()), (None, 0)))(W, X)
    assert record.to_json()["summary"] == "1 matmul in bf16"


def test_the_cpu_rounds_a_result_and_a_gradient_as_a_gpu_does():
    found, _ = outcomes(lambda w: X @ w)
    for values in (found.value, found.gradients):
        np.testing.assert_array_equal(values, values.astype(jnp.bfloat16).astype("f4"))


def head(w, x):
    with jax.named_scope("head"):
        return x @ w


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"min_flops": 2 * 8 * 16 * 16}, 2),
        ({"min_flops": 2 * 8 * 16 * 16 + 1}, 0),
        ({"exclude": ("head",)}, 1),
        ({"exclude": ("lay*",)}, 1),
        ({"exclude": (f"test_bf16.py:{layer.__code__.co_firstlineno + 1}",)}, 1),
        ({"exclude": ("test_bf16.py",)}, 0),
    ],
)
def test_what_is_small_or_excluded_is_left(settings, changed):
    found = differentiate(lambda w: head(w, layer(w, X)), W, passes=("bf16",), **settings)
    assert (found.count("changed", "matmul"), found.count("left", "matmul")) == (
        changed,
        2 - changed,
    )


def test_a_pattern_that_names_nothing_is_reported():
    found = differentiate(lambda w: head(w, X), W, passes=("bf16",), exclude=("haed",))
    assert found.record["summary"] == "1 matmul in bf16; rewrite.exclude's haed names no matmul"


def test_only_the_differentiated_function_changes_and_its_other_results_pass():
    def loss(x, w, *, name):
        return layer(w, x).sum(), {"name": name, "count": 3, "mean": x.mean()}

    def step(w):
        (_, extra), gradient = jax.value_and_grad(loss, 1, has_aux=True)(X, w, name="text")
        assert (extra["name"], extra["count"]) == ("text", 3)
        return w @ w, gradient

    with installed(passes=("bf16",)) as record:
        outside, _ = jax.jit(step)(W)
    np.testing.assert_allclose(outside, W @ W, atol=1e-5)
    (row,) = record.to_json()["changed"]
    assert row["function"] == "loss"
    assert row["source"].endswith(f"test_bf16.py:{layer.__code__.co_firstlineno + 1}")


def test_an_eager_gradient_keeps_its_jits_compiled(caplog):
    loss = jax.jit(lambda w: layer(w, X).sum())
    with installed(passes=("bf16",)) as record:
        first = jax.grad(loss)(W)
        with jax.log_compiles():
            jax.grad(loss)(W)
    assert "Compiling" not in caplog.text
    assert record.to_json()["summary"] == "1 matmul in bf16"
    assert 0 < np.abs(first - jax.grad(loss)(W)).max() < 0.1


def test_a_function_that_cannot_be_traced_runs_as_it_is():
    def loss(w):
        return layer(w, X).sum() if w[0, 0] < 99 else 0.0

    with installed(passes=("bf16",)) as record:
        found = jax.grad(loss)(W)
    np.testing.assert_array_equal(found, jax.grad(loss)(W))
    assert "nothing was changed; rewriting loss raised Tracer" in record.to_json()["summary"]


def test_a_fault_of_the_scripts_own_is_raised_as_it_would_be():
    with installed(passes=("bf16",)) as record, pytest.raises(ZeroDivisionError) as raised:
        jax.grad(lambda w: 1 / 0)(W)
    assert (raised.value.__context__, record.to_json()["summary"]) == (None, "")


def test_a_gradient_that_is_differentiated_again_is_left():
    def slope(w):
        return jax.jvp(jax.grad(lambda w: layer(w, X).sum()), (w,), (w,))[1]

    with installed(passes=("bf16", "flash")):
        found = jax.jit(lambda w: slope(w))(W)
    np.testing.assert_array_equal(found, jax.jit(slope)(W))
