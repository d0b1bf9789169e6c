"""Whole runs on CPU ranks."""

import json

import ml_dtypes
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

from support import EXAMPLE, SMALL, losses, models
from support.tokenizer import write_tokenizer

pytestmark = pytest.mark.ranks
GPU_PROGRAM = "model.cpu_kernels=false"


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def tensorboard_scalars(run_dir):
    """A record is its length in 8 bytes, a checksum in 4, the event, and another checksum."""
    (path,) = run_dir.glob("tensorboard/*tfevents*")
    data, found = path.read_bytes(), {}
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    return found


def train(cli, name, devices, *words):
    steps = ("train.steps=6", "train.warmup_steps=0", "train.global_batch=8", GPU_PROGRAM)
    shape = (f"train.batch_per_device={8 // devices}", f"launch.processes={devices}")
    cli(*SMALL, *steps, *shape, f"run_dir={name}", *words).ok()
    return metrics(cli.folder / name)


@pytest.fixture(scope="module")
def one_rank(shared_cli):
    return train(shared_cli, "one", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "words", "processes"),
    [
        (2, "parallel=dp train.batch_per_device=1", 2),
        (4, "parallel=fsdp parallel.tp=2 train.batch_per_device=1 launch.mode=per_node", 1),
        (2, "parallel=pp", 2),
    ],
)
def test_steps_agree_across_ranks_layouts_and_accumulation(
    cli, one_rank, devices, words, processes
):
    got = train(cli, "out", devices, *words.split())
    assert [row["step"] for row in got] == [1, 2, 3, 4, 5, 6]
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in got] == pytest.approx([row[key] for row in one_rank], abs=1e-4)
    summary = cli.read("out/summary.json")
    assert (summary["devices"], summary["processes"]) == (devices, processes)


def test_the_gpus_program_learns_real_text_in_bf16_and_the_run_records_itself(cli):
    words = ("precision=bf16", GPU_PROGRAM, "model.layers=2", "train.seq_len=64", "profile=true")
    result = cli(*words, "train.steps=60").ok()
    (run_dir,) = cli.folder.glob("outputs/run-*")
    rows = metrics(run_dir)
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[-1]["loss"] < rows[0]["loss"] * 2 / 3
    assert [rows[n]["learning_rate"] for n in (0, 59)] == pytest.approx([3e-3 / 20, 3e-3])
    scalars = tensorboard_scalars(run_dir)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert scalars[60, key] == pytest.approx(rows[-1][key])
    summary = cli.read(run_dir / "summary.json")
    assert summary.items() >= {"format": 1, "platform": "cpu", "processes": 2, "mfu": None}.items()
    assert summary["tokens_per_second"] == pytest.approx(2 * 4 * 64 / summary["step_seconds"])
    assert "MFU n/a" in result.out
    assert "Measured on CPU" in result.out
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["parallel"]["dp"] == 2
    assert cli.read(run_dir / "environment.json")["env"]["JAX_PLATFORMS"] == "cpu"
    assert "jaxlib" in cli.read(run_dir / "versions.json")
    assert len(list(run_dir.glob("profile/rank-*/**/*.xplane.pb"))) == 2


