import pytest

from jaxrig.config import layout
from jaxrig.config.layout import describe
from jaxrig.config.sizing import layer_sizes
from jaxrig.llama import choices, memory
from jaxrig.util.errors import UsageError
from support import config_of

GIB = 2**30


def on_gpus(words, devices=8, hosts=1, gib=80, generation="hopper"):
    return config_of(
        *words.split(), generation=generation, devices=devices, hosts=hosts, memory_bytes=gib * GIB
    )


@pytest.mark.parametrize(
    ("words", "devices", "hosts", "expected"),
    [
        ("", 8, 1, "fsdp=8"),
        ("", 6, 1, "dp=3 fsdp=2"),
        ("model.vocab=32001", 8, 1, "fsdp=8"),
        ("parallel=dp", 8, 1, "dp=8"),
        ("parallel=hsdp", 32, 4, "dp=4 fsdp=8"),
        ("parallel=tp", 16, 2, "dp=2 tp=8"),
        ("parallel=tp parallel.tp=2", 8, 1, "dp=4 tp=2"),
        ("parallel=fsdp parallel.tp=2", 8, 1, "fsdp=4 tp=2"),
        ("parallel=pp parallel.fsdp=2", 8, 1, "fsdp=2 pp=4"),
    ],
)
def test_the_named_axis_takes_the_devices_that_are_left(words, devices, hosts, expected):
    assert describe(on_gpus(f"model=llama2_7b {words}", devices, hosts).parallel) == expected


