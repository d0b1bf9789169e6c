"""`trained.py RUN_DIR` fails unless that run learned."""

import json
import sys
from pathlib import Path

summary = json.loads(Path(sys.argv[1], "summary.json").read_text())
if not summary["last_loss"] < 0.8 * summary["first_loss"]:
    sys.exit(f"the loss went from {summary['first_loss']} to {summary['last_loss']}")
