"""JAX's checks of cuDNN's attention, which under `plan` must be those of the target."""

import pytest

from jaxrig.util.errors import UsageError
from support import config_of

# Traced and never compiled, since the newest JAX compiles for cuDNN only with a driver.
HOPPER_ONLY = """
import jax, jax.numpy as jnp
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

def wide(q):
    return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()

def packed(q):
    lengths, starts = jnp.array([[64, 64]]), jnp.array([[0, 64, 128]])
    return dot_product_attention(
        q, q, q, q_seqlen=lengths, kv_seqlen=lengths, q_offsets=starts, kv_offsets=starts,
        mask_type=MaskType.PADDING_CAUSAL,
    ).sum()

def trace():
    for loss, width in ((packed, 64), (wide, 256)):
        jax.eval_shape(jax.grad(loss), jax.ShapeDtypeStruct((1, 128, 2, width), jnp.bfloat16))
"""
SCRIPT = """
trace()
def loss(q):
    return jax.nn.dot_product_attention(q, q, q).sum()
jax.jit(jax.grad(loss))(jnp.ones((1, 1025, 8, 64), jnp.bfloat16))
"""
WORKLOAD = """
class Mine:
    def __init__(self, config, mesh):
        whole = jax.NamedSharding(mesh, jax.P())
        self.state_shapes = self.batch_shapes = jax.ShapeDtypeStruct((8,), "f", sharding=whole)
    def init(self, key):
        return jnp.ones(8)
    def batch(self, step):
        return jnp.ones(8)
    def step(self, state, batch):
        trace()
        return state + batch, state.sum()
"""


@pytest.fixture(scope="module")
def arms(shared_plan):
    script = shared_plan.jaxrig.write("train.py", HOPPER_ONLY + SCRIPT)
    return shared_plan("target.gpu=h100,a100", "target.count=1", "xla=cublas", "--", script)


@pytest.mark.compiler
@pytest.mark.every_jax
def test_a_script_is_refused_only_where_a_run_would_be(arms):
    assert arms["target.gpu=h100"]["error"] is None
    assert "Hopper" in arms["target.gpu=a100"]["error"]
    assert "A100" in arms["target.gpu=a100"]["remedy"]


@pytest.mark.compiler
@pytest.mark.every_jax
def test_at_an_odd_length_the_advice_is_to_pad(arms):
    arm = arms["target.gpu=h100"]
    remedies = {advice["kind"]: advice["remedy"] for advice in arm["advice"]}
    assert "pad an odd one" in remedies["attention_scores"]
    assert arm["not_in_peak"] == []


@pytest.mark.compiler
def test_a_workload_is_checked_against_the_target_too(plan):
    plan.jaxrig.write("mine.py", HOPPER_ONLY + WORKLOAD)
    (arm,) = plan("target.gpu=h100", "target.count=1", "workload._target_=mine.Mine").values()
    assert arm["error"] is None


@pytest.mark.compiler
def test_attention_that_only_cudnn_itself_would_refuse_gets_a_caveat(plan):
    code = """
        import jax, jax.numpy as jnp
        def loss(q):
            return jax.nn.dot_product_attention(q, q, q, implementation="cudnn").sum()
        jax.jit(jax.grad(loss))(jnp.ones((1, 128, 2, 64), jnp.float16))
    """
    script = plan.jaxrig.write("train.py", code)
    (arm,) = plan("target.gpu=v100", "target.count=1", "--", script).values()
    assert any("a run will fail" in caveat for caveat in arm["caveats"])


@pytest.mark.compiler
def test_the_peak_has_the_workspace_for_a_biass_gradient(plan):
    code = """
        import jax, jax.numpy as jnp
        def loss(q, bias):
            return jax.nn.dot_product_attention(q, q, q, bias, implementation="cudnn").sum()
        shapes = (64, 1024, 4, 64), (1, 4, 1024, 1024)
        jax.jit(jax.grad(loss))(*(jnp.ones(shape, jnp.bfloat16) for shape in shapes))
    """
    script = plan.jaxrig.write("train.py", code)
    (arm,) = plan("target.gpu=h100", "target.count=1", "--", script).values()
    workspace = 64 * 4 * 1024 * 1024 * 2
    assert arm["temporaries"][0] == {
        "label": "bf16[64,4,1024,1024]",
        "count": 1,
        "bytes": workspace,
    }
    assert workspace < arm["memory_bytes"]["temporaries"] < 1.5 * workspace
    assert arm["peak_bytes"] == sum(arm["memory_bytes"].values())


def test_the_built_in_model_does_without_cudnn_at_an_odd_length():
    def attention(*words):
        return config_of("model=llama_150m", *words, generation="hopper").model.attention

    assert (attention("train.seq_len=1024"), attention("train.seq_len=1023")) == ("cudnn", "xla")
    with pytest.raises(UsageError, match=r"odd train\.seq_len"):
        attention("train.seq_len=1023", "model.attention=cudnn")
