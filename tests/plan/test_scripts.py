"""`jaxrig plan -- script.py`. None of these scripts knows of jaxrig."""

import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.compiler
GIB = 2**30
HEAD = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def loss_of(w, x):
    return jnp.square(x @ w).mean()
def train(w, x):
    return w - jax.grad(loss_of)(w, x)
"""


def write(plan, code, before=""):
    return plan.jaxrig.write("train.py", textwrap.dedent(before) + HEAD + textwrap.dedent(code))


def test_a_scripts_own_set_up_does_no_harm_and_nothing_runs_from_its_step_on(plan):
    before = """
        import atexit, os, subprocess
        os.environ["XLA_FLAGS"] = (
            "--xla_force_host_platform_device_count=2 --xla_gpu_enable_triton_gemm=false"
        )
        os.environ["JAX_PLATFORMS"] = "cuda"
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"
        atexit.register(lambda: open("ran", "w"))
        subprocess.Popen(["sleep", "600"])
    """
    code = """
        jax.config.update("jax_num_cpu_devices", 3)
        jax.config.update("jax_enable_compilation_cache", True)
        jax.config.update("jax_compilation_cache_dir", "compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.distributed.initialize("127.0.0.1:1", 4, 3, cluster_detection_method="deactivate")
        assert jax.default_backend() == jax.devices("gpu")[0].platform == "gpu"
        print("before the step")
        mesh = Mesh(np.array(jax.devices()).reshape(2, 8).T, ("in_host", "across"))
        x = jax.device_put(np.ones((512, 4096), "f"), NamedSharding(mesh, P("across")))
        w = jax.device_put(jnp.ones((4096, 4096)), NamedSharding(mesh, P()))
        def noisy(w, x):
            jax.debug.print("{}", x.sum())
            return train(w, x)
        try:
            jax.jit(noisy, donate_argnums=0)(w, x)
        finally:
            open("ran", "w")
    """
    words = ("target.count=16", "xla=combined", "run_dir=out")
    (arm,) = plan(*words, "--", write(plan, code, before)).values()
    assert (arm["workload"], arm["function"], arm["error"]) == ("train.py", "noisy", None)
    assert list(arm["matmuls"]) == ["cublas"]
    assert arm["flags"]["xla_gpu_enable_triton_gemm"] == "false"
    assert "xla_gpu_all_reduce_combine_threshold_bytes" in arm["flags"]
    assert arm["limit_bytes"] == pytest.approx(0.5 * 79.1 * GIB, rel=0.01)
    assert {c["devices"] for c in arm["collectives"]} == {2}
    assert arm["exposed_comm_seconds"] > 2**26 / 50e9  # the pairs lie on two hosts
    folder = plan.jaxrig.folder
    assert "before the step" in (folder / "out/arm-0.log").read_text()
    assert not (folder / "ran").exists()
    assert not list(folder.glob("compiled/*"))
    plan.jaxrig.assert_no_process_left()


def test_an_nnx_model_made_eagerly_takes_no_host_memory(plan):
    code = """
        import optax
        from flax import nnx
        jax.set_mesh(jax.make_mesh((8,), ("d",), axis_types=(jax.sharding.AxisType.Auto,)))
        model = nnx.Linear(32768, 32768, use_bias=False, rngs=nnx.Rngs(0))
        model.kernel.set_value(jax.device_put(model.kernel[...], P("d")))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        x = jax.device_put(jnp.ones((64, 32768)), P("d"))
        print(nnx.jit(lambda model, x: model(x).mean())(model, x))
        @nnx.jit
        def update(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).mean())(model))
        update(model, optimizer, x)
    """
    (arm,) = plan("xla=cublas", "--", write(plan, code)).values()
    assert arm["function"] == "update"
    assert arm["memory_bytes"]["arguments"] == pytest.approx(3 * 4 * GIB / 8, rel=0.01)
    assert arm["host_peak_bytes"] < 1.5 * GIB
    assert arm["init_peak_bytes"] >= 4 * GIB  # the weight was whole before the script split it
    assert arm["host_seconds"] > 0


def test_an_initializer_that_needs_more_than_the_step_does_not_fit(plan):
    code = """
        def init(key):
            return jnp.sort(jax.random.normal(key, (2**18, 2**16)), 0)[:1024, :1024]
        jax.jit(train)(jax.jit(init)(jax.random.key(0)), np.ones((8, 1024), np.float32))
    """
    (arm,) = plan("target.count=1", "--", write(plan, code)).values()
    assert arm["peak_bytes"] < GIB < 64 * GIB < arm["init_peak_bytes"]
    assert not arm["fits"]
    assert arm["advice"][-1]["evidence"].startswith("before its step, the script needs")


def test_a_named_function_is_planned_when_it_is_compiled_ahead_of_time(plan):
    code = """
        spare = jnp.ones((2**14, 2**14))
        q = jnp.ones((1, 128, 2, 64), jnp.bfloat16)
        print(jax.jit(lambda q: jax.nn.dot_product_attention(q, q, q, implementation="cudnn"))(q))
        w = jax.jit(train)(jnp.ones((8, 8)), jnp.ones((8, 8)))
        shape = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
        jax.jit(loss_of).lower(shape, shape).compile()
    """
    (arm,) = plan("xla=cublas", "target.function=loss_of", "--", write(plan, code)).values()
    assert arm["function"] == "loss_of"
    assert arm["matmul_flops"] == arm["flops_per_step"] == 2 * 512**3
    assert arm["caveats"] == ["loss_of runs on 1 of the 8 GPUs"]
    assert arm["held_bytes"] == pytest.approx(GIB, rel=0.01)


def test_a_step_with_a_pallas_kernel_has_no_estimate(plan):
    code = """
        from jax.experimental import pallas
        from jax.experimental.pallas import triton
        def kernel(a, out):
            out[...] = jnp.dot(a[...], a[...])
        def square(a):
            return pallas.pallas_call(kernel, a, compiler_params=triton.CompilerParams())(a) @ a
        jax.jit(square)(jnp.ones((64, 64)))
    """
    words = ("xla=cublas", "target.function=square", "run_dir=out")
    text = plan.jaxrig("plan", *words, "--", write(plan, code)).ok().out
    assert "with no upper bound" in text
    (arm,) = plan.jaxrig.read("out/plan.json")["arms"]
    assert (arm["step_seconds"], arm["mfu"], len(arm["uncounted"])) == (None, None, 1)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("jax.jit(loss_of)(*jnp.ones((2, 8, 8)))", ("it called loss_of", "target.function")),
        ("jax.grad(jax.jit(loss_of))(*jnp.ones((2, 8, 8)))", ("gradients outside jit",)),
    ],
    ids=["inference", "eager gradients"],
)
def test_a_script_with_no_step_gets_the_reason(plan, code, words):
    plan.jaxrig("plan", "--", write(plan, code)).refused(*words)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("open('absent.txt')", ("raised FileNotFoundError", "(train.py:1)")),
        ("raise SystemExit(3)", ("exited with 3",)),
        ("print('hello')", ("without importing JAX",)),
        ("import time; time.sleep(600)", ("passed without", "bench.timeout_seconds")),
        ("held = [b'x' * 2**20 + b'%d' % n for n in range(2**11)]", ("stopped at", "host_gib")),
    ],
    ids=["raises", "exits", "no jax", "hangs", "fills memory"],
)
def test_a_script_that_does_not_reach_jax_gets_the_reason(plan, code, words):
    limit = "bench.timeout_seconds=1" if "sleep" in code else "target.host_gib=0.3"
    plan.jaxrig("plan", limit, "--", plan.jaxrig.write("train.py", code)).refused(*words)


def test_a_function_is_named_only_in_a_script(plan):
    plan.jaxrig("plan", "target.function=step").refused("names a function of a script")


@pytest.mark.slow
def test_a_7b_script_plans_in_under_2_gib(plan):
    (arm,) = plan("target.count=8", "xla=cublas", "--", "examples/fsdp_script.py").values()
    assert (arm["function"], arm["attention"], arm["fits"]) == ("train_step", "cudnn", True)
    assert arm["memory_bytes"]["arguments"] > 6.7e9 * 12 / 8
    assert arm["host_peak_bytes"] < 2 * GIB


@pytest.mark.sweep
@pytest.mark.slow
def test_the_built_in_model_as_a_script_gets_the_built_in_plan(plan):
    words = ("model=llama2_7b", "train.batch_per_device=2", "target.count=8", "xla=none")
    script = Path(__file__).parent / "scripts/built_in.py"
    own, scripted = plan(*words)["none"], plan("xla=none", "--", script, *words)["none"]
    for key in ("peak_bytes", "matmul_flops", "flops_per_step", "step_seconds"):
        assert scripted[key] == pytest.approx(own[key], rel=0.02), key
