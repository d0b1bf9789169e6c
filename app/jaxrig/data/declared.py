"""Tokens that the files beside tokenizer.json declare, and that it lacks.

Transformers adds them when it loads the folder. Without them, their text would be cut into pieces.
"""

from typing import Any

_NAMED = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that gives their ids
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def content(token: Any) -> Any:
    """Settings give a token as a string, or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def _special(settings: dict[str, Any]) -> list[Any]:
    tokens = [settings.get(f"{name}_token") for name in _NAMED]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        tokens += more.values() if isinstance(more, dict) else more
    return [token for token in tokens if content(token)]


def missing(
    main: dict[str, Any], settings: dict[str, Any], older: dict[str, int]
) -> list[tuple[int | None, dict[str, Any]]]:
    """Each one's id, where that is stated, and the arguments of its AddedToken.

    `older` is added_tokens.json, which counts only where the settings have no table of their own.
    """
    table = settings.get("added_tokens_decoder")
    numbered = {int(number): token for number, token in (table or {}).items()}
    if table is None:
        numbered = {number: token for token, number in older.items()}
    special = _special(settings)
    declared = [*sorted(numbered.items()), *((None, token) for token in special)]
    known = {token["content"] for token in main.get("added_tokens") or []}
    found = []
    for number, token in declared:
        text = content(token)
        if text in known:
            continue
        known.add(text)
        is_special = text in map(content, special)
        arguments = {"content": text, "special": is_special, "normalized": not is_special}
        if isinstance(token, dict):
            arguments |= {flag: token[flag] for flag in _FLAGS if flag in token}
        found.append((number, arguments))
    return found
