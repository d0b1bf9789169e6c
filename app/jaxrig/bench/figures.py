"""Numbers, durations and progress bars as programs print them, read whole or not at all.

A bar shows no step's own time, but an average: Keras the mean since the epoch's second step, and
tqdm a moving one that forgets the compile only slowly. So one pass of a bar gives one figure, from
its late readings, and the figure comes with how far off it may be.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

# The longer forms come first, so that none is cut short at its separator.
_GROUPED = r"[1-9]\d{0,2}(?:[,_'\u00a0\u202f]\d{3})+(?!\d)(?:\.\d+)?"  # 1,900.0
_SPACED = r"[1-9]\d{0,2}(?: \d{3})+(?:[.,]\d+)?(?= ?[mnuµμ]?s\b)"  # 1 900,0 ms
_CONTINENTAL = r"[1-9]\d{0,2}(?:\.\d{3})+,\d+(?= ?[mnuµμ]?s\b)"  # 1.900,0 ms
_DECIMAL_COMMA = r"\d+,\d+(?![.,]?\d)"  # 0,25
_PLAIN = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
NUMBER = rf"(?>{_GROUPED}|{_SPACED}|{_CONTINENTAL}|{_DECIMAL_COMMA}|{_PLAIN})"

_SPELLINGS = {
    1e-9: "ns nsec nanosecond nanoseconds",
    1e-6: "us µs μs usec usecs microsecond microseconds",
    1e-3: "ms msec msecs millis millisecond milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "m min mins minute minutes",
    3600.0: "h hr hrs hour hours",
}
UNITS = {name: seconds for seconds, names in _SPELLINGS.items() for name in names.split()}
UNIT = "(?:" + "|".join(sorted(UNITS, key=len, reverse=True)) + ")"

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)(?![\d:])")  # a timedelta's 0:00:01.9
_PART = re.compile(rf"(?i) ?({NUMBER}) *({UNIT})(?![^\W\d]|\s*[=:])")
_MINIMUM = re.compile(r"(?i)min +[\d.].*\b(max|mean|avg)\b")  # 0.25 min 0.2 max 0.3
_BARE = re.compile(rf"(?i)({NUMBER})(?![\w%]|[.,]\d)")


def number(text: str) -> float | None:
    """Of a whole text, which may have a sign, or be nan or inf."""
    digits = text.strip().lstrip("+-")
    if re.fullmatch(_GROUPED, digits):
        text = re.sub(r"[^\d.-]", "", text)
    elif re.fullmatch(r"[\d. ]+,\d+|\d+(?: \d{3})+(?:\.\d+)?", digits):
        text = text.replace(" ", "")
        if "," in text:
            text = text.replace(".", "").replace(",", ".")
    try:
        return float(text)
    except ValueError:
        return None


def duration(text: str, unit: str = "s") -> float | None:
    """The seconds that a text starts with: `210 ms`, `1m 12s`, `0:01:12`, or a number in `unit`."""
    if clock := _CLOCK.match(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    seconds, end, scales = 0.0, 0, list[float]()
    while part := _PART.match(text, end):
        scale = UNITS[part[2].casefold()]
        if scales and not (scales[-1] >= 60 and scale < scales[-1]):  # a second figure, not a part
            break
        if _MINIMUM.match(text, part.start(2)):
            break
        seconds += (number(part[1]) or 0.0) * scale
        end = part.end()
        scales.append(scale)
    if scales:
        return seconds
    bare = _BARE.match(text)
    return (number(bare[1]) or 0.0) * UNITS[unit.casefold()] if bare else None


_COUNT = r"(?P<count>\d{1,12})(?:/(?P<total>\d{1,12}|Unknown))"
_ITEM = r"(?:it|iter|steps?|batch(?:es)?)"
# ` 12/48 ━━━━ 4s 125ms/step`, and with verbose=2 `48/48 - 6s - 125ms/step`
_KERAS = re.compile(
    rf"(?<![\d/]){_COUNT} [^/]{{0,200}}?(?:/epoch - )?(?P<time>\b\d+)(?P<unit>[mu]?s)/step"
)
# `train:  25%|██ | 12/48 [00:01<00:04,  8.00it/s`, and past a second a step `1.90s/it`
_TQDM = re.compile(
    rf"(?<![\d/.]){_COUNT}?{_ITEM}? \[(?:[\d:]+(?:<[\d:?]+)?, +)?"
    rf"(?:(?P<rate>\d+\.?\d*|\?) ?{_ITEM}/s|(?P<time>\d+\.?\d*)s/ ?{_ITEM})"
)
_NOT_TRAINING = re.compile(r"(?i)load|fetch|token|\bmap|process|sav|eval|\bval|test|predict|compil")
_LATE_SHARE = 3  # the last third of a pass's readings count


@dataclass(frozen=True)
class Reading:
    kind: str  # Keras or tqdm
    title: str
    count: int
    total: str | None
    seconds: float | None
    rounding: float = 0.0  # in seconds


def read(line: str) -> Reading | None:
    if "/step" in line and (bar := _KERAS.search(line)):
        unit = UNITS[bar["unit"]]  # Keras rounds to whole units: 1s/step may be 1.49 s
        seconds = int(bar["time"]) * unit
        return Reading("Keras", "", int(bar["count"]), bar["total"], seconds or None, unit / 2)
    if " [" in line and (bar := _TQDM.search(line)):
        title = re.split(r"\d+%|\||[=:]", line[: bar.start()])[0]
        rate = number(bar["rate"] or "")
        time = 1 / rate if rate else number(bar["time"] or "")
        return Reading("tqdm", re.sub(r"[\d\s.]", "", title), int(bar["count"]), bar["total"], time)
    return None


@dataclass
class Bar:
    passes: list[list[Reading]] = field(default_factory=list)
    shows_loss: bool = False

    def add(self, reading: Reading) -> None:
        if not self.passes or reading.count < self.passes[-1][-1].count:
            self.passes.append([reading])
            return
        last = self.passes[-1][-1]
        if reading.count > last.count:
            self.passes[-1].append(reading)
        elif reading.kind == "Keras" and len(self.passes[-1]) == 1:  # verbose=2: a line an epoch
            self.passes.append([reading])


def _of_pass(readings: list[Reading]) -> tuple[float, float] | None:
    """The seconds of a step, and their possible relative error."""
    # A bar's closing line takes in more than steps: tqdm's the compile, Keras's the validation.
    if len(readings) > 2 or (len(readings) == 2 and readings[0].count > 1):
        readings = readings[:-1]
    times = [reading.seconds for reading in readings if reading.seconds]
    if not times:
        return None
    if readings[-1].kind == "Keras":
        return times[-1], readings[-1].rounding / times[-1]
    late = times[-max(len(times) // _LATE_SHARE, 1) :]
    recent = times[-max(len(late), 3) :]
    still_falling = len(recent) > 1 and recent == sorted(recent, reverse=True)
    return median(late), 1 - recent[-1] / recent[0] if still_falling else 0.0


class Bars:
    def __init__(self) -> None:
        self._bars: dict[tuple[str, str, str | None], Bar] = defaultdict(Bar)

    def add(self, reading: Reading, shows_loss: bool) -> None:
        if "train" in reading.title.lower() or not _NOT_TRAINING.search(reading.title):
            bar = self._bars[reading.kind, reading.title, reading.total]
            bar.add(reading)
            bar.shows_loss |= shows_loss

    def steps(self) -> tuple[str, list[tuple[float, float]]]:
        """The kind of the training bar, and each of its passes. None, if it cannot be told."""
        bars = self._bars
        training = [key for key in bars if bars[key].shows_loss]
        training = training or [key for key in bars if re.search("(?i)train|epoch|step", key[1])]
        if not training and len(bars) == 1:
            training = list(bars)
        if not training:
            return "", []
        # Of nested bars, the inner one counts furthest.
        key = max(training, key=lambda key: sum(each[-1].count for each in bars[key].passes))
        return key[0], [figure for each in bars[key].passes if (figure := _of_pass(each))]
