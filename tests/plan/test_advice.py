"""Each piece of advice, on a script with its fault planted and on the script that follows it."""

from functools import cache
from pathlib import Path

import pytest

from jaxrig.plan import checks
from jaxrig.report.plan import plan_facts

pytestmark = pytest.mark.compiler
SCRIPT = Path(__file__).parent / "scripts/planted.py"
ONE_LAYER = ("model=llama_150m", "model.layers=1", "model.vocab=256")
WHOLE = """
import jax, numpy as np
def train(key, x):
    def update(w, _):
        return w - jax.grad(lambda w: jax.numpy.tanh(x @ w).sum())(w), None
    return jax.lax.scan(update, jax.nn.initializers.orthogonal()(key, (64, 64)), length=1000)
jax.jit(train)(np.zeros(2, "uint32"), np.ones((32, 64), "f"))
"""


@pytest.fixture(scope="module")
def planted(shared_plan):
    return cache(lambda *faults: shared_plan("xla=cublas", "--", SCRIPT, *faults)["cublas"])


def advice_of(arm):
    return {advice["kind"]: f"{advice['evidence']}; {advice['remedy']}" for advice in arm["advice"]}


def test_a_wrapper_is_named_only_where_the_host_would_bound_the_step():
    (advice,) = checks.of_host(("nnx.jit", 0.054), 0.05, 602)
    assert advice["kind"] == "host_bound"
    assert "nnx.jit takes the host 54 ms a call with 602 arrays" in advice["evidence"]
    assert checks.of_host(("nnx.jit", 0.054), 0.5, 602) == []


def test_a_sound_script_gets_no_advice(planted):
    assert (planted()["advice"], planted()["caveats"]) == ([], [])


def test_the_peak_says_that_it_lacks_cudnns_workspace(planted):
    assert planted()["not_in_peak"] == ["cuDNN's workspace"]
    assert "cuDNN's workspace" in dict(plan_facts(planted()))["not in the peak"]


@pytest.mark.parametrize(
    ("fault", "kind", "words", "improves"),
    [
        ("fp32", "fp32_matmuls", ("planted.py:", "rewrite=fast", "bfloat16"), "step_seconds"),
        ("scores", "attention_scores", ("2048,2048]", "rewrite=fast", '"cudnn"'), "peak_bytes"),
        ("undonated", "undonated_state", ("136.0 MiB of state (state)", "donate_"), "peak_bytes"),
        ("replicated", "repeated_work", ("8.0 times", "shard the batch"), "step_seconds"),
        ("large_batch", "near_memory_limit", ("temporaries", "a smaller batch"), "peak_bytes"),
    ],
)
def test_a_fault_is_named_and_mending_it_improves_the_plan(planted, fault, kind, words, improves):
    faulty = planted(fault)
    assert list(advice_of(faulty)) == [kind]
    assert all(word in advice_of(faulty)[kind] for word in words)
    assert faulty["fits"]
    assert planted()[improves] < 0.98 * faulty[improves]


def test_a_whole_small_training_in_one_jit_has_an_estimate_and_is_launch_bound(plan):
    (arm,) = plan("xla=cublas", "target.count=1", "--", plan.jaxrig.write("a.py", WHOLE)).values()
    assert list(advice_of(arm)) == ["launch_bound"]
    assert "unroll" in advice_of(arm)["launch_bound"]
    assert arm["step_seconds"] > 0
    assert ["cusolver_geqrf" in caveat for caveat in arm["caveats"]] == [True]


def test_exposed_collectives_are_hidden_by_a_larger_batch(planted):
    faulty = planted("small_batch")
    assert "a larger batch" in advice_of(faulty)["exposed_collectives"]
    assert planted()["mfu"] > 2 * faulty["mfu"]


@pytest.mark.slow
def test_small_collectives_in_a_loop_are_joined_by_unrolling_it(planted):
    faulty, mended = planted("loop"), planted("loop", "unrolled")
    assert "unroll" in advice_of(faulty)["small_collectives"]
    assert "small_collectives" not in advice_of(mended)
    assert mended["exposed_comm_seconds"] < faulty["exposed_comm_seconds"] / 2


def test_an_fp8_plan_is_headed_as_one(plan):
    (arm,) = plan(*ONE_LAYER, "train.seq_len=256", "target.count=1", "precision=fp8").values()
    assert (arm["precision"], arm["mfu_precision"]) == ("fp8", "fp8")
    assert dict(plan_facts(arm))["program"].startswith("llama_150m, fp8, ")


@pytest.mark.slow
def test_a_workload_is_advised_in_overrides(plan):
    words = (*ONE_LAYER, "train.seq_len=2048", "target.count=1")
    (faulty,) = plan(*words, "xla=cublas", "precision=fp32").values()
    assert advice_of(faulty)["fp32_matmuls"].endswith("; precision=bf16")
    assert "model.attention=cudnn" in advice_of(faulty)["attention_scores"]
    (mended,) = plan(*words, "xla=cublas", "precision=bf16", "model.attention=cudnn").values()
    assert mended["advice"] == []
    assert mended["step_seconds"] < faulty["step_seconds"] / 2
