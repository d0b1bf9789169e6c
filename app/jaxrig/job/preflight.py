"""What the launcher settles and checks of the data and the checkpoints before any rank starts."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrig.cluster.peers import agree
from jaxrig.config import layout
from jaxrig.config.schema import Config
from jaxrig.job.ranks import fingerprint
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.train import checkpoint_folder
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say

_MANY_PASSES = 4.5
_DEFAULT_FOLDER = "checkpoints"
_SHARING_SECONDS = 10  # until a network file system shows another host's new file
_POLL_SECONDS = 0.2


def checked(job: Job) -> tuple[Job, dict[str, Any] | None]:
    """The job with the length that its data gives it, and `data` for summary.json."""
    config = job.config
    if config.checkpoint.dir is not None and not job.script:
        folder = paths.writable_dir(config.checkpoint.dir, "checkpoint.dir")
        checkpoint_folder.check_unlocked(folder)
        checkpoint_folder.check_manifest(folder, checkpoint_folder.identity(config, job.sizing))
    config, data = job.sizing.prepare(config)
    train, passes = config.train, (data or {}).get("passes")
    if passes and train.epochs:
        rows = layout.global_rows(config)
        say(f"train.epochs={train.epochs:g}: {train.steps:,} steps of {rows:,} rows")
    elif passes and passes > _MANY_PASSES and config.data.path is not None:
        say(
            f"note: {train.steps:,} steps pass over the data {passes:,.0f} times, so the model "
            "may learn it by heart; train.epochs sets the length by the data"
        )
    return replace(job, config=config), data


def _is_worth_saving(config: Config) -> bool:
    """All but the demonstration: our model, with random weights, on text that is not the user's."""
    if config.checkpoint.save is not None:
        return config.checkpoint.save
    return not config.builtin or bool(config.data.path or config.model.pretrained)


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SHARING_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return path.exists()


def _refuse_unshared(site: Site, name: str) -> None:
    """Each host would write its shards to its own disk, and no step could be loaded."""
    folder = paths.writable_dir(name, "checkpoint.dir")
    mark = folder / site.peers.first(f".jaxrig.{os.urandom(4).hex()}")
    if site.leads:
        mark.touch()
    try:
        seen = site.peers.exchange(_appears(mark))
    finally:
        if site.leads:
            mark.unlink()
    if not all(seen):
        raise UsageError(
            f"the job saves to {name}, which launcher {seen.index(False)} does not share with "
            "the first",
            remedy="set checkpoint.dir to a folder that all hosts share; "
            "checkpoint.save=false keeps nothing",
        )


def with_checkpoints(site: Site, job: Job, run_dir: Path) -> Job:
    """The job with the folder that it saves to, if it saves."""
    if site.cluster.launchers > 1:  # hosts that differ would not take the same turns below
        agree(site.peers, fingerprint(job, "run"))
    if job.script:
        return job
    config, folder = job.config, job.config.checkpoint.dir
    if folder is None and _is_worth_saving(config):
        # A run that is not told to resume begins anew, and leaves an earlier one's steps alone.
        folder = site.peers.first(str(paths.unused(run_dir / _DEFAULT_FOLDER)))
    if folder is not None and site.cluster.launchers > 1:
        _refuse_unshared(site, folder)
    return replace(job, config=replace(config, checkpoint=replace(config.checkpoint, dir=folder)))
