from dataclasses import replace

import pytest

from jaxrig.data import corpus
from support import config_of


@pytest.fixture(scope="session")
def configure():
    """`configure(path, train={...}, field=...)`: Hydra takes longer than most of these tests."""
    base = config_of("train.seq_len=4", "model.vocab=512")

    def configure(path, train=(), model=(), **data):
        data = {k: v if isinstance(v, float | bool | dict) else str(v) for k, v in data.items()}
        return replace(
            base,
            data=replace(base.data, path=path and str(path), **data),
            train=replace(base.train, **dict(train)),
            model=replace(base.model, **dict(model)),
        )

    return configure


@pytest.fixture
def tokens_of(configure):
    """All tokens, in order, after the launcher's checks."""

    def tokens_of(path, **settings):
        config = configure(path, **settings)
        corpus.prepare(config)
        stream = corpus.open_corpus(config).stream
        return stream.read(0, stream.tokens).tolist()

    return tokens_of
