"""Messages as people write them, in the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrig.util.errors import UsageError, closest

MOST_MESSAGES = 1000  # the template runs for each answer, so the time goes with the square
ASSISTANT = "assistant"
_CALL = "function_call"  # ShareGPT's role for a tool call, whose value is the call as JSON
_ROLES = {name: name for name in ("system", "developer", "user", ASSISTANT, "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "observation": "tool"}
_ROLES |= dict.fromkeys(["function", "function_response", "tool_response"], "tool")
_ROLES |= dict.fromkeys([_CALL, "tool_call"], _CALL)
_CALLS = ("tool_calls", _CALL, "function_calls")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
REASONING = "reasoning_content"
_REASONINGS = (REASONING, "thinking", "reasoning", "thought", "tool_plan")
MARKS = ("weight", "train", "loss", "label", "training", "trainable", "learn", "loss_weight")
_OURS = ("role", "from", "content", "value", *MARKS)  # other keys go to the template
_ZEROS = re.compile(r"([.,]0*)?(e[+-]?0+)?$")  # as in 1.0, and a spreadsheet's 0.00E+00
_SAYS = dict.fromkeys(["1", "true", "yes"], True) | dict.fromkeys(["0", "false", "no"], False)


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
        if str(name).strip().lower() not in MARKS:
            continue
        word = _ZEROS.sub("", str(value).strip().lower()[:40])
        if word in ("none", "nan", ""):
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


def with_reasoning(message: dict[str, Any], thought: str | None) -> dict[str, Any]:
    """Under the two names that Transformers gives it, or without any."""
    plain = {key: value for key, value in message.items() if key.lower() not in _REASONINGS}
    return plain | {REASONING: thought, "thinking": thought} if thought else plain


def _call(given: Any, what: str) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, and a template takes the object."""
    call = decoded(given, f"a tool call of {what}", dict)
    if "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = decoded(call["function"], f"a tool call of {what}", dict)
    spelt = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
    unknown = function.keys() - {"name", "id", "type", *_ARGUMENTS}
    if not isinstance(function.get("name"), str) or (unknown and spelt is None):
        raise UsageError(
            f"a tool call of {what} has the fields {', '.join(map(repr, list(function)[:8]))}",
            remedy='give "tool_calls": [{"function": {"name": ..., "arguments": {...}}}]',
        )
    arguments = decoded(spelt or {}, f"`arguments` in {what}", dict)
    return (
        {"type": "function"}
        | call
        | {"function": {"name": function["name"], "arguments": arguments}}
    )


def _calls(given: Any, what: str) -> list[dict[str, Any]]:
    listed = decoded(given or [], f"the tool calls of {what}", object)
    listed = listed if isinstance(listed, list) else [listed]
    _check_count(len(listed))
    return [_call(each, what) for each in listed]


def _thoughts_apart(content: Any) -> tuple[list[Any], Any]:
    """Of a content in parts, those that are reasoning, and the others."""
    if not isinstance(content, list):
        return [], content
    thoughts = [
        each for each in content if isinstance(each, dict) and each.get("type") in _REASONINGS
    ]
    texts = [each.get(each["type"]) or each.get("text") for each in thoughts]
    return texts, [each for each in content if each not in thoughts]


def _answer(content: Any, more: dict[str, Any], what: str) -> dict[str, Any]:
    thoughts, content = _thoughts_apart(content or more.get("refusal") or content)
    thoughts += [value for key, value in more.items() if key.lower() in _REASONINGS]
    texts = dict.fromkeys(text_of(each, f"the reasoning of {what}") for each in thoughts)
    calls = [call for key in _CALLS if key in more for call in _calls(more.pop(key), what)]
    message = {"role": ASSISTANT, "content": text_of(content, f"the content of {what}"), **more}
    message = with_reasoning(message, "\n\n".join(filter(str.strip, texts)))
    return message | {"tool_calls": calls} if calls else message


def _message(given: Any, number: int) -> tuple[dict[str, Any], bool]:
    """The message, and whether it is an answer to learn."""
    what = f"message {number}"
    if not isinstance(given, dict):
        raise UsageError(f"{what} is no object", remedy='give {"role": ..., "content": ...}')
    own = {key.lower(): value for key, value in given.items() if key.lower() in _OURS}
    more = {k: v for k, v in given.items() if k.lower() not in _OURS and v not in (None, [])}
    if not (own.keys() & {"content", "value"} or more.keys() & _CALLS):
        raise UsageError(f"{what} has no content", remedy='give {"role": ..., "content": ...}')
    role = _role(own.get("role") or own.get("from"), what)
    content = own.get("value") if own.get("content") is None else own["content"]
    if role == _CALL:
        role, content, more = ASSISTANT, "", more | {_CALL: content}
    if role == ASSISTANT:
        message = _answer(content, more, what)
        says = message["content"].strip() or message.keys() & {"tool_calls", REASONING}
        return message, bool(says) and is_wanted(own)
    if not (role in ("tool", "ipython") and isinstance(content, dict)):
        content = text_of(content, f"the content of {what}")
    others = {k: v for k, v in more.items() if k not in (*_CALLS, *_REASONINGS)}
    return {"role": role, "content": content, **others}, False


def _check_count(count: int) -> None:
    if count > MOST_MESSAGES:
        raise UsageError(
            f"it has {count:,} messages and tool calls, and the limit is {MOST_MESSAGES:,}",
            remedy="split the conversation",
        )


def make(given: list[Any], in_prompt: int, system: str, variables: dict[str, Any]) -> Chat:
    """The first `in_prompt` of the messages are never learnt."""
    _check_count(len(given))
    turns = [_message(each, number) for number, each in enumerate(given, 1)]
    _check_count(len(given) + sum(len(message.get("tool_calls", ())) for message, _ in turns))
    turns = [(message, learnt and n >= in_prompt) for n, (message, learnt) in enumerate(turns)]
    if system and turns and turns[0][0]["role"] != "system":
        turns.insert(0, ({"role": "system", "content": system}, False))
    elif system and turns and system.strip() != turns[0][0]["content"].strip():
        raise UsageError(
            "it has two system prompts, in a field and in a message",
            remedy="keep one; data.columns.system=null leaves the field out",
        )
    answers = [number for number, (_, learnt) in enumerate(turns) if learnt]
    return Chat([message for message, _ in turns], answers, variables)
