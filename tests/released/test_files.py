"""What commit dba54bb stored. Its two runs saved at step 3, and went on to the losses of step 6."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import EXAMPLE, flags_of, losses

STORED = Path(__file__).with_name("dba54bb")
LLAMA = "model.width=8 model.layers=2 model.heads=2 model.kv_heads=1 model.mlp_width=16"
JOBS = {
    "llama": f"{LLAMA} train.seq_len=16 train.warmup_steps=2 data.path=corpus.txt",
    "workload": f"{EXAMPLE} +workload.width=4",
}


@pytest.fixture
def stored(cli):
    shutil.copytree(STORED, cli.folder, dirs_exist_ok=True)
    return cli


@pytest.mark.ranks
@pytest.mark.every_jax
@pytest.mark.parametrize("name", JOBS)
def test_training_goes_on_to_the_same_losses(stored, name):
    words = ("launch.processes=1", "train.steps=6", f"checkpoint.dir={name}", "run_dir=out")
    assert "resuming after step 3" in stored(*JOBS[name].split(), *words).ok().err
    expected = dict(enumerate(json.loads((STORED / "losses.json").read_text())[name][3:], 4))
    assert losses(stored.folder / "out") == pytest.approx(expected, abs=1e-5)


@pytest.mark.processes
def test_the_llama_exports_and_the_workload_is_refused(stored):
    stored("export", "checkpoint.dir=llama", "export.dir=hf", "export.dtype=fp32").ok()
    config, weights = (
        stored.read("hf/config.json"),
        load_file(stored.folder / "hf/model.safetensors"),
    )
    assert (config["hidden_size"], config["num_key_value_heads"], config["rms_norm_eps"]) == (
        8,
        1,
        1e-5,
    )
    assert weights["model.layers.1.mlp.down_proj.weight"].shape == (8, 16)
    assert np.abs(weights["model.norm.weight"] - 1).max() < 0.01
    stored("export", "checkpoint.dir=workload", "export.dir=other").refused("Regression")


@pytest.mark.processes
def test_a_tuned_preset_loads(cli):
    cli.write("presets/xla/released.yaml", (STORED / "released.yaml").read_text())
    result = cli("env", "--json", "xla=released", "launch.processes=1")
    env = result.json()["env"]
    assert (env["MODE"], flags_of(env["XLA_FLAGS"])) == (
        "fast",
        {"xla_gpu_enable_triton_gemm": "false"},
    )
