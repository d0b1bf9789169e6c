"""A site and overrides in; the config and environment of one job out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxrig.cluster.placement import Placement, place
from jaxrig.config.overrides import Overrides
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.flags.check import Setting
from jaxrig.flags.environment import Environment
from jaxrig.hardware.inventory import Gpu, Shape, joined_by_nvlink
from jaxrig.job import cautions, mode
from jaxrig.job.describe import describe
from jaxrig.job.resolve import settle
from jaxrig.job.site import Site
from jaxrig.util import paths
from jaxrig.util.errors import UsageError

CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
CACHE_SWITCH = "JAX_ENABLE_COMPILATION_CACHE"
_CUDA_GRAPHS = "xla_gpu_enable_command_buffer"


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config  # with every auto settled
    shape: Shape
    placement: Placement
    gpus: tuple[Gpu, ...]  # those of placement.visible
    environment: Environment
    script: tuple[str, ...]  # empty: the config's workload
    sizing: Sizing = field(default_factory=Sizing)
    choice: mode.Choice = field(default_factory=mode.Choice)  # how launch.mode came about

    @property
    def platform(self) -> str:
        return "cpu" if self.config.gpu.name == "cpu" else "gpu"

    @property
    def builtin(self) -> bool:
        """Whether it trains the built-in model, or a subclass of it."""
        return self.sizing.kind == "builtin"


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


def prepare(
    site: Site, overrides: Overrides, script: tuple[str, ...] = (), *, timed: bool = False
) -> Job:
    """A job that is `timed` keeps the flags that it would have without a profile."""
    config = site.compose(overrides)
    choice = mode.choose(config, overrides, script, len(site.members), site.environ)
    config = choice.applied_to(config)
    launch = config.launch
    if site.generation == "cpu" and launch.processes is None:
        launch = replace(launch, processes=choice.cpu_devices)
    if site.gpus_absent and launch.processes is None:
        launch = replace(launch, processes=config.target.per_host)
    placement = place(site.members, site.cluster.index, launch)
    by_uuid = {gpu.uuid: gpu for gpu in site.inventory.gpus}
    gpus = tuple(by_uuid[uuid] for uuid in placement.visible)
    shape = Shape(
        hosts=placement.hosts,
        per_host=placement.per_host,
        nvlink=len(gpus) == placement.per_host and joined_by_nvlink(gpus),
        gpu_name=gpus[0].name if gpus else None,
        memory_bytes=gpus[0].memory_bytes if gpus else None,
    )
    sizing = describe(config, overrides, bool(script))
    sizing.download(config)
    config, environment = settle(config, shape, sizing, site.environ)
    if "CUDA_VISIBLE_DEVICES" in config.env:
        raise UsageError(
            "env.CUDA_VISIBLE_DEVICES would bypass the check of the GPUs",
            remedy="set CUDA_VISIBLE_DEVICES in the environment of jaxrig itself",
        )
    if config.profile and config.gpu.name != "cpu" and not timed:
        environment = _without_cuda_graphs(environment)
    fixed = _compile_cache(site, config, placement, environment.variable_values)
    if not site.gpus_absent:
        why = "jaxrig (the planned backend)"
        fixed["JAX_PLATFORMS"] = Setting(_platforms(environment, bool(gpus)), why)
    if gpus:
        fixed |= _visible_devices(gpus, site.environ.get("CUDA_VISIBLE_DEVICES", ""))
    notes = [*environment.notes]
    if script:
        notes += cautions.unused_by_script(overrides)
    if cautions.is_bound() and not site.gpus_absent:
        notes += cautions.too_few_cores(placement)
    environment = replace(environment, variables=environment.variables | fixed, notes=tuple(notes))
    return Job(
        config=config,
        shape=shape,
        placement=placement,
        gpus=gpus,
        environment=environment,
        script=script,
        sizing=sizing,
        choice=choice,
    )
