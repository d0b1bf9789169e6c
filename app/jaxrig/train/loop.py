"""The step loop of a rank, for training and for a timed trial."""

import contextlib
import math
import resource
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxrig.config.schema import Config
from jaxrig.rank import channel, ending, profiler
from jaxrig.rank.spec import RankSpec
from jaxrig.train import actions, feed, inputs, protocol
from jaxrig.train.actions import Action
from jaxrig.train.programs import CompileClock, Programs
from jaxrig.util import paths
from jaxrig.util.errors import UsageError

_SETTLING_STEPS = 2  # before a profile
_RECENT_STEPS = 1000


def _peak_bytes() -> int:
    """Of the fullest device; on CPU, of the process."""
    peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices()]
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _unsteady_steps() -> int:
    """PGLE profiles its first steps and compiles again in the one after."""
    config: Any = jax.config
    return 1 + (config.jax_pgle_profiling_runs + 1 if config.jax_enable_pgle else 0)


class Loop:
    """The main thread only dispatches. One thread reads data ahead, and one waits for losses.

    A step at which an action is due is the exception: the main thread waits for it, so that the
    action sees a state whose loss was finite, and its time is in no step's.
    """

    def __init__(self, config: Config, run_dir: str) -> None:
        self.config, self.run_dir = config, run_dir
        self.mesh = protocol.make_mesh(config, jax.devices())
        self.workload = protocol.build(config, self.mesh)
        self.inputs = inputs.fix(self.workload, config)  # now, since a compile can take minutes
        self.actions: Sequence[Action] = ()
        self.stops_on_divergence = False
        self.seconds: deque[float] = deque(maxlen=max(_RECENT_STEPS, config.bench.steps))
        self.losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.warmup_seconds = self._clock = 0.0
        self.state: Any = None
        self._divergence: channel.Fatal | None = None
        self._programs = Programs()
        self._compiling = CompileClock()
        with self._compiling.running():
            self._compile()
        self.compile_seconds = self._compiling.seconds

    def announce(self) -> None:
        """Once there is a state, since making one has a compile of its own."""
        self.compile_seconds = self._compiling.seconds
        channel.emit(
            "ready",
            compile_seconds=self.compile_seconds,
            reused=self._programs.reused,
            parameters=protocol.count_parameters(self.workload),
            tokens_per_step=getattr(self.workload, "tokens_per_step", None),
            flops_per_step=getattr(self.workload, "flops_per_step", None),
        )

    def _compile(self) -> None:
        program = protocol.step_program(self.workload, self.mesh)

        def compile_now() -> Any:
            return program.lower(self.workload.state_shapes, self.workload.batch_shapes).compile()

        if _unsteady_steps() > 1:  # PGLE skips programs that were compiled ahead
            self._program, self._compiled = program, compile_now()
        else:
            self._program = self._compiled = self._programs.compiled("step", compile_now)

    def first_state(self) -> Any:
        state = protocol.loaded_state(self.workload)
        if state is not None:
            return state
        key, init = jax.random.key(self.config.train.seed), protocol.init_program(self.workload)
        with self._compiling.running():
            compiled = self._programs.compiled("init", lambda: init.lower(key).compile())
        return compiled(key)

    def _finish(
        self, number: int, results: Sequence[Any], steady: bool, due: Sequence[Action] = ()
    ) -> None:
        """Wait for a step, time it, run the actions that are due, and report it."""
        if self._divergence:  # this step was under way already
            raise self._divergence
        loss, metrics = jax.tree.map(float, jax.device_get(results))
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        self.losses.append(loss)
        if steady:
            self.seconds.append(seconds)
        else:
            self.warmup_seconds += seconds
        try:
            if self.stops_on_divergence and not math.isfinite(loss):
                self._divergence = protocol.diverged(f"the loss is {loss} at step {number}")
                raise self._divergence
            for action in due:
                metrics |= action.run(number, self.state)
                self._clock = time.perf_counter()
        finally:
            if jax.process_index() == 0:
                timing = {"seconds": seconds, "steady": steady}
                channel.emit("step", step=number, loss=loss, metrics=metrics, **timing)

    def steps(self, numbers: range, warmup: int = 0) -> Iterator[int]:
        """Yields each step once it is dispatched. The first `warmup` are left out of the timing."""
        batches = feed.batches(self.workload, numbers, self.config.checkpoint.dir is not None)
        with contextlib.closing(batches), ThreadPoolExecutor(1) as waiter:
            running: deque[Future[None]] = deque()

            def wait(leave: int) -> None:
                while len(running) > leave:
                    running.popleft().result()

            jax.block_until_ready(self.state)
            self._clock = time.perf_counter()
            try:
                for index, number in enumerate(numbers):
                    self.state, *results = self._program(self.state, next(batches))
                    steady = index >= warmup
                    if due := [action for action in self.actions if action.is_due(number)]:
                        wait(leave=0)
                        self._finish(number, results, steady, due)
                    else:
                        running.append(waiter.submit(self._finish, number, results, steady))
                        wait(leave=feed.AHEAD)
                    yield number
            finally:
                wait(leave=0)

    def profiled(self, numbers: range) -> Iterator[int]:
        """Like `steps`, under JAX's profiler, and out of the timing."""
        if not numbers:
            return
        spent, folder = self.warmup_seconds, Path(self.run_dir, "profile")
        if jax.process_index() == 0:  # so that `explain` can set the estimate beside the trace
            folder.mkdir(exist_ok=True)
            paths.write_text(folder / paths.STEP_TEXT, self._compiled.as_text())
        with jax.profiler.trace(
            folder / f"rank-{jax.process_index()}", profiler_options=profiler.options()
        ):
            yield from self.steps(numbers, warmup=len(numbers))
        self.warmup_seconds = spent

    def _schedule(self, numbers: range) -> Generator[int, None, None]:
        if not self.config.profile:
            yield from self.steps(numbers, _unsteady_steps())
            return
        before = max(min(_unsteady_steps() + _SETTLING_STEPS, len(numbers) - profiler.STEPS), 0)
        yield from self.steps(numbers[:before], _unsteady_steps())
        yield from self.profiled(numbers[before : before + profiler.STEPS])
        yield from self.steps(numbers[before + profiler.STEPS :])

    def train(self, done: int, must_stop: Callable[[int], bool]) -> int:
        """From after step `done` to train.steps, or until `must_stop`. Returns the last step."""
        self.stops_on_divergence = True
        unreadable = None
        try:
            schedule = self._schedule(range(done + 1, self.config.train.steps + 1))
            try:
                for done in schedule:
                    if must_stop(done):
                        schedule.close()  # waits for the steps under way, and checks their losses
            except feed.Unreadable as error:
                unreadable = error
            for action in self.actions:
                action.end(done, self.state)
        except channel.Fatal:  # all ranks are here, so a save that is under way can still finish
            self._close_actions()
            raise
        self._close_actions()
        if unreadable:
            saved = f"step {done}" if done and self.config.checkpoint.dir else None
            raise UsageError(unreadable.cause, saved=saved, **unreadable.details)
        return done

    def _close_actions(self) -> None:
        for action in self.actions:
            action.close()

    def report(self, **more: Any) -> None:
        channel.emit(
            "result",
            step_seconds=statistics.median(self.seconds) if self.seconds else None,
            warmup_seconds=self.warmup_seconds,
            compile_seconds=self._compiling.seconds,
            peak_bytes=_peak_bytes(),
            **more,
        )


