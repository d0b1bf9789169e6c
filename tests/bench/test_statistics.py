"""Simulated benches, run by the real schedule. `pytest -s` prints the rates."""

from dataclasses import replace

import numpy as np
import pytest

from jaxrig.bench import statistics
from jaxrig.bench.statistics import Schedule, compare, trial_seconds
from support import config_of

BENCH = config_of().bench
BUDGETED = replace(BENCH, seconds=1.0)  # the simulation counts its budget in trials
NOISES = {
    "normal": lambda generator, size: generator.normal(0, 1, size),
    "skewed": lambda generator, size: generator.exponential(1, size),
    "heavy-tailed": lambda generator, size: generator.standard_t(3, size),
}


class Simulation:
    """3% noise between trials, 2% drift and 10% between steps; `luck` between an arm's compiles."""

    def __init__(self, generator, plan, speedups, noise="normal", luck=0.0):
        arms = 1 + len(speedups)
        self.plan, self.budget = plan, 4 * arms * BENCH.trials
        rounds = self.budget // 2
        logs = 0.03 * NOISES[noise](generator, (arms, rounds))
        logs += 0.02 * generator.normal(size=rounds).cumsum()
        of_compiles = np.reshape(luck, (-1, 1)) * generator.normal(size=(arms, rounds))
        logs += of_compiles[:, [plan.compile_of(done) for done in range(rounds)]]
        steps = np.exp(logs[..., None] + 0.1 * generator.normal(size=(arms, rounds, BENCH.steps)))
        self.seconds = steps.mean(axis=-1) / np.array([1, *speedups])[:, None]
        self.trials, self.verdicts = np.zeros(arms, int), {}
        statistics.run(self, arms, plan.bench)

    def run_round(self, arms, rounds_left):
        self.trials[arms] += 1
        return arms

    def has_time(self, arms, rounds):
        return self.trials.sum() + len(arms) * rounds <= self.budget

    def undecided(self, arms, look):
        costs = [own[:count] for own, count in zip(self.seconds, self.trials, strict=True)]
        judged = self.plan.judge(costs, look)
        self.verdicts |= {arm: judged[arm] for arm in arms}
        return [arm for arm in arms if not judged[arm].decided]


def benches(count, plan, speedup, **world):
    generator = np.random.default_rng(0)
    runs = (Simulation(generator, plan, [speedup] * plan.rivals, **world) for _ in range(count))
    return [list(run.verdicts.values()) for run in runs]


def false_alarms(plan, **world):
    alike = benches(1000, plan, 1.0, **world)
    rate = np.mean([any(arm.verdict != "no_difference" for arm in bench) for bench in alike])
    print(f"false alarms {rate:.1%}")
    return rate


def found(plan, speedup, **world):
    apart = benches(200, plan, speedup, **world)
    rate = np.mean([arm.verdict == "faster" for bench in apart for arm in bench])
    print(f"{speedup}x found {rate:.1%}")
    return rate


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("rivals", [1, 8])
@pytest.mark.parametrize("bench", [BENCH, BUDGETED], ids=["fixed", "spare trials"])
def test_a_thousand_benches(bench, rivals, noise):
    plan = Schedule(bench, rivals, autotuned=False)
    assert false_alarms(plan, noise=noise) <= 0.07
    assert found(plan, 1.3, noise=noise) >= 0.8  # or an interval that covers everything would pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bench", "luck"),
    [
        (BENCH, [0.05] * 2),
        (BENCH, [0.05] * 5),
        (BENCH, [0.05] * 9),
        (BENCH, [0.0] * 8 + [0.1]),
        (BENCH, [0.1] + [0.0] * 8),
        (BUDGETED, [0.05] * 5),
    ],
    ids=["1 rival", "4 rivals", "8 rivals", "one lucky rival", "lucky control", "spare trials"],
)
def test_trials_that_share_a_compile_share_its_luck(bench, luck):
    assert false_alarms(Schedule(bench, len(luck) - 1, autotuned=True), luck=luck) <= 0.07


@pytest.mark.slow
def test_to_ignore_that_luck_would_raise_false_alarms_and_to_allow_for_it_still_finds_gains():
    assert false_alarms(Schedule(BENCH, 4, autotuned=False), luck=0.05) > 0.1
    assert found(Schedule(BENCH, 8, autotuned=True), 1.3, luck=0.02) >= 0.8


@pytest.mark.slow
def test_intervals_cover_a_gain_that_is_decided_at_any_look():
    apart = benches(1000, Schedule(BUDGETED, 2, autotuned=False), 1.08)
    coverage = np.mean([all(a.interval[0] < 1.08 < a.interval[1] for a in arms) for arms in apart])
    print(f"coverage {coverage:.1%}")
    assert coverage >= 0.93


def test_spare_trials_find_what_the_planned_ones_cannot():
    fixed, spare = (Schedule(bench, 1, autotuned=False) for bench in (BENCH, BUDGETED))
    assert found(spare, 1.05) > 1.5 * found(fixed, 1.05)


def test_spare_trials_go_to_the_undecided_arm_and_stay_in_the_budget():
    run = Simulation(np.random.default_rng(0), Schedule(BUDGETED, 2, autotuned=False), [2.0, 1.0])
    assert run.trials[1] == BENCH.trials < run.trials[2] == run.trials[0]
    assert run.trials.sum() <= run.budget


def test_a_certain_but_tiny_gain_is_no_difference_and_a_misread_one_is_undecided():
    settings = {"arms": 1, "confidence": 0.95, "min_effect": 0.005}
    tiny = compare([1.001] * 3, [1.0] * 3, **settings)
    coarse = compare([5.0] * 3, [4.0] * 3, misread=0.24, **settings)
    assert [(each.verdict, each.decided) for each in (tiny, coarse)] == [
        ("no_difference", True),
        ("no_difference", False),
    ]


def test_a_trial_is_its_slowest_rank_with_stalls_counted():
    assert trial_seconds([[1, 1, 1, 1], [1, 1, 1, 5]]) == 2
