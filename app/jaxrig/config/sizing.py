"""What a workload tells the launcher: its sizes, its valid layouts and its automatic choices.

The launcher settles a job before any rank starts, and never imports JAX. So it does not ask the
workload itself, but a `Sizing`, which the workload's class names in its `sizing` attribute. The
base class is the answer for a workload of which nothing is known.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxrig.config import layout
from jaxrig.config.layout import Misfit
from jaxrig.config.schema import PRECISIONS, Config

MIB = 2**20
MEMORY_FRACTION = 0.75  # what JAX takes of a GPU unless told otherwise
# A script's layers are unknown. This is one layer of a 7B model.
ASSUMED_LAYER_PARAMETERS = 200_000_000


@dataclass(frozen=True)
class Memory:
    """Of one device."""

    bytes: int | None  # None on the CPU, and where NVML does not tell
    fraction: float | None = None  # the share that the user gives JAX, if they have set one
    nvlink: bool = False  # whether NVLink joins it to all the job's other devices


class Sizing:
    """A subclass takes no arguments, and its module does not import JAX."""

    kind = "custom"  # what a rule's `when: {workload: ...}` sees

    def name(self, config: Config) -> str:
        return str(config.workload["_target_"])

    def parameters(self, config: Config) -> int | None:
        return None

    def layer_parameters(self, config: Config) -> int | None:
        """The size of one layer, which sets the combine thresholds."""
        return None

    def misfit(self, config: Config, sizes: Mapping[str, int]) -> Misfit | None:
        """Why mesh axes of these sizes cannot split the workload, if they cannot."""
        return None

    def download(self, config: Config) -> None:
        """Fetch what `complete` reads."""

    def complete(self, config: Config) -> Config:
        """The config with what must be read from files, before a layout is chosen."""
        return config

    def suited(self, config: Config, devices: int) -> Config:
        """The config with the row, the batch and the length that suit the data."""
        return config

    def with_cp(
        self, config: Config, devices: int, device: Memory, lay_out: Callable[[Config], Config]
    ) -> Config:
        """The config with `parallel.cp`, if it needs one. `lay_out` tries a layout, or refuses."""
        return config

    def choose(self, config: Config, device: Memory) -> Config:
        """The config with every `auto` of the workload replaced. Its layout and batch are set."""
        return config

    def choices(self, config: Config) -> dict[str, Any]:
        """What `choose` settled, by config key, for `env` and `plan` to show."""
        return {}

    def facts(self, config: Config, memory_bytes: int | None) -> dict[str, bool]:
        """What rules can ask about the settled workload."""
        return {"unrolled": False, "tight": False, "fits": False}

    def notes(self, config: Config) -> list[str]:
        """Warnings about the settled config."""
        return []

    def memory_notes(self, config: Config, memory_bytes: int | None) -> list[str]:
        """Warnings that it will not fit a device of that size."""
        return []

    def ways_to_fit(self, config: Config, peak_bytes: int, limit_bytes: float) -> list[str]:
        """Overrides that should bring a compiled peak under the limit."""
        return []

    def identity(self, config: Config) -> dict[str, Any]:
        """The config keys that a checkpoint belongs to, with their values."""
        return {}

    def prepare(self, config: Config) -> dict[str, Any] | None:
        """Fetch and check the files that the ranks will read. It runs before any of them starts.

        Returns what summary.json is to say of the data.
        """
        return None

    def with_length(self, config: Config) -> Config:
        """The config with `train.steps` as `train.epochs` has it. It runs after `prepare`."""
        return config


def layer_sizes(config: Config, layer_parameters: int) -> dict[str, int]:
    """The output bytes of one layer's collectives, by the names that presets use for them."""
    sizes = layout.axis_sizes(config.parallel)
    gathered = layer_parameters / sizes["tp"]
    shard = gathered / sizes["fsdp"] * config.precision.reduce_bytes

    def threshold(size: float) -> int:
        return (math.floor(size / MIB) + 1) * MIB

    return {
        "layer_all_gather_bytes": threshold(gathered * PRECISIONS[config.precision.matmuls].bytes),
        "layer_reduce_scatter_bytes": threshold(shard),
        "layer_all_reduce_bytes": threshold(shard),
    }
