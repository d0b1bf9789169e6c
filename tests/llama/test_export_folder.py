"""An export replaces only its own unchanged files, of the same run and kind."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrig.llama import export
from jaxrig.train import checkpoint_folder
from support.in_process import InProcess
from support.tokenizer import write_tokenizer

STORED = Path(__file__).parents[1] / "released/0304564"
EXPORT = ("export", "checkpoint.dir=llama", "export.dir=hf")


@pytest.fixture
def old(tmp_path, cache):
    """Step 2 of a run, and the export that an earlier release made of it."""
    for name in ("llama", "hf"):
        shutil.copytree(STORED / name, tmp_path / name)
    return InProcess(tmp_path, cache)


@pytest.fixture
def new(old):
    old(*EXPORT).ok()
    return old


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(cli, cause, *words):
    before = content(cli.folder / "hf")
    cli(*EXPORT, *words).refused(cause)
    assert content(cli.folder / "hf") == before


def start_a_job(folder):
    checkpoint_folder.write_identity(folder, checkpoint_folder.read_identity(folder))


def save_step(folder, step):
    shutil.copytree(STORED / "llama/2", folder / str(step))


def edit_config(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 7}))


def edit_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + np.float32(1)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("edit", [edit_config, edit_weights])
@pytest.mark.parametrize("written_by", ["old", "new"])
def test_an_edited_file_stays(request, written_by, edit):
    cli = request.getfixturevalue(written_by)
    edit(cli.folder / "hf")
    assert_refused(cli, "changed")


def test_an_earlier_releases_export_stays_once_its_step_is_gone(old):
    (old.folder / "llama/2").rename(old.folder / "llama/5")
    assert_refused(old, "no such step to show")


def test_a_new_run_at_the_same_path_is_another_run(new):
    shutil.rmtree(new.folder / "llama/2")
    start_a_job(new.folder / "llama")
    save_step(new.folder / "llama", 2)
    assert_refused(new, "another run")


def test_a_resumed_and_moved_run_is_the_same_and_a_copy_that_went_on_is_not(new):
    folder = new.folder / "llama"
    start_a_job(folder)
    shutil.copytree(folder, new.folder / "copy")
    save_step(folder, 9)
    shutil.rmtree(folder / "2")
    folder.rename(new.folder / "moved")
    new.write("hf/README.md", "mine")
    new(*EXPORT, "checkpoint.dir=moved", "export.dtype=bf16").ok()
    assert new.read("hf/jaxrig-export.json")["step"] == 9
    assert (new.folder / "hf/README.md").read_text() == "mine"
    assert_refused(new, "another run", "checkpoint.dir=copy")


def test_a_users_adapter_beside_the_export_is_refused(new):
    new.write("hf/adapter_config.json", "{}")
    assert_refused(new, "did not write")


def test_a_second_export_and_an_edit_meanwhile_are_refused(new, monkeypatch):
    write = export.description.write

    def meanwhile(*arguments):
        monkeypatch.undo()
        shutil.copytree(new.folder / "llama", new.folder / "other")
        new(*EXPORT, "checkpoint.dir=other").refused("another export is writing")
        edit_config(new.folder / "hf")
        write(*arguments)

    monkeypatch.setattr(export.description, "write", meanwhile)
    new(*EXPORT).refused("config.json was changed")
    assert new.read("hf/config.json")["eos_token_id"] == 7


def test_an_export_that_was_killed_among_its_moves_is_finished_by_the_next(new, monkeypatch):
    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "unlink", lambda path, **_: path.name == "tokenizer.json" and killed())
        new(*EXPORT, "export.dtype=bf16")
    new(*EXPORT).ok()


def test_a_named_step_is_exported_or_refused_and_never_swapped(old):
    for step in (5, 8):
        save_step(old.folder / "llama", step)
    assert "exported step 5" in old(*EXPORT, "export.step=5").ok().err
    assert_refused(old, "2, 5, 8", "export.step=4")
    (old.folder / "llama/5/state/manifest.ocdbt").write_text("damaged")
    assert_refused(old, "is damaged", "export.step=5")
    (old.folder / "llama/8/state/manifest.ocdbt").write_text("damaged")
    assert_refused(old, "llama/8 is damaged")


def test_the_tokenizer_is_exported_as_training_read_it(old):
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "add_bos_token": True}
    write_tokenizer(old.folder / "llama/jaxrig.source", ("</s>", "<s>"), settings=settings)
    old(*EXPORT, "export.dir=out").ok()
    assert old.read("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    start = old.read("out/tokenizer.json")["post_processor"]["special_tokens"]["<s>"]
    assert start["ids"] == [1]


NAMED = "additional_chat_templates/rag.jinja"


@pytest.fixture
def named(new):
    """The run's model now has a named template, which its export lacks."""
    (new.folder / "llama/jaxrig.source" / NAMED).parent.mkdir(parents=True)
    new.write(f"llama/jaxrig.source/{NAMED}", "ours")
    return new


def test_a_named_template_is_replaced_and_removed_like_any_file(named):
    path = named.folder / "hf" / NAMED
    named(*EXPORT).ok()
    assert NAMED in named.read("hf/jaxrig-export.json")["sha256"]
    path.write_text("edited")
    named(*EXPORT).refused(f"{NAMED} was changed")
    path.write_text("ours")
    path.with_name("mine.jinja").write_text("mine")
    named(*EXPORT).ok()
    (named.folder / "llama/jaxrig.source" / NAMED).unlink()
    named(*EXPORT).ok()
    assert content(path.parent) == {"mine.jinja": b"mine"}


def test_a_users_own_template_or_linked_folder_is_in_the_way(named):
    path, elsewhere = named.folder / "hf" / NAMED, named.folder / "elsewhere"
    path.parent.mkdir()
    path.write_text("mine")
    named(*EXPORT).refused("did not write")
    path.unlink()
    path.parent.rename(elsewhere)
    path.parent.symlink_to(elsewhere)
    named(*EXPORT).refused("did not write")
    assert not content(elsewhere)
