"""The text field of each record of a JSON, CSV, Parquet or Arrow file, as a stream.

Each reader yields a string for a record, or None where its text is null. What could be read in
two ways is refused, with the line.
"""

import csv
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from jaxrig.util.errors import UsageError, closest
from jaxrig.util.text import BLOCK, head, open_bytes, open_text

DEFAULT_FIELD = "text"
MOST_CHARACTERS = 1 << 27  # of one record, which is held in memory whole; a long novel has 2**22
MOST_PARTS = 1 << 22  # of one record: an empty one takes 25 times its text in memory
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")  # files joined by cat have marks in the middle
_LONGEST_LITERAL = 16  # a JSON error this near to the end of a block may be the block's fault
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 20  # how far down a spreadsheet's header may be
_LONGEST_NAME = 1 << 16
_TABLE_ROWS = 256
_FEATHER = b"ARROW1\0\0"
Top = dict[str, list[list[str]]]  # the first rows of a CSV file, as each delimiter splits them
Columns = Callable[[list[str]], list[str]]  # from those of a file to those that are to be read


def matching(names: Iterable[str], field: str | None) -> list[str]:
    """The names that mean the field: itself, or else itself in another letter case."""
    names, wanted = list(names), field or DEFAULT_FIELD
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().lower() == wanted.strip().lower()]


def _the_field(names: Iterable[str], field: str | None, place: str) -> str:
    names = list(names)
    found = matching(names, field)
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(
            f"{place} has several fields that could be the text: {', '.join(found)}",
            remedy="name one exactly with data.field, or rename the others",
        )
    listed = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    raise UsageError(
        f"{place} has no field {field or DEFAULT_FIELD!r}; its fields are {listed}",
        closest=closest(field or DEFAULT_FIELD, names),
        remedy="name the one to train on with data.field=NAME; every record needs it, if only as "
        "null. For questions and answers, set data.columns.prompt and data.columns.completion",
    )


def _not_text(place: str, name: str, kind: str) -> UsageError:
    return UsageError(
        f"{place}: the field {name!r} holds {kind}, not text",
        remedy="name a field of strings with data.field; save token ids as a .npy file",
    )


def _too_long(place: str) -> UsageError:
    return UsageError(
        f"{place} has a record of more than {MOST_CHARACTERS:,} characters, which is the limit",
        remedy="write one record a line, and give a text that is so long as a .txt file",
    )


