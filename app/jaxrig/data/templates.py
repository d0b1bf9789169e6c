"""Where a model's chat templates are, and how one is run."""

import contextlib
import json
import signal
import subprocess
import sys
import weakref
from datetime import datetime
from pathlib import Path
from typing import Any

from jaxrig.config.schema import Config
from jaxrig.data import hub, tokenizer
from jaxrig.util import text, units
from jaxrig.util.errors import UsageError

_MORE = "additional_chat_templates"
_DEFAULT, _FOR_TOOLS = "default", "tool_use"
_SANDBOX = Path(__file__).with_name("sandbox.py")
_MEND = "mend it, or give data.chat_template another"
MOST_SOURCE = 1 << 20  # characters; the longest real ones have 2**15
# Of one rendering, or of the compile. A real one takes milliseconds.
MOST_SECONDS, MOST_BYTES, MOST_OUTPUT = 5.0, 1 << 29, 1 << 24


def _read(path: Path) -> str:
    try:
        with text.open_text(path, newline=None) as file:
            return file.read(MOST_SOURCE + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read the chat template {path}: {error.strerror}",
            remedy="give data.chat_template the path of a Jinja file",
        ) from None


def _named(stated: Any) -> dict[str, Any]:
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        return {str(each.get("name")): each.get("template") for each in stated}
    if isinstance(stated, dict):
        return stated
    return {_DEFAULT: stated} if stated else {}


def more_files(config: Config) -> dict[str, Path]:
    """The tokenizer's named templates, by their paths within its folder."""
    named, files = tokenizer.source(config), tokenizer.tokenizer_files(config)
    if not (named and files):
        return {}
    key, name = named
    folder = files[0].parent
    if not Path(name).expanduser().is_file():
        folder = hub.fetch(name, [tokenizer.MAIN, f"{_MORE}/*.jinja"], key)
    return {f"{_MORE}/{path.name}": path for path in sorted(folder.glob(f"{_MORE}/*.jinja"))}


def _found(config: Config) -> dict[str, Any]:
    """Files of their own come before those inside JSON."""
    if config.data.chat_template is not None:
        return {_DEFAULT: _read(Path(config.data.chat_template).expanduser())}
    files = tokenizer.files_by_name(config)
    found: dict[str, Any] = {path.stem: _read(path) for path in more_files(config).values()}
    if tokenizer.TEMPLATE in files:
        found[_DEFAULT] = _read(files[tokenizer.TEMPLATE])
    for file in ("tokenizer_config.json", "chat_template.json"):
        if file in files and _DEFAULT not in found:
            found = _named(tokenizer.read_json(files[file]).get("chat_template")) | found
    return found if _DEFAULT in found else {}


def sources(config: Config) -> dict[str, str]:
    """The templates by name. Empty if the model has none."""
    found = _found(config)
    for name, source in found.items():
        if not isinstance(source, str) or len(source) > MOST_SOURCE:
            raise UsageError(
                f"the chat template {name!r} is not a text of up to {MOST_SOURCE:,} characters",
                remedy=_MEND,
            )
    return found


def prints_date(texts: dict[str, str]) -> bool:
    return any("strftime_now" in text for text in texts.values())


class Refusal(UsageError):
    """The template has raised an error for these messages."""


class Template:
    def __init__(self, texts: dict[str, str], settings: dict[str, Any], date: str | None) -> None:
        """`settings` are the tokenizer's, which name its special tokens."""
        self._texts, self.seconds = texts, 0.0  # of the processor, so far
        tokens = {
            key: tokenizer.content(settings[key]) for key in settings if key.endswith("_token")
        }
        self._variables: dict[str, Any] = {"tools": None, "documents": None}
        self._variables |= {key: text for key, text in tokens.items() if isinstance(text, str)}
        command, pipe = [sys.executable, "-P", str(_SANDBOX)], subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        weakref.finalize(self, self._process.communicate)
        limits = {"memory_bytes": MOST_BYTES, "characters": MOST_OUTPUT}
        answer = self._ask("start", texts=texts, date=date or datetime.now().isoformat(), **limits)
        if "fault" in answer:
            raise UsageError(f"the chat template does not compile: {answer['fault']}", remedy=_MEND)

    def _ask(self, action: str, **arguments: Any) -> dict[str, str]:
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(
                json.dumps([action, MOST_SECONDS, arguments], default=str).encode() + b"\n"
            )
            process.stdin.flush()
        if line := process.stdout.readline():
            answer = json.loads(line)
            self.seconds = answer.pop("seconds")
            return answer
        limit = f"{units.size(MOST_BYTES)} of memory or {MOST_OUTPUT:,} characters"
        if process.wait() == -signal.SIGPROF:
            limit = f"{MOST_SECONDS:g} s"
        raise UsageError(f"the chat template needs over {limit}, which is the limit", remedy=_MEND)

    def mentions(self, word: str) -> bool:
        return any(word in text for text in self._texts.values())

    def render(self, messages: list[Any], variables: dict[str, Any], prompt: bool = False) -> str:
        name = _FOR_TOOLS if variables.get("tools") and _FOR_TOOLS in self._texts else _DEFAULT
        own = {"messages": messages, "add_generation_prompt": prompt}
        answer = self._ask("render", name=name, variables=self._variables | variables | own)
        if "fault" in answer:
            raise Refusal(
                f"the chat template fails: {answer['fault']!r}",
                remedy="mend the conversation, or give data.chat_template one that takes it",
            )
        return answer["text"]
