"""What `rewrite=auto` makes of a script for one GPU, beside the same model sharded by hand."""

import argparse
import json
from pathlib import Path

from jaxrig.report import views
from jaxrig.util import units
from rewrite import OWN, jaxrig

UNEDITED = OWN / "large_gpt.py"
BY_HAND = Path(__file__).resolve().parents[1] / "examples/fsdp_script.py"
LARGER = "--layers=44 --width=6144"
MANY_ROWS = "--layers=6 --width=2048 --length=2048 --vocab=1024 --rows=144"
# The script, its arguments, and the settings.
CASES = {
    "scanned": (UNEDITED, "", "rewrite=auto target.count=8"),
    "looped": (UNEDITED, "--loop", "rewrite=auto target.count=8"),
    "by_hand": (BY_HAND, "", "target.count=8"),
    "20b": (UNEDITED, LARGER, "rewrite=auto rewrite.donate=true target.count=8"),
    "20b_by_hand": (BY_HAND, LARGER, "target.count=8"),
    "many_rows": (UNEDITED, f"--loop {MANY_ROWS}", "rewrite=auto target.count=1"),
    "many_rows_by_hand": (BY_HAND, MANY_ROWS, "target.count=1"),
    "fp8": (UNEDITED, "--loop", "rewrite=[auto,fp8] target.count=8"),
}


def row(name: str) -> list[str]:
    script, arguments, settings = CASES[name]
    words = ("plan", "--json", "target.gpu=h100", *settings.split())
    (arm,) = json.loads(jaxrig(*words, script=[script, *arguments.split()]))["arms"]
    changed = arm["rewrites"]["changed"] if arm["rewrites"] else []
    recomputed = next((each["detail"] for each in changed if each["operation"] == "block"), "")
    figures = units.seconds(arm["step_seconds"]), units.percent(arm["mfu"])
    return [name, *figures, units.size(arm["peak_bytes"]), str(arm["fits"]), recomputed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    rows = [row(name) for name in parser.parse_args().cases]
    views.table(["case", "step", "MFU", "peak", "fits", "recomputed"], rows)
    print("Times are estimated for H100s, and peaks are read from the compiler.")


if __name__ == "__main__":
    main()
