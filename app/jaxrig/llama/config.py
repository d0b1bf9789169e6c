"""The built-in model's config: its architecture, its parameters, how it is executed, and LoRA.

Sizes, sharding, loading and export all read the one table of `parameters`. A Hugging Face Llama
differs in three ways only: the names, our layers being stacked along a first axis, and a linear's
matrix being [inputs, outputs] here and [outputs, inputs] there.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

from jaxrig.config.typed import LIST, Count, Number, Real, Section, Whole, one_of
from jaxrig.util.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class RopeScaling(Section):
    """Llama 3.1's stretch of the slow rotations. The names are those of its config.json."""

    factor: Annotated[Real, Ge(1)]
    low_freq_factor: Number
    high_freq_factor: Number
    original_max_position_embeddings: Count

    def __post_init__(self) -> None:
        if not 0 < self.low_freq_factor < self.high_freq_factor:
            raise UsageError(
                "model.rope_scaling has its frequency factors in the wrong order",
                remedy="give 0 < low_freq_factor < high_freq_factor",
            )


@dataclass(frozen=True, kw_only=True)
class Architecture(Section):
    vocab: Count
    width: Count
    layers: Count
    heads: Count
    kv_heads: Count
    mlp_width: Count
    rope_theta: Annotated[Real, Ge(1)]
    head_dim: Count | None
    tied: bool
    norm_epsilon: Number
    rope_scaling: RopeScaling | None
    qkv_bias: bool
    qk_norm: bool
    window: Count | None

    def __post_init__(self) -> None:
        if self.head_dim is not None and self.head_dim % 2:
            raise UsageError(
                f"model.head_dim={self.head_dim} is odd", remedy="RoPE turns pairs: make it even"
            )
        heads_divide_width = self.head_dim is not None or self.width % (2 * self.heads) == 0
        if not heads_divide_width or self.heads % self.kv_heads:
            raise UsageError(
                f"model.width={self.width}, model.heads={self.heads} and "
                f"model.kv_heads={self.kv_heads} do not fit together",
                remedy="make width a multiple of 2 x heads, and heads a multiple of kv_heads",
            )

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_width

    def keys_per_query(self, seq_len: int) -> float:
        """On average. Causal attention is half a square, and a window cuts a corner off that."""
        window = min(self.window or seq_len, seq_len)
        return window - window**2 / (2 * seq_len)


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# LoRA's own rows of those two, for `lora.tokens`. Despite PEFT's name, they replace the base's.
ROWS, THEIR_ROWS = "rows", "token_adapter.trainable_tokens_delta"
# The mesh axes that split a matrix's rows and its columns. What is gathered is the rows where that
# can be, because gathering the columns costs a transpose.
_BY_COLUMN, _BY_ROW = ("fsdp", "tp"), (("tp", "fsdp"), None)


@dataclass(frozen=True)
class Parameter:
    path: tuple[str, ...]  # in our tree
    name: str  # theirs; for a parameter of the layers, what follows `model.layers.N.`
    shape: tuple[int, ...]  # ours, without the layer axis
    axes: tuple[Any, ...] = ()  # the mesh axes that split each of those; () for a replicated one
    trained: bool = True

    @property
    def stacked(self) -> bool:
        return self.path[0] == "layers"

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def transposed(self) -> bool:
        return self.is_matrix and self.path[-1] not in ("embedding", ROWS)

    @property
    def size(self) -> int:
        """In one layer."""
        return math.prod(self.shape)

    @property
    def their_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def names(self, model: Architecture) -> list[str]:
        """Of their tensors: one for each layer, or just one."""
        if not self.stacked:
            return [self.name]
        return [f"model.layers.{layer}.{self.name}" for layer in range(model.layers)]


def count(model: Architecture, some: Iterable[Parameter]) -> int:
    return sum(each.size * (model.layers if each.stacked else 1) for each in some)


