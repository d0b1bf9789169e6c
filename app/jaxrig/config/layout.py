"""Turn `parallel=` and a number of devices into the size of every mesh axis."""

import math
from dataclasses import replace

from jaxrig.config.schema import Config, ParallelConfig
from jaxrig.errors import UsageError

AXES = ("dp", "fsdp", "tp", "pp")
MICROBATCHES_PER_STAGE = 4  # leaves a bubble of under a fifth of the step


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))


def _misfit(config: Config, sizes: dict[str, int]) -> tuple[str, str] | None:
    """The first axis that does not divide the built-in model, and what it fails to divide."""
    model, seq_len = config.model, config.train.seq_len
    fsdp, tp, pp = sizes["fsdp"], sizes["tp"], sizes["pp"]
    rows = {"width": model.width, "mlp_width": model.mlp_width, "vocab": model.vocab}
    demands = [
        ("tp", tp, "model.kv_heads", model.kv_heads),
        ("tp", tp, "train.seq_len", seq_len),
        *(("tp", tp, f"model.{name}", size) for name, size in rows.items()),
        *(("fsdp", fsdp * tp, f"model.{name}", size) for name, size in rows.items()),
        ("pp", pp, "model.layers", model.layers),
        ("pp", pp * tp, "train.seq_len", seq_len),
    ]
    return next(((axis, f"{key}={size}") for axis, by, key, size in demands if size % by), None)


def _sizes(config: Config, devices: int, per_host: int, builtin: bool) -> dict[str, int]:
    given = {axis: size for axis in AXES if (size := getattr(config.parallel, axis))}
    sizes = dict.fromkeys(AXES, 1) | given
    left, spare = divmod(devices, math.prod(given.values()))
    fill = config.parallel.fill
    if fill == "auto" and config.gpu.name == "cpu" and "dp" not in given:
        fill = "dp"
    axis = "fsdp" if fill in ("auto", "hsdp") else fill
    if axis not in given and not spare:
        if fill in ("tp", "hsdp"):
            sizes[axis] = math.gcd(left, max(per_host // sizes["tp"], 1))
        elif fill == "auto" and builtin:
            fitting = (n for n in divisors(left) if not _misfit(config, sizes | {axis: n}))
            sizes[axis] = max(fitting, default=1)
        else:
            sizes[axis] = left
        left //= sizes[axis]
    if "dp" not in given and not spare:
        sizes["dp"], left = sizes["dp"] * left, 1
    if spare or left != 1:
        asked = " ".join(f"parallel.{axis}={size}" for axis, size in given.items())
        raise UsageError(
            f"{asked} does not divide {devices} devices",
            remedy=f"use sizes from {_listed(divisors(devices))} whose product is {devices}",
        )
    return sizes


def _microbatches(config: Config, sizes: dict[str, int]) -> int:
    rows = config.train.batch_per_device * sizes["tp"] * sizes["pp"]
    asked = config.parallel.microbatches
    if sizes["pp"] == 1:
        return 1
    if asked is None:
        return max(n for n in divisors(rows) if n <= MICROBATCHES_PER_STAGE * sizes["pp"])
    if rows % asked:
        raise UsageError(
            f"parallel.microbatches={asked} does not divide a pipeline's {rows} sequences",
            remedy=f"use one of {_listed(divisors(rows))}, or change train.batch_per_device",
        )
    return asked


def resolve(config: Config, devices: int, per_host: int, builtin: bool) -> ParallelConfig:
    sizes = _sizes(config, devices, per_host, builtin)
    if devices > per_host and per_host % sizes["tp"]:
        raise UsageError(
            f"parallel.tp={sizes['tp']} would cross hosts of {per_host} devices",
            remedy=f"use one of {_listed(divisors(per_host))}",
        )
    if builtin and (misfit := _misfit(config, sizes)):
        axis, what = misfit
        room = sizes[axis] * sizes["dp"]
        fitting = [
            n for n in divisors(room) if (_misfit(config, sizes | {axis: n}) or "-")[0] != axis
        ]
        raise UsageError(
            f"parallel.{axis}={sizes[axis]} does not divide {what}",
            remedy=f"set parallel.{axis} to one of {_listed(fitting)}; dp takes the other devices",
        )
    return replace(
        config.parallel,
        dp=sizes["dp"],
        fsdp=sizes["fsdp"],
        tp=sizes["tp"],
        pp=sizes["pp"],
        microbatches=_microbatches(config, sizes),
    )


def axis_sizes(parallel: ParallelConfig) -> dict[str, int]:
    """Of a resolved layout."""
    return {axis: getattr(parallel, axis) for axis in AXES}


def describe(parallel: ParallelConfig) -> str:
    wide = [f"{axis}={size}" for axis, size in axis_sizes(parallel).items() if size > 1]
    return " ".join(wide) or "one device"
