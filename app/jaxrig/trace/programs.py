"""The compiled programs that a trace carries, which tell what each kernel is and where it is from.

`ProfileData` does not offer them, so this reads the few fields that it needs from the file itself.
Their numbers are those of XLA's xplane.proto, hlo.proto and xla_data.proto, and protobuf never
changes the number of a field.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from jaxrig.trace.wire import PLANE_NAME, PLANES, fields, varint

PROGRAMS = "/host:metadata"  # the plane that holds them
_EVENT_METADATA, _MAP_VALUE = 4, 2
_METADATA_NAME, _STATS, _STAT_BYTES = 2, 5, 6
_MODULE, _COMPUTATIONS, _FRAME_INDEX = 1, 3, 17
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_NAME, _OPCODE, _SHAPE, _METADATA, _DOT_NUMBERS, _ID, _OPERANDS, _CALLED = (
    1,
    2,
    3,
    7,
    30,
    35,
    36,
    38,
)
_OP_NAME, _SOURCE_FILE, _SOURCE_LINE, _FRAME_ID = 2, 3, 4, 15
_FILES, _FUNCTIONS, _LOCATIONS, _FRAMES = 1, 2, 3, 4
_ELEMENT_TYPE, _F32, _BATCH_DIMENSIONS = 2, 11, 3
_MATMULS = ("dot", "ragged-dot", "convolution")


@dataclass(frozen=True)
class Operation:
    """One instruction of a program. For a fusion, this describes its matmul, if it has one."""

    opcode: str = ""
    name: str = ""  # JAX's: jit(step)/transpose(jvp(mlp))/dot_general
    source: str | None = None  # file:line
    function: str = ""  # the Python function of that line
    batched: bool = False  # a matmul with batch dimensions
    fp32: bool = False  # whether its first operand is


class _Message:
    """A protobuf message without its schema. A field that is absent reads as empty."""

    def __init__(self, data: memoryview) -> None:
        self._fields: defaultdict[int, list[Any]] = defaultdict(list)
        for number, value, _ in fields(data):
            if value is not None:
                self._fields[number].append(value)

    def all(self, number: int) -> list["_Message"]:
        return [_Message(data) for data in self._fields[number]]

    def one(self, number: int) -> "_Message":
        return _Message(next(iter(self._fields[number]), memoryview(b"")))

    def texts(self, number: int) -> list[str]:
        return [bytes(data).decode(errors="replace") for data in self._fields[number]]

    def text(self, number: int) -> str:
        return "".join(self.texts(number))

    def numbers(self, number: int) -> list[int]:
        found = []
        for value in self._fields[number]:
            if isinstance(value, int):
                found.append(value)
                continue
            at = 0
            while at < len(value):  # packed
                item, at = varint(value, at)
                found.append(item)
        return found

    def number(self, number: int) -> int:
        return next(iter(self.numbers(number)), 0)


def _places(index: _Message) -> dict[int, tuple[str, str]]:
    """By stack frame: its innermost file:line outside a library, and its function."""
    files, functions = ["", *index.texts(_FILES)], ["", *index.texts(_FUNCTIONS)]  # ids are from 1
    locations = index.all(_LOCATIONS)
    places: dict[int, tuple[str, str]] = {}
    for number, frame in enumerate(index.all(_FRAMES), 1):
        location, caller = locations[frame.number(1) - 1], places.get(frame.number(2))
        file, function, line = (location.number(field) for field in (1, 2, 3))
        source = f"{os.path.basename(files[file])}:{line}"
        if caller and "-packages/" in files[file] and "/jaxrig/" not in files[file]:
            source = caller[0]
        places[number] = (source, functions[function])
    return places


def _operations(module: _Message) -> dict[str, Operation]:
    places = _places(module.one(_FRAME_INDEX))
    bodies = {c.number(_COMPUTATION_ID): c.all(_INSTRUCTIONS) for c in module.all(_COMPUTATIONS)}
    by_id = {key: {each.number(_ID): each for each in body} for key, body in bodies.items()}

    def describe(instruction: _Message, computation: int) -> Operation:
        opcode = instruction.text(_OPCODE)
        if opcode in ("fusion", "async-start", "async-done"):
            for called in instruction.numbers(_CALLED):
                for inner in bodies.get(called, []):
                    if inner.text(_OPCODE) in _MATMULS:
                        return describe(inner, called)
        metadata = instruction.one(_METADATA)
        source, function = places.get(metadata.number(_FRAME_ID), (None, ""))
        if file := metadata.text(_SOURCE_FILE):  # as older versions of JAX give it
            source = f"{os.path.basename(file)}:{metadata.number(_SOURCE_LINE)}"
        first = by_id[computation].get(instruction.number(_OPERANDS))
        return Operation(
            opcode=opcode,
            name=metadata.text(_OP_NAME),
            source=source,
            function=function,
            batched=bool(instruction.one(_DOT_NUMBERS).numbers(_BATCH_DIMENSIONS)),
            fp32=first is not None and first.one(_SHAPE).number(_ELEMENT_TYPE) == _F32,
        )

    return {each.text(_NAME): describe(each, key) for key, body in bodies.items() for each in body}


class Programs:
    """A trace holds every loaded program, so each is read only when a kernel of it has run."""

    def __init__(self, trace: bytes) -> None:
        self._stored: dict[str, _Message] = {}  # by "jit_step(7)": its name and its id
        self._read: dict[str, dict[str, Operation]] = {}
        self._by_kernel: dict[str, dict[str, str]] = {}
        for plane in _Message(memoryview(trace)).all(PLANES):
            if plane.text(PLANE_NAME) == PROGRAMS:
                for entry in plane.all(_EVENT_METADATA):
                    metadata = entry.one(_MAP_VALUE)
                    self._stored[metadata.text(_METADATA_NAME)] = metadata

    def _of(self, program: str) -> dict[str, Operation]:
        if program not in self._stored:
            return {}
        if program not in self._read:
            stat = self._stored[program].one(_STATS)
            self._read[program] = _operations(stat.one(_STAT_BYTES).one(_MODULE))
        return self._read[program]

    def operation(self, program: str, instruction: str) -> Operation | None:
        return self._of(program).get(instruction)

    def instruction_of(self, program: str, kernel: str) -> str | None:
        """XLA names a kernel of its own after the instruction: `fusion.3` gives `fusion_3`."""
        if program not in self._by_kernel:
            self._by_kernel[program] = {re.sub(r"\W", "_", n): n for n in self._of(program)}
        return self._by_kernel[program].get(kernel)


_COLLECTIVE = re.compile(
    r"all-(reduce|gather|to-all)|reduce-scatter|collective-(permute|broadcast)|ragged-all-to-all"
    r"|(send|recv)\b"
)
_COMMUNICATION_KERNEL = re.compile(r"(?i)nccl|rccl|msccl|nvshmem|Memcpy(P2P|PtoP)")
_FUSED_ATTENTION = re.compile(r"(?i)fmha|flash|sdpa|fused_attn|splash|mha_(forward|backward)")
# Unfused, it is known by jax.nn's and Flax's function, or by the einsums of the first.
_PLAIN_ATTENTION = re.compile(r"dot_product_attention|BTNH,BSNH|BNTS,BSNH")
_ATTENTION_SCOPE = re.compile(r"(?i)attention|attn|attend")
_SOFTMAX = re.compile(r"softmax|/(exp|reduce_max|div)$")
# cuBLAS (nvjet, xmma, cutlass), Triton, cuDNN's convolutions, and AMD's Tensile (Cijk).
_MATMUL = re.compile(
    r"(?i)gemm|gemv|matmul|cublas|nvjet|xmma|cutlass|^Cijk_|cudnn-conv|^(ragged-)?dot\b|^dot_general"
    r"|^conv(olution|_general)"
)
# Libraries clear and copy buffers under the name of the operation that they serve.
_COPY = re.compile(r"(?i)^mem(cpy|set)|rocclr_(copy|fill)")


def is_fused_attention(kernel: str, instruction: str) -> bool:
    return bool(_FUSED_ATTENTION.search(f"{kernel} {instruction}"))


def kind_of(kernel: str, instruction: str, operation: Operation) -> str:
    if _COMMUNICATION_KERNEL.search(kernel) or _COLLECTIVE.match(operation.opcode or instruction):
        return "communication"
    if _COPY.search(kernel):
        return "other"
    scope = f"{operation.function} {operation.name}"
    if is_fused_attention(kernel, instruction) or _PLAIN_ATTENTION.search(scope):
        return "attention"
    is_matmul = any(map(_MATMUL.search, (kernel, instruction, operation.opcode)))
    # A module named so also holds the projections, which have no batch dimension.
    within_heads = operation.batched if is_matmul else _SOFTMAX.search(operation.name)
    if within_heads and _ATTENTION_SCOPE.search(scope):
        return "attention"
    return "matmul" if is_matmul else "other"
