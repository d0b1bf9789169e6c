"""The GPU tests, the ceilings, the arms and the peer in one file, beside plan's estimates.

Each part has a share of the time, and one that fails or overruns is recorded as such.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from jaxrig import paths

REPORT_FORMAT = 1
JAXRIG = [sys.executable, "-m", "jaxrig"]
# A trial is mostly start-up and compile, so the arms use few layers of the full width.
ARMS = ["xla=none,auto,cublas,toolbox", "model.layers=2"]
GRACE_SECONDS = 3


def part(name: str, seconds: float, command: list[str]) -> dict[str, Any]:
    print(f"== {name} (up to {seconds:.0f} s)", file=sys.stderr)
    start, status = time.monotonic(), None
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            out = process.communicate(timeout=max(seconds - GRACE_SECONDS, 1))[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(process.pid, signal.SIGKILL)  # ranks die with their launcher
            if isinstance(error, KeyboardInterrupt):
                raise
            out, status = process.communicate()[0], "out of time"
    try:
        result = json.loads(out)
    except ValueError:
        result = out
    status = status or (f"failed with code {process.returncode}" if process.returncode else "ok")
    return {"status": status, "seconds": time.monotonic() - start, "result": result}


def side_by_side(parts: dict[str, Any]) -> list[dict[str, Any]]:
    measured, planned = (
        {arm["name"]: arm for arm in parts[name]["result"]["arms"]}
        if name in parts and parts[name]["status"] == "ok"
        else {}
        for name in ("arms", "plan")
    )
    return [
        {
            "name": name,
            "verdict": arm["verdict"],
            "measured_step_seconds": arm["step_seconds"],
            "estimated_step_seconds": planned.get(name, {}).get("step_seconds"),
            "measured_peak_bytes": arm["peak_bytes"],
            "compiled_peak_bytes": planned.get(name, {}).get("peak_bytes"),
        }
        for name, arm in measured.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with PyTorch")
    parser.add_argument("--seconds", type=float, default=530)
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-report.json"))
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    end, words = time.monotonic() + arguments.seconds, arguments.overrides
    settings = json.loads(subprocess.check_output([*JAXRIG, "env", "--json", *words]))
    if not settings["gpus"] and "gpu=cpu" not in words:
        parser.error("there is no NVIDIA GPU here; gpu=cpu rehearses the report on the CPU")
    one, bench = "launch.processes=1", [*JAXRIG, "bench", "--json", *words]
    peer = [sys.executable, str(Path(__file__).with_name("peer.py")), "--python", arguments.python]
    shares = {  # what a part leaves over goes to the later ones
        "ceilings": (1, [*bench, "bench.ceilings=true"]),
        "plan": (1, [*JAXRIG, "plan", "--json", *words, *ARMS, "target.count=1"]),
        "tests": (4, [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]),
        "arms": (4, [*bench, *ARMS, "bench.trials=2", one]),
        "peer": (5, [*peer, "--rounds=1", *words]),
    }
    if not settings["gpus"]:
        del shares["plan"]  # a GPU's estimates do not belong beside a CPU's times
    parts = {}
    for name in list(shares):
        left = (end - time.monotonic()) / sum(share for share, _ in shares.values())
        share, command = shares.pop(name)
        parts[name] = part(name, left * share, command)
    platform = "gpu" if settings["gpus"] else "cpu"
    report = {"format": REPORT_FORMAT, "platform": platform, "gpus": settings["gpus"]}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    paths.write_json(arguments.output, report | {"arms": side_by_side(parts), "parts": parts})
    for name, done in parts.items():
        print(f"{name}: {done['status']} in {done['seconds']:.0f} s")
    print(f"Measured on {platform.upper()}: {arguments.output}")
    sys.exit(any(done["status"] != "ok" for done in parts.values()))


if __name__ == "__main__":
    main()
