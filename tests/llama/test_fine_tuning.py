"""Packed conversations and LoRA: their numbers on CPU devices, and whole runs."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrig.data.batch import Batch
from jaxrig.train import actions, protocol
from support import ROOT, chats, config_of, losses
from support.devices import build

pytestmark = pytest.mark.ranks
DATA = (f"data.path={chats.FILE}", "train.seq_len=256", "train.eval_every=0")
ROWS = 4  # which hold all of those conversations


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: chats.write_model(tmp_path_factory.mktemp(name), name) for name in chats.FAMILIES}


def model_of(folder, *words, devices=1):
    rows = (f"train.global_batch={ROWS}", f"train.batch_per_device={max(ROWS // devices, 1)}")
    return build(f"model.pretrained={folder}", *DATA, *rows, *words, devices=devices)


def one_epoch(model):
    """Rows of the next epoch, which fill the batch, do not count."""
    batch = jax.device_get(protocol.device_batch(model, 1))
    rows = model._inputs.training.windows
    assert 1 < rows <= model.rows
    return batch.of_rows(np.arange(model.rows) < rows)


def loss_and_gradients(model, state):
    frozen = [state["base"]] if "base" in state else []
    step = jax.jit(model.loss_and_gradients)
    return jax.device_get(step(state["params"], one_epoch(model), *frozen))


@pytest.mark.parametrize(
    ("family", "words", "devices"),
    [
        ("llama", "model.cpu_kernels=true", 1),
        ("mistral", "parallel=fsdp parallel.tp=2", 4),
        ("qwen3", "parallel=dp train.batch_per_device=1", 2),
        ("mistral", "parallel=pp model.cpu_kernels=true", 2),
    ],
)
def test_the_packed_loss_is_that_of_transformers_on_each_alone(folders, family, words, devices):
    model = model_of(folders[family], *words.split(), devices=devices)
    only_loss = jax.jit(lambda *given: model.loss_and_gradients(*given)[0])
    loss = float(only_loss(protocol.initial_state(model, 0)["params"], one_epoch(model)))
    assert loss == pytest.approx(chats.mean_loss(family), abs=1e-4)


@pytest.mark.slow  # it downloads the model
def test_smollm2s_validation_loss_is_that_of_transformers(tmp_path):
    lines = (ROOT / "examples/chat.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "four.jsonl").write_text("".join(lines[:4]))
    words = (f"model.pretrained={chats.MAKER['SMOLLM2']}", "data.synthetic=true")
    model = build(*words, f"data.validation={tmp_path / 'four.jsonl'}", "train.seq_len=192")
    (validation,) = actions.validation(model.config, model, model.mesh)
    loss = validation.run(1, protocol.initial_state(model, 0))["val_loss"]
    assert loss == pytest.approx(chats.mean_loss("smollm2"), abs=1e-4)


def test_changing_one_conversation_changes_no_others_loss(folders):
    model = model_of(folders["qwen3"])
    state, batch = protocol.initial_state(model, 0), one_epoch(model)
    assert batch.segments.max() > 1
    first = batch.segments == 1
    others = batch._replace(weights=batch.weights * ~first)
    changed = others._replace(tokens=np.where(first, 9, batch.tokens))
    evaluate = jax.jit(model.evaluate)
    assert evaluate(state, changed) == evaluate(state, others)
    together = Batch(*changed[:3], np.ones_like(batch.segments), batch.positions)
    assert abs(evaluate(state, together) - evaluate(state, others)) > 1e-3


def with_random_adapter(model):
    state, generator = protocol.initial_state(model, 0), np.random.default_rng(0)
    adapter = jax.tree.map(
        lambda x: generator.normal(0, 0.1, x.shape).astype("f4"), state["params"]
    )
    return state | {"params": adapter}


LORA = ("lora.rank=4", "lora.alpha=6")
TOKENS = [2, 1, 100]
WITH_ROWS = (*LORA, f"++lora.tokens={TOKENS}")


@pytest.fixture(scope="module")
def adapted(folders):
    model = model_of(folders["qwen3"], *WITH_ROWS)
    state = with_random_adapter(model)
    return jax.device_get(state), loss_and_gradients(model, state)


def test_lora_has_the_loss_of_the_merged_model_and_its_gradient_by_the_chain_rule(folders, adapted):
    state, (loss, gradients) = adapted
    merged, adapters = jax.tree.map(np.float32, state["base"]), state["params"]["layers"]
    for name, own in adapters.items():
        merged["layers"][name]["kernel"] += 1.5 * own["lora_a"] @ own["lora_b"]
    merged["embed"]["embedding"][TOKENS] = state["params"]["embed"]["rows"]
    expected, whole = loss_and_gradients(model_of(folders["qwen3"]), {"params": merged})
    assert (loss, len(adapters)) == (pytest.approx(expected, abs=1e-4), 7)
    of_rows = whole["embed"]["embedding"][TOKENS]
    np.testing.assert_allclose(gradients["embed"]["rows"], of_rows, atol=1e-4)
    for name, own in adapters.items():
        of_matrix, got = 1.5 * whole["layers"][name]["kernel"], gradients["layers"][name]
        np.testing.assert_allclose(got["lora_a"], of_matrix @ own["lora_b"].mT, atol=1e-4)
        np.testing.assert_allclose(got["lora_b"], own["lora_a"].mT @ of_matrix, atol=1e-4)


@pytest.mark.parametrize(
    ("words", "devices", "tolerance"),
    [
        (
            "parallel.fsdp=2 parallel.tp=2 parallel.pp=2 train.global_batch=8",
            8,
            1e-3,
        ),
        ("parallel=dp parallel.fsdp=2 train.global_batch=8", 4, 1e-3),
        ("parallel=fsdp parallel.tp=2 lora.base=int8", 4, 0.15),
        ("parallel=fsdp precision=fp8 train.batch_per_device=1", 2, 0.7),
    ],
)
def test_lora_has_the_same_gradients_in_each_layout_and_near_ones_in_8_bits(
    folders, adapted, words, devices, tolerance
):
    model = model_of(folders["qwen3"], *WITH_ROWS, *words.split(), devices=devices)
    loss, gradients = loss_and_gradients(model, with_random_adapter(model))
    assert loss == pytest.approx(adapted[1][0], rel=tolerance / 30)
    for got, expected in zip(*map(jax.tree.leaves, (gradients, adapted[1][1])), strict=True):
        assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)


def test_lora_has_its_own_rate_and_no_optimizer_state_for_the_base():
    words = ("model=llama3_8b", "lora.rank=16", "lora.base=int8")
    state = build(*words).state_shapes
    sizes = {
        key: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state[key])) for key in state
    }
    assert sizes["params"] == 4 * 41_943_040  # as PEFT counts them
    assert sizes["optimizer"] < 2.001 * sizes["params"]
    assert sizes["base"] < 8.5 * 2**30
    assert config_of(*words).train.learning_rate == 2e-4
    assert config_of(*words, "train.learning_rate=0.5").train.learning_rate == 0.5


def test_a_lora_run_resumes_in_place_and_exports_merged_and_as_an_adapter(cli, no_ranks):
    base = load_file(chats.write_model(cli.folder / "base", "llama") / "model.safetensors")
    job = ("model.pretrained=base", *DATA, *LORA, "lora.targets=[v_proj,down_proj]")
    job += ("launch.processes=1", "train.learning_rate=0.01", "checkpoint.dir=ft", "run_dir=out")
    result = cli(*job, "train.epochs=4", "checkpoint.every=3").ok()
    assert "(padding included)" in result.out
    whole = losses(cli.folder / "out")
    last = max(whole)
    assert f"train.epochs=4: {last} steps" in result.err
    assert not any("base" in name for name in cli.read("ft/jaxrig.json")["identity"]["state"])
    (cli.folder / f"ft/{last}").rename(cli.folder / "newest")
    result = cli(*job, f"train.steps={2 * last}").ok()
    assert "pass over the data 8 times" in result.err
    assert losses(cli.folder / "out").items() >= whole.items()
    no_ranks(*job, "lora.alpha=7").refused("lora.alpha is 6")

    no_ranks("export", "checkpoint.dir=ft", "export.dir=peft", "export.adapter=true").ok()
    stated = {"r": 4, "lora_alpha": 6, "target_modules": ["v_proj", "down_proj"]}
    assert cli.read("peft/adapter_config.json").items() >= stated.items()
    (cli.folder / "base").rename(cli.folder / "moved")
    no_ranks("export", "checkpoint.dir=ft", "export.dir=hf").refused("needs the base model")
    no_ranks("export", "checkpoint.dir=ft", "export.dir=hf", "model.pretrained=moved").ok()
    no_ranks("export", "checkpoint.dir=ft", "export.dir=hf", "export.adapter=true").refused(
        "replace"
    )
    adapter = load_file(cli.folder / "peft/adapter_model.safetensors")
    for name, weight in load_file(cli.folder / "hf/model.safetensors").items():
        key = f"base_model.model.{name.removesuffix('weight')}lora_"
        if "v_proj" in name or "down_proj" in name:
            change = 1.5 * adapter[f"{key}B.weight"] @ adapter[f"{key}A.weight"]
            assert np.abs(change).max() > 0.01
            np.testing.assert_allclose(weight, base[name] + change, atol=1e-6)
        elif "embed_tokens" in name or "lm_head" in name:  # the model did not stop at these two
            assert np.flatnonzero((weight != base[name]).any(axis=1)).tolist() == [4, 5]
        else:
            np.testing.assert_array_equal(weight, base[name])
    assert {4, 5} <= {
        *json.loads((cli.folder / "hf/generation_config.json").read_text())["eos_token_id"]
    }


@pytest.mark.parametrize("lora", [(), LORA])
def test_shared_sequences_and_a_chunked_loss_work_with_a_window_packing_and_lora(folders, lora):
    words = ("parallel.cp=2", "model.loss_chunks=4", "train.batch_per_device=2")
    alone, shared = (
        model_of(folders["mistral"], *lora),
        model_of(folders["mistral"], *lora, *words, devices=4),
    )
    start = with_random_adapter if lora else lambda model: protocol.initial_state(model, 0)
    got, expected = (loss_and_gradients(model, start(model)) for model in (shared, alone))
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
