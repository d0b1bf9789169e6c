"""From an arm to its plan: the target, its settings, the compile, and what the result means."""

import ctypes
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from jaxrig.config import layout, sizing
from jaxrig.config.arms import Arm
from jaxrig.config.compose import chosen, compose
from jaxrig.config.overrides import value_of
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.flags.check import Source
from jaxrig.flags.environment import MEMORY_FRACTION, Environment
from jaxrig.flags.parse import render
from jaxrig.hardware import catalog, inventory, nvml
from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import Shape, usable
from jaxrig.job import mode, ranks, rewrites
from jaxrig.job.describe import describe
from jaxrig.job.resolve import settle
from jaxrig.plan import checks, compiler, rates
from jaxrig.plan.result import Plan
from jaxrig.rank.spec import RankSpec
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


@dataclass(frozen=True, kw_only=True)
class Target:
    """An arm, resolved for the hardware that it is planned for."""

    name: str
    config: Config
    shape: Shape
    gpu: GpuModel | None  # None: the CPU
    environment: Environment
    environ: Mapping[str, str]
    sizing: Sizing = field(default_factory=Sizing)
    script: tuple[str, ...] = ()  # the words after --, in place of a workload
    ceilings: rates.Ceilings | None = None
    choice: mode.Choice = field(default_factory=mode.Choice)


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


def resolve(arm: Arm, environ: Mapping[str, str], script: Sequence[str] = ()) -> Target:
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
    shape = Shape(
        hosts=count // per_host,
        per_host=per_host,
        nvlink=gpu.nvlinks > 0 and per_host > 1,
        gpu_name=gpu.name,
        memory_bytes=gpu.memory_bytes,
    )
    environ = arm.environ(environ)
    choice = mode.choose(config, arm.overrides, tuple(script), shape.hosts, environ)
    config = choice.applied_to(config)
    workload = describe(config, arm.overrides, script=bool(script))
    workload.download(config)
    config, environment = settle(config, shape, workload, environ)
    return Target(
        name=arm.name,
        config=config,
        shape=shape,
        gpu=gpu,
        environment=environment,
        environ=environ,
        sizing=workload,
        script=tuple(script),
        choice=choice,
        ceilings=rates.load(config.target.ceilings, gpu) if config.target.ceilings else None,
    )


def _has_libcuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _rank(target: Target) -> RankSpec:
    """A script's own settings join the arm's as they would in a run's only rank."""
    flags = target.environment.flags
    settings = flags | target.environment.variables
    return RankSpec(
        rank=0,
        processes=1,
        platform="cpu",
        local_devices=tuple(range(target.shape.devices)),
        devices=target.shape.devices,
        coordinator=("", 0),
        bind="",
        own_address="",
        cpus=(),
        join_seconds=0,
        run_dir="",
        task="",
        script=target.script,
        config=None,
        origins={name: setting.origin for name, setting in flags.items()},
        pinned={
            name: setting.value or ""
            for name, setting in settings.items()
            if setting.source == Source.COMMAND_LINE
        },
        users_own=tuple(name for name in settings if settings[name].source == Source.ENVIRONMENT),
        automatic=target.choice.automatic,
    )


def _compile(target: Target, dump: Path | None) -> tuple[dict[str, Any], list[str]]:
    """The worker's answer, and a note if it is not for the program that would run."""
    config, capability = target.config, target.gpu.capability if target.gpu else None
    request = compiler.Request(
        config=config,
        shape=target.shape,
        gpu=target.gpu,
        dump=dump,
        ceilings=target.ceilings,
        rank=_rank(target) if target.script else None,
        rewrite=rewrites.settings(config, target.sizing, capability),
        built_in=target.sizing.kind == "builtin",
    )
    environ = target.environment.applied_to(target.environ)
    if request.rank:
        environ |= ranks.identity(request.rank, environ)
    version = jaxlib_version()
    flash = target.sizing.choices(config).get("model.attention") == "cudnn"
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