class JsonValues:
    """The values of a file, one at a time: lines, the items of an array, or indented objects."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self.file = path, file
        self.buffer = ""
        self.start = self.end = 0  # of the latest value, in the buffer
        self.lines_before = 0
        self.decode = json.JSONDecoder().raw_decode

    def place(self, position: int | None = None) -> str:
        lines = self.buffer.count("\n", 0, self.start if position is None else position)
        return f"{self.path}, line {self.lines_before + lines + 1}"

    def __iter__(self) -> Iterator[Any]:
        first = self.peek()
        if first == "[":
            yield from self._items()
            if self.peek():
                raise self._broken("More follows the array; a record must be an object", self.end)
        while self.peek():
            yield self._value()

    def peek(self) -> str:
        """Skip white space, and give the next character; none at the end of the file."""
        while not (found := _NOT_SPACE.search(self.buffer, self.end)):
            self.end = len(self.buffer)
            if not self._read_more():
                return ""
        self.end = found.start()
        return found[0]

    def _items(self) -> Iterator[Any]:
        self.end += 1
        while self.peek() != "]":
            yield self._value()
            after = self.peek()
            if after == ",":
                self.end += 1
            elif after != "]":
                raise self._broken("Expecting ',' or ']'", self.end)
        self.end += 1

    def _value(self) -> Any:
        while True:
            self.start = self.end
            try:
                value, self.end = self.decode(self.buffer, self.start)
                return value
            except json.JSONDecodeError as error:
                at_the_end = error.pos >= len(self.buffer) - _LONGEST_LITERAL
                cut = at_the_end or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._broken(reason, error.pos) from None
            except RecursionError:
                raise UsageError(
                    f"{self.place()} is nested too deep: the limit is about 1,000 levels",
                    remedy="write records that are flat objects",
                ) from None
            except ValueError as error:  # a number with thousands of digits
                raise self._broken(str(error).partition(":")[0], self.start) from None

    def _read_more(self) -> bool:
        begun = len(self.buffer) - self.end
        if begun > MOST_CHARACTERS:
            raise _too_long(self.place())
        if sum(self.buffer.count(mark, self.end) for mark in "[{") > MOST_PARTS:
            raise UsageError(
                f"{self.place()} has a record of more than {MOST_PARTS:,} objects and lists, "
                "which is the limit",
                remedy="write one record a line",
            )
        more = self.file.read(min(max(BLOCK, begun), MOST_CHARACTERS + 1 - begun))
        if more:
            self.lines_before += self.buffer.count("\n", 0, self.end)
            self.buffer = self.buffer[self.end :] + more
            self.start = self.end = 0
        return bool(more)

    def _broken(self, reason: str, position: int) -> UsageError:
        found = self.buffer[position : position + 20].partition("\n")[0]
        return UsageError(
            f"{self.place(position)} is not valid JSON: {reason}, at {found!r}",
            remedy="mend or remove that line; if it is the last, the file was cut short",
        )


def json_texts(path: Path, field: str | None) -> Iterator[str | None]:
    wanted = field or DEFAULT_FIELD
    with open_text(path, newline="\n") as file:  # the quickest way to leave line ends alone
        values = JsonValues(path, file)
        in_array = values.peek() == "["
        for number, value in enumerate(values):
            if type(value) is dict and type(text := value.get(wanted)) is str:
                yield text  # the usual case, kept quick
                continue
            records = [value]
            if number == 0 and not in_array and not values.peek():
                records = unwrapped(value, field)
            for record in records:
                yield _json_text(record, field, values)


def unwrapped(whole: Any, field: str | None) -> list[Any]:
    """The records of a file that is one object: {"data": [...]}, or a table by columns."""
    if not isinstance(whole, dict):
        return [whole]
    if names := matching(whole, field):
        column = whole[names[0]]
        if isinstance(column, dict) and all(key.isdigit() for key in column):
            column = list(column.values())  # as pandas writes it
        return [{names[0]: text} for text in column] if isinstance(column, list) else [whole]
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    tables = [rows for rows in lists if isinstance(rows[0], dict)]
    return tables[0] if len(tables) == 1 else [whole]


def _json_text(record: Any, field: str | None, values: JsonValues) -> str | None:
    if record is None or isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise UsageError(
            f"{values.place()} holds {type(record).__name__} where a record should be",
            remedy='give objects such as {"text": "..."}; save token ids as a .npy file',
        )
    if field and "." in field and not matching(record, field):
        outer, _, inner = field.partition(".")
        if isinstance(record.get(outer), dict):
            return _json_text(record[outer], inner, values)
    found = matching(record, field)
    name = found[0] if len(found) == 1 else _the_field(record, field, values.place())
    text = record[name]
    if text is None or isinstance(text, str):
        return text
    if text != text:  # NaN, which is how Python's json writes a missing value of pandas
        return None
    raise _not_text(values.place(), name, type(text).__name__)


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    while line := file.readline(MOST_CHARACTERS + 1):
        if len(line) > MOST_CHARACTERS:
            raise _too_long(str(path))
        yield line


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _has_tabs(row: list[str]) -> bool:
    """No name has a tab within it, so such a row was split by the wrong delimiter."""
    return any("\t" in cell.strip() for cell in row)


def _header_row(rows: list[list[str]], field: str | None, delimiter: str) -> int | None:
    """The row that names the field, if there is only a title above it."""
    widest_title, others = 0, set(_DELIMITERS) - {delimiter}
    for number, row in enumerate(rows):
        # Below a row that is as full, "text" is a value and not a name. And cells that hold the
        # same delimiter as the first row does were split in the wrong places.
        split_wrongly = number and others & set("".join(row)) & set("".join(rows[0]))
        if matching(row, field) and _filled(row) > widest_title and not split_wrongly:
            return number
        ends_title = not _filled(row) or row[0].startswith("sep=")  # the latter is Excel's
        widest_title = 0 if ends_title else max(widest_title, _filled(row))
    return None


def csv_top(path: Path) -> Top:
    csv.field_size_limit(MOST_CHARACTERS)
    top = {}
    for delimiter in _DELIMITERS:
        with open_text(path) as file:
            rows = itertools.islice(
                csv.reader(_lines(path, file), delimiter=delimiter), _TITLE_ROWS
            )
            try:
                top[delimiter] = [[cell[:_LONGEST_NAME] for cell in row] for row in rows]
            except csv.Error:  # a cell is past the limit
                raise _too_long(str(path)) from None
    return top


def _csv_header(path: Path, top: Top, field: str | None) -> tuple[str, int, list[str]]:
    """The delimiter, the rows above the header, and the header.

    A name may hold a comma, so several delimiters may give a header with the field. The highest
    header counts, and then the one that the rows below it fit best.
    """
    headers, first_rows = defaultdict(list), []
    for delimiter, rows in top.items():
        above = _header_row(rows, field, delimiter)
        if above is not None and not _has_tabs(rows[above]):
            ragged = sum(len(row) != len(rows[above]) for row in rows[above:] if _filled(row))
            headers[above, ragged].append((delimiter, above, rows[above]))
        first_rows.append(next((row for row in rows if _filled(row)), []))
    if not headers:
        return ",", 0, max(first_rows, key=lambda row: (not _has_tabs(row), len(row)))
    best = headers[min(headers)]
    rivals = [repr(delimiter) for delimiter, _, header in best if len(header) > 1]
    if len(rivals) > 1:
        raise UsageError(
            f"the columns of {path} may be divided by {' or by '.join(rivals)}",
            remedy="rename the columns, so that no name holds either",
        )
    return best[0]


def csv_rows(path: Path, top: Top, field: str | None) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's line, the header, and the row. `field` is a column that every row must have."""
    delimiter, above, header = _csv_header(path, top, field)
    if not header:
        return
    column = header.index(_the_field(header, field, f"the header of {path}"))
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if spaced:
        header = [name.lstrip(" ") for name in header]
    if len(header) == 1:
        delimiter = _NO_DELIMITER  # one column does not show its delimiter, so commas are text
    with open_text(path) as file:
        lines = _lines(path, file)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        line = 1
        try:
            for number, row in enumerate(rows):
                if number > above and row != header and any(map(str.strip, row)):
                    if len(row) <= column or any(row[len(header) :]):
                        raise csv.Error(f"it has {len(row)} cells and the header {len(header)}")
                    yield line, header, row
                line = rows.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line} is not a row of the table: {error}",
                remedy='put text that holds delimiters, quotes or line ends in "quotes", with '
                "each quote doubled; if it is the last row, the file was cut short",
            ) from None


