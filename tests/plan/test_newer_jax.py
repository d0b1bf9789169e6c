"""What differs from one JAX to the next. CI runs this file on the oldest and the newest too."""

from importlib.metadata import version

import pytest

pytestmark = [pytest.mark.compiler, pytest.mark.every_jax]
NEEDS_A_DRIVER = tuple(map(int, version("jaxlib").split(".")[:2])) >= (0, 12)
SCRIPT = """
    import jax, jax.numpy as jnp, optax
    mesh = jax.make_mesh((jax.device_count(),), ("d",))
    jax.set_mesh(mesh)
    w = jax.random.normal(jax.random.key(0), (2**15, 2**15), out_sharding=jax.P("d"))
    state = w, optax.adam(0.1).init(w), jax.random.key(1)
    x = jax.device_put(jnp.ones((2**15, 2**10)), jax.P())

    def step(state, x):
        w, moments, key = state
        gradient = jax.grad(lambda w: jnp.square(w @ x).mean())(w)
        updates, moments = optax.adam(0.1).update(gradient, moments)
        return w + updates, moments, jax.random.fold_in(key, 1)

    jax.jit(step, donate_argnums=0)(state, x)
"""


def test_attention_is_flash_or_the_plan_says_what_is_missing(plan):
    model = ("model=llama_150m", "model.layers=1", "model.vocab=256")
    (arm,) = plan("target.count=1", *model, "xla=cublas").values()
    if not NEEDS_A_DRIVER or arm["attention"] == "cudnn":
        assert (arm["attention"], arm["caveats"]) == ("cudnn", [])
    else:
        assert (arm["attention"], arm["degraded"]) == ("unfused", True)
        assert "cuDNN 9.23 and a real libcuda.so.1" in arm["caveats"][0]


def test_the_hooks_that_plan_a_script_still_hold(plan):
    (arm,) = plan("xla=cublas", "--", plan.jaxrig.write("train.py", SCRIPT)).values()
    assert (arm["function"], arm["flops_per_step"]) == ("step", 2 * 2**41)
    assert 8 * arm["matmul_flops"] == arm["flops_per_step"]
    assert arm["memory_bytes"]["results"] < 2**20  # the state is donated
    assert arm["host_peak_bytes"] < 1.5 * 2**30  # of a state of 12 GiB
