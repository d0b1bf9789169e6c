"""The tokens whose rows LoRA trains too, since no adapter could learn them. Needs no JAX.

A base model's vocabulary often has the tokens of a chat template, which pretraining never saw.
Their rows in the embedding and the head are then nearly equal, and tokens with equal rows have
equal chances, whatever the layers learn. One of them ends each answer, so the model never stops.

Other rows stay frozen, so that a chat model's adapter is a plain one, which every server loads.
"""

from dataclasses import replace

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import corpus
from jaxrig.llama import config_json, pretrained
from jaxrig.llama.config import EMBEDDING, HEAD
from jaxrig.llama.pretrained import Weights
from jaxrig.util.errors import say, warn

# Of a row's usual distance to the others. SmolLM2-135M's two turn tokens are at 0.02 from their
# nearest rows, and at 0.13 or more in its chat model. Words are at about 0.7.
_NEAR = 0.1
_ROWS_AT_ONCE = 4096
_MOST_SHOWN = 8


def _look_untrained(weights: Weights, table: str, tokens: list[int]) -> set[int]:
    """Those whose row is nearly another's, or zero, or the mean, as new rows are often made."""
    vocab = weights.model.vocab

    def read(first: int, count: int) -> np.ndarray:
        return weights.read(table, (slice(first, min(first + count, vocab)),)).astype(np.float32)

    ids, own = np.array(tokens), np.concatenate([read(token, 1) for token in tokens])
    to_zero = np.square(own).sum(axis=1)  # all distances are squared
    nearest, usual, mean = to_zero, np.zeros(len(own)), np.zeros(own.shape[1])
    for first in range(0, vocab, _ROWS_AT_ONCE):
        rows = read(first, _ROWS_AT_ONCE)
        distances = to_zero[:, None] - 2 * own @ rows.T + np.square(rows).sum(axis=1)
        usual += distances.sum(axis=1) / vocab
        mean += rows.sum(axis=0) / vocab
        distances[ids[:, None] == first + np.arange(len(rows))] = np.inf
        nearest = np.minimum(nearest, distances.min(axis=1))
    nearest = np.minimum(nearest, np.square(own - mean).sum(axis=1))
    return set(ids[nearest < _NEAR**2 * usual].tolist())


def _new_ends(weights: Weights, ends: set[int]) -> set[int]:
    """Those that the model was not taught to stop at. A random row looks like any other."""
    stops: set[int] = set()
    for path in pretrained.source_files(weights.model):
        stops.update(config_json.stops(config_json.read_json(path)))
    return ends - stops if stops else set()


def _found(weights: Weights, training: corpus.Corpus) -> list[int]:
    if not isinstance(training, corpus.Training):
        return []
    used, found = set(training.stream.end_tokens()), set()
    if isinstance(training, corpus.Conversations):
        added = set(training.stream.stored["added_tokens"])
        used, found = used | added, _new_ends(weights, used & added)
    tokens = sorted(token for token in used if token < weights.model.vocab)
    if tokens:
        for table in [EMBEDDING] if weights.model.tied else [EMBEDDING, HEAD]:
            found |= _look_untrained(weights, table, tokens)
    return [token for token in tokens if token in found]


def _listed(tokens: list[int]) -> str:
    more = f" and {len(tokens) - _MOST_SHOWN:,} more" if len(tokens) > _MOST_SHOWN else ""
    return ", ".join(map(str, tokens[:_MOST_SHOWN])) + more


def with_tokens(config: Config, weights: Weights | None, training: corpus.Corpus) -> Config:
    """The config with lora.tokens. A resumed run has its own by now, and cannot gain any."""
    lora = config.lora
    if lora.rank is None or weights is None or "lora.tokens" in config.given:
        return config
    tokens = _found(weights, training)
    if lora.tokens is None:
        if tokens:
            say(f"LoRA also trains the rows of tokens that the model never saw: {_listed(tokens)}")
        return replace(config, lora=replace(lora, tokens=tuple(tokens)))
    if frozen := [token for token in tokens if token not in lora.tokens]:
        warn(
            f"this run began without the rows of tokens that the model never saw "
            f"({_listed(frozen)}), so it may not learn to stop; a new checkpoint.dir trains them"
        )
    return config
