"""Where node 0 listens. Its ports have no authentication, so on as few interfaces as will do.

The coordinator's address is the host's own unless NAT or a container's published port stands
between. A name may also mislead: Debian resolves a host's own name to 127.0.1.1, which no other
host can reach. In those cases only the others' calls tell the right interface.
"""

import contextlib
import ipaddress
import socket

from jaxrig.cluster.launchers import LOOPBACK
from jaxrig.errors import UsageError

_ALL_IPV4, _ALL = "0.0.0.0", "::"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=1024, dualstack_ipv6=host == _ALL
    )


def free_port(host: str, preferred: int = 0) -> int:
    for port in (preferred, 0):
        with contextlib.suppress(OSError), listen(host, port) as probe:
            return int(probe.getsockname()[1])
    raise UsageError(f"cannot listen on {host}", remedy="check launch.coordinator")


def everywhere() -> str:
    return _ALL if socket.has_dualstack_ipv6() else _ALL_IPV4


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _own(name: str) -> list[str]:
    """Those of a name's addresses that this host has."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # a pod's name may resolve only later
        return []
    own = []
    for address in dict.fromkeys(str(entry[4][0]) for entry in found):
        if address not in (_ALL_IPV4, _ALL):
            with contextlib.suppress(OSError), listen(address, 0):
                own.append(address)
    return own


def to_listen_at(name: str, hosts: int) -> list[str]:
    """For the launchers' meeting. Empty where this host cannot tell how the others reach it."""
    if name == "localhost":
        return [LOOPBACK]
    own = _own(name)
    is_literal = own == [name]
    if is_literal or hosts == 1 or not all(map(is_loopback, own)):
        return own
    return []


def bind_host(address: str) -> str:
    """For JAX's coordinator, which takes one address: this one if it is the host's own, or all."""
    return address if _own(address) == [address] else everywhere()
