"""A checkpoint of the built-in model as a Hugging Face folder. Needs no JAX.

Orbax keeps each leaf as a Zarr array in an OCDBT store, so TensorStore reads it directly, a few
layers at a time. A 70B model is then never whole in memory.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import tensorstore

from jaxrig import paths
from jaxrig.config import parameters
from jaxrig.config.lora import LoraConfig, adapters
from jaxrig.config.model import ModelConfig
from jaxrig.config.parameters import Parameter
from jaxrig.config.precisions import PRECISIONS
from jaxrig.config.schema import Config
from jaxrig.data.needs import library
from jaxrig.errors import UsageError, say, warn
from jaxrig.folders import read_record, refuse_foreign
from jaxrig.llama import config_json, description, inputs, peft
from jaxrig.llama.pretrained import INDEX, WEIGHTS, digest_of
from jaxrig.report import units
from jaxrig.workload import checkpoint_folder
from jaxrig.workload.checkpoint_folder import DATA, STATE

EXPORT_FORMAT = 1
RECORD = "jaxrig-export.json"  # marks the folder as ours, and lists the files that are
_UNFINISHED = ".jaxrig-export"  # opens the names of what an export has not yet moved in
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
    defaults = {f.name: f.default for f in fields(ModelConfig) if f.default is not MISSING}
    stored = {
        key.removeprefix("model."): identity[key] for key in identity if key.startswith("model.")
    }
    return config_json.with_keys(config.model, defaults | stored)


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
    cannot_write = library("safetensors", "jaxrig export").SafetensorError
    try:
        library("safetensors.numpy", "jaxrig export").save_file(tensors, path, {"format": "pt"})
    except cannot_write as error:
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


def _earlier_export(out: Path) -> list[str]:
    """The files that a new export replaces. Any other model in the folder is the user's."""
    record = read_record(out / RECORD, "format", "files")
    if not record:
        refuse_foreign(out.glob("[!.]*"), "export.dir")
    return [name for name in record.get("files", []) if "/" not in name]


def _move_in(ready: Path, out: Path, earlier: list[str], step: int) -> None:
    files = sorted(path.name for path in ready.iterdir())
    refuse_foreign(
        {out / name for name in files if name not in earlier} & {*out.iterdir()}, "export.dir"
    )
    record = {"format": EXPORT_FORMAT, "step": step, "files": files}
    paths.write_json(out / RECORD, record | {"files": [*earlier, *files]})  # should we be killed
    for name in earlier:
        (out / name).unlink(missing_ok=True)
    for name in files:
        shutil.copymode(out / RECORD, ready / name)  # safetensors writes for the owner alone
        os.replace(ready / name, out / name)
    paths.write_json(out / RECORD, record)


def _refuse_the_base(out: Path, record: dict[str, Any], source: dict[str, Path]) -> None:
    """An earlier export may be the model that this run started from."""
    theirs, weights = out / config_json.CONFIG, sorted(out.glob("model*.safetensors"))
    if not weights or config_json.CONFIG not in source:
        return
    if "base" not in record:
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


def _remove_unfinished(out: Path) -> None:
    for path in out.glob(f"{_UNFINISHED}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _write_model(
    config: Config, model: ModelConfig, step: Path, record: dict[str, Any], out: Path
) -> None:
    lora, dtype = config.lora, config.export.dtype
    if lora.rank is None:
        _write_weights(_saved(step, model, parameters.parameters(model)), model, dtype, out)
        return
    adapter = dict(_saved(step, model, adapters(model, lora)))
    if config.export.adapter:
        (out / config_json.CONFIG).unlink()  # with it, the folder would pass for a whole model
        paths.write_json(out / peft.CONFIG, peft.described(lora, record))
        _save_file(peft.tensors(adapter, PRECISIONS[dtype].dtype), out / peft.WEIGHTS)
    else:
        base = peft.find_base(model, record, config.model.pretrained)
        _write_weights(peft.merged(base, adapter, lora.scale), model, dtype, out)


def _export_step(config: Config, model: ModelConfig, step: int, path: Path, out: Path) -> None:
    saved = checkpoint_folder.record_of(path)
    if not saved:
        raise _Damaged("its record does not load")
    record, source = inputs.recorded(saved), checkpoint_folder.source_of(path.parent, saved)
    _refuse_the_base(out, record, source)
    earlier = _earlier_export(out)
    _remove_unfinished(out)
    with tempfile.TemporaryDirectory(dir=out, prefix=f"{_UNFINISHED}-") as name:
        description.write(Path(name), model, config.export.dtype, source, record)
        _write_model(config, model, path, record, Path(name))
        _move_in(Path(name), out, earlier, step)


def _export_newest(config: Config, model: ModelConfig, folder: Path, out: Path) -> int:
    failed: set[int] = set()
    while left := checkpoint_folder.steps(folder).keys() - failed:
        step = max(left)
        failed.add(step)
        path = checkpoint_folder.steps(folder).get(step)
        try:
            if path is not None:
                _export_step(config, model, step, path, out)
                return step
        except _Damaged as damage:
            checkpoint_folder.refuse_unreadable(folder, path)
            if step in checkpoint_folder.steps(folder):  # or else its job has pruned it
                warn(f"checkpoint {path} is damaged ({damage})")
    raise UsageError(f"every checkpoint in {folder} is damaged", remedy="restore it from a backup")


def export(config: Config) -> Path:
    """Of the newest step that is whole. Returns the folder."""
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
    out = paths.writable_dir(config.export.dir, "export.dir")
    config = _with_its_lora(folder, config)
    try:
        with checkpoint_folder.keeping_steps(folder):
            step = _export_newest(config, model, folder, out)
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
