"""Turn `parallel=` and a number of devices into the size of every mesh axis.

The sizes multiply to the number of devices. They are settled in three steps:

1. Axes that the user sized (`parallel.tp=2`) keep their size.
2. The axis that `parallel=` names takes the devices that are left, or as many as it can use.
3. `dp` takes the rest, because any workload can be replicated.

`parallel.cp` has no axis of its own. Its devices share the weights too, so in the mesh they are
neighbours along fsdp, whose size there is fsdp x cp.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxrig.config.schema import AXES, Config, ParallelConfig
from jaxrig.util.errors import UsageError

MICROBATCHES_PER_STAGE = 4  # leaves a bubble of under a fifth of the step


@dataclass(frozen=True, kw_only=True)
class Devices:
    """Those of a whole job."""

    count: int
    per_host: int
    bytes: int | None = None  # of each; None on the CPU, and where NVML does not tell
    fraction: float | None = None  # the share of that which the user gives JAX, if they set one
    nvlink: bool = False  # whether NVLink joins all of them
    capability: tuple[int, int] | None = None  # None on the CPU, and for a generation by name


class Misfit(NamedTuple):
    axis: str
    what: str  # the size that the axis does not divide, as `key=value`


FindMisfit = Callable[[Config, Mapping[str, int]], Misfit | None]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))


def _not_dividing(given: Mapping[str, int], devices: int) -> UsageError:
    asked = " ".join(f"parallel.{axis}={size}" for axis, size in given.items())
    return UsageError(
        f"{asked} does not divide {devices} devices",
        remedy=f"use sizes from {_listed(divisors(devices))} whose product is {devices}",
    )


def _sizes(config: Config, devices: int, per_host: int, misfit: FindMisfit) -> dict[str, int]:
    given = {axis: size for axis in AXES if (size := getattr(config.parallel, axis))}
    sizes = dict.fromkeys(AXES, 1) | given
    if (config.parallel.cp or 1) > 1:
        given["cp"] = config.parallel.cp
    left, spare = divmod(devices, math.prod(given.values()))
    if spare:
        raise _not_dividing(given, devices)

    fill = config.parallel.fill
    if fill == "auto" and config.gpu.name == "cpu" and "dp" not in given:
        fill = "dp"  # on the CPU, memory is plentiful and every collective is exposed
    axis = "fsdp" if fill in ("auto", "hsdp") else fill
    if axis not in given:
        if fill in ("tp", "hsdp"):  # these stay inside a host
            sizes[axis] = math.gcd(left, max(per_host // sizes["tp"], 1))
        elif fill == "auto":
            fitting = [n for n in divisors(left) if not misfit(config, sizes | {axis: n})]
            sizes[axis] = max(fitting, default=1)
        else:
            sizes[axis] = left
        left //= sizes[axis]

    if "dp" in given and left > 1:
        raise _not_dividing(given, devices)
    sizes["dp"] *= left
    return sizes


def _microbatches(config: Config, sizes: Mapping[str, int]) -> int:
    if sizes["pp"] == 1:
        return 1
    # The devices of a pipeline, and of a tp group, work on their sequences together.
    rows = config.train.batch_per_device * sizes["tp"] * sizes["pp"]
    asked = config.parallel.microbatches
    if asked is None:
        return max(n for n in divisors(rows) if n <= MICROBATCHES_PER_STAGE * sizes["pp"])
    if rows % asked:
        raise UsageError(
            f"parallel.microbatches={asked} does not divide a pipeline's {rows} sequences",
            remedy=f"use one of {_listed(divisors(rows))}, or change train.batch_per_device",
        )
    return asked


def _check_workload_splits(config: Config, sizes: dict[str, int], misfit: FindMisfit) -> None:
    found = misfit(config, sizes)
    if found is None:
        return
    if found.axis == "cp":
        raise UsageError(
            f"parallel.cp={config.parallel.cp} does not divide {found.what}",
            remedy="set parallel.cp to a number that does",
        )
    usable = []
    for size in divisors(sizes[found.axis] * sizes["dp"]):
        still = misfit(config, sizes | {found.axis: size})
        if still is None or still.axis != found.axis:
            usable.append(size)
    raise UsageError(
        f"parallel.{found.axis}={sizes[found.axis]} does not divide {found.what}",
        remedy=f"set parallel.{found.axis} to one of {_listed(usable)}; dp takes the other devices",
    )


def fit(config: Config, devices: int, per_host: int, misfit: FindMisfit) -> ParallelConfig:
    """`config.parallel` with every size filled in."""
    cp = config.parallel.cp or 1
    if devices % cp:
        raise _not_dividing({"cp": cp}, devices)

    def on_the_mesh(config: Config, sizes: Mapping[str, int]) -> Misfit | None:
        return misfit(config, {**sizes, "fsdp": sizes["fsdp"] * cp})

    sizes = _sizes(config, devices, max(per_host // cp, 1), on_the_mesh)
    if devices > per_host and per_host % sizes["tp"]:
        raise UsageError(
            f"parallel.tp={sizes['tp']} would cross hosts of {per_host} devices",
            remedy=f"use one of {_listed(divisors(per_host))}",
        )
    _check_workload_splits(config, sizes, on_the_mesh)
    return ParallelConfig(
        fill=config.parallel.fill, cp=cp, microbatches=_microbatches(config, sizes), **sizes
    )


class Layout(NamedTuple):
    """The sizes of a settled config."""

    dp: int
    fsdp: int
    tp: int
    pp: int
    cp: int
    microbatches: int

    @property
    def devices(self) -> int:
        return self.dp * self.fsdp * self.tp * self.pp * self.cp


def of(config: Config) -> Layout:
    return Layout(*(getattr(config.parallel, name) for name in Layout._fields))


def axis_sizes(parallel: ParallelConfig) -> dict[str, int]:
    """Of a settled layout's mesh."""
    sizes = {axis: getattr(parallel, axis) for axis in AXES}
    sizes["fsdp"] *= parallel.cp
    return sizes


