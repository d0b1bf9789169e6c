"""The one way from a config to a job, for `run`, `plan`, `bench` and `tune` alike.

`resolve` is that way, in order. The hardware may be real or planned, so the program that is planned
is the program that runs. What only a real host needs is added afterwards, in job/prepare.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from jaxrig.cluster.placement import Member, Placement, place
from jaxrig.config import layout, presets
from jaxrig.config.layout import Devices
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Description, Sizing, layer_sizes
from jaxrig.flags.check import Source
from jaxrig.flags.environment import Environment, layers, merge, own_memory_fraction
from jaxrig.hardware import catalog, nccl
from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import Gpu, Shape, abilities, joined_by_nvlink
from jaxrig.job import describe, mode, rewrites
from jaxrig.util.errors import UsageError
from jaxrig.util.versions import untested_jax

_ASSUMED_LAYER_PARAMETERS = 200_000_000  # one layer of a 7B model


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a job may use."""

    members: tuple[Member, ...]  # its launchers
    index: int = 0  # of this one
    gpus: tuple[Gpu, ...] = ()  # those that this one sees
    environ: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config  # with every auto settled
    script: tuple[str, ...]  # empty: the config's workload
    choice: mode.Choice  # how launch.mode came about
    placement: Placement
    gpus: tuple[Gpu, ...]  # those of placement.visible
    shape: Shape
    sizing: Sizing
    description: Description
    facts: dict[str, Any]  # what the `when` of a rule can ask about
    environment: Environment  # for the ranks, over `environ`
    environ: Mapping[str, str]

    @property
    def platform(self) -> str:
        return self.facts["platform"]

    @property
    def capability(self) -> tuple[int, int] | None:
        return self.gpus[0].capability if self.gpus else None

    @property
    def gpu(self) -> GpuModel | None:
        """The catalog's entry for its GPUs, if there is one."""
        key = catalog.identify(self.shape.gpu_name or "")
        return catalog.CATALOG[key] if key else None

    @property
    def builtin(self) -> bool:
        """Whether it trains the built-in model, or a subclass of it."""
        return self.sizing.kind == "builtin"


def _placement(config: Config, hardware: Hardware, choice: mode.Choice) -> Placement:
    launch = config.launch
    if launch.processes is None and config.gpu.name == "cpu":
        launch = replace(launch, processes=choice.cpu_devices)
    elif launch.processes is None and not hardware.gpus:  # a generation that this host lacks
        launch = replace(launch, processes=config.target.per_host)
    return place(hardware.members, hardware.index, launch)


def _shape(placement: Placement, gpus: tuple[Gpu, ...]) -> Shape:
    shape = Shape(hosts=placement.hosts, per_host=placement.per_host)
    if not gpus:
        return shape
    nvlink = len(gpus) == placement.per_host and joined_by_nvlink(gpus)
    return replace(shape, nvlink=nvlink, gpu_name=gpus[0].name, memory_bytes=gpus[0].memory_bytes)


def _devices(
    config: Config, shape: Shape, gpus: tuple[Gpu, ...], environ: Mapping[str, str]
) -> Devices:
    given = {name: str(value) for name, value in config.env.items()}
    return Devices(
        count=shape.devices,
        per_host=shape.per_host,
        bytes=shape.memory_bytes,
        fraction=own_memory_fraction(given, environ),
        nvlink=shape.nvlink and shape.hosts == 1,
        capability=gpus[0].capability if gpus else None,
    )


def _check_fp8(generation: str, group: str, instead: str) -> None:
    if generation != "cpu" and "fp8" not in abilities(generation).matmul_units:
        raise UsageError(
            f"{group}=fp8 needs FP8 matmul units, which came with Ada, and this is {generation}",
            remedy=f"use {group}={instead}",
        )


def _facts(
    config: Config, shape: Shape, sizing: Sizing, description: Description
) -> dict[str, Any]:
    return {
        "platform": "cpu" if config.gpu.name == "cpu" else "gpu",
        "generation": config.gpu.name,
        "hosts": "one" if shape.hosts == 1 else "many",
        "devices": "one" if shape.devices == 1 else "many",
        "nvlink": shape.nvlink,
        "precision": config.precision.name,
        "matmul": config.precision.matmuls,
        "workload": sizing.kind,
        **dict.fromkeys(("unrolled", "tight", "fits"), False),
        **description.facts,
        **{axis: size > 1 for axis, size in layout.axis_sizes(config.parallel).items()},
    }


