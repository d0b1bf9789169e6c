"""Full-size models, compiled for H100s."""

import re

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
        # On jax 0.10.2, the second flag turns the scheduler on whatever the first says.
        "defaults: [toolbox, _self_]\nflags: {xla_gpu_enable_latency_hiding_scheduler: false, "
        "xla_gpu_enable_analytical_sol_latency_estimator: false}",
    )
    shared_cli.write(
        "presets/xla/synchronous.yaml",
        "defaults: [toolbox, _self_]\nflags: {xla_gpu_disable_async_collectives: ALLCOLLECTIVES}",
    )
    found = plan(
        shared_cli, *GOAL, "xla=auto,pipelined,toolbox,unscheduled,synchronous", "run_dir=out"
    )
    return {arm["name"].removeprefix("xla="): arm for arm in found}


def test_pipelined_uses_flash_attention_gathers_in_bf16_and_overlaps_every_layer(arms):
    arm = arms["pipelined"]
    assert (arm["parameters"], arm["attention"]) == (6_738_415_616, "cudnn")
    assert {c["dtype"] for c in arm["collectives"] if c["kind"] == "all-gather"} == {"bf16"}
    in_loops = [c for c in arm["collectives"] if c["in_loop"]]
    assert {c["kind"] for c in in_loops} == {"all-gather", "reduce-scatter"}
    assert all(c["overlapped"] for c in in_loops)
    assert arm["peak_bytes"] < 72 * GIB


def test_auto_overlaps_every_layer_and_wastes_neither_flops_nor_memory(arms):
    arm = arms["auto"]
    table = 2 * 4096 * 32000  # the embedding, or the head; the all-reduce is for loss and norms
    layers = [c for c in arm["collectives"] if c["bytes"] != table and c["kind"] != "all-reduce"]
    for kind in ("all-gather", "reduce-scatter"):  # every matrix, once, in bf16
        moved = sum(c["bytes"] for c in layers if c["kind"] == kind)
        assert moved == 32 * 2 * (4 * 4096**2 + 3 * 4096 * 11008)
    # The step's first matmul needs the first of them, so no matmul can come before its end.
    assert all(c["overlapped"] for c in layers[1:])
    assert {c["kind"] for c in arm["collectives"]} == {"all-gather", "reduce-scatter", "all-reduce"}
    assert arm["involuntary_rematerializations"] == 0
    assert 1 <= 8 * arm["matmul_flops"] / arm["flops_per_step"] <= 1.03
    assert arm["peak_bytes"] < 60 * GIB
    assert arm["fits"]


def test_auto_is_ahead_of_toolbox_by_the_estimate(arms):
    auto = arms["auto"]
    assert auto["step_seconds"] < 0.97 * arms["toolbox"]["step_seconds"]
    assert auto["exposed_comm_seconds"] <= 0.02 * auto["step_seconds"]


def test_the_logits_are_never_held_in_fp32(arms, shared_cli):
    scheduled = (shared_cli.folder / "out/arm-0.hlo").read_text().partition("\nENTRY ")[2]
    assert set(re.findall(r"(\w+)\[(?:2,4096|8192),32000\]", scheduled)) == {"bf16"}


def test_an_unrolled_step_gets_a_timeline_of_one_layer_each_way(arms, shared_cli):
    timelines = shared_cli.read("out/plan.json")["arms"][0]["timelines"]
    for line in timelines[:2]:
        kinds = [span["kind"] for span in line["spans"]]
        assert (kinds.count("attention"), "matmul" in kinds) == (1, True)
        assert line["seconds"] < arms["auto"]["step_seconds"] / 32
    labels = {span["label"] for line in timelines for span in line["spans"]}
    assert {"all-gather bf16", "reduce-scatter bf16"} <= labels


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
