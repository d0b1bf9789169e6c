"""What each scheduled instruction does: its FLOPs, its bytes, its collective or its loop."""

import math
import re
from dataclasses import dataclass
from functools import cache

from jaxrig.plan import hlo
from jaxrig.plan.hlo import Computation, Instruction, Module

COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
    "collective-broadcast",
    "send",
    "recv",
)
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "partition-id",
    "replica-id",
    "opt-barrier",
    "add-dependency",
}
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # in place; the operand that is written


@dataclass(frozen=True, kw_only=True)
class Kernel:
    label: str
    bytes: int
    flops: int = 0
    dtype: str = ""
    backend: str | None = None  # of a matmul: triton, cublas, cudnn or xla
    attention: bool = False
    opaque: bool = False  # a custom call whose FLOPs are not known


@dataclass(frozen=True, kw_only=True)
class Start:
    """A collective. A synchronous one has no `Done`."""

    name: str
    kind: str
    bytes: int  # of its larger side
    dtype: str
    group: tuple[int, ...]  # its devices; for a transfer, the pair that is farthest apart
    synchronous: bool
    prefetched: bool  # XLA moved it into a neighbouring iteration of its loop


@dataclass(frozen=True)
class Done:
    start: str


@dataclass(frozen=True)
class Loop:
    trips: int | None
    body: tuple["Operation", ...]


Operation = Kernel | Start | Done | Loop


def has_matmul(operation: Operation) -> bool:
    if isinstance(operation, Loop):
        return any(map(has_matmul, operation.body))
    return isinstance(operation, Kernel) and operation.flops > 0


def _label(instruction: Instruction) -> str:
    path = instruction.find(r'op_name="([^"]*)"') or instruction.name
    return "/".join(path.split(";")[0].split("/")[-2:])


def _dot_flops(dot: Instruction, scope: Computation, contracting: list[int]) -> tuple[int, str]:
    left = scope[dot.operands[0]].arrays[0]
    return 2 * dot.arrays[0].elements * math.prod(left.dims[i] for i in contracting), left.dtype


def _origin(instruction: Instruction, scope: Computation) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = scope[instruction.operands[0]]
    return instruction


def _fused_bytes(body: Computation) -> int:
    """Memory traffic. A sliced operand is read only in part, and an updated one not at all."""
    reads: dict[str, list[int]] = {}
    for user in body.values():
        for position, operand in enumerate(user.operands if user.opcode != "bitcast" else ()):
            if (source := _origin(body[operand], body)).opcode == "parameter":
                amount = source.bytes
                if position == 0 and user.opcode in _SLICES:
                    amount = user.bytes
                elif position == 0 and user.opcode in _UPDATES:
                    amount = 0
                reads.setdefault(source.name, []).append(amount)
    root = next(reversed(body.values()))
    total = sum(min(sum(amounts), body[name].bytes) for name, amounts in reads.items())
    for name in root.operands if root.opcode == "tuple" else [root.name]:
        output = _origin(body[name], body)
        if output.opcode in _UPDATES:
            output = body[output.operands[_UPDATES[output.opcode]]]
        total += output.bytes
    return total


def _fusion(instruction: Instruction, body: Computation) -> Kernel:
    dots = [
        _dot_flops(dot, body, dot.numbers(r"lhs_contracting_dims=\{(.*?)\}"))
        for dot in body.values()
        if dot.opcode == "dot"
    ]
    kind = instruction.find(r'"kind": ?"(\w*)') or ""
    backend = "triton" if "triton" in kind else "cudnn" if "cudnn" in kind else "xla"
    return Kernel(
        label=_label(instruction),
        bytes=_fused_bytes(body),
        flops=sum(flops for flops, _ in dots),
        dtype=dots[0][1] if dots else "",
        backend=backend if dots else None,
    )


def _attention_flops(call: Instruction, query: hlo.Array, backward: bool) -> int:
    """Two matmuls forward, and five backward, where the scores are computed again."""
    *_, keys = call.numbers(r'"intermediate_tensor_shape": ?\{.*?"dimensions": ?\[(.*?)\]')
    causal = "CAUSAL" in (call.find(r'"mask_type": ?"(\w+)"') or "")
    return (5 if backward else 2) * query.elements * keys * (1 if causal else 2)


def _convolution_flops(call: Instruction, target: str, inputs: list[hlo.Array]) -> int:
    output, kernel = call.arrays[0], inputs[1]
    if "BackwardInput" in target:
        output = inputs[0]
    elif "BackwardFilter" in target:
        output, kernel = inputs[1], call.arrays[0]
    features = kernel.dims[(call.find(r"dim_labels=\w+_(\w+)->") or "o").index("o")]
    return 2 * output.elements * kernel.elements // features


