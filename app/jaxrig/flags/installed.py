"""Ask the installed XLA about flags. Its parser aborts the process, so a child does the asking.

Run as a script, this file is that child: it loads jaxlib once and forks for each question.
"""

import contextlib
import hashlib
import json
import mmap
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from jaxrig.util.errors import UsageError
from jaxrig.util.paths import cache_dir, write_json
from jaxrig.util.versions import jaxlib_dir

ACCEPTED, UNKNOWN, BAD_VALUE = "accepted", "unknown", "bad value"


@cache
def _library() -> Path:
    return max(jaxlib_dir().glob("*.so"), key=lambda path: path.stat().st_size)


def _answers_file() -> Path:
    status = _library().stat()
    identity = f"{_library()} {status.st_size} {status.st_mtime_ns}"
    return cache_dir() / "flags" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def ask(words: Iterable[str]) -> dict[str, str]:
    """XLA's answer to each XLA_FLAGS string. Acceptances are remembered for this very build."""
    if not (words := list(dict.fromkeys(words))):
        return {}
    answers: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        answers.update(json.loads(_answers_file().read_text()))
    if new := [word for word in words if word not in answers]:
        environ = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        child = subprocess.run(
            [sys.executable, "-P", "-m", __spec__.name],
            input=json.dumps(new),
            capture_output=True,
            text=True,
            errors="replace",
            env=environ,
            check=False,
        )
        if child.returncode:
            raise UsageError(
                f"jaxlib does not load: {child.stderr.strip().rpartition(chr(10))[2]}",
                remedy="reinstall jax",
            )
        answers.update(zip(new, json.loads(child.stdout), strict=True))
        with contextlib.suppress(OSError):
            _answers_file().parent.mkdir(parents=True, exist_ok=True)
            # A bad value may be a file that does not exist yet, so that answer is not kept.
            write_json(_answers_file(), {w: a for w, a in answers.items() if a != BAD_VALUE})
    return {word: answers[word] for word in words}


def known_names() -> set[str]:
    """Candidates for "closest": XLA cuts its own --help short, so these come from its binary."""
    with _library().open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return {name.decode() for name in re.findall(rb"(xla_[a-z0-9_]{4,})\0", data)}


def _answer(word: str) -> str:
    from jaxlib import xla_client

    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        os.dup2(write, 1)
        os.dup2(write, 2)
        try:
            os.environ["XLA_FLAGS"] = word
            xla_client.CompileOptions()  # the first use parses the flags
            os._exit(0)
        finally:
            os._exit(1)
    os.close(write)
    with os.fdopen(read, "rb") as pipe:
        complaint = pipe.read()
    if os.waitpid(pid, 0)[1] == 0:
        return ACCEPTED
    return UNKNOWN if b"Unknown flag" in complaint else BAD_VALUE


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(json.dumps([_answer(word) for word in json.load(sys.stdin)]))
