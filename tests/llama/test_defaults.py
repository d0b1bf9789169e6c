"""What a run on the user's data does when it is told nothing else."""

import json
import shlex
import shutil

import numpy as np
import pytest

from jaxrig.llama.sizing import LlamaSizing
from jaxrig.train import checkpoint_folder
from support import EXAMPLE, SMALL, chats, config_of, losses
from support.in_process import InProcess

TUNING = ("model.pretrained=base", "data.path=chats.jsonl", "lora.rank=2")
H100S = {"generation": "hopper", "devices": 8, "memory_bytes": 80 * 2**30}


def write_data(folder, count=40, longer=(), context=4096):
    chats.write_model(folder / "base", "qwen3")
    config = json.loads((folder / "base/config.json").read_text())
    config["max_position_embeddings"] = context
    (folder / "base/config.json").write_text(json.dumps(config))
    answers = ["x" * length for length in (*[9] * count, *longer)]
    records = ({"prompt": f"q{n}", "completion": answer} for n, answer in enumerate(answers))
    (folder / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


def settled(*words, **hardware):
    config, data = LlamaSizing().prepare(config_of(*words, **hardware))
    return data, config.train


@pytest.fixture
def here(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return InProcess(tmp_path, cache)


def test_a_small_fine_tuning_on_eight_gpus_is_one_epoch_of_more_than_its_warm_up(here):
    write_data(here.folder, count=240)
    data, train = settled(*TUNING, **H100S)
    assert (train.epochs, train.seq_len, train.warmup_steps) == (1, 128, 1)
    assert train.steps >= 8
    assert data["trained"] + data["held_out"] == 240
    _, train = settled(*TUNING, "train.seq_len=1024", "train.warmup_steps=10", **H100S)
    assert (train.seq_len, train.warmup_steps) == (1024, 10)
    _, train = settled(*TUNING, "train.steps=7", **H100S)
    assert (train.steps, train.epochs, train.seq_len, train.warmup_steps) == (7, None, 1024, 10)


def test_a_large_fine_tuning_keeps_the_usual_row_and_warm_up(here):
    write_data(here.folder, count=0, longer=[200] * 150)
    _, train = settled(*TUNING)
    assert (train.seq_len, train.warmup_steps) == (256, 10)


def test_the_row_takes_the_longest_conversation_within_the_context(here):
    write_data(here.folder, longer=(600, 5000))
    data, train = settled(*TUNING)
    assert train.seq_len == 640
    assert data["left_out"] == {"too_long": 1, "no_answer": 0}


@pytest.mark.parametrize(("context", "words"), [(512, ()), (4096, ("train.seq_len=256",))])
def test_leaving_out_many_conversations_is_refused_before_any_work(here, context, words):
    write_data(here.folder, count=5, longer=[600] * 45, context=context)
    result = here(*TUNING, *words)
    result.refused("45 of the 50 conversations", "data.most_left_out=0.9")
    assert "of 5 conversations (45 more are left out)" in result.err
    assert not (here.folder / "outputs").exists()
    data, _ = settled(*TUNING, *words, "data.most_left_out=0.9")
    assert data["left_out"]["too_long"] == 45


@pytest.mark.parametrize(
    "key", ["data.path", "data.validation", "model.pretrained", "checkpoint.dir"]
)
@pytest.mark.parametrize("value", ["", "''", " "])
def test_an_empty_path_is_refused(here, key, value):
    here(f"{key}={value}").refused(f"{key} is empty")


def test_an_empty_path_in_a_file_and_lora_of_no_model_are_refused(here):
    here.write("exp.yaml", 'data: {path: ""}')
    here("--config-name", "exp").refused("data.path is empty")
    here("data.path=examples/documents.jsonl", "lora.rank=4").refused("model.pretrained")


def test_validation_data_that_is_trained_on_is_refused(here):
    write_data(here.folder)
    shutil.copy("chats.jsonl", "copy.jsonl")
    for name in ("chats.jsonl", "copy.jsonl"):
        here(*TUNING, f"data.validation={name}").refused("also trained on")
    scoring = config_of(*TUNING, "data.validation=copy.jsonl", "train.learning_rate=0")
    assert LlamaSizing().prepare(scoring)[1]["trained"] > 0


@pytest.fixture(scope="module")
def tuned(shared_cli):
    write_data(shared_cli.folder, count=12)
    return shared_cli, shared_cli(*TUNING, "launch.processes=1", "run_dir=my run").ok()


@pytest.mark.ranks
def test_a_fine_tuning_is_saved_and_its_last_line_exports_it(tuned):
    cli, result = tuned
    summary = cli.read("my run/summary.json")
    assert (summary["data"]["trained"], summary["data"]["held_out"]) == (11, 1)
    command, *words = shlex.split(result.err.splitlines()[-1])
    assert command == "jaxrig"
    cli(*words).ok()
    assert cli.read("my run/hf/jaxrig-export.json")["step"] == summary["last_step"]


@pytest.mark.ranks
def test_a_resume_takes_its_data_and_schedule_from_the_checkpoint_in_any_folder(tuned, here):
    cli, _ = tuned
    (here.folder / "chats.jsonl").write_text('{"text": "another file of that name"}')
    folder = cli.folder / "my run/checkpoints"
    words = (f"model.pretrained={cli.folder / 'base'}", "lora.rank=2", f"checkpoint.dir={folder}")
    config = config_of(*words, **H100S)
    assert config.data.path == str(cli.folder / "chats.jsonl")
    step = checkpoint_folder.newest(config)
    assert config.data.date == step.settings["data.date"] is not None
    _, train = settled(*words, **H100S)
    assert (train.steps, train.seq_len, train.warmup_steps) == (step.number, 128, 1)
    _, train = settled(*words, "train.epochs=100")
    assert (train.steps, train.warmup_steps) == (100 * step.number, 1)


@pytest.mark.ranks
def test_a_resume_with_no_data_path_gives_the_losses_of_one_run(cli):
    np.save(cli.folder / "ids.npy", np.random.default_rng(0).integers(0, 99, 4000))
    job = (*SMALL, "launch.processes=1", "run_dir=out")
    own = ("data.path=ids.npy", "train.seed=3", "train.learning_rate=0.02", "train.decay_steps=30")
    cli(*job, *own, "train.steps=4", "checkpoint.every=2").ok()
    expected = losses(cli.folder / "out")
    shutil.rmtree(cli.folder / "out/checkpoints/4")
    assert "resuming after step 2" in cli(*job, "checkpoint.dir=out/checkpoints").ok().err
    assert losses(cli.folder / "out") == expected


@pytest.mark.ranks
def test_a_workload_saves_and_a_second_run_in_its_folder_begins_anew(cli):
    (cli.folder / "out/checkpoints").mkdir(parents=True)
    cli(EXAMPLE, "+workload.width=4", "train.steps=2", "launch.processes=1", "run_dir=out").ok()
    assert not list((cli.folder / "out/checkpoints").iterdir())
    assert list(checkpoint_folder.steps(cli.folder / "out/checkpoints-2")) == [2]