def test_a_pretrained_model_is_tuned_on_documents_and_exported(cli, no_ranks):
    tensors = models.weights("qwen3")
    tensors["model.embed_tokens.weight"] = np.tile(tensors["model.embed_tokens.weight"], (2, 1))
    models.write_model(cli.folder / "model", "qwen3", tensors, vocab_size=512)
    write_tokenizer(cli.folder / "model")
    lines = (models.FOLDER / "text.txt").read_text().splitlines() * 40
    cli.write("docs.jsonl", "".join(json.dumps({"text": line}) + "\n" for line in lines))
    words = ("model.pretrained=model", "data.path=docs.jsonl", "train.seq_len=32", "parallel=fsdp")
    cli(
        *words, "train.learning_rate=0.01", "train.steps=8", "checkpoint.dir=ft", "run_dir=out"
    ).ok()
    first, last = (row for row in metrics(cli.folder / "out") if "val_loss" in row)
    assert (first["step"], last["step"], last["val_loss"] < first["val_loss"] - 0.5) == (1, 8, True)

    (cli.folder / "model").rename(cli.folder / "gone")  # the checkpoint alone tells the model
    for _ in range(2):  # an export replaces an earlier one
        no_ranks("export", "checkpoint.dir=ft", "export.dir=hf", "export.dtype=bf16").ok()
    assert cli.read("hf/tokenizer.json") == cli.read("gone/tokenizer.json")
    assert (
        cli.read("hf/config.json").items() >= {"model_type": "qwen3", "dtype": "bfloat16"}.items()
    )
    exported = load_file(cli.folder / "hf/model.safetensors")
    assert exported.keys() == tensors.keys()
    for name, weight in exported.items():
        assert weight.dtype == ml_dtypes.bfloat16
        assert 0.005 < np.abs(weight.astype(np.float32) - tensors[name]).max() < 0.1
    no_ranks("export", "checkpoint.dir=ft", "export.dir=gone").refused("started from")
    no_ranks("export", "checkpoint.dir=ft", "export.dir=out").refused("did not write")


def test_with_no_learning_the_fp32_export_is_its_source_in_any_number_of_files(cli, monkeypatch):
    from jaxrig.llama import export
    from support import config_of

    words = models.write_model(cli.folder / "model", "qwen2")
    saving = (f"checkpoint.dir={cli.folder / 'ft'}", "launch.processes=1", "run_dir=out")
    cli(*words, *saving, "train.learning_rate=0", "train.steps=2").ok()
    assert losses(cli.folder / "out")[1] == pytest.approx(
        models.EXPECTED["qwen2"]["loss"], abs=1e-4
    )
    monkeypatch.setattr(export, "FILE_BYTES", 8000)
    monkeypatch.setattr(export.saved, "FILE_BYTES", 8000)
    out = export.export(config_of(*saving, f"export.dir={cli.folder / 'hf'}", "export.dtype=fp32"))
    places = cli.read("hf/model.safetensors.index.json")["weight_map"]
    assert len(set(places.values())) > 5
    assert places.keys() == models.weights("qwen2").keys()
    for name, source in models.weights("qwen2").items():
        np.testing.assert_array_equal(load_file(out / places[name])[name], source)


def test_a_users_workload_has_optional_members(cli):
    code = """
        import jax, numpy as np
        from examples.linen_mlp import Regression
        class Watched(Regression):
            def load(self):
                return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.state_shapes)
            def metrics(self, state, batch):
                return *self.step(state, batch), {"rows": len(batch["y"])}
            def validation_batches(self):
                return [self.batch(2)]
            def evaluate(self, state, batch):
                return self.step(state, batch)[1]
    """
    cli.write("mine.py", code)
    words = ("workload._target_=mine.Watched", "+workload.width=8", "launch.processes=1")
    cli(*words, "train.steps=5", "train.eval_every=3", "checkpoint.save=false", "run_dir=out").ok()
    rows = metrics(cli.folder / "out")
    x = np.random.default_rng(1).standard_normal((256, 64), np.float32)
    assert rows[0]["loss"] == pytest.approx(np.mean((np.sin(x[:, 0]) + x[:, 1] * x[:, 2]) ** 2))
    assert [row["step"] for row in rows if "val_loss" in row] == [1, 3, 5]
    assert (rows[0]["val_loss"], rows[0]["rows"]) == (pytest.approx(rows[1]["loss"]), 256)


@pytest.mark.slow
def test_a_users_workload_tells_its_layer_size_and_is_warned_of_keys_that_are_its_own_work(cli):
    result = cli("env", EXAMPLE, "xla=combined", "train.accumulate=2").ok()
    assert "sized for a layer of examples" in result.out
    assert "train.accumulate does nothing unless" in result.err


@pytest.mark.parametrize(
    ("target", "mentions"),
    [("nowhere.Model", "cannot import"), ("argparse.Namespace", "has no state_shapes")],
)
def test_what_is_no_workload_is_refused(cli, target, mentions):
    cli(f"workload._target_={target}", "launch.processes=1").refused(mentions)
