"""Data sets by name: the real client, against a stand-in hub on loopback."""

import hashlib
import json
import re
import shutil
from dataclasses import replace
from urllib.parse import unquote

import pytest
import yaml

from jaxrig.data import corpus, files
from jaxrig.llama import resume, suiting
from jaxrig.migrations import Step
from jaxrig.util.errors import UsageError
from support.hub import Handler, serving

OLD, NEW = "a" * 40, "b" * 40
ROUTE = re.compile(r"(?:/api)?/datasets/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+)/?([^?]*))?")


class Hub(Handler):
    """It has one data set, owner/set. A document tells its file and its commit."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = ROUTE.match(unquote(self.path))
        if not route or route[1] != "owner/set":
            return self.answer(401, "", {"X-Error-Code": "RepoNotFound"})
        commit = {"main": hub.main, None: hub.main, "v1": OLD}.get(route[3], route[3])
        if commit not in (OLD, NEW):
            return self.answer(404, "", {"X-Error-Code": "RevisionNotFound"})
        texts = {name: json.dumps({"text": f"{name} {commit[0]}"}) for name in hub.names}
        texts["README.md"] = f"---\n{yaml.safe_dump({'configs': hub.configs})}---\nAbout it"
        if route[2] == "tree":
            tree = [{"type": "file", "path": n, "size": len(texts[n]), "oid": n} for n in texts]
            return self.answer(200, json.dumps(tree))
        if route[2] != "resolve":
            return self.answer(200, json.dumps({"id": route[1], "sha": commit}))
        tag = hashlib.sha1(texts[route[4]].encode()).hexdigest()
        return self.answer(200, texts[route[4]], {"X-Repo-Commit": commit, "ETag": tag})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving(Hub, tmp_path, monkeypatch) as server:
        server.main, server.configs = OLD, None
        server.names = ["test.jsonl", "train.jsonl", "valid.jsonl"]
        yield server


def chosen(name, key="data.path"):
    return [str(path).partition(f"{OLD}/")[2] for path in files.select(name, key, None).kinds]


def text_of(config):
    stream = corpus.prepare(config).stream
    return bytes(stream.read(0, stream.tokens).tolist()).decode()


SHARDS = [f"data/{split}-00000-of-00001.jsonl" for split in ("test_sft", "train_gen", "train_sft")]
NAMES = ["en/a[1].jsonl", "en/deep/b.jsonl", "en/test.jsonl", "fr/test.jsonl", "fr/train.jsonl"]
CONFIGS = [
    {"config_name": "fr", "data_dir": "fr"},
    {"config_name": "all", "data_files": "**/*.jsonl"},
    {
        "config_name": "en",
        "default": True,
        "data_files": [
            {"split": "train", "path": ["en/a*", "./en/**/b.jsonl"]},
            {"split": "odd", "path": "en/*.jsonl"},
        ],
    },
]


@pytest.mark.parametrize(
    ("names", "configs", "ending", "expected"),
    [
        (["test.jsonl", "train.jsonl", "train_test.jsonl", "load.py"], None, "", ["train.jsonl"]),
        (["test/0.jsonl", "train/0.jsonl", "train/1.jsonl"], None, ":test", ["test/0.jsonl"]),
        (["all.json", "all.jsonl", "eval.jsonl", ".x/y.jsonl"], None, "", ["all.jsonl"]),
        (SHARDS, None, ":train_sft", SHARDS[2:]),
        (NAMES, None, ":fr", ["fr/train.jsonl"]),
        (NAMES, CONFIGS, "", NAMES[:2]),
        (NAMES, CONFIGS, ":odd", [NAMES[0], NAMES[2]]),
        (NAMES, CONFIGS, ":all", ["fr/train.jsonl"]),
        (NAMES, CONFIGS, ":fr:test@v1", ["fr/test.jsonl"]),
    ],
)
def test_only_the_files_of_the_split_are_downloaded(hub, names, configs, ending, expected):
    hub.names, hub.configs = names, configs
    assert chosen(f"owner/set{ending}") == expected
    fetched = {unquote(path).partition(f"{OLD}/")[2] for path in hub.requests if "resolve" in path}
    assert fetched == {"README.md", *expected}


@pytest.mark.parametrize(
    ("names", "configs", "name", "message"),
    [
        (["test.jsonl"], None, "owner/set", "no split 'train', but test"),
        (SHARDS, None, "owner/set", "but test_sft, train_gen, train_sft"),
        (NAMES, CONFIGS[:2], "owner/set", "no subset 'default', but fr, all"),
        (NAMES, CONFIGS, "owner/set:enn:train", "no subset 'enn'.*closest: en"),
        (NAMES, [{"data_files": [{"path": "x"}]}], "owner/set", "card cannot be read"),
        (["load.py", "all.zip"], None, "owner/set", "no loading script"),
        (NAMES, None, "owner/set@v2", "no such revision"),
        (NAMES, None, "dta/docs", "no such folder.*misspelt data set.*data/docs.*check the path"),
    ],
)
def test_what_is_not_there_is_refused_with_what_is(hub, tmp_path, names, configs, name, message):
    (tmp_path / "data/docs").mkdir(parents=True)
    hub.names, hub.configs = names, configs
    with pytest.raises(UsageError, match=f"(?s)^data.path=.*{message}"):
        chosen(name)


@pytest.mark.filterwarnings("ignore:Not enough free disk")
def test_a_split_that_the_disk_cannot_hold_is_not_begun(hub, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10))
    with pytest.raises(UsageError, match="bytes to download, and 10 are free"):
        chosen("owner/set")


def test_a_path_wins_and_a_slip_in_one_does_not_go_to_the_hub(hub, tmp_path, configure):
    (tmp_path / "owner/set").mkdir(parents=True)
    (tmp_path / "owner/set/a.txt").write_text("my own words")
    assert text_of(suiting.suited(configure("owner/set"), 1, None)) == "my own words"
    for slip in ("owner/sett", "ownr/set.jsonl"):
        with pytest.raises(UsageError, match=r"(?s)matches no file.*closest: owner/set"):
            corpus.prepare(suiting.suited(configure(slip), 1, None))
    assert hub.requests == []


def test_a_run_is_pinned_and_its_resume_reads_the_same_files(hub, tmp_path, configure):
    typed = configure("owner/set", validation="owner/set")
    first = suiting.suited(typed, 1, None)
    assert first.data.path == first.data.validation == f"owner/set@{OLD}"
    assert text_of(first) == "train.jsonl a\0"
    assert chosen(first.data.validation, "data.validation") == ["valid.jsonl"]
    hub.requests.clear()
    assert (text_of(suiting.suited(typed, 1, None)), hub.requests) == ("train.jsonl a\0", [])

    hub.main = NEW
    shutil.rmtree(tmp_path / "hf")
    assert text_of(suiting.suited(typed, 1, None)) == "train.jsonl b\0"
    then = {f"data.{key}": value for key, value in first.settings()["data"].items()}
    step = Step(**dict.fromkeys(Step.__dataclass_fields__))
    step = replace(step, settings=then, working_folder=str(tmp_path))
    for config in (replace(typed, given=("data.path", "data.validation")), configure(None)):
        assert resume.resumed(config, step).data == first.data
    assert text_of(first) == "train.jsonl a\0"
    assert not resume.has_its_data(configure("owner/set@main"), step)