@pytest.mark.parametrize(
    ("words", "devices", "hosts", "message"),
    [
        ("parallel.tp=3", 8, 1, r"does not divide 8 devices\n.*1, 2, 4, 8"),
        ("parallel=pp", 6, 1, r"model.layers=32\n.*one of 1, 2;"),
        ("parallel=tp model.kv_heads=2", 8, 1, r"model.kv_heads=2\n.*one of 1, 2;"),
        ("parallel.tp=16", 16, 2, r"cross hosts.*\n.*1, 2, 4, 8"),
        ("parallel=pp parallel.microbatches=3", 4, 1, r"8 sequences\n.*1, 2, 4, 8"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(
    words, devices, hosts, message
):
    with pytest.raises(UsageError, match=message):
        on_gpus(f"model=llama2_7b {words}", devices, hosts)


@pytest.mark.parametrize(("gib", "name"), [(8, "llama_150m"), (24, "llama_400m"), (80, "llama_1b")])
def test_the_default_model_follows_the_memory(gib, name):
    assert on_gpus("", gib=gib).model.name == name


def test_flash_attention_needs_bf16_and_ampere():
    assert on_gpus("").model.attention == "cudnn"
    assert on_gpus("precision=fp32").model.attention == "xla"
    assert on_gpus("precision=bf16", generation="volta").model.attention == "xla"


def test_less_memory_means_more_recomputation():
    kept = [on_gpus("model=llama2_7b", gib=gib).model.kept for gib in (80, 40, 28, 20)]
    assert kept == [
        ("qkv", "attention", "out", "mlp"),
        ("attention", "mlp"),
        ("attention", "out"),
        (),
    ]


def test_remat_names_sets_of_keep_and_the_two_must_agree():
    named = on_gpus("model.keep=[mlp,out,attention,qkv]").model
    assert (named.remat, named.keep) == ("matmuls", None)
    assert on_gpus("model.keep=[]").model.remat == "full"
    for words, message in (
        ("model.keep=[qkv] model.remat=full", "disagree"),
        ("model.keep=[q]", "qkv"),
    ):
        with pytest.raises(UsageError, match=message):
            on_gpus(words)


def test_a_global_batch_sets_the_accumulation_or_is_refused_with_those_that_divide():
    assert on_gpus("model=llama3_8b train.global_batch=128").train.accumulate == 16
    for words, message in (
        ("train.global_batch=100", "use 96 or 104"),
        ("train.global_batch=3 train.batch_per_device=2", "use 16,"),
        ("train.global_batch=16 train.accumulate=3", "needs train.accumulate=2"),
    ):
        with pytest.raises(UsageError, match=message):
            on_gpus(f"model=llama3_8b {words}")


def test_weights_are_gathered_once_a_step_only_where_they_fit_whole():
    words = "model=llama3_8b train.global_batch=128"
    models = [on_gpus(words, gib=gib).model for gib in (48, 80, 180)]
    assert [model.gather_once for model in models] == [False, True, True]
    assert [model.reduces_once for model in models] == [False, False, True]
    assert on_gpus(f"{words} model.gather_once=true").model.reduces_once
    with pytest.raises(UsageError, match="needs whole weights"):
        on_gpus(f"{words} model.gather_once=false model.reduce_once=true")


def test_unrolling_leaves_room_for_the_fp8_inputs_that_it_keeps():
    words = "model=llama3_8b precision=fp8 train.batch_per_device=4"
    models = [on_gpus(words, 4, gib=gib, generation="blackwell").model for gib in (184, 268)]
    assert [model.unroll for model in models] == [1, 32]


def test_a_batch_that_does_not_fit_is_offered_accumulation():
    config = on_gpus("model=llama2_7b train.batch_per_device=8 model.remat=matmuls model.unroll=1")
    ways = choices.ways_to_fit(config, memory.peak_bytes(config), 60 * GIB)
    assert "train.batch_per_device=2 train.accumulate=4" in ways


def test_fp8_keeps_bf16_as_its_name():
    precision = on_gpus("precision=fp8", generation="ada").precision
    assert (precision.name, precision.matmul, on_gpus("").precision.matmuls) == (
        "bf16",
        "fp8",
        "bf16",
    )


def test_thresholds_follow_layer_size_dtype_and_layout():
    def mib(words):
        config = on_gpus(f"model=llama2_7b {words}")
        return [size >> 20 for size in layer_sizes(config, config.model.layer_parameters).values()]

    assert mib("") == [387, 49, 49]  # a layer is 386 MiB in bf16
    assert mib("precision=fp32") == [773, 97, 97]
    assert mib("parallel.tp=2") == [194, 49, 49]
    assert mib("parallel=dp")[2] == 387


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama2_7b", 6_738_415_616), ("llama3_8b", 8_030_261_248), ("llama3_70b", 70_553_706_496)],
)
def test_published_parameter_counts(name, count):
    assert on_gpus(f"model={name}").model.parameters == count


@pytest.mark.parametrize(
    ("words", "devices", "cp", "chunked", "rows"),
    [
        ("", 8, 1, False, 8),
        ("train.seq_len=131072 train.global_batch=1", 8, 8, False, 1),
        ("train.seq_len=81920", 8, 1, True, 8),
        ("train.seq_len=262144", 8, 4, True, 8),
        ("train.seq_len=65536 lora.rank=16", 1, 1, False, 1),
        ("train.seq_len=98304 lora.rank=16", 1, 1, True, 1),
    ],
)
def test_sequences_are_shared_and_the_loss_is_chunked_only_where_needed(
    words, devices, cp, chunked, rows
):
    config = on_gpus(f"model=llama3_8b {words}", devices=devices)
    assert (config.parallel.cp, config.model.loss_chunks is not None) == (cp, chunked)
    assert layout.microbatch_rows(config) * config.train.accumulate == rows


def test_the_nearest_layout_that_fits_is_named():
    config = on_gpus("model=llama3_8b parallel=tp train.seq_len=16384")
    ways = choices.ways_to_fit(config, 4 * memory.peak_bytes(config), 70 * GIB)
    assert "parallel=fsdp model.remat=full" in ways
    with pytest.raises(UsageError, match=r"parallel\.cp=8 does not divide model\.heads=4"):
        on_gpus("model=tiny model.heads=4 model.kv_heads=2 parallel.cp=8")
