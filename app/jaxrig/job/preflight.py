"""What the launcher can check of the data and the checkpoint folder before any rank starts."""

from typing import Any

from jaxrig import paths
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.job.describe import workload_sizing
from jaxrig.workload import checkpoint_folder


def identity(config: Config, sizing: Sizing | None = None) -> dict[str, Any]:
    return checkpoint_folder.identity(config, sizing or workload_sizing(config))


def check(config: Config, sizing: Sizing | None = None) -> None:
    sizing = sizing or workload_sizing(config)
    if config.checkpoint.dir is not None:
        folder = paths.writable_dir(config.checkpoint.dir, "checkpoint.dir")
        checkpoint_folder.check_unlocked(folder)
        checkpoint_folder.check_manifest(folder, identity(config, sizing))
    sizing.prepare(config)
