"""From a compiled step to the part of its plan that the program alone decides."""

from collections.abc import Sequence
from typing import Any

from jaxrig.advice import Rewriting, Subject
from jaxrig.hardware import cudnn
from jaxrig.plan import checks, estimate, hlo, memory, operations
from jaxrig.plan.compiler import Request
from jaxrig.plan.rates import Rates
from jaxrig.plan.traced import Work
from jaxrig.rewrite import peaks
from jaxrig.util import paths


def _subject(request: Request, work: Work, rewrites: dict[str, Any] | None) -> Subject:
    config, rewriting = request.config, None
    if work.trains and not request.built_in:  # a rewrite reaches only what is differentiated
        left = rewrites["left"] if rewrites else ()
        rewriting = Rewriting(bf16=config.rewrite.bf16, flash=config.rewrite.flash, left=left)
    steered = not request.rank  # a script does not read the config
    return Subject(
        gpu=request.gpu,
        sets_fp32=steered and config.precision.name == "fp32",
        sets_unfused=steered and config.model.attention == "xla",
        rewriting=rewriting,
    )


def memory_parts(compiled: Any, module: hlo.Module | None) -> dict[str, int]:
    parts = peaks.parts(compiled)
    if module:
        parts["temporaries"] += memory.workspace_bytes(module)
    return parts


def examine(
    compiled: Any,
    request: Request,
    work: Work,
    device_ids: Sequence[int],
    rewrites: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`rewrites` is the content of rewrites.json."""
    text = compiled.as_text()
    if request.dump:
        paths.write_text(request.dump, text)
    module = hlo.parse(text) if request.gpu else None
    parts = memory_parts(compiled, module)
    facts: dict[str, Any] = {
        "state_bytes": parts["arguments"] + parts["results"],
        "peak_bytes": sum(parts.values()),
        "memory_bytes": parts,
        "fingerprint": hlo.fingerprint(text),
    }
    if request.gpu is None or module is None:
        return facts
    per_host = request.shape.per_host
    schedule = operations.schedule(module, len(device_ids), device_ids)
    times = estimate.estimate(schedule, request.gpu, per_host, request.ceilings)
    evidence = checks.Evidence(
        module=module,
        schedule=schedule,
        rates=Rates(request.gpu, per_host, request.ceilings),
        times=times,
        work=work,
        devices=len(device_ids),
        peak_bytes=facts["peak_bytes"],
        config=None if request.rank else request.config,
        built_in=request.built_in,
        subject=_subject(request, work, rewrites),
    )
    read = estimate.read(schedule)
    if read["attention"] == "cudnn" and not cudnn.has_attention(request.gpu.capability):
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
        "advice": checks.of_program(evidence),
    }
