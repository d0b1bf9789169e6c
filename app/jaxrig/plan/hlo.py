"""The text of a scheduled HLO module, as computations of instructions in execution order."""

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (\(.*?\)|\S+) ([a-z][\w\-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")
_METADATA = re.compile(r""",? metadata=\{(?:"(?:[^"\\]|\\.)*"|[^}"])*\}""")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


@dataclass(frozen=True)
class Array:
    dtype: str
    dims: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return 0 if self.dtype == "token" else self.elements * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @cached_property
    def arrays(self) -> list[Array]:
        return [Array(dtype, tuple(_numbers(dims))) for dtype, dims in _ARRAY.findall(self.shape)]

    @cached_property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def numbers(self, pattern: str) -> list[int]:
        return _numbers(self.find(pattern) or "")

    def callee(self, key: str) -> str | None:
        return self.find(rf"\b{key}=%([\w.\-]+)")


Computation = dict[str, Instruction]  # the last one is the root, in a fusion


@dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    entry, current = None, None
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif line == "}":
            current = None
        elif current is not None and (match := _INSTRUCTION.match(line)):
            current[match[1]] = Instruction(*match.groups())
    if entry is None:
        raise ValueError("the compiled program has no ENTRY computation")
    return Module(computations, entry)


def fingerprint(text: str) -> str:
    """Equal for two compiles of one program: without names, source lines and knob order."""
    start = re.search(r"^(ENTRY )?%", text, re.MULTILINE)
    text = _METADATA.sub("", text[start.start() if start else 0 :])
    text = re.sub(
        r'"tuning_knobs": ?\{([^}]*)\}',
        lambda knobs: str(sorted(knobs[1].replace(" ", "").split(","))),
        text,
    )
    text = re.sub(r"(?m)^((?:ENTRY )?%\S+) \(.*", r"\1", text)  # signatures repeat the parameters
    names: dict[str, str] = {}
    text = _NAME.sub(lambda name: names.setdefault(name[1], f"%{len(names)}"), text)
    return hashlib.sha256(text.encode()).hexdigest()


def _iota(dims: str, order: str | None) -> np.ndarray:
    sizes = _numbers(dims)
    ids = np.arange(math.prod(sizes)).reshape(sizes)
    return (ids.transpose(_numbers(order)) if order else ids).ravel()


def _mesh_group(axes: str, ids: str, chosen: str) -> list[int]:
    sizes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", axes)}
    devices = np.arange(math.prod(sizes.values()))
    if iota := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", ids):
        devices = _iota(iota[1], iota[2])
    elif ids:
        devices = np.array(_numbers(ids))
    picks = {name: [0] for name in sizes}
    for name, before, size in re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", chosen):
        count = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * count)
        picks[name] = [start + i * stride for start in picks[name] for i in range(count)]
    return devices.reshape(list(sizes.values()))[np.ix_(*picks.values())].ravel().tolist()


def first_group(instruction: Instruction, devices: int) -> list[int]:
    """The devices of one of a collective's groups. XLA has three notations for them."""
    text = instruction.attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", text):
        return _numbers(listed[1])
    if iota := re.match(r"\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        return _iota(iota[2], iota[3])[: int(iota[1])].tolist()
    if mesh := re.match(r"mesh\[(.*?)\]([^{]*?) ?\{(.*?)\}", text):
        return _mesh_group(*mesh.groups())
    return list(range(devices))


def transfer_pairs(instruction: Instruction) -> list[tuple[int, int]]:
    ends = instruction.numbers(r'source_target_pairs="?\{(.*?\})\}')
    return list(zip(ends[::2], ends[1::2], strict=True))
