"""A checkpoint of the built-in model as a Hugging Face folder. Needs no JAX."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy

from jaxrig import migrations
from jaxrig.config.schema import PRECISIONS, Config
from jaxrig.llama import config_json, description, export_folder, peft, saved
from jaxrig.llama.config import ModelConfig
from jaxrig.llama.export_folder import Destination
from jaxrig.llama.pretrained import INDEX, WEIGHTS, digest_of
from jaxrig.llama.saved import FILE_BYTES, Tensors
from jaxrig.train import checkpoint_folder
from jaxrig.util import paths, units
from jaxrig.util.errors import UsageError, say


def _save_file(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(0, str(error)) from None


def _write_weights(tensors: Tensors, model: ModelConfig, dtype: str, out: Path) -> None:
    shards: list[list[str]] = []
    waiting: dict[str, np.ndarray] = {}

    def flush() -> None:
        _save_file(waiting, out / str(len(shards)))
        shards.append(list(waiting))
        waiting.clear()

    for name, value in tensors:
        value = np.array(value, PRECISIONS[dtype].dtype, order="C")
        if waiting and sum(x.nbytes for x in waiting.values()) + value.nbytes > FILE_BYTES:
            flush()
        waiting[name] = value
    flush()

    if len(shards) == 1:
        (out / "0").rename(out / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (out / str(number)).rename(out / file)
        weight_map |= dict.fromkeys(names, file)
    size = model.parameters * PRECISIONS[dtype].bytes
    paths.write_json(out / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _refuse_the_base(out: Path, record: dict[str, Any], source: dict[str, Path]) -> None:
    """An earlier export may be the model that this run started from."""
    theirs, weights = out / config_json.CONFIG, sorted(out.glob("model*.safetensors"))
    if not weights or config_json.CONFIG not in source:
        return
    if record["base"] == migrations.UNKNOWN:
        same = theirs.exists() and theirs.read_bytes() == source[config_json.CONFIG].read_bytes()
    elif os.path.isdir(record["base_folder"] or ""):
        same = out.samefile(record["base_folder"])
    else:  # it has moved, or a container saw it elsewhere
        same = digest_of(weights) == record["base"]
    if same:
        raise UsageError(
            f"{out} holds the model that the run started from, and an export would replace it",
            remedy="set export.dir to another folder",
        )


def _write_model(
    config: Config, model: ModelConfig, step: Path, record: dict[str, Any], out: Path
) -> None:
    dtype = config.export.dtype
    if config.export.adapter:
        adapter = saved.adapter_of(config, model, step, record)
        paths.write_json(out / peft.CONFIG, peft.described(config.lora, model, record))
        _save_file(peft.tensors(adapter, PRECISIONS[dtype].dtype), out / peft.WEIGHTS)
    else:
        _write_weights(saved.weights_of(config, model, step, record), model, dtype, out)


def _describe(config: Config, model: ModelConfig, step: Path, out: Path) -> None:
    record, source = saved.inputs_of(step)
    description.write(out, model, config.export.dtype, source, record)
    if config.export.adapter:
        (out / config_json.CONFIG).unlink()  # with it, the folder would pass for a whole model


def _dtype_in(out: Path) -> str:
    """Of the export that is there. A file that does not open will not compare as equal either."""
    for path in out.glob("*.safetensors"):
        unreadable = contextlib.suppress(safetensors.SafetensorError, OSError)
        with unreadable, safetensors.safe_open(path, framework="np") as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                return "bf16"
    return "fp32"


def _remake(
    config: Config, model: ModelConfig, where: Destination, step: int, into: Path
) -> dict[str, Path]:
    config = replace(config, export=replace(config.export, dtype=_dtype_in(where.out)))
    path = checkpoint_folder.steps(where.checkpoints)[step]
    try:
        record, source = saved.inputs_of(path)
        _describe(config, model, path, into)
        _write_model(config, model, path, record, into)
    except saved.Damaged as damage:
        raise UsageError(
            f"{where.out} may be the only whole copy of step {step}: {path} is damaged ({damage})",
            remedy="set export.dir to a new folder",
        ) from None
    return source


def _export_step(
    config: Config, model: ModelConfig, step: int, path: Path, where: Destination
) -> None:
    record, source = saved.inputs_of(path)
    _refuse_the_base(where.out, record, source)
    where.check(partial(_remake, config, model, where))
    with export_folder.scratch(where.out) as ready:
        _describe(config, model, path, ready)
        description.pin_tokenizer(ready, source)
        where.refuse_in_the_way(export_folder.files_in(ready))
        _write_model(config, model, path, record, ready)
        where.move_in(ready, step)


def _export_chosen(config: Config, model: ModelConfig, where: Destination) -> int:
    """An older step never stands in for a damaged one: nobody would know what was shipped."""
    folder = where.checkpoints
    while True:
        step, path = saved.chosen_step(folder, config.export.step)
        try:
            _export_step(config, model, step, path, where)
            return step
        except saved.Damaged as damage:
            checkpoint_folder.refuse_unreadable(folder, path)
            if step in checkpoint_folder.steps(folder):  # or else its job has pruned it
                raise saved.refuse_damaged(folder, step, path, damage) from None


def export(config: Config) -> Path:
    """Of export.step, or else of the newest step. Returns the folder."""
    if config.checkpoint.dir is None or config.export.dir is None:
        raise UsageError(
            "export needs checkpoint.dir and export.dir",
            remedy="jaxrig export checkpoint.dir=outputs/ft export.dir=outputs/hf",
        )
    folder = saved.folder_of(config)
    model, dtype = saved.model_of(folder, config), config.export.dtype
    name = config.export.dir
    config = saved.with_its_lora(folder, config)
    saved.chosen_step(folder, config.export.step)  # before the folder is made
    out = paths.writable_dir(name, "export.dir")
    kind = export_folder.ADAPTER if config.export.adapter else export_folder.MODEL
    try:
        with export_folder.claimed(out), checkpoint_folder.keeping_steps(folder):
            step = _export_chosen(config, model, Destination(out, folder, kind))
    except OSError as error:
        size = units.size(model.parameters * PRECISIONS[dtype].bytes)
        raise UsageError(
            f"cannot write the export, of {size}, to {out}: {error.strerror}",
            file=error.filename and str(error.filename),
            remedy="free space, set export.dir to another disk, or halve it: export.dtype=bf16",
        ) from None
    what = f"{model.parameters:,} parameters"
    if config.lora.rank:
        what = "the adapter" if config.export.adapter else f"{what}, with the adapter merged,"
    say(f"exported step {step}: {what} in {dtype}")
    if not (out / "tokenizer.json").exists():
        say("note: the run had no tokenizer, so the export has none")
    return out
