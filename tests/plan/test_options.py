"""Each option's promised effect, read from what the real XLA:GPU compiler makes of it."""

import pytest

from support import EXAMPLE

pytestmark = pytest.mark.compiler
# The layers of a 7B model, but few of them: a scanned step compiles to the same loops.
SHORT = ("model=llama2_7b", "model.layers=8")


def plan(cli, gpu, *words):
    arms = cli("plan", "--json", f"target.gpu={gpu}", *words).json()["arms"]
    assert [arm["error"] for arm in arms] == [None] * len(arms)
    return {arm["name"].removeprefix("xla="): arm for arm in arms}


def in_loops(arm, *kinds):
    return [c for c in arm["collectives"] if c["in_loop"] and (not kinds or c["kind"] in kinds)]


def overlapped(arm):
    return sum(c["times"] for c in arm["collectives"] if c["overlapped"])


@pytest.fixture(scope="module")
def h100(shared_cli):
    arms = "xla=none,triton,pgle,cublas,combined,pipelined,o1,toolbox,maxtext"
    return plan(shared_cli, "h100", *SHORT, arms)


def test_overlap_overlaps_more_collectives_on_a100(cli):
    arms = plan(cli, "a100", *SHORT, "xla=none,overlap")
    assert overlapped(arms["overlap"]) > overlapped(arms["none"])
    assert arms["overlap"]["exposed_comm_seconds"] < arms["none"]["exposed_comm_seconds"]


@pytest.mark.parametrize("option", ["pipelined", "o1", "toolbox", "maxtext"])
def test_pipelining_fetches_weights_a_layer_ahead(h100, option):
    def ahead(arm):
        return [c["prefetched"] for c in in_loops(arm, "all-gather")]

    assert ahead(h100["none"])
    assert not any(ahead(h100["none"]))
    assert ahead(h100[option])
    assert all(ahead(h100[option]))


def test_combined_sends_a_layer_at_a_time(h100):
    control, combined = (in_loops(h100[name], "all-gather") for name in ("none", "combined"))
    assert len(combined) == 2 < len(control)  # forward, and again for the backward pass
    layer = 2 * (4 * 4096**2 + 3 * 4096 * 11008)
    assert {c["bytes"] for c in combined} == {layer}
    assert max(c["bytes"] for c in control) < layer


@pytest.mark.parametrize("option", ["cublas", "maxtext"])
def test_cublas_leaves_no_triton_matmul(h100, option):
    assert "triton" in h100["none"]["matmuls"]
    assert list(h100[option]["matmuls"]) == ["cublas"]


def test_triton_and_pgle_change_nothing_in_a_compile(h100):
    same = {name for name, arm in h100.items() if arm["same_program_as"]}
    assert same == {"triton", "pgle"}
    assert h100["triton"]["same_program_as"] == "xla=none"
    assert "JAX_ENABLE_PGLE" in h100["pgle"]["run_time_only"]
    assert "xla_gpu_enable_command_buffer" in h100["toolbox"]["run_time_only"]


def test_pipeline_parallel_makes_send_recv_pairs_with_compute_between(cli):
    arms = plan(cli, "h100", *SHORT, "target.count=4", "parallel=pp", "xla=none,pipeline_parallel")
    assert {c["kind"] for c in in_loops(arms["none"])} == {"collective-permute"}
    transfers = in_loops(arms["pipeline_parallel"])
    assert sorted(c["kind"] for c in transfers) == ["recv", "recv", "send", "send"]
    assert all(c["overlapped"] for c in transfers if c["kind"] == "send")


def test_low_memory_lowers_the_peak_near_the_limit(cli):
    words = ("model=llama2_7b", "model.remat=matmuls", "train.batch_per_device=3")
    arms = plan(cli, "h100", *words, "xla=none,low_memory")
    assert arms["low_memory"]["peak_bytes"] < arms["none"]["peak_bytes"]


def test_every_named_target_compiles_on_one_host_or_many(cli):
    words = ("model=llama_150m", "model.layers=2", "target.count=16", "parallel.tp=2")
    arms = plan(cli, "v100,a100_40gb,l40s,h200,b200", *words)
    assert [arm["attention"] for arm in arms.values()] == ["unfused"] + ["cudnn"] * 4
    assert [arm["precision"] for arm in arms.values()] == ["fp32"] + ["bf16"] * 4
    assert {arm["hosts"] for arm in arms.values()} == {2}


def test_a_users_model_is_planned_and_a_failure_is_only_that_arms_result(cli):
    fatal = "--xla_disable_all_hlo_passes=true"
    result = cli(
        "plan", "--json", EXAMPLE, "target.gpu=h100", "run_dir=out", XLA_FLAGS=fatal
    ).json()
    good, bad = result["arms"]
    assert (good["parameters"], good["fits"]) == (65 * 256 + 2 * 257 * 256 + 257, True)
    assert {c["kind"] for c in good["collectives"]} == {"all-reduce"}
    assert (bad["name"], bad["peak_bytes"], bad["fits"]) == ("XLA_FLAGS", None, None)
    assert bad["error"].startswith("the compiler")
    page = (cli.folder / "out/plan.html").read_text()
    assert 'class="communication"' in page
    assert "estimates" in page


def test_an_abort_is_only_that_arms_result(cli):
    code = """
        import os
        from examples.linen_mlp import Regression
        class Fragile(Regression):
            def step(self, state, batch):
                return os.abort() if os.environ["MODE"] == "abort" else super().step(state, batch)
    """
    cli.write("fragile.py", code)
    words = ("workload._target_=fragile.Fragile", "++env.MODE=choice(abort,fine)")
    bad, good = cli("plan", "--json", "target.gpu=h100", *words).json()["arms"]
    assert "SIGABRT" in bad["error"]
    assert good["fits"]
