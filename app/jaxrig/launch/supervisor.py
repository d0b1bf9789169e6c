"""Start this launcher's ranks, watch them to the end, and leave no process behind."""

import contextlib
import errno
import selectors
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from jaxrig.cluster.peers import Peers
from jaxrig.config.schema import LaunchConfig
from jaxrig.launch import terminal
from jaxrig.launch.failure import Failure
from jaxrig.launch.process import Guardian, Rank
from jaxrig.rank.channel import STACK_SIGNAL, Event, Reports
from jaxrig.rank.spec import RankSpec
from jaxrig.util.errors import say

FROZEN_SECONDS = 60  # below the 100 s after which JAX would end the job without naming the cause
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_TICK_SECONDS = 0.05
_LAST_WORDS_SECONDS = 2.5  # for a failed rank's exit handlers
_STACK_SECONDS = 1.0
_UNANSWERED_SECONDS = 3.0  # after a stop signal, for ranks that have nothing to save
OnEvent = Callable[[int, Event], None]  # with the rank's number


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Watchdog:
    def __init__(self, launch: LaunchConfig, ranks: Sequence[Rank], limit: float | None) -> None:
        self.launch, self.ranks, self.limit = launch, ranks, limit
        self.started = time.monotonic()
        self.joining_since: float | None = None
        self.finished: dict[int, float] = {}  # on any host: rank to when it was heard of
        self._ended: dict[int, float] = {}  # rank to when it ran its last line

    def complaint(self) -> str | None:
        now = time.monotonic()
        running = [rank for rank in self.ranks if rank.number not in self.finished]
        if self.limit is not None and now - self.started > self.limit:
            return f"it did not finish in {self.limit:g} s (bench.timeout_seconds)"
        return (
            self._frozen(now)
            or self._never_joined(now, running)
            or self._lingers(now)
            or self._stalled(now, running)
        )

    def _frozen(self, now: float) -> str | None:
        patience = min(self.launch.stall_seconds, FROZEN_SECONDS)
        for rank in self.ranks:
            if patience and now - rank.progressed > patience - 0.5 and rank.is_frozen():
                return f"rank {rank.number} has been frozen by SIGSTOP for {patience:g} s"
        return None

    def _never_joined(self, now: float, running: Sequence[Rank]) -> str | None:
        if not any("joining" in r.reports and "joined" not in r.reports for r in running):
            return None
        self.joining_since = self.joining_since or now
        absent = [rank.number for rank in self.ranks if "joining" not in rank.reports]
        if gone := [number for number in absent if number in self.finished]:
            return f"{_named(gone)} exited with code 0 and never joined, while the others wait"
        if now - self.joining_since > self.launch.join_seconds:
            who = _named(absent) if absent else "a rank on another host"
            return f"{who} never joined in {self.launch.join_seconds:g} s (launch.join_seconds)"
        return None

    def _lingers(self, now: float) -> str | None:
        """After its last line, a rank may wait for the others, or finish a save, but not idle."""
        limits = {"exit": self.launch.exit_seconds, "stall": self.launch.stall_seconds}
        idle_limit = min(filter(limits.get, limits), key=limits.__getitem__, default=None)
        for rank in self.ranks:
            if not idle_limit or rank.code is not None or "last_line" not in rank.reports:
                continue
            ended = self._ended.setdefault(rank.number, now)
            threads = rank.reports.get("beat", {}).get("threads")
            if threads:
                culprit, since = f"its threads ({', '.join(threads)})", ended
            elif len(self.finished) == rank.processes:
                culprit, since = "an exit handler or a child process", max(self.finished.values())
            else:
                continue
            for name, start in ((idle_limit, max(since, rank.progressed)), ("stall", since)):
                if limits[name] and now - start > limits[name]:
                    return (
                        f"rank {rank.number} ran its last line, but {culprit} kept it alive for "
                        f"{limits[name]:g} s (launch.{name}_seconds)"
                    )
        return None

    def _stalled(self, now: float, running: Sequence[Rank]) -> str | None:
        def idle(seconds: float, since: float) -> list[int]:
            late = (rank for rank in running if now - max(rank.progressed, since) > seconds)
            return [rank.number for rank in late] if seconds else []

        if self.finished and (stuck := idle(self.launch.exit_seconds, min(self.finished.values()))):
            return (
                f"{_named(sorted(self.finished))} exited early with code 0, and {_named(stuck)} "
                f"then waited for {self.launch.exit_seconds:g} s (launch.exit_seconds)"
            )
        if stuck := idle(self.launch.stall_seconds, 0):
            return (
                f"{_named(stuck)} made no progress for {self.launch.stall_seconds:g} s "
                "(launch.stall_seconds)"
            )
        return None


