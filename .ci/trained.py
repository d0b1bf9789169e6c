"""`trained.py RUN_DIR JAX_VERSION` fails unless that run learned, on that JAX."""

import json
import sys
from pathlib import Path

run_dir, expected_jax = Path(sys.argv[1]), sys.argv[2]
summary = json.loads((run_dir / "summary.json").read_text())
versions = json.loads((run_dir / "versions.json").read_text())
if (versions["jax"], versions["jaxlib"]) != (expected_jax, expected_jax):
    sys.exit(f"the install gave {versions}, and CI is meant to test jax {expected_jax} there")
if not summary["last_loss"] < 0.8 * summary["first_loss"]:
    sys.exit(f"the loss went from {summary['first_loss']} to {summary['last_loss']}")
