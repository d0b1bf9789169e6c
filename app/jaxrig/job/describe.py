"""Find the `Sizing` of what a job runs, without importing JAX into the launcher.

A user's workload imports JAX, so a child process (`workload.inspector`) looks at it. That takes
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

from jaxrig.config import secrets
from jaxrig.config.overrides import Overrides, value_of, without_baked
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Memory, Sizing
from jaxrig.llama.choices import keeping
from jaxrig.llama.sizing import LlamaSizing
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, last_error


class _Unsized(Sizing):
    def choose(self, config: Config, device: Memory) -> Config:
        """A workload may read the model's keys without being that model, so none stays `auto`."""
        chosen = LlamaSizing().choose(config, device)
        if config.model.keep is None and chosen.model.keep is not None:  # it may know only `remat`
            chosen = keeping(chosen, ("attention",) if "attention" in chosen.model.keep else ())
        return replace(chosen, model=replace(chosen.model, unroll=1))


class CustomSizing(_Unsized):
    """Of a user's Workload that names no `sizing`."""

    def notes(self, config: Config) -> list[str]:
        asked = {
            "train.accumulate": config.train.accumulate > 1,
            "precision.matmul": config.precision.matmul is not None,
            "model.pretrained": config.model.pretrained is not None,
            "train.epochs": config.train.epochs is not None,
            "parallel.cp": (config.parallel.cp or 1) > 1,
            "lora.rank": config.lora.rank is not None,
        }
        return [
            f"{key} does nothing unless {self.name(config)} reads config.{key} itself"
            for key in asked
            if asked[key]
        ]

    def layer_parameters(self, config: Config) -> int | None:
        answer = _inspect(config, build=True)
        if "error" in answer:
            raise UsageError(
                f"cannot build {self.name(config)}: {answer['error']}",
                remedy="fix the workload, or give its layer size as xla.layer_parameters",
            )
        return answer["layer_parameters"]


class ScriptSizing(_Unsized):
    """A script tells nothing, but the user may say with `model=` which model it resembles."""

    kind = "script"

    def __init__(self, resembles_model: bool = False) -> None:
        self.resembles_model = resembles_model

    def name(self, config: Config) -> str:
        return config.model.name

    def layer_parameters(self, config: Config) -> int | None:
        return config.model.layer_parameters if self.resembles_model else None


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


def workload_sizing(config: Config) -> Sizing:
    if config.builtin:  # known without asking
        return LlamaSizing()
    name = _named_sizing(config)
    if name is None:
        return CustomSizing()
    sys.path.append(os.getcwd())  # where a user's own Sizing is
    try:
        return pkgutil.resolve_name(name)()
    finally:
        sys.path.pop()


def describe(config: Config, overrides: Overrides, script: bool) -> Sizing:
    if script:
        return ScriptSizing(resembles_model=value_of(overrides, "model") is not None)
    return workload_sizing(config)
