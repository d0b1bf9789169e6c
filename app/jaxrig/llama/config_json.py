"""A Hugging Face config.json as the model's config keys, and back. Needs no JAX.

Whatever in a config.json would change the numbers is either read or refused by name. Keys that
Transformers ignores for these four families are ignored here too.
"""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from jaxrig.config import typed
from jaxrig.config.schema import PRECISIONS
from jaxrig.data import hub
from jaxrig.llama.config import ModelConfig, RopeScaling
from jaxrig.util.errors import UsageError

CONFIG = "config.json"
# By model_type: the class that Transformers builds, and what that assumes of a key left out.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        {
            "num_key_value_heads": 32,
            "sliding_window": 4096,
            "max_window_layers": 28,
            "head_dim": 128,
        },
    ),
}
_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}  # if none is stated
_ADAPTER = "adapter_config.json"
_SIZES = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
# The values that jaxrig computes, for keys that could ask for something else.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "compression_config": (),
    "auto_map": (),  # code of the model's own
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": (),
}
_SLIDING, _FULL = "sliding_attention", "full_attention"


class _Unsupported(Exception):
    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"{key}={json.dumps(value)[:120]}")


def _rope(source: dict[str, Any]) -> dict[str, Any]:
    """Transformers 5 has one `rope_parameters`. Before, it had `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if source.get("rope_scaling") else "rope_parameters"
    rope = dict(source.get(key) or {})
    theta = rope.pop("rope_theta", None) or source.get("rope_theta") or 10000.0
    old_spelling = rope.pop("type", "default")
    kind = rope.pop("rope_type", old_spelling)
    if rope.get("partial_rotary_factor") in (1, None):
        rope.pop("partial_rotary_factor", None)
    if kind not in ("default", "llama3"):
        raise _Unsupported(f"{key}.rope_type", kind)
    wanted = {field.name for field in fields(RopeScaling)} if kind == "llama3" else set()
    unexpected = sorted(rope.keys() ^ wanted)
    if unexpected:
        raise _Unsupported(f"{key}.{unexpected[0]}", rope.get(unexpected[0]))
    return {"rope_theta": theta, "rope_scaling": rope or None}


def _window(source: dict[str, Any]) -> int | None:
    """jaxrig's layers are all alike, so all of them slide or none does."""
    family, layers = source["model_type"], source["num_hidden_layers"]
    if family == "llama" or (family != "mistral" and not source.get("use_sliding_window")):
        window = None
    else:
        window = source["sliding_window"]
    if kinds := source.get("layer_types"):
        if set(kinds) not in ({_FULL}, {_SLIDING}) or (kinds[0] == _SLIDING and window is None):
            raise _Unsupported("layer_types", kinds)
        return window if kinds[0] == _SLIDING else None
    full_layers = 0 if family == "mistral" or window is None else source["max_window_layers"]
    if 0 < full_layers < layers:
        raise _Unsupported("max_window_layers", full_layers)
    return None if full_layers else window


def _keys(given: dict[str, Any]) -> dict[str, Any]:
    family = given.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise _Unsupported("model_type", family)
    class_name, defaults = _FAMILIES[family]
    source = defaults | given
    for name in source.get("architectures") or ():
        if name.lower() != class_name.lower():  # the first Llamas have LLaMAForCausalLM
            raise _Unsupported("architectures", source["architectures"])
    for key, values in _ONLY.items():
        if source.get(key) is not None and source[key] not in values:
            raise _Unsupported(key, source[key])
    if source.get("attention_bias") and family in ("llama", "qwen3"):  # a bias on `out` as well
        raise _Unsupported("attention_bias", source["attention_bias"])
    return {
        **{ours: source[theirs] for ours, theirs in _SIZES.items()},
        **_rope(source),
        "kv_heads": source.get("num_key_value_heads") or source["num_attention_heads"],
        "head_dim": source.get("head_dim"),
        "tied": source.get("tie_word_embeddings", False),
        "norm_epsilon": source.get("rms_norm_eps", 1e-6),
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
        "window": _window(source),
    }


