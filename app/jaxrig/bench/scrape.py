"""Step times and losses from what an unmodified script prints."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from jaxrig.config.schema import BenchConfig
from jaxrig.errors import UsageError

_UNITS = {"ms": 1e-3, "us": 1e-6, "µs": 1e-6}
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MOST_LOSSES = 1000
_LINE_CHARACTERS = 2**16


@dataclass(frozen=True)
class Printed:
    seconds: list[float]
    losses: list[float]


def patterns(bench: BenchConfig) -> tuple[re.Pattern[str], re.Pattern[str]]:
    def compiled(key: str) -> re.Pattern[str]:
        remedy = r"give a regular expression with the number in a group, as in 'took (\S+) s'"
        try:
            pattern = re.compile(getattr(bench, key) or "")
        except re.error as error:
            raise UsageError(f"bench.{key} is not a pattern: {error}", remedy=remedy) from None
        if not pattern.groups:
            raise UsageError(f"bench.{key} has no group", remedy=remedy)
        return pattern

    return compiled("step_pattern"), compiled("loss_pattern")


def _number(match: re.Match[str] | None) -> float | None:
    try:
        return float(match[1]) if match else None
    except (TypeError, ValueError):
        return None


def scrape(log: Path, bench: BenchConfig) -> Printed:
    step_pattern, loss_pattern = patterns(bench)
    printed = Printed([], [])
    with log.open(encoding="utf-8", errors="replace") as file:
        while line := file.readline(_LINE_CHARACTERS):
            line = _COLOUR.sub("", line)
            step = step_pattern.search(line)
            if step and (seconds := _number(step)) and 0 < seconds < math.inf:
                unit = step[2] if step_pattern.groups > 1 else None
                printed.seconds.append(seconds * _UNITS.get((unit or "").lower(), 1))
            loss = _number(loss_pattern.search(line))
            if loss is not None and len(printed.losses) < _MOST_LOSSES:
                printed.losses.append(loss)
    return printed
