"""Find the `Sizing` of what a job runs, without importing JAX into the launcher.

A user's workload imports JAX, so a child process (`train.inspector`) looks at it. That takes
seconds, so the answer is kept until one of the user's files that it imported changes.
"""

import contextlib
import hashlib
import json
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrig.config import layout, secrets
from jaxrig.config.layout import Devices
from jaxrig.config.overrides import without_baked
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Description, Sizing
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, last_error

_BUILT_IN = "jaxrig.llama.sizing:LlamaSizing"  # known without a look at its class
_WORKLOADS_ONLY = ("train", "data", "checkpoint", "workload", "export", "lora")
# These size the combine thresholds and choose rules, so they do reach XLA.
_FLAGS_ONLY = ("model", "precision", "parallel")
# What a `Sizing` could override before it had three methods.
_GONE = """name parameters layer_parameters misfit download complete with_cp choose choices facts
notes memory_notes ways_to_fit identity with_length""".split()  # noqa: SIM905


class CustomSizing(Sizing):
    """Of a user's Workload that names no `sizing`."""

    def describe(self, config: Config, memory_bytes: int | None = None) -> Description:
        name = config.workload["_target_"]
        asked = {
            "train.accumulate": config.train.accumulate > 1,
            "precision.matmul": config.precision.matmul is not None,
            "model.pretrained": config.model.pretrained is not None,
            "train.epochs": config.train.epochs is not None,
            "parallel.cp": config.parallel.cp != 1,
            "lora.rank": config.lora.rank is not None,
        }
        unused = (key for key in asked if asked[key])
        notes = (f"{key} does nothing unless {name} reads config.{key} itself" for key in unused)
        return Description(name=name, notes=tuple(notes))


class ScriptSizing(Sizing):
    """A script tells nothing, but the user may say with `model=` which model it resembles."""

    kind = "script"

    def settle(self, config: Config, devices: Devices) -> Config:
        """It has a batch of its own."""
        parallel = layout.fit(config, devices.count, devices.per_host, layout.splits_any_way)
        return replace(config, parallel=parallel)

    def describe(self, config: Config, memory_bytes: int | None = None) -> Description:
        def typed_under(sections: tuple[str, ...]) -> str:
            return ", ".join(key for key in config.typed if key.partition(".")[0] in sections)

        notes = []
        if keys := typed_under(_WORKLOADS_ONLY):
            notes.append(
                f"{keys}: no effect on a script, which takes its own arguments after its name"
            )
        if keys := typed_under(_FLAGS_ONLY):
            notes.append(
                f"{keys}: no effect on a script's own code; it only helps choose XLA's flags"
            )
        description = Description(name=config.model.name, notes=tuple(notes))
        if "model" in config.given:
            return replace(description, layer_parameters=config.model.layer_parameters)
        return description


def _inspect(config: Config, build: bool) -> dict[str, Any]:
    environ = without_baked(os.environ) | secrets.revealed(config.env)
    environ |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        child = subprocess.run(
            [sys.executable, "-P", "-m", "jaxrig.train.inspector", str(result)],
            input=pickle.dumps((config, build)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environ,
            check=False,
        )
        if not result.exists():
            return {"error": last_error(child.stdout.decode(errors="replace"))}
        return json.loads(result.read_text())


def _stamps(files: list[str]) -> list[list[int]]:
    return [[status.st_mtime_ns, status.st_size] for status in map(os.stat, files)]


def _named_sizing(config: Config) -> str | None:
    """As `module:Class`. None too where the import fails: the rank reports that in full."""
    where = [config.workload["_target_"], os.getcwd(), sys.executable, sys.path]
    kept = paths.cache_dir() / "workloads" / hashlib.sha256(repr(where).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError, ValueError, KeyError):
        answer = json.loads(kept.read_text())
        if answer["stamps"] == _stamps(answer["files"]):
            return answer["sizing"]
    answer = _inspect(config, build=False)
    if "error" in answer:
        return None
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        paths.write_json(kept, answer | {"stamps": _stamps(answer["files"])})
    return answer["sizing"]


def ask_layer_parameters(config: Config) -> int | None:
    """Of a user's workload, which is built for that."""
    answer = _inspect(config, build=True)
    if "error" in answer:
        raise UsageError(
            f"cannot build {config.workload['_target_']}: {answer['error']}",
            remedy="fix the workload, or give its layer size as xla.layer_parameters",
        )
    return answer["layer_parameters"]


def sizing_of(config: Config, script: bool) -> Sizing:
    if script:
        return ScriptSizing()
    name = _BUILT_IN if config.builtin else _named_sizing(config)
    if name is None:
        return CustomSizing()
    sys.path.append(os.getcwd())  # where a user's own Sizing is
    try:
        sizing = pkgutil.resolve_name(name)()
    finally:
        sys.path.pop()
    skipped = [method for method in _GONE if callable(getattr(sizing, method, None))]
    if skipped:
        raise UsageError(
            f"{name} has {', '.join(skipped)}, which jaxrig would not call",
            remedy="move that into settle, describe or prepare (docs/workloads.md)",
        )
    return sizing
