"""The built-in model's inputs, opened once, and their record in each checkpoint. Needs no JAX.

A record tells of the whole life of its weights, so a resumed run's builds on the one before:

    format        2
    base          the digest of the pretrained weights that the first run began with, or null
    base_name     model.pretrained, as it was given
    base_folder   where that was
    data          what gives a position in the data its meaning, the tokenizer included
    validation    the digest of data.validation, or null
    trained       by the digest of each data.path so far, how far it was in use (`in_use`)
    end_tokens    the ids that were put at the ends of texts
    context       the longest train.seq_len
    settings      the data and the schedule, for a resume (llama/resume.py)
    working_folder  where the paths among those start
"""

import math
import os
import re
from pathlib import Path
from typing import Any

from jaxrig.config import layout
from jaxrig.config.schema import Config
from jaxrig.data import corpus
from jaxrig.data.tokenizer import TEMPLATES, tokenizer_files
from jaxrig.llama import config_json, pretrained, resume
from jaxrig.train import checkpoint_folder
from jaxrig.util.errors import UsageError, say, warn

INPUTS_FORMAT = 2
_MANY_PASSES = 4.5
_BASE_KEYS = ("base", "base_name", "base_folder")


def recorded(step: dict[str, Any]) -> dict[str, Any]:
    """Of a step's record. One from before format 1 gives what it can, and has no `base`."""
    if inputs := step.get("inputs"):
        if inputs.get("format", INPUTS_FORMAT) > INPUTS_FORMAT:
            raise UsageError(
                f"the checkpoint records its inputs in format {inputs['format']}, and this jaxrig "
                f"reads {INPUTS_FORMAT}",
                remedy="upgrade jaxrig",
            )
        return inputs
    data, trained = step.get("data_identity", {}), {}
    if counted := re.match(r"(\d+) tokens", str(data.get("data.path"))):
        seq_len, share = data["train.seq_len"], data["data.held_out"]
        windows = (int(counted[1]) - 1) // seq_len
        held_out = max(1, int(share * windows)) if share else 0
        trained[data["data.path"]] = (windows - held_out) * seq_len
    return {"data": data, "trained": trained, "context": data.get("train.seq_len")}


def refuse_wrong_data(config: Config, training: corpus.Corpus) -> None:
    """A run that has begun on these very tokens goes on, whatever it leaves out."""
    step = checkpoint_folder.newest_record(config)
    identity = corpus.identity(config, training)
    if step:
        resume.refuse_other_text(config, step, identity["data.path"])
    then = step.get("data_identity", {})
    is_known = all(then.get(key) == identity[key] for key in ("data.path", "train.seq_len"))
    if isinstance(training, corpus.Conversations) and not is_known:
        training.stream.refuse_if_many_are_left_out()


