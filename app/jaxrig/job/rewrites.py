"""What `rewrite=` asks of a job's processes, on its GPUs. `run` and `plan` both ask here."""

from dataclasses import replace

from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.hardware.inventory import abilities
from jaxrig.rewrite.settings import Settings


def _obstacle(config: Config) -> str | None:
    generation = config.gpu.name
    if generation == "cpu" or "bf16" in abilities(generation).matmul_units:
        return None
    return f"{generation} GPUs have no bf16, so the program is left as it is"


def _passes(config: Config) -> tuple[str, ...]:
    """A pass has the name of its switch."""
    switches = [name for name, value in vars(config.rewrite).items() if value is True]
    return tuple(name for name in switches if name != "data_parallel")


def settings(config: Config, sizing: Sizing, capability: tuple[int, int] | None) -> Settings | None:
    """None where nothing is to be rewritten. `capability` is None for the CPU."""
    asked = config.rewrite
    data_parallel = asked.data_parallel and sizing.kind == "script"
    if sizing.kind == "builtin" or not (_passes(config) or data_parallel):
        return None
    return Settings(
        passes=_passes(config),
        data_parallel=data_parallel,
        min_flops=asked.min_flops,
        tolerance=asked.tolerance,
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
    asked, found = config.rewrite, []
    if _passes(config) and sizing.kind == "builtin":
        found.append(
            "rewrite= does nothing to the built-in model, which has precision= and model.attention="
        )
    elif _passes(config) and (obstacle := _obstacle(config)):
        found.append(f"rewrite=: {obstacle}")
    if asked.data_parallel and sizing.kind != "script":
        found.append("rewrite=data_parallel is for scripts: a workload has parallel=")
    return found
