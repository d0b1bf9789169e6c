"""A checkpoint of the built-in model, read as Hugging Face's tensors. Needs no JAX.

Orbax keeps each leaf as a Zarr array in an OCDBT store, so TensorStore reads it directly, a few
layers at a time. A 70B model is then never whole in memory.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jaxrig import migrations
from jaxrig.config.schema import Config
from jaxrig.llama import config_json, peft
from jaxrig.llama.config import LoraConfig, ModelConfig, Parameter, adapters, parameters
from jaxrig.train import checkpoint_folder
from jaxrig.train.checkpoint_folder import DATA, STATE
from jaxrig.util.errors import UsageError

FILE_BYTES = 5 * 10**9  # the usual size of a shard on the hub, and the most that is read at once
Tensors = Iterator[tuple[str, np.ndarray]]


class Damaged(Exception):
    pass


def model_of(folder: Path, config: Config) -> ModelConfig:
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


def with_its_lora(folder: Path, config: Config) -> Config:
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
                raise Damaged(f"{leaf} is not finite")
            checksum += int(values.view(np.uint32).sum(dtype=np.uint32))
            for name, value in zip(some, values, strict=True):
                yield name, value.T if parameter.transposed else value
        if checksums.get(leaf, checksum % 2**32) != checksum % 2**32:
            raise Damaged(f"{leaf} is not what was saved")


def _saved(step: Path, model: ModelConfig, table: list[Parameter]) -> Tensors:
    try:
        yield from _tensors(step, model, table)
    except (ValueError, UsageError) as error:  # TensorStore raises ValueError for all faults
        raise Damaged(str(error).splitlines()[0][:200]) from None


def adapter_of(
    config: Config, model: ModelConfig, step: Path, record: dict[str, Any]
) -> dict[str, np.ndarray]:
    lora = replace(config.lora, tokens=tuple(record["lora_tokens"]))
    return dict(_saved(step, model, adapters(model, lora)))


def weights_of(config: Config, model: ModelConfig, step: Path, record: dict[str, Any]) -> Tensors:
    """With any adapter merged."""
    if config.lora.rank is None:
        return _saved(step, model, parameters(model))
    adapter = adapter_of(config, model, step, record)
    base = peft.find_base(model, record, config.model.pretrained)
    return peft.merged(base, adapter, config.lora.scale, record["lora_tokens"])


def inputs_of(step: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """The record of what a step was trained on, and the files that its model came with."""
    saved = checkpoint_folder.record_of(step)
    if not saved:
        raise Damaged("its record does not load")
    record = migrations.step(0, saved)
    return migrations.lineage(record), checkpoint_folder.source_of(step.parent, record)


def _refuse_step(folder: Path, step: int, fault: str) -> UsageError:
    others = [str(number) for number in checkpoint_folder.steps(folder) if number != step]
    return UsageError(
        fault, steps=", ".join(others) or "no other", remedy="name one as export.step"
    )


def chosen_step(folder: Path, named: int | None) -> tuple[int, Path]:
    steps = checkpoint_folder.steps(folder)
    step = named or max(steps)
    if step not in steps:
        raise _refuse_step(folder, step, f"export.step={step}: {folder} has no such step")
    return step, steps[step]


def refuse_damaged(folder: Path, step: int, path: Path, damage: Damaged) -> UsageError:
    return _refuse_step(folder, step, f"checkpoint {path} is damaged ({damage})")


def folder_of(config: Config) -> Path:
    folder = Path(str(config.checkpoint.dir)).expanduser().absolute()
    checkpoint_folder.refuse_unreadable(folder)
    if not folder.is_dir() or not checkpoint_folder.steps(folder):
        raise UsageError(
            f"there is no checkpoint in {folder}", remedy="give the checkpoint.dir of a run"
        )
    return folder


def whole(config: Config) -> tuple[ModelConfig, Tensors, dict[str, Path], dict[str, Any]]:
    """The model of export.step in checkpoint.dir, its tensors, its files and its inputs' record."""
    folder = folder_of(config)
    model, config = model_of(folder, config), with_its_lora(folder, config)
    step, path = chosen_step(folder, config.export.step)
    checkpoint_folder.refuse_unreadable(folder, path)
    try:
        record, source = inputs_of(path)
    except Damaged as damage:
        raise refuse_damaged(folder, step, path, damage) from None

    def tensors() -> Tensors:
        try:
            with checkpoint_folder.keeping_steps(folder):
                yield from weights_of(config, model, path, record)
        except Damaged as damage:
            raise refuse_damaged(folder, step, path, damage) from None

    return model, tensors(), source, record
