"""Whether an arm computes what the control does, judged by their losses. Pure.

Losses are matched by the step that they belong to, since a script that prints by the clock shows
other steps when it runs faster.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

# Relative, for the less exact of two arms, by the precision of its matmuls. On GPUs, fp32 matmuls
# run as TF32. One FP8 matmul is about 5% from exact, and a loss averages over many.
LOSS_TOLERANCE = {
    ("cpu", "fp32"): 1e-3,
    ("gpu", "fp32"): 5e-3,
    ("cpu", "bf16"): 2e-2,
    ("gpu", "bf16"): 2e-2,
    ("cpu", "fp8"): 5e-2,
    ("gpu", "fp8"): 5e-2,
}
_FLOOR = 1e-6
_SCATTERS = 3  # an arm may stray this many times as far as the control's trials do from each other
Losses = Sequence[float | None]  # None is a NaN that has been through JSON


@dataclass(frozen=True)
class Curve:
    """The losses of one trial."""

    losses: Losses
    steps: Sequence[str] = ()  # as in `Printed.loss_steps`; none means one loss a step
    rounding: float = 0.0

    def by_step(self) -> dict[str, list[float]]:
        """A bar may show several losses at one count, as it redraws before and after it counts."""
        steps = self.steps or [f"#{number}" for number in range(1, len(self.losses) + 1)]
        found = defaultdict(list)
        for step, loss in zip(steps, self.losses, strict=True):
            found[step].append(math.nan if loss is None else loss)
        return dict(found)

    def unnumbered(self) -> int:
        return sum(step.startswith("#") for step in self.steps)


@dataclass(frozen=True)
class Check:
    fault: str | None = None
    compared: bool = False


def _name(step: str) -> str:
    return f"loss {step[1:]}" if step.startswith("#") else f"the loss at {step}"


def _first_not_finite(curve: Curve) -> str | None:
    for step, losses in curve.by_step().items():
        for loss in losses:
            if not math.isfinite(loss):
                return f"{_name(step)} is {loss}"
    return None


def diverged(curves: Sequence[Curve]) -> str | None:
    """Where the loss stopped being finite, in a trial that ended so."""
    for curve in curves:
        if curve.losses and (curve.losses[-1] is None or not math.isfinite(curve.losses[-1])):
            return _first_not_finite(curve)
    return None


def not_finite(control: Sequence[Curve], arm: Sequence[Curve]) -> str | None:
    """A passing overflow is forgiven where the control has one too, as under loss scaling."""
    if any(map(_first_not_finite, control)):
        return diverged(arm)
    return next(filter(None, map(_first_not_finite, arm)), None)


def _gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return min(abs(one - other) for one in ours for other in theirs)


def _finite_steps(curve: Curve) -> dict[str, list[float]]:
    steps = curve.by_step()
    return {step: steps[step] for step in steps if all(map(math.isfinite, steps[step]))}


def check(control: Sequence[Curve], arm: Sequence[Curve], tolerance: float) -> Check:
    """The control's own scatter is allowed for, so that an unseeded script is not wrong."""
    if fault := not_finite(control, arm):
        return Check(fault, compared=True)
    if not control or not all(curve.losses for curve in control):
        return Check()
    if not all(curve.losses for curve in arm):
        return Check("it reports no loss, and the control does", compared=True)
    expected: dict[str, list[list[float]]] = defaultdict(list)  # by step, by trial
    for curve in control:
        for step, losses in _finite_steps(curve).items():
            expected[step].append(losses)
    gaps = (_gap(one, other) for trials in expected.values() for one in trials for other in trials)
    rounding = max(curve.rounding for curve in (*control, *arm))
    slack = _SCATTERS * max(gaps, default=0.0) + rounding + _FLOOR
    # Lines that name no step can be matched by their order only if every trial prints as many.
    in_order = len({curve.unnumbered() for curve in (*control, *arm)}) == 1
    compared = False
    for curve in arm:
        for step, losses in _finite_steps(curve).items():
            if step not in expected or (step.startswith("#") and not in_order):
                continue
            compared = True
            theirs = [loss for trial in expected[step] for loss in trial]
            middle = sum(theirs) / len(theirs)
            if _gap(losses, theirs) > tolerance * abs(middle) + slack:
                fault = f"{_name(step)} is {losses[0]:.6g}, and the control's is {middle:.6g}"
                return Check(f"{fault} (tolerance {tolerance:.1%})", compared=True)
    return Check(compared=compared)
