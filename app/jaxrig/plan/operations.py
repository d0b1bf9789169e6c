"""What each scheduled instruction does: its FLOPs, its bytes, its collective or its loop."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from jaxrig.plan import hlo
from jaxrig.plan.hlo import Computation, Instruction, Module

TRANSFERS = ("collective-permute", "collective-broadcast", "send", "recv")  # these form no ring
COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    *TRANSFERS,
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
_DOTS = ("dot", "scaled-dot")
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # in place; the operand that is written
# Custom calls known to do little arithmetic, so that their bytes give their time.
_MEMORY_BOUND = re.compile(r"(?i)cub.*(sort|scan)|topk|threefry|cudnn\$norm")
# Instructions with much arithmetic, which this module cannot count.
_UNCOUNTED = ("ragged-dot", "convolution", "fft", "cholesky", "triangular-solve")
# QR, LU, Cholesky, SVD and eigenvalues, and the solves that go with them.
_SOLVERS = re.compile(r"(?i)cusolver|lu_pivots|triangular.?solve|cholesky")


@dataclass(frozen=True, kw_only=True)
class Kernel:
    label: str
    bytes: int
    flops: int = 0
    dtype: str = ""
    backend: str | None = None  # of a matmul: triton, cublas, cudnn or xla
    attention: bool = False
    opaque: bool = False  # its FLOPs are not known
    solver_flops: int = 0  # of a factorization or a solve, which is opaque: only their order
    tensor_cores: bool = True  # not so for a matmul in fp64, or in fp32 at the highest precision
    batched: bool = False  # of a matmul
    backward: bool = False  # of attention
    keys: int = 0  # of attention: the length of the sequence that is attended to
    result: hlo.Array | None = None  # the largest
    source: str | None = None  # file:line

    @property
    def shape(self) -> str:
        return str(self.result or "")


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

    @property
    def counted_trips(self) -> int:
        return 1 if self.trips is None else self.trips


Operation = Kernel | Start | Done | Loop


def has_matmul(operation: Operation) -> bool:
    if isinstance(operation, Loop):
        return any(map(has_matmul, operation.body))
    return isinstance(operation, Kernel) and operation.flops > 0


def walk(operations: Sequence[Operation], times: int = 1) -> Iterator[tuple[Operation, int]]:
    """Each operation, inside loops too, with how often it runs in a step."""
    for operation in operations:
        yield operation, times
        if isinstance(operation, Loop):
            yield from walk(operation.body, times * operation.counted_trips)


def _label(instruction: Instruction) -> str:
    path = instruction.find(r'op_name="([^"]*)"') or instruction.name
    return "/".join(path.split(";")[0].split("/")[-2:])


def _matmul(dot: Instruction, scope: Computation, backend: str, traffic: int) -> Kernel:
    """Of a `dot`, or of a library's call, which spells the same attributes as JSON."""
    left = scope[dot.operands[0]].arrays[0]
    contracting = dot.numbers(r'lhs_contracting_dim\w*(?:=\{|": ?\[)(.*?)[}\]]')
    flops = 2 * dot.arrays[0].elements * math.prod(left.dims[i] for i in contracting)
    dtype = left.dtype
    highest = dot.find(r'(?i)operand_precision(?:=\{|": ?\[")(highest)')
    # An algorithm such as dot_bf16_bf16_f32_x3 names the inputs' format, and the passes over them.
    if algorithm := dot.find(r'(?i)algorithm(?:=|": ?"ALG_)dot_(\w+)'):
        dtype, *rest = algorithm.lower().removeprefix("any_").split("_")
        highest = "highest" if dtype == "f32" else None
        if rest[-1].startswith("x"):
            flops *= int(rest[-1][1:])
    return Kernel(
        label=_label(dot),
        bytes=traffic,
        flops=flops,
        dtype=dtype,
        backend=backend,
        batched=bool(dot.numbers(r'lhs_batch_dim\w*(?:=\{|": ?\[)(.*?)[}\]]')),
        tensor_cores=dtype not in ("f64", "c128", "s32") and not (dtype == "f32" and highest),
    )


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
    label, traffic = _label(instruction), _fused_bytes(body)
    if unknown := [i.opcode for i in body.values() if i.opcode in _UNCOUNTED]:
        return Kernel(label=unknown[0], bytes=traffic, opaque=True)
    kind = instruction.find(r'"kind": ?"(\w*)') or ""
    backend = next((name for name in ("triton", "cudnn") if name in kind), "xla")
    dots = [_matmul(i, body, backend, traffic) for i in body.values() if i.opcode in _DOTS]
    if not dots:
        return Kernel(label=label, bytes=traffic)
    return replace(dots[0], label=label, flops=sum(dot.flops for dot in dots))


def _attention(call: Instruction, query: hlo.Array, backward: bool, traffic: int) -> Kernel:
    """Two matmuls forward, and five backward, where the scores are computed again."""
    *_, keys = call.numbers(r'"intermediate_tensor_shape": ?\{.*?"dimensions": ?\[(.*?)\]')
    causal = "CAUSAL" in (call.find(r'"mask_type": ?"(\w+)"') or "")
    attended = keys / 2 if causal else keys  # by a query, on average
    window = int(call.find(r'"sliding_window_length": ?(\d+)') or 0)
    if 0 < window < keys:
        attended = window * (1 - window / (2 * keys))
    return Kernel(
        label=_label(call),
        bytes=traffic,
        flops=round((5 if backward else 2) * 2 * query.elements * attended),
        dtype=query.dtype,
        backend="cudnn",
        attention=True,
        backward=backward,
        keys=keys,
    )