def csv_texts(path: Path, field: str | None) -> Iterator[str | None]:
    column = None
    for _, header, row in csv_rows(path, csv_top(path), field):
        if column is None:
            column = header.index(matching(header, field)[0])
        yield row[column]


def csv_names(path: Path, top: Top, field: str | None) -> list[str]:
    """The header that has the field, or else the first row."""
    return _csv_header(path, top, field)[2]


def _parquet_rows(path: Path, file: IO[bytes], choose: Columns) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
    names = choose(table.schema_arrow.names)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            is_read = column.path_in_schema.partition(".")[0] in names
            if (
                is_read
                and column.total_uncompressed_size > MOST_CHARACTERS * group.num_rows + BLOCK
            ):
                raise _too_long(str(path))
    for batch in table.iter_batches(_TABLE_ROWS, columns=names, use_threads=False):
        yield from batch.to_pylist()


def _arrow_rows(path: Path, file: IO[bytes], choose: Columns) -> Iterator[dict[str, Any]]:
    """`datasets` writes the streaming format. Feather's has a mark before the same stream."""
    from pyarrow import ipc

    if head(path).startswith(_FEATHER):
        file.read(len(_FEATHER))
    batches = ipc.open_stream(file)
    names = choose(batches.schema.names)
    for batch in batches:
        for first in range(0, len(batch), _TABLE_ROWS):
            yield from batch.select(names).slice(first, _TABLE_ROWS).to_pylist()


def table_rows(path: Path, kind: str, choose: Columns) -> Iterator[dict[str, Any]]:
    import pyarrow  # it is slow to import

    try:
        with open_bytes(path) as file:
            yield from (_parquet_rows if kind == "Parquet" else _arrow_rows)(path, file, choose)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{path} is not a whole {kind} file of text: {error}",
            remedy="download or write it again",
        ) from None


def _table_texts(path: Path, field: str | None, kind: str) -> Iterator[str | None]:
    for row in table_rows(path, kind, lambda names: [_the_field(names, field, str(path))]):
        ((name, text),) = row.items()
        if isinstance(text, bytes):  # older writers do not mark strings
            try:
                text = text.decode()
            except UnicodeDecodeError:
                raise _not_text(str(path), name, "bytes that are not UTF-8") from None
        if text is not None and not isinstance(text, str):
            raise _not_text(str(path), name, type(text).__name__)
        if text and len(text) > MOST_CHARACTERS:
            raise _too_long(str(path))
        yield text


READERS: dict[str, Callable[[Path, str | None], Iterator[str | None]]] = {
    "JSON": json_texts,
    "CSV": csv_texts,
    "Parquet": partial(_table_texts, kind="Parquet"),
    "Arrow": partial(_table_texts, kind="Arrow"),
}
