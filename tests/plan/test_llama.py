"""Full-size models, compiled for H100s."""

import re
import runpy

import pytest

from support import ROOT, assert_near_the_arithmetic

pytestmark = [pytest.mark.compiler, pytest.mark.slow]
GIB = 2**30
SET_UP = ("model=llama2_7b", "train.seq_len=4096", "train.batch_per_device=2", "target.count=8")
CALIBRATION = runpy.run_path(str(ROOT / "benchmarks/calibration.py"))
NVIDIAS_RUN = CALIBRATION["PUBLISHED"]["runs"][0]


@pytest.fixture(scope="module")
def arms(shared_plan):
    """`nvidia` is that set-up as NVIDIA ran it: unrolled like auto's, but with its own flags."""
    (nvidia,) = shared_plan(*CALIBRATION["overrides"](NVIDIAS_RUN)).values()
    return shared_plan(*SET_UP, "xla=auto", "run_dir=out") | {"nvidia": nvidia}


def test_auto_overlaps_every_layer_and_wastes_neither_flops_nor_memory(arms):
    arm = arms["auto"]
    assert (arm["parameters"], arm["attention"], arm["advice"]) == (6_738_415_616, "cudnn", [])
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


def test_auto_runs_no_more_flops_and_hides_no_less_than_nvidias_flags(arms):
    def hidden_bytes(arm):
        return sum(c["bytes"] * c["times"] for c in arm["collectives"] if c["overlapped"])

    auto, nvidia = arms["auto"], arms["nvidia"]
    assert (auto["unroll"], auto["flops_per_step"]) == (nvidia["unroll"], nvidia["flops_per_step"])
    assert auto["matmul_flops"] <= nvidia["matmul_flops"]
    assert hidden_bytes(auto) >= 0.99 * hidden_bytes(nvidia)


def test_the_estimate_has_not_drifted_from_the_run_that_its_constants_were_set_on(arms):
    assert arms["nvidia"]["step_seconds"] == pytest.approx(NVIDIAS_RUN["seconds"], rel=0.1)


def test_the_arithmetic_behind_auto_is_near_the_compilers_peak(arms):
    assert_near_the_arithmetic(arms["auto"], *SET_UP[:-1])


def test_the_arrays_at_the_peak_add_up_to_most_of_the_compilers_figure(arms):
    arm = arms["auto"]
    for part, least in (("arguments", 0.99), ("temporaries", 0.6)):
        assert least < sum(row["bytes"] for row in arm[part]) / arm["memory_bytes"][part] < 1.05


def test_the_logits_are_never_held_in_fp32(arms, shared_plan):
    scheduled = (shared_plan.jaxrig.folder / "out/arm-0.hlo").read_text().partition("\nENTRY ")[2]
    assert set(re.findall(r"(\w+)\[(?:2,4096|8192),32000\]", scheduled)) == {"bf16"}


def test_an_unrolled_step_gets_a_timeline_of_one_layer_each_way(arms, shared_plan):
    timelines = shared_plan.jaxrig.read("out/plan.json")["arms"][0]["timelines"]
    for line in timelines[:2]:
        kinds = [span["kind"] for span in line["spans"]]
        assert (kinds.count("attention"), "matmul" in kinds) == (1, True)
        assert line["seconds"] < arms["auto"]["step_seconds"] / 32
    labels = {span["label"] for line in timelines for span in line["spans"]}
    assert {"all-gather bf16", "reduce-scatter bf16"} <= labels


def test_llama3_70b_fits_on_128_h100s_and_not_on_8(plan):
    words = ("model=llama3_70b", "train.seq_len=8192", "train.batch_per_device=2")
    many, few = plan(*words, "target.count=128,8").values()
    assert (many["fits"], few["fits"]) == (True, False)
    assert_near_the_arithmetic(many, *words)
    assert any("target.count=" in way for way in few["to_fit"])
