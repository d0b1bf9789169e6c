"""What commit 0304564 stored. Its run saved at step 2 and went on to step 12, in a sixth epoch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import losses

STORED = Path(__file__).with_name("0304564")
JOB = """model.width=4 model.layers=1 model.heads=2 model.kv_heads=1 model.mlp_width=8
model.vocab=288 model.tied=true train.seq_len=16 train.warmup_steps=2 train.eval_every=100
data.path=docs.jsonl data.tokenizer=llama/jaxrig.source launch.processes=1""".split()  # noqa: SIM905


@pytest.fixture
def stored(cli):
    shutil.copytree(STORED, cli.folder, dirs_exist_ok=True)
    return cli


@pytest.mark.ranks
def test_training_goes_on_to_the_same_losses_through_two_resumes_and_exports(stored):
    for steps in (6, 12):
        result = stored(*JOB, f"train.steps={steps}", "checkpoint.dir=llama", "run_dir=out").ok()
        assert "from its start" not in result.err
    expected = dict(enumerate(json.loads((STORED / "losses.json").read_text())["llama"][2:], 3))
    assert losses(stored.folder / "out") == pytest.approx(expected, abs=1e-5)
    stored("export", "checkpoint.dir=llama", "export.dir=hf").ok()
    assert stored.read("hf/jaxrig-export.json")["step"] == 12
    assert stored.read("hf/tokenizer.json") == stored.read("llama/jaxrig.source/tokenizer.json")


@pytest.mark.processes
def test_its_export_is_replaced_by_one_with_the_same_weights_and_sizes(stored):
    stored("export", "checkpoint.dir=llama", "export.dir=hf").ok()
    now, then = (load_file(each / "hf/model.safetensors") for each in (stored.folder, STORED))
    np.testing.assert_equal(now, then)
    config = json.loads((STORED / "hf/config.json").read_text())
    stated = {key: value for key, value in config.items() if value is not None}
    assert stored.read("hf/config.json").items() >= stated.items()