def microbatch_rows(config: Config) -> int:
    """Of all devices. Those that share their sequences bring one device's number of them."""
    return config.train.batch_per_device * of(config).devices // of(config).cp


def global_rows(config: Config) -> int:
    """Of one step."""
    return microbatch_rows(config) * config.train.accumulate


def _with_accumulation(config: Config) -> Config:
    """`train.global_batch` as a number of microbatches."""
    train = config.train
    if train.global_batch is None:
        return config
    microbatch = microbatch_rows(config)
    devices = microbatch // train.batch_per_device
    count, spare = divmod(train.global_batch, microbatch)
    if spare:
        nearest = " or ".join(str(n * microbatch) for n in (count, count + 1) if n)
        raise UsageError(
            f"train.global_batch={train.global_batch} is not a multiple of {microbatch} "
            f"(train.batch_per_device={train.batch_per_device} x {devices} devices)",
            remedy=f"use {nearest}, or change train.batch_per_device",
        )
    if train.accumulate not in (1, count):
        raise UsageError(
            f"train.global_batch={train.global_batch} needs train.accumulate={count}, "
            f"which is set to {train.accumulate}",
            remedy="give only one of the two",
        )
    return replace(config, train=replace(train, accumulate=count))


def splits_any_way(config: Config, sizes: Mapping[str, int]) -> None:
    return None


def settled(config: Config, devices: Devices, misfit: FindMisfit = splits_any_way) -> Config:
    """With its layout and its batch. `misfit` tells why sizes cannot split the workload."""
    parallel = fit(config, devices.count, devices.per_host, misfit)
    return _with_accumulation(replace(config, parallel=parallel))


def describe(parallel: ParallelConfig) -> str:
    sizes = {axis: getattr(parallel, axis) for axis in (*AXES, "cp")}
    return " ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "one device"
