"""`jaxrig plan`'s estimate beside step times that others measured and published."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

PUBLISHED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
TOLERANCE = 0.10
HEADER = (
    "run",
    "published, s",
    "estimated, s",
    "range, s",
    "error",
    "constants set on it",
    "source",
)


def gpu(run: dict[str, Any]) -> str:
    return run.get("gpu", "h100")


def name(run: dict[str, Any]) -> str:
    return f"{run['model']}, {run['gpus']} {gpu(run).upper()}, {run['precision']}"


def overrides(run: dict[str, Any]) -> list[str]:
    words = [*PUBLISHED["common"], *PUBLISHED["models"][run["model"]]]
    words += [
        f"target.gpu={gpu(run)}",
        f"target.count={run['gpus']}",
        f"precision={run['precision']}",
    ]
    if "dp" in run:
        words += ["parallel=fsdp", f"parallel.dp={run['dp']}"]
    if "thresholds_mib" in run:
        kinds = ("all_reduce", "all_gather", "reduce_scatter")
        for kind, mib in zip(kinds, run["thresholds_mib"], strict=True):
            words.append(f"++xla.flags.xla_gpu_{kind}_combine_threshold_bytes={mib * 2**20}")
    return words


def plan(run: dict[str, Any], folder: Path) -> dict[str, Any]:
    run_dir = folder / name(run).replace(", ", "-").replace(" ", "")
    words = ["plan", "--json", *overrides(run), f"run_dir='{run_dir}'"]
    child = subprocess.run([sys.executable, "-m", "jaxrig", *words], stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(f"{name(run)} could not be planned")
    return json.loads(child.stdout)["arms"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="only the runs whose name contains this")
    parser.add_argument("--keep", type=Path, help="a folder for the plans and their programs")
    arguments = parser.parse_args()
    runs = [run for run in PUBLISHED["runs"] if arguments.only.lower() in name(run).lower()]
    if not runs:
        parser.error(f"the runs are: {'; '.join(map(name, PUBLISHED['runs']))}")
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
    within = 0
    with tempfile.TemporaryDirectory() as scratch:
        for run in runs:
            arm = plan(run, arguments.keep or Path(scratch))
            error = arm["step_seconds"] / run["seconds"] - 1
            within += abs(error) <= TOLERANCE
            row = [name(run), f"{run['seconds']:.3f}", f"{arm['step_seconds']:.3f}"]
            row += ["{:.2f} to {:.2f}".format(*arm["step_seconds_range"]), f"{error:+.1%}"]
            row += ["yes" if run.get("set_on") else "no", run["source"]]
            print(f"| {' | '.join(row)} |", flush=True)
    print(f"\n{within} of {len(runs)} within {TOLERANCE:.0%}.")
    for source in dict.fromkeys(run["source"] for run in runs):
        print(f"{source}: {PUBLISHED['sources'][source]}")


if __name__ == "__main__":
    main()
