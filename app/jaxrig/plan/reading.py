"""The facts that can be read from a schedule, with no estimate in them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxrig.plan.operations import Done, Kernel, Loop, Operation, Start, has_matmul, walk
from jaxrig.plan.rates import precision_of
from jaxrig.plan.result import Collective, Reading

_SET_UP_SHARE = 0.01  # of the matmuls' FLOPs


def _overlapped(start: Start, following: Sequence[Operation]) -> bool:
    """Whether a matmul is issued between its start and its done."""
    if start.synchronous:
        return False
    for operation in following:
        if operation == Done(start.name):
            return False
        if has_matmul(operation):
            return True
    return False


def _collectives(
    operations: Sequence[Operation], times: int = 1, in_loop: bool = False
) -> Iterator[Collective]:
    for index, operation in enumerate(operations):
        if isinstance(operation, Loop):
            yield from _collectives(operation.body, times * operation.counted_trips, True)
        elif isinstance(operation, Start):
            yield {
                "kind": operation.kind,
                "dtype": operation.dtype,
                "bytes": operation.bytes,
                "devices": len(operation.group),
                "times": times,
                "in_loop": in_loop,
                "prefetched": operation.prefetched,
                "overlapped": _overlapped(operation, operations[index + 1 :]),
            }


def _set_up_solvers(operations: Sequence[Operation]) -> list[Kernel]:
    """Small factorizations ahead of the first loop of matmuls, such as an orthogonal initializer's.

    A script that jits its whole training has them once in many updates. An optimizer's come after
    the matmuls, or with them in the loop, and may take longer than all the rest.
    """
    solvers: list[Kernel] = []
    for operation in operations:
        if isinstance(operation, Loop) and has_matmul(operation):
            flops = sum(k.flops * n for k, n in walk(operations) if isinstance(k, Kernel))
            is_small = sum(each.solver_flops for each in solvers) <= _SET_UP_SHARE * flops
            return solvers if is_small else []
        if isinstance(operation, Kernel) and operation.solver_flops:
            solvers.append(operation)
    return []


def uncounted(operations: Sequence[Operation]) -> list[str]:
    """The work that may take any time: with some of it, an estimate is only a lower bound."""
    found, set_up = set(), set(map(id, _set_up_solvers(operations)))
    for operation, _ in walk(operations):
        if isinstance(operation, Kernel) and operation.opaque and id(operation) not in set_up:
            found.add(operation.label)
        elif isinstance(operation, Loop) and operation.trips is None and has_matmul(operation):
            found.add("a loop of unknown length")
    return sorted(found)


def read(operations: Sequence[Operation]) -> Reading:
    matmuls: Counter[str] = Counter()
    flops: Counter[str] = Counter()
    attention = None
    unknown = uncounted(operations)
    caveats = {
        f"the FLOPs of {name} cannot be counted, so the step's time has only a lower bound"
        for name in unknown
    }
    if solvers := sorted({kernel.label for kernel in _set_up_solvers(operations)}):
        caveats.add(
            f"the estimate leaves out the arithmetic of {', '.join(solvers)}: small "
            "factorizations that run once, ahead of the step's loop"
        )
    for operation, times in walk(operations):
        if isinstance(operation, Loop) and operation.trips is None:
            caveats.add("a loop of unknown length is counted once")
        elif isinstance(operation, Kernel) and operation.flops:
            flops[precision_of(operation.dtype)] += times * operation.flops
            if operation.attention:
                attention = "cudnn"
            elif operation.backend:
                matmuls[operation.backend] += times
    return {
        "matmul_flops": flops.total(),
        "matmul_flops_by_precision": dict(flops),
        "matmuls": dict(matmuls),
        "attention": attention,
        "collectives": list(_collectives(operations)),
        "uncounted": unknown,
        "caveats": sorted(caveats),
    }
