"""A trained adapter as PEFT's files, or merged into the weights that it was trained beside."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrig.llama.config import THEIR_ROWS, LoraConfig, ModelConfig, parameters
from jaxrig.llama.pretrained import Weights
from jaxrig.util.errors import UsageError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."


def _base_name(record: dict[str, Any]) -> str:
    """A hub id holds anywhere. A folder needs its whole path."""
    if not record["base_name"]:
        raise UsageError(
            "this adapter was trained beside random weights, so it fits no model",
            remedy="train with model.pretrained",
        )
    name, folder = record["base_name"], record["base_folder"]
    return name if f"models--{name.replace('/', '--')}" in folder else folder


def described(lora: LoraConfig, model: ModelConfig, record: dict[str, Any]) -> dict[str, Any]:
    rows = {}
    if tokens := record["lora_tokens"]:  # a list is for the embedding, and a head tied to it
        both = {"embed_tokens": tokens, "lm_head": tokens}
        rows["trainable_token_indices"] = tokens if model.tied else both
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _base_name(record),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": list(lora.adapted),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        **rows,
    }


def tensors(adapter: dict[str, np.ndarray], dtype: str) -> dict[str, np.ndarray]:
    return {_PREFIX + name: np.array(value, dtype, order="C") for name, value in adapter.items()}


def find_base(model: ModelConfig, record: dict[str, Any], given: str | None) -> Weights:
    """Where it is `given` to be, or else where the run had it, perhaps in a container."""
    fallback, places = _base_name(record), (record["base_folder"], record["base_name"])
    name = given or next(filter(os.path.isdir, places), fallback)
    remedy = "name its place with model.pretrained, or write only the adapter: export.adapter=true"
    try:
        weights = Weights(replace(model, pretrained=name))
    except UsageError as error:
        raise UsageError(f"merging needs the base model: {error.cause}", remedy=remedy) from None
    if weights.digest() != record["base"]:
        raise UsageError(f"{name} is not the model that the adapter was trained on", remedy=remedy)
    return weights


def merged(
    base: Weights, adapter: dict[str, np.ndarray], scale: float, tokens: Sequence[int] = ()
) -> Iterator[tuple[str, np.ndarray]]:
    """From the files' own values, and not from the rounded ones that training held.

    `tokens` are those whose rows the adapter has.
    """
    for parameter in parameters(base.model):
        for name in parameter.names(base.model):
            value = base.read(name, (slice(None),)).astype(np.float32)
            a, b = (adapter.get(name.replace(".weight", f".lora_{x}.weight")) for x in "AB")
            if name.endswith(".weight") and a is not None and b is not None:
                value += scale * (b @ a)
            if (rows := adapter.get(f"{name.removesuffix('weight')}{THEIR_ROWS}")) is not None:
                value[list(tokens)] = rows
            yield name, value
