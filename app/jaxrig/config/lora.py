"""The `lora` section of the config, and the adapter's rows of the table of parameters."""

from dataclasses import dataclass

from jaxrig.config.architecture import Architecture
from jaxrig.config.bounds import at_least, at_most, one_of
from jaxrig.config.parameters import Parameter, parameters
from jaxrig.errors import UsageError

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_ALL = "all-linear"  # PEFT's word for those
LEARNING_RATE = 2e-4  # ten times a full fine-tuning's, since B starts at zero
BASE_BYTES = {"bf16": 2, "int8": 1, "fp8": 1}
_MOST_RANK = 4096


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int | None = None
    alpha: float | None = None
    targets: tuple[str, ...] | None = None
    base: str | None = None

    def __post_init__(self) -> None:
        at_least(1, "lora", self, "rank")
        at_most(_MOST_RANK, "lora", self, "rank")
        one_of("lora.base", self.base or "bf16", *BASE_BYTES)
        for name in self.targets or ():
            one_of("an entry of lora.targets", name, *TARGETS, _ALL)
        if self.targets == ():
            raise UsageError("lora.targets is empty", remedy="name some, as in [q_proj,v_proj]")
        if self.alpha is not None and not self.alpha > 0:
            raise UsageError(f"lora.alpha is {self.alpha}", remedy="give a number above 0")
        given = [key for key in ("alpha", "targets", "base") if getattr(self, key) is not None]
        if given and self.rank is None:
            raise UsageError(
                f"lora.{given[0]} is set, but LoRA is off", remedy="turn it on: lora.rank=16"
            )

    @property
    def scale(self) -> float:
        """Of the adapter's product: alpha over the rank."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    @property
    def adapted(self) -> tuple[str, ...]:
        if self.targets is None or _ALL in self.targets:
            return TARGETS
        return tuple(name for name in TARGETS if name in self.targets)

    def stored_as(self, matmuls: str) -> str:
        """How the layers' frozen matrices are kept, under that precision of their matmuls."""
        return self.base or ("fp8" if matmuls == "fp8" else "bf16")


def adapters(model: Architecture, lora: LoraConfig) -> list[Parameter]:
    """A and B of each target. They are small, so only tp splits them, as it does their matrix."""
    table = []
    for matrix in parameters(model):
        module = matrix.name.removesuffix(".weight")
        if lora.rank and matrix.is_matrix and module.rpartition(".")[2] in lora.adapted:
            (inputs, outputs), columns = matrix.shape, matrix.axes[1]
            rows = None if columns else "tp"
            for key, name, shape, axes in (
                ("lora_a", "lora_A", (inputs, lora.rank), (rows, None)),
                ("lora_b", "lora_B", (lora.rank, outputs), (None, columns)),
            ):
                table.append(
                    Parameter((*matrix.path[:-1], key), f"{module}.{name}.weight", shape, axes)
                )
    return table
