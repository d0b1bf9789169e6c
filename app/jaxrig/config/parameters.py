"""Which tensor of a Hugging Face Llama is which parameter here. Needs no JAX.

The two differ in three ways only: the names, our layers being stacked along a first axis, and a
linear's matrix being [inputs, outputs] here and [outputs, inputs] there. RoPE is the same.
"""

from dataclasses import dataclass

from jaxrig.config.model import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Parameter:
    path: tuple[str, ...]  # in our tree
    name: str  # theirs; for a parameter of the layers, what follows `model.layers.N.`
    shape: tuple[int, ...]  # ours, without the layer axis

    @property
    def stacked(self) -> bool:
        return self.path[0] == "layers"

    @property
    def transposed(self) -> bool:
        return self.path[-1] == "kernel"

    @property
    def their_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def names(self, model: ModelConfig) -> list[str]:
        """Of their tensors: one for each layer, or just one."""
        if not self.stacked:
            return [self.name]
        return [f"model.layers.{layer}.{self.name}" for layer in range(model.layers)]


def parameters(model: ModelConfig) -> list[Parameter]:
    linears = {
        "query": ("self_attn.q_proj", model.width, model.query_width),
        "key": ("self_attn.k_proj", model.width, model.kv_width),
        "value": ("self_attn.v_proj", model.width, model.kv_width),
        "out": ("self_attn.o_proj", model.query_width, model.width),
        "gate": ("mlp.gate_proj", model.width, model.mlp_width),
        "up": ("mlp.up_proj", model.width, model.mlp_width),
        "down": ("mlp.down_proj", model.mlp_width, model.width),
    }
    norms = {
        "attention_norm": ("input_layernorm", model.width),
        "mlp_norm": ("post_attention_layernorm", model.width),
    }
    if model.qk_norm:
        norms["query_norm"] = ("self_attn.q_norm", model.head_width)
        norms["key_norm"] = ("self_attn.k_norm", model.head_width)

    found = [
        Parameter(("embed", "embedding"), EMBEDDING, (model.vocab, model.width)),
        Parameter(("head", "norm", "scale"), "model.norm.weight", (model.width,)),
    ]
    if not model.tied:
        found.append(Parameter(("head", "logits", "kernel"), HEAD, (model.width, model.vocab)))
    for ours, (theirs, inputs, outputs) in linears.items():
        found.append(Parameter(("layers", ours, "kernel"), f"{theirs}.weight", (inputs, outputs)))
        if model.qkv_bias and ours in ("query", "key", "value"):
            found.append(Parameter(("layers", ours, "bias"), f"{theirs}.bias", (outputs,)))
    for ours, (theirs, width) in norms.items():
        found.append(Parameter(("layers", ours, "scale"), f"{theirs}.weight", (width,)))
    return found
