"""What a process is told to rewrite, and for which GPU. Needs no JAX."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    passes: tuple[str, ...] = ()  # the names of those that are on
    data_parallel: bool = False
    fsdp: bool = False
    min_bytes: float = 0
    may_replicate: bool = False  # data_parallel may take fsdp's place
    assumed_flags: tuple[tuple[str, str], ...] = ()  # thresholds that wait for the script's layers
    donate: bool = False
    remat: bool = False
    recomputed: str | None = None  # a key of remat.POLICIES, once a step has not fitted
    peak_bytes: int | None = None  # None: the device's pool
    min_flops: float = 0
    tolerance: float | None = None  # None: nothing is measured
    fp8_tolerance: float = 1
    fp8_width: int = 0
    fp8_flags: tuple[tuple[str, Any], ...] = ()  # for a step that has FP8 matmuls
    unmeasured: str | None = None  # the reason for that, to show
    exclude: tuple[str, ...] = ()
    capability: tuple[int, int] | None = None  # None: the CPU, where XLA's code stands for cuDNN
    obstacle: str | None = None  # why this GPU can take none of the passes

    @property
    def splits(self) -> bool:
        return self.data_parallel or self.fsdp
