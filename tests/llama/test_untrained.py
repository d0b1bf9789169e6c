"""LoRA trains the rows of the tokens that a base model never saw, and of no others."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrig.llama.config import EMBEDDING, HEAD
from jaxrig.llama.sizing import LlamaSizing
from jaxrig.train import protocol
from support import ROOT, chats, config_of
from support.devices import build

DATA = (f"data.path={chats.FILE}", "train.seq_len=256", "train.eval_every=0")
ENDS = {"qwen3": "<|im_end|>", "mistral": "</s>"}  # the first is tied, and the second is not
SPARE = slice(-20, None)  # rows that stand for other untrained tokens


def twins(table, token):
    table[token] = table[SPARE] = table[-1]


def zero(table, token):
    table[token] = 0


def mean(table, token):
    table[token] = table.mean(axis=0)


def base_model(folder, family, edit=None, tables=(EMBEDDING, HEAD), stops=None):
    """Returns the id of the token that ends an answer."""
    chats.write_model(folder, family)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    (end,) = (each["id"] for each in added if each["content"] == ENDS[family])
    tensors = load_file(folder / "model.safetensors")
    for name in tensors.keys() & tables if edit else ():
        edit(tensors[name], end)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": stops}))
    return end


def chosen(folder, *words):
    config = config_of(f"model.pretrained={folder}", *DATA, "lora.rank=4", *words)
    return LlamaSizing().prepare(config)[0].lora.tokens


@pytest.mark.parametrize(
    ("family", "edit", "table"),
    [("qwen3", twins, EMBEDDING), ("mistral", zero, EMBEDDING), ("mistral", mean, HEAD)],
)
def test_a_row_that_looks_untrained_is_chosen(tmp_path, family, edit, table):
    end = base_model(tmp_path, family, edit, [table])
    assert chosen(tmp_path) == (end,)
    assert chosen(tmp_path, "++lora.tokens=[]") == ()


def test_a_chat_model_keeps_its_rows_unless_it_never_stopped_at_the_end_token(tmp_path):
    end = base_model(tmp_path, "qwen3", stops=0)
    assert chosen(tmp_path) == (end,)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end, 0]}))
    assert chosen(tmp_path) == ()


def test_a_run_that_began_without_rows_goes_on_without_them(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/released/8cd414a", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": 0}')
    words = ("model.pretrained=base", "lora.rank=1", "data.path=chats.jsonl", "train.seq_len=256")
    assert LlamaSizing().prepare(config_of(*words))[0].lora.tokens
    assert LlamaSizing().prepare(config_of(*words, "checkpoint.dir=lora"))[0].lora.tokens == ()


@pytest.mark.parametrize(("tokens", "cause"), [("[256]", "has 256 tokens"), ("[1,1]", "twice")])
def test_wrong_ids_are_refused(no_ranks, tokens, cause):
    words = ("model=tiny", "model.vocab=256", "lora.rank=1", f"++lora.tokens={tokens}")
    no_ranks(*words).refused(cause)


@pytest.mark.ranks
def test_an_untied_models_rows_have_the_gradients_that_full_training_gives_them(tmp_path):
    """test_fine_tuning.py has a tied one, in each layout."""
    ids = [*range(200, 5, -3), base_model(tmp_path, "mistral")]
    job = (f"model.pretrained={tmp_path}", *DATA, "train.batch_per_device=2")
    model = build(
        *job, "lora.rank=1", "lora.targets=[q_proj]", f"++lora.tokens={ids}", "model.loss_chunks=2"
    )
    state, batch = protocol.initial_state(model, 0), protocol.device_batch(model, 1)
    params, whole = jax.tree.map(lambda x: np.array(x, "f4"), (state["params"], state["base"]))

    def tables(tree):
        return {"embed": tree["embed"]["embedding"], "head": tree["head"]["logits"]["kernel"].T}

    for part, table in tables(whole).items():
        np.testing.assert_equal(params[part]["rows"], table[ids])
        params[part]["rows"] = table[ids] = params[part]["rows"][::-1]

    loss, got = jax.jit(model.loss_and_gradients)(params, batch, state["base"])
    expected, gradients = jax.jit(build(*job).loss_and_gradients)(whole, batch)
    assert float(loss) == pytest.approx(float(expected), abs=1e-4)
    for part, table in tables(jax.device_get(gradients)).items():
        assert np.abs(table[ids]).max() > 1e-3
        np.testing.assert_allclose(got[part]["rows"], table[ids], atol=1e-5)


@pytest.mark.ranks
def test_the_rows_and_the_named_templates_reach_both_kinds_of_export(cli, no_ranks):
    end = base_model(cli.folder / "base", "mistral", twins, stops=0)
    named = "additional_chat_templates/rag.jinja"
    (cli.folder / "base" / named).parent.mkdir()
    (cli.folder / "base" / named).write_text(chats.template("mistral"))
    job = ("model.pretrained=base", *DATA, "lora.rank=1", "lora.targets=[q_proj]")
    cli(*job, "train.steps=3", "launch.processes=1", "checkpoint.dir=ft").ok()
    no_ranks("export", "checkpoint.dir=ft", "export.dir=hf").ok()
    no_ranks("export", "checkpoint.dir=ft", "export.dir=peft", "export.adapter=true").ok()

    stated = cli.read("peft/adapter_config.json")["trainable_token_indices"]
    assert stated == {"embed_tokens": [end], "lm_head": [end]}
    adapter = load_file(cli.folder / "peft/adapter_model.safetensors")
    base, merged = (load_file(cli.folder / f"{name}/model.safetensors") for name in ("base", "hf"))
    for name in (EMBEDDING, HEAD):
        key = name.replace("weight", "token_adapter.trainable_tokens_delta")
        np.testing.assert_equal(merged[name][[end]], adapter[f"base_model.model.{key}"])
        assert np.flatnonzero((merged[name] != base[name]).any(axis=1)).tolist() == [end]
    assert np.abs(merged[HEAD][end] - base[HEAD][end]).mean() > 1e-3  # more than the adapter's rate
    for out in ("hf", "peft"):
        assert cli.read(f"{out}/generation_config.json")["eos_token_id"] == [0, end]
        assert (cli.folder / out / named).read_text() == chats.template("mistral")
    with no_ranks.inside():
        assert config_of(*job, "checkpoint.dir=ft").lora.tokens == (end,)
