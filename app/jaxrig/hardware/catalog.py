"""The known models of GPU: those of conf/catalog.yaml, and the user's in presets/catalog.yaml."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from jaxrig.hardware import inventory
from jaxrig.hardware.inventory import VGPU_NAME
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, closest

KIB, MIB, GIB = 2**10, 2**20, 2**30
_UNITS = {"": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB, "MB": 1e6, "GB": 1e9, "TB": 1e12}
FILE_NAME = "catalog.yaml"
_ALIASES = {"a100_80gb": "a100", "a100_80": "a100", "a100_40": "a100_40gb", "v100_16gb": "v100"}
_OPTIONAL = {"bf16_tflops": None, "fp16_tflops": None, "fp8_tflops": None}
# Outside these, a figure was meant in another unit: `memory_bytes: 24`, `bf16_tflops: 312e12`.
# A key has the range of the first of these that is part of it.
_RANGES = {
    "bytes_per_second": (1e7, 1e15),
    "memory_bytes": (GIB // 4, 1e14),
    "bytes": (8 * KIB, 1e11),
    "tflops": (0.01, 1e6),
    "clock_ghz": (0.1, 10),
    "nvlinks": (0, 1000),
    "core": (1, 1e5),
}


@dataclass(frozen=True, kw_only=True)
class GpuModel:
    name: str  # as NVML reports it
    pattern: str  # matches the NVML names of this model
    capability: tuple[int, int]
    memory_bytes: int
    memory_bytes_per_second: float
    bf16_tflops: float | None
    fp32_tflops: float  # TF32 from Ampere on, which is how JAX multiplies fp32 by default
    nvlinks: int
    link_bytes_per_second: float  # one direction, to the other GPUs of the host
    network_bytes_per_second: float  # per GPU, in NVIDIA's reference host
    cores: int
    fpus_per_core: int
    threads_per_core: int
    clock_ghz: float
    l2_bytes: int
    shared_bytes_per_core: int
    shared_bytes_per_block: int
    fp16_tflops: float | None
    fp8_tflops: float | None

    def peak_tflops(self, precision: str) -> float | None:
        """The dense matmul peak, or None where the GPU has no units for that precision."""
        peaks = {
            "fp32": self.fp32_tflops,
            "bf16": self.bf16_tflops,
            "fp16": self.fp16_tflops,
            "fp8": self.fp8_tflops,
        }
        if precision not in peaks:
            raise ValueError(f"no peak is known for {precision!r}, only for {', '.join(peaks)}")
        return peaks[precision]


_TYPES = {field.name: field.type for field in fields(GpuModel)}


def _capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9])", text)
    if not match or inventory.generation((int(match[1]), int(match[2]))) is None:
        raise UsageError(
            f"capability is {text!r}",
            remedy="write the compute capability like 8.6; it must be 7.0 or more",
        )
    return int(match[1]), int(match[2])


def _figure(key: str, text: str) -> float:
    """A number; sizes and bandwidths may have a unit, as in `24 GiB` or `900 GB/s`."""
    number, unit = text, ""
    if "bytes" in key and (sized := re.fullmatch(r"(.*?) *([KMGT]i?B)(?:/s)?", text)):
        number, unit = sized.groups()
    try:
        value = float(number) * _UNITS[unit]
    except (ValueError, KeyError):
        value = math.nan
    low, high = next(limits for part, limits in _RANGES.items() if part in key)
    if not low <= value <= high:
        remedy = f"write a number from {low:g} to {high:g}"
        if "bytes" in key:
            remedy += f", or one with a unit: {', '.join(filter(None, _UNITS))}"
        raise UsageError(f"{key} is {text!r}", remedy=remedy)
    return round(value) if _TYPES[key] is int else value


def _value(key: str, text: Any) -> Any:
    if key not in _TYPES:
        raise UsageError(
            f"there is no key {key!r}",
            closest=closest(key, _TYPES),
            remedy=f"use like, {', '.join(_TYPES)}",
        )
    if key in _OPTIONAL and text in ("null", "~", ""):
        return None
    if not isinstance(text, str) or not text:
        raise UsageError(f"{key} needs one value", remedy="write it after the colon, in no list")
    if key == "capability":
        return _capability(text)
    if key == "pattern":
        try:
            re.compile(text)
        except re.error as error:
            raise UsageError(f"pattern is {text!r}: {error}", remedy="leave it out") from None
    return text if _TYPES[key] is str else _figure(key, text)


def from_entry(entry: Mapping[str, Any], like: GpuModel | None) -> GpuModel:
    """`entry` holds YAML's values as text. What it leaves out is taken from `like`."""
    own = {key: _value(key, text) for key, text in entry.items()}
    if "name" in own:
        own.setdefault("pattern", f"^{re.escape(own['name'])}$")
    facts: dict[str, Any] = _OPTIONAL | (asdict(like) if like else {}) | own
    if missing := [key for key in _TYPES if key not in facts]:
        raise UsageError(
            f"it lacks {', '.join(missing)}",
            remedy="add them, or take them from a similar GPU, as in `like: a100`",
        )
    return GpuModel(**facts)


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


class _Catalog(Mapping[str, GpuModel]):
    """Reads the files when it is first used: most commands on a CPU never do."""

    def __getitem__(self, key: str) -> GpuModel:
        return _read(user_file())[key]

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
