"""Whether files hold conversations, and their records, each with its place."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxrig.config.schema import DataConfig
from jaxrig.data import chats, records
from jaxrig.text import open_text

Place = Callable[[], str]  # finding a line takes time, so it is done only for an error


def rows_of(whole: Any, field: str | None) -> list[Any]:
    """Of a file that is one JSON object: a conversation, or a table of them."""
    if not isinstance(whole, dict):
        return [whole]
    for rows in whole.values():
        is_table = isinstance(rows, list) and rows and isinstance(rows[0], dict)
        if is_table and chats.has_form(rows[0], field):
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
    names = [field] if field else chats.KEY_FIELDS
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
        wanted = (*chats.FIELDS, field or records.DEFAULT_FIELD)
        return [name for each in wanted for name in records.matching(names, each)] or names[:1]

    for number, row in enumerate(records.table_rows(path, kind, columns), 1):
        yield partial(str, f"{path}, row {number}"), {k: _without_nulls(row[k]) for k in row}


def read(path: Path, kind: str, field: str | None) -> Iterator[tuple[Place, Any]]:
    if kind == "JSON":
        return _json(path, field)
    return _csv(path, field) if kind == "CSV" else _table(path, kind, field)


def first_record(kinds: dict[Path, str], field: str | None) -> dict[str, Any]:
    for path, kind in kinds.items():
        if kind == "CSV":
            names = [field] if field else chats.KEY_FIELDS
            headers = (records.csv_names(path, name) for name in names)
            header = next((each for each in headers if chats.has_form(each, field)), None)
            if header is None:
                return {}
        if kind in records.READERS:
            for _, record in read(path, kind, field):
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
    return not data.field and chats.has_form(record) and (asked or not texts)
