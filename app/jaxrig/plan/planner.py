"""From an arm to its plan: the target, its settings, the compile, and what the result means."""

import ctypes
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from jaxrig.cluster.placement import Member
from jaxrig.config import layout, sizing
from jaxrig.config.arms import Arm
from jaxrig.config.compose import chosen, compose
from jaxrig.config.overrides import value_of
from jaxrig.flags.environment import MEMORY_FRACTION, Environment
from jaxrig.flags.parse import render
from jaxrig.hardware import catalog, inventory, nvml
from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import Gpu, usable
from jaxrig.job import ranks, rewrites
from jaxrig.job.resolve import Hardware, Job, resolve
from jaxrig.plan import checks, compiler, rates
from jaxrig.plan.result import Plan
from jaxrig.rewrite import peaks
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say
from jaxrig.util.versions import jaxlib_version

_MOST_COMPILERS = 4
_MOST_FRACTION = 0.92  # NCCL and the CUDA context need the rest
# Flags whose whole effect shows in the scheduled program. Any other may act in the autotuner, in
# code generation or at run time, so two arms that differ in it are never taken for one.
_SHOWS_IN_PROGRAM = re.compile(
    r"xla_disable_hlo_passes|xla_gpu_("
    r"enable_latency_hiding_scheduler|enable_analytical_(sol_)?latency_estimator"
    r"|\w+_combine_threshold_bytes|enable_\w+_combine_by_dim|enable_pipelined_\w+|pipeline_\w+"
    r"|enable_while_loop_(double_buffering|unrolling|reduce_scatter_code_motion)"
    r"|collective_permute_decomposer_threshold|experimental_pipeline_parallelism_opt_level"
    r"|memory_limit_slop_factor|disable_async_collectives|enable_triton_gemm|triton_gemm_any"
    r"|dot_merger_threshold_mb|enable_dynamic_slice_fusion)"
)
_COMPILER_VARIABLES = ("JAX_OPTIMIZATION_LEVEL", "JAX_MEMORY_FITTING_LEVEL")
_CUDNN_NEEDS_DRIVER = (0, 12)  # from this jaxlib on
_DEVICELESS_CUDNN = (
    " --xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
)


def _this_host(environ: Mapping[str, str]) -> tuple[str, int]:
    gpus = usable(nvml.detect(), environ).gpus
    if not gpus:
        return "h100", 8
    if (key := catalog.identify(gpus[0].name)) is None:
        raise UsageError(
            f"{gpus[0].name} is not in the GPU catalog",
            remedy=f"set target.gpu to one of {', '.join(catalog.CATALOG)}, "
            "or add it to presets/catalog.yaml",
        )
    return key, len(gpus)


def _absent(gpu: GpuModel, hosts: int, per_host: int, environ: Mapping[str, str]) -> Hardware:
    """The GPUs as NVML would show them, with one launcher on each host."""
    peers = frozenset(range(per_host) if gpu.nvlinks else ())
    gpus = tuple(
        Gpu(
            index=index,
            name=gpu.name,
            uuid=str(index),
            capability=gpu.capability,
            memory_bytes=gpu.memory_bytes,
            nvlink_peers=peers,
        )
        for index in range(per_host)
    )
    uuids = tuple(each.uuid for each in gpus)
    members = tuple(Member(str(host), uuids) for host in range(hosts))
    return Hardware(members=members, gpus=gpus, environ=environ)


