"""What a rank reports of its end: a signal that stops it, and what follows its last line."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from typing import Any

from jaxrig.rank import channel, internals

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

    client = internals.get("jax._src.distributed:global_state.client")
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
