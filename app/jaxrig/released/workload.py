"""`jaxrig.workload`, which held the model and the data too."""

import fcntl
import os
from pathlib import Path

from jaxrig.config.model import ModelConfig
from jaxrig.folders import LOCK
from jaxrig.workload.checkpoint_folder import check_unlocked

MODULES = {
    "ceilings": "jaxrig.bench.ceilings",
    "cpu_kernels": "jaxrig.llama.cpu_kernels",
    "data": "jaxrig.data.corpus",
    "describe": "jaxrig.job.describe",
    "export": "jaxrig.llama.export",
    "forward": "jaxrig.llama.forward",
    "model": "jaxrig.llama.layers",
    "preflight": "jaxrig.job.preflight",
    "sharding": "jaxrig.llama.sharding",
}
NAMES = {
    "checkpoint_folder": {"lock": f"{__name__}:lock"},
    "export": {
        "EXPORT_FORMAT": "jaxrig.llama.export_folder:EXPORT_FORMAT",
        "RECORD": "jaxrig.llama.export_folder:RECORD",
    },
    "model": {
        "Block": "jaxrig.released.layers:Block",
        "Head": "jaxrig.released.layers:Head",
        "NORM_EPSILON": f"{__name__}:NORM_EPSILON",
    },
    "preflight": {
        "CHECKPOINT_FORMAT": "jaxrig.workload.checkpoint_folder:CHECKPOINT_FORMAT",
        "MANIFEST": "jaxrig.workload.checkpoint_folder:MANIFEST",
        "check_manifest": "jaxrig.workload.checkpoint_folder:check_manifest",
    },
    "programs": {
        "FOLDER_VARIABLE": "jaxrig.paths:PROGRAMS_VARIABLE",
        "STEP_TEXT": "jaxrig.paths:STEP_TEXT",
    },
    "protocol": {"jit_step": "jaxrig.released.layers:jit_step"},
    "sharding": {"wide": "jaxrig.llama.sharding:split_axes"},
}
NORM_EPSILON = ModelConfig.norm_epsilon


def lock(folder: Path) -> int:
    """Its caller lets go by closing the descriptor."""
    check_unlocked(folder)
    descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor
