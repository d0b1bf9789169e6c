"""How the launchers of a job find each other, in whatever order they start.

Node 0's ports have no authentication, so it listens on as few interfaces as will do.

The coordinator's address is the host's own unless NAT or a container's published port stands
between. A name may also mislead: Debian resolves a host's own name to 127.0.1.1, which no other
host can reach. In those cases only the others' calls tell the right interface.
"""

import contextlib
import errno
import ipaddress
import os
import queue
import socket
import threading
import time
from typing import Any

from jaxrig.cluster.launchers import LOOPBACK, Cluster, join_address
from jaxrig.cluster.peers import Link, Peers
from jaxrig.config.schema import LaunchConfig
from jaxrig.util.errors import UsageError, say

_ALL_IPV4, _ALL = "0.0.0.0", "::"
_RETRY_SECONDS = 0.2
_HELLO_SECONDS = 5.0
_IF_ABSENT = "start it, check the address and the firewall, or raise launch.join_seconds"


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


def _label(cluster: Cluster, index: int) -> str:
    return f"{'node' if cluster.launchers == cluster.hosts else 'task'} {index}"


class _Meeting:
    def __init__(self, cluster: Cluster, launch: LaunchConfig) -> None:
        assert cluster.address is not None
        self.cluster, self.launch, self.address = cluster, launch, cluster.address
        self.where = join_address(self.address, cluster.port)
        self.deadline = time.monotonic() + launch.join_seconds
        self.name = f"{_label(cluster, cluster.index)} ({socket.gethostname()})"
        self.hello = {
            "jaxrig": os.urandom(8).hex(),
            "job": cluster.job,
            "index": cluster.index,
            "launchers": cluster.launchers,
            "name": self.name,
        }
        self.arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.complete = False

    def _call(self) -> tuple[Link, dict[str, Any] | None]:
        """Say hello to whoever listens at the coordinator's address, and wait for the answer."""
        while True:
            try:
                connection = socket.create_connection((self.address, self.cluster.port), 2)
                break
            except OSError as error:
                if time.monotonic() > self.deadline:
                    raise UsageError(
                        f"{_label(self.cluster, 0)} never came: {self.where} did not answer in "
                        f"{self.launch.join_seconds:g} s ({error.strerror or error})",
                        remedy=_IF_ABSENT,
                    ) from None
                time.sleep(_RETRY_SECONDS)
        link = Link(connection)
        link.send(self.hello)
        patience = self.launch.join_seconds if self.cluster.index else 0
        connection.settimeout(patience + _HELLO_SECONDS)
        try:
            return link, link.receive()
        except OSError:
            return link, None

    def attend(self) -> Peers:
        link, answer = self._call()
        if answer and "refused" in answer:
            raise UsageError(answer["refused"])
        if not answer or "names" not in answer:
            raise UsageError(
                f"{self.where} is in use, but no jaxrig answered there",
                remedy="see whether node 0 failed; else choose another port in launch.coordinator",
            )
        return Peers(self.cluster.index, answer["names"], {0: link}, self.launch.host_seconds)

    def _look_for_twin(self) -> None:
        """If the address leads to another node 0, that one refuses us, and we must say so."""
        with contextlib.suppress(UsageError):
            if (answer := self._call()[1]) and "refused" in answer:
                self.arrivals.put(UsageError(answer["refused"]))

    def _greet(self, connection: socket.socket) -> None:
        link = Link(connection)
        hello = None
        with contextlib.suppress(OSError):
            connection.settimeout(_HELLO_SECONDS)
            hello = link.receive()
        if not hello or hello.keys() != self.hello.keys() or hello == self.hello:
            link.close()  # a health probe, or our own call
        elif hello["job"] != self.cluster.job:
            remedy = "choose another port with launch.coordinator"
            link.send({"refused": str(UsageError(f"another job uses {self.where}", remedy=remedy))})
        elif self.complete:
            link.send({"refused": str(self._twins(hello, "a host of the running job"))})
        else:
            self.arrivals.put((hello, link))

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = listener.accept()[0]
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _twins(self, hello: dict[str, Any], other: str) -> UsageError:
        return UsageError(
            f"two hosts have launch.node_rank={hello['index']}: {hello['name']} and {other}",
            remedy=f"give each host its own number from 0 to {self.cluster.launchers - 1}",
        )

    def _gather(self, names: dict[int, str], links: list[tuple[int, Link]]) -> None:
        while len(names) < self.cluster.launchers:
            try:
                arrival = self.arrivals.get(timeout=max(self.deadline - time.monotonic(), 0))
            except queue.Empty:
                absent = sorted(set(range(self.cluster.launchers)) - names.keys())
                raise UsageError(
                    f"{', '.join(_label(self.cluster, index) for index in absent)} never came to "
                    f"{self.where} in {self.launch.join_seconds:g} s",
                    remedy=_IF_ABSENT,
                ) from None
            if isinstance(arrival, UsageError):
                raise arrival
            hello, link = arrival
            links.append((hello["index"], link))
            if hello["launchers"] != self.cluster.launchers:
                raise UsageError(
                    f"{hello['name']} has launch.nodes={hello['launchers']}, "
                    f"and {self.name} has {self.cluster.launchers}",
                    remedy="give every host the same launch.nodes",
                )
            if hello["index"] in names:
                raise self._twins(hello, names[hello["index"]])
            names[hello["index"]] = hello["name"]

    def _listen(self, hosts: list[str]) -> list[socket.socket]:
        listeners = [listen(host, self.cluster.port) for host in hosts]
        for listener in listeners:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        return listeners

    def _narrow(self, listener: socket.socket, reached_at: list[str]) -> None:
        """From all interfaces to those by which the others have come."""
        with contextlib.suppress(OSError):  # only a latecomer needs the new listeners
            listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
            listener.close()
            self._listen(reached_at)

    def host(self) -> Peers:
        own = to_listen_at(self.address, self.cluster.hosts)
        try:
            # They stay open, so that a latecomer is told why it is refused.
            listeners = self._listen(own or [everywhere()])
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return self.attend()  # whoever has the port will say why we cannot
            raise UsageError(
                f"cannot listen on {self.where}: {error.strerror}",
                remedy="check launch.coordinator",
            ) from None
        threading.Thread(target=self._look_for_twin, daemon=True).start()
        names = {0: self.name}
        links: list[tuple[int, Link]] = []
        try:
            self._gather(names, links)
        except UsageError as error:
            for _, link in links:
                link.send({"refused": str(error)})
            raise
        self.complete = True
        while not self.arrivals.empty():
            if isinstance(late := self.arrivals.get(), tuple):
                late[1].send({"refused": str(self._twins(late[0], "a host of the running job"))})
        ordered = [names[index] for index in sorted(names)]
        if not own:
            self._narrow(listeners[0], sorted({link.local_address for _, link in links}))
        for _, link in links:
            link.send({"names": ordered})
        return Peers(0, ordered, dict(links), self.launch.host_seconds)


def alone() -> Peers:
    return Peers(0, [socket.gethostname()], {}, 0)


def meet(cluster: Cluster, launch: LaunchConfig) -> Peers:
    if cluster.launchers == 1:
        return alone()
    meeting = _Meeting(cluster, launch)
    if cluster.source == "launch.nodes" or cluster.index == 0:
        say(f"{meeting.name}: waiting for all {cluster.launchers} to meet at {meeting.where}")
    return meeting.attend() if cluster.index else meeting.host()


def coordinator_address(address: str, peers: Peers) -> str:
    """Where this launcher's ranks find JAX's coordinator. Rank 0 listens at launcher 0's answer.

    That is the address at which the others' calls arrived, which behind NAT is not the one that
    they called. A launcher that came by loopback is on the same host, and takes it too.
    """
    arrivals = peers.local_addresses
    from_afar = [each for each in arrivals if not is_loopback(each)]
    candidates = from_afar or arrivals
    only = peers.first(candidates[0] if len(candidates) == 1 else None)
    if only and (peers.index == 0 or not from_afar):
        return str(only)
    return address
