import json
import os
import sys

import pytest
from tokenizers import Tokenizer

from jaxrig.data import documents, tokenizer
from jaxrig.util.errors import UsageError
from support.tokenizer import write_tokenizer

TEXTS = ["the cat sat", " on the mat\n", "東京 wrote  a document", "cat"]
LLAMA = {"special": ("<unk>", "<s>", "</s>"), "style": "llama2"}
CHAT = {"special": ("<|im_start|>", "<|im_end|>", "<|endoftext|>")}
LIMITS = {
    "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
    "padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<|endoftext|>"},
}


def ids(folder, text):
    bare = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bare = bare.compile() if hasattr(bare, "compile") else bare
    return bare.encode(text, add_special_tokens=False).ids


@pytest.fixture
def jsonl(tmp_path):
    path = tmp_path / "docs.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


@pytest.mark.parametrize(
    ("kind", "changes", "start", "end"),
    [
        ({}, {}, [], 0),
        ({}, LIMITS, [], 0),
        (LLAMA, {}, [1], 2),
        (CHAT, {"settings": {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}}, [], 2),
        (CHAT, {"settings": {"bos_token": "<|im_start|>", "add_bos_token": True}}, [0], 2),
        (
            {"special": ("<pad>", "<stop>")},
            {"settings": {"eos_token": {"content": "<stop>"}}},
            [],
            1,
        ),
    ],
)
def test_each_document_is_whole_and_framed(tmp_path, jsonl, tokens_of, kind, changes, start, end):
    plain = write_tokenizer(tmp_path / "plain", **kind)
    folder = write_tokenizer(tmp_path / "model", **kind, **changes)
    expected = [n for text in TEXTS for n in (*start, *ids(plain, text), end)]
    assert tokens_of(jsonl, tokenizer=folder) == expected
    assert tokens_of(jsonl, model={"pretrained": str(folder)}) == expected
    for number, text in enumerate(TEXTS):
        (tmp_path / f"{number}.txt").write_text(text, encoding="utf-8", newline="\r\n")
    assert tokens_of(tmp_path / "*.txt", tokenizer=folder / "tokenizer.json") == expected


@pytest.mark.parametrize(("kind", "start", "end"), [({}, [], 0), (LLAMA, [1], 2)])
@pytest.mark.parametrize("line", ["the cat  sat on\n\n the mat. ", "東京。\n"])
def test_a_long_text_gives_the_tokens_of_the_whole(
    tmp_path, tokens_of, monkeypatch, kind, start, end, line
):
    monkeypatch.setattr(documents, "_PIECE_CHARS", 17)
    monkeypatch.setattr(documents, "_BATCH_CHARS", 100)
    folder = write_tokenizer(tmp_path / "model", **kind)
    (tmp_path / "a.txt").write_text(line * 99, encoding="utf-8")
    assert tokens_of(tmp_path / "a.txt", tokenizer=folder) == [*start, *ids(folder, line * 99), end]


def test_the_cache_serves_until_a_file_or_the_tokenizer_changes(
    tmp_path, jsonl, tokens_of, monkeypatch
):
    folder = write_tokenizer(tmp_path / "model")
    first = tokens_of(jsonl, tokenizer=folder)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tokenizers", None)
        assert tokens_of(jsonl, tokenizer=folder) == first
        before = jsonl.stat()
        while jsonl.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of files is coarse
            jsonl.write_text(jsonl.read_text().replace("cat", "mat"))
            os.utime(jsonl, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(ImportError, match="tokenizers"):
            tokens_of(jsonl, tokenizer=folder)
    second = tokens_of(jsonl, tokenizer=folder)
    write_tokenizer(folder, **CHAT)
    assert first != second != tokens_of(jsonl, tokenizer=folder)


def test_an_interruption_or_a_damaged_entry_is_not_served(tmp_path, jsonl, tokens_of, monkeypatch):
    monkeypatch.setenv("JAXRIG_CACHE_DIR", str(tmp_path))

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        tokens_of(jsonl)
    (lock,) = (tmp_path / "tokens").iterdir()
    lock.with_suffix(".killed.partial").write_bytes(b"left by kill -9")
    expected = list("".join(text + "\0" for text in TEXTS).encode())
    assert tokens_of(jsonl) == expected
    assert not list(lock.parent.glob("*.partial"))
    os.truncate(lock.with_suffix(".bin"), 9)
    assert tokens_of(jsonl) == expected


def test_a_tokenizer_that_cannot_serve_is_refused(tmp_path, jsonl, tokens_of):
    def refused(message, **settings):
        with pytest.raises(UsageError, match=f"(?s){message}"):
            tokens_of(jsonl, **settings)

    refused("no tokenizer.json.*data.tokenizer", model={"pretrained": str(tmp_path)})
    refused(r"model.vocab=2\d\d", tokenizer=write_tokenizer(tmp_path / "a"), model={"vocab": 256})
    refused("eos_token", tokenizer=write_tokenizer(tmp_path / "b", special=("<pad>",)))
    refused("no such file", tokenizer="tokenzier.json")
    refused("not a tokenizer", tokenizer=jsonl)
    refused("not a tokenizer", tokenizer=write_tokenizer(tmp_path / "c", model={}))


def test_the_files_to_copy_have_the_names_that_transformers_expects(tmp_path, configure):
    def names(**settings):
        return [path.name for path in tokenizer.tokenizer_files(configure(None, **settings))]

    assert names() == names(model={"pretrained": str(tmp_path)}) == []
    write_tokenizer(tmp_path, settings={"eos_token": "<|endoftext|>"})
    assert names(tokenizer=tmp_path) == ["tokenizer.json", "tokenizer_config.json"]
    assert names(tokenizer=(tmp_path / "tokenizer.json").rename(tmp_path / "mine.json")) == [
        "tokenizer.json"
    ]
