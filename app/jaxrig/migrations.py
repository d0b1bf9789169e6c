"""What earlier releases stored, as today's records. No other module knows their formats.

The releases are named by their commits: dba54bb, 0304564 and 8cd414a. tests/released/ has files of
each. What a release did not record comes out as UNKNOWN, or is left out of `Step.settings`.
"""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jaxrig.util.errors import UsageError
from jaxrig.util.versions import UPGRADE

UNKNOWN = "unknown"
SOURCE = "jaxrig.source"
INPUTS_FORMAT = 3
_RUN_ID_CHARACTERS = 32


@dataclass(frozen=True, kw_only=True)
class Step:
    """What a checkpoint has beside its state."""

    number: int
    position: Any  # in the data, as the workload counts it
    data_identity: dict[str, Any]
    inputs: dict[str, Any]  # the workload's `fix_inputs()`
    source: str | None  # the folder of the files that the model came with
    settings: dict[str, Any]  # the run's data.* and train.* keys
    working_folder: str  # where the paths among those start
    checksums: dict[str, int]


def _settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Up to 8cd414a, only the data's identity told of them."""
    told = stored.get("data_identity", {})
    settings = {key: told[key] for key in ("train.seed", "train.seq_len") if key in told}
    if told.get("data.synthetic"):
        settings |= {"data.synthetic": True, "data.path": None}
    return settings | {"data.order": stored.get("order", "strided"), "data.split": "end"}


def step(number: int, stored: dict[str, Any]) -> Step:
    return Step(
        number=number,
        position=stored.get("position"),
        data_identity=stored.get("data_identity", {}),
        inputs=stored.get("inputs") or {},
        source=stored.get("source", SOURCE),
        settings=stored.get("settings") or _settings(stored),
        working_folder=stored.get("working_folder", os.getcwd()),
        checksums=stored.get("checksums", {}),
    )


def lineage(step: Step) -> dict[str, Any]:
    """The built-in model's record of its inputs (llama/inputs.py), with all of its keys."""
    inputs, data, trained = step.inputs, step.data_identity, {}
    if inputs.get("format", INPUTS_FORMAT) > INPUTS_FORMAT:
        raise UsageError(
            f"the checkpoint records its inputs in format {inputs['format']}, and this jaxrig "
            f"reads {INPUTS_FORMAT}",
            remedy=UPGRADE,
        )
    counted = re.match(r"(\d+) tokens", str(data.get("data.path")))
    if counted and not inputs:  # 0304564 trained on all whole windows but the last few
        seq_len, share = data["train.seq_len"], data["data.held_out"]
        windows = (int(counted[1]) - 1) // seq_len
        held_out = max(1, int(share * windows)) if share else 0
        trained[data["data.path"]] = (windows - held_out) * seq_len
    before_8cd414a: dict[str, Any] = {
        "base": UNKNOWN,
        "base_name": None,
        "base_folder": None,
        "data": data,
        "validation": None,
        "trained": trained,
        "end_tokens": [],
        "context": data.get("train.seq_len"),
    }
    return before_8cd414a | {"lora_tokens": []} | inputs  # up to format 2, LoRA trained no rows


def architecture(stored: dict[str, Any]) -> dict[str, Any]:
    """dba54bb's model had none of these choices, so its checkpoints do not name them."""
    then = {
        "head_dim": None,
        "tied": False,
        "norm_epsilon": 1e-5,
        "rope_scaling": None,
        "qkv_bias": False,
        "qk_norm": False,
        "window": None,
    }
    return then | stored


def run_id(manifest: dict[str, Any], marks: list[dict[str, Any]]) -> str:
    """Up to 8cd414a a run had none. `marks` are its newest step's records, which hold the
    nanosecond of its save."""
    if "run" in manifest:
        return str(manifest["run"])
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:_RUN_ID_CHARACTERS]


def ran_on_the_default_text(checkpoints: str, run_dir: str | None) -> bool:
    """For steps that do not name their data, by the config.yaml of the runs that saved them."""
    files = [*Path("outputs").glob("*/config.yaml"), Path(run_dir or "", "config.yaml")]
    own_data = []
    for file in files:
        try:
            run = yaml.safe_load(file.read_bytes())
            if os.path.abspath(run["checkpoint"]["dir"]) == os.path.abspath(checkpoints):
                own_data.append(run["data"]["path"] or run["data"]["synthetic"])
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            continue
    return bool(own_data) and not any(own_data)


def ran_a_script(summary: dict[str, Any]) -> bool:
    """dba54bb did not record the script. But only a script finishes with no step."""
    return summary.get("status") == "finished" and summary.get("last_step") is None


def run_config(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's config.yaml. Those before 8cd414a have no rewrites."""
    return stored | {"rewrite": {"bf16": False, "flash": False} | stored.get("rewrite", {})}
