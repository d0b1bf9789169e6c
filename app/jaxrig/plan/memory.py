"""Where a device's memory goes: to the step's arguments, and to the arrays alive at its peak.

The compiler gives only totals. The temporaries are found by following each array from the
instruction that makes it to the last that reads it. XLA's allocator also loses some room between
arrays, so their sum is an estimate.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from jaxrig.plan.hlo import Array, Computation, Instruction, Module
from jaxrig.plan.result import Buffers

_MOST_ROWS = 6
_PASS_THROUGH = ("tuple", "bitcast", "opt-barrier", "add-dependency", "while")
_BACKWARD_WITH_BIAS_GRADIENT = 5  # results: the gradients of q, k, v and the bias, and a workspace
_NAME_DEPTH = 2  # state['params']['embed'] counts as state.params


@dataclass(eq=False)
class _Buffer:
    array: Array
    first: int  # positions in the schedule
    last: int


_Held = list[_Buffer | None]  # one for each array of a result; None: it came from outside


def _grouped(named: Iterable[tuple[str, int]]) -> list[Buffers]:
    rows: dict[str, Buffers] = {}
    for label, size in named:
        row = rows.setdefault(label, {"label": label, "count": 0, "bytes": 0})
        row["count"] += 1
        row["bytes"] += size
    return sorted(rows.values(), key=lambda row: -row["bytes"])[:_MOST_ROWS]


def argument_name(parameter: Instruction) -> str:
    path = parameter.find(r'op_name="([^"]*)"') or "unnamed"
    words = re.findall(r"[A-Za-z_]\w*", path.replace("<flat index", ""))
    return ".".join(words[:_NAME_DEPTH])


def parameters(module: Module) -> list[Instruction]:
    return [i for i in module.computations[module.entry].values() if i.opcode == "parameter"]


def arguments(module: Module) -> list[Buffers]:
    return _grouped((argument_name(each), each.bytes) for each in parameters(module))


def not_in_peak(module: Module) -> list[str]:
    """A call's last result is its workspace. cuDNN is asked for the size only on a real GPU."""
    for computation in module.computations.values():
        for call in computation.values():
            if call.find(r'custom_call_target="(__cudnn)') and call.arrays[-1].bytes == 0:
                return ["cuDNN's workspace"]
    return []


def _bias_workspace(call: Instruction, scope: Computation) -> Array | None:
    """For a bias's gradient, cuDNN holds that of all the scores. None if it has told its size."""
    if len(call.arrays) != _BACKWARD_WITH_BIAS_GRADIENT or call.arrays[-1].bytes:
        return None
    if not call.find(r'custom_call_target="(__cudnn\$fmha\w*Backward)"'):
        return None
    dims = call.numbers(r'"intermediate_tensor_shape": ?\{[^}]*?"dimensions": ?\[(.*?)\]')
    return Array(scope[call.operands[0]].arrays[0].dtype, tuple(dims))


def _updates_in_place(instruction: Instruction, module: Module) -> bool:
    body = module.computations.get(instruction.callee("calls") or "", {})
    opcodes = {instruction.opcode, *(inner.opcode for inner in body.values())}
    return bool(opcodes & {"dynamic-update-slice", "scatter"})


def _results(
    instruction: Instruction, inputs: _Held, position: int, scope: Computation, module: Module
) -> _Held:
    """New buffers, but for the operands that a start keeps and those that are updated in place."""
    arrays = instruction.arrays
    given = [array for name in instruction.operands for array in scope[name].arrays]
    results: _Held = []
    if instruction.opcode.endswith("-start") and len(arrays) > len(given):
        results += inputs
    updated = {}
    if _updates_in_place(instruction, module):
        updated = dict(zip(given, inputs, strict=False))
    for array in arrays[len(results) :]:
        results.append(updated.pop(array, _Buffer(array, position, position)))
    return results


def _buffers(module: Module, name: str, workspaces: bool) -> list[_Buffer]:
    """Those that a computation makes and does not return."""
    scope = module.computations[name]
    made: list[_Buffer] = []
    held: dict[str, _Held] = {}
    for position, instruction in enumerate(scope.values()):
        opcode, arrays = instruction.opcode, instruction.arrays
        inputs = [buffer for operand in instruction.operands for buffer in held.get(operand, ())]
        if opcode == "get-tuple-element":
            whole = scope[instruction.operands[0]]
            held[instruction.name] = inputs[whole.element(instruction.numbers(r"index=(\d+)")[0])]
            continue
        for buffer in filter(None, inputs):
            buffer.last = position
        if opcode in ("parameter", "constant"):
            held[instruction.name] = [None] * len(arrays)
        elif opcode in _PASS_THROUGH:
            held[instruction.name] = inputs[: len(arrays)]
        elif opcode.endswith("-done"):  # its results are the last of their shapes in the start's
            started = list(zip(scope[instruction.operands[0]].arrays, inputs, strict=False))
            results = [buffer for array, buffer in started if array in arrays]
            held[instruction.name] = results[len(results) - len(arrays) :]
        else:
            held[instruction.name] = _results(instruction, inputs, position, scope, module)
            made += (b for b in held[instruction.name] if b and b.first == position)
        if workspaces and (workspace := _bias_workspace(instruction, scope)):
            made.append(_Buffer(workspace, position, position))
            for buffer in filter(None, [*inputs, made[-1]]):  # they are held beside the results
                buffer.last = position + 1
    returned = set(held[next(reversed(scope))])
    return [buffer for buffer in made if buffer not in returned]


def _alive_at_peak(module: Module, name: str, workspaces: bool = True) -> list[_Buffer]:
    buffers, scope = _buffers(module, name, workspaces), module.computations[name]
    changes = [0] * (len(scope) + 1)
    for buffer in buffers:  # an instruction may write over an operand that it is the last to read
        changes[buffer.first] += buffer.array.bytes
        changes[buffer.last] -= buffer.array.bytes
    alive, peak, at, inside_at_peak = 0, 0, 0, []
    for position, instruction in enumerate(scope.values()):
        body = instruction.callee("body")
        inside = _alive_at_peak(module, body, workspaces) if body else []
        alive += changes[position]
        total = alive + sum(buffer.array.bytes for buffer in inside)
        if total > peak:
            peak, at, inside_at_peak = total, position, inside
    return [buffer for buffer in buffers if buffer.first <= at < buffer.last] + inside_at_peak


def workspace_bytes(module: Module) -> int:
    """What the gradients of attention's biases add to the compiler's peak."""
    scopes = module.computations.values()
    if not any(_bias_workspace(call, scope) for scope in scopes for call in scope.values()):
        return 0
    held, without = (
        sum(buffer.array.bytes for buffer in _alive_at_peak(module, module.entry, workspaces))
        for workspaces in (True, False)
    )
    return held - without


def temporaries(module: Module) -> list[Buffers]:
    """The largest groups of arrays of one shape that are alive at the peak."""
    return _grouped(
        (str(buffer.array), buffer.array.bytes) for buffer in _alive_at_peak(module, module.entry)
    )
