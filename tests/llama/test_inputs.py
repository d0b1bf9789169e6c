"""What a run records of its inputs, what a resume makes of that, and what an export then says."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrig.llama import export
from jaxrig.llama.inputs import Inputs
from jaxrig.train import checkpoint_folder
from support import ROOT, SMALL, chats, config_of, losses, models, wait_for
from support.in_process import InProcess
from support.tokenizer import write_tokenizer

pytestmark = pytest.mark.ranks
CHAT = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
JOB = ("model.pretrained=base", "data.path=docs.jsonl", "train.seq_len=16", "launch.processes=1")
JOB += ("checkpoint.dir=ft", "run_dir=out", "train.eval_every=0", "checkpoint.every=100000")


def write_base(folder, scale=1.0):
    tensors = {name: x * np.float32(scale) for name, x in models.weights("llama").items()}
    tensors["model.embed_tokens.weight"] = np.tile(tensors["model.embed_tokens.weight"], (2, 1))
    models.write_model(folder, "llama", tensors, vocab_size=512, eos_token_id=1)
    write_tokenizer(folder, CHAT, settings={"eos_token": "<|im_end|>"})


@pytest.fixture(scope="module")
def first_run(shared_cli):
    """Its documents and its model go away once it trains, and SIGTERM then makes its first save."""
    cli = shared_cli
    write_base(cli.folder / "base")
    lines = (models.FOLDER / "text.txt").read_text().splitlines() * 10
    cli.write("docs.jsonl", "".join(json.dumps({"text": line}) + "\n" for line in lines))
    job = cli.start(*JOB, "train.steps=10000000", JAXRIG_CACHE_DIR=str(cli.folder / "cache"))
    wait_for(lambda: losses(cli.folder / "out"))
    for name in ("docs.jsonl", "base"):
        (cli.folder / name).rename(cli.folder / f"{name}.away")
    shutil.rmtree(cli.folder / "cache/tokens")
    seen = len(losses(cli.folder / "out"))
    wait_for(lambda: len(losses(cli.folder / "out")) > seen + 10)
    job.process.terminate()
    assert " is saved" in job.finish().err
    for name in ("docs.jsonl", "base"):
        (cli.folder / f"{name}.away").rename(cli.folder / name)
    return cli.folder


@pytest.fixture
def step(first_run, cli):
    for name in ("ft", "base"):
        shutil.copytree(first_run / name, cli.folder / name)
    shutil.copy(first_run / "docs.jsonl", cli.folder)
    return max(checkpoint_folder.steps(cli.folder / "ft"))


@pytest.fixture
def here(step, cli, cache):
    """For what starts no rank."""
    (cli.folder / "examples").unlink()
    return InProcess(cli.folder, cache)


def test_the_export_stops_at_the_trained_end_and_has_rope_in_both_spellings(here):
    here("export", "checkpoint.dir=ft", "export.dir=hf").ok()
    config, source = here.read("hf/config.json"), here.read("base/config.json")
    assert (
        config["eos_token_id"] == here.read("hf/generation_config.json")["eos_token_id"] == [1, 2]
    )
    assert config["rope_parameters"] == source["rope_parameters"]
    assert (
        config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == source["rope_parameters"]
    )
    assert config["max_position_embeddings"] == source["max_position_embeddings"]
    assert here.read("hf/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_each_step_exports_with_the_tokenizer_and_the_context_that_it_was_trained_with(cli, step):
    write_tokenizer(cli.folder / "other", ("<a>", "<b>", "<c>", "</s>"))
    context = cli.read("base/config.json")["max_position_embeddings"]
    words = ("data.tokenizer=other", f"train.seq_len={context + 2}", f"train.steps={step + 1}")
    assert "beyond the context" in cli(*JOB, *words).ok().err
    cli("export", "checkpoint.dir=ft", "export.dir=hf").ok()
    assert cli.read("hf/tokenizer.json") == cli.read("other/tokenizer.json")
    assert cli.read("hf/tokenizer_config.json")["eos_token"] == "</s>"
    assert cli.read("hf/config.json")["max_position_embeddings"] == context + 2
    shutil.rmtree(cli.folder / f"ft/{step + 1}")
    cli("export", "checkpoint.dir=ft", "export.dir=hf").ok()
    assert cli.read("hf/tokenizer.json") == cli.read("base/tokenizer.json")
    assert cli.read("hf/tokenizer_config.json")["eos_token"] == "<|im_end|>"


def test_a_resume_refuses_other_weights_validation_that_was_trained_on_and_a_newer_record(
    here, step
):
    write_base(here.folder / "other", scale=1.01)
    here(*JOB, "model.pretrained=other").refused("began with the weights that base had")
    here(*JOB, "train.eval_every=5").refused("already trained on the part")
    path = here.folder / f"ft/{step}/data/metadata"
    record = json.loads(path.read_text())
    assert record["inputs"]["format"] == 3
    for change, cause in (({"base": None}, "random weights"), ({"format": 4}, "format 4")):
        path.write_text(json.dumps(record | {"inputs": record["inputs"] | change}))
        here(*JOB).refused(cause)


def test_the_same_weights_in_other_files_are_the_same_base(tmp_path):
    from jaxrig.llama.pretrained import Weights

    digests = []
    for files in (1, 3):
        words = models.write_model(tmp_path / str(files), "llama", files=files)
        digests.append(Weights(config_of(*words).model).digest())
    assert digests[0] == digests[1]


def test_an_export_does_not_replace_the_base_wherever_that_is_now(here, step):
    files = [path.name for path in (here.folder / "base").iterdir()]
    here.write("base/jaxrig-export.json", json.dumps({"format": 1, "step": 1, "files": files}))
    path = here.folder / f"ft/{step}/data/metadata"
    record = json.loads(path.read_text())
    for place in ("base", "moved from here"):
        record["inputs"]["base_folder"] = str(here.folder / place)
        path.write_text(json.dumps(record))
        here("export", "checkpoint.dir=ft", "export.dir=base").refused("started from")


def test_a_job_prunes_nothing_during_an_export_and_a_step_that_goes_is_not_damaged(
    here, step, monkeypatch
):
    folder, write = here.folder / "ft", export.description.write

    def meanwhile(*arguments):
        if not (folder / str(step + 1)).exists():
            shutil.copytree(folder / str(step), folder / str(step + 1))
            checkpoint_folder.prune(folder, keep=1)
            assert len(checkpoint_folder.steps(folder)) == 2
            shutil.rmtree(folder / str(step))  # as an earlier jaxrig would
        write(*arguments)

    monkeypatch.setattr(export.description, "write", meanwhile)
    result = here("export", "checkpoint.dir=ft", "export.dir=hf").ok()
    assert f"exported step {step + 1}" in result.err
    assert "damaged" not in result.err


@pytest.mark.parametrize("closed", ["", "state/ocdbt.process_0"])
def test_a_step_that_cannot_be_read_is_not_called_damaged(cli, step, closed):
    as_a_user = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.getuid() == 0 else ()
    (cli.folder / f"ft/{step}" / closed).chmod(0)
    job = cli.start("export", "checkpoint.dir=ft", "export.dir=hf", under=as_a_user)
    result = job.finish()
    (cli.folder / f"ft/{step}" / closed).chmod(0o700)
    result.refused("Permission denied")
    assert "damaged" not in result.err


def test_an_export_with_no_room_says_so_and_a_retry_clears_what_a_killed_one_left(cli, step):
    words = ("export", "checkpoint.dir=ft", "export.dir=hf")
    cli.start(*words, under=("prlimit", "--fsize=50000")).finish().refused("free space")
    cli.write("hf/.jaxrig-export-1a2b/0", "half of the weights")
    cli(*words).ok()
    record = cli.read("hf/jaxrig-export.json")
    assert {path.name for path in (cli.folder / "hf").iterdir()} == {
        *record["files"],
        "jaxrig-export.json",
    }
    assert load_file(cli.folder / "hf/model.safetensors").keys() == models.weights("llama").keys()


def test_a_save_with_no_room_gives_one_message_and_keeps_the_earlier_step(cli, step):
    job = cli.start(*JOB, f"train.steps={step + 1}", under=("prlimit", "--fsize=40000"))
    result = job.finish()
    assert (result.code, result.err.count("there is no room")) == (1, 1)
    assert f"step {step} is whole" in result.err
    assert "Traceback" not in result.err
    assert not list(cli.folder.glob("ft/*tmp*"))


def test_a_token_file_that_only_one_rank_finds_cut_short_ends_all_with_a_save(cli):
    (cli.folder / "ids").mkdir()
    for number in range(40):
        np.save(
            cli.folder / f"ids/{number}.npy", np.random.default_rng(number).integers(0, 99, 800)
        )
    words = ("data.path=ids", "train.batch_per_device=1", "checkpoint.dir=saved", "run_dir=out")
    job = cli.start(*SMALL, *words, "train.steps=1000000", "checkpoint.every=1000000")
    wait_for(lambda: losses(cli.folder / "out"))
    os.truncate(cli.folder / "ids/7.npy", 200)
    result = job.finish(60)
    (saved,) = checkpoint_folder.steps(cli.folder / "saved")
    result.refused("7.npy was cut short", f"step {saved}")
    assert saved == max(losses(cli.folder / "out"))


def test_ranks_with_different_inputs_are_refused(cli):
    code = """
        import jax
        from examples.linen_mlp import Regression
        class Apart(Regression):
            def fix_inputs(self):
                return {"base_folder": jax.process_index(), "data": jax.process_index()}
    """
    cli.write("mine.py", code)
    cli("workload._target_=mine.Apart", "+workload.width=4").refused("disagree on data")


def test_named_templates_are_kept_with_each_run_unless_the_user_gives_a_template(tmp_path):
    base, named = chats.write_model(tmp_path / "base", "qwen3"), "additional_chat_templates/a.jinja"
    (base / named).parent.mkdir()
    (base / named).write_text(chats.template("qwen3"))
    words = (f"model.pretrained={base}", f"data.path={chats.FILE}")
    assert Inputs(config_of(*words)).source_files()[named] == base / named
    assert (
        named not in Inputs(config_of(*words, f"data.chat_template={base / named}")).source_files()
    )

    folder = shutil.copytree(ROOT / "tests/released/8cd414a/lora", tmp_path / "lora")
    step = checkpoint_folder.newest(config_of(f"checkpoint.dir={folder}"))
    first = checkpoint_folder.source_of(folder, step)
    later = replace(step, source=checkpoint_folder.keep_source(folder, {named: b"new"}))
    assert checkpoint_folder.source_of(folder, later)[named].read_bytes() == b"new"
    assert checkpoint_folder.source_of(folder, step) == first
