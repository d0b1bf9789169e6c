"""A plan in words and rows, for the terminal and for the page."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from jaxrig.report import views
from jaxrig.util import units
from jaxrig.util.errors import tell

PLAN_HEADER = (
    "arm",
    "peak",
    "fits",
    "overlapped",
    "est. step",
    "est. exposed",
    "est. MFU",
    "note",
)
PLAN_NOTICE = (
    "Memory and collectives are read from the compiler. Times and MFU are estimates: "
    "nothing ran on a GPU."
)
COLLECTIVE_HEADER = ("collective", "dtype", "size", "devices", "per step", "overlapped")
KERNEL_HEADER = ("est. time", "per step", "kind", "kernel", "result", "source")
MEMORY_HEADER = ("at the peak", "arrays", "name or shape", "kind")
_MOST_ROWS = 8


def _step(arm: Mapping[str, Any]) -> str:
    if arm["step_seconds"] is None:
        return f"over {units.seconds(arm['step_seconds_range'][0])}"
    return units.seconds(arm["step_seconds"])


def _mfu(arm: Mapping[str, Any]) -> str:
    if arm["mfu"] is None:
        return units.percent(arm["mfu"])
    return f"{units.percent(arm['mfu'])} of {arm['mfu_precision']}"


def step_range(arm: Mapping[str, Any]) -> str:
    low, high = arm["step_seconds_range"]
    if high is None:
        return f"{_step(arm)}, with no upper bound"
    return f"{_step(arm)} ({units.seconds(low)} to {units.seconds(high)})"


def time_parts(arm: Mapping[str, Any]) -> str:
    names = {"other": "other kernels", "communication": "exposed communication"}
    parts = arm["time_seconds"]
    total = sum(parts.values())
    return ", ".join(
        f"{seconds / total:.0%} {names.get(kind, kind)}"
        for kind, seconds in parts.items()
        if seconds
    )


def _memory_parts(arm: Mapping[str, Any]) -> str:
    parts = []
    for name, size in arm["memory_bytes"].items():
        if size > 0.005 * arm["peak_bytes"]:
            parts.append(f"{units.size(size)} {name}")
    return ", ".join(parts)


def kernel_row(kernel: Mapping[str, Any]) -> list[str]:
    names = [kernel["kind"], kernel["label"], kernel["shape"], kernel["source"] or ""]
    return [units.seconds(kernel["seconds"]), str(kernel["times"]), *names]


def memory_rows(arm: Mapping[str, Any]) -> list[list[str]]:
    kinds = {"arguments": "argument", "temporaries": "temporary (estimated)"}
    rows = [(row, kind) for key, kind in kinds.items() for row in arm[key]]
    rows.sort(key=lambda pair: -pair[0]["bytes"])
    return [[units.size(row["bytes"]), str(row["count"]), row["label"], kind] for row, kind in rows]


def plan_row(arm: dict[str, Any]) -> list[str]:
    if arm["error"]:
        return [arm["name"], *["n/a"] * 6, "did not compile"]
    total = sum(c["times"] for c in arm["collectives"])
    hidden = sum(c["times"] for c in arm["collectives"] if c["overlapped"])
    notes = []
    if arm["same_program_as"]:
        notes.append(f"same program as {arm['same_program_as']}")
    if arm["attention"] == "unfused":
        notes.append("unfused attention")
    return [
        arm["name"],
        units.size(arm["peak_bytes"]),
        "yes" if arm["fits"] else "NO",
        f"{hidden} of {total}",
        _step(arm),
        units.seconds(arm["exposed_comm_seconds"]),
        _mfu(arm),
        "; ".join(notes),
    ]


def _target_facts(arm: Mapping[str, Any]) -> list[tuple[str, str]]:
    target = f"{arm['devices']} x {arm['gpu']}"
    if arm["hosts"] > 1:
        target += f" on {arm['hosts']} hosts"
    program = [arm["workload"]]
    if arm["function"]:
        program.append(f"function {arm['function']}")
    program += filter(None, (arm["precision"], arm["layout"]))
    choices = {"remat": arm["remat"], "unroll": arm["unroll"]}
    for key, value in arm["choices"].items():
        choices[key.partition(".")[2]] = value
    choices.pop("attention", None)  # it has a row of its own
    for name, value in choices.items():
        if isinstance(value, list | tuple):
            program.append(f"{name}=[{','.join(value)}]")
        elif value:
            program.append(f"{name}={value}")
    return [("target", target), ("program", ", ".join(program))]


def _memory_facts(arm: Mapping[str, Any]) -> list[tuple[str, str]]:
    memory = (
        f"{units.size(arm['peak_bytes'])} of the {units.size(arm['limit_bytes'])} that JAX takes"
    )
    if not arm["fits"]:
        memory = f"does not fit: {memory}"
    memory += f": {_memory_parts(arm)}"
    if arm["held_bytes"] > 0.01 * arm["peak_bytes"]:
        memory += f". The script holds {units.size(arm['held_bytes'])} more, outside its step"
    if arm["init_peak_bytes"] > arm["peak_bytes"] + arm["held_bytes"]:
        memory += f". Before its step it needs {units.size(arm['init_peak_bytes'])}"
    facts = [("memory", memory)]
    for name in arm["not_in_peak"]:
        facts.append(("not in the peak", f"{name}, whose size only a real GPU tells"))
    if arm["to_fit"]:
        facts.append(("should fit with", "; or ".join(arm["to_fit"]) + " (estimated)"))
    return facts


def _time_facts(arm: Mapping[str, Any]) -> list[tuple[str, str]]:
    facts = [("estimated step", f"{step_range(arm)}: {time_parts(arm)}")]
    if arm["mfu"] is not None:
        peak = f"{units.number(arm['mfu_peak_tflops'])} TFLOP/s"
        facts.append(("estimated MFU", f"{_mfu(arm)}'s peak, {peak}"))
    if arm["ceilings"]:
        facts.append(("rates", f"as measured in {arm['ceilings']}"))
    return facts


def plan_facts(arm: dict[str, Any]) -> list[tuple[str, str]]:
    facts = _target_facts(arm)
    if arm["error"]:
        return facts + [(key, arm[key]) for key in ("error", "remedy") if arm[key]]
    facts += _memory_facts(arm) + _time_facts(arm)
    matmuls = ", ".join(f"{count} {backend}" for backend, count in arm["matmuls"].items())
    if "triton" in arm["matmuls"]:
        matmuls += " (a real GPU's autotuner may move some to cuBLAS)"
    facts.append(("matmuls per step", matmuls or "none"))
    facts.append(("attention", arm["attention"] or "no fused kernel"))
    if arm["rewrites"]:
        facts.append(("rewrites", arm["rewrites"]["summary"]))
    if arm["run_time_only"]:
        settings = " ".join(f"{name}={value}" for name, value in arm["run_time_only"].items())
        facts.append(("run time only", f"{settings} (a compile cannot judge these)"))
    facts += [("caveat", caveat) for caveat in arm["caveats"]]
    return facts + views.advice_rows(arm["advice"])


def collective_rows(arm: dict[str, Any]) -> list[list[str]]:
    """Like collectives share a row; the most traffic comes first."""
    total: Counter[tuple[str, str, int, int]] = Counter()
    hidden: Counter[tuple[str, str, int, int]] = Counter()
    for c in arm["collectives"]:
        key = (c["kind"], c["dtype"], c["bytes"], c["devices"])
        total[key] += c["times"]
        hidden[key] += c["times"] * c["overlapped"]
    return [
        [key[0], key[1], units.size(key[2]), str(key[3]), str(total[key]), str(hidden[key])]
        for key in sorted(total, key=lambda key: -key[2] * total[key])
    ]


def show(result: dict[str, Any]) -> None:
    for arm in result["arms"]:
        tell(f"\n{arm['name']}")
        for label, text in plan_facts(arm):
            tell(textwrap.fill(f"  {label:<17}{text}", 100, subsequent_indent=" " * 19))
        if arm["error"] or arm["same_program_as"]:
            continue
        if rows := collective_rows(arm):
            tell()
            views.table(COLLECTIVE_HEADER, rows[:_MOST_ROWS])
            if len(rows) > _MOST_ROWS:
                tell(f"and {len(rows) - _MOST_ROWS} smaller kinds, on the page")
    tell()
    views.table(PLAN_HEADER, map(plan_row, result["arms"]))
    tell(PLAN_NOTICE)


def page(result: dict[str, Any]) -> str:
    timelines = [line for arm in result["arms"] for line in arm.get("timelines", [])]
    longest = max((span["end"] for line in timelines for span in line["spans"]), default=1.0)
    return views.render("plan", result, longest=longest)