class Inputs:
    def __init__(self, config: Config) -> None:
        self.config = config = checkpoint_folder.with_its_order(config)
        self._step = checkpoint_folder.newest_record(config)
        self._earlier = recorded(self._step)
        self._earlier_files: dict[str, Path] = {}
        if self._step:
            folder = Path(str(config.checkpoint.dir)).expanduser()
            self._earlier_files = checkpoint_folder.source_of(folder, self._step)
        self.training = corpus.open_corpus(config)
        self.validation = corpus.validation_of(config, self.training, self._trained_before)
        self.identity = corpus.identity(config, self.training)
        self.weights = pretrained.Weights(config.model) if config.model.pretrained else None

    @property
    def _trained_before(self) -> dict[str, int]:
        return self._earlier.get("trained", {})

    def _refuse_base(self, began_with: str) -> UsageError:
        return UsageError(
            f"the run in {self.config.checkpoint.dir} began with {began_with}, and "
            f"model.pretrained={self.config.model.pretrained} is another model",
            remedy="set checkpoint.dir to a new folder, or resume with the same model",
        )

    def _base(self) -> dict[str, Any]:
        if self.weights is None and self.config.lora.rank and self._earlier.get("base"):
            raise self._refuse_base(self._earlier["base_name"])
        if self.weights is None:
            known = "base" in self._earlier or config_json.CONFIG not in self._earlier_files
            return {key: self._earlier.get(key) for key in _BASE_KEYS} if known else {}
        name, digest = self.config.model.pretrained, self.weights.digest()
        if self._earlier.get("base", digest) is None:
            raise self._refuse_base("random weights")
        if self._earlier.get("base", digest) != digest:
            raise self._refuse_base(f"the weights that {self._earlier['base_name']} had then")
        if self._step and "base" not in self._earlier:  # its config.json is all that tells
            then = self._earlier_files.get(config_json.CONFIG)
            if then is None:
                raise self._refuse_base("random weights")
            if then.read_bytes() != (self.weights.folder / config_json.CONFIG).read_bytes():
                raise self._refuse_base(f"the model of {then}")
        return {"base": digest, "base_name": name, "base_folder": str(self.weights.folder)}

    def record(self) -> dict[str, Any]:
        trained, ends = dict(self._trained_before), []
        if isinstance(self.training, corpus.Training):
            digest, ends = self.identity["data.path"], self.training.stream.end_tokens()
            trained[digest] = max(trained.get(digest, 0), self.training.in_use)
        then = self._earlier.get("data", {}).get("data.tokenizer")
        ids_mean_the_same = then is None or self.identity["data.tokenizer"] in (then, None)
        if ids_mean_the_same:
            ends = sorted({*ends, *self._earlier.get("end_tokens", [])})
        scored = self.validation.stream if self.config.data.validation and self.validation else None
        return {
            "format": INPUTS_FORMAT,
            **self._base(),
            "data": self.identity,
            "validation": scored and scored.digest(),
            "trained": trained,
            "end_tokens": ends,
            "context": max(self.config.train.seq_len, self._earlier.get("context") or 0),
            "settings": resume.settings_of(self.config),
            "working_folder": os.getcwd(),
        }

    def source_files(self) -> dict[str, Path]:
        """A resume that names no model, or that reads token files, keeps the earlier run's."""
        earlier, config = self._earlier_files, self.config
        model = {name: path for name, path in earlier.items() if name in pretrained.DESCRIPTIONS}
        tokenizer = {name: path for name, path in earlier.items() if name not in model}
        if self.weights is not None:
            model = {path.name: path for path in pretrained.source_files(config.model)}
        tokenizes = self.identity["data.tokenizer"] is not None
        if tokenizes or config.data.tokenizer or not tokenizer:
            tokenizer = {path.name: path for path in tokenizer_files(config)}
        if config.data.chat_template:  # the model learns this one, so its export must have it
            tokenizer = {name: path for name, path in tokenizer.items() if name not in TEMPLATES}
            tokenizer[TEMPLATES[0]] = Path(config.data.chat_template).expanduser()
        return model | tokenizer

    def steps(self) -> int:
        """The run's last step. A resumed run counts its epochs from its place in this data."""
        train = self.config.train
        if not isinstance(self.training, corpus.Training):
            if train.epochs:
                raise UsageError("data.synthetic has no epochs", remedy="set train.steps")
            return train.steps
        rows, epoch = layout.microbatch_rows(self.config) * train.accumulate, self.training.windows
        done, then = self._step.get("step", 0), self._step.get("data_identity", {})
        same = all(then.get(key, now) == now for key, now in self.identity.items())
        read = (self._step.get("position") or 0) if same else 0
        if train.epochs:
            steps = done + max(math.ceil((train.epochs * epoch - read) / rows), 0)
            say(f"train.epochs={train.epochs:g}: {steps:,} steps of {rows:,} rows")
            return steps
        passes = (read + (train.steps - done) * rows) / epoch
        if passes > _MANY_PASSES and self.config.data.path is not None:
            say(
                f"note: {train.steps:,} steps pass over the data {passes:,.0f} times, so the model "
                "may learn it by heart; train.epochs sets the length by the data"
            )
        return train.steps

    def _scores_what_it_trains_on(self, record: dict[str, Any]) -> bool:
        if record["validation"] is None or not isinstance(self.training, corpus.Training):
            return False
        assert self.validation is not None
        scored, trained = (
            {path.resolve() for path in each.stream.found.kinds}
            for each in (self.validation, self.training)
        )
        return bool(scored & trained) or record["validation"] in record["trained"]

    def check(self) -> None:
        """In the launcher: refuse what a rank would, and say what a resume cannot know."""
        record = self.record()
        self.source_files()
        if self.weights is not None:
            self.weights.check_tied()
        is_new = record["validation"] != self._earlier.get("validation")
        if is_new and self._scores_what_it_trains_on(record):
            raise UsageError(
                f"data.validation={self.config.data.validation} is also trained on, so its loss "
                "would be too low",
                remedy="give it other files, or leave it out and hold out a part of data.path",
            )
        if not self._step:
            return
        if self.weights is not None and "base" not in self._earlier:
            say(
                f"note: step {self._step['step']} does not record its pretrained weights, and "
                f"model.pretrained={self.config.model.pretrained} is taken to be the same"
            )
        if self.validation is None:
            return
        if self._earlier.get("data", {}).get("data.path") != self.identity["data.path"]:
            warn(
                "earlier steps had other data: if it held the validation text, val_loss is too low"
            )
