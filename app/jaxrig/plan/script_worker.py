"""The child process that plans a user's script: `python -m jaxrig.plan.script_worker RESULT`.

It runs the script as `python` would, up to its step. JAX is not imported ahead of the script,
which may still set JAX_* variables. At the step the process ends at once: a `finally` block or an
exit handler of the script might save the stand-in state over a real checkpoint.
"""

import contextlib
import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from jaxrig.config import sizing
from jaxrig.flags.parse import parse
from jaxrig.hooks import jaxprs, startup
from jaxrig.plan import checks, compiler, hlo, program, traced
from jaxrig.plan.compiler import Request
from jaxrig.rank import script, script_environ
from jaxrig.rewrite import peaks
from jaxrig.rewrite.record import one_line
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, last_error

if TYPE_CHECKING:
    from jaxrig.hooks.dispatch import Call
    from jaxrig.hooks.planning import Step, Watch
    from jaxrig.rewrite.passes import Rewrites

_DEVICE_COUNT_FLAG = "xla_force_host_platform_device_count"
_MOST_NAMES = 12
_WHOLE_COPIES = 2  # of its results, as a guess at a program's temporaries before it is compiled
_MOST_INIT_COMPILES = 2  # the model's initializer and the optimizer's
_CUDNN_CHECKS = "fused_attention_stablehlo.py"  # JAX's


def _is_cudnns_refusal(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, NotImplementedError) and frames[-1].filename.endswith(_CUDNN_CHECKS)


