"""Warnings about a job that will run, but not as its user may think."""

import os

from jaxrig.cluster.placement import Placement
from jaxrig.config.overrides import Overrides

_CORES_PER_GPU = 2  # one thread launches kernels, and NCCL's proxy thread spins beside it
_WORKLOADS_ONLY = ("train", "data", "checkpoint", "workload", "export", "lora")
# These size the combine thresholds and choose rules, so they do reach XLA.
_FLAGS_ONLY = ("model", "precision", "parallel")


def unused_by_script(overrides: Overrides) -> list[str]:
    typed = [each for each in overrides if not each.filed]  # a run's config file has every key

    def keys_under(sections: tuple[str, ...]) -> str:
        keys = [each.key for each in typed if each.key.partition(".")[0] in sections]
        return ", ".join(dict.fromkeys(keys))

    notes = []
    if keys := keys_under(_WORKLOADS_ONLY):
        notes.append(f"{keys}: no effect on a script, which takes its own arguments after its name")
    if keys := keys_under(_FLAGS_ONLY):
        notes.append(f"{keys}: no effect on a script's own code; it only helps choose XLA's flags")
    return notes


def is_bound() -> bool:
    """Whether something has confined this launcher to some of the host's cores."""
    return len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)


def too_few_cores(placement: Placement) -> list[str]:
    cores = len(os.sched_getaffinity(0))
    if placement.visible:
        gpus = sum(map(len, placement.devices))
        needed, users = gpus * _CORES_PER_GPU, f"{gpus} GPU{'s' * (gpus > 1)}"
    else:
        needed = len(placement.devices)
        users = f"{needed} ranks"
    if cores >= needed:
        return []
    text = (
        f"only {cores} CPU core{'s' * (cores > 1)} for {users}: fewer than {needed} slow the steps"
    )
    if is_bound():
        text += "; lift the binding with mpirun --bind-to none, or srun --cpus-per-task"
    return [text]
