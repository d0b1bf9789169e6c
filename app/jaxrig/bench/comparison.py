"""One bench, from the overrides to the files of its result."""

import time
from collections.abc import Sequence
from typing import Any

from jaxrig.bench import folders, results, statistics
from jaxrig.bench.statistics import Comparison
from jaxrig.bench.trials import Entrant, Rounds, enter, twins, warn_of
from jaxrig.config import arms, layout
from jaxrig.config.overrides import Overrides
from jaxrig.job import record
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.launch import terminal
from jaxrig.report.bench import BenchResult, page, to_csv
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say

# FP8's casts cost time in proportion to a matmul's sides, and it saves in proportion to their
# product. Every side must be about this long for an FP8 arm to be worth its trials.
_FP8_SIDE = 2048


def _about(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class _Field:
    """The arms of a bench as `schedule.run` drives them."""

    def __init__(self, rounds: Rounds, started: float) -> None:
        self.rounds, self.entrants, self.site = rounds, rounds.entrants, rounds.site
        self.bench, self.started = rounds.schedule.bench, started
        self.comparisons: list[Comparison | None] = [None] * len(self.entrants)
        self.twins: dict[int, Entrant] = {}

    def _tell(self, text: str) -> None:
        if self.site.leads:
            say(text)

    def _seconds_left(self) -> float:
        spent = time.monotonic() - self.started + self.rounds.replayed_seconds
        return (self.bench.seconds or float("inf")) - spent

    def _forecast(self, arms: Sequence[int], last_round: int) -> None:
        rounds = self.rounds
        going = [arm for arm in arms if not rounds.failed(arm)]
        seconds = sum(rounds.forecast(arm, last_round - len(rounds.trials[arm])) for arm in going)
        if seconds > self._seconds_left() > 0:
            self._tell(
                f"about {_about(seconds)} of trials are left, and bench.seconds cuts them short"
            )
        elif seconds:
            self._tell(f"about {_about(seconds)} left, to the end of round {last_round}")

    def run_round(self, arms: Sequence[int], rounds_left: int) -> list[int]:
        rounds = self.rounds
        last_round = rounds.number + rounds_left
        if rounds.number:
            self._forecast(arms, last_round)
        for place, arm in enumerate(rounds.order(arms), 1):
            rounds.run(arm, rounds_left * len(arms) - place)
            if rounds.number == place == 1:  # the first moment at which anything is known
                self._forecast(arms, last_round)
        if rounds.number == 1:
            programs = [None if own[0].cause else own[0].program for own in rounds.trials]
            self.twins = twins(self.entrants, programs)
            for arm, twin in self.twins.items():
                self._tell(f"left out {self.entrants[arm].arm.name}: {_same_program(twin)}")
        return [arm for arm in arms if not rounds.failed(arm) and arm not in self.twins]

    def has_time(self, arms: Sequence[int], rounds: int) -> bool:
        """By launcher 0's clock, so that all launchers decide alike."""
        needed = sum(self.rounds.forecast(arm, rounds) for arm in arms)
        return self.site.peers.first(needed <= self._seconds_left())

    def undecided(self, arms: Sequence[int], look: int) -> list[int]:
        entries = list(zip(self.entrants, self.rounds.trials, strict=True))
        judged = results.judge(self.entrants, self.rounds.trials, look)
        found = []
        for arm in arms:
            comparison = self.comparisons[arm] = judged[arm]
            counts = results.objection(entries[0], entries[arm]) is None
            if counts and comparison and not comparison.decided:
                found.append(arm)
        return found


def _same_program(twin: Entrant) -> str:
    return f"it has the same program and run-time settings as {twin.arm.name}"


def _facts(job: Job) -> dict[str, Any]:
    """What the needs in conf/bench.yaml ask about."""
    model, train = job.config.model, job.config.train
    rows = layout.microbatch_rows(job.config) / job.shape.devices
    sides = (model.width, rows * train.seq_len)
    return job.facts | {"large_matmuls": min(sides) >= _FP8_SIDE}


def _entrants(
    site: Site, overrides: Overrides, script: tuple[str, ...]
) -> tuple[list[Entrant], dict[str, str]]:
    stage = enter(site, arms.Arm("", site.overrides), script).job
    chosen, left_out = arms.for_bench(overrides, site.environ, _facts(stage))
    if len(chosen) == 1:
        raise UsageError(
            "no standard arm can matter here: " + "; ".join(dict.fromkeys(left_out.values())),
            remedy="name the arms, as in xla=none,o1 or '++env.NAME=choice(a,b)'",
        )
    entrants = [enter(site, arm, script) for arm in chosen]
    same = twins(entrants, [None] * len(entrants))
    for index, twin in same.items():
        left_out[chosen[index].name] = f"it has the same settings as {twin.arm.name}"
    return [each for index, each in enumerate(entrants) if index not in same], left_out


def compare(site: Site, overrides: Overrides, script: tuple[str, ...]) -> BenchResult:
    started, bench = time.monotonic(), site.config.bench
    entrants, left_out = _entrants(site, overrides, script)
    folder = folders.open_folder(site, "bench", entrants)
    if site.leads:
        warn_of(entrants)
        say(record.headline(site, entrants[0].job))
        budget = f", within about {_about(bench.seconds)}" if bench.seconds else ""
        say(f"{len(entrants)} arms, {bench.trials} trials each{budget}, saved in {folder}")
    rounds = Rounds(entrants, folder / "trials")
    field = _Field(rounds, started)
    with terminal.unblocked():
        statistics.run(field, len(entrants), bench)
    rounds.discard_programs()

    left_out |= {entrants[arm].arm.name: _same_program(twin) for arm, twin in field.twins.items()}
    kept = [arm for arm in range(len(entrants)) if arm not in field.twins]
    result = results.bench(
        [entrants[arm] for arm in kept],
        [rounds.trials[arm] for arm in kept],
        left_out,
        [field.comparisons[arm] for arm in kept],
    )
    if site.leads:
        paths.write_text(folder / "bench.csv", to_csv(result))
        paths.write_text(folder / "bench.html", page(result))
        paths.write_json(folder / "bench.json", result)  # last: it marks the bench as finished
        say(f"page: {folder / 'bench.html'}")
    return result
