"""Compiled programs kept between the trials of a bench, so that a trial is mostly measurement.

Each rank keeps its own copy. JAX's persistent cache is not used here: only rank 0 writes it, and
it still traces and lowers, which takes about as long as a small model's compile.
"""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils, serialize_executable

from jaxrig import paths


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
