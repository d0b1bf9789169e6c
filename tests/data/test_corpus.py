import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.data.batch import shuffled
from jaxrig.data.corpus import (
    Rows,
    identity,
    open_corpus,
    prepare,
    validation_of,
)
from jaxrig.util.errors import UsageError
from support import ROOT
from support.tokenizer import write_tokenizer


def open_validation(config):
    return validation_of(config, open_corpus(config), {})


def epoch(corpus, number=0):
    return [corpus.sequence(number * corpus.windows + i).tolist() for i in range(corpus.windows)]


def windows(tokens):
    return sorted(list(tokens[i : i + 5]) for i in range(0, len(tokens) - 4, 4))


@pytest.fixture
def counting(tmp_path):
    """A hundred windows, in which each id is its position."""
    np.save(tmp_path / "ids.npy", np.arange(401))
    return tmp_path / "ids.npy"


@pytest.mark.parametrize(
    "text", ["one\r\ntwo\r\nthree\r\n", "日本語とрусский 🙂", "PKa values of acids"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_is_its_utf8_bytes_without_the_bom(tmp_path, tokens_of, encoding, text):
    (tmp_path / "my text [1].txt").write_bytes(text.encode(encoding))
    assert bytes(tokens_of(tmp_path / "my text [1].txt")) == text.encode()


def test_a_folder_is_one_stream_and_each_epoch_reads_all_of_it_in_a_new_order(tmp_path, configure):
    np.save(tmp_path / "a.npy", np.arange(102, dtype=">i4").reshape(2, -1))
    (tmp_path / "b.txt").write_bytes(b"")
    (tmp_path / "c.bin").write_bytes(np.arange(102, 250, dtype=np.uint16).tobytes())
    (tmp_path / ".DS_Store").write_bytes(b"\0\0")
    corpus, other = (open_corpus(configure(tmp_path, train={"seed": seed})) for seed in (0, 1))
    assert sorted(epoch(corpus)) == sorted(epoch(corpus, 1)) == windows([*range(250), 0, 1, 2])
    assert epoch(corpus) != epoch(corpus, 1) != epoch(other, 1)


@pytest.mark.parametrize("tokens", range(401, 406))
def test_every_token_is_trained_on_or_held_out_and_the_last_are_trained_on(
    tmp_path, configure, tokens
):
    np.save(tmp_path / "ids.npy", np.arange(tokens))
    config = configure(tmp_path / "ids.npy", held_out=0.1)
    trained, scored = (
        {token for row in epoch(rows) for token in row[1:]}
        for rows in (open_corpus(config), open_validation(config))
    )
    assert trained | scored >= set(range(1, tokens))
    assert len(scored) == 40
    assert not trained & scored


@given(count=st.integers(1, 300), seed=st.integers(0, 2**40), number=st.integers(0, 9))
def test_a_shuffle_is_a_permutation(count, seed, number):
    assert sorted(shuffled(i, count, seed, number) for i in range(count)) == list(range(count))


def test_neighbours_in_one_epoch_are_none_in_the_next():
    orders = [[shuffled(i, 1000, 0, number) for i in range(1000)] for number in range(40)]
    pairs = [pair for order in orders for pair in itertools.pairwise(order)]
    assert len(set(pairs)) > 0.97 * len(pairs)  # by chance, 0.98
    assert len(set(np.diff(orders[0]) % 1000)) > 550  # by chance, 632


def test_the_strided_order_is_that_of_the_first_release(counting, configure):
    corpus = open_corpus(configure(counting, order="strided"))
    assert [corpus.sequence(n)[0] for n in (0, 1, 2, 99, 100, 101)] == [252, 96, 340, 8, 352, 196]


def test_a_rank_checks_each_id_that_it_reads(counting, configure):
    corpus = open_corpus(configure(counting, model={"vocab": 400}))
    with pytest.raises(UsageError, match="token id 400 at position 400"):
        epoch(corpus)


def test_held_out_windows_are_never_trained_on_and_do_not_follow_the_seed(counting, configure):
    config, other = (configure(counting, train={"seed": seed}, held_out=0.1) for seed in (0, 1))
    assert sorted(epoch(open_corpus(config), 1)) == windows(range(361))
    assert sorted(epoch(open_validation(config))) == windows(range(360, 401))
    assert epoch(open_validation(config)) == epoch(open_validation(other))


@pytest.mark.parametrize(
    ("settings", "held_out"),
    [
        ({}, 0),
        ({"train": {"eval_every": 5}}, 1),
        ({"model": {"pretrained": "owner/name"}}, 1),
        ({"model": {"pretrained": "owner/name"}, "held_out": 0.0}, 0),
        ({"held_out": 0.001}, 1),
        ({"held_out": 0.2, "train": {"eval_every": 0}}, 0),
    ],
)
def test_when_a_share_is_held_out(counting, configure, settings, held_out):
    config = configure(counting, **settings)
    assert (open_validation(config) is not None) == bool(held_out)
    assert open_corpus(config).windows == 100 - held_out
    assert getattr(open_validation(config), "windows", 0) == held_out


def test_too_little_data_stops_only_a_run_that_asked_for_validation(tmp_path, configure, capsys):
    np.save(tmp_path / "ids.npy", np.arange(5))
    config = configure(tmp_path, model={"pretrained": "owner/name"})
    prepare(config)
    assert open_validation(config) is None
    assert "validation: none" in capsys.readouterr().err
    with pytest.raises(UsageError, match="only one sequence"):
        prepare(configure(tmp_path, train={"eval_every": 5}))


def test_a_validation_file_is_scored_and_not_trained_on(tmp_path, counting, configure):
    np.save(tmp_path / "more.npy", np.arange(450, 500))
    config = configure(tmp_path, validation=tmp_path / "more.npy", held_out=0.5)
    assert sorted(epoch(open_corpus(config))) == windows(range(401))
    assert sorted(epoch(open_validation(config))) == windows(range(450, 500))


def test_the_identity_follows_the_content_and_not_the_path(tmp_path, counting, configure):
    def changes(path, **settings):
        before, after = identity(configure(counting)), identity(configure(path, **settings))
        return {key for key in before if before[key] != after[key]}

    ids = np.arange(401, dtype=np.uint16)
    ids.tofile(tmp_path / "same.bin")
    assert changes(tmp_path / "same.bin") == set()
    ids[200] = 0
    ids.tofile(tmp_path / "other.bin")
    assert changes(tmp_path / "other.bin") == {"data.path"}
    assert changes(counting, held_out=0.1) == {"data.held_out"}
    assert changes(counting, train={"seed": 1, "seq_len": 8}) == {"train.seed", "train.seq_len"}
    (tmp_path / "a.txt").write_text("the cat sat on the mat")
    config = configure(tmp_path / "a.txt", tokenizer=write_tokenizer(tmp_path / "tokenizer"))
    assert identity(config)["data.tokenizer"] not in ("bytes", None)


def test_a_rank_reads_only_its_rows():
    class Counting:
        def __init__(self):
            self.read = []

        def sequence(self, number):
            self.read.append(number)
            return np.zeros(5)

    corpus = Counting()
    assert Rows(corpus, 80, 8)[slice(2, 4), slice(None)].shape == (2, 5)
    assert corpus.read == [82, 83]


@pytest.mark.processes
def test_bytes_import_no_slow_library_and_no_more_memory_for_more_data(tmp_path):
    code = """
import re, sys
sys.modules.update(dict.fromkeys(["huggingface_hub", "tokenizers", "pyarrow", "jax"]))
from support import config_of
from jaxrig.data.corpus import open_corpus, prepare
prepare(config_of())
for path in sys.argv[1:]:
    config = config_of(f"data.path={path}", "train.seq_len=4096")
    prepare(config)
    corpus = open_corpus(config)
    assert all(corpus.sequence(n)[0] in (0, ord("x")) for n in range(1000))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    record = b'{"text": "' + b"x" * 1000 + b'"}'
    contents = {
        "small.jsonl": (record + b"\n") * 12_000,
        "large.json": b"[" + b",".join([record] * 50_000) + b"]",
        "large.txt": b"x" * 60_000_000,
    }
    paths = [tmp_path / name for name in contents]
    for path in paths:
        path.write_bytes(contents[path.name])
    output = subprocess.check_output([sys.executable, "-c", code, *paths], cwd=ROOT / "tests")
    for path in paths:
        path.unlink()
    small, _, large = map(int, output.split())
    assert large - small < 25 * 1024  # KiB
