"""The files of an export beside its weights, so that Transformers 4 and 5 read it alike.

Have Transformers give an export's text the tokens that training gave it.

Training reads tokenizer.json as it is. For a class such as GPT2Tokenizer or LlamaTokenizer,
Transformers 5 builds its own pre-tokenizer instead, which splits SmolLM2's digits otherwise. So an
export names the class that takes the file unchanged, and the file must then say everything.
"""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from jaxrig.data import tokenizer
from jaxrig.llama import config_json
from jaxrig.llama.config import ModelConfig
from jaxrig.llama.pretrained import GENERATION
from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import read_record

_SETTINGS = "tokenizer_config.json"


def _template(token: str, number: int) -> dict[str, Any]:
    """The post-processor that puts this token before a text."""
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }


def _state_the_start(path: Path, words: tokenizer.Subwords) -> None:
    """A start token that only `add_bos_token` asks for was the work of the model's own class."""
    if not words.start or words.tokenizer.encode("a").ids[0] == words.start[0]:
        return
    template = _template(words.spelled(words.start), words.start[0])
    paths.write_json(path, tokenizer.read_json(path) | {"post_processor": template})


def pin_tokenizer(out: Path, source: dict[str, Path]) -> None:
    """`out` has copies of the `source` files."""
    if tokenizer.MAIN not in source:
        return
    settings = read_record(out / _SETTINGS) | {"tokenizer_class": _AS_IT_IS}
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    settings.pop("auto_map", None)  # it names a class in the model's own code
    paths.write_json(out / _SETTINGS, settings)
    with contextlib.suppress(UsageError):  # a run on token files never had to load it
        _state_the_start(out / tokenizer.MAIN, tokenizer.Subwords(source))


_AS_IT_IS = "PreTrainedTokenizerFast"  # both versions take tokenizer.json unchanged for this class


def _read(path: Path) -> dict[str, Any]:
    return config_json.read_json(path) if path.exists() else {}


def _write_tokenizer_settings(path: Path, words: tokenizer.Subwords) -> None:
    stated = _read(path)
    settings = dict(stated)
    if settings.get("tokenizer_class") in (None, "TokenizersBackend"):  # the latter is 5's alone
        settings["tokenizer_class"] = _AS_IT_IS
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if isinstance(settings.get("extra_special_tokens"), list):  # 4 fails on a list there
        extra = settings.pop("extra_special_tokens")
        settings["additional_special_tokens"] = settings.get("additional_special_tokens") or extra
    if not words.settings.get("eos_token"):
        settings["eos_token"] = words.spelled([words.end])
    if settings != stated:
        paths.write_json(path, settings)


def write(
    out: Path, model: ModelConfig, dtype: str, source: dict[str, Path], inputs: dict[str, Any]
) -> None:
    """`source` and `inputs` are the files and the record of the step that is exported."""
    for name, path in source.items():
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, out / name)
    came_with = _read(out / config_json.CONFIG) or None
    config = config_json.described(model, dtype, came_with, inputs["context"])
    ends = inputs["end_tokens"]
    if tokenizer.MAIN in source:
        with contextlib.suppress(UsageError):  # a run on token files never had to load it
            words = tokenizer.Subwords(source)
            ends = ends or [words.end]
            if came_with is None and words.start:
                config["bos_token_id"] = words.start[0]
            _write_tokenizer_settings(out / "tokenizer_config.json", words)

    generation = _read(out / GENERATION)
    stops = [*config_json.stops(generation), *config_json.stops(config), *ends]
    stops = list(dict.fromkeys(stops))
    if stops:
        stop = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
        config |= stop
        generation = generation or {"bos_token_id": config.get("bos_token_id")}
        paths.write_json(out / GENERATION, generation | stop)
    paths.write_json(out / config_json.CONFIG, config)
