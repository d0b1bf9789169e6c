"""A matmul that bf16 would spoil stays in fp32, by what it does to the step's own values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxrig.hooks.probes import FIRST_INTERVAL
from support.rewriting import installed, normal

pytestmark = pytest.mark.ranks
MEASURED = {"passes": ("bf16", "flash"), "tolerance": 0.05}
X = normal(8, 16)


def weights(offset):
    return {"hidden": normal(16, 16) / 4, "head": normal(16, 32) / 4 + np.float32(offset)}


def log_probabilities(w, x):
    """With a large offset in the head, its logits lose their differences in bf16."""
    hidden = jax.nn.sigmoid(x @ w["hidden"])
    return jax.nn.log_softmax(hidden @ w["head"])


HEAD_LINE = f"test_measuring.py:{log_probabilities.__code__.co_firstlineno + 3}"


def loss(w, x, forward=log_probabilities):
    logs = forward(w, x)
    return -logs[..., 0].mean(), logs


def logs_of(w, x, forward=log_probabilities):
    return jax.grad(lambda w: loss(w, x, forward), has_aux=True)(w)[1]


def sharded(function):
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))


def inside(level):
    return lambda w, x: jax.jit(lambda w, x: logs_of(w, x, level))(w, x)


def looped(function):
    return lambda w, x: jax.lax.scan(lambda _, x: (0, function(w, x)), 0, x.reshape(2, 4, 16))[1]


def ahead_of_time(w, x):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (w, x))
    return jax.jit(lambda *x: logs_of(*x)).lower(*shapes).compile()(w, x)


WAYS = {
    "jit": lambda w, x: jax.jit(lambda *x: logs_of(*x))(w, x),
    "eager": logs_of,
    "eager, of a jitted loss": lambda w, x: logs_of(w, x, jax.jit(log_probabilities)),
    "eager, under vmap": lambda w, x: jax.vmap(logs_of, (None, 0))(w, x),
    "ahead of time": ahead_of_time,
    "vjp": lambda w, x: jax.jit(lambda w: jax.vjp(lambda w: log_probabilities(w, x), w)[0])(w),
    "in vmap": lambda w, x: jax.jit(jax.vmap(logs_of, (None, 0)))(w, x),
    "in scan": lambda w, x: jax.jit(looped(logs_of))(w, x),
    "in a scan outside jit": looped(logs_of),
    "in shard_map": lambda w, x: jax.jit(sharded(logs_of))(w, x),
    "in pmap": lambda w, x: jax.pmap(lambda *x: logs_of(*x), in_axes=(None, 0))(
        w, x.reshape(2, 4, 16)
    ),
    "of scan": inside(looped(log_probabilities)),
    "of remat": inside(jax.checkpoint(log_probabilities)),
    "of shard_map": inside(lambda w, x: sharded(log_probabilities)(w, x)),
    "of cond": inside(
        lambda w, x: jax.lax.cond(
            x.sum() < 99, log_probabilities, lambda *_: jnp.zeros((8, 32)), w, x
        )
    ),
}


def distance(found, w):
    return np.abs(np.asarray(found).reshape(8, 32) - log_probabilities(w, X)).max()


@pytest.mark.every_jax
@pytest.mark.parametrize("way", WAYS)
def test_only_the_matmul_at_fault_is_kept_from_the_first_step(way):
    with installed(**MEASURED) as record:
        found = WAYS[way](weights(20), X)
    said = record.to_json()
    assert said["summary"].startswith("1 matmul in bf16; 1 kept in fp32: "), said["summary"]
    assert f"{HEAD_LINE} would be " in said["summary"]
    assert "not measured" not in said["summary"]
    assert 0 < distance(found, weights(20)) < 0.01
    assert said["worst_error"] < 0.05 < said["left"][0]["error"]


def test_nothing_is_kept_of_an_ordinary_model_whatever_it_prints():
    def with_accuracy(w, x):
        value, logs = loss(w, x)
        return value, (logs - jax.lax.stop_gradient(jnp.round(logs, 2))).argmax(1)

    with installed(**MEASURED) as record:
        jax.jit(jax.grad(with_accuracy, has_aux=True))(weights(0), X)
    assert record.to_json()["summary"] == "2 matmuls in bf16"


@pytest.mark.every_jax
@pytest.mark.parametrize("way", ["jit", "ahead of time", "eager"])
def test_a_matmul_that_turns_sensitive_goes_back_to_fp32_and_stays_there(way):
    traces = []

    def step(w, x):
        traces.append(w)
        return logs_of(w, x)

    with installed(**MEASURED) as record:
        if way != "eager":
            step = jax.jit(step)
        if way == "ahead of time":
            step = step.lower(weights(0), X).compile()
        step(weights(0), X)
        assert record.to_json()["summary"] == "2 matmuls in bf16"
        drifted = jax.device_put(weights(20))
        steps = [step(drifted, X) for _ in range(FIRST_INTERVAL + 1)]
        assert distance(steps[0], drifted) > 0.1 > 0.01 > distance(steps[-1], drifted)
        if way != "eager":
            for _ in range(FIRST_INTERVAL + 1):
                step(weights(0), X)
            assert len(traces) == 2
    assert record.to_json()["summary"].startswith("1 matmul in bf16; 1 kept in fp32")


def test_of_two_products_that_cancel_both_are_kept():
    def variance(w, x):
        x = x / 100 + 3
        mix = jax.nn.softmax(w["hidden"], 0)
        return jnp.log((x * x) @ mix - (x @ mix) ** 2)

    with installed(**MEASURED) as record:
        found = jax.jit(lambda w: logs_of(w, X, variance))(weights(0))
    assert "nothing was changed; 2 kept in fp32" in record.to_json()["summary"]
    np.testing.assert_allclose(found, jax.jit(variance)(weights(0), X), atol=0.1)


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function])
@pytest.mark.parametrize(
    ("offset", "line"), [(0, "4 matmuls in bf16"), (20, "2 matmuls in bf16; 2 k")]
)
def test_a_frozen_copy_gets_the_same_arithmetic(transform, offset, line):
    def margins(policy, reference):
        def forward(w, x):
            return log_probabilities(w, x) - log_probabilities(reference, x)

        return logs_of(policy, X, forward)

    with installed(**MEASURED) as record:
        found = transform(margins)(*jax.device_put([weights(offset)] * 2))
    assert np.abs(found).max() < 1e-4
    assert record.to_json()["summary"].startswith(line)


def test_the_scripts_callbacks_keys_and_donated_state_are_untouched():
    said = []

    def forward(w, x):
        jax.debug.callback(lambda: said.append("in the loss"))
        return log_probabilities(w, x)

    def step(w, key):
        jax.debug.callback(lambda: said.append("in the step"))
        key, own = jax.random.split(key)
        return w, key, logs_of(w, jax.random.normal(own, X.shape), forward)

    with installed(**MEASURED) as record:
        w, key, _ = jax.jit(step, donate_argnums=0)(jax.device_put(weights(20)), jax.random.key(1))
    jax.effects_barrier()
    assert sorted(said) == ["in the loss", "in the step"]
    assert key == jax.random.split(jax.random.key(1))[0]
    np.testing.assert_array_equal(w["head"], weights(20)["head"])
    assert "1 kept in fp32" in record.to_json()["summary"]


def test_what_cannot_be_measured_says_so():
    from jax.experimental import io_callback

    with installed(**MEASURED) as record:
        jax.jit(lambda w: logs_of(w, io_callback(lambda: X, X)))(weights(0))
    assert "not measured: the loss depends on io_callback" in record.to_json()["summary"]
    assert record.to_json()["worst_error"] is None


def test_an_eager_loss_may_split_a_global_key():
    keys = [jax.random.key(0)]

    def noisy(w):
        keys[0], own = jax.random.split(keys[0])
        return loss(w, X + jax.random.normal(own, X.shape))[0]

    with installed(**MEASURED) as record:
        for _ in range(2):
            jax.grad(noisy)(weights(20))
    assert keys[0] == jax.random.split(jax.random.split(jax.random.key(0))[0])[0]
    assert record.to_json()["summary"].startswith("1 matmul in bf16; 1 kept")


def test_a_jitted_gradient_is_traced_anew_when_it_is_differentiated():
    def slope(gradient, w):
        return jax.jvp(gradient, (w,), (w,))[1]["head"]

    def plain(w):
        return loss(w, X)[0]

    with installed(**MEASURED):
        gradient = jax.jit(jax.grad(plain))
        gradient(weights(0))
        found = slope(gradient, weights(0))
    np.testing.assert_allclose(found, slope(jax.grad(plain), weights(0)), atol=1e-6)
