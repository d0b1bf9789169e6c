"""What a step trains on. The arrays are NumPy's or JAX's, each [rows, seq_len]."""

from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Its loss is a sum over the tokens that count, divided by `count()`.

    So masks, microbatches, devices and validation all add up sums, and divide once. A part that is
    None is not in the compiled program at all.
    """

    tokens: Any
    targets: Any  # what follows each token
    weights: Any = None  # 1 where a target counts, else 0. None: all count.
    segments: Any = None  # a token attends only to those with its own number. None: to all.
    positions: Any = None  # for RoPE. None: they count from the row's start.

    @classmethod
    def of(cls, rows: Any) -> "Batch":
        """Plain text travels as one array, [rows, seq_len + 1]."""
        return rows if isinstance(rows, cls) else cls(rows[:, :-1], rows[:, 1:])

    def count(self) -> Any:  # type: ignore[override]
        return self.targets.size if self.weights is None else self.weights.sum()

    def of_rows(self, counted: np.ndarray) -> "Batch":
        """With only those rows counting. For NumPy's arrays."""
        weights = np.ones_like(self.targets) if self.weights is None else self.weights
        return self._replace(weights=weights * counted[:, None])
