"""torchrun, and the platforms that set its variables: Kubeflow, Volcano, Azure ML and others.

The same names mean different things. torchrun's RANK and WORLD_SIZE count processes. A Kubeflow
pod's RANK counts pods, while its WORLD_SIZE may count the processes that torchrun would start, so
there the variables that count nodes are read first.
"""

import socket
from collections.abc import Mapping
from dataclasses import replace

from jaxrig.cluster.launchers import (
    DEFAULT_PORT,
    Cluster,
    host_count,
    integer,
    job_port,
    one_per_host,
)
from jaxrig.util.errors import UsageError

RANK = "RANK"
SIZE = "WORLD_SIZE"
LOCAL_RANK = "LOCAL_RANK"
LOCAL_SIZE = "LOCAL_WORLD_SIZE"
RUN = "TORCHELASTIC_RUN_ID"  # only torchrun itself sets it
NODE = ("GROUP_RANK", "PET_NODE_RANK", "NODE_RANK")
NODES = ("PET_NNODES", "NNODES", "NUM_NODES")
ADDRESS = ("MASTER_ADDR", "PET_MASTER_ADDR")
PORT = ("MASTER_PORT", "PET_MASTER_PORT")
SOURCE = "torchrun's variables"


def _first_set(environ: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if environ.get(name)), None)


def master_port(environ: Mapping[str, str]) -> int:
    name = _first_set(environ, PORT)
    port = integer(environ, name) if name else DEFAULT_PORT
    if not 0 < port < 65535:
        raise UsageError(f"{name}={port} is not a port", remedy="use one like 29500")
    if RUN not in environ:
        return port
    other = job_port(port)  # torchrun's own store listens on the port that it names
    return other if abs(other - port) > 1 else other + 4


def _processes(environ: Mapping[str, str]) -> Cluster:
    """One jaxrig for each RANK."""
    size, rank = integer(environ, SIZE), integer(environ, RANK)
    if LOCAL_RANK not in environ:
        return one_per_host(SOURCE, size, rank)
    node = _first_set(environ, NODE)
    return Cluster(
        launchers=size,
        index=rank,
        # Without LOCAL_WORLD_SIZE this is a guess, until the launchers meet and compare hosts.
        hosts=host_count(environ, size, LOCAL_SIZE) if LOCAL_SIZE in environ else size,
        host=environ[node] if node else socket.gethostname(),
    )


def _launchers(environ: Mapping[str, str]) -> Cluster | None:
    has_rank = bool(environ.get(RANK) and environ.get(SIZE))
    if has_rank and LOCAL_RANK in environ:
        return _processes(environ)
    node, nodes = _first_set(environ, NODE), _first_set(environ, NODES)
    if node and nodes:
        return one_per_host(SOURCE, integer(environ, nodes), integer(environ, node))
    if node and SIZE in environ and LOCAL_SIZE in environ:
        hosts = host_count(environ, integer(environ, SIZE), LOCAL_SIZE)
        return one_per_host(SOURCE, hosts, integer(environ, node))
    return _processes(environ) if has_rank else None


def detect(environ: Mapping[str, str]) -> Cluster | None:
    cluster = _launchers(environ)
    if cluster is None or cluster.launchers == 1:  # many images set RANK=0 and WORLD_SIZE=1
        return None
    address = _first_set(environ, ADDRESS)
    return replace(
        cluster,
        source=SOURCE,
        address=environ[address] if address else None,
        port=master_port(environ),
    )


def detect_itself(environ: Mapping[str, str]) -> Cluster | None:
    """torchrun proper, which srun or mpirun may have started."""
    return detect(environ) if RUN in environ else None


def left_alone(environ: Mapping[str, str]) -> str | None:
    """What hints at a larger job, where the variables are too few to join it."""
    for name in (SIZE, *NODES):
        if environ.get(name, "") not in ("", "0", "1"):
            return f"{name}={environ[name]} is set, but not which of them this host is"
    return None
