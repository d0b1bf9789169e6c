"""Which trials a bench runs, and its verdict from them. Pure, so that a simulation can run it.

Steps of one process share its luck (placement, neighbours), so a trial is one observation, however
many steps it has. Each is compared with the control's trial of the same round, which cancels what
drifts slowly, such as temperature.

On a GPU a compile has luck too: the autotuner times kernels, and picks others from one compile to
the next. Trials that reuse a program share that luck, so there the compile is the observation.

Looking at an interval after each trial, and stopping once it pleases, finds differences that are
not there. So a bench looks only at set points, and the looks share the chance of a false alarm.
Without a time budget there is one look, which gets all of it. With one, the first look gets half;
undecided arms then run as many trials again for a look that gets a quarter, and so on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import stdtrit

from jaxrig.config.schema import BenchConfig
from jaxrig.report.bench import Verdict

_WIDEST = 50.0  # a margin whose exponential is still a float
FEWEST_ROUNDS = 2  # that give an interval, or that make another look worth its share
# Where compiles have luck, its size is learnt from all arms together, which takes this many.
_FEWEST_RIVALS = 4
_FEWEST_TUNED_COMPILES = 3


@dataclass(frozen=True)
class Comparison:
    speedup: float
    interval: tuple[float, float]
    verdict: Verdict
    decided: bool = True  # false: the interval is too wide to tell


@dataclass(frozen=True)
class Luck:
    """How much the compiles of a bench differ, which one arm's few cannot show."""

    compiles: Sequence[int]  # which compile each round ran
    variance: float  # of one compile's mean gain, in the typical arm
    arms: int  # that it was taken from


def trial_seconds(ranks: Sequence[Sequence[float]]) -> float:
    """The slowest rank's mean step. A median would hide an arm that stalls now and then."""
    return max(float(np.mean(steps)) for steps in ranks)


def typical(seconds: Sequence[float]) -> float:
    """The geometric mean, so that a speedup is the ratio of two of them."""
    return math.exp(np.mean(np.log(seconds)))


def _gains(control: Sequence[float], arm: Sequence[float]) -> np.ndarray:
    return np.log(control[: len(arm)]) - np.log(arm[: len(control)])


def _between_compiles(gains: np.ndarray, compiles: Sequence[int]) -> tuple[float, int]:
    """The variance of one compile's mean gain (cluster-robust), and the number of compiles."""
    own = list(compiles[: len(gains)])
    count = len(set(own))
    sums = np.bincount(own, weights=gains - gains.mean())
    return float(sums @ sums) * count**2 / (count - 1) / len(gains) ** 2, count


def compile_luck(
    control: Sequence[float], arms: Sequence[Sequence[float]], compiles: Sequence[int]
) -> Luck | None:
    gains = [_gains(control, arm) for arm in arms]
    variances = [_between_compiles(each, compiles)[0] for each in gains if len(each) > 1]
    return Luck(compiles, float(np.median(variances)), len(variances)) if variances else None


def compare(
    control: Sequence[float],
    arm: Sequence[float],
    *,
    arms: int,
    confidence: float,
    min_effect: float,
    luck: Luck | None = None,
    misread: float = 0.0,
) -> Comparison:
    """A paired t interval on log times, widened for `arms` comparisons (Bonferroni).

    `misread` is the relative error of figures that were printed coarsely. No repeat shrinks it.
    """
    gains = _gains(control, arm)
    variance, freedom = float(gains.var(ddof=1)) / len(gains), len(gains) - 1
    if luck:
        own, compiles = _between_compiles(gains, luck.compiles)
        if compiles < len(gains):
            # An arm's few compiles may agree by chance, so it is given no less scatter than the
            # typical arm. For that it gets about twice the degrees of freedom of its own compiles.
            variance = max(variance, own / compiles, luck.variance / compiles)
            freedom = min(freedom, 2 * compiles - 1, luck.arms * (compiles - 1))
    quantile = float(stdtrit(freedom, 1 - (1 - confidence) / (2 * arms)))
    mean, margin = float(gains.mean()), min(quantile * math.sqrt(variance) + misread, _WIDEST)
    interval = (math.exp(mean - margin), math.exp(mean + margin))
    smallest = math.log1p(min_effect)
    if abs(mean) > max(margin, smallest):
        return Comparison(math.exp(mean), interval, "faster" if mean > 0 else "slower")
    return Comparison(math.exp(mean), interval, "no_difference", abs(mean) + margin <= smallest)


@dataclass(frozen=True)
class Schedule:
    bench: BenchConfig
    rivals: int  # the arms other than the control
    autotuned: bool  # whether one compile of a program may be faster than the next

    @property
    def compiles(self) -> int:
        """Of each arm, in `bench.trials` rounds."""
        if not self.autotuned:
            return min(self.bench.compiles, self.bench.trials)
        if self.rivals < _FEWEST_RIVALS:
            return self.bench.trials
        return min(max(self.bench.compiles, _FEWEST_TUNED_COMPILES), self.bench.trials)

    def compile_of(self, done: int) -> int:
        """Which of an arm's compiles a round runs, after `done` rounds. They take turns."""
        if not self.autotuned:
            return done % self.compiles
        # More trials of the same programs would not even out their luck, so spare ones get new.
        lap, place = divmod(done, self.bench.trials)
        return lap * self.compiles + place % self.compiles

    def confidence(self, look: int) -> float:
        share = 1.0 if self.bench.seconds is None else 0.5**look
        return 1 - (1 - self.bench.confidence) * share

    def judge(
        self, costs: Sequence[Sequence[float]], look: int, misread: Sequence[float] = ()
    ) -> list[Comparison | None]:
        """Each arm against the first. None where it has too few trials."""
        control, luck = costs[0], None
        if self.autotuned:
            compiles = [self.compile_of(done) for done in range(len(control))]
            luck = compile_luck(control, costs[1:], compiles)
        return [
            compare(
                control,
                own,
                arms=max(self.rivals, 1),
                confidence=self.confidence(look),
                min_effect=self.bench.min_effect,
                luck=luck,
                misread=misread[0] + misread[index] if misread else 0.0,
            )
            if index and min(len(control), len(own)) >= FEWEST_ROUNDS
            else None
            for index, own in enumerate(costs)
        ]


class Field(Protocol):
    """The arms of a bench, by their index. The control is 0."""

    def run_round(self, arms: Sequence[int], rounds_left: int) -> list[int]:
        """One trial of each. Returns those that can go on."""

    def has_time(self, arms: Sequence[int], rounds: int) -> bool: ...

    def undecided(self, arms: Sequence[int], look: int) -> list[int]:
        """Take a look at these rivals."""


def run(field: Field, arms: int, bench: BenchConfig) -> None:
    racing, done, look = list(range(arms)), 0, 1
    while True:
        goal = bench.trials * 2 ** (look - 1)
        least = done + FEWEST_ROUNDS
        while done < goal and (done < least or (racing[1:] and field.has_time(racing, 1))):
            racing = field.run_round(racing, goal - done)
            done += 1
        undecided = field.undecided([arm for arm in racing if arm], look)
        if bench.seconds is None or not undecided or 0 not in racing or done < goal:
            return
        racing, look = [0, *undecided], look + 1
        if not field.has_time(racing, FEWEST_ROUNDS):
            return
