"""What the user sets: the words of a command line, as overrides and sweeps, and variables."""

import itertools
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxrig.config import secrets
from jaxrig.util.errors import UsageError

_WORD = re.compile(r"(\+\+|\+|~)?([\w.@/-]+)(?:=(.*))?", re.DOTALL)
_CHOICE = re.compile(r"choice\((.*)\)", re.DOTALL)
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_RANGE = re.compile(r"range\(\s*(-?\d{1,18}(?:\s*,\s*-?\d{1,18}){0,2})\s*\)")
_PAIR = re.compile(r"""(\w+)\s*:\s*('[^']*'|"[^"]*"|[^,{}]+)""")
MOST_ARMS = 256  # of a sweep, in all
MOST_NESTING = 16  # of brackets in an override, of a YAML file, and of files that include others
FLAG_PREFIX, ENV_PREFIX, COLUMN_PREFIX = "xla.flags.", "env.", "data.columns."
_TEXT_PREFIXES = (FLAG_PREFIX, ENV_PREFIX, COLUMN_PREFIX)
# The Dockerfile sets each default twice: as NAME, for plain python, and with this before the name.
_BAKED_PREFIX = "JAXRIG_BAKED_"
# Paths, ids and patterns, where Hydra would take a comma for a sweep and 007 for a number.
TEXT_KEYS = (
    "run_dir",
    "data.path",
    "data.validation",
    "data.tokenizer",
    "data.field",
    "data.chat_template",
    "model.pretrained",
    "checkpoint.dir",
    "export.dir",
    "target.function",
    "target.ceilings",
    "launch.coordinator",
    "bench.step_pattern",
    "bench.loss_pattern",
)


@dataclass(frozen=True)
class Filed:
    """What a YAML file gave for a key. It is data already, and does not pass Hydra's grammar."""

    file: str | None  # None: a preset
    keys: tuple[str, ...] = ()  # where `data` goes in the config; empty for the choice of an option
    data: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Override:
    key: str
    value: str | None
    prefix: str = ""
    filed: Filed | None = field(default=None, compare=False)

    @property
    def is_text(self) -> bool:
        """Whether the value is kept as typed, out of reach of Hydra's grammar."""
        return self.key in TEXT_KEYS or self.key.startswith(_TEXT_PREFIXES)

    @property
    def text(self) -> str:
        return _unquote(self.value or "")

    def choices(self) -> list["Override"]:
        """One override per value of a sweep."""
        if self.value is None or self.filed:
            return [self]
        if choice := _CHOICE.fullmatch(self.value):
            values = _split(choice[1])
        elif self.is_text:
            values = [self.value]
        elif span := _RANGE.fullmatch(self.value):
            values = _counted(self, [int(number) for number in span[1].split(",")])
        else:
            values = _split(self.value)
        _check_arms(len(values), self.key)
        return [replace(self, value=value) for value in values]

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.value is None else f"={self.value}")


Overrides = tuple[Override, ...]


def _check_arms(count: int, what: str) -> None:
    if count > MOST_ARMS:
        raise UsageError(
            f"the sweep of {what} has {count:,} arms, and jaxrig's limit is {MOST_ARMS}",
            remedy="sweep fewer keys or values at a time",
        )


def _counted(override: Override, arguments: list[int]) -> list[str]:
    """The values of `range(start, stop, step)`."""
    numbers = range(0) if arguments[2:] == [0] else range(*arguments)
    if not numbers:
        raise UsageError(f"{override} has no values", remedy="write range(start,stop,step)")
    _check_arms(len(numbers), override.key)
    return [str(number) for number in numbers]


def _unquote(text: str) -> str:
    quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _split(text: str) -> list[str]:
    """At the commas outside quotes and brackets."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in _OPENING) - (piece in _CLOSING)
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def _check_nesting(override: Override) -> None:
    """Hydra's parser recurses, and is slow long before Python stops it."""
    depth = 0
    for piece in _PIECE.findall(override.value or ""):
        depth += (piece in _OPENING) - (piece in _CLOSING)
        if depth > MOST_NESTING:
            raise UsageError(
                f"the brackets of {override.key} nest deeper than jaxrig's limit of {MOST_NESTING}",
                remedy="flatten the value, or put it in quotes",
            )


def _hidden(name: str, typed: str) -> str:
    """A value as it was typed, or in quotes with a stand-in for its secret."""
    shown = secrets.hide(name, _unquote(typed))
    return typed if shown == _unquote(typed) else f"'{shown}'"


def _without_secrets(override: Override) -> Override:
    *sections, name = override.key.split(".")
    if override.value is None:
        return override
    if name == "env":  # env={NAME:value}
        pairs = _PAIR.sub(lambda pair: f"{pair[1]}:{_hidden(pair[1], pair[2])}", override.value)
        return replace(override, value=pairs)
    if sections[-1:] != ["env"]:
        return override
    if choice := _CHOICE.fullmatch(override.value):
        values = _split(choice[1])
        _check_arms(len(values), override.key)
        shown = [_hidden(name, value) for value in values]
        if shown == values:
            return override
        return replace(override, value=f"choice({','.join(shown)})")
    value = _hidden(name, override.value)
    if value != override.value and override.is_text:
        value = _unquote(value)
    return replace(override, value=value)


