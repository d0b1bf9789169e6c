"""A checkpoint of the built-in model as a Hugging Face folder. Needs no JAX.

Orbax keeps each leaf as a Zarr array in an OCDBT store, so TensorStore reads it directly, a few
layers at a time. A 70B model is then never whole in memory.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import tensorstore

from jaxrig import paths
from jaxrig.config import parameters
from jaxrig.config.model import ModelConfig
from jaxrig.config.precisions import PRECISIONS
from jaxrig.config.schema import Config
from jaxrig.data.needs import library
from jaxrig.errors import UsageError, say, warn
from jaxrig.folders import read_record, refuse_foreign
from jaxrig.llama import config_json
from jaxrig.llama.pretrained import INDEX, WEIGHTS
from jaxrig.workload import checkpoint_folder
from jaxrig.workload.checkpoint_folder import DATA, SOURCE, STATE

EXPORT_FORMAT = 1
RECORD = "jaxrig-export.json"  # marks the folder as ours, and lists the files that are
FILE_BYTES = 5 * 10**9  # the usual size of a shard on the hub, and the most that is read at once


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


def _stored(step: Path, name: str) -> Any:
    zarr3 = config_json.read_json(step / STATE / "_METADATA").get("use_zarr3")
    store = {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": f"{step / STATE}/"},
        "path": name,
    }
    spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
    return tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result()


def _tensors(step: Path, model: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Under their names and in their orientation, in fp32."""
    checksums = config_json.read_json(step / DATA / "metadata").get("checksums", {})
    for parameter in parameters.parameters(model):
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


def _write_weights(step: Path, model: ModelConfig, dtype: str, out: Path) -> None:
    save_file = library("safetensors.numpy", "jaxrig export").save_file
    shards: list[list[str]] = []
    waiting: dict[str, np.ndarray] = {}

    def flush() -> None:
        save_file(waiting, out / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(waiting))
        waiting.clear()

    try:
        for name, value in _tensors(step, model):
            value = np.array(value, PRECISIONS[dtype].dtype, order="C")
            if waiting and sum(x.nbytes for x in waiting.values()) + value.nbytes > FILE_BYTES:
                flush()
            waiting[name] = value
    except (ValueError, UsageError) as error:  # TensorStore raises ValueError for all faults
        raise _Damaged(str(error).splitlines()[0][:200]) from None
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


def _write_description(folder: Path, model: ModelConfig, dtype: str, out: Path) -> None:
    for path in (folder / SOURCE).glob("*"):
        shutil.copyfile(path, out / path.name)
    config = out / config_json.CONFIG
    source = config_json.read_json(config) if config.exists() else None
    paths.write_json(config, config_json.described(model, dtype, source))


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


def export(config: Config) -> Path:
    """Of the newest step that is whole. Returns the folder."""
    if config.checkpoint.dir is None or config.export.dir is None:
        raise UsageError(
            "export needs checkpoint.dir and export.dir",
            remedy="jaxrig export checkpoint.dir=outputs/ft export.dir=outputs/hf",
        )
    folder = Path(config.checkpoint.dir).expanduser().absolute()
    steps = checkpoint_folder.steps(folder) if folder.is_dir() else {}
    if not steps:
        raise UsageError(
            f"there is no checkpoint in {folder}", remedy="give the checkpoint.dir of a run"
        )
    model, dtype = _model(folder, config), config.export.dtype
    out = paths.writable_dir(config.export.dir, "export.dir")
    earlier = _earlier_export(out)
    for step, path in reversed(steps.items()):
        with tempfile.TemporaryDirectory(dir=out, prefix=".jaxrig-export-") as name:
            _write_description(folder, model, dtype, Path(name))
            try:
                _write_weights(path, model, dtype, Path(name))
            except _Damaged as damage:
                warn(f"checkpoint {path} is damaged ({damage})")
                continue
            _move_in(Path(name), out, earlier, step)
        say(f"exported step {step}: {model.parameters:,} parameters in {dtype}")
        if not (out / "tokenizer.json").exists():
            say("note: the run had no tokenizer, so the export has none")
        return out
    raise UsageError(f"every checkpoint in {folder} is damaged", remedy="restore it from a backup")
