"""xla=auto against XLA's defaults and the published recipes, by `jaxrig plan`'s estimate."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from typing import Any

RIVALS = ("none", "o1", "toolbox", "maxtext")
# The same flags as toolbox on auto's unrolled layers: it tells the flags' share of the lead.
UNROLLED = "[toolbox,unrolled]"


def plan(model: str, gpu: str, count: int) -> list[dict[str, Any]]:
    words = [f"model={model}", f"target.gpu={gpu}", f"target.count={count}"]
    words.append(f"xla=auto,{UNROLLED},{','.join(RIVALS)}")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxrig", "plan", "--json", *words, f"run_dir={folder}"]
        return json.loads(subprocess.check_output(command))["arms"]


def cell(arm: dict[str, Any]) -> str:
    if arm["error"]:
        return "failed"
    return f"{arm['step_seconds']:.3f}" + " (no fit)" * (not arm["fits"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama2_7b", "llama3_8b"])
    parser.add_argument("--gpus", nargs="+", default=["a100", "h100", "b200"])
    parser.add_argument("--counts", nargs="+", type=int, default=[8, 32])
    arguments = parser.parse_args()
    header = ["model", "GPUs", "auto", *RIVALS, "auto / best", "toolbox, unrolled"]
    header += ["auto exposed", "auto GiB"]
    print("Seconds per step, estimated. Peak memory is read from the compiler.\n")
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for model, gpu, count in itertools.product(arguments.models, arguments.gpus, arguments.counts):
        auto, unrolled, *rivals = plan(model, gpu, count)
        if auto["error"]:
            sys.exit(f"xla=auto did not compile: {auto['error']}")
        best = min(arm["step_seconds"] for arm in rivals if not arm["error"])
        row = [model, f"{count} {gpu.upper()}", *map(cell, (auto, *rivals))]
        row += [f"{auto['step_seconds'] / best:.3f}", cell(unrolled)]
        row += [f"{auto['exposed_comm_seconds'] / auto['step_seconds']:.1%}"]
        print(f"| {' | '.join(row)} | {auto['peak_bytes'] / 2**30:.1f} |", flush=True)


if __name__ == "__main__":
    main()
