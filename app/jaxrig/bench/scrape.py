"""Step times and losses from what an unmodified script prints.

A log may hold several kinds of time, and they are never mixed: each form and label makes a series
of its own, and the most trusted one is taken. A script with none is timed by the wall.
"""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jaxrig.bench import figures
from jaxrig.bench.figures import NUMBER, UNIT
from jaxrig.config.schema import BenchConfig
from jaxrig.util.errors import UsageError

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_MOST_LOSSES = 1000
_LINE_CHARACTERS = 2**16

# Between a name and its value: `": "`, `=`, and wrappers such as `Array(` or `np.float32(`.
_IS = r"""["']?\s{0,20}[=:]?\s{0,20}(?:[\w.]{1,20}\()?\[?["']?"""
_STEP = r"(?:step|iter(?:ation)?)"
_OWN_UNIT = rf"(?:[ _-]?[(\[]?(?:in[ _])?(?P<unit>{UNIT})\b[)\]]?)"
_STARTS = rf"{_IS}(?=[\d.])"
# Most trusted first. Each ends where the duration starts.
_TIMES = {
    "step time": rf"{_STEP}(?:[ _-]?(?:time|duration){_OWN_UNIT}?|[ _-]?seconds){_STARTS}",
    "step unit": rf"{_STEP}_(?P<unit>{UNIT}){_STARTS}",
    "time per step": rf"time(?:/|[ _]per[ _]){_STEP}{_OWN_UNIT}?{_STARTS}",
    "seconds per step": rf"(?P<unit>{UNIT})(?:/|[ _]per[ _]){_STEP}(?=[\"']?\s*[=:]){_STARTS}",
    "MaxText": r"completed step: \d+, seconds: ",
    "nanoGPT": r"iter \d+: loss \S+ time ",
    "dt": rf"dt{_IS}(?={NUMBER} ?m?s\b)",
    "s/step": rf"(?<![\d.,])(?={NUMBER} ?{UNIT}/{_STEP}\b)",
}
_RATES = {
    "steps per second": rf"{_STEP}s?(?:/|[ _]per[ _])s(?:ec(?:ond)?)?[\"']?\s*[=:]{_IS}({NUMBER})",
    "steps/s": rf"(?<![\d.,])({NUMBER}) ?{_STEP}s?/s(?:ec)?\b",
}
_FORMS = {name: re.compile(rf"(?i)(?<![^\W_]){form}") for name, form in (_TIMES | _RATES).items()}
_LOSS = re.compile(
    rf"(?i)(?<![^\W_])loss(?:[/_](?P<kind>train|val|value|total|avg|mean))?{_IS}"
    rf"(?P<value>[-+]?(?:{NUMBER}|nan\b|inf(?:inity)?\b))"
)
_COUNTER = re.compile(  # `step 1,200`, but not `time per step: 3 s`
    rf"(?i)(?<![^\W_])(?<!per[ _])(?<!time/)(?<!s/)(?<!sec/)(?:{_STEP}|batch|update){_IS}"
    r"((?>\d+(?:,\d{3})*))(?!\w|\.\d)"
)
_OF_TOTAL = re.compile(r"(?:^|[|\[]) {0,20}(\d+) ?/ ?\d+(?![\d/])")  # `[12/48]`, but no date
_EPOCH = re.compile(rf"(?i)\bepoch{_IS}(\d+)")
_QUALIFIER = re.compile(r"(?i)([a-z]+)[ _/-]$")
_HELD_OUT = ("val", "valid", "validation", "eval", "test", "best")
_NOT_A_STEP = (*_HELD_OUT, "data", "first", "compile", "warmup", "max", "min", "optimizer")
_WHOLE_LOSS = ("", "train", "training", "total", "value")


@dataclass(frozen=True)
class Printed:
    seconds: list[float]
    losses: list[float]
    # Where each loss belongs, as `step 12`; `#3` is the third of those that name no step.
    loss_steps: list[str] = field(default_factory=list)
    loss_rounding: float = 0.0  # a unit of the losses' last printed decimal
    time_errors: list[float] = field(default_factory=list)  # relative, of a bar's `seconds`
    form: str = ""  # of the lines that gave the times


def patterns(bench: BenchConfig) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The user's patterns, checked. Where there is none, the first of the built-in ones."""

    def compiled(key: str, built_in: re.Pattern[str]) -> re.Pattern[str]:
        if getattr(bench, key) is None:
            return built_in
        remedy = r"give a regular expression with the number in a group, as in 'took (\S+) s'"
        try:
            pattern = re.compile(getattr(bench, key))
        except re.error as error:
            raise UsageError(f"bench.{key} is not a pattern: {error}", remedy=remedy) from None
        if not pattern.groups:
            raise UsageError(f"bench.{key} has no group", remedy=remedy)
        return pattern

    return compiled("step_pattern", _FORMS["step time"]), compiled("loss_pattern", _LOSS)


def _qualifier(match: re.Match[str]) -> str:
    """The word before a name, as the `val` of `val_loss`; not a value's unit, as in `3 ms loss`."""
    before = match.string[max(match.start() - 24, 0) : match.start()]
    word = _QUALIFIER.search(before)
    name = word[1].lower() if word else ""
    return "" if name in (*figures.UNITS, "nan", "inf", "step") else name