def parameters(model: Architecture, shards: int = 1) -> list[Parameter]:
    """`shards` is the number of devices that share the embedding: fsdp x tp."""
    linears = {
        "query": ("self_attn.q_proj", (model.width, model.query_width), _BY_COLUMN),
        "key": ("self_attn.k_proj", (model.width, model.kv_width), _BY_COLUMN),
        "value": ("self_attn.v_proj", (model.width, model.kv_width), _BY_COLUMN),
        "out": ("self_attn.o_proj", (model.query_width, model.width), _BY_ROW),
        "gate": ("mlp.gate_proj", (model.width, model.mlp_width), _BY_COLUMN),
        "up": ("mlp.up_proj", (model.width, model.mlp_width), _BY_COLUMN),
        "down": ("mlp.down_proj", (model.mlp_width, model.width), _BY_ROW),
    }
    norms = {
        "attention_norm": ("input_layernorm", model.width),
        "mlp_norm": ("post_attention_layernorm", model.width),
    }
    if model.qk_norm:
        norms["query_norm"] = ("self_attn.q_norm", model.head_width)
        norms["key_norm"] = ("self_attn.k_norm", model.head_width)

    # Split by its width, a vocabulary such as 32,001 needs no padding in the state or the files.
    embedding_axes = _BY_ROW[::-1] if model.vocab % shards else _BY_ROW
    table = [
        Parameter(("embed", "embedding"), EMBEDDING, (model.vocab, model.width), embedding_axes),
        Parameter(("head", "norm", "scale"), "model.norm.weight", (model.width,)),
    ]
    if not model.tied:
        shape = (model.width, model.vocab)
        table.append(Parameter(("head", "logits", "kernel"), HEAD, shape, _BY_ROW))
    for ours, (theirs, shape, axes) in linears.items():
        table.append(Parameter(("layers", ours, "kernel"), f"{theirs}.weight", shape, axes))
        if model.qkv_bias and ours in ("query", "key", "value"):
            table.append(Parameter(("layers", ours, "bias"), f"{theirs}.bias", shape[1:], axes[1:]))
    for ours, (theirs, width) in norms.items():
        table.append(Parameter(("layers", ours, "scale"), f"{theirs}.weight", (width,)))
    return table


# What a layer can keep for the backward pass, beside its input: the outputs of the query, key and
# value matmuls, of attention, of the matmul after it, and of the MLP's first two matmuls.
KEEPABLE = ("qkv", "attention", "out", "mlp")
# The values of model.remat. `none` also keeps everything between the matmuls.
REMAT_SETS = {"none": KEEPABLE, "matmuls": KEEPABLE, "attention": ("attention",), "full": ()}


@dataclass(frozen=True, kw_only=True)
class Execution(Section):
    """What decides only speed and memory, so that a run may resume with other values."""

    remat: Annotated[str, one_of("auto", *REMAT_SETS)]
    attention: Annotated[str, one_of("auto", "cudnn", "xla")]
    unroll: Count | None
    keep: Annotated[tuple[Annotated[str, one_of(*KEEPABLE)], ...], LIST] | None
    gather_once: bool | None
    cpu_kernels: bool
    loss_chunks: Count | None
    reduce_once: bool | None

    def __post_init__(self) -> None:
        if self.reduce_once and self.gather_once is False:
            raise UsageError(
                "model.reduce_once=true needs whole weights, and model.gather_once is false",
                remedy="set model.gather_once=true",
            )
        if self.keep is None or self.remat == "auto":
            return
        if set(self.keep) != set(REMAT_SETS[self.remat]):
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
    pretrained: str | None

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


TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_ALL = "all-linear"  # PEFT's word for those
BASE_BYTES = {"bf16": 2, "int8": 1, "fp8": 1}
_MOST_RANK = 4096


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    rank: Annotated[Count, Le(_MOST_RANK)] | None = None
    alpha: Annotated[Real, Gt(0)] | None = None
    targets: Annotated[tuple[Annotated[str, one_of(*TARGETS, _ALL)], ...], LIST] | None = None
    base: Annotated[str, one_of(*BASE_BYTES)] | None = None
    tokens: Annotated[tuple[Whole, ...], LIST] | None = None

    def __post_init__(self) -> None:
        if self.targets == ():
            raise UsageError("lora.targets is empty", remedy="name some, as in [q_proj,v_proj]")
        if self.tokens and len(set(self.tokens)) < len(self.tokens):
            raise UsageError("lora.tokens has an id twice", remedy="name each once")
        keys = ("alpha", "targets", "base", "tokens")
        given = [key for key in keys if getattr(self, key) is not None]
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
    """A and B of each target, and then the rows of `lora.tokens`.

    They are small, so only tp splits A and B, as it does their matrix.
    """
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
    for matrix in parameters(model):
        if lora.tokens and matrix.name in (EMBEDDING, HEAD):
            name, shape = matrix.name.replace("weight", THEIR_ROWS), (len(lora.tokens), model.width)
            table.append(Parameter((matrix.path[0], ROWS), name, shape))
    return table
