"""What `rewrite=fast` gains on three ordinary programs, and what it costs.

speed      estimated on one H100: as written, rewritten, and written by hand in bf16 with cuDNN
fp8        estimated on one H100: `rewrite=fp8` over `fast`, by the model's width
losses     measured on CPU: the loss after 200 steps, as written and rewritten
start      measured on CPU: the time from launch to the first step
measuring  measured on CPU: what it keeps in fp32, and what it adds to the start and to a long run
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxrig.hooks.probes import FIRST_INTERVAL
from jaxrig.report import views
from jaxrig.util import units

OWN = Path(__file__).resolve().parent / "programs"
NAMES = ("plain_gpt", "linen_gpt", "nnx_resnet")
JAXRIG = [sys.executable, "-m", "jaxrig"]
# The small sizes are under the default limit, and would not be rewritten.
ON_CPU = ["gpu=cpu", "launch.processes=1", "launch.compile_cache=false"]
ON_CPU += ["rewrite.min_flops=0", "rewrite.fp8_width=128"]
STEPS, LAST_STEPS = 200, 20
LONG_RUN = 10_000


def jaxrig(*words: Any, script: list[Any]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [*JAXRIG, *words, f"run_dir={folder}", "--", *script]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def planned(rewrite: str, script: list[Any]) -> list[dict[str, Any]]:
    words = ("plan", "--json", "target.gpu=h100", "target.count=1", f"rewrite={rewrite}")
    return json.loads(jaxrig(*words, script=script))["arms"]


def speed(arguments: argparse.Namespace) -> Iterator[list[str]]:
    yield ["program", "as written", "rewrite=fast", "gain", "by hand", "of its speed"]
    for name in arguments.names:
        written, fast = planned("none,fast", [arguments.programs / f"{name}.py"])
        (by_hand,) = planned("none", [OWN / f"{name}.py", "--by-hand"])
        cells = [
            f"{units.seconds(arm['step_seconds'])}, {units.size(arm['peak_bytes'])}"
            for arm in (written, fast, by_hand)
        ]
        gain, share = (arm["step_seconds"] / fast["step_seconds"] for arm in (written, by_hand))
        yield [name, cells[0], cells[1], f"{gain:.2f}", cells[2], f"{share:.2f}"]


def fp8(_: argparse.Namespace) -> Iterator[list[str]]:
    yield ["width", "rewrite=fast", "rewrite=fp8", "gain"]
    for width in (1024, 2048, 4096):
        sizes = ["--loop", "--layers=8", f"--width={width}", "--length=2048", "--rows=4"]
        times = [arm["step_seconds"] for arm in planned("fast,fp8", [OWN / "large_gpt.py", *sizes])]
        yield [str(width), *map(units.seconds, times), f"{times[0] / times[1]:.2f}"]


def trained(name: str, rewrite: str, steps: int) -> list[float]:
    script = [OWN / f"{name}.py", "--small", f"--steps={steps}"]
    printed = jaxrig("run", *ON_CPU, f"rewrite={rewrite}", script=script)
    return [float(loss) for loss in re.findall(r"loss=(\S+)", printed)]


def losses(arguments: argparse.Namespace) -> Iterator[list[str]]:
    yield ["program", "first", "last", "rewrite", "its last", "apart", f"mean of {LAST_STEPS}"]
    for name in arguments.names:
        written = trained(name, "none", STEPS)
        for rewrite in ("fast", "fp8") if "gpt" in name else ("fast",):  # convolutions have no FP8
            ours = trained(name, rewrite, STEPS)
            ends = [sum(each[-LAST_STEPS:]) for each in (written, ours)]
            apart = (f"{ours[-1] / written[-1] - 1:+.2%}", f"{ends[1] / ends[0] - 1:+.2%}")
            yield [
                name,
                f"{written[0]:.4f}",
                f"{written[-1]:.4f}",
                rewrite,
                f"{ours[-1]:.4f}",
                *apart,
            ]


def _times(launch: Callable[[str], Any], rounds: int) -> list[str]:
    seconds: dict[str, list[float]] = {"none": [], "fast": []}
    for _ in range(rounds):
        for rewrite, own in seconds.items():
            began = time.perf_counter()
            launch(rewrite)
            own.append(time.perf_counter() - began)
    written, fast = map(statistics.median, seconds.values())
    return [units.seconds(written), units.seconds(fast), f"{fast / written:.2f}"]


def start(arguments: argparse.Namespace) -> Iterator[list[str]]:
    yield ["program", "to", "as written", "rewrite=fast", "ratio"]
    for name in arguments.names:
        small = partial(trained, name, steps=1)
        yield [name, "a small step on CPU", *_times(small, arguments.rounds)]
        full_size = partial(planned, script=[arguments.programs / f"{name}.py"])
        yield [name, "the full step, compiled for an H100", *_times(full_size, 1)]


def measuring(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """A long run is not run: its later measurements cost what the second one does."""
    yield [
        "program",
        "kept",
        "worst error",
        "first step, over unmeasured",
        f"of {LONG_RUN:,} steps",
    ]
    looks = int(math.log2(LONG_RUN / FIRST_INTERVAL)) + 1
    for name in arguments.names:
        runs = {}
        for tolerance, steps in (("null", 1), ("0.05", FIRST_INTERVAL + 1)):
            with tempfile.TemporaryDirectory() as folder:
                words = [
                    *ON_CPU,
                    "rewrite=fast",
                    f"rewrite.tolerance={tolerance}",
                    f"run_dir={folder}",
                ]
                script = [OWN / f"{name}.py", "--small", f"--steps={steps}"]
                began = time.perf_counter()
                printed = subprocess.check_output(
                    [*JAXRIG, "run", *words, "--", *script], text=True
                )
                seconds = [float(each) for each in re.findall(r"step_time=(\S+)", printed)]
                runs[tolerance] = time.perf_counter() - began - sum(seconds[1:])
                record = json.loads(Path(folder, "rewrites.json").read_text())
        step = statistics.median(seconds)
        added = runs["0.05"] - runs["null"] + looks * (seconds[FIRST_INTERVAL] - step)
        kept = sum(row["count"] for row in record["left"] if row["error"])
        start, share = runs["0.05"] / runs["null"], added / (runs["null"] + LONG_RUN * step)
        yield [name, str(kept), f"{record['worst_error']:.3f}", f"{start:.2f}", f"{share:+.1%}"]


PARTS = {
    "speed": (speed, "Times are estimated for one H100, and peaks are read from the compiler."),
    "fp8": (fp8, "Times are estimated for one H100."),
    "losses": (losses, "Measured on CPU."),
    "start": (start, "Measured on CPU, for the whole command."),
    "measuring": (measuring, "Measured on CPU; the long run is extrapolated."),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", choices=PARTS, default="speed")
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--programs", type=Path, default=OWN, help="another folder, to plan")
    parser.add_argument("--rounds", type=int, default=3, help="of the small step, for start")
    arguments = parser.parse_args()
    part, notice = PARTS[arguments.part]
    header, *rows = part(arguments)
    views.table(header, rows)
    print(notice)


if __name__ == "__main__":
    main()
