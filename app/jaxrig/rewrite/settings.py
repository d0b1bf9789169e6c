"""What a process is told to rewrite, and for which GPU. Needs no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    bf16: bool = False
    flash: bool = False
    data_parallel: bool = False
    min_flops: float = 0
    exclude: tuple[str, ...] = ()
    capability: tuple[int, int] | None = None  # None: the CPU, where XLA's code stands for cuDNN
    obstacle: str | None = None  # why this GPU can take neither bf16 nor flash

    @property
    def edits_loss(self) -> bool:
        return self.bf16 or self.flash

    @property
    def first(self) -> str:
        """The name under which to record what holds for both."""
        return "bf16" if self.bf16 else "flash"
