"""Measure jaxrig on this host's GPUs, part by part, beside plan's estimates.

The plain run comes first, since it says the most. The report is written again after every part,
so a part that fails, overruns or is interrupted costs only itself.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxrig.hardware import catalog, cuda
from jaxrig.hardware.inventory import abilities
from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.versions import versions

REPORT_FORMAT = 1
ROOT = Path(__file__).resolve().parents[1]
JAXRIG = [sys.executable, "-m", "jaxrig"]
ONE_GPU = "launch.processes=1"
# A trial is mostly start-up and compile, so the arms use few layers of the full width.
ARMS = ["xla=none,auto,cublas,toolbox", "model.layers=2"]
# FP8 pays only in large matmuls, so where they fit it gets a few layers of a 7B model.
FP8_MODEL, FP8_MODEL_BYTES = ["model=llama2_7b", "model.layers=4"], 38 * 2**30
GRACE_SECONDS = 10  # from SIGTERM to SIGKILL, for a part to save what it has
HEADLINE = {  # of the plain run: its key in summary.json and in a plan, and how it is shown
    "tokens_per_second": lambda value: f"{value:,.0f} tokens/s",
    "mfu": lambda value: f"MFU {value:.1%}",
    "step_seconds": lambda value: f"{value:.3f} s a step",
    "peak_bytes": lambda value: f"peak {value / 2**30:.1f} GiB",
    "compile_seconds": lambda value: f"compiled in {value:.0f} s",
}


class Skipped(Exception):
    """This host lacks what a part needs."""


@dataclass(frozen=True)
class Setup:
    words: list[str]  # the user's overrides
    gpus: list[dict[str, Any]]  # as `env --json` lists them; none in a rehearsal
    folder: Path  # for the parts' own files
    python: str  # the peer's
    peer_setup: str | None

    def jaxrig(
        self,
        command: str,
        folder: str,
        unless_given: Iterable[str] = (),
        always: Iterable[str] = (),
    ) -> list[str]:
        """Of two overrides of one key, the later wins."""
        run_dir = f"run_dir={json.dumps(str(self.folder / folder), ensure_ascii=False)}"
        return [*JAXRIG, *command.split(), *unless_given, *self.words, *always, run_dir]


def _plan(setup: Setup, folder: str, *words: str) -> list[str]:
    if cuda.installed_build() is None:
        raise Skipped("plan needs JAX's CUDA plugin, which is not installed")
    if setup.gpus and catalog.identify(setup.gpus[0]["name"]) is None:
        raise Skipped(f"{setup.gpus[0]['name']} is not in the GPU catalog")
    command = setup.jaxrig("plan --json", folder, always=words)
    return [word for word in command if word != "gpu=cpu"]  # a rehearsal plans for an H100


def _run_plan(setup: Setup) -> list[str]:
    count = len(setup.gpus) or 1  # all on one host, though plan assumes 8 a host
    return _plan(setup, "run_plan", f"target.count={count}", f"target.per_host={count}")


def _tests(setup: Setup) -> list[str]:
    if not find_spec("pytest"):
        raise Skipped("pytest is not installed")
    pytest = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider"]
    if not setup.gpus:
        return ["env", "JAXRIG_REHEARSAL=1", *pytest, str(ROOT / "tests/test_gpu.py")]
    # Only these files are collected: the others import packages that a GPU host may lack.
    files = [str(path) for path in ROOT.glob("tests/**/test_*.py") if _has_gpu_tests(path)]
    return [*pytest, "--continue-on-collection-errors", "-m", "gpu", *sorted(files)]


def _has_gpu_tests(path: Path) -> bool:
    return "pytest.mark.gpu" in path.read_text(encoding="utf-8")


def _precision(setup: Setup) -> list[str]:
    model = []
    if setup.gpus:
        gpu = setup.gpus[0]
        if "fp8" not in abilities(gpu["generation"]).matmul_units:
            raise Skipped(f"{gpu['name']} has no FP8 units")
        own_model = any(word.startswith("model") for word in setup.words)
        if not own_model and (gpu["memory_bytes"] or 0) >= FP8_MODEL_BYTES:
            model = FP8_MODEL
    arms = ["precision=bf16,fp8", ONE_GPU, *model]
    return setup.jaxrig("bench --json", "precision", unless_given=["bench.trials=2"], always=arms)


def _explain(setup: Setup) -> list[str]:
    if not (setup.folder / "trace/profile").exists():
        raise Skipped("no trace was taken")
    return [*JAXRIG, "explain", "--json", str(setup.folder / "trace")]


def _peer(setup: Setup) -> list[str]:
    if setup.peer_setup:
        subprocess.run(shlex.split(setup.peer_setup), stdout=sys.stderr)
    probe = (
        "from importlib.util import find_spec as f; exit(not (f('torch') and f('transformers')))"
    )
    with contextlib.suppress(OSError):
        if subprocess.run([setup.python, "-c", probe]).returncode == 0:
            peer = [sys.executable, str(ROOT / "benchmarks/peer.py"), "--python", setup.python]
            return [*peer, "--rounds=1", *setup.words]
    raise Skipped(f"{setup.python} has no PyTorch and Transformers; name another with --python")


@dataclass(frozen=True)
class Part:
    seconds: float  # what it may take, before --seconds stretches or cuts that
    command: Callable[[Setup], list[str]]
    saved: str | None = None  # the file with its result, where stdout does not have it
    goes_with: str | None = None  # asking for that part runs this one too


PARTS = {
    "run": Part(
        180, lambda s: s.jaxrig("run", "run", unless_given=["train.steps=60"]), "run/summary.json"
    ),
    "run_plan": Part(90, _run_plan, goes_with="run"),
    "trace": Part(
        120,
        lambda s: s.jaxrig("run", "trace", always=["profile=true", "train.steps=15"]),
        "trace/summary.json",
    ),
    "explain": Part(30, _explain, goes_with="trace"),
    "ceilings": Part(
        90, lambda s: s.jaxrig("bench --json", "ceilings", always=["bench.ceilings=true"])
    ),
    "tests": Part(420, _tests),
    "precision": Part(300, _precision, "precision/bench.json"),
    "arms": Part(
        300,
        lambda s: s.jaxrig(
            "bench --json", "arms", unless_given=["bench.trials=2"], always=[*ARMS, ONE_GPU]
        ),
        "arms/bench.json",
    ),
    "plan": Part(90, lambda s: _plan(s, "plan", *ARMS, "target.count=1"), goes_with="arms"),
    "peer": Part(300, _peer),
}


def _stop(process: subprocess.Popen, grace: float) -> None:
    """Ranks die with their launcher, so its process group is enough."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(grace)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _result(printed: str, saved: Path | None) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(printed)
    with contextlib.suppress(OSError, ValueError):
        if saved:
            return json.loads(saved.read_text())
    return printed


