"""Kubeflow's two kinds of JAX job. Each counts a pod as one JAX process, and here it is a host.

Its jobs for PyTorch set torchrun's variables instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxrig.cluster.launchers import LEFT_OVER, Cluster, integer, one_per_host, parse_address
from jaxrig.util.errors import UsageError


@dataclass(frozen=True)
class _Variables:
    source: str
    count: str
    index: str
    address: str  # a TrainJob's includes the port
    port: str


_TRAIN_JOB = _Variables(
    "Kubeflow's TrainJob",
    "JAX_NUM_PROCESSES",
    "JAX_PROCESS_ID",
    "JAX_COORDINATOR_ADDRESS",
    "JAX_COORDINATOR_PORT",
)
_JAX_JOB = _Variables(
    "Kubeflow's JAXJob", "NUM_PROCESSES", "PROCESS_ID", "COORDINATOR_ADDRESS", "COORDINATOR_PORT"
)


def _counts_several(environ: Mapping[str, str], names: _Variables) -> bool:
    return environ.get(names.count, "") not in ("", "0", "1")


def _coordinator(environ: Mapping[str, str], names: _Variables) -> tuple[str, int]:
    text, set_by = environ[names.address], names.address
    has_port = ":" in text.rpartition("]")[2]  # an IPv6 address has colons inside its brackets
    if environ.get(names.port) and not has_port:
        text, set_by = f"{text}:{environ[names.port]}", f"{names.address} and {names.port}"
    try:
        return parse_address(text)
    except UsageError:
        raise UsageError(
            f"the scheduler's coordinator is {text!r}, not a host and a port",
            set_by=set_by,
            remedy=LEFT_OVER,
        ) from None


def detect(environ: Mapping[str, str]) -> Cluster | None:
    for names in (_TRAIN_JOB, _JAX_JOB):
        placed = environ.get(names.index) and environ.get(names.address)
        if placed and _counts_several(environ, names):
            pods, pod = integer(environ, names.count), integer(environ, names.index)
            address, port = _coordinator(environ, names)
            return replace(one_per_host(names.source, pods, pod, address), port=port)
    return None


def left_alone(environ: Mapping[str, str]) -> str | None:
    """What hints at a larger job, where the variables are too few to join it."""
    for names in (_TRAIN_JOB, _JAX_JOB):
        missing = [name for name in (names.index, names.address) if not environ.get(name)]
        if names is _JAX_JOB and len(missing) == 2:  # NUM_PROCESSES alone may count anything
            continue
        if missing and _counts_several(environ, names):
            return f"{names.count}={environ[names.count]} is set, but not {' or '.join(missing)}"
    return None
