"""One rank as the launcher sees it: its process, its output and what it has reported."""

import contextlib
import ctypes
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from jaxrig.launch.failure import Failure
from jaxrig.rank.channel import Event, Reports
from jaxrig.rank.spec import RankSpec
from jaxrig.util.errors import last_error, of_signal

CHUNK_BYTES = 2**16
_TAIL_BYTES = 2**16
_TAIL_LINES = 40
_NOTICING_SECONDS = 0.5  # the others may raise on an abort before the launcher sees it
_PEER_DIED = b"Terminating process because the JAX distributed service detected fatal errors"
_PROMPT_SECONDS = 0.1
_MFD_CLOEXEC = 1
# On GPUs, JAX ends the coordinator while its own client still watches it, and XLA warns of that at
# the end of every good run. A rank that really is lost is reported by the launcher.
_LOST_COORDINATOR = re.compile(
    rb"^W\d{4} .*\] Watch\w+Async failed .*\n"
    rb"(?:Additional GRPC error .*\n:.*\n)?"
    rb"(?:=== Source Location Trace.*\n(?:\S+:\d+\n)*\n?)?",
    re.MULTILINE,
)
# It signals process groups by number, so it takes nothing but a number above 1: to `kill`, -1
# means every process, and -0 its own group.
_GUARDIAN = """
set --
while read -r pid; do
    case $pid in ""|1|0*|*[!0-9]*) ;; *) set -- "$@" "-$pid" ;; esac
done
[ $# = 0 ] || kill -s KILL -- "$@"
"""


def _file_in_memory() -> BinaryIO:
    """Through libc, because conda's Pythons are built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"spec", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


class Relay:
    """Copies one stream of a rank to the terminal, line by line behind a prefix."""

    def __init__(self, prefix: bytes, target: BinaryIO | None) -> None:
        self.prefix, self.target, self.pending = prefix, target, b""
        self._prompted = 0  # bytes of `pending` that have been shown already
        self._fed = 0.0

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes. Empty data ends the stream."""
        text, self._fed = self.pending + data, time.monotonic()
        # A carriage return ends a line too, unless a line feed may still follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, len(text) - 1)) + 1
        if not data or len(text) - end > CHUNK_BYTES:
            end = len(text)
        lines, self.pending = text[:end], text[end:]
        lines = _LOST_COORDINATOR.sub(b"", lines)
        if lines:
            self._show(lines if lines.endswith((b"\n", b"\r")) else lines + b"\n")
            self._prompted = 0
        return lines

    def show_prompt(self) -> None:
        """Show an unfinished line after which the rank has fallen silent."""
        if len(self.pending) > self._prompted and time.monotonic() - self._fed > _PROMPT_SECONDS:
            self._show(self.pending)
            self._prompted = len(self.pending)

    def _show(self, text: bytes) -> None:
        if not self.target:
            return
        start = b"" if self._prompted else self.prefix
        body, last = text[self._prompted : -1], text[self._prompted :][-1:]
        body = body.replace(b"\n", b"\n" + self.prefix)
        if b"\r" in body:  # a progress bar redraws its line, prefix and all
            body = re.sub(rb"\r(?!\n|\Z)", b"\r" + self.prefix, body)
        try:
            self.target.write(start + body + last)
            self.target.flush()
        except OSError:  # `jaxrig ... | head` must not end the job
            self.target = None


