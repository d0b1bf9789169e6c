"""Messages as people write them, in the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrig.util.errors import UsageError, closest

MOST_MESSAGES = 1000  # the template runs twice for each answer, so the time goes with the square
ASSISTANT = "assistant"
_CALL = "function_call"  # ShareGPT's role for a tool call, whose value is the call as JSON
_ROLES = {name: name for name in ("system", "developer", "user", ASSISTANT, "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "observation": "tool"}
_ROLES |= {_CALL: _CALL}
MARKS = ("weight", "train", "loss", "label", "training", "trainable", "learn", "loss_weight")
_OURS = ("role", "from", "content", "value", *MARKS)  # other keys go to the template
_SAYS = dict.fromkeys(["1", "1.0", "true", "yes"], True)
_SAYS |= dict.fromkeys(["0", "0.0", "false", "no"], False)


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages that are to be learnt
    variables: dict[str, Any]  # more for the template, such as the tools
    joint: str | None = None  # of a pair of texts: what stands between them where no template does
    unused: tuple[str, ...] = ()  # the record's fields that were not read


def decoded(value: Any, what: str, kind: type) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{what} is text, and not JSON: {error}", remedy=f"give a {kind.__name__} there"
            ) from None
    if not isinstance(value, kind):
        raise UsageError(
            f"{what} holds {type(value).__name__}", remedy=f"give a {kind.__name__} there"
        )
    return value


def text_of(value: Any, what: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in value]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    raise UsageError(f"{what} is not text", remedy="give a string; images and sound are not read")


def is_wanted(fields: Mapping[str, Any]) -> bool:
    """By the marks that trainers put on an answer. A missing or an empty one says nothing."""
    wanted = True
    for name, value in fields.items():
        word = str(value).strip().lower()
        if str(name).strip().lower() not in MARKS or word in ("none", "nan", ""):
            continue
        if word not in _SAYS:
            raise UsageError(
                f"{name!r} is {str(value)[:40]!r}, and an answer either counts or does not",
                remedy=f"give 1 or 0 there, or rename {name!r} if it means something else",
            )
        wanted &= _SAYS[word]
    return wanted


def _role(given: Any, what: str) -> str:
    name = str(given).strip().lower()
    if name not in _ROLES:
        raise UsageError(
            f"{what} has no role" if given is None else f"{what} has the unknown role {given!r}",
            closest=closest(name, _ROLES),
            remedy="call it system, user, assistant or tool",
        )
    return _ROLES[name]


def _message(given: Any, number: int) -> tuple[dict[str, Any], bool]:
    """The message, and whether it is an answer to learn."""
    what = f"message {number}"
    if not isinstance(given, dict):
        raise UsageError(f"{what} is no object", remedy='give {"role": ..., "content": ...}')
    own = {key.lower(): value for key, value in given.items() if key.lower() in _OURS}
    more = {k: v for k, v in given.items() if k.lower() not in _OURS and v not in (None, [])}
    if not (own.keys() & {"content", "value"} or more.get("tool_calls")):
        raise UsageError(f"{what} has no content", remedy='give {"role": ..., "content": ...}')
    role = _role(own.get("role") or own.get("from"), what)
    content = own.get("value") if own.get("content") is None else own["content"]
    if role == _CALL:
        call = {"type": "function", "function": decoded(content, what, dict)}
        role, content, more = ASSISTANT, "", more | {"tool_calls": [call]}
    elif not (role in ("tool", "ipython") and isinstance(content, dict)):
        content = text_of(content, f"the content of {what}")
    has_words = role == ASSISTANT and bool(str(content).strip() or more.get("tool_calls"))
    return {"role": role, "content": content, **more}, has_words and is_wanted(own)


def make(given: list[Any], in_prompt: int, system: str, variables: dict[str, Any]) -> Chat:
    """The first `in_prompt` of the messages are never learnt."""
    if len(given) > MOST_MESSAGES:
        raise UsageError(
            f"it has {len(given):,} messages, and the limit is {MOST_MESSAGES:,}",
            remedy="split the conversation",
        )
    turns = [_message(each, number) for number, each in enumerate(given, 1)]
    turns = [(message, learnt and n >= in_prompt) for n, (message, learnt) in enumerate(turns)]
    if system and turns and turns[0][0]["role"] != "system":
        turns.insert(0, ({"role": "system", "content": system}, False))
    answers = [number for number, (_, learnt) in enumerate(turns) if learnt]
    return Chat([message for message, _ in turns], answers, variables)
