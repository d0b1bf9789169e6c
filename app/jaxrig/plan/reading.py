"""The facts that can be read from a schedule, with no estimate in them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrig.plan.operations import Done, Kernel, Loop, Operation, Start, has_matmul


def _walk(
    operations: Sequence[Operation], times: int = 1, in_loop: bool = False
) -> Iterator[tuple[Operation, int, bool, Sequence[Operation]]]:
    """Each operation, how often it runs in a step, whether in a loop, and those that follow it."""
    for index, operation in enumerate(operations):
        following = operations[index + 1 :] if isinstance(operation, Start) else ()
        yield operation, times, in_loop, following
        if isinstance(operation, Loop):
            yield from _walk(operation.body, times * (operation.trips or 1), True)


def _overlapped(start: Start, following: Sequence[Operation]) -> bool:
    """Whether a matmul is issued between its start and its done."""
    for operation in () if start.synchronous else following:
        if operation == Done(start.name):
            return False
        if has_matmul(operation):
            return True
    return False


def read(operations: Sequence[Operation]) -> dict[str, Any]:
    collectives = []
    matmuls: Counter[str] = Counter()
    facts: dict[str, Any] = {"matmul_flops": 0, "attention": None, "caveats": []}
    for operation, times, in_loop, following in _walk(operations):
        if isinstance(operation, Start):
            collectives.append(
                {
                    "kind": operation.kind,
                    "dtype": operation.dtype,
                    "bytes": operation.bytes,
                    "devices": len(operation.group),
                    "times": times,
                    "in_loop": in_loop,
                    "prefetched": operation.prefetched,
                    "overlapped": _overlapped(operation, following),
                }
            )
        elif isinstance(operation, Loop) and operation.trips is None:
            facts["caveats"].append("a loop of unknown length is counted once")
        elif isinstance(operation, Kernel):
            facts["matmul_flops"] += times * operation.flops
            if operation.attention:
                facts["attention"] = "cudnn"
            elif operation.backend:
                matmuls[operation.backend] += times
            elif operation.opaque:
                facts["caveats"].append(f"{operation.label} is priced by its bytes alone")
    facts["caveats"] = sorted(set(facts["caveats"]))
    return facts | {"collectives": collectives, "matmuls": dict(matmuls)}
