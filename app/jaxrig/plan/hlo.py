"""The text of a scheduled HLO module, as computations of instructions in execution order."""

import hashlib
import math
import os
import re
from dataclasses import dataclass, field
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

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        if self.dtype == "token":
            return 0
        width = re.search(r"\d+", self.dtype)  # only pred has none
        return self.elements * (int(width[0]) if width else 8) // 8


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

    def element(self, index: int) -> slice:
        """Which of `arrays` make up one element of a tuple result."""
        ends = self._element_ends
        return slice(ends[index - 1] if index else 0, ends[index])

    @cached_property
    def _element_ends(self) -> list[int]:
        ends, depth, seen = [], 0, 0
        for token in re.findall(r"[()]|\b[a-z]\w*\[", re.sub(r"\{.*?\}", "", self.shape)):
            depth += {"(": 1, ")": -1}.get(token, 0)
            seen += token.endswith("[")
            if depth == 1 and token != "(":
                ends.append(seen)
        return ends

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
    sources: dict[str, str] = field(default_factory=dict)  # "file:line", by stack frame
    donated: frozenset[int] = frozenset()  # the parameters whose memory a result takes over

    def source(self, instruction: Instruction) -> str | None:
        return self.sources.get(instruction.find(r"stack_frame_id=(\d+)") or "")


def source_of(file: str, line: int | str, caller: str | None) -> str:
    """A frame's file:line, or its caller's if it is a library's. An installed jaxrig is none."""
    if caller and "-packages/" in file and "-packages/jaxrig/" not in file:
        return caller
    return f"{os.path.basename(file)}:{line}"


def _sources(text: str) -> dict[str, str]:
    """From the tables before the first computation: each frame's innermost line of user code."""
    head = text[: text.find("\n%")]
    names = head.partition("\nFileNames\n")[2].partition("\n\n")[0]
    files = dict(re.findall(r'(?m)^(\d+) "(.*)"$', names))
    places = {
        place: (files.get(file, ""), line)
        for place, file, line in re.findall(r"(\d+) \{file_name_id=(\d+) .*? line=(\d+)", head)
    }
    sources: dict[str, str] = {}
    frames = re.findall(r"(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", head)
    for frame, place, parent in frames:
        file, line = places.get(place, ("", ""))
        caller = sources.get(str(int(parent) - 1))  # XLA prints a parent's id plus one
        sources[frame] = source_of(file, line, caller)
    return sources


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
    aliases = re.findall(r": \((\d+), \{[\d,]*\}, m\w+-alias\)", text.partition("\n")[0])
    return Module(computations, entry, _sources(text), frozenset(map(int, aliases)))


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
