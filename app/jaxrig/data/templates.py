"""Where a model's chat templates are, and how one is run."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxrig.config.schema import Config
from jaxrig.data import hub, tokenizer
from jaxrig.util import text
from jaxrig.util.errors import UsageError

_MORE = "additional_chat_templates"
_DEFAULT, _FOR_TOOLS = "default", "tool_use"


class _Generation(Extension):
    """`{% generation %}` marks answers for Transformers. Here they are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _read(path: Path) -> str:
    try:
        with text.open_text(path, newline=None) as file:
            return file.read()
    except OSError as error:
        raise UsageError(
            f"cannot read the chat template {path}: {error.strerror}",
            remedy="give data.chat_template the path of a Jinja file",
        ) from None


def _named(stated: Any) -> dict[str, str]:
    if isinstance(stated, list):
        return {each["name"]: each["template"] for each in stated}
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


def sources(config: Config) -> dict[str, str]:
    """The templates by name. Files of their own come before those inside JSON."""
    if config.data.chat_template is not None:
        return {_DEFAULT: _read(Path(config.data.chat_template).expanduser())}
    named, files = tokenizer.source(config), tokenizer.files_by_name(config)
    assert named is not None
    key, name = named
    found = {path.stem: _read(path) for path in more_files(config).values()}
    if tokenizer.TEMPLATE in files:
        found[_DEFAULT] = _read(files[tokenizer.TEMPLATE])
    for file in ("tokenizer_config.json", "chat_template.json"):
        if file in files and not found:
            found = _named(tokenizer.read_json(files[file]).get("chat_template"))
    if _DEFAULT not in found:
        raise UsageError(
            f"{config.data.path} holds conversations, and {key}={name} has no chat template",
            remedy="use the model's instruct version, or give data.chat_template a Jinja file",
        )
    return found


def prints_date(texts: dict[str, str]) -> bool:
    return any("strftime_now" in text for text in texts.values())


class Template:
    def __init__(self, texts: dict[str, str], settings: dict[str, Any], date: str | None) -> None:
        """`settings` are the tokenizer's, which name its special tokens."""
        now = datetime.fromisoformat(date) if date else datetime.now()
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, "jinja2.ext.loopcontrols"],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_raise, strftime_now=now.strftime)
        try:
            self._templates = {name: sandbox.from_string(texts[name]) for name in texts}
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"line {error.lineno} of the chat template is not valid Jinja: {error.message}",
                remedy="mend it, or give data.chat_template another",
            ) from None
        tokens = {
            key: tokenizer.content(settings[key]) for key in settings if key.endswith("_token")
        }
        self._variables: dict[str, Any] = {"tools": None, "documents": None}
        self._variables |= {key: text for key, text in tokens.items() if isinstance(text, str)}

    def render(self, messages: list[Any], variables: dict[str, Any], prompt: bool = False) -> str:
        name = _FOR_TOOLS if variables.get("tools") and _FOR_TOOLS in self._templates else _DEFAULT
        own = {"messages": messages, "add_generation_prompt": prompt}
        try:
            return self._templates[name].render(self._variables | variables | own)
        except Exception as error:  # a template is a program, and may fail in any way
            raise UsageError(
                f"the chat template fails: {error}",
                remedy="mend the conversation, or give data.chat_template one that takes it",
            ) from None
