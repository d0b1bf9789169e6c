"""Protobuf's wire format, and a trace cut into pieces that are each a trace.

jaxlib's parser takes many times the size of what it is given, so it is given a piece at a time.
The numbers of the fields are those of XLA's xplane.proto, and protobuf never changes one.
"""

from collections.abc import Iterator

PLANES, PLANE_NAME = 1, 2
_LINES, _EVENTS = 3, 4
_VARINT, _BYTES, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
PIECE_BYTES = 1 << 20


def varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("not a protobuf message")
    return value | data[at] << shift, at + 1


def fields(data: memoryview) -> Iterator[tuple[int, int | memoryview | None, memoryview]]:
    """Each one's number, its value (None for a fixed-width one), and all of its bytes."""
    at = 0
    while at < len(data):
        start, value = at, None
        key, at = varint(data, at)
        number, kind = divmod(key, 8)
        if kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        elif kind in (_VARINT, _BYTES) and number:
            value, at = varint(data, at)
        else:
            raise ValueError("not a protobuf message")
        end = at + value if kind == _BYTES and value else at
        if end > len(data):
            raise ValueError("the message is cut short")
        yield number, data[at:end] if kind == _BYTES else value, data[start:end]
        at = end


def parts(data: memoryview, wanted: int) -> Iterator[memoryview]:
    """The messages or texts in the fields of that number."""
    for number, value, _ in fields(data):
        if number == wanted and isinstance(value, memoryview):
            yield value


def name_of(plane: memoryview) -> str:
    return bytes(next(parts(plane, PLANE_NAME), b"")).decode(errors="replace")


def planes(trace: bytes) -> list[tuple[str, memoryview]]:
    return [(name_of(plane), plane) for plane in parts(memoryview(trace), PLANES)]


def _field(number: int, content: bytes | bytearray) -> bytes:
    size, length = bytearray(), len(content)
    while length > 0x7F:
        size.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([number * 8 + _BYTES, *size, length]) + content


def _without(data: memoryview, unwanted: int) -> bytearray:
    rest = bytearray()
    for number, _, whole in fields(data):
        if number != unwanted:
            rest += whole
    return rest


def _short_lines(plane: memoryview, size: int) -> Iterator[bytes]:
    for line in parts(plane, _LINES):
        about, events = _without(line, _EVENTS), bytearray()
        for number, _, whole in fields(line):
            if number == _EVENTS:
                events += whole
            if len(events) >= size:
                yield _field(_LINES, about + events)
                events.clear()
        yield _field(_LINES, about + events)


def as_trace(plane: memoryview) -> bytes:
    return _field(PLANES, bytes(plane))


def pieces(plane: memoryview, size: int = PIECE_BYTES) -> Iterator[bytes]:
    """Traces of one plane, each with its tables of names and some of its events."""
    tables, lines = _without(plane, _LINES), bytearray()
    size = max(size, len(tables))
    for line in _short_lines(plane, size):
        lines += line
        if len(lines) >= size:
            yield _field(PLANES, tables + lines)
            lines.clear()
    yield _field(PLANES, tables + lines)
