"""The built-in model's inputs, opened once, and their record in each checkpoint. Needs no JAX.

A record tells of the whole life of its weights, so a resumed run's builds on the one before:

    format        3
    base          the digest of the pretrained weights that it began with; null, or UNKNOWN
    base_name     model.pretrained, as it was given
    base_folder   where that was
    data          what gives a position in the data its meaning, the tokenizer included
    validation    the digest of data.validation, or null
    trained       by the digest of each data.path so far, how far it was in use (`in_use`)
    end_tokens    the ids that were put at the ends of texts
    context       the longest train.seq_len
    lora_tokens   the ids whose rows are trained beside the adapter
"""

import math
from pathlib import Path
from typing import Any

from jaxrig import migrations
from jaxrig.config import layout
from jaxrig.config.schema import Config
from jaxrig.data import corpus, templates
from jaxrig.data.tokenizer import TEMPLATES, tokenizer_files
from jaxrig.llama import config_json, pretrained, resume
from jaxrig.migrations import INPUTS_FORMAT, UNKNOWN
from jaxrig.train import checkpoint_folder
from jaxrig.util.errors import UsageError, say, warn

_BASE_KEYS = ("base", "base_name", "base_folder")
_NEW_RUN: dict[str, Any] = {
    **dict.fromkeys((*_BASE_KEYS, "validation", "context")),
    "data": {},
    "trained": {},
    "end_tokens": [],
}


def refuse_wrong_data(config: Config, training: corpus.Corpus) -> None:
    """A run that has begun on these very tokens goes on, whatever it leaves out."""
    step, now = checkpoint_folder.newest(config), corpus.identity(config, training)
    if step:
        resume.refuse_other_text(config, step, now["data.path"])
        if all(step.data_identity.get(key) == now[key] for key in ("data.path", "train.seq_len")):
            return
    if isinstance(training, corpus.Conversations):
        training.stream.refuse_if_many_are_left_out()


def _is_template(name: str) -> bool:
    return name in TEMPLATES or name.endswith(".jinja")


class Inputs:
    def __init__(self, config: Config) -> None:
        self.config, self._step = config, checkpoint_folder.newest(config)
        self._earlier = _NEW_RUN
        self._earlier_files: dict[str, Path] = {}
        if self._step:
            folder = Path(str(config.checkpoint.dir)).expanduser()
            self._earlier = migrations.lineage(self._step)
            self._earlier_files = checkpoint_folder.source_of(folder, self._step)
        self.training = corpus.open_corpus(config)
        self.validation = corpus.validation_of(config, self.training, self._earlier["trained"])
        self.identity = corpus.identity(config, self.training)
        self.weights = pretrained.Weights(config.model) if config.model.pretrained else None

    def _refuse_base(self, began_with: str) -> UsageError:
        return UsageError(
            f"the run in {self.config.checkpoint.dir} began with {began_with}, and "
            f"model.pretrained={self.config.model.pretrained} is another model",
            remedy="set checkpoint.dir to a new folder, or resume with the same model",
        )

    def _base(self) -> dict[str, Any]:
        earlier, came_with = self._earlier["base"], self._earlier_files.get(config_json.CONFIG)
        if earlier == UNKNOWN and came_with is None:
            earlier = None
        if self.weights is None:
            if self.config.lora.rank and earlier:
                raise self._refuse_base(self._earlier["base_name"])
            return {key: self._earlier[key] for key in _BASE_KEYS} | {"base": earlier}
        digest = self.weights.digest()
        if self._step and earlier is None:
            raise self._refuse_base("random weights")
        if earlier == UNKNOWN and came_with:  # its config.json is all that tells
            if came_with.read_bytes() != (self.weights.folder / config_json.CONFIG).read_bytes():
                raise self._refuse_base(f"the model of {came_with}")
        elif self._step and earlier != digest:
            raise self._refuse_base(f"the weights that {self._earlier['base_name']} had then")
        name = self.config.model.pretrained
        return {"base": digest, "base_name": name, "base_folder": str(self.weights.folder)}

    def record(self) -> dict[str, Any]:
        trained, ends = dict(self._earlier["trained"]), []
        if isinstance(self.training, corpus.Training):
            digest, ends = self.identity["data.path"], self.training.stream.end_tokens()
            trained[digest] = max(trained.get(digest, 0), self.training.in_use)
        then = self._earlier["data"].get("data.tokenizer")
        ids_mean_the_same = then is None or self.identity["data.tokenizer"] in (then, None)
        if ids_mean_the_same:
            ends = sorted({*ends, *self._earlier["end_tokens"]})
        scored = self.validation.stream if self.config.data.validation and self.validation else None
        return {
            "format": INPUTS_FORMAT,
            **self._base(),
            "data": self.identity,
            "validation": scored and scored.digest(),
            "trained": trained,
            "end_tokens": ends,
            "context": max(self.config.train.seq_len, self._earlier["context"] or 0),
            "lora_tokens": list(self.config.lora.tokens or ()),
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
            tokenizer |= templates.more_files(config)
        if config.data.chat_template:  # the model learns this one, so its export must have it
            tokenizer = {name: path for name, path in tokenizer.items() if not _is_template(name)}
            tokenizer[TEMPLATES[0]] = Path(config.data.chat_template).expanduser()
        return model | tokenizer

    def length(self) -> tuple[int, float | None]:
        """The run's last step, and its passes over the data by then.

        A resumed run counts its epochs from its place in this data.
        """
        train, done, read = self.config.train, 0, 0
        if not isinstance(self.training, corpus.Training):
            if train.epochs:
                raise UsageError("data.synthetic has no epochs", remedy="set train.steps")
            return train.steps, None
        if self._step:
            done, then = self._step.number, self._step.data_identity
            if all(then.get(key, now) == now for key, now in self.identity.items()):
                read = self._step.position or 0
        rows, epoch = layout.global_rows(self.config), self.training.windows
        steps = train.steps
        if train.epochs:
            steps = done + max(math.ceil((train.epochs * epoch - read) / rows), 0)
        return steps, (read + (steps - done) * rows) / epoch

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
        is_new = record["validation"] != self._earlier["validation"]
        if self._step and self._step.settings.get("train.learning_rate") == 0:
            is_new = True  # that run only scored, and so was not asked
        if is_new and self.config.train.learning_rate and self._scores_what_it_trains_on(record):
            raise UsageError(
                f"data.validation={self.config.data.validation} is also trained on, so its loss "
                "would be too low",
                remedy="give it other files, or leave it out and hold out a part of data.path",
            )
        if not self._step:
            return
        if self.weights is not None and self._earlier["base"] == UNKNOWN:
            say(
                f"note: step {self._step.number} does not record its pretrained weights, and "
                f"model.pretrained={self.config.model.pretrained} is taken to be the same"
            )
        if self.validation and self._earlier["data"].get("data.path") != self.identity["data.path"]:
            warn(
                "earlier steps had other data: if it held the validation text, val_loss is too low"
            )
