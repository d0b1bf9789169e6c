"""What commit 8cd414a stored. Its LoRA run left out a quarter of its conversations, held out the
last one, saved at step 3, and went on to step 16, in a second epoch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrig.llama.sizing import LlamaSizing
from support import config_of, losses
from support.in_process import InProcess

STORED = Path(__file__).with_name("8cd414a")
MODEL = ("model.pretrained=base", "lora.rank=1", "lora.targets=[q_proj]", "checkpoint.dir=lora")
JOB = (*MODEL, "data.path=chats.jsonl", "train.learning_rate=0.05", "launch.processes=1")


@pytest.fixture
def here(tmp_path, cache, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return InProcess(tmp_path, cache)


@pytest.mark.ranks
def test_training_goes_on_to_the_same_losses_and_then_knows_its_data(cli):
    shutil.copytree(STORED, cli.folder, dirs_exist_ok=True)
    cli("--config-name=run/config.yaml", "train.steps=6", "run_dir=out").ok()
    result = cli(*MODEL, "launch.processes=1", "train.steps=16", "run_dir=out").ok()
    assert "from its start" not in result.err
    expected = cli.read("losses.json")
    assert losses(cli.folder / "out") == pytest.approx(
        dict(enumerate(expected["lora"][3:], 4)), abs=1e-5
    )
    assert cli.read("out/summary.json")["last_val_loss"] == pytest.approx(
        expected["val_loss"], abs=1e-5
    )


def test_a_resume_keeps_the_length_the_row_and_the_warm_up_that_were_the_defaults(here):
    train = LlamaSizing().prepare(config_of(*JOB))[0].train
    assert (train.steps, train.seq_len, train.warmup_steps) == (200, 64, 10)


def test_a_resume_that_names_no_data_is_refused(here):
    here(*MODEL).refused("does not name its data")
    here(*JOB, "data.split=content").refused("has data.split=end")


@pytest.mark.processes
def test_it_exports_the_same_adapter(cli):
    shutil.copytree(STORED, cli.folder, dirs_exist_ok=True)
    cli("export", "checkpoint.dir=lora", "export.dir=again", "export.adapter=true").ok()
    now, then = (
        load_file(each / "adapter_model.safetensors")
        for each in (cli.folder / "again", STORED / "adapter")
    )
    np.testing.assert_equal(now, then)
    stored = json.loads((STORED / "adapter/adapter_config.json").read_text())
    assert cli.read("again/adapter_config.json") == stored
