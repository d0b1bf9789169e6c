"""How a rank ends: by a signal, by a script's saving on it, and after its last line.

JAX's preemption service swallows SIGTERM, so that `reached_preemption_sync_point(step)` can later
be true at one step on all ranks. Orbax asks in every `CheckpointManager.save`. A script that never
asks would then never stop, so here the service starts at the first question.
"""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from jaxrig.hooks import startup
from jaxrig.rank import channel

_NOTICE_KEY = "RECEIVED_PREEMPTION_NOTICE"  # JAX's, set by the first rank that gets SIGTERM
_PIPE_BYTES = 2**16
_signal_pipes: list[int] = []


class _Threads:
    """Python waits for every thread that is no daemon. These now stand for the rank's progress."""

    def __init__(self) -> None:
        self._places: list[tuple[int, int]] = []

    def __call__(self) -> dict[str, Any]:
        main = threading.main_thread()
        alive = [each for each in threading.enumerate() if not each.daemon and each is not main]
        if not alive:
            return {}
        frames = sys._current_frames()
        running = [frames[each.ident] for each in alive if each.ident in frames]
        before, self._places = self._places, [(id(f.f_code), f.f_lasti) for f in running]
        return {"threads": [each.name for each in alive], "moved": before != self._places}


def _own_modules() -> list[str]:
    installed = (os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib"))
    files = set()
    for module in list(sys.modules.values()):
        try:  # an ordinary look-up would wake a lazy module
            file = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(file, str) and not file.startswith(installed):
            files.add(file)
    return sorted(files)


def report_signal(number: int, acts: bool = True) -> None:
    """The launcher may not have had it. `acts` says that this rank needs no other to stop.

    It is sent from a thread, since a signal's handler may have interrupted another `emit`.
    """
    fields = {"signal": int(number), "acts": acts}
    threading.Thread(target=channel.emit, args=["signalled"], kwargs=fields).start()


def watch_signals() -> None:
    """A script's own handler may save and end with code 0. Python tells of each signal here."""
    received, sender = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(sender, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a worker's are its own
    _signal_pipes.append(received)


def _handled_stop() -> int | None:
    for pipe in _signal_pipes:
        with contextlib.suppress(OSError):  # no signal has come
            numbers = os.read(pipe, _PIPE_BYTES)
            return next((n for n in numbers if n in (signal.SIGTERM, signal.SIGINT)), None)
    return None


def _had_preemption_notice() -> bool:
    """JAX swallows the SIGTERM, and a script that saves on its notice then ends with code 0."""
    if "jax" not in sys.modules:
        return False
    import jax

    client = startup.coordinator()
    try:
        return bool(client and client.key_value_try_get(_NOTICE_KEY))
    except jax.errors.JaxRuntimeError:  # there is no such key
        return False


def after_last_line() -> None:
    channel.emit("last_line")
    if number := _handled_stop():
        report_signal(number)
    elif _had_preemption_notice():
        report_signal(signal.SIGTERM)
    channel.each_beat(_Threads())
    # The newest exit handler runs first, once Python has waited for the threads.
    atexit.register(lambda: channel.emit("done", modules=_own_modules()))


class OnRequest:
    """Stands where JAX keeps its PreemptionSyncManager."""

    def __init__(self) -> None:
        self._handler_at_join = signal.getsignal(signal.SIGTERM)
        self._manager: Any = None
        self._last_step: int | None = None
        self._asks_each_step = False

    def reached_sync_point(self, step: int) -> bool:
        self._asks_each_step |= self._last_step == step - 1
        self._last_step = step
        # Under python, a handler set after `initialize` takes the signal away from JAX.
        if self._manager is None and not self._has_later_handler():
            self._start()
        if self._manager is None or not self._manager.reached_sync_point(step):
            return False
        report_signal(signal.SIGTERM)  # now, since the script may shut the client down
        return True

    def shutdown(self) -> None:
        if self._manager is not None:
            self._manager.shutdown()

    def swallows_sigterm(self) -> bool:
        """Whether nothing would come of it: JAX says yes only at the very next step."""
        handled = callable(signal.getsignal(signal.SIGTERM))
        return self._manager is not None and not self._asks_each_step and not handled

    def _has_later_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) != self._handler_at_join

    def _start(self) -> None:
        own = self._handler_at_join
        if callable(own) and threading.current_thread() is not threading.main_thread():
            return  # the script's handler could not be put back from here
        self._manager = startup.start_preemption_manager()
        if callable(own):
            _also_call(own)


def _also_call(own: Callable[[int, Any], Any]) -> None:
    """JAX has just replaced the script's handler with one in C. Have the signal reach both."""
    libc = ctypes.CDLL(None)
    libc.signal.restype = ctypes.CFUNCTYPE(None, ctypes.c_int)
    tell_jax = libc.signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))

    def both(number: int, frame: Any) -> None:
        tell_jax(number)
        own(number, frame)

    signal.signal(signal.SIGTERM, both)