def _settings(target: Target) -> Plan:
    """What is known before the compile, and None for what only a compile can tell."""
    config, shape = target.config, target.shape
    choices = target.sizing.choices(config)
    plan: Plan = {
        "name": target.name,
        "error": None,
        "remedy": None,
        "function": None,
        "gpu": shape.gpu_name,
        "devices": shape.devices,
        "hosts": shape.hosts,
        "launch_mode": config.launch.mode,
        "workload": target.sizing.name(config),
        "precision": config.precision.name,
        "layout": layout.describe(config.parallel),
        "remat": choices.get("model.remat"),
        "unroll": choices.get("model.unroll"),
        "choices": choices,
        "ceilings": config.target.ceilings if target.ceilings else None,
        "env": target.environment.values(),
        "flags": target.environment.flag_values,
        "run_time_only": run_time_settings(target.environment),
        "parameters": None,
        "layer_parameters": None,
        "flops_per_step": None,
        "tokens_per_step": None,
        "peak_bytes": None,
        "held_bytes": 0,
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
    if target.script:  # it has a model and a layout of its own
        name = target.script[1] if target.script[0] == "-m" else target.script[0]
        plan.update({"workload": name, "precision": None, "layout": None})
    return plan


def _ways_to_fit(plan: Plan, target: Target, gpu: GpuModel, share: float) -> list[str]:
    """What should bring the step within `share` of its limit. These are estimates."""
    needed, limit = _needed_bytes(plan), share * plan["limit_bytes"]
    ways = []
    if (fraction := needed / share / gpu.memory_bytes) <= _MOST_FRACTION:
        ways.append(f"++env.{MEMORY_FRACTION}={min(fraction + 0.02, _MOST_FRACTION):.2f}")
    if own := target.sizing.ways_to_fit(target.config, needed, limit):
        return ways + own
    if plan["state_bytes"] > needed / 2:
        ways.append("sharding the state over more GPUs")
    if needed - plan["memory_bytes"]["temporaries"] < limit:
        ways += ["jax.checkpoint around each layer", "a smaller batch"]
    return ways or ["more GPUs"]


def _needed_bytes(plan: Plan) -> int:
    return (plan["peak_bytes"] or 0) + plan["held_bytes"]


def _add_fit(plan: Plan, target: Target, gpu: GpuModel, fraction: float) -> None:
    plan["limit_bytes"] = limit = int(fraction * gpu.memory_bytes)
    needed = _needed_bytes(plan)
    plan["fits"] = needed <= limit
    plan["to_fit"] = [] if plan["fits"] else _ways_to_fit(plan, target, gpu, 1.0)
    if needed > checks.NEAR_LIMIT * limit:
        ways = plan["to_fit"] or _ways_to_fit(plan, target, gpu, checks.NEAR_LIMIT)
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


def _plan(target: Target, stem: Path | None) -> Plan:
    answer, notes = _compile(target, stem.with_suffix(".hlo") if stem else None)
    log = answer.pop("log")
    if stem:
        paths.write_text(stem.with_suffix(".log"), log)
    fraction = answer.pop("memory_fraction", None) or target.environment.variable_values.get(
        MEMORY_FRACTION, sizing.MEMORY_FRACTION
    )
    script_flags = answer.pop("script_flags", {})
    plan = cast(Plan, {**_settings(target), **answer})
    plan["degraded"], plan["caveats"] = bool(notes), notes + plan.get("caveats", [])
    if plan["error"]:
        say(f"{target.name}: {plan['error']}")
        return plan
    say(f"{target.name}: compiled in {plan['compile_seconds']:.0f} s")
    _add_script_flags(plan, script_flags)
    if plan["degraded"]:  # it would be advice on a program that will not run
        plan["advice"] = []
    if target.gpu:
        if not plan["attention"] and "model.attention" in plan["choices"]:
            plan["attention"] = "unfused"
        _add_fit(plan, target, target.gpu, float(fraction))
        _add_mfu(plan, target.gpu)
    return plan


def plan_all(
    targets: Sequence[Target], run_dir: Path | None, deadline: float = math.inf
) -> list[Plan]:
    """In the order given. An arm whose compile fails has an `error`, and the others go on.

    After `deadline` (of time.monotonic) no further compile starts, and the list is shorter.
    """

    def in_time(index: int) -> Plan | None:
        if index and time.monotonic() > deadline:
            return None
        return _plan(targets[index], run_dir / f"arm-{index}" if run_dir else None)

    for why in dict.fromkeys(target.choice.why for target in targets if target.script):
        say(f"a run of the script: {why}")
    # Two copies of a script might write the same files, or open the same port.
    most = 1 if any(target.script for target in targets) else _MOST_COMPILERS
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), most))
    try:
        plans = [plan for plan in pool.map(in_time, range(len(targets))) if plan]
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
