"""Each option's promised effect, read from what the real XLA:GPU compiler makes of it."""

import pytest

pytestmark = pytest.mark.compiler
# The layers of a 7B model, but few of them: a scanned step compiles to the same loops.
SHORT = ("model=llama2_7b", "model.layers=4", "model.vocab=256")


def in_loops(arm, *kinds):
    return [c for c in arm["collectives"] if c["in_loop"] and (not kinds or c["kind"] in kinds)]


def overlapped(arm):
    return sum(c["times"] for c in arm["collectives"] if c["overlapped"])


@pytest.fixture(scope="module")
def h100(shared_plan):
    return shared_plan(*SHORT, "xla=none,combined,pipelined")


def ahead(arm):
    return {c["prefetched"] for c in in_loops(arm, "all-gather")}


@pytest.mark.sweep
@pytest.mark.slow
def test_overlap_is_advised_on_a100_and_overlaps_more_collectives(plan):
    arms = plan("target.gpu=a100", *SHORT, "train.batch_per_device=1", "xla=none,overlap")
    assert any("xla=overlap" in advice["remedy"] for advice in arms["none"]["advice"])
    assert overlapped(arms["overlap"]) > overlapped(arms["none"])
    assert arms["overlap"]["step_seconds"] < arms["none"]["step_seconds"]


def test_pipelining_fetches_weights_a_layer_ahead(h100):
    assert (ahead(h100["none"]), ahead(h100["pipelined"])) == ({False}, {True})


def test_pipelined_uses_flash_attention_gathers_in_bf16_and_overlaps_every_layer(h100):
    arm = h100["pipelined"]
    assert arm["attention"] == "cudnn"
    assert {c["dtype"] for c in arm["collectives"] if c["kind"] == "all-gather"} == {"bf16"}
    assert {c["kind"] for c in in_loops(arm)} == {"all-gather", "reduce-scatter"}
    assert all(c["overlapped"] for c in in_loops(arm))


@pytest.mark.sweep
@pytest.mark.slow
def test_the_bundles_of_flags_pipeline_too(plan):
    arms = plan(*SHORT, "xla=o1,maxtext")
    assert ahead(arms["o1"]) == ahead(arms["maxtext"]) == {True}
    assert list(arms["maxtext"]["matmuls"]) == ["cublas"]
    assert "xla_gpu_enable_command_buffer" in arms["maxtext"]["run_time_only"]


@pytest.mark.sweep
@pytest.mark.slow
def test_the_estimate_gets_worse_when_collectives_are_synchronous(h100, plan):
    flag = "++xla.flags.xla_gpu_disable_async_collectives=ALLCOLLECTIVES"
    (arm,) = plan(*SHORT, "xla=pipelined", flag).values()
    assert overlapped(arm) == 0
    assert arm["step_seconds"] > 1.05 * h100["pipelined"]["step_seconds"]


def test_combined_sends_a_layer_at_a_time(h100):
    control, combined = (in_loops(h100[name], "all-gather") for name in ("none", "combined"))
    assert len(combined) == 2 < len(control)  # forward, and again for the backward pass
    layer = 2 * (4 * 4096**2 + 3 * 4096 * 11008)
    assert {c["bytes"] for c in combined} == {layer}
    assert max(c["bytes"] for c in control) < layer


def test_cublas_leaves_no_triton_matmul_and_triton_changes_nothing(plan):
    code = """
        import jax, jax.numpy as jnp
        x = jnp.ones((1024, 1024), jnp.bfloat16)
        jax.jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()))(x, x)
    """
    arms = plan("xla=none,triton,cublas", "--", plan.jaxrig.write("train.py", code))
    assert [list(arm["matmuls"]) for arm in arms.values()] == [["triton"], ["triton"], ["cublas"]]
    assert [arm["same_program_as"] for arm in arms.values()] == [None, "xla=none", None]


@pytest.mark.sweep
@pytest.mark.slow
def test_pipeline_parallel_makes_send_recv_pairs_with_compute_between(plan):
    arms = plan(*SHORT, "target.count=4", "parallel=pp", "xla=none,pipeline_parallel")
    assert {c["kind"] for c in in_loops(arms["none"])} == {"collective-permute"}
    transfers = in_loops(arms["pipeline_parallel"])
    assert sorted(c["kind"] for c in transfers) == ["recv", "recv", "send", "send"]
    assert all(c["overlapped"] for c in transfers if c["kind"] == "send")


@pytest.mark.sweep
@pytest.mark.slow
def test_low_memory_lowers_the_peak_near_the_limit(plan):
    # All 32 layers bring it near the limit. They are scanned, so they compile as one does.
    words = ("model=llama2_7b", "model.remat=matmuls", "train.batch_per_device=3")
    arms = plan(*words, "xla=none,low_memory")
    assert arms["low_memory"]["peak_bytes"] < arms["none"]["peak_bytes"]


@pytest.mark.sweep
@pytest.mark.slow
def test_each_other_generation_compiles_for_two_hosts(plan):
    words = ("model=llama_150m", "model.layers=1", "model.vocab=256", "xla=cublas")
    words += ("target.count=16", "parallel.tp=2")
    arms = plan("target.gpu=v100,l40s,b200", *words).values()
    assert [arm["attention"] for arm in arms] == ["unfused", "cudnn", "cudnn"]
    assert [arm["mfu_precision"] for arm in arms] == ["fp32", "bf16", "bf16"]
    assert {arm["hosts"] for arm in arms} == {2}


def test_a_users_model_is_planned_and_an_abort_is_only_that_arms_result(plan):
    code = """
        import os
        from examples.linen_mlp import Regression
        class Fragile(Regression):
            def step(self, state, batch):
                return os.abort() if os.environ["MODE"] == "abort" else super().step(state, batch)
    """
    plan.jaxrig.write("fragile.py", code)
    words = ("workload._target_=fragile.Fragile", "++env.MODE=choice(abort,fine)", "run_dir=out")
    bad, good = plan(*words).values()
    assert "SIGABRT" in bad["error"]
    assert (bad["peak_bytes"], bad["fits"]) == (None, None)
    assert (good["parameters"], good["fits"]) == (65 * 256 + 2 * 257 * 256 + 257, True)
    assert {c["kind"] for c in good["collectives"]} == {"all-reduce"}
    page = (plan.jaxrig.folder / "out/plan.html").read_text()
    assert 'class="communication"' in page
    assert "estimates" in page
