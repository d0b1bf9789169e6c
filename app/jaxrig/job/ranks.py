"""What each rank of a job is told, and what the hosts of a job must have in common."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrig.cluster.launchers import LOOPBACK, RANK_VARIABLE
from jaxrig.cluster.rendezvous import bind_host
from jaxrig.config import secrets
from jaxrig.flags.check import Source
from jaxrig.job import rewrites
from jaxrig.job.prepare import CACHE_SWITCH
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.rank.script_environ import FRACTIONS, GPUS
from jaxrig.rank.spec import RankSpec
from jaxrig.util.versions import versions

# What may rightly differ from host to host.
_PER_HOST = (
    "run_dir",
    "launch.node_rank",
    "launch.coordinator",
    "launch.output",
    "env.",
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "JAX_COMPILATION_CACHE_DIR",
    "NCCL_DEBUG",
    "NCCL_HOSTID",
    "NCCL_IB_HCA",
    "NCCL_SOCKET_IFNAME",
    "NCCL_TOPO_",
)


def _flat(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def fingerprint(job: Job, task: str) -> dict[str, str]:
    config = {
        key: value for key, value in job.config.settings().items() if key not in ("xla", "nccl")
    }
    facts = {
        "the GPU model": job.shape.gpu_name,
        "the command": " ".join(secrets.masked_words(job.script)) or task,
        **{f"the version of {name}": version for name, version in versions().items()},
        **job.environment.flag_values,
        **job.environment.variable_values,
        **dict(_flat(config)),
    }
    return {key: str(value) for key, value in facts.items() if not key.startswith(_PER_HOST)}


_PREEMPTION = "JAX_ENABLE_PREEMPTION_SERVICE"
# Scripts split their data by these: the rank, the number of ranks, and both within a host.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# A scheduler has set these for the launcher, so all its ranks would inherit the same.
_SCHEDULERS = (
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
    ("SLURM_PROCID", "SLURM_NPROCS"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    ("PROCESS_ID", "NUM_PROCESSES"),
)


def _cpus(job: Job, devices: tuple[int, ...]) -> tuple[int, ...]:
    """The allowed CPUs near a rank's GPUs. Empty leaves the rank unbound."""
    if not (job.gpus and job.config.launch.bind_cpus):
        return ()
    near = {cpu for device in devices for cpu in job.gpus[device].cpus}
    return tuple(sorted(near & os.sched_getaffinity(0)))


def as_only_rank(job: Job) -> RankSpec:
    """What follows from the job alone. A planned script, which joins nobody, needs no more."""
    flags = job.environment.flags
    settings = flags | job.environment.variables
    return RankSpec(
        rank=0,
        processes=1,
        platform="cpu",
        local_devices=tuple(range(job.shape.devices)),
        devices=job.shape.devices,
        coordinator=("", 0),
        bind="",
        own_address="",
        cpus=(),
        join_seconds=job.config.launch.join_seconds,
        run_dir="",
        task="",
        script=job.script,
        config=None,
        origins={name: setting.origin for name, setting in flags.items()},
        pinned={
            name: setting.value or ""
            for name, setting in settings.items()
            if setting.source == Source.COMMAND_LINE
        },
        users_own=tuple(name for name in settings if settings[name].source == Source.ENVIRONMENT),
        automatic=job.choice.automatic,
    )


def rank_specs(site: Site, job: Job, task: str, run_dir: Path, port: int) -> list[RankSpec]:
    address = site.cluster.address if site.cluster.launchers > 1 else LOOPBACK
    assert address is not None
    placement, variables, shared = job.placement, job.environment.variable_values, as_only_rank(job)
    if GPUS in site.environ:
        shared = replace(shared, users_own=(*shared.users_own, GPUS))
    shared = replace(
        shared,
        processes=placement.processes,
        platform=job.platform,
        coordinator=(address, port),
        bind=bind_host(address),
        own_address=site.peers.local_address or LOOPBACK,
        run_dir=str(run_dir),
        task=task,
        config=job.config if task else None,
        local_processes=placement.processes // placement.hosts,
        compare_cache_keys=placement.processes > 1 and variables.get(CACHE_SWITCH) != "false",
        preemption_on_request=not task and _PREEMPTION not in variables,
        profile=not task and job.config.profile,
        rewrite=rewrites.settings(job.config, job.sizing, job.capability, job.environment),
    )
    return [
        replace(shared, rank=rank, local_devices=devices, cpus=_cpus(job, devices))
        for rank, devices in enumerate(placement.devices, placement.first_rank)
    ]


def identity(spec: RankSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables that tell a script its place in the job."""
    host, local_rank = divmod(spec.rank, spec.local_processes)
    values = [str(n) for n in (spec.rank, spec.processes, local_rank, spec.local_processes)]
    families: list[tuple[str, ...]] = [
        _TORCHRUN,
        (RANK_VARIABLE, "JAXRIG_PROCESSES", "JAXRIG_LOCAL_RANK"),
        *(names for names in _SCHEDULERS if names[0] in inherited),
    ]
    variables = {"GROUP_RANK": str(host)}
    for names in families:
        variables.update(zip(names, values, strict=False))
    return variables


def rank_environ(site: Site, job: Job, spec: RankSpec, restart: int) -> dict[str, str]:
    environ = job.environment.applied_to(site.environ)
    # gRPC would send the coordinator's traffic to a proxy. The script's downloads still use it.
    direct = environ.get("no_grpc_proxy") or environ.get("no_proxy")
    environ["no_grpc_proxy"] = ",".join(filter(None, [direct, spec.coordinator[0]]))
    # With this service on, JAX swallows SIGTERM. Only a loop that saves on it wants that; for a
    # script, rank/ending.py finds out.
    saves = not job.script and job.config.checkpoint.dir is not None
    environ.setdefault(_PREEMPTION, str(saves).lower())
    new, old = FRACTIONS
    if job.script and old in site.environ and new not in site.environ and new in environ:
        environ[old] = environ.pop(new)  # the script may read it as its user has spelled it
    environ |= identity(spec, environ)
    return environ | {
        "PYTHONUNBUFFERED": "1",
        "JAXRIG_RUN_DIR": spec.run_dir,
        "JAXRIG_RESTART": str(restart),
    }
