"""Rows that the terminal and the page both show."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxrig.report import units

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
BENCH_HEADER = ("arm", "step", "speedup", "interval", "verdict", "compile", "warm-up", "peak")


def plan_row(arm: dict[str, Any]) -> list[str]:
    if arm["error"]:
        return [arm["name"], *["n/a"] * 6, "did not compile"]
    total = sum(c["times"] for c in arm["collectives"])
    hidden = sum(c["times"] for c in arm["collectives"] if c["overlapped"])
    notes = [f"same program as {arm['same_program_as']}"] if arm["same_program_as"] else []
    notes += ["unfused attention"] if arm["attention"] == "unfused" else []
    return [
        arm["name"],
        units.size(arm["peak_bytes"]),
        "yes" if arm["fits"] else "NO",
        f"{hidden} of {total}",
        units.seconds(arm["step_seconds"]),
        units.seconds(arm["exposed_comm_seconds"]),
        units.percent(arm["mfu"]),
        "; ".join(notes),
    ]


def plan_facts(arm: dict[str, Any]) -> list[tuple[str, str]]:
    target = f"{arm['devices']} x {arm['gpu']}" + f" on {arm['hosts']} hosts" * (arm["hosts"] > 1)
    program = [arm["workload"], arm["precision"], arm["layout"]]
    program += [f"remat={arm['remat']}"] if arm["remat"] else []
    program += [f"unroll={arm['unroll']}"] if arm["unroll"] else []
    facts = [("target", target), ("program", ", ".join(program))]
    if arm["error"]:
        return [*facts, ("error", arm["error"])]
    memory = (
        f"{units.size(arm['peak_bytes'])} of the {units.size(arm['limit_bytes'])} that JAX takes"
    )
    facts.append(("memory", memory if arm["fits"] else f"does not fit: {memory}"))
    if arm["to_fit"]:
        facts.append(("should fit with", "; or ".join(arm["to_fit"]) + " (estimated)"))
    matmuls = ", ".join(f"{count} {backend}" for backend, count in arm["matmuls"].items())
    autotuned = " (a real GPU's autotuner may move some to cuBLAS)" * ("triton" in arm["matmuls"])
    facts.append(("matmuls per step", (matmuls or "none") + autotuned))
    facts.append(("attention", arm["attention"] or "no fused kernel"))
    if arm["run_time_only"]:
        settings = " ".join(f"{name}={value}" for name, value in arm["run_time_only"].items())
        facts.append(("run time only", f"{settings} (a compile cannot judge these)"))
    return facts + [("caveat", caveat) for caveat in arm["caveats"]]


def collective_rows(arm: dict[str, Any]) -> list[list[str]]:
    """Like collectives share a row; the most traffic comes first."""
    total: Counter[tuple[str, str, int, int]] = Counter()
    hidden: Counter[tuple[str, str, int, int]] = Counter()
    for c in arm.get("collectives", []):
        key = (c["kind"], c["dtype"], c["bytes"], c["devices"])
        total[key] += c["times"]
        hidden[key] += c["times"] * c["overlapped"]
    return [
        [key[0], key[1], units.size(key[2]), str(key[3]), str(total[key]), str(hidden[key])]
        for key in sorted(total, key=lambda key: -key[2] * total[key])
    ]


def bench_row(arm: dict[str, Any]) -> list[str]:
    interval = arm["interval"] if arm["verdict"] != "control" else None
    return [
        arm["name"],
        units.seconds(arm["step_seconds"]),
        "n/a" if arm["speedup"] is None else f"{arm['speedup']:.3f}x",
        "{:.3f} to {:.3f}".format(*interval) if interval else "",
        arm["verdict"],
        units.seconds(arm["compile_seconds"]),
        units.seconds(arm["warmup_seconds"]),
        units.size(arm["peak_bytes"]),
    ]


def measured_on(result: dict[str, Any]) -> str:
    hardware = result["hardware"]
    if hardware["platform"] == "cpu":
        return units.CPU_NOTICE
    return f"Measured on {hardware['devices']} x {hardware['gpu']}, driver {hardware['driver']}."


def differences(arms: Sequence[dict[str, Any]]) -> dict[str, list[str | None]]:
    """The flags and variables that are not the same in all arms, with each arm's value."""
    settings = [
        arm["flags"] | {name: value for name, value in arm["env"].items() if name != "XLA_FLAGS"}
        for arm in arms
    ]
    values = {name: [own.get(name) for own in settings] for each in settings for name in each}
    return {name: row for name, row in values.items() if len(set(row)) > 1}