def part(
    name: str, seconds: float, command: list[str], saved: Path | None = None
) -> dict[str, Any]:
    print(f"== {name} (up to {seconds:.0f} s)", file=sys.stderr, flush=True)
    start, grace = time.monotonic(), min(GRACE_SECONDS, seconds / 4)
    with tempfile.TemporaryFile("w+", errors="replace") as out:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, process_group=0)
        try:
            code = process.wait(seconds - grace)
            status = f"failed with code {code}" if code else "ok"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "out of time"
            _stop(process, grace)
        out.seek(0)
        result = _result(out.read(), saved)
    done = {"status": status, "seconds": time.monotonic() - start, "result": result}
    return done | {"command": shlex.join(command)}


def _json_of(parts: dict[str, Any], name: str) -> dict[str, Any]:
    result = parts.get(name, {}).get("result")
    return result if isinstance(result, dict) else {}


def side_by_side(parts: dict[str, Any]) -> list[dict[str, Any]]:
    """An arm that bench left out, as equal to another, has its reason and no measurement."""
    bench = _json_of(parts, "arms")
    measured = {arm["name"]: arm for arm in bench.get("arms", [])}
    left_out = bench.get("left_out", {})
    planned = {arm["name"]: arm for arm in _json_of(parts, "plan").get("arms", [])}
    return [
        {
            "name": name,
            "verdict": measured.get(name, {}).get("verdict"),
            "measured_step_seconds": measured.get(name, {}).get("step_seconds"),
            "estimated_step_seconds": planned.get(name, {}).get("step_seconds"),
            "measured_peak_bytes": measured.get(name, {}).get("peak_bytes"),
            "compiled_peak_bytes": planned.get(name, {}).get("peak_bytes"),
            "left_out": left_out.get(name),
        }
        for name in measured | left_out
    ]