def _layer_size(config: Config, sizing: Sizing, description: Description) -> tuple[int, str]:
    """The parameters of one layer, and where that number came from."""
    if config.xla.layer_parameters is not None:
        return config.xla.layer_parameters, "xla.layer_parameters"
    count = description.layer_parameters
    if count is None and sizing.kind == "custom":
        count = describe.ask_layer_parameters(config)
    if rewrites.splits(config, sizing):
        return _ASSUMED_LAYER_PARAMETERS, "a 7B model, and in the step for the script's own layers"
    if count is None:
        return _ASSUMED_LAYER_PARAMETERS, "an assumed 7B model; set xla.layer_parameters"
    return count, f"a layer of {description.name}"


def _off_nvlink(shape: Shape, environment: Environment, environ: Mapping[str, str]) -> str | None:
    """Why the traffic between a host's GPUs may not go over NVLink."""
    if off := nccl.peer_to_peer_off(environment.variable_values, environ):
        return f"with {off}"
    if shape.gpu_name is not None and shape.devices > 1 and not shape.nvlink:
        return "on GPUs not known to be joined by NVLink"
    return None


def _without_unsafe_ll128(
    config: Config, shape: Shape, environment: Environment, environ: Mapping[str, str]
) -> Environment:
    """An option's NCCL_PROTO goes, an inherited one is refused, and only a typed one stays."""
    if not nccl.forces_ll128(environment.variable_values):
        return environment
    variables = dict(environment.variables)
    setting, where = variables[nccl.PROTOCOLS], _off_nvlink(shape, environment, environ)
    from_option = setting.source in (Source.NCCL_OPTION, Source.XLA_OPTION)
    if from_option and shape.hosts > 1:  # a cluster's own setting knows its network; ours does not
        where = where or "between hosts"
    if where is None:
        return environment
    danger = f"NCCL_PROTO forces LL128, which can corrupt data {where}"
    if setting.source == Source.ENVIRONMENT:
        raise UsageError(
            danger,
            set_by=setting.origin,
            remedy="unset NCCL_PROTO: NCCL then uses LL128 wherever it is safe",
        )
    notes = [danger]
    if from_option:
        del variables[nccl.PROTOCOLS]
        notes = [f"NCCL_PROTO of {setting.origin} is left out: LL128 can corrupt data {where}"]
    if setting.source == Source.NCCL_OPTION and "auto" in config.nccl.options:
        notes = []  # nobody asked for it, so there is nothing to tell
    return replace(environment, variables=variables, notes=(*environment.notes, *notes))


def _notes(config: Config) -> list[str]:
    notes = []
    generation, precision = config.gpu.name, config.precision.name
    if generation != "cpu" and precision not in abilities(generation).matmul_units:
        notes.append(
            f"{generation} has no {precision} units: precision={precision} is emulated, and slow"
        )
    if untested := untested_jax():
        notes.append(untested)
    return notes


def resolve(config: Config, hardware: Hardware, script: tuple[str, ...] = ()) -> Job:
    environ = hardware.environ
    choice = mode.choose(config, script, len(hardware.members), environ)
    config = replace(config, launch=replace(config.launch, mode=choice.mode))

    placement = _placement(config, hardware, choice)
    by_uuid = {gpu.uuid: gpu for gpu in hardware.gpus}
    gpus = tuple(by_uuid[uuid] for uuid in placement.visible)
    shape = _shape(placement, gpus)

    if config.precision.matmuls == "fp8" and not script:  # precision= never changes a script
        _check_fp8(config.gpu.name, "precision", "auto")
    if config.rewrite.fp8:
        _check_fp8(config.gpu.name, "rewrite", "fast")
    sizing = describe.sizing_of(config, bool(script))
    config = sizing.settle(config, _devices(config, shape, gpus, environ))
    description = sizing.describe(config, shape.memory_bytes)

    @cache  # and asked only by a preset that needs it: a user's workload is slow to answer
    def sizes() -> tuple[dict[str, int], str]:
        count, basis = _layer_size(config, sizing, description)
        return layer_sizes(config, count), basis

    facts = _facts(config, shape, sizing, description)
    environment = merge(layers(config, facts, sizes, environ))
    environment = _without_unsafe_ll128(config, shape, environment, environ)
    notes = (
        *environment.notes,
        *_notes(config),
        *description.notes,
        *rewrites.notes(config, sizing),
        *presets.changes_since_tuning(config, shape, description.name),
    )
    return Job(
        config=config,
        script=script,
        choice=choice,
        placement=placement,
        gpus=gpus,
        shape=shape,
        sizing=sizing,
        description=description,
        facts=facts,
        environment=replace(environment, notes=notes),
        environ=environ,
    )
