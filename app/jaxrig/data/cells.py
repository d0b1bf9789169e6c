"""Lists and objects that a table holds as text: JSON, or what pandas writes, which is Python."""

import ast
import json
import re
import warnings
from typing import Any

from jaxrig.data.records import MOST_PARTS
from jaxrig.util.errors import UsageError

_MOST_SYNTAX = 1 << 19  # characters outside strings; Python's parser takes 500 bytes for each
_STRING = re.compile(r"""('(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)""", re.DOTALL)
# From NumPy's way to print an array, which is what a list in Parquet becomes in pandas.
_TO_PYTHON = ((r"\}\s+\{", "},{"), (r"array\(|,\s*dtype=\w+\)", ""), (r"\bnan\b", "None"))
_HAS_ROLE = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](user|assistant|system|human|gpt|model)["']""", re.IGNORECASE
)
_OPENS_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def _python(text: str) -> Any:
    parts = _STRING.split(text, _MOST_SYNTAX)
    if len(parts) > _MOST_SYNTAX or sum(map(len, parts[::2])) > _MOST_SYNTAX:
        raise ValueError(f"it has over {_MOST_SYNTAX:,} characters of syntax, which is the limit")
    for pattern, plain in _TO_PYTHON:
        parts[::2] = [re.sub(pattern, plain, part) for part in parts[::2]]
    with warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval("".join(parts).strip())))


def parsed(value: Any, what: str) -> Any:
    """What a text spells. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    if value.count("[") + value.count("{") > MOST_PARTS:
        raise UsageError(
            f"{what} has more than {MOST_PARTS:,} objects and lists, which is the limit",
            remedy="split the conversation",
        )
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:
            return _python(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as other:
            reason = other if "limit" in str(other) else error
        raise UsageError(
            f"{what} is text, and neither JSON nor a list as pandas writes it: {reason}",
            remedy="write it as JSON; a spreadsheet may have cut it short",
        ) from None


def is_message(value: Any) -> bool:
    keys = {str(key).lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def is_part(value: Any) -> bool:
    """Of a message's content, in OpenAI's form."""
    return isinstance(value, dict) and value.get("type") == "text" and "text" in value


def messages_in(value: Any, what: str) -> list[Any] | None:
    """Of a field that may be a text as well. A text that is other JSON stays a text."""
    if isinstance(value, str) and _OPENS_OBJECTS.match(value) and _HAS_ROLE.search(value):
        try:
            value = parsed(value, what)
        except UsageError:
            if value.lstrip().startswith("["):
                raise
    items = value if isinstance(value, list) else [value]
    return items if any(map(is_message, items)) else None
