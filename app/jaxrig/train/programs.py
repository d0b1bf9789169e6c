"""A rank's compiled programs: how long they took, and keeping them between a bench's trials.

Each rank keeps its own copy. JAX's persistent cache is not used here: only rank 0 writes it, and
it still traces and lowers, which takes about as long as a small model's compile.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils, serialize_executable

from jaxrig.util import paths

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


class Programs:
    def __init__(self) -> None:
        named = os.environ.get(paths.PROGRAMS_VARIABLE)
        self.folder = Path(named) if named else None
        self.reused = False

    def compiled(self, name: str, compile_now: Callable[[], Any]) -> Any:
        """The program that an earlier trial kept, or else a new one."""
        if self.folder is None:
            return compile_now()
        path = self.folder / f"{name}.rank-{jax.process_index()}"
        # On GPUs the ranks share the autotuning, so either all of them compile or none does.
        if multihost_utils.process_allgather(np.array(path.exists())).all():
            self.reused = True
            return serialize_executable.deserialize_and_load(*pickle.loads(path.read_bytes()))
        program = compile_now()
        self.folder.mkdir(parents=True, exist_ok=True)
        if name == "step" and jax.process_index() == 0:
            paths.write_text(self.folder / paths.STEP_TEXT, program.as_text())
        try:
            kept = pickle.dumps(serialize_executable.serialize(program))
        except (ValueError, TypeError, AttributeError, RuntimeError, pickle.PicklingError):
            return program  # it holds a callback or a local class, and each trial compiles it
        paths.write_bytes(path, kept)
        return program
