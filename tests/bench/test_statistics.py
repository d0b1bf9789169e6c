import math

import numpy as np
import pytest

from jaxrig.bench.statistics import compare, trial_seconds, wrong_loss
from support import config_of

BENCH = config_of().bench
NOISES = {
    "normal": lambda generator, size: generator.normal(0, 1, size),
    "skewed": lambda generator, size: generator.exponential(1, size),
    "heavy-tailed": lambda generator, size: generator.standard_t(3, size),
}


def simulate(generator, noise, speedups):
    """One bench at the default sizes: 3% noise between trials, 2% drift, 10% between steps."""
    shape = (1 + len(speedups), BENCH.trials)
    trials = 0.03 * noise(generator, shape) + 0.02 * generator.normal(size=BENCH.trials).cumsum()
    steps = np.exp(trials[..., None] + 0.1 * generator.normal(size=(*shape, BENCH.steps)))
    seconds = [
        [trial_seconds([trial / speedup]) for trial in arm]
        for arm, speedup in zip(steps, [1, *speedups], strict=True)
    ]
    settings = {
        "arms": len(speedups),
        "confidence": BENCH.confidence,
        "min_effect": BENCH.min_effect,
    }
    return [compare(seconds[0], arm, **settings) for arm in seconds[1:]]


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("arms", [1, 8])
def test_a_thousand_benches(noise, arms):
    generator = np.random.default_rng(0)
    alike = [simulate(generator, NOISES[noise], [1.0] * arms) for _ in range(1000)]
    false_alarms = np.mean([any(a.verdict != "no_difference" for a in bench) for bench in alike])
    apart = [simulate(generator, NOISES[noise], [1.3] * arms) for _ in range(1000)]
    coverage = np.mean([all(a.interval[0] < 1.3 < a.interval[1] for a in bench) for bench in apart])
    found = np.mean([arm.verdict == "faster" for bench in apart for arm in bench])
    print(f"false alarms {false_alarms:.1%}, coverage {coverage:.1%}, 1.3x found {found:.1%}")
    assert false_alarms <= 0.07
    assert coverage >= 0.93
    assert found >= 0.8  # an interval that covered everything would pass the other two


def test_a_certain_but_tiny_gain_is_no_difference():
    assert (
        compare([1.001] * 3, [1.0] * 3, arms=1, confidence=0.95, min_effect=0.005).verdict
        == "no_difference"
    )


def test_a_trial_is_its_slowest_rank_with_stalls_counted():
    assert trial_seconds([[1, 1, 1, 1], [1, 1, 1, 5]]) == 2


@pytest.mark.parametrize(
    ("losses", "wrong"),
    [
        ([4.0, 3.001], False),
        ([4.0, 3.1], True),
        ([4.0, math.nan], True),
        ([None], True),
        ([], True),
    ],
)
def test_losses_against_the_control(losses, wrong):
    assert bool(wrong_loss([[4.0, 3.0]] * 2, [[4.0, 3.0], losses], 1e-3)) == wrong


def test_an_unseeded_script_is_not_wrong_for_its_own_scatter():
    assert wrong_loss([[4.0, 3.0], [4.1, 3.1]], [[3.9, 3.2]], 1e-3) is None
