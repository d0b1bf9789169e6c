"""Compile in a child process: XLA reads its flags once, and may abort."""

import contextlib
import ctypes
import itertools
import json
import math
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped, unused-ignore]

from jaxrig.config.schema import Config
from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import Shape
from jaxrig.plan.rates import Ceilings
from jaxrig.rank.spec import RankSpec
from jaxrig.rewrite.settings import Settings
from jaxrig.util import units
from jaxrig.util.errors import UsageError, last_error, of_signal

_PR_SET_PDEATHSIG = 1
_CGROUP_FILES = (  # (limit, use), in versions 2 and 1
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def free_bytes() -> int:
    """What this host, or the container that this runs in, can still give."""
    free = psutil.virtual_memory().available
    for names in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # "max" is no number
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            free = min(free, max(limit - used, limit // 2))  # much of the use is the page cache
    return free


def _descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def resident_bytes(pid: int, with_descendants: bool = False) -> int:
    """Forked workers share their parent's pages, so of each only its own are counted."""
    total = 0
    with contextlib.suppress(psutil.Error):
        total = psutil.Process(pid).memory_info().rss
    for process in _descendants(pid) if with_descendants else ():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def end_descendants(pid: int) -> None:
    for process in _descendants(pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


_SHARE_OF_FREE_MEMORY = 0.8
_LOOK_SECONDS = 0.05  # a script fills about 100 MiB in this time
_LOOKS_PER_CENSUS = 10  # finding a script's own children takes a pass over all processes
stopping = threading.Event()  # signals reach only the main thread, and this tells the others


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    shape: Shape
    gpu: GpuModel | None  # None: for CPU devices
    compile: bool = True
    dump: Path | None = None  # where to keep the program's text
    ceilings: Ceilings | None = None
    rank: RankSpec | None = None  # to plan a script: its words, and which settings it may change
    rewrite: Settings | None = None
    built_in: bool = False  # the model, which `rewrite=` does not serve


def _host_limit(request: Request) -> float:
    if request.rank is None:
        return math.inf
    if request.config.target.host_gib is None:
        return _SHARE_OF_FREE_MEMORY * free_bytes()
    return request.config.target.host_gib * 2**30


def _wait(child: "subprocess.Popen[bytes]", limit: float) -> int:
    """The most memory that it was seen to hold. Over the limit, it is left running."""
    peak = 0
    for look in itertools.count():
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_LOOK_SECONDS)
            break
        if stopping.is_set():
            raise KeyboardInterrupt
        census = limit < math.inf and look % _LOOKS_PER_CENSUS == 0
        peak = max(peak, resident_bytes(child.pid, with_descendants=census))
        if peak > limit:
            break
    return peak


def _run(request: Request, environ: Mapping[str, str], folder: Path) -> dict[str, Any]:
    result, log_path = folder / "result.json", folder / "log"
    result.with_suffix(".request").write_bytes(pickle.dumps(request))
    worker = "jaxrig.plan.script_worker" if request.rank else "jaxrig.plan.worker"
    fixed = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "JAXRIG_PLAN": "1"}
    limit = _host_limit(request)
    with log_path.open("wb") as output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", worker, str(result)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**environ, **fixed},
        )
    try:
        peak = _wait(child, limit)
    finally:
        if child.poll() is None:
            end_descendants(child.pid)
            child.kill()
        code = child.wait()
    log = log_path.read_text(errors="replace")
    seen = {"log": log, "host_peak_bytes": peak}
    if result.exists():
        return json.loads(result.read_text()) | seen
    if peak > limit:
        return seen | {
            "error": f"the script was stopped at {units.size(peak)} of host memory, over the limit "
            f"of {units.size(limit)}",
            "remedy": "make the state with JAX and not with NumPy, load less data before the first "
            "step, or raise target.host_gib",
        }
    who = "the script or the compiler" if request.rank else "the compiler"
    return seen | {
        "error": f"{who} {of_signal(-code) if code < 0 else 'failed'}: {last_error(log)}"
    }


def ask(request: Request, environ: Mapping[str, str]) -> dict[str, Any]:
    """The worker's answer, or `error`. Either comes with the worker's `log`."""
    with tempfile.TemporaryDirectory() as folder:
        answer = _run(request, environ, Path(folder))
    if "refused" in answer:
        raise UsageError(answer["refused"], **answer["details"])
    rematerialized = len(re.findall("Involuntary full rematerialization", answer["log"]))
    return answer | {"involuntary_rematerializations": rematerialized}