@dataclass
class Outcome:
    failure: Failure | None = None
    stopped_by: int | None = None  # a signal
    reports: dict[int, Reports] = field(default_factory=dict)  # by rank
    seconds: float = 0.0


def _own_failure(error: OSError, run_dir: str) -> Failure:
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.E2BIG):
        cause = f"cannot start the ranks: {error.strerror}"
        remedy = "start fewer (launch.processes), or raise the limits that `ulimit -a` shows"
    else:
        cause = f"cannot write to {run_dir}: {error.strerror}"
        remedy = "free space, or set run_dir or checkpoint.dir to another disk"
    return Failure(code=1, cause=cause, remedy=remedy, retry=False, kind="launcher")


def _stop_signal(rank: Rank) -> int | None:
    """The SIGTERM or SIGINT that a rank has had, be it the only process to get one."""
    if "signalled" in rank.reports:
        return int(rank.reports["signalled"]["signal"])
    failure = rank.failure()
    if failure and failure.code - 128 in _STOP_SIGNALS:  # killed, or a handler's sys.exit(143)
        return failure.code - 128
    return None


@dataclass
class Supervisor:
    launch: LaunchConfig
    peers: Peers
    on_event: OnEvent
    echo: bool = True
    limit_seconds: float | None = None

    def __post_init__(self) -> None:
        self._ranks: list[Rank] = []
        self._selector = selectors.DefaultSelector()
        self._watchdog = Watchdog(self.launch, self._ranks, self.limit_seconds)
        self._signals: list[int] = []
        self._outcome = Outcome()
        self._kill_at: float | None = None
        self._stopped_at = 0.0
        self._script = False

    def run(self, ranks: Sequence[tuple[RankSpec, Mapping[str, str]]]) -> Outcome:
        self._script = not ranks[0][0].task
        guardian = Guardian()
        with terminal.unblocked(), self._catching_signals():
            try:
                for spec, environ in ranks:
                    echo = self.echo and (self.launch.output == "all" or spec.rank == 0)
                    self._ranks.append(rank := Rank(spec, environ, echo, guardian))
                    for descriptor in (rank.events, *rank.relays):
                        self._selector.register(descriptor, selectors.EVENT_READ, rank)
                self._watch()
            except OSError as error:
                self._fail(_own_failure(error, ranks[0][0].run_dir))
            finally:
                self._outcome.seconds = time.monotonic() - self._watchdog.started
                self._end(guardian)
        if not self._outcome.failure and not self._outcome.stopped_by:  # in a rank's last words
            self._outcome.stopped_by = next(filter(None, map(_stop_signal, self._ranks)), None)
        self._outcome.reports = {rank.number: rank.reports for rank in self._ranks}
        return self._outcome

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        numbers = list(_STOP_SIGNALS)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means it
            numbers.append(signal.SIGHUP)
        before = [signal.signal(n, lambda got, _: self._signals.append(got)) for n in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)

    def _pump(self, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if not key.data.read(key.fd, self._on_event):
                self._selector.unregister(key.fd)
        if len(self._ranks) == 1 and self._ranks[0].processes == 1:  # it has the keyboard
            for relay in self._ranks[0].relays.values():
                relay.show_prompt()
        return bool(ready)

    def _pump_for(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not until():
            self._pump(_TICK_SECONDS)

    def _on_event(self, rank: Rank, event: Event) -> None:
        if event["event"] == "done":
            self._finished(rank.number)
        self.on_event(rank.number, event)

    def _finished(self, number: int) -> None:
        if number not in self._watchdog.finished:
            self._watchdog.finished[number] = time.monotonic()
            self.peers.post(done=number)

    def _watch(self) -> None:
        while self._outcome.failure is None:
            # A rank whose pipes have closed is about to be gone, so do not sleep a whole tick.
            self._pump(_TICK_SECONDS if self._selector.get_map() else 0.002)
            over = all([rank.has_exited() for rank in self._ranks])  # noqa: C419 (asks every rank)
            self._hear_peers()
            while self._signals:
                self._stop(self._signals.pop(0), repeated=True)
            if self._kill_at is None:
                self._follow_a_stopped_rank()
            if self._kill_at is None:
                self._look_for_failure()
            elif not over and (time.monotonic() > self._kill_at or self._nothing_to_wait_for()):
                say("killing the ranks that have not stopped")
                return
            if over:
                return

    def _nothing_to_wait_for(self) -> bool:
        """Whether no rank that is left can still be saving."""
        if time.monotonic() - self._stopped_at < _UNANSWERED_SECONDS:
            return False
        one_died = any(rank.code for rank in self._ranks)
        for rank in self._ranks:
            beat = rank.reports.get("beat", {})
            deaf = beat.get("swallows_sigterm") and not self._interrupts()
            # JAX's barrier at exit would wait for the dead one.
            stranded = one_died and "done" in rank.reports and not beat.get("moved")
            ending = "last_line" in rank.reports
            if rank.code is None and not stranded and (ending or not deaf):
                return False
        return True

    def _interrupts(self) -> bool:
        """A script gets Ctrl-C as under python. All else is passed on as SIGTERM."""
        return self._script and self._outcome.stopped_by == signal.SIGINT

    def _hear_peers(self) -> None:
        for notice in self.peers.notices():
            if "done" in notice:
                self._watchdog.finished.setdefault(notice["done"], time.monotonic())
            elif "stop" in notice:
                self._stop(notice["stop"], repeated=False)
            elif self._kill_at is None:
                if notice["hang"]:
                    self._dump_stacks()
                self._outcome.failure = Failure(**notice["failure"])
        if lost := self.peers.lost():
            raise lost

    def _follow_a_stopped_rank(self) -> None:
        for rank in self._ranks:
            if number := _stop_signal(rank):
                self._stop(number, repeated=False, where=f" in rank {rank.number}")
                return

    def _stop(self, number: int, repeated: bool, where: str = "") -> None:
        """A second Ctrl-C kills. A second SIGTERM does not: schedulers send it to every process."""
        if self._kill_at is not None:
            if repeated and number == signal.SIGINT:
                self._kill_at = 0
            return
        self._outcome.stopped_by = number
        self._stopped_at = time.monotonic()
        self._kill_at = self._stopped_at + self.launch.stop_seconds
        terminal.hurry()
        self.peers.post(stop=number)
        say(
            f"{signal.Signals(number).name}{where}: stopping the ranks; Ctrl-C, or "
            f"{self.launch.stop_seconds:g} s, kills them"
        )
        for rank in self._ranks:
            if not rank.reports.get("signalled", {}).get("acts"):
                rank.signal(signal.SIGINT if self._interrupts() else signal.SIGTERM)
            rank.signal(signal.SIGCONT)

    def _failure_of(self, rank: Rank) -> Failure | None:
        if rank.code == 0 and "failed" not in rank.reports:
            self._finished(rank.number)
        return rank.failure()

    def _look_for_failure(self) -> None:
        if any(map(self._failure_of, self._ranks)):
            # A killed rank's sockets close before its status is there to read; let both arrive.
            self._pump_for(0.2, until=lambda: bool(self._signals))
            if self._signals:  # the whole job was signalled, and a rank was quicker than we
                return
            for rank in self._ranks:
                rank.has_exited()
            if any(map(_stop_signal, self._ranks)):  # the others only miss that one
                self._follow_a_stopped_rank()
                return
            failures = [failure for failure in map(self._failure_of, self._ranks) if failure]
            first = min(failures, key=lambda failure: failure.time)
            left = [r.number for r in self._ranks if r.code == 0 and "last_line" not in r.reports]
            if left:
                first = replace(first, cause=f"rank {left[0]} exited early, and then {first.cause}")
            self._fail(first)
            failed = [rank for rank in self._ranks if "failed" in rank.reports]
            self._pump_for(_LAST_WORDS_SECONDS, until=lambda: all(r.has_exited() for r in failed))
        elif complaint := self._watchdog.complaint():
            where = "above" if all(rank.echo for rank in self._ranks) else "in the logs"
            cause = f"{complaint}; the stacks are {where}"
            self._fail(Failure(code=124, cause=cause, kind="hang", brief=complaint))
            self._dump_stacks()

    def _fail(self, failure: Failure) -> None:
        self._outcome.failure = failure
        self.peers.post(failure=asdict(failure), hang=failure.kind == "hang")

    def _dump_stacks(self) -> None:
        for rank in self._ranks:
            if "beat" in rank.reports:  # before that, the signal has no handler
                rank.signal(STACK_SIGNAL)
            rank.signal(signal.SIGCONT)
        self._pump_for(_STACK_SECONDS, until=lambda: False)

    def _end(self, guardian: Guardian) -> None:
        for rank in self._ranks:
            rank.signal(signal.SIGKILL, group=True)
        guardian.dismiss()
        with contextlib.suppress(OSError):
            self._pump_for(1.0, until=lambda: not self._selector.get_map())
        self._selector.close()
        for rank in self._ranks:
            rank.close()
