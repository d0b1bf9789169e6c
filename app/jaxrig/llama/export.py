"""A checkpoint of the built-in model as a Hugging Face folder. Needs no JAX.

Orbax keeps each leaf as a Zarr array in an OCDBT store, so TensorStore reads it directly, a few
layers at a time. A 70B model is then never whole in memory.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy
import tensorstore

from jaxrig import migrations
from jaxrig.config.schema import PRECISIONS, Config
from jaxrig.llama import config_json, description, export_folder, peft
from jaxrig.llama.config import LoraConfig, ModelConfig, Parameter, adapters, parameters
from jaxrig.llama.export_folder import Destination
from jaxrig.llama.pretrained import INDEX, WEIGHTS, digest_of
from jaxrig.train import checkpoint_folder
from jaxrig.train.checkpoint_folder import DATA, STATE
from jaxrig.util import paths, units
from jaxrig.util.errors import UsageError, say

FILE_BYTES = 5 * 10**9  # the usual size of a shard on the hub, and the most that is read at once
Tensors = Iterator[tuple[str, np.ndarray]]


class _Damaged(Exception):
    pass


def _model(folder: Path, config: Config) -> ModelConfig:
    identity = checkpoint_folder.read_identity(folder)
    if "model.width" not in identity:
        raise UsageError(
            f"{folder} holds a {identity.get('workload._target_')}, and not the built-in model",
            remedy="export it with code of your own; if it is a subclass of Transformer, resume "
            "it once with this jaxrig, which records its sizes",
        )
    stored = {
        key.removeprefix("model."): identity[key] for key in identity if key.startswith("model.")
    }
    return config_json.with_keys(config.model, migrations.architecture(stored))


def _with_its_lora(folder: Path, config: Config) -> Config:
    identity = checkpoint_folder.read_identity(folder)
    if identity.get("lora.rank"):
        rank, alpha, targets = (identity[f"lora.{key}"] for key in ("rank", "alpha", "targets"))
        return replace(config, lora=LoraConfig(rank=rank, alpha=alpha, targets=tuple(targets)))
    if config.export.adapter:
        raise UsageError(
            f"{folder} holds a whole model, and no adapter", remedy="leave export.adapter out"
        )
    return replace(config, lora=LoraConfig())


def _stored(step: Path, name: str) -> Any:
    zarr3 = config_json.read_json(step / STATE / "_METADATA").get("use_zarr3")
    store = {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": f"{step / STATE}/"},
        "path": name,
    }
    spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
    return tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result()


def _tensors(step: Path, model: ModelConfig, table: list[Parameter]) -> Tensors:
    """Under their names and in their orientation, in fp32."""
    checksums = config_json.read_json(step / DATA / "metadata").get("checksums", {})
    for parameter in table:
        leaf = "-".join(("params", *parameter.path))
        stored, names = _stored(step, leaf), parameter.names(model)
        if not parameter.stacked:
            stored = stored[None]
        at_once = max(FILE_BYTES // (4 * math.prod(parameter.shape)), 1)
        checksum = 0
        for first in range(0, len(names), at_once):
            some = names[first : first + at_once]
            values = stored[first : first + len(some)].read().result()
            if not np.isfinite(values).all():
                raise _Damaged(f"{leaf} is not finite")
            checksum += int(values.view(np.uint32).sum(dtype=np.uint32))
            for name, value in zip(some, values, strict=True):
                yield name, value.T if parameter.transposed else value
        if checksums.get(leaf, checksum % 2**32) != checksum % 2**32:
            raise _Damaged(f"{leaf} is not what was saved")


def _saved(step: Path, model: ModelConfig, table: list[Parameter]) -> Tensors:
    try:
        yield from _tensors(step, model, table)
    except (ValueError, UsageError) as error:  # TensorStore raises ValueError for all faults
        raise _Damaged(str(error).splitlines()[0][:200]) from None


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
    lora, dtype = config.lora, config.export.dtype
    if lora.rank is None:
        _write_weights(_saved(step, model, parameters(model)), model, dtype, out)
        return
    adapter = dict(_saved(step, model, adapters(model, lora)))
    if config.export.adapter:
        paths.write_json(out / peft.CONFIG, peft.described(lora, record))
        _save_file(peft.tensors(adapter, PRECISIONS[dtype].dtype), out / peft.WEIGHTS)
    else:
        base = peft.find_base(model, record, config.model.pretrained)
        _write_weights(peft.merged(base, adapter, lora.scale), model, dtype, out)


def _inputs_of(step: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """The record of what a step was trained on, and the files that its model came with."""
    saved = checkpoint_folder.record_of(step)
    if not saved:
        raise _Damaged("its record does not load")
    record = migrations.step(0, saved)
    return migrations.lineage(record), checkpoint_folder.source_of(step.parent, record)


def _describe(config: Config, model: ModelConfig, step: Path, out: Path) -> None:
    record, source = _inputs_of(step)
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
        record, source = _inputs_of(path)
        _describe(config, model, path, into)
        _write_model(config, model, path, record, into)
    except _Damaged as damage:
        raise UsageError(
            f"{where.out} may be the only whole copy of step {step}: {path} is damaged ({damage})",
            remedy="set export.dir to a new folder",
        ) from None
    return source


def _export_step(
    config: Config, model: ModelConfig, step: int, path: Path, where: Destination
) -> None:
    record, source = _inputs_of(path)
    _refuse_the_base(where.out, record, source)
    where.check(partial(_remake, config, model, where))
    with export_folder.scratch(where.out) as ready:
        _describe(config, model, path, ready)
        description.pin_tokenizer(ready, source)
        where.refuse_in_the_way(os.listdir(ready))
        _write_model(config, model, path, record, ready)
        where.move_in(ready, step)


def _refuse_step(folder: Path, step: int, fault: str) -> UsageError:
    others = [str(number) for number in checkpoint_folder.steps(folder) if number != step]
    return UsageError(
        fault, steps=", ".join(others) or "no other", remedy="name one as export.step"
    )


def _chosen_step(folder: Path, named: int | None) -> tuple[int, Path]:
    steps = checkpoint_folder.steps(folder)
    step = named or max(steps)
    if step not in steps:
        raise _refuse_step(folder, step, f"export.step={step}: {folder} has no such step")
    return step, steps[step]


def _export_chosen(config: Config, model: ModelConfig, where: Destination) -> int:
    """An older step never stands in for a damaged one: nobody would know what was shipped."""
    folder = where.checkpoints
    while True:
        step, path = _chosen_step(folder, config.export.step)
        try:
            _export_step(config, model, step, path, where)
            return step
        except _Damaged as damage:
            checkpoint_folder.refuse_unreadable(folder, path)
            if step in checkpoint_folder.steps(folder):  # or else its job has pruned it
                fault = f"checkpoint {path} is damaged ({damage})"
                raise _refuse_step(folder, step, fault) from None


def export(config: Config) -> Path:
    """Of export.step, or else of the newest step. Returns the folder."""
    if config.checkpoint.dir is None or config.export.dir is None:
        raise UsageError(
            "export needs checkpoint.dir and export.dir",
            remedy="jaxrig export checkpoint.dir=outputs/ft export.dir=outputs/hf",
        )
    folder = Path(config.checkpoint.dir).expanduser().absolute()
    checkpoint_folder.refuse_unreadable(folder)
    if not folder.is_dir() or not checkpoint_folder.steps(folder):
        raise UsageError(
            f"there is no checkpoint in {folder}", remedy="give the checkpoint.dir of a run"
        )
    model, dtype = _model(folder, config), config.export.dtype
    name = config.export.dir
    config = _with_its_lora(folder, config)
    _chosen_step(folder, config.export.step)  # before the folder is made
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
