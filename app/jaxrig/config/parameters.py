"""The table of the built-in model's parameters. Sizes, sharding, loading and export all read it.

A Hugging Face Llama differs in three ways only: the names, our layers being stacked along a first
axis, and a linear's matrix being [inputs, outputs] here and [outputs, inputs] there.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxrig.config.architecture import Architecture

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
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
        return self.is_matrix and self.name != EMBEDDING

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
