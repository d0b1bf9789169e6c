"""A job that is to run on this host: `resolve`, and the variables that only real ranks need."""

import os
from collections.abc import Mapping
from dataclasses import replace

from jaxrig.cluster.placement import Placement
from jaxrig.config.overrides import Overrides
from jaxrig.config.schema import Config
from jaxrig.flags.check import Setting
from jaxrig.flags.environment import Environment
from jaxrig.hardware.inventory import Gpu
from jaxrig.job.resolve import Hardware, Job, resolve
from jaxrig.job.site import Site
from jaxrig.util import paths
from jaxrig.util.errors import UsageError

CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
CACHE_SWITCH = "JAX_ENABLE_COMPILATION_CACHE"
_CUDA_GRAPHS = "xla_gpu_enable_command_buffer"
_CORES_PER_GPU = 2  # one thread launches kernels, and NCCL's proxy thread spins beside it


def _platforms(environment: Environment, on_gpu: bool) -> str:
    asked = environment.variables.get("JAX_PLATFORMS")
    if asked and asked.value and (asked.value.split(",")[0] in ("cuda", "gpu")) != on_gpu:
        raise UsageError(
            f"JAX_PLATFORMS={asked.value}, but this job is for the {'GPU' if on_gpu else 'CPU'}",
            set_by=asked.origin,
            remedy="unset it, and choose with gpu=cpu or gpu=auto",
        )
    return "cuda,cpu" if on_gpu else "cpu"


def _gpus_differ(site: Site, placement: Placement) -> bool:
    """In what the compile cache's key holds. The ranks compare the real keys later."""
    used = len(placement.visible)
    return len({tuple(traits) for member in site.members for traits in member.traits[:used]}) > 1


def _compile_cache(
    site: Site, config: Config, placement: Placement, own: Mapping[str, str]
) -> dict[str, Setting]:
    """Only rank 0 writes the cache, and a job hangs where some ranks hit it and others miss."""

    def off(why: str) -> dict[str, Setting]:
        return {CACHE_SWITCH: Setting("false", why)}

    if config.gpu.name == "cpu" and placement.processes > 1:
        return off("jaxrig (a warm cache can hang several CPU ranks)")
    if not config.launch.compile_cache:
        return off("launch.compile_cache")
    if placement.processes > 1 and _gpus_differ(site, placement):
        return off("jaxrig (the GPUs differ in memory, clock or links, so a warm cache can hang)")
    if own.get(CACHE_VARIABLE):
        return {}
    if placement.hosts > 1:  # the other hosts would always miss
        return off(f"jaxrig (several hosts need a shared {CACHE_VARIABLE})")
    return {CACHE_VARIABLE: Setting(str(paths.private_dir("xla")), "launch.compile_cache")}


def _visible_devices(gpus: tuple[Gpu, ...], listed: str) -> dict[str, Setting]:
    """UUIDs leave no doubt, but a script may read back the numbers that its user gave."""
    words = [word.strip() for word in listed.split(",")[: len(gpus)]]
    if all(word.isdecimal() for word in words) and not any(gpu.is_mig for gpu in gpus):
        numbers = ",".join(str(gpu.index) for gpu in gpus)
        return {
            "CUDA_VISIBLE_DEVICES": Setting(numbers, "jaxrig (the GPUs in use, by your numbers)"),
            "CUDA_DEVICE_ORDER": Setting("PCI_BUS_ID", "jaxrig (numbers count as in nvidia-smi)"),
        }
    uuids = ",".join(gpu.uuid for gpu in gpus)
    return {"CUDA_VISIBLE_DEVICES": Setting(uuids, "jaxrig (the GPUs in use, by UUID)")}


def _without_cuda_graphs(environment: Environment) -> Environment:
    """A trace names the graph in place of each kernel's instruction. Any other choice stands."""
    if _CUDA_GRAPHS in environment.flags:
        return environment
    off = Setting("", "profile=true (CUDA graphs hide the kernels' names from a trace)")
    return replace(environment, flags=environment.flags | {_CUDA_GRAPHS: off})


def _is_bound() -> bool:
    """Whether something has confined this launcher to some of the host's cores."""
    return len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)


def too_few_cores(placement: Placement) -> tuple[str, ...]:
    cores = len(os.sched_getaffinity(0))
    if placement.visible:
        gpus = sum(map(len, placement.devices))
        needed, users = gpus * _CORES_PER_GPU, f"{gpus} GPU{'s' * (gpus > 1)}"
    else:
        needed = len(placement.devices)
        users = f"{needed} ranks"
    if cores >= needed:
        return ()
    text = (
        f"only {cores} CPU core{'s' * (cores > 1)} for {users}: fewer than {needed} slow the steps"
    )
    if _is_bound():
        text += "; lift the binding with mpirun --bind-to none, or srun --cpus-per-task"
    return (text,)


def prepare(
    site: Site, overrides: Overrides, script: tuple[str, ...] = (), *, timed: bool = False
) -> Job:
    """A job that is `timed` keeps the flags that it would have without a profile."""
    hardware = Hardware(
        members=site.members,
        index=site.cluster.index,
        gpus=site.inventory.gpus,
        environ=site.environ,
    )
    job = resolve(site.compose(overrides), hardware, script)
    config, environment = job.config, job.environment
    if "CUDA_VISIBLE_DEVICES" in config.env:
        raise UsageError(
            "env.CUDA_VISIBLE_DEVICES would bypass the check of the GPUs",
            remedy="set CUDA_VISIBLE_DEVICES in the environment of jaxrig itself",
        )
    if config.profile and job.platform == "gpu" and not timed:
        environment = _without_cuda_graphs(environment)
    fixed = _compile_cache(site, config, job.placement, environment.variable_values)
    notes = environment.notes
    if not site.gpus_absent:
        why = "jaxrig (the planned backend)"
        fixed["JAX_PLATFORMS"] = Setting(_platforms(environment, bool(job.gpus)), why)
        if _is_bound():
            notes += too_few_cores(job.placement)
    if job.gpus:
        fixed |= _visible_devices(job.gpus, site.environ.get("CUDA_VISIBLE_DEVICES", ""))
    environment = replace(environment, variables=environment.variables | fixed, notes=notes)
    return replace(job, environment=environment)
