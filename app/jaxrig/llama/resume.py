"""A resumed run goes on with its own data and schedule, whatever its command leaves out.

Each step records the settings below. A resume takes every one of them that its user has not given.
Without that, `jaxrig run checkpoint.dir=...` would train the run's weights on the default text, and
then remove the checkpoints that were good.
"""

import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from jaxrig.config.schema import Config
from jaxrig.util.errors import UsageError

_FILES = ("data.path", "data.validation", "data.tokenizer", "data.chat_template")
_OF_THE_RUN = (
    *("data.order", "data.split", "data.date", "train.seed", "train.seq_len"),
    *("train.learning_rate", "train.warmup_steps", "train.decay_steps"),
    *("train.weight_decay", "train.clip_norm", "train.eval_every"),
)
_OF_ITS_DATA = (
    *_FILES,
    *("data.synthetic", "data.dtype", "data.field", "data.held_out", "data.loss"),
    *("data.isolate", "data.most_left_out"),
)
# Each of these is taken whole or not at all, since its keys overrule one another.
LENGTH = ("train.steps", "train.epochs")
BATCH = ("train.batch_per_device", "train.accumulate", "train.global_batch")


def settings_of(config: Config) -> dict[str, Any]:
    """For a step's record."""
    settings = {}
    for key in (*_OF_THE_RUN, *_OF_ITS_DATA, *LENGTH, *BATCH):
        section, name = key.split(".")
        settings[key] = getattr(getattr(config, section), name)
    if config.train.global_batch is not None:  # which sets it anew, for other devices
        settings["train.accumulate"] = 1
    return settings


def is_given(config: Config, *keys: str) -> bool:
    return any(key in config.given for key in keys)


def _from_here(name: str | None, folder: str) -> str | None:
    """A path that was typed in another working folder. A hub's id stays as it is."""
    if name is None or folder == os.getcwd():
        return name
    if os.path.exists(os.path.join(folder, name)):
        return os.path.join(folder, name)
    pattern = os.path.join(glob.escape(folder), name)
    return pattern if glob.glob(pattern, recursive=True) else name


def _recorded_settings(step: dict[str, Any]) -> dict[str, Any]:
    inputs = step.get("inputs", {})
    if "settings" in inputs:
        settings = inputs["settings"]
        return settings | {
            key: _from_here(settings[key], inputs["working_folder"]) for key in _FILES
        }
    told = step.get("data_identity", {})  # all that the first three releases kept
    settings = {key: told[key] for key in ("train.seed", "train.seq_len") if key in told}
    if told.get("data.synthetic"):
        settings |= {"data.synthetic": True, "data.path": None}
    return settings | {"data.order": step.get("order", "strided"), "data.split": "end"}


def data_digest(step: dict[str, Any]) -> str | None:
    return step.get("data_identity", {}).get("data.path")


def _is_same_path(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return one == other
    return Path(one).expanduser().absolute() == Path(other).expanduser().absolute()


def has_its_data(config: Config, step: dict[str, Any]) -> bool:
    """Whether the resume names the data that the step had, or names none."""
    then, data = _recorded_settings(step), config.data
    if not (data.synthetic or is_given(config, "data.path")):
        return True
    if "data.path" not in then:
        return True
    return _is_same_path(data.path, then["data.path"]) and data.synthetic == then["data.synthetic"]


def resumed(config: Config, step: dict[str, Any]) -> Config:
    """The config with what the step recorded, for each key that was not given."""
    then = _recorded_settings(step)
    if config.data.split not in (None, then["data.split"]):
        raise UsageError(
            f"the run in {config.checkpoint.dir} has data.split={then['data.split']}, and another "
            "would hold out what it has trained on",
            remedy="leave data.split out, or set checkpoint.dir to a new folder",
        )
    keys = [*_OF_THE_RUN]
    if not is_given(config, *BATCH):
        keys += BATCH
    if has_its_data(config, step):
        keys += _OF_ITS_DATA
        if not is_given(config, *LENGTH):
            keys += LENGTH
    else:  # the ids must keep their meaning
        keys += ["data.tokenizer"]
    taken: dict[str, dict[str, Any]] = {"data": {}, "train": {}}
    for key in keys:
        if key in then and key not in config.given:
            section, name = key.split(".")
            taken[section][name] = then[key]
    return replace(
        config,
        data=replace(config.data, **taken["data"]),
        train=replace(config.train, **taken["train"]),
    )


def _only_ran_on_the_default_text(config: Config) -> bool:
    """By the config.yaml of the runs that saved to this folder, where they can be found."""
    files = [*Path("outputs").glob("*/config.yaml"), Path(config.run_dir or "", "config.yaml")]
    paths = set()
    for file in files:
        try:
            run = yaml.safe_load(file.read_bytes())
            if _is_same_path(run["checkpoint"]["dir"], config.checkpoint.dir):
                paths.add(run["data"]["path"] or run["data"]["synthetic"])
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            continue
    return paths == {False}


def refuse_other_text(config: Config, step: dict[str, Any], digest: str | None) -> None:
    """Where a step does not name its data. `digest` is of the data that would be read."""
    named = config.data.path is not None or config.data.synthetic or is_given(config, "data.path")
    if named or "data.path" in _recorded_settings(step):
        return
    if data_digest(step) == digest:
        return
    if _only_ran_on_the_default_text(config):
        return
    raise UsageError(
        f"step {step['step']} in {config.checkpoint.dir} does not name its data, and data.path is "
        "not set",
        remedy="give the run's data.path again; data.path=null goes on with the default text",
    )
