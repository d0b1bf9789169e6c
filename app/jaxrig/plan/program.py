"""From a compiled step to the part of its plan that the program alone decides."""

from collections.abc import Sequence
from typing import Any

from jaxrig.plan import advice, cudnn, estimate, hlo, memory, operations, reading
from jaxrig.plan.compiler import Request
from jaxrig.plan.rates import Rates
from jaxrig.plan.rewriting import Rewriting
from jaxrig.plan.traced import Work
from jaxrig.util import paths


def _rewriting(request: Request, rewrites: dict[str, Any] | None) -> Rewriting | None:
    if request.built_in:
        return None
    asked = request.config.rewrite
    return Rewriting(bf16=asked.bf16, flash=asked.flash, left=rewrites["left"] if rewrites else ())


def examine(
    compiled: Any,
    request: Request,
    work: Work,
    device_ids: Sequence[int],
    rewrites: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`rewrites` is the content of rewrites.json."""
    text, totals = compiled.as_text(), compiled.memory_analysis()
    if request.dump:
        paths.write_text(request.dump, text)
    parts = {
        "arguments": totals.argument_size_in_bytes,
        "results": totals.output_size_in_bytes - totals.alias_size_in_bytes,
        "temporaries": totals.temp_size_in_bytes,
    }
    facts: dict[str, Any] = {
        "state_bytes": parts["arguments"] + parts["results"],
        "peak_bytes": sum(parts.values()),
        "memory_bytes": parts,
        "fingerprint": hlo.fingerprint(text),
    }
    if request.gpu is None:
        return facts
    module, per_host = hlo.parse(text), request.shape.per_host
    schedule = operations.schedule(module, len(device_ids), device_ids)
    times = estimate.estimate(schedule, request.gpu, per_host, request.ceilings)
    evidence = advice.Evidence(
        module=module,
        schedule=schedule,
        rates=Rates(request.gpu, per_host, request.ceilings),
        times=times,
        work=work,
        devices=len(device_ids),
        peak_bytes=facts["peak_bytes"],
        config=None if request.rank else request.config,
        rewriting=_rewriting(request, rewrites),
    )
    read = reading.read(schedule)
    if read["attention"] == "cudnn" and not cudnn.has_attention(request.gpu):
        read["caveats"].append(
            f"cuDNN has no fused attention for {request.gpu.name}: this compiles only because "
            "cuDNN is not asked, and a run will fail"
        )
    return {
        **facts,
        **read,
        **times,
        "arguments": memory.arguments(module),
        "temporaries": memory.temporaries(module),
        "not_in_peak": memory.not_in_peak(module),
        "advice": advice.of_program(evidence),
    }
