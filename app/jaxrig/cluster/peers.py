"""Messages between the launchers of one job. Launcher 0 relays them; each is a line of JSON."""

import contextlib
import json
import socket
import threading
import time
from collections import defaultdict, deque
from typing import Any

from jaxrig.util.errors import UsageError

_BEAT_SECONDS = 1.0
_MAX_LINE_BYTES = 2**24


class HostLost(Exception):
    """Another launcher left, died or fell silent."""

    def __init__(self, text: str, code: int = 1) -> None:
        super().__init__(text)
        self.code = code


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.local_address = str(connection.getsockname()[0]).removeprefix("::ffff:")
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: dict[str, Any]) -> None:
        """A failure is left for the reader to notice."""
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any] | None:
        """None when the other end has closed, or does not speak this protocol."""
        try:
            message = json.loads(self._lines.readline(_MAX_LINE_BYTES))
        except (ValueError, ConnectionError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()


class Peers:
    """With no links, a job of one launcher: every exchange returns its own value."""

    def __init__(
        self, index: int, names: list[str], links: dict[int, Link], silence: float
    ) -> None:
        self.index, self.names, self._links, self._silence = index, names, links, silence
        self._changed = threading.Condition()
        self._values: dict[int, deque[Any]] = defaultdict(deque)
        self._notices: list[dict[str, Any]] = []
        self._gone: dict[int, HostLost] = {}
        self._readers = [
            threading.Thread(target=self._read, args=link, daemon=True) for link in links.items()
        ]
        for reader in self._readers:
            reader.start()
        if links:
            threading.Thread(target=self._beat, daemon=True).start()

    @property
    def local_address(self) -> str | None:
        """This host's address on the network that joins the launchers."""
        for link in self._links.values():
            return link.local_address
        return None

    @property
    def local_addresses(self) -> list[str]:
        """Launcher 0 may be reached at several."""
        return sorted({link.local_address for link in self._links.values()})

    def exchange(self, value: Any) -> list[Any]:
        """Every launcher's value, in order. All of them must call this, in the same sequence."""
        self._send({"kind": "value", "from": self.index, "value": value})
        others = [index for index in range(len(self.names)) if index != self.index]
        with self._changed:
            while missing := [index for index in others if not self._values[index]]:
                if any(index in self._gone for index in missing) or 0 in self._gone:
                    raise next(iter(self._gone.values()))
                self._changed.wait()
            values = {index: self._values[index].popleft() for index in others}
        return [values.get(index, value) for index in range(len(self.names))]

    def first(self, value: Any) -> Any:
        """Launcher 0's value."""
        return self.exchange(value if self.index == 0 else None)[0]

    def post(self, **notice: Any) -> None:
        self._send({"kind": "notice", "from": self.index, "notice": notice})

    def notices(self) -> list[dict[str, Any]]:
        with self._changed:
            notices, self._notices = self._notices, []
        return notices

    def lost(self) -> HostLost | None:
        with self._changed:
            return next(iter(self._gone.values()), None)

    def close(self, reason: str = "it finished", code: int = 1) -> None:
        text = f"{self.names[self.index]} left the job: {reason}"
        self._send({"kind": "gone", "from": self.index, "text": text, "code": code})
        # Closing with unread data resets the connection, and the others would lose our last words.
        deadline = time.monotonic() + 2
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.connection.shutdown(socket.SHUT_WR)
        for reader in self._readers:
            reader.join(max(deadline - time.monotonic(), 0))

    def _send(self, message: dict[str, Any], skip: int | None = None) -> None:
        for index, link in self._links.items():
            if index != skip and index not in self._gone:
                link.send(message)

    def _beat(self) -> None:
        while True:
            self._send({"kind": "beat"})
            time.sleep(_BEAT_SECONDS)

    def _read(self, index: int, link: Link) -> None:
        link.connection.settimeout(self._silence)
        how = "its connection closed"
        try:
            while index not in self._gone and (message := link.receive()):
                if message.get("kind") != "beat":
                    self._take(message, index)
        except OSError:
            how = f"no word from it for {self._silence:g} s (launch.host_seconds)"
        if index not in self._gone:
            text = f"lost {self.names[index]}: {how}"
            self._take({"kind": "gone", "from": index, "text": text, "code": 1}, index)
        with contextlib.suppress(OSError):
            link.connection.shutdown(socket.SHUT_WR)

    def _take(self, message: dict[str, Any], via: int) -> None:
        if self.index == 0:
            self._send(message, skip=via)
        with self._changed:
            if message["kind"] == "value":
                self._values[message["from"]].append(message["value"])
            elif message["kind"] == "notice":
                self._notices.append(message["notice"])
            else:
                self._gone.setdefault(message["from"], HostLost(message["text"], message["code"]))
            self._changed.notify_all()


def agree(peers: Peers, own: dict[str, str]) -> None:
    first, *others = peers.exchange(own)
    for name, theirs in zip(peers.names[1:], others, strict=True):
        differences = [
            f"{key} is {theirs.get(key, 'not set')} on {name}, "
            f"but {first.get(key, 'not set')} on {peers.names[0]}"
            for key in first | theirs
            if first.get(key) != theirs.get(key)
        ]
        if differences:
            raise UsageError(
                "\n  ".join(["the hosts differ, and would deadlock:", *differences[:10]]),
                remedy="start every host with the same image, overrides and environment",
            )
