"""What `jaxrig plan` would estimate for the very program that a run has traced."""

import json
from pathlib import Path
from typing import TypedDict

from jaxrig.hardware import catalog
from jaxrig.job import files
from jaxrig.paths import STEP_TEXT


class Estimated(TypedDict):
    gpu: str
    step_seconds: float | None
    step_seconds_range: tuple[float, float | None]
    seconds: dict[str, float]  # of one step, by kind


def of_run(run_dir: Path | None, traced_program: str) -> tuple[Estimated | None, str | None]:
    """The estimate, or else why there is none."""
    setup = files.find(run_dir, "environment.json") if run_dir else None
    if not run_dir or not setup or not (run_dir / "profile" / STEP_TEXT).is_file():
        return None, "the run's program is not known"
    hardware = json.loads(setup.read_bytes())["hardware"]
    if hardware["platform"] != "gpu":
        return None, "the estimator is for GPUs"
    if not (gpu := catalog.identify(hardware["gpu"] or "")):
        return None, f"{hardware['gpu']} is not in the catalog"
    text = (run_dir / "profile" / STEP_TEXT).read_text(errors="replace")
    if not text.startswith(f"HloModule {traced_program.rpartition('(')[0]},"):
        return None, "most of the time went to another program than the step"
    from jaxrig.plan import estimate, hlo, operations

    try:
        schedule = operations.schedule(hlo.parse(text), hardware["devices"])
        per_host = hardware["devices"] // hardware["hosts"]
        result = estimate.estimate(schedule, catalog.lookup(gpu), per_host)
    except (ValueError, LookupError) as error:  # the measurement stands without it
        return None, f"the program could not be read: {error}"
    return Estimated(
        gpu=gpu,
        step_seconds=result["step_seconds"],
        step_seconds_range=result["step_seconds_range"],
        seconds=dict(result["time_seconds"]),
    ), None
