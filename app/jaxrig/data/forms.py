"""A record as a conversation, in the form that chat templates take. Four forms are read:

{"messages": [{"role": ..., "content": ...}]}       OpenAI's and Transformers'
{"conversations": [{"from": ..., "value": ...}]}    ShareGPT's
{"prompt": ..., "completion": ...}                  each a text, or a list of messages
{"instruction": ..., "input": ..., "output": ...}   Alpaca's
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxrig.config.schema import DataConfig
from jaxrig.data import chats, records
from jaxrig.data.chats import ASSISTANT, Chat, decoded, text_of
from jaxrig.util.errors import UsageError
from jaxrig.util.text import open_text

LISTS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("instruction", "output"))
KEY_FIELDS = (*LISTS, *(first for first, _ in _PAIRS))  # every record has one of these
FIELDS = (*KEY_FIELDS, "completion", "output", "input", "system", "history", "tools")
FIELDS += ("chat_template_kwargs",)


def _plain(names: Iterable[Any]) -> set[str]:
    return {str(name).strip().lower() for name in names}


def has_form(names: Iterable[Any], field: str | None = None) -> bool:
    """Whether a record with these fields is a conversation. `field` may name its list."""
    plain = _plain(names)
    lists = _plain([field] if field else LISTS)
    return bool(plain & lists) or any(plain.issuperset(pair) for pair in _PAIRS)


def _turns(value: Any, name: str, role: str) -> list[Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return value
    return [{"role": role, "content": text_of(value, f"the field {name!r}")}]


def _alpaca(record: dict[str, Any]) -> list[Any]:
    texts = [text_of(record.get(name), f"the field {name!r}") for name in ("instruction", "input")]
    pairs = [
        *decoded(record.get("history") or [], "the field 'history'", list),
        ["\n\n".join(text for text in texts if text.strip()), record["output"]],
    ]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UsageError(
            "the field 'history' is no list of pairs", remedy="give [[question, answer]]"
        )
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", ASSISTANT), pair, strict=True)
    ]


def _given(record: dict[str, Any], field: str | None) -> tuple[list[Any], int]:
    """The messages as the record has them, and how many of them are its prompt."""
    lists = [name for name in _plain([field] if field else LISTS) if name in record]
    filled = sorted(name for name in lists if record[name])
    if filled:
        return decoded(record[filled[0]], f"the field {filled[0]!r}", list), 0
    if record.keys() >= {"prompt", "completion"}:
        prompt = _turns(record["prompt"], "prompt", "user")
        return prompt + _turns(record["completion"], "completion", ASSISTANT), len(prompt)
    if record.keys() >= {"instruction", "output"}:
        return _alpaca(record), 0
    if lists:
        return [], 0
    raise UsageError(
        f"this is no conversation; its fields are {', '.join(map(repr, list(record)[:12]))}",
        remedy="give every record messages, conversations, prompt and completion, or "
        "instruction and output",
    )


def chat_of(record: Any, data: DataConfig) -> Chat:
    field = data.field
    if record is None:
        return Chat([], [], {})
    if not isinstance(record, dict):
        raise UsageError(
            f"it holds {type(record).__name__} where a record should be",
            remedy='give objects such as {"messages": [...]}',
        )
    record = {str(name).strip().lower(): value for name, value in record.items()}
    given, in_prompt = _given(record, field)
    variables = decoded(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    if record.get("tools"):
        variables = variables | {"tools": decoded(record["tools"], "the field 'tools'", list)}
    system = text_of(record.get("system"), "the field 'system'")
    return chats.make(given, in_prompt, system, variables)


Place = Callable[[], str]  # finding a line takes time, so it is done only for an error


def rows_of(whole: Any, field: str | None) -> list[Any]:
    """Of a file that is one JSON object: a conversation, or a table of them."""
    if not isinstance(whole, dict):
        return [whole]
    for rows in whole.values():
        is_table = isinstance(rows, list) and rows and isinstance(rows[0], dict)
        if is_table and has_form(rows[0], field):
            return rows
    return [whole]


def _json(path: Path, field: str | None) -> Iterator[tuple[Place, Any]]:
    with open_text(path, newline="\n") as file:
        values = records.JsonValues(path, file)
        in_array = values.peek() == "["
        for number, value in enumerate(values):
            if number or in_array:
                yield values.place, value
                continue
            first = values.place()
            rows = [value] if values.peek() else rows_of(value, field)
            for count, row in enumerate(rows, 1):
                yield partial(str, first if row is value else f"{path}, record {count}"), row


def _csv(path: Path, field: str | None) -> Iterator[tuple[Place, Any]]:
    names = [field] if field else KEY_FIELDS
    found = (name for name in names if records.matching(records.csv_names(path, name), name))
    for line, header, row in records.csv_rows(path, next(found, names[0])):
        yield partial(str, f"{path}, line {line}"), dict(zip(header, row, strict=False))


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _table(path: Path, kind: str, field: str | None) -> Iterator[tuple[Place, Any]]:
    def columns(names: list[str]) -> list[str]:
        wanted = (*FIELDS, field or records.DEFAULT_FIELD)
        return [name for each in wanted for name in records.matching(names, each)] or names[:1]

    for number, row in enumerate(records.table_rows(path, kind, columns), 1):
        yield partial(str, f"{path}, row {number}"), {k: _without_nulls(row[k]) for k in row}


def _read(path: Path, kind: str, field: str | None) -> Iterator[tuple[Place, Any]]:
    if kind == "JSON":
        return _json(path, field)
    return _csv(path, field) if kind == "CSV" else _table(path, kind, field)


def read(path: Path, kind: str, data: DataConfig) -> Iterator[tuple[Place, Any]]:
    return _read(path, kind, data.field)


def first_record(kinds: dict[Path, str], field: str | None) -> dict[str, Any]:
    for path, kind in kinds.items():
        if kind == "CSV":
            names = [field] if field else KEY_FIELDS
            headers = (records.csv_names(path, name) for name in names)
            header = next((each for each in headers if has_form(each, field)), None)
            if header is None:
                return {}
        if kind in records.READERS:
            for _, record in _read(path, kind, field):
                if record is not None:
                    return record if isinstance(record, dict) else {}
    return {}


def are_conversations(record: dict[str, Any], data: DataConfig) -> bool:
    """By the first record. Where it has a text as well, that is read, unless the settings ask."""
    asked = data.loss == "answers" or data.chat_template is not None
    texts = [record[name] for name in records.matching(record, data.field)]
    if data.field and texts:
        value = texts[0]
        return asked or (isinstance(value, list) and any(isinstance(x, dict) for x in value))
    return not data.field and has_form(record) and (asked or not texts)
