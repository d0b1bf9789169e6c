"""What was changed and what was left: rewrites.json, and the line that sums it up. Needs no JAX."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

REWRITES_FORMAT = 1
FILE = "rewrites.json"
# Most programs have operations that are left for these reasons, so only the file lists them.
SMALL = "smaller than rewrite.min_flops"
NO_PARAMETERS = "it does not depend on the parameters"
NOT_FP32 = "not in fp32"
NO_SUM = "an outer product"
NARROW = "narrower than rewrite.fp8_width"
HEAD = "the head is never in FP8"
_USUAL = (SMALL, NO_PARAMETERS, NOT_FP32, NO_SUM, HEAD)
_OF_STEPS = ("data_parallel", "fsdp", "remat")
_HOPELESS = 10
_MOST_REASONS = 3  # in the line
_MOST_FUNCTIONS = 50  # a script may take gradients at ever new shapes


@dataclass(frozen=True, kw_only=True)
class Entry:
    rewrite: str  # a pass's name, or data_parallel
    operation: str  # matmul, attention and so on, or function for all of one
    source: str | None = None  # file:line
    scope: str = ""
    shape: str = ""
    detail: str = ""  # of one that was changed: how
    reason: str | None = None  # of one that was left
    error: float | None = None  # of one that is kept in fp32: what rounding it would do


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def would_be_off(error: float) -> str:
    if error >= _HOPELESS:
        return f"would be off by over {_HOPELESS} times"
    return f"would be {error:.0%} off" if error >= 0.01 else f"would be {error:.2%} off"


def one_line(error: BaseException, characters: int = 200) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:characters]}"


def summary(entries: Sequence[Entry], changes: Sequence[str]) -> str:
    """Such as: 148 matmuls in bf16; 12 of 13 attentions fused; 1 left: dropout at model.py:88"""
    left = [entry for entry in entries if entry.reason]
    kept = sorted((entry for entry in left if entry.error), key=lambda entry: -(entry.error or 0))
    left = [entry for entry in left if not entry.error]
    if changes or kept:
        left = [entry for entry in left if entry.reason not in _USUAL]
    if not (changes or kept or left):
        return "nothing was changed: there is no matmul, convolution or attention to rewrite"
    first_of: dict[str | None, Entry] = {}
    for entry in left:
        first_of.setdefault(entry.reason, entry)
    is_of_step = all(entry.rewrite in _OF_STEPS for entry in entries)  # another line has the rest
    parts = list(changes) or ([] if is_of_step else ["nothing was changed"])
    if kept:
        worst = f"{kept[0].source or 'one'} {would_be_off(kept[0].error or 0)}"
        parts.append(f"{len(kept)} kept in fp32: {worst}")
    named = {entry.operation for entry in entries if not entry.reason}
    for reason, count in Counter(entry.reason for entry in left).most_common(_MOST_REASONS):
        entry = first_of[reason]
        # After "3 matmuls in bf16", a bare number would be read as one of matmuls.
        those = counted(count, entry.operation) if named and entry.operation not in named else count
        what = "" if entry.operation == "function" else f"{those} left: "
        parts.append(f"{what}{reason}" + (f" at {entry.source}" if entry.source else ""))
    if len(first_of) > _MOST_REASONS:
        parts.append(f"more in {FILE}")
    return "; ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Measured:
    """Of a function's matmuls that are in bf16."""

    worst: float | None = None  # the largest error that their rounding makes
    obstacle: str | None = None  # why they were not measured


class _Listing(NamedTuple):
    function: str
    entries: tuple[Entry, ...]
    line: str
    measured: Measured | None


class Record:
    """Of one process. A function that is traced again with the same result is listed once."""

    def __init__(self, on_change: Callable[[str, dict[str, Any]], None] = lambda *_: None) -> None:
        """`on_change` gets each new line, and the whole file."""
        self._on_change = on_change
        self._listings: dict[Hashable, _Listing] = {}

    def add(
        self,
        function: str,
        entries: Sequence[Entry],
        changes: Sequence[str] = (),
        measured: Measured | None = None,
        key: Hashable = None,
    ) -> None:
        """`changes` are the phrases that open its line. It replaces the one with its `key`."""
        line = summary(entries, changes)
        if measured and measured.obstacle:
            line += f"; not measured: {measured.obstacle}"
        listing = _Listing(function, tuple(entries), line, measured)
        key = key or listing
        if listing in self._listings.values():
            return
        if key in self._listings or len(self._listings) < _MOST_FUNCTIONS:
            self._listings[key] = listing
            self._on_change(line, self.to_json())

    def add_whole(self, rewrite: str, function: str, detail: str, reason: str | None) -> None:
        """What was done to all of a function, or why it was left."""
        entry = Entry(rewrite=rewrite, operation="function", detail=detail, reason=reason)
        self.add(function, [entry], [detail] if detail else [])

    def to_json(self) -> dict[str, Any]:
        changed, left = [], []
        listings = self._listings.values()
        for function, entries in dict.fromkeys((each.function, each.entries) for each in listings):
            for entry, count in Counter(entries).items():
                row = {"function": function, **asdict(entry), "count": count}
                if entry.reason:
                    del row["detail"]
                    left.append(row)
                else:
                    del row["reason"], row["error"]
                    changed.append(row)
        lines = dict.fromkeys(each.line for each in listings)
        errors = [each.measured.worst for each in listings if each.measured]
        return {
            "format": REWRITES_FORMAT,
            "summary": ". ".join(lines),
            "worst_error": None if None in errors else max(filter(None, errors), default=0.0),
            "changed": changed,
            "left": left,
        }
