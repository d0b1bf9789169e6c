"""The records of a JSON, CSV, Parquet or Arrow file that may hold conversations, as a stream."""

import fnmatch
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jaxrig.config.schema import DataConfig
from jaxrig.data import fields, objects, records
from jaxrig.data.fields import Columns
from jaxrig.util.errors import UsageError
from jaxrig.util.text import open_text

Place = Callable[[], str]  # finding a line takes time, so it is done only for an error
Rows = Iterator[tuple[Place, Any]]


def _is_only_scored(path: Path, data: DataConfig) -> bool:
    if data.validation in (None, data.path):
        return False
    pattern = os.path.abspath(os.path.expanduser(str(data.validation)))
    file = Path(os.path.abspath(path))
    return file.is_relative_to(pattern) or fnmatch.fnmatch(str(file), pattern.replace("**/", "*"))


def _has_nested(value: Any, columns: Columns) -> bool:
    """If `page.body` is named, {"page": {"body": ...}} is a record, and no column with an index."""
    parts = (name.split(".") for name in fields.named(columns) if "." in name)
    return isinstance(value, dict) and any(
        isinstance(value.get(outer), dict) and records.matching(value[outer], inner)
        for outer, inner, *_ in parts
    )


def _json(path: Path, data: DataConfig) -> Rows:
    columns = fields.columns_of(data)
    keys_of = partial(fields.keys_of, columns=columns)
    with open_text(path, newline="\n") as file:
        values = records.JsonValues(path, file)
        in_array = values.peek() == "["
        for number, value in enumerate(values):
            if number or in_array:
                yield values.place, value
                continue
            first, rows = values.place(), [value]
            if not (values.peek() or _has_nested(value, columns)):
                try:
                    rows = objects.records_of(value, keys_of, _is_only_scored(path, data))
                except UsageError as error:
                    raise UsageError(f"{path}: {error.cause}", **error.details) from None
            for count, row in enumerate(rows, 1):
                yield partial(str, first if row is value else f"{path}, record {count}"), row


def _key_column(path: Path, top: records.Top, columns: Columns) -> str | None:
    """The one by which the header and the delimiter are found."""
    found = None
    for name in fields.key_fields(columns) + [records.DEFAULT_FIELD] * (not columns):
        header = records.csv_names(path, top, name)
        if records.matching(header, name):
            if fields.keys_of(header, columns) or name == records.DEFAULT_FIELD:
                return name
            found = found or name
    return found


def _csv(path: Path, top: records.Top, columns: Columns) -> Rows:
    key = _key_column(path, top, columns)
    if key is None:
        if names := records.csv_names(path, top, None):
            fields.refuse_missing(names, columns, f"the header of {path}")
            raise UsageError(
                f"the header of {path} names no conversation: {fields.listed(names)}",
                remedy="name the columns with data.columns, or leave the file out",
            )
        return
    header = [name.strip() for name in records.csv_names(path, top, key)]
    if twice := {name for name in fields.may_be_read(header, columns) if header.count(name) > 1}:
        raise UsageError(
            f"the header of {path} has {fields.listed(sorted(twice))} twice", remedy="rename one"
        )
    needed = max(map(header.index, fields.keys_of(header, columns)), default=0)
    for line, _, row in records.csv_rows(path, top, key):
        if len(row) <= needed:
            raise UsageError(
                f"{path}, line {line} has {len(row)} cells, and the header {len(header)}",
                remedy="mend that row; if it is the last, the file was cut short",
            )
        yield partial(str, f"{path}, line {line}"), dict(zip_longest(header, row[: len(header)]))


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _table(path: Path, kind: str, columns: Columns) -> Rows:
    """The columns that are not loaded, such as images, are there as nulls."""
    blank: dict[str, None] = {}

    def choose(names: list[str]) -> list[str]:
        blank.update(dict.fromkeys(names))
        return fields.may_be_read(names, columns) or names[:1]

    for number, row in enumerate(records.table_rows(path, kind, choose), 1):
        yield (
            partial(str, f"{path}, row {number}"),
            blank | {k: _without_nulls(row[k]) for k in row},
        )


def read(path: Path, kind: str, data: DataConfig) -> Rows:
    if kind == "JSON":
        return _json(path, data)
    columns = fields.columns_of(data)
    return (
        _csv(path, records.csv_top(path), columns) if kind == "CSV" else _table(path, kind, columns)
    )


def first(kinds: dict[Path, str], data: DataConfig) -> tuple[Place, Any]:
    columns = fields.columns_of(data)
    for path, kind in kinds.items():
        top = records.csv_top(path) if kind == "CSV" else None
        if top and _key_column(path, top, columns) is None:
            break
        for place, record in _csv(path, top, columns) if top else read(path, kind, data):
            if record is not None:
                return place, record
    return str, None
