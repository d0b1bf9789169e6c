"""Let a script save on SIGTERM, without making every other script deaf to it.

JAX's preemption service swallows SIGTERM, so that `reached_preemption_sync_point(step)` can later
be true at one step on all ranks. Orbax asks in every `CheckpointManager.save`. A script that never
asks would then never stop, so here the service starts at the first question.
"""

import ctypes
import signal
import threading
from collections.abc import Callable
from typing import Any

from jaxrig.rank import ending, internals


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
        ending.report_signal(signal.SIGTERM)  # now, since the script may shut the client down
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
        manager = internals.get("jax._src.lib:_jax.create_preemption_sync_manager")()
        manager.initialize(internals.get("jax._src.distributed:global_state.client"))
        self._manager = manager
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
