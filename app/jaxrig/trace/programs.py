"""The compiled programs that a trace carries, which tell what each kernel is and where it is from.

`ProfileData` does not offer them, so this reads the few fields that it needs from the file itself.
"""

import re
from dataclasses import dataclass
from typing import Any

from jaxrig.plan.hlo import source_of
from jaxrig.trace import wire

PROGRAMS = "/host:metadata"  # the plane that holds them
_F32 = 11  # of XLA's element types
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


def _places(index: Any) -> dict[int, tuple[str, str]]:
    """By stack frame: its innermost file:line outside a library, and its function."""
    files, functions = ["", *index.files], ["", *index.functions]  # ids are from 1
    places: dict[int, tuple[str, str]] = {}
    for number, frame in enumerate(index.frames, 1):
        location = index.locations[frame.location - 1]
        caller, _ = places.get(frame.parent, (None, ""))
        source = source_of(files[location.file], location.line, caller)
        places[number] = (source, functions[location.function])
    return places


def _operations(module: Any) -> dict[str, Operation]:
    places = _places(module.frame_index)
    bodies = {c.id: {each.id: each for each in c.instructions} for c in module.computations}

    def describe(instruction: Any, computation: int) -> Operation:
        if instruction.opcode in ("fusion", "async-start", "async-done"):
            for called in instruction.called:
                for inner in bodies.get(called, {}).values():
                    if inner.opcode in _MATMULS:
                        return describe(inner, called)
        metadata = instruction.metadata
        source, function = places.get(metadata.frame, (None, ""))
        if metadata.file:  # as older versions of JAX give it
            source = source_of(metadata.file, metadata.line, None)
        first = bodies[computation].get(next(iter(instruction.operands), None))
        return Operation(
            opcode=instruction.opcode,
            name=metadata.op_name,
            source=source,
            function=function,
            batched=bool(instruction.dot.batch_dimensions),
            fp32=first is not None and first.shape.element_type == _F32,
        )

    return {i.name: describe(i, c.id) for c in module.computations for i in c.instructions}


class Programs:
    """A trace holds every loaded program, so each is read only when a kernel of it has run."""

    def __init__(self, planes: list[tuple[str, memoryview]]) -> None:
        self._stored: dict[str, Any] = {}  # by "jit_step(7)": its name and its id
        self._read: dict[str, dict[str, Operation]] = {}
        self._by_kernel: dict[str, dict[str, str]] = {}
        for name, plane in planes:
            if name == PROGRAMS:
                for entry in wire.parse("Plane", plane).event_metadata:
                    self._stored[entry.value.name] = entry.value

    def _of(self, program: str) -> dict[str, Operation]:
        if program not in self._stored:
            return {}
        if program not in self._read:
            content = self._stored[program].stats[0].content
            self._read[program] = _operations(wire.parse("Program", content).module)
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
