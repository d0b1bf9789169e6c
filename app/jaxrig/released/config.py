"""`jaxrig.config`, which knew the built-in model by a `builtin` argument."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxrig.config import layout, presets, sizing
from jaxrig.config.schema import Config, ParallelConfig
from jaxrig.hardware.inventory import Shape
from jaxrig.job.describe import CustomSizing, workload_sizing
from jaxrig.job.settle import without_autos
from jaxrig.llama import memory
from jaxrig.llama.sizing import LlamaSizing

NAMES = {
    "groups": {"presets_dir": "jaxrig.paths:presets_dir"},
    "layout": {"resolve": f"{__name__}:resolve"},
    "model": {"RopeScaling": "jaxrig.config.architecture:RopeScaling"},
    "presets": {"circumstances": f"{__name__}:circumstances", "misfits": f"{__name__}:misfits"},
    "sizing": {
        "KEEPS_MATMULS": f"{__name__}:KEEPS_MATMULS",
        "is_tight": f"{__name__}:is_tight",
        "is_unrolled": "jaxrig.llama.memory:is_unrolled",
        "rough_peak_bytes": f"{__name__}:rough_peak_bytes",
        "settle": f"{__name__}:settle",
        "settled": "jaxrig.job.settle:without_autos",
    },
}
KEEPS_MATMULS = ("none", "matmuls")


def _sizing(builtin: bool) -> sizing.Sizing:
    return LlamaSizing() if builtin else CustomSizing()


def resolve(config: Config, devices: int, per_host: int, builtin: bool) -> ParallelConfig:
    return layout.fit(config, devices, per_host, _sizing(builtin).misfit)


def settle(config: Config, shape: Shape, builtin: bool, fraction: float | None = None) -> Config:
    return without_autos(config, shape, _sizing(builtin), fraction)


def rough_peak_bytes(config: Config, remat: str) -> int:
    return memory.peak_bytes(replace(config, model=replace(config.model, remat=remat, keep=None)))


def is_tight(config: Config, memory_bytes: int | None) -> bool:
    return LlamaSizing().facts(config, memory_bytes)["tight"]


def circumstances(config: Config, shape: Shape) -> dict[str, Any]:
    return presets.tuned_for(config, shape, workload_sizing(config).name(config))


def misfits(config: Config, shape: Shape) -> Iterator[str]:
    return presets.changes_since_tuning(config, shape, workload_sizing(config).name(config))
