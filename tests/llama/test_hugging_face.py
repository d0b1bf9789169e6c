"""Reading a Hugging Face folder, short of computing with it."""

import contextlib
import json
from dataclasses import asdict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.llama import config_json, pretrained
from jaxrig.util.errors import UsageError
from support import config_of, models

TINY = config_of().model


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return config_json.with_keys(TINY, config_json.read(folder / "config.json"))


def weights(tmp_path, family, tensors=None, **changes):
    words = models.write_model(tmp_path / "model", family, tensors, **changes)
    return pretrained.Weights(config_of(*words).model)


def test_the_old_spelling_of_rope_reads_as_the_new(tmp_path):
    new = models.config_json("llama")
    old = dict(new)
    rope = dict(old.pop("rope_parameters"))
    old |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type"), **rope},
    }
    assert read(tmp_path, old) == read(tmp_path, new)
    assert (read(tmp_path, old).rope_theta, read(tmp_path, old).rope_scaling.factor) == (500, 8)


@pytest.mark.parametrize(
    ("family", "changes", "window"),
    [
        ("qwen2", {"use_sliding_window": False, "layer_types": None}, None),
        ("qwen2", {"max_window_layers": 2, "layer_types": None}, None),
        ("qwen2", {"layer_types": None}, 9),
        ("mistral", {"sliding_window": None}, None),
        ("llama", {"sliding_window": 7}, None),
    ],
)
def test_a_window_counts_only_where_transformers_uses_it(tmp_path, family, changes, window):
    assert read(tmp_path, models.config_json(family, **changes)).window == window


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "gemma"}, "model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("qwen3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": None, "max_window_layers": 1}, "max_window_layers"),
    ],
)
def test_what_would_change_the_numbers_is_refused_by_name(tmp_path, family, changes, named):
    with pytest.raises(UsageError, match=named):
        read(tmp_path, models.config_json(family, **changes))


@given(
    st.sampled_from(sorted(models.config_json("qwen2"))),
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.text(max_size=2)
    | st.lists(st.integers(), max_size=2),
)
def test_any_value_of_any_key_is_read_or_refused(tmp_path_factory, key, value):
    with contextlib.suppress(UsageError):
        assert (
            read(
                tmp_path_factory.getbasetemp(), models.config_json("qwen2", **{key: value})
            ).parameters
            > 0
        )


@pytest.mark.parametrize("family", models.EXPECTED)
def test_a_written_config_reads_as_the_same_model(tmp_path, family):
    model = read(tmp_path, models.config_json(family))
    assert asdict(read(tmp_path, config_json.described(model, "bf16", None))) == asdict(model)
    assert model.parameters == sum(weight.size for weight in models.weights(family).values())


def test_a_share_of_bf16_weights_is_read_alone(tmp_path, monkeypatch):
    tensors = {n: x.astype(ml_dtypes.bfloat16) for n, x in models.weights("mistral").items()}
    opened = weights(tmp_path, "mistral", tensors)
    parts, whole_read = [], opened.read
    monkeypatch.setattr(opened, "read", lambda *what: parts.append(whole_read(*what)) or parts[-1])
    share = opened.tree()["layers"]["gate"]["kernel"][slice(1, 2), slice(8, 16), slice(None)]
    np.testing.assert_array_equal(share[0], tensors["model.layers.1.mlp.gate_proj.weight"].T[8:16])
    assert sum(part.size for part in parts) == share.size


def test_weights_that_do_not_match_their_config_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"q_proj.weight is \(48, 32\), and not \(32, 32\)"):
        weights(tmp_path, "mistral", head_dim=None)
    with pytest.raises(UsageError, match=r"lm_head\.weight is missing"):
        weights(tmp_path, "llama", tie_word_embeddings=False)
    with pytest.raises(UsageError, match=r"model\.layers\.1\..* has no place"):
        weights(tmp_path, "llama", num_hidden_layers=1)
    with pytest.raises(UsageError, match="tied, but lm_head"):
        weights(tmp_path, "mistral", tie_word_embeddings=True).check_tied()
    model = weights(tmp_path, "llama").model
    (tmp_path / "model/model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(UsageError, match="git lfs pull"):
        pretrained.Weights(model)


def test_a_size_cannot_be_overridden_and_fine_tuning_has_a_rate_of_its_own(tmp_path):
    words = models.write_model(tmp_path / "model", "llama")
    assert (
        config_of(*words).train.learning_rate < config_of("model=llama_1b").train.learning_rate / 10
    )
    with pytest.raises(UsageError, match=r"model\.layers=7, but .* has 2"):
        config_of(*words, "model.layers=7")


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    tensors = models.weights("llama")
    table = tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    lazy = weights(tmp_path, "llama", tensors).tree()["embed"]["embedding"]
    np.testing.assert_array_equal(lazy[slice(None), slice(None)], table)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_refused_by_name_beside_its_model_and_alone(tmp_path, name):
    models.write_model(tmp_path / "model", "llama")
    for folder in (tmp_path / "model", tmp_path):
        (folder / name).write_text("{}")
        with pytest.raises(UsageError, match=f"LoRA.*{name}"):
            config_of(f"model.pretrained={folder}")


def test_a_model_from_scratch_states_the_context_that_it_was_trained_with():
    assert config_json.described(TINY, "fp32", None, 2304)["max_position_embeddings"] == 2304
