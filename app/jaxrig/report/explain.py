"""The result of `jaxrig explain` in words and rows, for the terminal and for the page."""

import re
from collections.abc import Mapping
from typing import Any

from jaxrig.report import views
from jaxrig.util import units

LABELS = {
    "matmul": "matmul",
    "attention": "attention",
    "other": "other kernels",
    "communication": "exposed communication",
    "idle": "idle",
}
KERNEL_HEADER = ("kernel", "kind", "calls", "time", "share", "in the source")
DEVICE_HEADER = ("rank", "device", *LABELS.values())
_NAME_WIDTH = 48
_SOURCE_WIDTH = 64

Result = Mapping[str, Any]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _plain(text: str) -> str:
    """Names come from the trace, and must not steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def headline(result: Result) -> str:
    devices = _count(len(result["devices"]), f"{result['platform'].upper()} device")
    if not result["steps"]:
        return f"{units.seconds(result['seconds'])} on {devices}, with no repeated step"
    steps = f"{_count(result['steps'], 'step')} of {_plain(result['program'])}"
    return f"{steps} on {devices}: {units.seconds(result['step_seconds'])} per step"


def notice(result: Result) -> str:
    if result["platform"] == "cpu":
        return units.CPU_NOTICE
    return f"Measured on a {result['platform'].upper()}, under the profiler."


def share_table(result: Result) -> tuple[list[str], list[list[str]]]:
    seconds, estimate = result["step_seconds"] or result["seconds"], result["estimate"]
    header = ["where", "share", "per step" if result["steps"] else "time"]
    rows = []
    for kind, label in LABELS.items():
        share = result["shares"][kind]
        rows.append([label, units.percent(share), units.seconds(share * seconds)])
        if estimate:
            rows[-1].append(units.seconds(estimate["seconds"].get(kind)))
    if estimate:
        header.append("estimated")
        rows.append(["all", "", units.seconds(seconds), units.seconds(estimate["step_seconds"])])
    return header, rows


def kernel_rows(result: Result, most: int) -> list[list[str]]:
    rows = []
    for kernel in result["kernels"][:most]:
        name = _plain(kernel["name"]).removeprefix("void ")
        if len(name) > _NAME_WIDTH:
            name = name[: _NAME_WIDTH - 3] + "..."
        operation = re.sub(r"^jit\(.*?\)/|eval_jaxpr/", "", kernel["operation"] or "")
        if len(operation) > _SOURCE_WIDTH:  # its end says most
            operation = "..." + operation[3 - _SOURCE_WIDTH :]
        others = f"and {kernel['operations'] - 1} more" if kernel["operations"] > 1 else ""
        where = " ".join(filter(None, [kernel["source"], operation])) or "n/a"
        figures = [units.seconds(kernel["seconds"]), units.percent(kernel["share"])]
        where = _plain(f"{where} {others}".rstrip())
        rows.append([name, kernel["kind"], str(kernel["calls"]), *figures, where])
    return rows


def device_rows(result: Result) -> list[list[str]]:
    return [
        [str(each["rank"]), each["device"], *(units.percent(each["shares"][k]) for k in LABELS)]
        for each in result["devices"]
    ]


def facts(result: Result) -> list[tuple[str, str]]:
    rows = []
    if result["slowest_rank"] is not None:
        who = f"rank {result['slowest_rank']} ({_plain(result['slowest_device'])})"
        rows.append(("slowest", f"{who}, by its time outside collectives"))
    if result["no_estimate"]:
        rows.append(("estimate", f"n/a: {result['no_estimate']}"))
    return rows + views.advice_rows(result["advice"])


def show(result: Result, kernels: int = 10) -> None:
    print(headline(result), end="\n\n")
    views.table(*share_table(result))
    print()
    views.table(KERNEL_HEADER, kernel_rows(result, kernels))
    print()
    for label, text in facts(result):
        print(f"{label:<9}{_plain(text)}")
    print(notice(result))


def page(result: Result) -> str:
    return views.render("explain", result)
