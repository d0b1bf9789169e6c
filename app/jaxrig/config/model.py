"""The `model` section of the config: an architecture, how it is executed, and its sizes."""

from dataclasses import dataclass, fields

from jaxrig.config.architecture import Architecture
from jaxrig.config.bounds import at_least, one_of
from jaxrig.config.parameters import count, parameters
from jaxrig.errors import UsageError

# What a layer can keep for the backward pass, beside its input: the outputs of the query, key and
# value matmuls, of attention, of the matmul after it, and of the MLP's first two matmuls.
KEEPABLE = ("qkv", "attention", "out", "mlp")
# The values of model.remat. `none` also keeps everything between the matmuls.
REMAT_SETS = {"none": KEEPABLE, "matmuls": KEEPABLE, "attention": ("attention",), "full": ()}


@dataclass(frozen=True, kw_only=True)
class Execution:
    """What decides only speed and memory, so that a run may resume with other values."""

    remat: str
    attention: str
    unroll: int | None
    keep: tuple[str, ...] | None = None
    gather_once: bool | None = None
    cpu_kernels: bool = True
    loss_chunks: int | None = None
    reduce_once: bool | None = None

    def __post_init__(self) -> None:
        at_least(1, "model", self, "unroll", "loss_chunks")
        one_of("model.remat", self.remat, "auto", *REMAT_SETS)
        one_of("model.attention", self.attention, "auto", "cudnn", "xla")
        if self.reduce_once and self.gather_once is False:
            raise UsageError(
                "model.reduce_once=true needs whole weights, and model.gather_once is false",
                remedy="set model.gather_once=true",
            )
        if self.keep is None:
            return
        for name in self.keep:
            one_of("an entry of model.keep", name, *KEEPABLE)
        if self.remat != "auto" and set(self.keep) != set(REMAT_SETS[self.remat]):
            raise UsageError(
                f"model.keep=[{','.join(self.keep)}] and model.remat={self.remat} disagree",
                remedy="set model.remat=auto, or model.keep=null",
            )

    @property
    def kept(self) -> tuple[str, ...]:
        """What a layer keeps, whether `keep` or `remat` says so. Of a settled config."""
        if self.keep is None:
            return REMAT_SETS[self.remat]
        return tuple(name for name in KEEPABLE if name in self.keep)

    @property
    def reduces_once(self) -> bool:
        """Of a settled config. Unless told otherwise, it goes with `gather_once`."""
        return bool(self.gather_once) and self.reduce_once is not False


NOT_ARCHITECTURE = ("name", "pretrained", *(field.name for field in fields(Execution)))


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Execution, Architecture):
    name: str
    pretrained: str | None = None

    def __post_init__(self) -> None:
        Architecture.__post_init__(self)
        Execution.__post_init__(self)

    @property
    def layer_matrix_parameters(self) -> int:
        return sum(each.size for each in parameters(self) if each.stacked and each.is_matrix)

    @property
    def layer_parameters(self) -> int:
        return sum(each.size for each in parameters(self) if each.stacked)

    @property
    def parameters(self) -> int:
        return count(self, parameters(self))

    def flops_per_token(self, seq_len: int) -> int:
        """Matmul FLOPs. A multiply-add is 2, and the backward pass has two for each forward one."""
        matrices = self.layers * self.layer_matrix_parameters + self.width * self.vocab
        scores_and_mixing = 2 * self.layers * self.query_width * self.keys_per_query(seq_len)
        return 6 * matrices + round(6 * scores_and_mixing)
