"""The known models of GPU: those of conf/catalog.yaml, and the user's in presets/catalog.yaml."""

import re
from collections.abc import Iterator, MutableMapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from jaxrig import paths
from jaxrig.errors import UsageError, closest
from jaxrig.hardware.gpu_model import GpuModel, from_entry
from jaxrig.hardware.inventory import VGPU_NAME

FILE_NAME = "catalog.yaml"
_ALIASES = {"a100_80gb": "a100", "a100_80": "a100", "a100_40": "a100_40gb", "v100_16gb": "v100"}


def user_file() -> Path:
    return paths.presets_dir() / FILE_NAME


def _spelt(key: str) -> str:
    return re.sub(r"[- ]", "_", key.lower())


def _entries(path: Path) -> dict[str, Any]:
    """Every value stays text, so that YAML does not make 10.0 a float or 900e9 a string."""
    remedy = "write each GPU as a key, with its facts indented below it (docs/hardware.md)"
    try:
        entries = yaml.load(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader)) or {}
    except (OSError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot read {path}: {reason}", remedy=remedy) from None
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise UsageError(f"{path} is not a catalog of GPUs", remedy=remedy)
    return entries


def _model(key: str, entry: dict[str, Any], known: dict[str, GpuModel]) -> GpuModel:
    """An entry under a known key corrects that GPU. Any other needs a name of its own."""
    like = known.get(key)
    if like is None and "name" not in entry:
        raise UsageError("it has no name", remedy="add `name:`, as nvidia-smi -L shows it")
    if "like" in entry:
        other = _spelt(str(entry.pop("like")))
        if other not in known:
            raise UsageError(
                f"it is like {other}, which is not in the catalog",
                closest=closest(other, known),
                remedy="name a built-in GPU, or one further up in the file",
            )
        if like and "name" not in entry:
            entry |= {"name": like.name, "pattern": entry.get("pattern", like.pattern)}
        like = known[other]
    return from_entry(entry, like)


@cache
def _read(own: Path) -> dict[str, GpuModel]:
    if own.with_suffix(".yml").exists():
        raise UsageError(f"{own.with_suffix('.yml')} is not read", remedy=f"name it {FILE_NAME}")
    known: dict[str, GpuModel] = {}
    for path in filter(Path.exists, (paths.conf_dir() / FILE_NAME, own)):
        for key, entry in _entries(path).items():
            try:
                known[_spelt(key)] = _model(_spelt(key), dict(entry), known)
            except UsageError as error:
                raise UsageError(f"{key} in {path}: {error.cause}", **error.details) from None
    return known


class _Catalog(MutableMapping[str, GpuModel]):
    """Reads the files when it is first used: most commands on a CPU never do."""

    def __getitem__(self, key: str) -> GpuModel:
        return _read(user_file())[key]

    def __setitem__(self, key: str, gpu: GpuModel) -> None:
        _read(user_file())[key] = gpu

    def __delitem__(self, key: str) -> None:
        del _read(user_file())[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_read(user_file()))

    def __len__(self) -> int:
        return len(_read(user_file()))


CATALOG = _Catalog()


def identify(nvml_name: str) -> str | None:
    """The catalog key of a GPU. An unknown GPU stays unknown: it is never taken for a like one."""
    if not nvml_name:
        return None
    # A slice has its card's name in its own, but only part of its memory and speed.
    is_slice = "MIG" in nvml_name or re.search(VGPU_NAME, nvml_name)
    for key, gpu in reversed(_read(user_file()).items()):  # the user's come first
        if gpu.name == nvml_name or (not is_slice and re.search(gpu.pattern, nvml_name)):
            return key
    return None


def lookup(key: str) -> GpuModel:
    """By its key, with or without the underscores, or by its NVML name."""
    spelt = _spelt(key)
    squeezed = {known.replace("_", ""): known for known in CATALOG}
    for found in (spelt, _ALIASES.get(spelt), squeezed.get(spelt.replace("_", "")), identify(key)):
        if found and found in CATALOG:
            return CATALOG[found]
    raise UsageError(
        f"target.gpu={key} is not in the GPU catalog",
        closest=closest(spelt, CATALOG),
        remedy=f"use one of {', '.join(CATALOG)}; or add it to {user_file()}",
    )