def _built_in_times(line: str) -> Iterator[tuple[str, str, float]]:
    """Each time on a line, with its form and its label."""
    for form, pattern in _FORMS.items():
        for match in pattern.finditer(line):
            if form in _RATES:
                rate = figures.number(match[1])
                seconds = 1 / rate if rate else None
            else:
                unit = match.groupdict().get("unit") or "s"
                seconds = figures.duration(line[match.end() : match.end() + 80], unit)
            label = _qualifier(match)
            if seconds is not None and seconds < math.inf and label not in _NOT_A_STEP:
                yield form, label, seconds


def _own_time(pattern: re.Pattern[str], line: str) -> float | None:
    match = pattern.search(line)
    if not match or not match[1]:
        return None
    unit = match[2] if pattern.groups > 1 else None
    seconds = figures.number(match[1])
    if seconds is None:
        seconds = figures.duration(match[1])
    else:
        seconds *= figures.UNITS.get((unit or "s").strip().casefold(), 1.0)
    return seconds if seconds and 0 < seconds < math.inf else None


def _best_series(series: dict[tuple[str, str], list[float]]) -> tuple[str, list[float]]:
    def trust(key: tuple[str, str]) -> tuple[bool, int, int, bool]:
        form, label = key
        # A single line is more likely a summary than a step.
        return len(series[key]) > 1, -list(_FORMS).index(form), len(series[key]), not label

    usable = [
        key
        for key, seconds in series.items()
        if 2 * seconds.count(0.0) < len(seconds)  # or it prints too few digits to tell
        and not (key[1] == "total" and len(seconds) == 1)
    ]
    if not usable:
        return "", []
    best = max(usable, key=trust)
    return best[0], series[best]


class _Losses:
    """One loss a line, each with the step that it belongs to."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self._places: list[str] = []
        self.decimals = 0
        self._finite = True
        self._in_bars: set[str] = set()
        self._last: dict[str, float] = {}
        self._restarts = Counter[str]()

    def _place(self, name: str, step: float | None) -> str:
        if step is None:
            return ""
        if step < self._last.get(name, 0):  # a counter that starts again with each epoch
            self._restarts[name] += 1
        self._last[name] = step
        again = f" of pass {self._restarts[name] + 1}" if self._restarts[name] else ""
        return f"{name} {step:.12g}{again}"

    def add(self, text: str, line: str, bar: figures.Reading | None) -> None:
        value = figures.number(text)
        if value is None:
            return
        place = self._place(*_counter(line, bar))
        first_fault = self._finite and not math.isfinite(value)
        self._finite &= math.isfinite(value)
        if len(self.values) < _MOST_LOSSES or first_fault:
            self.values.append(value)
            self._places.append(place)
            if bar:
                self._in_bars.add(place)
            if decimals := re.fullmatch(r"[-+]?\d*\.(\d+)", text):
                self.decimals = max(self.decimals, len(decimals[1]))

    def steps(self) -> list[str]:
        """A number that several lines share, as an epoch or a batch size, tells no step."""
        uses, order = Counter(self._places), itertools.count(1)
        known = {place for place in uses if place and uses[place] == 1} | self._in_bars
        return [place if place in known else f"#{next(order)}" for place in self._places]


def _counter(line: str, bar: figures.Reading | None) -> tuple[str, float | None]:
    if bar:
        return "step", bar.count
    if match := _COUNTER.search(line) or _OF_TOTAL.search(line):
        return "step", figures.number(match[1])
    if match := _EPOCH.search(line):
        return "epoch", int(match[1][:12])
    return "", None


def _built_in_loss(line: str) -> tuple[str, bool] | None:
    """The text of a line's main loss, and whether it is of held-out data."""
    found = [
        (match, (match["kind"] or _qualifier(match)).lower()) for match in _LOSS.finditer(line)
    ]
    if not found:
        return None
    match, kind = min(found, key=lambda each: (each[1] in _HELD_OUT, each[1] not in _WHOLE_LOSS))
    return match["value"], kind in _HELD_OUT


def _lines(log: Path) -> Iterator[str]:
    """A carriage return ends a line too, so each drawing of a bar is one."""
    with log.open(encoding="utf-8", errors="replace") as file:
        while line := file.readline(_LINE_CHARACTERS):
            yield _TERMINAL_CODES.sub("", line)


def scrape(log: Path, bench: BenchConfig) -> Printed:
    step_pattern, loss_pattern = patterns(bench)
    series: dict[tuple[str, str], list[float]] = defaultdict(list)
    own_times: list[float] = []
    progress, training, held_out = figures.Bars(), _Losses(), _Losses()
    for line in _lines(log):
        bar = figures.read(line)
        if bench.loss_pattern is None:
            loss = _built_in_loss(line)
        else:
            match = loss_pattern.search(line)
            loss = (match[1], False) if match and match[1] else None
        if loss:
            (held_out if loss[1] else training).add(loss[0], line, bar)
        if bench.step_pattern is not None:
            own_times += filter(None, [_own_time(step_pattern, line)])
            continue
        if bar:
            progress.add(bar, shows_loss=loss is not None)
        for form, label, seconds in _built_in_times(line):
            if not (bar and form in ("s/step", "steps/s")):  # those are the bar's own average
                series[form, label].append(seconds)

    form, times = ("bench.step_pattern", own_times) if own_times else _best_series(series)
    errors: list[float] = []
    kind, passes = progress.steps()
    if passes and not times:
        form, times, errors = kind, [each[0] for each in passes], [each[1] for each in passes]
    losses = training if training.values else held_out
    # One decimal is more likely a round number, as in 2.0, than a rounded one.
    rounding = 10.0**-losses.decimals if losses.decimals > 1 else 0.0
    return Printed(times, losses.values, losses.steps(), rounding, errors, form)
