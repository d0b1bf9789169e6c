"""From trials to a verdict. Pure.

Steps of one process share its luck (placement, autotuning, neighbours), so a trial is one
observation, however many steps it has. Each is compared with the control's trial of the same round,
which cancels what drifts slowly, such as temperature.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

# Relative, for the less exact of two arms. On GPUs, fp32 matmuls run as TF32.
LOSS_TOLERANCE = {
    ("cpu", "fp32"): 1e-3,
    ("gpu", "fp32"): 5e-3,
    ("cpu", "bf16"): 2e-2,
    ("gpu", "bf16"): 2e-2,
}
_LOSS_FLOOR = 1e-6
Losses = Sequence[float | None]  # None is a NaN that has been through JSON


@dataclass(frozen=True)
class Comparison:
    speedup: float
    interval: tuple[float, float]
    verdict: str


def trial_seconds(ranks: Sequence[Sequence[float]]) -> float:
    """The slowest rank's mean step. A median would hide an arm that stalls now and then."""
    return max(float(np.mean(steps)) for steps in ranks)


def typical(seconds: Sequence[float]) -> float:
    """The geometric mean, so that a speedup is the ratio of two of them."""
    return math.exp(np.mean(np.log(seconds)))


def compare(
    control: Sequence[float],
    arm: Sequence[float],
    *,
    arms: int,
    confidence: float,
    min_effect: float,
) -> Comparison:
    """A paired t interval on log times, widened for `arms` comparisons (Bonferroni)."""
    gains = np.log(control) - np.log(arm)
    quantile = stdtrit(len(gains) - 1, 1 - (1 - confidence) / (2 * arms))
    mean = float(gains.mean())
    margin = min(float(quantile * gains.std(ddof=1)) / math.sqrt(len(gains)), 50.0)
    verdict = "no_difference"
    if abs(mean) > max(margin, math.log1p(min_effect)):
        verdict = "faster" if mean > 0 else "slower"
    return Comparison(math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)), verdict)


def wrong_loss(control: Sequence[Losses], arm: Sequence[Losses], tolerance: float) -> str | None:
    """Why the arm computes something else, if it does. The control's own scatter is allowed for."""
    if not (length := min(map(len, control))):
        return None
    expected = np.array([losses[:length] for losses in control], dtype=float)
    usable = np.isfinite(expected).all(axis=0)
    expected = np.where(usable, expected, 0)
    middle = expected.mean(axis=0)
    allowed = tolerance * np.abs(middle) + 3 * np.ptp(expected, axis=0).max() + _LOSS_FLOOR
    for losses in arm:
        if not losses:
            return "it reports no loss, and the control does"
        got = np.array(losses[:length], dtype=float)
        steps = slice(len(got))
        off = usable[steps] & ~(np.abs(got - middle[steps]) <= allowed[steps])
        if off.any():
            step = int(off.argmax())
            return (
                f"loss {step + 1} is {got[step]:.6g}, and the control's is {middle[step]:.6g} "
                f"(tolerance {tolerance:.1%})"
            )
    return None
