"""A bench in the terminal, and as CSV."""

import csv
import io
from collections import defaultdict
from typing import Any

from jaxrig.report import views
from jaxrig.report.bench_result import ArmResult, BenchResult, CeilingsResult, TuneResult
from jaxrig.util import units
from jaxrig.util.errors import tell

_COLUMNS = ("name", "verdict", "step_seconds", "speedup", "compile_seconds", "peak_bytes", "cause")


def _show_arms(arms: list[ArmResult]) -> None:
    views.table(views.BENCH_HEADER, map(views.bench_row, arms))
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
    tell(result["method"], views.measured_on(result), result["conclusion"])
    if result["command"]:
        tell(f"  {result['command']}")


def show_tune(result: TuneResult) -> None:
    if result["method"] == "estimated":
        views.table(views.PLAN_HEADER, map(views.plan_row, result["arms"]))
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
        writer.writerow(map(_cell, [*row, arm["env"]["XLA_FLAGS"], views.measured_on(result)]))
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
    tell(f"Every result was checked. {views.measured_on(result)}")
