"""The real client, against a stand-in hub on loopback."""

import hashlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from huggingface_hub import constants

from jaxrig.data import hub
from jaxrig.data.hub import fetch
from jaxrig.util.errors import UsageError
from support.hub import Handler, point_at, serving

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "onnx/config.json": b"[]"}


class Hub(Handler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if status := re.search(r"/status/(\d+)", self.path):
            self.answer(int(status[1]), b"", {"X-Error-Message": "its words"})
        elif "/owner/model-busy" in self.path and self.is_first_of_its_kind():
            self.answer(429, b"", {"Retry-After": "0"})
        elif "/owner/model" not in self.path and "/owner/gated" not in self.path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            files = [{"type": "file", "path": n, "size": len(FILES[n]), "oid": n} for n in FILES]
            self.answer(200, json.dumps(files).encode())
        elif self.path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "x", "sha": COMMIT}).encode())
        elif "gated" in self.path:  # anyone may list a gated model
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            body = FILES[self.path.split("/", 5)[5]]
            self.answer(
                200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            )

    def is_first_of_its_kind(self):
        return self.server.requests.count((self.command, self.path)) == 1


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    with serving(Hub, tmp_path, monkeypatch) as server:
        yield server.requests


def test_files_are_downloaded_once_and_then_need_no_hub(requests, monkeypatch, capsys):
    patterns = ["*.json", "tokenizer.model"]
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(lambda _: fetch("owner/model", patterns, "key"), range(3)))
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert sum(method == "GET" and "/resolve/" in path for method, path in requests) == 1
    assert fetch("owner/model", ["*.safetensors"], "key") == folder
    assert (folder / "model.safetensors").read_bytes() == b"weights"
    requests.clear()
    capsys.readouterr()
    assert fetch("owner/model", [*patterns, "model.*"], "key") == folder
    assert (requests, capsys.readouterr().err) == ([], "")


@pytest.fixture
def dead_port():
    with socket.socket() as held:  # bound, and not listening
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_without_the_hub_only_what_is_cached_is_served(monkeypatch, dead_port):
    cached = huggingface_hub.hf_hub_download("owner/model", "config.json")
    point_at(monkeypatch, dead_port)
    assert str(fetch("owner/model", ["config.json"], "key") / "config.json") == cached
    with pytest.raises(UsageError, match=r"(?s)cannot be reached.*hf download"):
        fetch("owner/other", ["config.json"], "key")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="unset HF_HUB_OFFLINE"):
        fetch("owner/other", ["config.json"], "key")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "is gated.*ask for access.*HF_TOKEN"),
        ("owner/absent", "asks for a token.*misspelt.*spelling.*HF_TOKEN"),
        ("models/lama", "no such folder.*models/llama"),
        ("./models/lama", "no such folder.*models/llama"),
        ("models/llama/config.json", "is a file.*models/llama"),
        ("https://example.com/owner/model/tree/main", "key=owner/model$"),
    ],
)
def test_each_failure_has_its_remedy(tmp_path, name, message):
    (tmp_path / "models/llama").mkdir(parents=True)
    (tmp_path / "models/llama/config.json").touch()
    with pytest.raises(UsageError, match=f"(?s)^key=.*{message}"):
        fetch(name, ["config.json"], "key")


@pytest.mark.parametrize(
    ("status", "token", "message"),
    [
        (401, "old", "rejects your token.*its words.*a valid token"),
        (403, "narrow", "denies your token access.*its words.*permissions"),
        (403, "", "denies access.*set HF_TOKEN"),
        (404, "good", "no such model.*spelling"),
        (429, "", "limits this host's requests.*try again"),
        (503, "", "fails.*503.*try again"),
    ],
)
def test_each_answer_of_the_hub_is_told_apart(monkeypatch, status, token, message):
    monkeypatch.setattr(hub, "_RETRIES", 0)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", not token)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UsageError, match=f"(?s){message}"):
        fetch(f"status/{status}", ["config.json"], "key")


def test_a_busy_hub_is_asked_again_for_the_listing_and_for_a_file():
    folder = fetch("owner/model-busy", ["config.json"], "key")
    assert (folder / "config.json").read_bytes() == FILES["config.json"]