class Rank:
    def __init__(
        self, spec: RankSpec, environ: Mapping[str, str], echo: bool, guardian: "Guardian"
    ) -> None:
        self.number, self.processes, self.echo = spec.rank, spec.processes, echo
        self.log = Path(spec.run_dir, f"rank-{spec.rank}.log")
        self.tail = b""
        self.reports: Reports = {}
        self.progressed = time.monotonic()
        self.code: int | None = None
        self._events = b""
        self._log = self.log.open("ab", buffering=0)
        events, their_events = os.pipe()
        their_go, go = os.pipe()
        with _file_in_memory() as source:
            pickle.dump(spec, source)
            source.seek(0)
            shared = (source.fileno(), their_events, their_go)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxrig.rank.main", *map(str, shared)],
                env=environ,
                stdin=None if spec.processes == 1 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=shared,
                start_new_session=True,  # one signal then reaches the rank's own children too
            )
        guardian.guard(self.process.pid)
        os.write(go, b"!")  # only now may the rank begin: it cannot outlive the launcher
        for descriptor in (their_events, their_go, go):
            os.close(descriptor)
        assert self.process.stdout and self.process.stderr
        prefix = f"[rank {spec.rank}] ".encode()
        self.events = events
        self.relays = {
            self.process.stdout.fileno(): Relay(prefix, sys.stdout.buffer if echo else None),
            self.process.stderr.fileno(): Relay(prefix, sys.stderr.buffer if echo else None),
        }

    def read(self, descriptor: int, on_event: Callable[["Rank", Event], None]) -> bool:
        """Take what is waiting on one of the rank's pipes. False at its end."""
        data = os.read(descriptor, CHUNK_BYTES)
        if descriptor == self.events:
            *lines, self._events = (self._events + data).split(b"\n")
            for event in map(json.loads, lines):
                self.reports[event["event"]] = event
                if event.get("moved", True):
                    self.progressed = time.monotonic()
                if event["event"] == "failed":
                    self._write_log(event["details"].encode(errors="backslashreplace"))
                on_event(self, event)
        else:
            text = self.relays[descriptor].feed(data)
            self.tail = (self.tail + text)[-_TAIL_BYTES:]
            self._write_log(text)
        return bool(data)

    def _write_log(self, text: bytes) -> None:
        while text:
            text = text[self._log.write(text) :]

    def failure(self) -> Failure | None:
        if "failed" in self.reports:
            return self._reported_failure(self.reports["failed"])
        if not self.code:
            return None
        killed = self.code < 0
        what = of_signal(-self.code) if killed else f"exited with code {self.code}"
        return Failure(
            kind="killed" if killed else "exited",
            rank=self.number,
            code=128 - self.code if killed else self.code,
            cause=f"rank {self.number} {what} (log: {self.log})",
            brief=self._brief(what, ""),
            details=self._last_lines(),
            shown=self.echo,
            time=self._time_of_death(),
        )

    def _time_of_death(self) -> float:
        """The earliest failure is blamed. JAX aborts a rank whose peer has died, and says so."""
        if self.code != -signal.SIGABRT:
            return 0
        if _PEER_DIED in self.tail:
            return time.time()
        return time.time() - _NOTICING_SECONDS

    def _reported_failure(self, failed: Event) -> Failure:
        failure = Failure(
            kind=failed["kind"],
            rank=self.number,
            code=failed["code"],
            cause=f"rank {self.number} {failed['what']} (log: {self.log})",
            brief=self._brief(failed["what"], failed["reason"]),
            details=failed["details"] or self._last_lines(),
            shown=self.echo and not failed["details"],
            output=self._last_lines(),
            remedy=failed["remedy"],
            time=failed["time"],
            retry=failed["code"] != 2,
        )
        if failure.kind == "fatal":  # the job's fault, whichever rank saw it first
            reason = failed["reason"]
            return replace(failure, cause=reason, brief=reason, details="", retry=False)
        return failure

    def _brief(self, what: str, reason: str) -> str:
        if not reason and self.tail.strip():
            reason = last_error(self.tail.decode(errors="replace"))
        return f"rank {self.number} {what}" + (f": {reason[:400]}" if reason else "")

    def _last_lines(self) -> str:
        return "\n".join(self.tail.decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def has_exited(self) -> bool:
        """Without reaping it: its id, and so its process group's, stays ours until `close`."""
        status = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if status is not None:
            exited = status.si_code == os.CLD_EXITED
            self.code = status.si_status if exited else -status.si_status
        return status is not None

    def is_frozen(self) -> bool:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/stat").read_bytes()
            return status.rpartition(b") ")[2].startswith(b"T")
        return False

    def signal(self, number: int, group: bool = False) -> None:
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if group else os.kill)(self.process.pid, number)

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the GPU driver
            self.process.wait(10)
        os.close(self.events)
        for file in (self.process.stdout, self.process.stderr, self._log):
            assert file
            file.close()


class Guardian:
    """A shell that kills the ranks' process groups if the launcher dies without doing so.

    The launcher holds its stdin, which the kernel closes however the launcher ends.
    """

    def __init__(self) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN, "jaxrig-guardian"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def guard(self, pid: int) -> None:
        assert self._shell.stdin
        with contextlib.suppress(BrokenPipeError):  # somebody has killed it
            self._shell.stdin.write(f"{pid}\n".encode())

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.communicate()
