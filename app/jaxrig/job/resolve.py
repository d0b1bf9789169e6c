"""The way from overrides to a job's config and environment.

    config.compose       the overrides, with the GPU's generation, to a typed Config
    job.describe         the workload's `Sizing`, which the later steps ask
    Sizing.download      the files that its sizes come from; nothing later needs the network
    without_autos        each `auto`, replaced by its choice
    settle               that, and the checked flags and variables

`run` and `plan` both come this way, so the program that is planned is the program that runs.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from jaxrig.config import layout, presets
from jaxrig.config.schema import Config
from jaxrig.config.sizing import ASSUMED_LAYER_PARAMETERS, Memory, Sizing, layer_sizes
from jaxrig.flags.check import Source
from jaxrig.flags.environment import Environment, layers, merge, own_memory_fraction, rule_facts
from jaxrig.hardware import nccl
from jaxrig.hardware.inventory import Shape, abilities
from jaxrig.job import rewrites
from jaxrig.util.errors import UsageError
from jaxrig.util.versions import untested_jax


def _with_accumulation(config: Config) -> Config:
    """`train.global_batch` as a number of microbatches."""
    train = config.train
    if train.global_batch is None:
        return config
    microbatch = layout.microbatch_rows(config)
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


def _laid_out(config: Config, shape: Shape, sizing: Sizing) -> Config:
    parallel = layout.fit(config, shape.devices, shape.per_host, sizing.misfit)
    config = replace(config, parallel=parallel)
    return config if sizing.kind == "script" else _with_accumulation(config)  # it has its own batch


def without_autos(
    config: Config, shape: Shape, sizing: Sizing, fraction: float | None = None
) -> Config:
    """`fraction` is the share of a GPU's memory that the user gives JAX, if they have set one."""
    device = Memory(shape.memory_bytes, fraction, nvlink=shape.nvlink and shape.hosts == 1)
    config = sizing.suited(sizing.complete(config), shape.devices)
    config = sizing.with_cp(
        config, shape.devices, device, partial(_laid_out, shape=shape, sizing=sizing)
    )
    return sizing.choose(_laid_out(config, shape, sizing), device)


def _layer_size(config: Config, sizing: Sizing) -> tuple[int, str]:
    """The parameters of one layer, and where that number came from."""
    if config.xla.layer_parameters is not None:
        return config.xla.layer_parameters, "xla.layer_parameters"
    if (count := sizing.layer_parameters(config)) is not None:
        return count, f"a layer of {sizing.name(config)}"
    return ASSUMED_LAYER_PARAMETERS, "an assumed 7B model; set xla.layer_parameters"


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


def settle(
    config: Config, shape: Shape, sizing: Sizing, environ: Mapping[str, str]
) -> tuple[Config, Environment]:
    """For real hardware or for planned."""
    fraction = own_memory_fraction({name: str(v) for name, v in config.env.items()}, environ)
    config = without_autos(config, shape, sizing, fraction)

    @cache  # and asked only by a preset that needs it: a user's workload is slow to answer
    def sizes() -> tuple[dict[str, int], str]:
        count, basis = _layer_size(config, sizing)
        return layer_sizes(config, count), basis

    facts = rule_facts(config, shape, sizing)
    environment = merge(layers(config, facts, sizes, environ))
    environment = _without_unsafe_ll128(config, shape, environment, environ)
    notes = (
        *environment.notes,
        *_notes(config),
        *sizing.notes(config),
        *sizing.memory_notes(config, shape.memory_bytes),
        *rewrites.notes(config, sizing),
        *presets.changes_since_tuning(config, shape, sizing.name(config)),
    )
    return config, replace(environment, notes=notes)