def headline(parts: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The plain run's figures, and plan's for the same job."""
    measured = _json_of(parts, "run")
    planned = (_json_of(parts, "run_plan").get("arms") or [{}])[-1]
    figures = {
        "measured": {key: measured.get(key) for key in HEADLINE},
        # A plan's compile time is that of a compiler with no GPU to tune on.
        "planned": {key: planned.get(key) for key in HEADLINE} | {"compile_seconds": None},
    }
    tokens, seconds = planned.get("tokens_per_step"), planned.get("step_seconds")
    if tokens and seconds:
        figures["planned"]["tokens_per_second"] = tokens / seconds
    return figures


def _report(setup: Setup, parts: dict[str, Any]) -> dict[str, Any]:
    comparable = dict(parts)
    if not setup.gpus:  # a GPU's estimates do not belong beside a CPU's times
        comparable |= {"plan": {}, "run_plan": {}}
    return {
        "format": REPORT_FORMAT,
        "platform": "gpu" if setup.gpus else "cpu",
        "gpus": setup.gpus,
        "overrides": setup.words,
        "versions": versions(),
        "run": headline(comparable),
        "arms": side_by_side(comparable),
        "parts": parts,
    }


def _earlier_parts(output: Path, setup: Setup) -> dict[str, Any]:
    """Parts that are run alone add up to one report, while GPUs, settings and versions stay."""

    def conditions(report: dict[str, Any]) -> tuple[Any, ...]:
        return [gpu["name"] for gpu in report["gpus"]], report["overrides"], report["versions"]

    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads(output.read_text())
        if conditions(earlier) == conditions(_report(setup, {})):
            return dict(earlier["parts"])
    return {}


def _show(name: str, report: dict[str, Any]) -> None:
    done = report["parts"][name]
    if done["status"] in ("skipped", "not started"):
        print(f"{name}: {done['status']}: {done['result']}", flush=True)
        return
    print(f"{name}: {done['status']} in {done['seconds']:.0f} s", flush=True)
    if name in ("run", "run_plan"):
        figures = report["run"]["measured" if name == "run" else "planned"]
        kind = f"measured on {report['platform'].upper()}" if name == "run" else "estimated"
        if shown := [HEADLINE[key](value) for key, value in figures.items() if value]:
            print(f"  {kind}: {', '.join(shown)}", flush=True)
    if name in ("precision", "arms"):
        bench = _json_of(report["parts"], name)
        for arm in bench.get("arms", []):
            print(f"  {arm['name']}: {arm['verdict'] or 'no control to compare with'}", flush=True)
        for arm, reason in bench.get("left_out", {}).items():
            print(f"  left out {arm}: {reason}", flush=True)


def _attempt(name: str, setup: Setup, seconds: float) -> dict[str, Any]:
    if seconds < GRACE_SECONDS:
        return {"status": "not started", "seconds": 0.0, "result": "--seconds left it no time"}
    try:
        command = PARTS[name].command(setup)
    except Skipped as lack:
        return {"status": "skipped", "seconds": 0.0, "result": str(lack)}
    saved = PARTS[name].saved
    return part(name, seconds, command, setup.folder / saved if saved else None)


def measure(setup: Setup, names: list[str], seconds: float | None, output: Path) -> bool:
    """Whether every part that could run went well."""
    parts = _earlier_parts(output, setup) if len(names) < len(PARTS) else {}
    left = seconds or sum(PARTS[name].seconds for name in names)
    well = True
    for position, name in enumerate(names):
        # Spare time is shared out. Too little goes to the first parts, so that those do end.
        wanted = PARTS[name].seconds
        share = left * wanted / sum(PARTS[later].seconds for later in names[position:])
        done = _attempt(name, setup, min(max(share, wanted), left))
        left -= done["seconds"]
        well &= done["status"] in ("ok", "skipped")
        if done["status"] == "not started" and name in parts:
            continue  # an earlier result is worth more
        parts[name] = done
        report = _report(setup, parts)
        for path in (setup.folder / "report.json", output):
            paths.write_json(path, report)
        _show(name, report)
        if done["status"] == "interrupted":
            break
    return well


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(name for name, known in PARTS.items() if not known.goes_with)
    parser.add_argument("--part", action="append", help=f"only these, with commas: {names}")
    parser.add_argument("--python", default=sys.executable, help="of an environment with PyTorch")
    parser.add_argument("--peer-setup", help="a command that makes it, run just before the peer")
    parser.add_argument("--seconds", type=float, help="for all parts together")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-report.json"))
    parser.add_argument("overrides", nargs="*")
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    asked = set(",".join(arguments.part or PARTS).split(","))
    if unknown := asked - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}; use {', '.join(PARTS)}")
    if arguments.seconds is not None and not arguments.seconds >= GRACE_SECONDS:
        parser.error(f"--seconds must be {GRACE_SECONDS} or more")
    if "explain" in asked:
        asked.add("trace")
    if folders := os.environ.get("PYTHONPATH"):  # the tests run jaxrig from other folders
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))
    words, output = arguments.overrides, arguments.output
    env = subprocess.run([*JAXRIG, "env", "--json", *words], stdout=subprocess.PIPE)
    if env.returncode:
        sys.exit(env.returncode)
    gpus = json.loads(env.stdout)["gpus"]
    if not gpus and "gpu=cpu" not in words:
        parser.error("there is no NVIDIA GPU here; gpu=cpu rehearses the report on the CPU")
    try:
        parent = paths.writable_dir(output.parent, "--output")
    except UsageError as error:
        parser.error(str(error))
    if output.is_dir():
        parser.error(f"--output names the folder {output}; name a file")
    folder = tempfile.mkdtemp(prefix=f"{output.stem}-{time.strftime('%Y%m%d-%H%M%S')}-", dir=parent)
    setup = Setup(words, gpus, Path(folder), arguments.python, arguments.peer_setup)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = [name for name, known in PARTS.items() if name in asked or known.goes_with in asked]
    well = measure(setup, names, arguments.seconds, output)
    print(f"Measured on {'GPU' if gpus else 'CPU'}: {output}")
    sys.exit(not well)


if __name__ == "__main__":
    main()
