"""What a workload tells the launcher.

The launcher settles a job before any rank starts, and never imports JAX. So it does not ask the
workload itself, but a `Sizing`, which the workload's class names in its `sizing` attribute. The
base class is the answer for a workload of which nothing is known.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxrig.config import layout
from jaxrig.config.layout import Devices
from jaxrig.config.schema import PRECISIONS, Config

MIB = 2**20
MEMORY_FRACTION = 0.75  # what JAX takes of a GPU unless told otherwise


@dataclass(frozen=True, kw_only=True)
class Description:
    """Of a settled workload."""

    name: str
    size: str = ""  # in words, for a run's first line
    layer_parameters: int | None = None  # sets the combine thresholds
    identity: dict[str, Any] = field(default_factory=dict)  # the keys that a checkpoint belongs to
    choices: dict[str, Any] = field(default_factory=dict)  # what `settle` chose, by config key
    facts: dict[str, bool] = field(default_factory=dict)  # for the `when` of a rule
    notes: tuple[str, ...] = ()  # warnings
    # From a compiled peak and its limit, to overrides that should bring it under.
    ways_to_fit: Callable[[int, float], list[str]] | None = None


class Sizing:
    """A subclass takes no arguments, and its module does not import JAX."""

    kind = "custom"  # what a rule's `when: {workload: ...}` sees

    def settle(self, config: Config, devices: Devices) -> Config:
        """The config with its layout, its batch and every other automatic choice made."""
        return layout.settled(config, devices)

    def describe(self, config: Config, memory_bytes: int | None = None) -> Description:
        """`memory_bytes` is one device's, where that is known."""
        return Description(name=str(config.workload["_target_"]))

    def prepare(self, config: Config) -> tuple[Config, dict[str, Any] | None]:
        """Fetch and check the files that the ranks will read, before any of them starts.

        Returns the config with the length that they give it, and `data` for summary.json.
        """
        return config, None


def threshold(size: float) -> int:
    """For XLA to combine collectives of that many bytes in all."""
    return (math.floor(size / MIB) + 1) * MIB


def layer_sizes(config: Config, layer_parameters: int) -> dict[str, int]:
    """The output bytes of one layer's collectives, by the names that presets use for them."""
    sizes = layout.axis_sizes(config.parallel)
    gathered = layer_parameters / sizes["tp"]
    shard = gathered / sizes["fsdp"] * config.precision.reduce_bytes
    return {
        "layer_all_gather_bytes": threshold(gathered * PRECISIONS[config.precision.matmuls].bytes),
        "layer_reduce_scatter_bytes": threshold(shard),
        "layer_all_reduce_bytes": threshold(shard),
    }
