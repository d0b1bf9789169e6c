"""Llamas at their full width, compiled for H100s."""

import re
import runpy

import pytest

from support import ROOT, assert_near_the_arithmetic

pytestmark = [pytest.mark.compiler, pytest.mark.slow]
GIB = 2**30
SET_UP = ("model=llama3_8b", "train.seq_len=8192", "train.batch_per_device=1", "target.count=8")
CALIBRATION = runpy.run_path(str(ROOT / "benchmarks/calibration.py"))
NVIDIAS_RUN = CALIBRATION["PUBLISHED"]["runs"][0]


@pytest.fixture(scope="module")
def arm(shared_plan):
    """The one model that is compiled at its full size."""
    return shared_plan(*SET_UP, "xla=auto", "run_dir=out")["auto"]


@pytest.fixture(scope="module")
def nvidias(shared_plan):
    """By its number of layers, Llama2-7B as NVIDIA ran it: unrolled, and with their flags."""
    words = [word for word in CALIBRATION["overrides"](NVIDIAS_RUN) if "unroll" not in word]
    arms = {n: shared_plan(*words, f"model.layers={n}", f"model.unroll={n}") for n in (2, 4)}
    return {layers: arm for layers, named in arms.items() for arm in named.values()}


@pytest.fixture(scope="module")
def short(shared_plan):
    """Four layers of that run, with our flags."""
    words = ("model=llama2_7b", "model.layers=4", "train.seq_len=4096", "train.batch_per_device=2")
    return shared_plan(*words, "xla=auto")["auto"]


def of_layers(arm, vocab):
    table = 2 * 4096 * vocab  # the embedding, or the head; the all-reduce is for loss and norms
    return [c for c in arm["collectives"] if c["bytes"] != table and c["kind"] != "all-reduce"]


def test_auto_overlaps_every_layer(short):
    # The step's first matmul needs the first of them, so no matmul can come before its end.
    assert {c["overlapped"] for c in of_layers(short, 32000)[1:]} == {True}


def test_auto_wastes_neither_traffic_nor_flops_nor_memory(arm):
    assert (arm["parameters"], arm["attention"], arm["advice"]) == (8_030_261_248, "cudnn", [])
    for kind in ("all-gather", "reduce-scatter"):  # every matrix, once, in bf16
        moved = sum(c["bytes"] for c in of_layers(arm, 128256) if c["kind"] == kind)
        assert moved == 32 * 2 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336)
    assert {c["kind"] for c in arm["collectives"]} == {"all-gather", "reduce-scatter", "all-reduce"}
    assert arm["involuntary_rematerializations"] == 0
    assert 1 <= 8 * arm["matmul_flops"] / arm["flops_per_step"] <= 1.03
    assert arm["peak_bytes"] < 60 * GIB
    assert arm["fits"]


@pytest.mark.sweep
def test_auto_runs_no_more_flops_and_hides_no_less_than_nvidias_flags(short, nvidias):
    def hidden_bytes(arm):
        return sum(c["bytes"] * c["times"] for c in arm["collectives"] if c["overlapped"])

    auto, nvidia = short, nvidias[4]
    assert (auto["unroll"], auto["flops_per_step"]) == (nvidia["unroll"], nvidia["flops_per_step"])
    assert auto["matmul_flops"] <= nvidia["matmul_flops"]
    assert hidden_bytes(auto) >= 0.99 * hidden_bytes(nvidia)


@pytest.mark.sweep
def test_the_estimate_has_not_drifted_from_the_run_that_its_constants_were_set_on(nvidias):
    two, four = nvidias[2]["step_seconds"], nvidias[4]["step_seconds"]
    all_32_layers = four + (32 - 4) * (four - two) / 2
    assert all_32_layers == pytest.approx(NVIDIAS_RUN["seconds"], rel=0.1)


def test_the_arithmetic_behind_auto_is_near_the_compilers_peak(arm):
    assert_near_the_arithmetic(arm, *SET_UP[:-1])


def test_the_arrays_at_the_peak_add_up_to_most_of_the_compilers_figure(arm):
    for part, least in (("arguments", 0.99), ("temporaries", 0.6)):
        assert least < sum(row["bytes"] for row in arm[part]) / arm["memory_bytes"][part] < 1.05


def test_the_logits_are_never_held_in_fp32(arm, shared_plan):
    scheduled = (shared_plan.jaxrig.folder / "out/arm-0.hlo").read_text().partition("\nENTRY ")[2]
    assert set(re.findall(r"(\w+)\[(?:1,)?8192,128256\]", scheduled)) == {"bf16"}


def test_an_unrolled_step_gets_a_timeline_of_one_layer_each_way(arm, shared_plan):
    timelines = shared_plan.jaxrig.read("out/plan.json")["arms"][0]["timelines"]
    for line in timelines[:2]:
        kinds = [span["kind"] for span in line["spans"]]
        assert (kinds.count("attention"), "matmul" in kinds) == (1, True)
        assert line["seconds"] < arm["step_seconds"] / 32
    labels = {span["label"] for line in timelines for span in line["spans"]}
    assert {"all-gather bf16", "reduce-scatter bf16"} <= labels


@pytest.mark.sweep
def test_llama3_70bs_layers_fit_on_128_h100s_and_not_on_1(plan):
    words = ("model=llama3_70b", "model.layers=4", "train.seq_len=8192", "train.batch_per_device=2")
    words += ("model.unroll=1",)
    many, few = plan(*words, "target.count=128,1").values()
    assert (many["fits"], few["fits"]) == (True, False)
    assert_near_the_arithmetic(many, *words)
    assert any("target.count=" in way for way in few["to_fit"])
