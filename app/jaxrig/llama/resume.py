"""A resumed run goes on with its own data and schedule, whatever its command leaves out.

Each step records its run's settings. A resume takes those below that its user has not given.
Without that, `jaxrig run checkpoint.dir=...` would train the run's weights on the default text, and
then remove the checkpoints that were good.
"""

import glob
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxrig import migrations
from jaxrig.config.schema import Config
from jaxrig.data import data_sets
from jaxrig.migrations import Step
from jaxrig.util.errors import UsageError

_FILES = ("data.path", "data.validation", "data.tokenizer", "data.chat_template")
_OF_THE_RUN = (
    *("data.order", "data.split", "data.date", "data.tokenizer", "train.seed", "train.seq_len"),
    *("train.learning_rate", "train.warmup_steps", "train.decay_steps"),
    *("train.weight_decay", "train.clip_norm", "train.eval_every"),
)
_OF_ITS_DATA = (
    *("data.path", "data.validation", "data.chat_template", "data.synthetic", "data.dtype"),
    *("data.held_out", "data.loss", "data.isolate", "data.most_left_out"),
)
# Each of these is taken whole or not at all, since its keys overrule one another.
FIELDS = ("data.field", "data.columns")
LENGTH = ("train.steps", "train.epochs")
BATCH = ("train.batch_per_device", "train.accumulate", "train.global_batch")


def is_given(config: Config, *keys: str) -> bool:
    """Also by a part, as data.columns is by data.columns.prompt."""
    return any(f"{given}.".startswith(f"{key}.") for given in config.given for key in keys)


def _from_here(name: str, folder: str) -> str:
    """A path that was typed in another working folder. A hub's id stays as it is."""
    if folder == os.getcwd():
        return name
    if os.path.exists(os.path.join(folder, name)):
        return os.path.join(folder, name)
    pattern = os.path.join(glob.escape(folder), name)
    return pattern if glob.glob(pattern, recursive=True) else name


def _settings(step: Step) -> dict[str, Any]:
    settings = dict(step.settings)
    for key in filter(settings.get, _FILES):
        settings[key] = _from_here(settings[key], step.working_folder)
    if settings.get("train.global_batch"):  # which sets it anew, for other devices
        settings["train.accumulate"] = 1
    return settings


def _names_data(config: Config) -> bool:
    return config.data.synthetic or config.data.path is not None or is_given(config, "data.path")


def has_its_data(config: Config, step: Step) -> bool:
    """Whether the resume names the data that the step had, or one of the two names none."""
    then = _settings(step)
    if not _names_data(config) or "data.path" not in then:
        return True
    if data_sets.is_pin_of(then["data.path"], config.data.path):
        return True
    paths = {
        name and Path(name).expanduser().absolute()
        for name in (config.data.path, then["data.path"])
    }
    return len(paths) == 1 and config.data.synthetic == then["data.synthetic"]


def resumed(config: Config, step: Step) -> Config:
    """The config with what the step recorded, for each key that was not given."""
    then = _settings(step)
    split = then["data.split"] or "content"
    if config.data.split not in (None, split):
        raise UsageError(
            f"the run in {config.checkpoint.dir} has data.split={split}, and another would hold "
            "out what it has trained on",
            remedy="leave data.split out, or set checkpoint.dir to a new folder",
        )
    keys = [*_OF_THE_RUN]
    if not is_given(config, *BATCH):
        keys += BATCH
    if has_its_data(config, step):
        keys += _OF_ITS_DATA
        if not is_given(config, *FIELDS):
            keys += FIELDS
        if not is_given(config, *LENGTH):
            keys += LENGTH
    taken: dict[str, dict[str, Any]] = {"data": {}, "train": {}}
    for key in keys:
        if key in then and key not in config.given:
            section, name = key.split(".")
            taken[section][name] = then[key]
    for name in ("path", "validation"):  # the hub's data set may have moved on since
        if data_sets.is_pin_of(then.get(f"data.{name}"), getattr(config.data, name)):
            taken["data"][name] = then[f"data.{name}"]
    return replace(
        config,
        data=replace(config.data, **taken["data"]),
        train=replace(config.train, **taken["train"]),
    )


def refuse_other_text(config: Config, step: Step, digest: str | None) -> None:
    """Where a step does not name its data. `digest` is of the data that would be read."""
    if _names_data(config) or "data.path" in step.settings:
        return
    if step.data_identity.get("data.path") == digest:
        return
    if not migrations.ran_on_the_default_text(str(config.checkpoint.dir), config.run_dir):
        raise UsageError(
            f"step {step.number} in {config.checkpoint.dir} does not name its data, and data.path "
            "is not set",
            remedy="give the run's data.path again; data.path=null goes on with the default text",
        )
