"""A launcher's place among the others, and the address at which they meet."""

import re
from dataclasses import dataclass

from jaxrig.util.errors import UsageError

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
RANK_VARIABLE = "JAXRIG_RANK"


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