class _Planning:
    def __init__(self, request: Request, result: Path) -> None:
        assert request.gpu
        assert request.rank
        self.request, self.gpu, self.result = request, request.gpu, result
        self.environ = script_environ.watch(request.rank)
        self.watch: Watch | None = None
        self.rewrites: Rewrites | None = None
        self.tried: tuple[Any, Any] | None = None  # a step's jaxpr, and what it compiled to
        self.compile_seconds = 0.0
        self.flags = os.environ.get("XLA_FLAGS", "")  # as they stood when JAX started
        self.given, self.fraction = request.rank.origins, ""
        self.timer = threading.Timer(request.config.bench.timeout_seconds, self._timed_out)
        self.timer.daemon = True

    def run(self, words: tuple[str, ...]) -> NoReturn:
        startup.around_import(self.environ.before_import, self._install)
        self.timer.start()
        pid = os.getpid()
        try:
            script.run(words)
        except BaseException as error:
            if os.getpid() != pid:  # a child of os.fork() ends as it would under python
                raise
            self._raised(error)
        if self.watch and self.watch.lowered:
            self._on_step(self.watch.lowered, None)
        cause, remedy = self._why_no_step("the script ended")
        self._finish({"error": cause, "remedy": remedy})

    def _install(self) -> None:
        from jaxrig.hooks import planning
        from jaxrig.rewrite.fitting import Gauge
        from jaxrig.rewrite.passes import Rewrites

        planning.stand_in_devices(self.gpu, self.request.shape.devices, self._freeze)
        self.watch = planning.Watch(
            self.request.config.target.function,
            self._on_step,
            lambda jaxpr: traced.work(jaxpr).flops,
        )
        if self.request.rewrite:
            gauge = Gauge(parts=self._try, pool_bytes=self._pool_bytes)
            self.rewrites = Rewrites(self.request.rewrite, gauge=gauge)

    def _pool_bytes(self) -> int:
        return int(float(self.fraction or sizing.MEMORY_FRACTION) * self.gpu.memory_bytes)

    def _compile(self, step: "Step", options: Any) -> Any:
        """The last try of `rewrite=remat` is the step that is planned."""
        if options or self.tried is None or self.tried[0] is not step.jaxpr:
            os.environ["XLA_FLAGS"] = self.flags  # the GPU's compiler has yet to read them
            start, self.tried = time.perf_counter(), None
            self.tried = step.jaxpr, step.compile(self.gpu, self.request.shape, options)
            self.compile_seconds += time.perf_counter() - start
        return self.tried[1]

    def _try(self, call: "Call") -> dict[str, int] | None:
        lowering, step = call.lower(), self.watch and self.watch.lowered
        if not step or step.lowering is not lowering:  # `target.function` names another
            return None
        self.timer.cancel()
        compiled = self._compile(step, None)
        return program.memory_parts(compiled, hlo.parse(compiled.as_text()))

    def _freeze(self) -> None:
        self.environ.freeze()
        self.flags = os.environ.get("XLA_FLAGS", "")
        self.fraction = "".join(os.environ.get(name, "") for name in script_environ.FRACTIONS)

    def _finish(self, answer: dict[str, Any]) -> NoReturn:
        paths.write_json(self.result, answer)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        compiler.end_descendants(os.getpid())
        os._exit(0)

    def _on_step(self, step: "Step", options: Any) -> NoReturn:
        self.timer.cancel()
        try:
            self._finish(self._plan(step, options))
        except Exception as error:  # raised into the script, it might be caught there
            traceback.print_exc()
            reason = last_error("".join(traceback.format_exception_only(error)))
            self._finish({"function": step.name, "error": f"the compiler failed: {reason}"})

    def _plan(self, step: "Step", options: Any) -> dict[str, Any]:
        compiled, work = self._compile(step, options), traced.work(step.jaxpr)
        rewrites = self.rewrites.finish() if self.rewrites else None
        facts = program.examine(compiled, self.request, work, step.device_ids, rewrites)
        held = max(0, peaks.held_bytes() - facts["memory_bytes"]["arguments"])
        init_peak = self._init_peak(facts["peak_bytes"] + held)
        host = self._time_host()
        return facts | {
            "init_peak_bytes": init_peak,
            "host_seconds": host and host[1],
            "advice": facts["advice"]
            + checks.of_host(host, facts["step_seconds"], len(step.jaxpr.in_avals)),
            "function": step.name,
            "compile_seconds": self.compile_seconds,
            "flops_per_step": work.model_flops,
            "rewrites": rewrites,
            "held_bytes": held,
            "caveats": self._caveats(step, work) + facts["caveats"],
            "script_flags": self._own_flags(),
            "memory_fraction": self.fraction,
        }

    def _init_peak(self, of_step: int) -> int:
        """The most that is held before the step. A program there may also have temporaries, so it
        is compiled if a few whole copies of its results would pass the step's peak."""
        from jaxrig.hooks.stand_ins import float_bytes

        def at_worst(program: Any) -> int:
            return program.most_held + _WHOLE_COPIES * float_bytes(program.out_avals)

        assert self.watch
        before = sorted(self.watch.before, key=lambda pair: -at_worst(pair[0]))
        found = [each.most_held for each, _ in before]
        for each, for_gpu in before[:_MOST_INIT_COMPILES]:
            if at_worst(each) > of_step:
                compiled = for_gpu().compile(self.gpu, self.request.shape, None)
                found.append(each.most_held + peaks.parts(compiled)["temporaries"])
        return max(found, default=0)

    def _time_host(self) -> tuple[str, float] | None:
        """Last of all, since it calls the step again."""
        assert self.watch
        try:
            return self.watch.wrappers.timed()
        except Exception as error:  # the plan holds without it
            print(f"the step's wrapper was not timed: {one_line(error)}", file=sys.stderr)
            return None

    def _own_flags(self) -> dict[str, str]:
        now = parse(self.flags, "the script").flags
        return {
            name: value or ""
            for name, value in now.items()
            if self.environ.origins.get(name) != self.given.get(name) and name != _DEVICE_COUNT_FLAG
        }

    def _caveats(self, step: "Step", work: traced.Work) -> list[str]:
        shape, caveats = self.request.shape, []
        if (used := len(step.device_ids)) < shape.devices:
            caveats.append(f"{step.name} runs on {used} of the {shape.devices} GPUs")
        config, rewrite = self.request.config, self.request.rewrite
        might_be_split = not ((rewrite and rewrite.splits) or config.target.function)
        if used == 1 < shape.devices and might_be_split:
            caveats.append(self._of_one_device())
        if shape.hosts > 1:
            caveats.append(
                "the script ran as one process with all the devices, so a batch that it sizes by "
                "process may be smaller than a real job's"
            )
        if step.offloads:
            caveats.append("arrays in the host's memory are counted as if they were on the GPU")
        if work.returns_gradients:
            caveats.append(f"{step.name} returns gradients: the optimizer's update is not planned")
        return caveats

    def _of_one_device(self) -> str:
        remedy = "rewrite=auto or rewrite=data_parallel uses all of a host's GPUs"
        assert self.request.rank
        if self.request.config.launch.mode == "per_node":
            return remedy
        if self.request.rank.automatic:
            return f"a run would stop at this step, since each rank trains its own copy; {remedy}"
        return f"in a run each rank trains its own copy; {remedy}"

    def _raised(self, error: BaseException) -> NoReturn:
        if isinstance(error, UsageError):
            self._finish({"error": error.cause, "remedy": error.remedy})
        traceback.print_exception(error)
        if isinstance(error, SystemExit):
            what = f"exited with {error.code!r}"
        else:
            what = f"raised {one_line(error, 300)}"
        frames = reversed(traceback.extract_tb(error.__traceback__))
        if line := jaxprs.users_line((frame.filename, frame.lineno) for frame in frames):
            what += f" ({line})"
        remedy = (
            f"it must run on {self.request.shape.devices} devices in one process, where large "
            "arrays read as zeros; see its output in the arm's log"
        )
        if isinstance(error, ModuleNotFoundError):
            remedy = f"install it for {sys.executable}"
        elif _is_cudnns_refusal(error):
            remedy = (
                f"JAX refuses this call of cuDNN's attention on {self.gpu.name}, in a run too: "
                'change its shapes, or use implementation="xla"'
            )
        self._finish({"error": f"before its step, the script {what}", "remedy": remedy})

    def _timed_out(self) -> NoReturn:
        waited = f"{self.request.config.bench.timeout_seconds:g} s passed"
        cause, remedy = self._why_no_step(waited)
        self._finish({"error": cause, "remedy": f"raise bench.timeout_seconds, or {remedy}"})

    def _why_no_step(self, what: str) -> tuple[str, str]:
        """The cause and the remedy."""
        if self.watch is None:
            return f"{what} without importing JAX", "plan the script that holds the step"
        wanted = self.request.config.target.function
        missing = f"function named {wanted}" if wanted else "function with a backward pass"
        cause = f"{what} without a call of a jitted {missing}"
        if self.watch.eager_gradient and not wanted:
            remedy = "put jax.jit around the whole step, with its jax.grad inside"
            return f"{cause}; it takes gradients outside jit", remedy
        if self.watch.seen:
            remedy = "name the function to plan with target.function"
            return f"{cause}; it called {', '.join(self.watch.seen[:_MOST_NAMES])}", remedy
        return cause, "put jax.jit around the step"


def main() -> None:
    compiler.end_with_parent()
    result = Path(sys.argv[1])
    request = pickle.loads(result.with_suffix(".request").read_bytes())
    _Planning(request, result).run(request.rank.script)


if __name__ == "__main__":
    main()
