"""What the cache makes of a user's data is for that user alone."""

import json
import os
from pathlib import Path

import pytest

from jaxrig.data import corpus
from jaxrig.util.errors import UsageError
from support.tokenizer import write_tokenizer

TURNS = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRIG_CACHE_DIR", str(tmp_path / "cache"))
    before = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(before)


@pytest.fixture
def private(tmp_path):
    path = tmp_path / "private.jsonl"
    path.touch(0o600)
    path.write_text('{"text": "the cat sat on the mat"}\n')
    return path


def open_to_others(folder):
    found = list(folder.rglob("*"))
    assert found
    return [path.name for path in found if path.stat().st_mode & 0o077]


def test_tokens_are_private_from_their_first_byte(own_cache, private, tokens_of, monkeypatch):
    while_writing = []

    def look(_):
        while_writing.extend(p.stat().st_mode & 0o777 for p in own_cache.rglob("*.partial"))

    monkeypatch.setattr(os, "fsync", look)
    tokens_of(private)
    assert while_writing == [0o600]
    assert open_to_others(own_cache) == []


def test_conversations_and_their_example_are_private(own_cache, private, configure, tmp_path):
    private.write_text(json.dumps({"messages": TURNS}) + "\n")
    settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    folder = write_tokenizer(tmp_path / "model", settings=settings)
    corpus.prepare(configure(private, train={"seq_len": 64}, tokenizer=folder, conversations=True))
    assert any("the cat" in path.read_text() for path in own_cache.rglob("*.json"))
    assert open_to_others(own_cache / "tokens") == []


def test_entries_that_were_left_readable_are_closed(own_cache, private, tokens_of):
    (own_cache / "tokens").mkdir(parents=True)
    (own_cache / "tokens/of_other_data.bin").write_text("the cat")
    tokens_of(private)
    assert open_to_others(own_cache) == []


def test_a_second_user_of_a_cache_gets_a_folder_of_their_own(
    own_cache, private, tokens_of, monkeypatch
):
    first = tokens_of(private)
    second_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: second_user)
    assert tokens_of(private) == first
    folder = own_cache / f"tokens-{second_user}"
    assert list(folder.glob("*.bin"))
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_file_system_without_permissions_takes_only_public_data(
    own_cache, private, tokens_of, monkeypatch
):
    (own_cache / "tokens").mkdir(parents=True)
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    monkeypatch.setattr(Path, "touch", lambda path, *_: path.write_bytes(b""))
    with pytest.raises(UsageError, match=r"is private.*\n.*JAXRIG_CACHE_DIR"):
        tokens_of(private)
    os.chmod(private, 0o644)
    assert tokens_of(private)