def job_of(arm: Arm, environ: Mapping[str, str], script: Sequence[str] = ()) -> Job:
    """The arm, on the hardware that it is planned for."""
    key, count = value_of(arm.overrides, "target.gpu"), 8
    if key is None:
        key, count = _this_host(environ)
    gpu = catalog.lookup(key)
    generation = inventory.generation(gpu.capability)
    assert generation is not None
    if (asked := chosen(arm.overrides, "gpu")) not in ("auto", generation):
        raise UsageError(
            f"gpu={asked}, but the target is {gpu.name}, which is {generation}",
            remedy="leave gpu= out, and choose the GPU with target.gpu",
        )
    config = compose(arm.overrides, generation, gpu.memory_bytes)
    if config.target.function and not script:
        raise UsageError(
            f"target.function={config.target.function} names a function of a script",
            remedy="add -- script.py, or leave it out",
        )
    count = config.target.count or count
    per_host = min(count, config.target.per_host)
    if count % per_host:
        raise UsageError(
            f"target.count={count} is not a whole number of hosts with {per_host} GPUs",
            remedy="change target.count or target.per_host",
        )
    if config.target.ceilings:  # a bad file is refused before any compile
        rates.load(config.target.ceilings, gpu)
    config = replace(config, launch=replace(config.launch, processes=None))  # target.count rules
    hardware = _absent(gpu, count // per_host, per_host, arm.environ(environ))
    return resolve(config, hardware, tuple(script))


def _has_libcuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _compile(job: Job, dump: Path | None) -> tuple[dict[str, Any], list[str]]:
    """The worker's answer, and a note if it is not for the program that would run."""
    config, gpu, measured = job.config, job.gpu, job.config.target.ceilings
    rewrite = rewrites.settings(config, job.sizing, job.capability, job.environment)
    request = compiler.Request(
        config=config,
        shape=job.shape,
        gpu=gpu,
        dump=dump,
        ceilings=rates.load(measured, gpu) if measured and gpu else None,
        rank=ranks.as_only_rank(job) if job.script else None,
        rewrite=rewrites.planned(rewrite),
        built_in=job.builtin,
    )
    environ = job.environment.applied_to(job.environ)
    if request.rank:
        environ |= ranks.identity(request.rank, environ)
    version = jaxlib_version()
    flash = job.description.choices.get("model.attention") == "cudnn"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _CUDNN_NEEDS_DRIVER:
        return compiler.ask(request, environ), []
    if not flash:  # or not known to be: a script's own attention shows only in its failure
        answer = compiler.ask(request, environ)
        if "error" not in answer or "remedy" in answer or "cudnn" not in answer["log"].lower():
            return answer, []
    missing = "there is no libcuda.so.1 here"
    if _has_libcuda():
        flags = environ["XLA_FLAGS"] + _DEVICELESS_CUDNN
        answer = compiler.ask(request, environ | {"XLA_FLAGS": flags})
        if "error" not in answer:
            return answer, []
        missing = answer["error"]
    why = (
        f"without a GPU, jaxlib {version} needs cuDNN 9.23 and a real libcuda.so.1 for flash "
        f"attention, and {missing}. jax 0.11.2 needs neither"
    )
    if not flash:
        return answer | {"error": f"{answer['error']}; {why}"}, []
    unfused = replace(config, model=replace(config.model, attention="xla"))
    return compiler.ask(replace(request, config=unfused), environ), [
        f"planned with UNFUSED attention, so memory and time are above a real run's: {why}"
    ]


def run_time_settings(environment: Environment) -> dict[str, str]:
    """What a compile without a GPU cannot judge. Equal programs with equal ones run alike."""
    flags = {
        name: value
        for name, value in environment.flag_values.items()
        if not _SHOWS_IN_PROGRAM.fullmatch(name)
    }
    variables = {
        name: value
        for name, value in environment.variable_values.items()
        if name not in _COMPILER_VARIABLES
    }
    return flags | variables


def _settings(name: str, job: Job) -> Plan:
    """What is known before the compile, and None for what only a compile can tell."""
    config, shape = job.config, job.shape
    choices = job.description.choices
    plan: Plan = {
        "name": name,
        "error": None,
        "remedy": None,
        "function": None,
        "gpu": shape.gpu_name,
        "devices": shape.devices,
        "hosts": shape.hosts,
        "launch_mode": config.launch.mode,
        "workload": job.description.name,
        "precision": config.precision.matmuls,
        "layout": layout.describe(config.parallel),
        "remat": choices.get("model.remat"),
        "unroll": choices.get("model.unroll"),
        "choices": choices,
        "ceilings": config.target.ceilings,
        "env": job.environment.values(),
        "flags": job.environment.flag_values,
        "run_time_only": run_time_settings(job.environment),
        "parameters": None,
        "layer_parameters": None,
        "flops_per_step": None,
        "tokens_per_step": None,
        "peak_bytes": None,
        "held_bytes": 0,
        "init_peak_bytes": 0,
        "host_seconds": None,
        "fits": None,
        "step_seconds": None,
        "step_seconds_range": None,
        "exposed_comm_seconds": None,
        "mfu": None,
        "mfu_precision": None,
        "mfu_peak_tflops": None,
        "same_program_as": None,
        "rewrites": None,
        "advice": [],
    }
    if job.script:  # it has a model and a layout of its own
        script = job.script[1] if job.script[0] == "-m" else job.script[0]
        plan.update({"workload": script, "precision": None, "layout": None})
    return plan


def _ways_to_fit(plan: Plan, job: Job, gpu: GpuModel, share: float) -> list[str]:
    """What should bring the step within `share` of its limit. These are estimates."""
    needed, limit = _needed_bytes(plan), share * plan["limit_bytes"]
    ways = []
    if (fraction := needed / share / gpu.memory_bytes) <= _MOST_FRACTION:
        ways.append(f"++env.{MEMORY_FRACTION}={min(fraction + 0.02, _MOST_FRACTION):.2f}")
    if job.description.ways_to_fit:
        return ways + job.description.ways_to_fit(needed, limit)
    if job.script and not job.config.rewrite.remat:
        ways.append("rewrite=auto, which splits and recomputes with no edit")
    if needed == plan["init_peak_bytes"]:
        return [*ways, "making the weights one at a time, and freeing what only the start needs"]
    if plan["state_bytes"] > needed / 2:
        ways.append("sharding the state over more GPUs")
    if needed - plan["memory_bytes"]["temporaries"] < limit:
        ways += ["jax.checkpoint around each layer", "a smaller batch"]
    return ways or ["more GPUs"]


def _needed_bytes(plan: Plan) -> int:
    return max((plan["peak_bytes"] or 0) + plan["held_bytes"], plan["init_peak_bytes"])


def _add_fit(plan: Plan, job: Job, gpu: GpuModel, fraction: float) -> None:
    plan["limit_bytes"] = limit = int(fraction * gpu.memory_bytes)
    needed = _needed_bytes(plan)
    plan["fits"] = needed <= limit
    plan["to_fit"] = [] if plan["fits"] else _ways_to_fit(plan, job, gpu, 1.0)
    if needed > peaks.NEAR_LIMIT * limit:
        ways = plan["to_fit"] or _ways_to_fit(plan, job, gpu, peaks.NEAR_LIMIT)
        plan["advice"].append(checks.of_peak(plan, needed, ways))


def _add_script_flags(plan: Plan, flags: dict[str, str]) -> None:
    """The script's flags rank above an option's, so they may undo what an arm was to try."""
    if flags:
        plan["flags"] = plan["flags"] | flags
        plan["env"] = plan["env"] | {"XLA_FLAGS": render(plan["flags"])}
        unjudged = {n: value for n, value in flags.items() if not _SHOWS_IN_PROGRAM.fullmatch(n)}
        plan["run_time_only"] = plan["run_time_only"] | unjudged
        plan["caveats"].append(f"the script sets {render(flags)}, as it would in a run")


def _add_mfu(plan: Plan, gpu: GpuModel) -> None:
    """Against FP8's peak if any matmul is FP8, else against that of most of the FLOPs."""
    by_precision = plan["matmul_flops_by_precision"]
    if not by_precision:
        return
    precision = "fp8" if "fp8" in by_precision else max(by_precision, key=by_precision.__getitem__)
    peak = rates.peak_flops(gpu, precision)
    plan["mfu_precision"], plan["mfu_peak_tflops"] = precision, peak / 1e12
    if plan["flops_per_step"] and plan["step_seconds"]:
        plan["mfu"] = plan["flops_per_step"] / plan["devices"] / plan["step_seconds"] / peak


def _plan(name: str, job: Job, stem: Path | None) -> Plan:
    answer, notes = _compile(job, stem.with_suffix(".hlo") if stem else None)
    log = answer.pop("log")
    if stem:
        paths.write_text(stem.with_suffix(".log"), log)
    fraction = answer.pop("memory_fraction", None) or job.environment.variable_values.get(
        MEMORY_FRACTION, sizing.MEMORY_FRACTION
    )
    script_flags = answer.pop("script_flags", {})
    plan = cast(Plan, {**_settings(name, job), **answer})
    plan["degraded"], plan["caveats"] = bool(notes), notes + plan.get("caveats", [])
    if plan["error"]:
        say(f"{name}: {plan['error']}")
        return plan
    say(f"{name}: compiled in {plan['compile_seconds']:.0f} s")
    _add_script_flags(plan, script_flags)
    if plan["degraded"]:  # it would be advice on a program that will not run
        plan["advice"] = []
    if job.gpu:
        if not plan["attention"] and "model.attention" in plan["choices"]:
            plan["attention"] = "unfused"
        _add_fit(plan, job, job.gpu, float(fraction))
        _add_mfu(plan, job.gpu)
    return plan


def plan_all(
    jobs: Sequence[tuple[str, Job]], run_dir: Path | None, deadline: float = math.inf
) -> list[Plan]:
    """Of jobs by their names, in order. A compile that fails gives an `error`; the others go on.

    After `deadline` (of time.monotonic) no further compile starts, and the list is shorter.
    """

    def in_time(index: int) -> Plan | None:
        if index and time.monotonic() > deadline:
            return None
        return _plan(*jobs[index], run_dir / f"arm-{index}" if run_dir else None)

    for why in dict.fromkeys(job.choice.why for _, job in jobs if job.script):
        say(f"a run of the script: {why}")
    # Two copies of a script might write the same files, or open the same port.
    most = 1 if any(job.script for _, job in jobs) else _MOST_COMPILERS
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), most))
    try:
        plans = [plan for plan in pool.map(in_time, range(len(jobs))) if plan]
    except KeyboardInterrupt:
        compiler.stopping.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        compiler.stopping.clear()
    first: dict[tuple[str | None, str], str] = {}
    for plan in plans:
        if not plan["error"]:
            program = (plan["gpu"], plan["fingerprint"])
            plan["same_program_as"] = first.get(program)
            first.setdefault(program, plan["name"])
    return plans