def _by_column(override: Override) -> list[Override]:
    """`data.columns={a:b,c:d}` as one override a pair. Unquoted, a shell makes it two words."""
    if f"{override.key}." != COLUMN_PREFIX or override.value in (None, "null", "{}"):
        return [override]
    pairs = [part.partition(":") for part in _split(override.text.strip("{}"))]
    if not all(colon and names.count("[") == names.count("]") for _, colon, names in pairs):
        raise UsageError(
            f"{override} does not say which field is what",
            remedy="write data.columns.prompt=[title,body] data.columns.completion=reply",
        )
    return [Override(COLUMN_PREFIX + _unquote(role.strip()), x.strip()) for role, _, x in pairs]


def parse(words: Iterable[str]) -> Overrides:
    """A later override of a key replaces an earlier one. Secrets are hidden from here on."""
    found: dict[str, Override] = {}
    for word in words:
        match = _WORD.fullmatch(word)
        if not match or (match[3] is None and match[1] != "~"):
            script = f"put a script after two dashes: jaxrig run -- {word}"
            raise UsageError(
                f"{secrets.masked_words([word])[0]!r} is not an override",
                remedy=script if word.endswith(".py") else "write key=value, with no spaces",
            )
        override = Override(match[2], match[3], match[1] or "")
        if not override.is_text:
            _check_nesting(override)
        for each in _by_column(override):
            found.pop(each.key, None)
            found[each.key] = _without_secrets(each)
    return tuple(found.values())


def spelt(data: Any, nested: bool = False) -> str:
    """YAML data as it would be typed after `key=`."""
    if isinstance(data, list):
        return f"[{','.join(spelt(item, True) for item in data)}]"
    if isinstance(data, dict):
        return f"{{{','.join(f'{key}:{spelt(item, True)}' for key, item in data.items())}}}"
    if data is None or isinstance(data, bool):
        return "null" if data is None else str(data).lower()
    if nested and isinstance(data, str) and not data.isidentifier():
        return "'" + data.replace("'", r"\'") + "'"
    return str(data)


def escaped(data: Any) -> Any:
    """With all text out of reach of OmegaConf's ${...}."""
    if isinstance(data, list | tuple):
        return [escaped(item) for item in data]
    if isinstance(data, dict):
        return {key: escaped(item) for key, item in data.items()}
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", data) if isinstance(data, str) else data


def with_paths_swept(overrides: Overrides) -> Overrides:
    """Under -m, `data.path=a,b` is two runs. Elsewhere the comma is part of the path."""
    return tuple(
        replace(o, value=f"choice({o.value})")
        if o.key in TEXT_KEYS and not o.key.endswith("_pattern") and len(_split(o.value or "")) > 1
        else o
        for o in overrides
    )


def value_of(overrides: Overrides, key: str) -> str | None:
    return next((override.text for override in overrides if override.key == key), None)


def merged(base: Sequence[Override], extra: Sequence[Override]) -> Overrides:
    return tuple({override.key: override for override in (*base, *extra)}.values())


def names_in(value: str) -> list[str]:
    """The options of `xla=a` or `xla=[a,b]`."""
    listed = value.startswith("[") and value.endswith("]")
    return [_unquote(name) for name in _split(value[1:-1])] if listed else [value]


def swept(overrides: Overrides) -> Overrides:
    return tuple(override for override in overrides if len(override.choices()) > 1)


def check_sweeps(overrides: Overrides) -> None:
    sweeps = swept(overrides)
    arms = math.prod(len(sweep.choices()) for sweep in sweeps)
    _check_arms(arms, ", ".join(sweep.key for sweep in sweeps))


def grid(overrides: Overrides) -> list[Overrides]:
    """Every combination of the sweeps' values, the first sweep changing slowest."""
    check_sweeps(overrides)
    return list(itertools.product(*(override.choices() for override in overrides)))


def single(overrides: Overrides) -> Overrides:
    if sweeps := swept(overrides):
        raise UsageError(
            f"{sweeps[0]} is a sweep, and this command takes one value",
            remedy="run each with run -m, compare them with bench or plan, "
            "or combine options as xla=[a,b]",
        )
    return grid(overrides)[0]


def command_line(overrides: Iterable[Override]) -> str:
    """Quoted for a shell. What came from an experiment file is named by that file."""
    files, words = {}, []
    for override in overrides:
        if override.filed and override.filed.file:
            files[override.filed.file] = f"--config-name={override.filed.file}"
        else:
            words.append(str(override))
    return shlex.join([*files.values(), *words])


def without_baked(environ: Mapping[str, str]) -> dict[str, str]:
    """A variable that still equals the image's record of it was not set by the user."""
    return {
        name: value
        for name, value in environ.items()
        if environ.get(_BAKED_PREFIX + name) != value and not name.startswith(_BAKED_PREFIX)
    }
