"""Have Transformers give an export's text the tokens that training gave it.

Training reads tokenizer.json as it is. For a class such as GPT2Tokenizer or LlamaTokenizer,
Transformers 5 builds its own pre-tokenizer instead, which splits SmolLM2's digits otherwise. So an
export names the class that takes the file unchanged, and the file must then say everything.
"""

import contextlib
from pathlib import Path
from typing import Any

from jaxrig.data import tokenizer
from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import read_record

_AS_IT_IS = "PreTrainedTokenizerFast"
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


def pin(out: Path, source: dict[str, Path]) -> None:
    """`out` has copies of the `source` files."""
    if tokenizer.MAIN not in source:
        return
    settings = read_record(out / _SETTINGS) | {"tokenizer_class": _AS_IT_IS}
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    settings.pop("auto_map", None)  # it names a class in the model's own code
    paths.write_json(out / _SETTINGS, settings)
    with contextlib.suppress(UsageError):  # a run on token files never had to load it
        _state_the_start(out / tokenizer.MAIN, tokenizer.Subwords(source))
