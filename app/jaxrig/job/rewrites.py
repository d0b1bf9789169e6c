"""What `rewrite=` asks of a job's processes, on its GPUs. `run` and `plan` both ask here."""

from collections.abc import Iterable
from dataclasses import replace

from jaxrig.config import groups
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.flags.environment import Environment
from jaxrig.hardware.inventory import abilities
from jaxrig.rewrite.settings import Settings

_FOR_SCRIPTS = ("data_parallel", "fsdp", "remat", "donate")


def _obstacle(config: Config) -> str | None:
    generation = config.gpu.name
    if generation == "cpu" or "bf16" in abilities(generation).matmul_units:
        return None
    return f"{generation} GPUs have no bf16, so the program is left as it is"


def _asked(config: Config, switches: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in switches if getattr(config.rewrite, name))


def _passes(config: Config) -> tuple[str, ...]:
    """A pass has the name of its switch."""
    switches = (name for name, value in vars(config.rewrite).items() if value is True)
    return tuple(name for name in switches if name not in (*_FOR_SCRIPTS, "auto"))


def splits(config: Config, sizing: Sizing) -> str | None:
    """fsdp or data_parallel, if a script's step is to be split."""
    asked = config.rewrite
    if sizing.kind != "script":
        return None
    if asked.fsdp or (asked.auto and config.launch.mode == "per_node" and not asked.data_parallel):
        return "fsdp"
    return "data_parallel" if asked.data_parallel else None


def settings(
    config: Config, sizing: Sizing, capability: tuple[int, int] | None, environment: Environment
) -> Settings | None:
    """None where nothing is to be rewritten. `capability` is None for the CPU."""
    asked, is_script = config.rewrite, sizing.kind == "script"
    on = _asked(config, _FOR_SCRIPTS) if is_script else ()
    if sizing.kind == "builtin" or not (_passes(config) or on):
        return None
    split, flags = splits(config, sizing), environment.flags
    sized = {name: each.value or "" for name, each in flags.items() if each.sized}
    fp8_flags = groups.packaged("precision/fp8")["flags"] if asked.fp8 and capability else {}
    return Settings(
        passes=_passes(config),
        data_parallel=split == "data_parallel",
        fsdp=split == "fsdp",
        may_replicate=asked.auto and not asked.fsdp,
        assumed_flags=() if config.xla.layer_parameters else tuple(sized.items()),
        min_bytes=asked.min_bytes,
        donate="donate" in on,
        remat="remat" in on,
        peak_bytes=None if asked.peak_gib is None else int(asked.peak_gib * 2**30),
        min_flops=asked.min_flops,
        tolerance=asked.tolerance,
        fp8_tolerance=asked.fp8_tolerance,
        fp8_width=asked.fp8_width,
        fp8_flags=tuple(fp8_flags.items()),
        unmeasured="rewrite.tolerance is null",
        exclude=asked.exclude,
        capability=capability,
        obstacle=_obstacle(config),
    )


def planned(run: Settings | None) -> Settings | None:
    """Those of a run, for a plan."""
    why = "a plan has no values, so its gain assumes that no matmul is kept in fp32"
    return run and replace(run, tolerance=None, unmeasured=why)


def notes(config: Config, sizing: Sizing) -> list[str]:
    found = []
    if _passes(config) and sizing.kind == "builtin":
        found.append(
            "rewrite= does nothing to the built-in model, which has precision= and model.attention="
        )
    elif _passes(config) and (obstacle := _obstacle(config)):
        found.append(f"rewrite=: {obstacle}")
    if sizing.kind != "script":
        for name in _asked(config, _FOR_SCRIPTS):
            found.append(f"rewrite.{name} is for scripts: a workload has parallel=")
    return found