def folder_of(pretrained: str) -> Path:
    folder = hub.fetch(pretrained, [CONFIG, _ADAPTER], "model.pretrained")
    adapter = sorted([*folder.glob(_ADAPTER), *folder.glob("adapter_model.*")])
    if adapter:
        raise UsageError(
            f"model.pretrained={pretrained} holds an adapter, such as LoRA's ({adapter[0].name}), "
            "which jaxrig does not apply",
            remedy="merge it into its model (PEFT's merge_and_unload, then save_pretrained to a "
            "new folder), or name the model without it",
        )
    return folder


def stops(settings: dict[str, Any]) -> list[int]:
    """The ids at which a config.json or a generation_config.json ends a text."""
    ids = settings.get("eos_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def context_of(source: dict[str, Any]) -> int:
    stated = source.get("max_position_embeddings")
    return stated if isinstance(stated, int) else _CONTEXTS[source["model_type"]]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UsageError(
            f"there is no {path.name} in {path.parent}",
            remedy="give a model in Transformers' format, as save_pretrained writes it",
        ) from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}", remedy="download it again") from None


def with_keys(model: ModelConfig, keys: dict[str, Any]) -> ModelConfig:
    """Checked as the command line's would be."""
    changed: ModelConfig = typed.build(ModelConfig, asdict(model) | keys, "model")
    if changed.head_dim is not None and changed.head_dim * changed.heads == changed.width:
        return replace(changed, head_dim=None)  # one spelling, for checkpoints to compare
    return changed


def read(path: Path) -> dict[str, Any]:
    """The keys of `model` that a config.json sets."""
    try:
        return _keys(read_json(path))
    except _Unsupported as setting:
        raise UsageError(
            f"{path} has {setting}, which jaxrig's model does not compute",
            remedy="use a Llama, SmolLM, Mistral, Qwen2 or Qwen3 model without that, "
            "or bring the model as a Workload or a script",
        ) from None
    except KeyError as key:
        raise UsageError(f"{path} has no {key}", remedy="add it, as Transformers does") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"cannot read {path}: {error}", remedy="download it again") from None


def _family(model: ModelConfig) -> str:
    if model.qkv_bias and model.qk_norm:
        raise UsageError(
            "no model of Transformers has both model.qkv_bias and model.qk_norm as jaxrig's does",
            remedy="train with one of the two",
        )
    if model.qk_norm:
        return "qwen3"
    if model.qkv_bias:
        return "qwen2"
    # Transformers' Llama refuses a width that the heads do not divide.
    return "mistral" if model.window or model.width % model.heads else "llama"


def _from_scratch(model: ModelConfig) -> dict[str, Any]:
    family = _family(model)
    config = {
        "model_type": family,
        "architectures": [_FAMILIES[family][0]],
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "tie_word_embeddings": model.tied,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if model.rope_scaling:
        longest = model.rope_scaling.original_max_position_embeddings * model.rope_scaling.factor
        config["max_position_embeddings"] = int(longest)
    if family != "llama":
        config["sliding_window"] = model.window
    if family in ("qwen2", "qwen3"):
        config |= {"use_sliding_window": model.window is not None, "max_window_layers": 0}
    return config


def _both_ropes(model: ModelConfig) -> dict[str, Any]:
    """Transformers 4 reads only the first two keys, and 5 writes only the third."""
    scaling = model.rope_scaling and {"rope_type": "llama3", **asdict(model.rope_scaling)}
    parameters = {"rope_type": "default", **(scaling or {}), "rope_theta": model.rope_theta}
    return {"rope_theta": model.rope_theta, "rope_scaling": scaling, "rope_parameters": parameters}


def described(
    model: ModelConfig, dtype: str, source: dict[str, Any] | None, context: int | None = None
) -> dict[str, Any]:
    """The config.json of an export. `source` is the one that the model came with, if any, and
    `context` the longest sequence that it was trained on."""
    config = (source or _from_scratch(model)) | _both_ropes(model)
    known = context_of(source) if source else config.get("max_position_embeddings", 0)
    if known or context:
        config["max_position_embeddings"] = max(known, context or 0)
    return config | dict.fromkeys(("dtype", "torch_dtype"), PRECISIONS[dtype].dtype)