def _custom_call(call: Instruction, scope: Computation) -> Kernel | None:
    target = call.find(r'custom_call_target="([^"]*)"') or ""
    if target in ("AllocateBuffer", "CreateBuffer"):
        return None
    inputs = [array for name in call.operands for array in scope[name].arrays]
    flops, backend = 0, "cudnn"
    if "cublas" in target:
        contracting = call.numbers(r'"lhs_contracting_dimensions": ?\[(.*?)\]')
        flops, backend = _dot_flops(call, scope, contracting)[0], "cublas"
    elif "fmha" in target:
        flops = _attention_flops(call, inputs[0], "Backward" in target)
    elif "cudnn$conv" in target:
        flops = _convolution_flops(call, target, inputs)
    results = [a for a in call.arrays if not (flops and a.dtype in ("s8", "u8"))]  # no workspace
    return Kernel(
        label=_label(call) if flops else target,
        bytes=sum(array.bytes for array in inputs + results),
        flops=flops,
        dtype=inputs[0].dtype if flops else "",
        backend=backend if flops else None,
        attention="fmha" in target,
        opaque=not flops,
    )


def _plain(instruction: Instruction, scope: Computation) -> Kernel:
    traffic = instruction.bytes + sum(scope[name].bytes for name in instruction.operands)
    if instruction.opcode == "dot":
        contracting = instruction.numbers(r"lhs_contracting_dims=\{(.*?)\}")
        flops, dtype = _dot_flops(instruction, scope, contracting)
        return Kernel(
            label=_label(instruction), bytes=traffic, flops=flops, dtype=dtype, backend="xla"
        )
    if instruction.opcode in _SLICES:
        traffic = 2 * instruction.bytes
    elif instruction.opcode in _UPDATES:
        traffic = 2 * scope[instruction.operands[_UPDATES[instruction.opcode]]].bytes
    elif instruction.opcode == "copy-start":
        traffic = 2 * instruction.arrays[0].bytes
    return Kernel(label=_label(instruction), bytes=traffic)


def _start(instruction: Instruction, scope: Computation, outer: Instruction, devices: int) -> Start:
    kind = instruction.opcode.removesuffix("-start")
    arrays = [array for name in instruction.operands for array in scope[name].arrays]
    arrays = instruction.arrays[:1] if kind == "recv" else arrays
    group = hlo.first_group(instruction, devices)
    if pairs := hlo.transfer_pairs(instruction):
        group = list(max(pairs, key=lambda pair: abs(pair[0] - pair[1])))
    asynchronous = outer.opcode.endswith("-start") or kind in ("send", "recv")
    return Start(
        name=outer.name,
        kind=kind,
        bytes=sum(array.bytes for array in arrays) * (len(group) if kind == "all-gather" else 1),
        dtype=max(arrays, key=lambda array: array.bytes).dtype,
        group=tuple(group),
        synchronous=not asynchronous or outer.find(r'"is_sync": ?(\w+)') == "true",
        prefetched=outer.find(r'"is_pipelined": ?(\w+)') == "true",
    )


def schedule(module: Module, devices: int) -> tuple[Operation, ...]:
    """The operations of one device, in the order in which they are issued."""

    def convert(instruction: Instruction, scope: Computation) -> tuple[Operation, ...]:
        opcode, callee = instruction.opcode, instruction.callee("(?:calls|to_apply)")
        if opcode in _FREE:
            return ()
        if opcode.endswith("-done"):
            return (Done(instruction.operands[0]),)
        if opcode.removesuffix("-start") in COLLECTIVES:
            return (_start(instruction, scope, instruction, devices),)
        if opcode == "while":
            trips = instruction.find(r'"known_trip_count": ?\{"n": ?"(\d+)"')
            return (Loop(int(trips) if trips else None, of(instruction.callee("body"))),)
        if opcode == "conditional":
            head = instruction.attributes.partition("metadata=")[0]
            names = (n for n in re.findall(r"%([\w.\-]+)", head) if n in module.computations)
            return max(map(of, names), key=len)
        if opcode in ("call", "call-start"):
            return of(callee)
        if opcode in ("fusion", "fusion-start", "async-start") and callee:
            body = module.computations[callee]
            inner = next((i for i in body.values() if i.opcode in COLLECTIVES), None)
            if inner:
                return (_start(inner, body, instruction, devices),)
            if opcode == "async-start" or any(i.opcode == "custom-call" for i in body.values()):
                return of(callee)
            return (_fusion(instruction, body),)
        if opcode == "custom-call":
            return (kernel,) if (kernel := _custom_call(instruction, scope)) else ()
        return (_plain(instruction, scope),)

    @cache
    def of(name: str) -> tuple[Operation, ...]:
        scope = module.computations[name]
        return tuple(op for instruction in scope.values() for op in convert(instruction, scope))

    return of(module.entry)