def _convolution_flops(call: Instruction, target: str, inputs: list[hlo.Array]) -> int:
    output, kernel = call.arrays[0], inputs[1]
    if "BackwardInput" in target:
        output = inputs[0]
    elif "BackwardFilter" in target:
        output, kernel = inputs[1], call.arrays[0]
    features = kernel.dims[(call.find(r"dim_labels=\w+_(\w+)->") or "o").index("o")]
    return 2 * output.elements * kernel.elements // features


def _opaque(label: str, inputs: list[hlo.Array], traffic: int) -> Kernel:
    """A solver's FLOPs are a small multiple of its matrices' rows x columns x the lesser."""
    if not _SOLVERS.search(label):
        return Kernel(label=label, bytes=traffic, opaque=True)
    flops = max(array.elements * min(array.dims[-2:], default=1) for array in inputs)
    return Kernel(label=label, bytes=traffic, opaque=True, solver_flops=flops)


def _custom_call(call: Instruction, scope: Computation) -> Kernel | None:
    target = call.find(r'custom_call_target="([^"]*)"') or ""
    if target in ("AllocateBuffer", "CreateBuffer"):
        return None
    inputs = [array for name in call.operands for array in scope[name].arrays]
    results = call.arrays
    if target.startswith(("__cublas", "__cudnn")) and len(results) > 1:
        results = results[:-1]  # the last is the library's workspace
    traffic = sum(array.bytes for array in inputs + results)
    if re.fullmatch(r"__cublas\$(gemm|lt\$matmul(\$f8|\$mx)?)", target):
        return _matmul(call, scope, "cublas", traffic)
    if target.startswith("__cudnn$fmha"):
        return _attention(call, inputs[0], "Backward" in target, traffic)
    if target.startswith("__cudnn$conv"):
        flops, dtype = _convolution_flops(call, target, inputs), inputs[0].dtype
        return Kernel(label=_label(call), bytes=traffic, flops=flops, dtype=dtype, backend="cudnn")
    prints = "python" in target and not call.bytes  # a callback with no result
    if prints or _MEMORY_BOUND.search(target):
        return Kernel(label=target, bytes=traffic)
    return _opaque(target, inputs, traffic)


def _plain(instruction: Instruction, scope: Computation) -> Kernel:
    traffic = instruction.bytes + sum(scope[name].bytes for name in instruction.operands)
    if instruction.opcode in _DOTS:
        return _matmul(instruction, scope, "xla", traffic)
    if instruction.opcode in _UNCOUNTED:
        inputs = [array for name in instruction.operands for array in scope[name].arrays]
        return _opaque(instruction.opcode, inputs, traffic)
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


def _work(branch: Sequence[Operation]) -> tuple[int, int]:
    """Of a conditional's branches, the one with the most FLOPs, then bytes, is counted."""
    kernels = [(each, times) for each, times in walk(branch) if isinstance(each, Kernel)]
    return sum(k.flops * times for k, times in kernels), sum(k.bytes * n for k, n in kernels)


def schedule(
    module: Module, devices: int, ids: Sequence[int] | None = None
) -> tuple[Operation, ...]:
    """The operations of one device, in the order in which they are issued.

    `ids` are the devices that the program's partitions run on, where a mesh has reordered them.
    """

    def start(instruction: Instruction, scope: Computation, outer: Instruction) -> Start:
        found = _start(instruction, scope, outer, devices)
        return replace(found, group=tuple(ids[i] for i in found.group)) if ids else found

    def placed(kernel: Kernel | None, instruction: Instruction) -> tuple[Operation, ...]:
        if kernel is None:
            return ()
        arrays = [array for array in instruction.arrays if array.dtype not in ("s8", "u8")]
        result = max(arrays or instruction.arrays, key=lambda array: array.bytes, default=None)
        return (replace(kernel, result=result, source=module.source(instruction)),)

    def convert(instruction: Instruction, scope: Computation) -> tuple[Operation, ...]:
        opcode, callee = instruction.opcode, instruction.callee("(?:calls|to_apply)")
        if opcode in _FREE:
            return ()
        if opcode.endswith("-done"):
            return (Done(instruction.operands[0]),)
        if opcode.removesuffix("-start") in COLLECTIVES:
            return (start(instruction, scope, instruction),)
        if opcode == "while":
            trips = instruction.find(r'"known_trip_count": ?\{"n": ?"(\d+)"')
            return (Loop(int(trips) if trips else None, of(instruction.callee("body"))),)
        if opcode == "conditional":
            head = instruction.attributes.partition("metadata=")[0]
            names = (n for n in re.findall(r"%([\w.\-]+)", head) if n in module.computations)
            return max(map(of, names), key=_work)
        if opcode in ("call", "call-start"):
            return of(callee)
        if opcode in ("fusion", "fusion-start", "async-start") and callee:
            body = module.computations[callee]
            inner = next((i for i in body.values() if i.opcode in COLLECTIVES), None)
            if inner:
                return (start(inner, body, instruction),)
            if opcode == "async-start" or any(i.opcode == "custom-call" for i in body.values()):
                return of(callee)
            return placed(_fusion(instruction, body), instruction)
        if opcode == "custom-call":
            return placed(_custom_call(instruction, scope), instruction)
        return placed(_plain(instruction, scope), instruction)

    @cache
    def of(name: str) -> tuple[Operation, ...]:
        scope = module.computations[name]
        return tuple(op for instruction in scope.values() for op in convert(instruction, scope))

    return of(module.entry)
