"""The results of `bench` and `tune`: their JSON, and in the terminal, as CSV and as a page.

docs/bench.md explains each key.
"""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from jaxrig.report import views
from jaxrig.report.plan import PLAN_HEADER, plan_row
from jaxrig.util import units
from jaxrig.util.errors import tell

BENCH_HEADER = ("arm", "step", "speedup", "interval", "verdict", "compile", "warm-up", "peak")
_COLUMNS = ("name", "verdict", "step_seconds", "speedup", "compile_seconds", "peak_bytes", "cause")

Verdict = Literal["control", "faster", "slower", "no_difference", "wrong", "failed"]
TimedBy = Literal["steps", "printed", "wall"]


class ArmResult(TypedDict):
    name: str
    step_seconds: float | None
    speedup: float | None
    interval: tuple[float, float] | None
    verdict: Verdict | None  # None: there is no control to compare with
    decided: bool | None
    cause: str | None
    note: str | None
    rounding_error: float | None
    losses_compared: bool
    trial_seconds: list[float]
    compiles: int
    compile_seconds: float | None
    warmup_seconds: float | None
    peak_bytes: float | None
    tokens_per_step: float | None
    command: str
    env: dict[str, str]
    flags: dict[str, str]
    config: dict[str, Any]


class BenchResult(TypedDict):
    format: int
    platform: str
    headline: str
    hardware: dict[str, Any]
    versions: dict[str, Any]
    timed_by: TimedBy
    method: str
    arms: list[ArmResult]
    left_out: dict[str, str]
    conclusion: str
    winner: str | None
    command: str | None


class TuneResult(TypedDict):
    format: int
    versions: dict[str, Any]
    method: Literal["measured", "estimated"]
    winner: str | None
    speedup: float | None
    preset: str | None
    conclusion: str
    notice: str
    arms: list[Any]  # each an ArmResult if measured, and a plan if estimated
    dropped: dict[str, str]
    hardware: NotRequired[dict[str, Any]]


class CeilingsResult(TypedDict):
    format: int
    platform: str
    hardware: dict[str, Any]
    versions: dict[str, Any]
    env: dict[str, str]
    matmuls: list[dict[str, Any]]
    collectives: list[dict[str, Any]]


def bench_row(arm: Mapping[str, Any]) -> list[str]:
    interval = arm["interval"] if arm["verdict"] != "control" else None
    undecided = arm["verdict"] == "no_difference" and not arm["decided"]
    return [
        arm["name"],
        units.seconds(arm["step_seconds"]),
        "n/a" if arm["speedup"] is None else f"{arm['speedup']:.3f}x",
        "{:.3f} to {:.3f}".format(*interval) if interval else "",
        "no_difference (too wide to tell)" if undecided else arm["verdict"] or "n/a",
        units.seconds(arm["compile_seconds"]),
        units.seconds(arm["warmup_seconds"]),
        units.size(arm["peak_bytes"]),
    ]


def measured_on(result: Mapping[str, Any]) -> str:
    hardware = result["hardware"]
    if hardware["platform"] == "cpu":
        return units.CPU_NOTICE
    return f"Measured on {hardware['devices']} x {hardware['gpu']}, driver {hardware['driver']}."


def _show_arms(arms: list[ArmResult]) -> None:
    views.table(BENCH_HEADER, map(bench_row, arms))
    for arm in arms:
        if remark := arm["cause"] or arm["note"]:
            tell(f"{arm['name']}: {remark}")


def show(result: BenchResult) -> None:
    _show_arms(result["arms"])
    by_reason = defaultdict(list)
    for name, reason in result["left_out"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        tell(f"Left out, as {reason}: {', '.join(names)}")
    tell(result["method"], measured_on(result), result["conclusion"])
    if result["command"]:
        tell(f"  {result['command']}")


def show_tune(result: TuneResult) -> None:
    if result["method"] == "estimated":
        views.table(PLAN_HEADER, map(plan_row, result["arms"]))
    elif result["arms"]:
        _show_arms(result["arms"])
    tell(result["notice"], result["conclusion"])


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if risky else value


def to_csv(result: BenchResult) -> str:
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow([*_COLUMNS, "interval_low", "interval_high", "XLA_FLAGS", "measured_on"])
    for arm in result["arms"]:
        row = [dict(arm)[column] for column in _COLUMNS] + list(arm["interval"] or (None, None))
        writer.writerow(map(_cell, [*row, arm["env"]["XLA_FLAGS"], measured_on(result)]))
    return out.getvalue()


def show_ceilings(result: CeilingsResult) -> None:
    views.table(
        ("matmul", "size", "TFLOP/s per device"),
        ([m["dtype"], str(m["size"]), units.number(m["tflops"])] for m in result["matmuls"]),
    )
    if result["collectives"]:
        tell()
        views.table(
            ("collective", "size", "time", "bus GB/s"),
            (
                [
                    c["kind"],
                    units.size(c["bytes"]),
                    units.seconds(c["seconds"]),
                    units.number(c["bus_gb_per_second"]),
                ]
                for c in result["collectives"]
            ),
        )
    tell(f"Every result was checked. {measured_on(result)}")


def page(result: BenchResult) -> str:
    ends = [1.0, *(end for arm in result["arms"] for end in arm["interval"] or ())]
    margin = 0.08 * (max(ends) - min(ends)) or 0.05
    times = [seconds for arm in result["arms"] for seconds in arm["trial_seconds"]]
    return views.render(
        "bench",
        result,
        low=min(ends) - margin,
        high=max(ends) + margin,
        slowest=1.05 * max(times, default=1.0),
    )
