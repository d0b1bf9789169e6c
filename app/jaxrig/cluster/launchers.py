"""A launcher's place among the others, and what the schedulers' modules share."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxrig.util.errors import UsageError

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
RANK_VARIABLE = "JAXRIG_RANK"
LEFT_OVER = "if it is left over from another job, use launch.scheduler=none"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """A launcher is one `jaxrig` process. A scheduler may start several on a host."""

    source: str = "launch.nodes"
    launchers: int = 1
    index: int = 0
    hosts: int = 1
    host: str = "0"  # equal for the launchers of one host
    address: str | None = LOOPBACK  # of launcher 0; None where the scheduler does not tell
    port: int = DEFAULT_PORT
    job: str = ""
    gpus_granted: int | None = None  # on this host, by the scheduler
    gpus_per_task: bool = False  # whether the scheduler gives each task GPUs of its own


def one_per_host(source: str, hosts: int, index: int, address: str | None = None) -> Cluster:
    return Cluster(
        source=source, launchers=hosts, index=index, hosts=hosts, host=str(index), address=address
    )


def job_port(number: int) -> int:
    """An even port below the ephemeral range. JAX's coordinator takes the one after it."""
    return 20000 + 2 * (number % 4500)


def integer(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(name, "")
    if not (value.isascii() and value.isdigit() and len(value) < 20):
        raise UsageError(
            f"the scheduler's {name} is {value!r}, not a number",
            remedy=LEFT_OVER,
        )
    return int(value)


def host_count(environ: Mapping[str, str], tasks: int, tasks_here: str) -> int:
    """From the variable that holds the number of tasks on this host."""
    return math.ceil(tasks / max(integer(environ, tasks_here), 1))


def parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(
        r"(?:tcp://)?(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text.strip(), re.ASCII
    )
    if not match or not 0 < int(match[3] or DEFAULT_PORT) < 65535:
        raise UsageError(
            f"launch.coordinator={text} is not an address",
            remedy="write host:port, as in node0:29500 or [fd00::1]:29500",
        )
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