def _resume(loop: Loop) -> int:
    """Give the loop its first state and its saving. Returns the step of that state."""
    from jaxrig.train.checkpoints import Checkpoints  # Orbax takes seconds to import

    checkpoints = Checkpoints(loop.config, loop.workload, loop.inputs)
    if checkpoints.saved:
        loop.state = checkpoints.restore()
        if getattr(loop.workload, "unsaved_state", ()):
            loop.state = loop.first_state() | loop.state
    else:
        loop.state = loop.first_state()
        checkpoints.begin(loop.state)
    loop.actions = [actions.Saving(checkpoints, loop.config.checkpoint.every), *loop.actions]
    return checkpoints.saved


def train(spec: RankSpec) -> None:
    assert spec.config is not None
    config = spec.config
    loop = Loop(config, spec.run_dir)
    loop.actions = actions.validation(config, loop.workload, loop.mesh)
    done, saves = 0, config.checkpoint.dir is not None
    if saves:
        done = _resume(loop)
    else:
        loop.state = loop.first_state()
    loop.announce()
    channel.emit("start", after=done)

    def preempted(step: int) -> bool:
        """After a SIGTERM, JAX tells all ranks so at the same step."""
        listening = saves and jax.config.jax_enable_preemption_service
        if not listening or not multihost_utils.reached_preemption_sync_point(step):
            return False
        ending.report_signal(signal.SIGTERM)
        return True

    # A KeyboardInterrupt would lose the steps since the last save. The launcher stops all ranks.
    signal.signal(signal.SIGINT, lambda number, _: ending.report_signal(number, acts=False))
    loop.report(last_step=loop.train(done, preempted))


def trial(spec: RankSpec) -> None:
    """Every arm computes the same steps from the same seed, so that their losses compare."""
    config = spec.config
    assert config is not None
    loop = Loop(config, spec.run_dir)
    loop.state = loop.first_state()
    loop.announce()
    warmup = _unsteady_steps() + config.bench.warmup
    end = warmup + config.bench.steps + 1
    deque(loop.steps(range(1, end), warmup), maxlen=0)
    losses = list(loop.losses)
    if config.profile:
        deque(loop.profiled(range(end, end + profiler.STEPS)), maxlen=0)
    loop.report(seconds=list(loop.seconds), losses=losses)
