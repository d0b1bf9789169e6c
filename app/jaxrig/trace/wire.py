"""A trace's protobuf messages: the fields that jaxrig reads, and a trace cut into smaller traces.

The numbers of the fields are those of XLA's xplane.proto, hlo.proto, xla_data.proto and
profiled_instructions.proto, and protobuf never changes one.

A parser, jaxlib's or protobuf's, takes several times the size of what it is given, and neither can
read part of a message. So the events are cut into pieces by hand, with no copy of the whole.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message, message_factory

# By message and field: its number and its type. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Plane": {"event_metadata": (4, ["Entry"])},
    "Entry": {"value": (2, "EventMetadata")},
    "EventMetadata": {"name": (2, "string"), "stats": (5, ["Stat"])},
    "Stat": {"content": (6, "bytes")},
    "Program": {"module": (1, "Module")},
    "Module": {"computations": (3, ["Computation"]), "frame_index": (17, "FrameIndex")},
    "Computation": {"instructions": (2, ["Instruction"]), "id": (5, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "dot": (30, "Dot"),
        "id": (35, "int64"),
        "operands": (36, ["int64"]),
        "called": (38, ["int64"]),
    },
    "Shape": {"element_type": (2, "int64")},
    "Dot": {"batch_dimensions": (3, ["int64"])},
    "Metadata": {
        "op_name": (2, "string"),
        "file": (3, "string"),
        "line": (4, "int64"),
        "frame": (15, "int64"),
    },
    "FrameIndex": {
        "files": (1, ["string"]),
        "functions": (2, ["string"]),
        "locations": (3, ["Location"]),
        "frames": (4, ["Frame"]),
    },
    "Location": {"file": (1, "int64"), "function": (2, "int64"), "line": (3, "int64")},
    "Frame": {"location": (1, "int64"), "parent": (2, "int64")},
    "Profile": {"costs": (1, ["Cost"])},
    "Cost": {"instruction": (1, "bytes")},
}
_PLANES, _PLANE_NAME, _LINES, _EVENTS = 1, 2, 3, 4
_VARINT, _BYTES, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_PIECE_BYTES = 1 << 20


@cache
def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto", syntax="proto3")
    for name, members in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for member, (number, kind) in members.items():
            field = described.field.add(name=member, number=number, label="LABEL_OPTIONAL")
            if isinstance(kind, list):
                field.label, kind = field.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, kind
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])


def parse(name: str, data: bytes | memoryview) -> Any:
    """As that one of the messages above. It keeps the fields that they leave out."""
    try:
        return _classes()[name].FromString(data)
    except message.DecodeError as error:
        raise ValueError(error) from None


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("not a protobuf message")
    return value | data[at] << shift, at + 1


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview | None, memoryview]]:
    """Each one's number, its value (None for a fixed-width one), and all of its bytes."""
    at = 0
    while at < len(data):
        start, value = at, None
        key, at = _varint(data, at)
        number, kind = divmod(key, 8)
        if kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        elif kind in (_VARINT, _BYTES) and number:
            value, at = _varint(data, at)
        else:
            raise ValueError("not a protobuf message")
        end = at + value if kind == _BYTES and value else at
        if end > len(data):
            raise ValueError("the message is cut short")
        yield number, data[at:end] if kind == _BYTES else value, data[start:end]
        at = end


def _parts(data: memoryview, wanted: int) -> Iterator[memoryview]:
    """The messages or texts in the fields of that number."""
    for number, value, _ in _fields(data):
        if number == wanted and isinstance(value, memoryview):
            yield value


def planes(trace: bytes) -> list[tuple[str, memoryview]]:
    """Each with its name."""
    return [
        (b"".join(_parts(plane, _PLANE_NAME)).decode(errors="replace"), plane)
        for plane in _parts(memoryview(trace), _PLANES)
    ]


def _field(number: int, content: bytes | bytearray) -> bytes:
    size, length = bytearray(), len(content)
    while length > 0x7F:
        size.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([number * 8 + _BYTES, *size, length]) + content


def _without(data: memoryview, unwanted: int) -> bytearray:
    rest = bytearray()
    for number, _, whole in _fields(data):
        if number != unwanted:
            rest += whole
    return rest


def _short_lines(plane: memoryview, size: int) -> Iterator[bytes]:
    for line in _parts(plane, _LINES):
        about, events = _without(line, _EVENTS), bytearray()
        for number, _, whole in _fields(line):
            if number == _EVENTS:
                events += whole
            if len(events) >= size:
                yield _field(_LINES, about + events)
                events.clear()
        yield _field(_LINES, about + events)


def as_trace(plane: memoryview) -> bytes:
    return _field(_PLANES, bytes(plane))


def pieces(plane: memoryview, size: int = _PIECE_BYTES) -> Iterator[bytes]:
    """Traces of one plane, each with its tables of names and some of its events."""
    tables, lines = _without(plane, _LINES), bytearray()
    size = max(size, len(tables))
    for line in _short_lines(plane, size):
        lines += line
        if len(lines) >= size:
            yield _field(_PLANES, tables + lines)
            lines.clear()
    yield _field(_PLANES, tables + lines)
