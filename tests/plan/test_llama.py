"""Full-size models, compiled for H100s."""

import pytest

pytestmark = pytest.mark.compiler
GIB = 2**30
GOAL = ("model=llama2_7b", "train.seq_len=4096", "train.batch_per_device=2", "target.count=8")
NVIDIA_SECONDS = 0.721  # published for this set-up, with layers that are not scanned


def plan(cli, *words):
    return cli("plan", "--json", "target.gpu=h100", *words).json()["arms"]


@pytest.fixture(scope="module")
def arms(shared_cli):
    shared_cli.write(
        "presets/xla/unscheduled.yaml",
        "defaults: [toolbox, _self_]\nflags: {xla_gpu_enable_latency_hiding_scheduler: false}",
    )
    shared_cli.write(
        "presets/xla/synchronous.yaml",
        "defaults: [toolbox, _self_]\nflags: {xla_gpu_disable_async_collectives: ALLCOLLECTIVES}",
    )
    found = plan(shared_cli, *GOAL, "xla=auto,pipelined,toolbox,unscheduled,synchronous")
    return {arm["name"].removeprefix("xla="): arm for arm in found}


def test_pipelined_uses_flash_attention_gathers_in_bf16_and_overlaps_every_layer(arms):
    arm = arms["pipelined"]
    assert (arm["parameters"], arm["attention"]) == (6_738_415_616, "cudnn")
    assert {c["dtype"] for c in arm["collectives"] if c["kind"] == "all-gather"} == {"bf16"}
    in_loops = [c for c in arm["collectives"] if c["in_loop"]]
    assert {c["kind"] for c in in_loops} == {"all-gather", "reduce-scatter"}
    assert all(c["overlapped"] for c in in_loops)
    assert arm["peak_bytes"] < 72 * GIB


def test_the_estimate_is_near_nvidias_published_step(arms):
    assert arms["toolbox"]["step_seconds"] == pytest.approx(NVIDIA_SECONDS, rel=0.2)


def test_the_estimate_gets_worse_when_it_should(arms, cli):
    others = plan(cli, *GOAL, "xla=toolbox", "precision=fp32") + plan(
        cli, *GOAL, "xla=toolbox", "target.gpu=a100"
    )
    for worse in (arms["unscheduled"], arms["synchronous"], *others):
        assert worse["step_seconds"] > 1.05 * arms["toolbox"]["step_seconds"]


def test_llama3_70b_fits_on_128_h100s_and_not_on_8(cli):
    words = ("model=llama3_70b", "train.seq_len=8192", "train.batch_per_device=2")
    many, few = plan(cli, *words, "target.count=128,8")
    assert (many["fits"], few["fits"]) == (True, False)
    assert any("target.count=" in way for way in few["to_fit"])
