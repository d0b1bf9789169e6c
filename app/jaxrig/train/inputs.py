"""What a run trains on, asked once at its start. No save looks at the user's files again."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrig.config.schema import Config
from jaxrig.util.errors import UsageError

_PER_HOST = "folder"  # hosts may keep the same files in different places


@dataclass(frozen=True)
class Inputs:
    record: dict[str, Any] = field(default_factory=dict)
    data_identity: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


def _agree(record: dict[str, Any]) -> None:
    shared = {key: value for key, value in record.items() if not key.endswith(_PER_HOST)}
    own = [zlib.crc32(json.dumps(value, sort_keys=True).encode()) for value in shared.values()]
    by_rank = multihost_utils.process_allgather(np.array(own, np.uint32))
    differences = np.argwhere(by_rank != by_rank[0])
    if len(differences):
        rank, which = differences[0]
        raise UsageError(
            f"rank {rank} and rank 0 have different inputs: they disagree on {list(shared)[which]}",
            remedy="give every host the same model, tokenizer, data and checkpoint.dir",
        )


def fix(workload: Any, config: Config) -> Inputs:
    """All ranks must call it."""
    record = workload.fix_inputs() if hasattr(workload, "fix_inputs") else {}
    if record and jax.process_count() > 1:
        _agree(record)
    if config.checkpoint.dir is None:
        return Inputs(record)
    identity = workload.data_identity() if hasattr(workload, "data_identity") else {}
    files = workload.source_files() if hasattr(workload, "source_files") else {}
    return Inputs(record, identity, {name: Path(path).read_bytes() for name, path in files.items()})
