"""A record as a conversation: a list of messages, or a question and an answer.

What could be read in two ways is refused, and `Chat.unused` names each field that was not read.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrig.config.schema import DataConfig
from jaxrig.data import cells, chats, rows
from jaxrig.data.chats import ASSISTANT, Chat, text_of
from jaxrig.data.fields import (
    Fields,
    Form,
    columns_of,
    is_filled,
    listed,
    named,
    plain,
    refuse_missing,
)
from jaxrig.data.records import DEFAULT_FIELD, READERS
from jaxrig.util.errors import UsageError

_BETWEEN = "\n\n"  # fields that are joined
_JOINED_AS_THEY_ARE = {"prompt", "completion"}  # as TRL does, where there is no template
_NO_CHANCE = 16  # a text of so many characters is not in another by chance
_SAYS_NO = ("false", "0", "no")
_NAME_THEM = "data.columns.prompt=[NAME,NAME] data.columns.completion=NAME"


def _list(values: dict[str, Any]) -> list[Any]:
    """The items of these fields, one after another."""
    items = []
    for name, value in values.items():
        what = f"the field {name!r}"
        value = cells.parsed(value, what)
        columns = list(value.values()) if isinstance(value, dict) else []
        if columns and all(isinstance(x, list) and len(x) == len(columns[0]) for x in columns):
            # as `datasets` stores a sequence of objects
            value = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        if not isinstance(value, list):
            raise UsageError(f"{what} holds {type(value).__name__}", remedy="give a list there")
        items += value
    return items


def _text(value: Any, name: str, is_whole: bool = False) -> str:
    """A list of passages is joined. A whole question or answer must be one text."""
    what = f"the field {name!r}"
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        return text_of(value, what)
    if is_whole and len(value) > 1:
        raise UsageError(
            f"{what} holds a list of {len(value):,} texts",
            remedy="give a record one text there, or messages that each have a role",
        )
    return _BETWEEN.join(value)


def _joined(values: dict[str, Any], whole: Sequence[str] = ()) -> str:
    return _BETWEEN.join(_text(value, name, name in whole) for name, value in values.items())


def _side(values: dict[str, Any], whole: Sequence[str], role: str) -> tuple[list[Any], bool]:
    """The messages of a question or an answer, and whether it is a plain text."""
    lists = {name: cells.messages_in(x, f"the field {name!r}") for name, x in values.items()}
    if not any(lists.values()):
        return [{"role": role, "content": _joined(values, whole)}], True
    if not all(lists.values()):
        raise UsageError(
            f"of the fields {listed(values)}, some are messages and some are text",
            remedy=f"name those that are to be read: {_NAME_THEM}",
        )
    return [message for each in lists.values() for message in each or ()], False


def _refuse_doubt(fields: Fields, form: Form, parts: list[str], question: str) -> None:
    """A `text` that has the question in it is the conversation, written out."""
    for name in fields.among(form.doubts, ""):
        value = fields.get(name)
        if is_filled(value) and "".join(question.split()) not in "".join(str(value).split()):
            key, own = "data.columns.prompt", ",".join(parts)
            raise UsageError(
                f"the field {name!r} may be a part of the question, or not",
                remedy=f"set {key}=[{own},{name}] or {key}=[{own}]"
                + "; data.field=text reads documents" * (name == DEFAULT_FIELD),
            )


def _question(fields: Fields, form: Form, prompts: list[str]) -> dict[str, Any]:
    """A `prompt` that was made from the fields beside it does not get them again."""
    parts = [*fields.among(form.before, ""), *prompts, *fields.among(form.after, "")]
    values = fields.take(parts)
    _refuse_doubt(fields, form, parts, str(values.get(prompts[0], "")))
    made = "" if fields.columns.get("prompt") else str(values.get("prompt", ""))
    return {
        name: value
        for name, value in values.items()
        if name == "prompt" or len(str(value)) < _NO_CHANCE or str(value) not in made
    }


def _history(fields: Fields) -> list[Any]:
    items = _list(fields.of("history"))
    if all(map(cells.is_message, items)):
        return items
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise UsageError(
            "the history is no list of pairs",
            remedy="give [[question, answer]], or set data.columns.history=null",
        )
    return [
        {"role": role, "content": text}
        for pair in items
        for role, text in zip(("user", ASSISTANT), pair, strict=True)
    ]


def _given(fields: Fields, form: Form) -> tuple[list[Any], int, str | None]:
    """The messages as the record has them, how many of them are its prompt, and Chat.joint."""
    prompts, answers = fields.sides(form) or ([], [])
    if not answers:
        return _list(fields.take(prompts)), 0, None
    for role, names in (("prompt", prompts), ("completion", answers)):
        if len(names) > 1 and not fields.columns.get(role):
            raise UsageError(
                f"each of the fields {listed(names)} could be the {role}",
                remedy=f"name one, or several to join, as in data.columns.{role}={names[0]}",
            )
    question = _question(fields, form, prompts)
    prompt, asks_text = _side(question, prompts, "user")
    answer, says_text = _side(fields.take(answers), answers, ASSISTANT)
    if answer[: len(prompt)] == prompt:  # a `chosen` is often the whole conversation
        answer = answer[len(prompt) :]
    if (reasoning := _joined(fields.of("reasoning"))) and answer and isinstance(answer[-1], dict):
        answer[-1] = answer[-1] | {"reasoning_content": reasoning}
    history = _history(fields)
    joint = None
    if asks_text and says_text and not (history or reasoning):
        joint = "" if {*prompts, *question, *answers} <= _JOINED_AS_THEY_ARE else "\n"
    messages = history + prompt + answer
    if not question and joint != "":  # an answer to nothing; a completion may stand alone
        return messages, len(messages), joint
    return messages, 0 if asks_text else len(history) + len(prompt), joint


def _variables(fields: Fields) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, value in fields.of("variables").items():
        variables |= chats.decoded(cells.parsed(value, name), name, dict)
    lists = fields.of("tools")
    functions = _list({"functions": lists.pop("functions", [])})  # OpenAI's older form
    tools = _list(lists) + [
        each if "function" in each else {"type": "function", "function": each}
        for each in (chats.decoded(each, "a function", dict) for each in functions)
    ]
    return variables | {"tools": tools} if tools else variables


def _is_wanted(fields: Fields, form: Form) -> bool:
    """By the marks on the whole record. A `label` may be a class, or the answer itself."""
    wanted = True
    for name, value in fields.of("weight").items():
        word = str(value).strip().lower().removesuffix(".0")
        remedy = (
            f"set data.columns.weight={name} if 0 or false means that the answer is not to be "
            "learnt, and data.columns.weight=null if the field means something else"
        )
        if name == "label" and "weight" not in fields.columns:
            is_class = word.lstrip("-").isdecimal() and word not in ("0", "1")
            if word not in form.labels and (word in _SAYS_NO or (is_class and "0" in form.labels)):
                raise UsageError(
                    f"'label' is {word}, which may be a mark or a class", remedy=remedy
                )
            if word not in (*form.labels, "true"):
                fields.used.discard(fields.key(name))
                continue
        try:
            wanted &= chats.is_wanted({"weight": value})
        except UsageError:
            cause = f"{name!r} is {str(value)[:40]!r}, and an answer either counts or does not"
            raise UsageError(cause, remedy=f"give 1 or 0 there; or {remedy}") from None
    return wanted


def chat_of(record: Any, data: DataConfig) -> Chat:
    if record is None:
        return Chat([], [], {})
    if isinstance(record, list) and cells.messages_in(record, "it"):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise UsageError(
            f"it holds {type(record).__name__} where a record should be",
            remedy='give objects such as {"messages": [...]}',
        )
    fields = Fields(record, columns_of(data))
    form = fields.form()
    if form is None:
        refuse_missing(record, fields.columns, "it")
        raise UsageError(
            f"this is no conversation; its fields are {listed(record)}",
            remedy=f"give every record messages, or a question and an answer: {_NAME_THEM}",
        )
    given, in_prompt, joint = _given(fields, form)
    if not given and not fields.columns and is_filled(fields.get(DEFAULT_FIELD)):
        raise UsageError("it has a text, and no messages", remedy="data.field=text reads documents")
    systems = fields.of("system")
    system = _BETWEEN.join(dict.fromkeys(_text(value, name) for name, value in systems.items()))
    chat = chats.make(given, in_prompt, system, _variables(fields))
    return chat._replace(
        answers=chat.answers if _is_wanted(fields, form) else [],
        joint=None if "tools" in chat.variables else joint,
        unused=tuple(str(name) for name in record if name not in fields.used and plain(name)),
    )


def read(path: Path, kind: str, data: DataConfig) -> Iterator[tuple[rows.Place, Any]]:
    """A record may lack a field that data.columns names. If all do, the name is a slip."""
    columns = columns_of(data)
    missing, names = named(columns), None
    for place, record in rows.read(path, kind, data):
        if missing and isinstance(record, dict):
            fields = Fields(record, columns)
            still = [name for name in missing if fields.key(name) is None]
            if names is None or still != missing:
                missing, names = still, {**(names or {}), **dict.fromkeys(record)}
            if kind != "JSON":
                refuse_missing(names, columns, str(path))
        yield place, record
    if names is not None:
        refuse_missing(names, columns, str(path))


def are_conversations(kinds: dict[Path, str], data: DataConfig) -> bool:
    """By the first record. A `text` beside a conversation is read only if data.field names it."""
    tables = {path: kind for path, kind in kinds.items() if kind in READERS}
    if any(data.columns.values()):
        return bool(tables)
    place, record = rows.first(tables, data)
    try:
        return _is_conversation(record, data)
    except UsageError as error:
        raise UsageError(f"{place()}: {error.cause}", **error.details) from None


def _is_conversation(record: Any, data: DataConfig) -> bool:
    if isinstance(record, list):
        return any(map(cells.is_message, record))
    if not isinstance(record, dict):
        return False
    fields = Fields(record, columns_of(data))
    if not data.field:
        return fields.form() is not None
    if fields.key(data.field) is None:
        return False
    value = fields.get(data.field)
    asked = data.loss == "answers" or data.chat_template is not None
    has_objects = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    return asked or has_objects or bool(cells.messages_in(value, f"the field {data.field!r}"))
