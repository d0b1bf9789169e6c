"""jaxrig beside PyTorch on one device: the same model, batch and optimizer, in alternate trials."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from jaxrig.bench import statistics
from jaxrig.util import units

WARMUP, STEPS = 5, 30


def ours(overrides: list[str]) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """A run's summary (with the mean of the steps that the peer times), config and environment."""
    with tempfile.TemporaryDirectory() as name:
        fixed = [f"train.steps={1 + WARMUP + STEPS}", f"bench.warmup={WARMUP}"]
        fixed += [f"bench.steps={STEPS}", "launch.processes=1", "data.synthetic=true"]
        command = [sys.executable, "-m", "jaxrig", *overrides, *fixed, f"run_dir={name}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        folder = Path(name)
        steps = (folder / "metrics.jsonl").read_text().splitlines()[-STEPS:]
        summary = json.loads((folder / "summary.json").read_text())
        summary["step_seconds"] = sum(json.loads(line)["seconds"] for line in steps) / STEPS
        config = yaml.safe_load((folder / "config.yaml").read_text())
        return summary, config, json.loads((folder / "environment.json").read_text())["env"]


def theirs(python: str, config: dict[str, Any], env: dict[str, str]) -> dict[str, Any]:
    shared = {name: env[name] for name in env if name == "CUDA_VISIBLE_DEVICES"}  # the same GPU
    command = [python, str(Path(__file__).with_name("peer_torch.py"))]
    out = subprocess.check_output(
        command, input=json.dumps(config).encode(), env=os.environ | shared
    )
    return json.loads(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with PyTorch")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    seconds: dict[str, list[float]] = {"jaxrig": [], "pytorch": []}
    for _ in range(arguments.rounds):
        summary, config, env = ours(arguments.overrides)
        if config["train"]["accumulate"] > 1 or config["precision"].get("matmul") == "fp8":
            parser.error("the peer has neither gradient accumulation nor FP8: leave them out")
        peer = theirs(arguments.python, config, env)
        if peer["parameters"] != summary["parameters"]:
            sys.exit(f"the peer has {peer['parameters']} parameters, not {summary['parameters']}")
        seconds["jaxrig"].append(summary["step_seconds"])
        seconds["pytorch"].append(peer["step_seconds"])
    tokens = config["train"]["batch_per_device"] * config["train"]["seq_len"]
    rates = {name: tokens / statistics.typical(trials) for name, trials in seconds.items()}
    interval = None
    if arguments.rounds > 1:
        interval = statistics.compare(
            seconds["pytorch"], seconds["jaxrig"], arms=1, confidence=0.95, min_effect=0
        ).interval
    result = {
        "notice": f"Measured on {summary['gpu']}." if summary["gpu"] else units.CPU_NOTICE,
        "model": config["model"]["name"],
        "precision": config["precision"]["name"],
        "tokens_per_second": rates,
        "ratio": rates["jaxrig"] / rates["pytorch"],
        "interval": interval,
        "jaxrig_mfu": summary["mfu"],
        "trial_seconds": seconds,
        "versions": peer["versions"],
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
