"""The child process that compiles a workload's step: `python -m jaxrig.plan.worker RESULT`."""

import pickle
import sys
import time
from pathlib import Path
from typing import Any

import jax

from jaxrig.hooks import cudnn_call
from jaxrig.hooks.planning import absent_gpus
from jaxrig.plan import compiler, program, traced
from jaxrig.plan.compiler import Request
from jaxrig.rewrite.passes import Rewrites
from jaxrig.train import protocol
from jaxrig.util import paths
from jaxrig.util.errors import UsageError


def _answer(request: Request) -> dict[str, Any]:
    shape, gpu = request.shape, request.gpu
    if gpu is None:
        jax.config.update("jax_num_cpu_devices", shape.devices)
    else:
        cudnn_call.check_against(gpu.capability)
    rewrites = Rewrites(request.rewrite) if request.rewrite else None
    devices = absent_gpus(gpu, shape.hosts, shape.per_host) if gpu else jax.devices()
    mesh = protocol.make_mesh(request.config, devices)
    workload = protocol.build(request.config, mesh)
    facts: dict[str, Any] = {"parameters": protocol.count_parameters(workload)} | {
        name: getattr(workload, name, None)
        for name in ("flops_per_step", "tokens_per_step", "layer_parameters")
    }
    if not request.compile:
        return facts
    start = time.perf_counter()
    step = protocol.step_program(workload, mesh).trace(workload.state_shapes, workload.batch_shapes)
    compiled = step.lower().compile()
    facts["compile_seconds"] = time.perf_counter() - start
    facts["rewrites"] = rewrites.finish() if rewrites else None
    work, device_ids = traced.work(step.jaxpr), range(shape.devices)
    return facts | program.examine(compiled, request, work, device_ids, facts["rewrites"])


def main() -> None:
    compiler.end_with_parent()
    result = Path(sys.argv[1])
    try:
        answer = _answer(pickle.loads(result.with_suffix(".request").read_bytes()))
    except UsageError as error:
        answer = {"refused": error.cause, "details": error.details}
    paths.write_json(result, answer)


if __name__ == "__main__":
    main()
