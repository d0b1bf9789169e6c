"""What the built-in model compiles to, read from XLA's GPU compiler."""

import re

import pytest

from support import assert_near_the_arithmetic

pytestmark = pytest.mark.compiler
GOAL = ("model=llama3_8b", "target.count=8", "train.seq_len=8192", "train.global_batch=128")
ONE_LAYER_BYTES = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336  # in FP8


@pytest.fixture
def cli(no_ranks):
    return no_ranks


def plan(cli, *words):
    arms = cli("plan", "--json", "target.gpu=h100", *words).json()["arms"]
    assert [arm["error"] for arm in arms] == [None] * len(arms)
    return arms


def excess_flops(arm):
    return arm["matmul_flops"] * arm["devices"] / arm["flops_per_step"]


def moved(arm, kind, dtype):
    own = (c for c in arm["collectives"] if (c["kind"], c["dtype"]) == (kind, dtype))
    return sum(c["bytes"] * c["times"] for c in own)


def assert_fp8(arm, layers):
    """Three matmuls for each matrix, of two FLOPs for each weight and token."""
    tokens = arm["tokens_per_step"] // arm["devices"]
    assert arm["matmul_flops_by_precision"]["fp8"] == 3 * 2 * tokens * layers * ONE_LAYER_BYTES
    assert moved(arm, "all-gather", "f8e4m3fn") >= layers * ONE_LAYER_BYTES
    tables = 2 * 2 * 128256 * 4096  # the embedding and the head, in bf16
    assert moved(arm, "all-gather", "bf16") <= tables * tokens // 8192
    assert 1 <= excess_flops(arm) <= 1.03
    assert arm["fits"]


@pytest.mark.slow
def test_layers_of_llama3_8b_multiply_and_travel_in_fp8(cli):
    (arm,) = plan(cli, *GOAL, "model.layers=4", "precision=fp8")
    assert_fp8(arm, layers=4)


@pytest.mark.sweep
@pytest.mark.slow
def test_scanned_layers_on_cublas_run_no_matmul_twice(cli):
    words = (*GOAL, "model.layers=4", "model.unroll=1", "train.global_batch=8", "xla=[auto,cublas]")
    bf16, fp8 = plan(cli, *words, "precision=bf16,fp8", "run_dir=out")
    assert list(bf16["matmuls"]) == list(fp8["matmuls"]) == ["cublas"]
    assert 1 <= excess_flops(bf16) <= 1.03
    assert_fp8(fp8, layers=4)
    # Only the highest precision turns fast accumulation off: two of each linear's three matmuls.
    calls = re.findall(r".*__cublas\$lt\$matmul\$f8.*", (cli.folder / "out/arm-1.hlo").read_text())
    exact = ['"HIGHEST","HIGHEST"' in call for call in calls]
    assert exact.count(True) == 2 * exact.count(False) > 0


@pytest.mark.slow
def test_accumulation_gathers_once_and_with_no_nvlink_reduces_once(cli):
    words = ("model=llama_400m", "model.layers=1", "train.accumulate=4", "target.gpu=l40s,h100")
    pcie, nvlink = plan(cli, *words)
    assert {c["kind"] for c in pcie["collectives"]} >= {"all-gather", "reduce-scatter"}
    assert [c for c in pcie["collectives"] if c["in_loop"]] == []
    in_loop = {c["kind"] for c in nvlink["collectives"] if c["in_loop"]}
    assert in_loop - {"all-reduce"} == {"reduce-scatter"}
    assert all(1 <= excess_flops(arm) <= 1.03 for arm in (pcie, nvlink))


@pytest.mark.sweep
@pytest.mark.slow
def test_a_bare_subclass_compiles_to_the_same_program_in_the_layout_that_auto_chose(cli):
    code = "from jaxrig.workload.transformer import Transformer\nclass Mine(Transformer): pass"
    cli.write("mine.py", code)
    classes = "workload._target_=jaxrig.workload.transformer.Transformer,mine.Mine"
    original, subclass = plan(cli, "model=llama_400m", "model.layers=2", "target.count=6", classes)
    assert (subclass["same_program_as"], subclass["unroll"]) == (original["name"], 2)
    assert subclass["env"] == original["env"]
    assert subclass["layout"] == "dp=3 fsdp=2"


@pytest.mark.slow
def test_lora_on_packed_rows_keeps_cudnn_and_fp8_and_has_no_gradient_of_the_base(cli):
    words = ("model=llama3_8b", "target.count=1", "train.seq_len=4096", "train.accumulate=2")
    words += ("lora.rank=16", "precision=fp8", "data.conversations=true", "model.window=1024")
    (arm,) = plan(cli, *words)
    tokens = arm["tokens_per_step"]
    # The first layer's input needs no gradient, but a loop does not treat that layer apart.
    assert arm["matmul_flops_by_precision"]["fp8"] == 2 * 2 * tokens * 32 * ONE_LAYER_BYTES
    assert (arm["attention"], arm["fits"]) == ("cudnn", True)
    assert_near_the_arithmetic(arm, *words)


def fp8_plan(cli, *words):
    small = ("model=llama_150m", "model.layers=2", "model.vocab=256", "train.seq_len=256")
    (arm,) = plan(cli, *small, "precision=fp8", "train.batch_per_device=1", *words)
    return arm, {advice["kind"] for advice in arm["advice"]} & {"fp8_lost", "cudnn_lost"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "target.gpu=b200 train.accumulate=2 model.gather_once=true",
        "target.gpu=l40s parallel=dp train.accumulate=2 model.remat=full model.unroll=2",
        "parallel.cp=2 parallel.tp=2 parallel.pp=2 model.loss_chunks=2 model.keep=[attention]",
        "target.count=1 lora.rank=8 train.accumulate=2 model.unroll=2",
    ],
)
def test_no_choice_layout_or_generation_loses_fp8_or_cudnn(cli, words):
    arm, lost = fp8_plan(cli, *words.split())
    assert (lost, arm["attention"]) == (set(), "cudnn")
    assert arm["matmul_flops_by_precision"]["fp8"] > 0.7 * arm["matmul_flops"]


def test_plan_says_when_fp8_or_cudnn_is_lost(cli):
    code = """
        from jaxrig import fp8
        from jaxrig.llama import kernels
        from jaxrig.workload.transformer import Transformer
        fp8.dequantize = lambda x8, scale, dtype: abs(x8.astype(dtype)) * scale.astype(dtype)
        kernels._flash_attention = kernels._unfused_attention
        class Mine(Transformer): pass
    """
    cli.write("mine.py", code)
    _, lost = fp8_plan(cli, "workload._target_=mine.Mine", "target.count=1", "model.layers=1")
    assert lost == {"fp8_lost", "cudnn_lost"}
