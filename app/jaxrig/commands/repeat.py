"""Say how a run from an earlier run's config.yaml will differ from it.

That file holds the config, but not what the user's environment added, nor the state of the
checkpoint folder. The environment.json beside it tells the first.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrig import migrations
from jaxrig.commands.invocation import Invocation
from jaxrig.config import secrets
from jaxrig.config.overrides import grid
from jaxrig.flags.parse import parse
from jaxrig.flags.variables import CHECKED
from jaxrig.job import files
from jaxrig.job.prepare import prepare
from jaxrig.job.site import survey
from jaxrig.util.errors import UsageError

_OF_THE_HOST = ("JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE")


def _settings(env: Mapping[str, str]) -> dict[str, str | None]:
    variables = {
        name: secrets.hide(name, value)
        for name, value in env.items()
        if name.startswith(CHECKED) and name not in ("XLA_FLAGS", *_OF_THE_HOST)
    }
    return parse(env.get("XLA_FLAGS", ""), "the earlier run").flags | variables


def _result(earlier_run: Path, name: str) -> dict[str, Any]:
    path = files.find(earlier_run, name)
    return json.loads(path.read_text(encoding="utf-8")) if path else {}


def differences(invocation: Invocation, earlier_run: Path) -> Iterator[str]:
    if not invocation.script and migrations.ran_a_script(_result(earlier_run, "summary.json")):
        raise UsageError(
            f"{earlier_run} is the run of a script, which its config.yaml does not name",
            remedy="give the script again, after two dashes",
        )
    overrides = grid(invocation.overrides)[0]
    job = prepare(survey(overrides), overrides, invocation.script)
    folder = job.config.checkpoint.dir
    if folder and "checkpoint.dir" not in job.config.typed and Path(folder).exists():
        yield f"this goes on from the checkpoints in {folder}; to start anew, set checkpoint.dir"
    if not (recorded := _result(earlier_run, "environment.json")):
        return
    before = _settings(recorded["env"])
    now = _settings(job.environment.values())
    changed = [
        f"{name} was {before.get(name, 'unset')} (now {now.get(name, 'unset')})"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if changed:
        yield f"in {earlier_run}, {', '.join(changed)}"
