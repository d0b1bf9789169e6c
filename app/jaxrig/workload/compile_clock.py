"""How long a rank has spent on tracing, lowering and compiling, whatever asked for it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax

_EVENTS = "/jax/core/compile/"


class CompileClock:
    """JAX reports spans that lie within each other, and each moment counts once."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._on_span)

    def _on_span(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith(_EVENTS):
            self._spans.append((start_time, end_time))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For what stands in for a compile, such as loading a program that was kept."""
        start = time.time()
        yield
        self._spans.append((start, time.time()))

    @property
    def seconds(self) -> float:
        total = counted_until = 0.0
        for start, end in sorted(self._spans):
            if end > counted_until:
                total += end - max(start, counted_until)
                counted_until = end
        return total
