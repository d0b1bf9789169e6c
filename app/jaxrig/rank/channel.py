"""A rank's side of its line to the launcher: events, and a heartbeat that shows progress.

Each event is one JSON object on a line, with its name in `event`, its `time`, and these fields:

beat       moved: the main thread has run Python since the last one. At times swallows_sigterm: JAX
           would take the signal and nobody act on it; threads: those that outlive the last line.
joining, joined, last_line
flags      XLA_FLAGS and their origins, as XLA has read them, a script's own included
ready      compile_seconds, parameters, tokens_per_step, flops_per_step; reused: the compiled
           program came from an earlier trial
start      after: the checkpoint's step, or 0
step       step, loss, seconds, steady, metrics
note       text
rewrites   line: on the latest function; record: rewrites.json, on all so far
signalled  signal; acts: the rank stops by itself
result     a task's last word: its figures
failed     kind, code; what: completes "rank 3 ..."; reason: one line; details: a traceback or a
           message; remedy
done       modules: the files of those that are not installed. The script and its threads have
           ended. Its exit handlers, and JAX's barrier, are to come.
"""

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

FailureKind = Literal[
    "raised",  # an exception
    "exited",  # with a code other than 0
    "killed",  # by a signal
    "refused",  # a UsageError
    "fatal",  # a channel.Fatal
    "hang",  # the launcher's finding
    "launcher",  # it cannot start the ranks, or write their logs
]
Event = dict[str, Any]
Reports = dict[str, Event]  # a rank's latest Event of each kind, by its `event`

STACK_SIGNAL = signal.SIGRTMIN + 7  # scripts and schedulers use SIGUSR1 and SIGUSR2 themselves
_BEAT_SECONDS = 0.5
_sending = threading.Lock()
_descriptor: int | None = None
_owner: int | None = None
_observers: list[Callable[[], dict[str, Any] | None]] = []


class Fatal(Exception):
    """Ends the job with a plain message: no traceback, and no restart into the same fault.

    The first rank to raise it ends all, so finish what needs the others (a save) before that.
    """

    def __init__(self, cause: str, remedy: str | None = None, code: int = 1) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.code = cause, remedy, code


def emit(event: str, **fields: Any) -> None:
    """Send an Event. Outside a rank, this does nothing."""
    if _descriptor is None or os.getpid() != _owner:  # a forked worker is not a rank
        return
    line = json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n"
    with _sending, contextlib.suppress(OSError):
        while line:
            line = line[os.write(_descriptor, line) :]


def each_beat(observe: Callable[[], dict[str, Any] | None]) -> None:
    """Have the heartbeat's thread call `observe`, and send along the fields that it returns."""
    _observers.append(observe)


def _beat() -> None:
    """Python runs a pending call only between bytecodes of the main thread.

    So the call is answered by a loop that goes on, however quiet, and not by one that is stuck in
    a collective, a lock or a sleep. The call is a C function, which no exception can pass through.
    """
    libc = ctypes.CDLL(None)
    semaphore = ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 1)
    while True:
        moved = libc.sem_trywait(semaphore) == 0
        fields = {"moved": moved}
        for observe in _observers:
            fields |= observe() or {}
        emit("beat", **fields)
        if moved and ctypes.pythonapi.Py_AddPendingCall(libc.sem_post, semaphore) != 0:
            libc.sem_post(semaphore)
        time.sleep(_BEAT_SECONDS)


def connect(descriptor: int) -> None:
    global _descriptor, _owner
    os.set_inheritable(descriptor, False)
    _descriptor, _owner = descriptor, os.getpid()
    threading.Thread(target=_beat, name="jaxrig-heartbeat", daemon=True).start()
