"""What the hosts of a job must have in common."""

from collections.abc import Iterator
from typing import Any

from jaxrig.config import secrets
from jaxrig.job.resolve import Job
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
