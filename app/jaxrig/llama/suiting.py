"""The length, the row, the batch and the warm-up that suit the data, where the user gave none.

A fine-tuning's data is often small. With the row and the batch of a large run it would be a step or
two, all inside the warm-up, and the model would learn nothing. Needs no JAX.
"""

import contextlib
import math
from dataclasses import replace
from datetime import date
from typing import Any

from jaxrig.config.schema import Config
from jaxrig.data import data_sets, files
from jaxrig.data.conversations import Chats
from jaxrig.data.records import DEFAULT_FIELD
from jaxrig.data.stream import Stream
from jaxrig.llama import resume
from jaxrig.llama.resume import BATCH, FIELDS, LENGTH, is_given
from jaxrig.migrations import Step
from jaxrig.train import checkpoint_folder
from jaxrig.util.errors import UsageError

_FEWEST_STEPS = 20
_WARMUP_SHARE = 0.1
_ROW_UNIT = 128  # cuDNN's masks need whole tiles, and every layout divides it
_LONGEST_ROW = 8192  # for a model with no context of its own
_MOST_BYTES_PER_TOKEN = 64  # so larger files surely have enough tokens, and need not be read


def _with_train(config: Config, **changes: Any) -> Config:
    return replace(config, train=replace(config.train, **changes))


def _whole_units(tokens: float) -> int:
    return math.ceil(tokens / _ROW_UNIT) * _ROW_UNIT


def _shortest_row(chats: Chats, limit: int) -> int:
    """That holds every conversation which `limit` does."""
    places = chats.lengths.astype(int) - 1
    return min(_whole_units(places[places <= limit].max(initial=1)), limit)


def _tokens(config: Config, enough: float) -> float:
    size = sum(path.stat().st_size for path in files.of_key(config.data, "data.path").kinds)
    if size > enough * _MOST_BYTES_PER_TOKEN:
        return enough
    return (Chats if config.data.conversations else Stream)(config).tokens


def _with_enough_steps(config: Config, devices: int, shortest_row: int) -> Config:
    """Fewer rows on each device, and then shorter ones."""
    train = config.train
    assert train.epochs is not None
    scale = _FEWEST_STEPS * devices / train.epochs
    room = _tokens(config, scale * train.batch_per_device * train.seq_len) / scale
    rows = min(train.batch_per_device, max(round(room / train.seq_len), 1))
    seq_len = min(train.seq_len, max(_whole_units(room), shortest_row))
    return _with_train(config, batch_per_device=rows, seq_len=seq_len)


def _with_row_and_batch(
    config: Config, devices: int, context: int | None, step: Step | None
) -> Config:
    shortest = _ROW_UNIT
    if is_given(config, "train.seq_len"):
        shortest = config.train.seq_len
    elif config.data.conversations:
        chats = Chats(config)
        if step and chats.digest() == step.data_identity.get("data.path"):
            return config
        shortest = _shortest_row(chats, context or max(config.train.seq_len, _LONGEST_ROW))
        config = _with_train(config, seq_len=max(config.train.seq_len, shortest))
    if config.train.epochs and not step and not is_given(config, *BATCH):
        config = _with_enough_steps(config, devices, shortest)
    return config


def _with_commits(config: Config) -> Config:
    path = data_sets.pinned(config.data.path, "data.path")
    validation = data_sets.pinned(config.data.validation, "data.validation")
    return replace(config, data=replace(config.data, path=path, validation=validation))


def _were_documents(config: Config, step: Step | None) -> bool:
    """A run that began on the `text` beside its conversations goes on with that."""
    if not step or step.settings.get("data.conversations") or is_given(config, *FIELDS):
        return False
    if config.data.loss == "answers" or config.data.chat_template:
        return False
    with contextlib.suppress(UsageError):
        return Stream(config).digest() == step.data_identity.get("data.path")
    return False


def _with_kind_of_data(config: Config, step: Step | None) -> Config:
    data = replace(config.data, conversations=files.are_conversations(config.data, "data.path"))
    if data.conversations and _were_documents(config, step):
        data = replace(data, conversations=False, field=DEFAULT_FIELD)
    if data.conversations and data.date is None and data.split != "end":
        data = replace(data, date=date.today().isoformat())
    return replace(config, data=data)


def suited(config: Config, devices: int, context: int | None) -> Config:
    """`context` is the pretrained model's. A resumed run keeps what it had."""
    step = checkpoint_folder.newest(config)
    has_length = is_given(config, *LENGTH) or (step and resume.has_its_data(config, step))
    if step:
        config = resume.resumed(config, step)
    elif context and not is_given(config, "train.seq_len"):
        config = _with_train(config, seq_len=min(config.train.seq_len, context))
    with contextlib.suppress(UsageError):  # as below
        config = _with_commits(config)
    if config.data.path is None:
        return config
    if config.model.pretrained and not has_length:
        config = _with_train(config, epochs=1.0)
    with contextlib.suppress(UsageError, OSError):  # `plan` may lack the data; `run` refuses later
        config = _with_kind_of_data(config, step)
        config = _with_row_and_batch(config, devices, context, step)
    return config


def with_length(config: Config, steps: int) -> Config:
    """A new run that takes its length from the data warms up for a small part of it."""
    warmup = config.train.warmup_steps
    is_new = checkpoint_folder.newest(config) is None
    if is_new and config.train.epochs and not is_given(config, "train.warmup_steps"):
        warmup = min(
            warmup, math.ceil(_WARMUP_SHARE * min(steps, config.train.decay_steps or steps))
        )
    return _with_train(config, steps=steps, warmup_steps=warmup)
