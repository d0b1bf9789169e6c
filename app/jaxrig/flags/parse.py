"""XLA_FLAGS as people paste it, to names and values; and back to a string that XLA reads whole.

XLA's own reading is unforgiving: it ignores everything after a word without dashes, and opens a
value that starts with a quote as a file. So the string is always taken apart and written anew.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxrig.util.errors import UsageError
from jaxrig.util.text import decode

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
_PLAIN = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u200b": "", "\ufeff": ""}
)
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
# Dashes of any kind (or none before xla_), a name, and perhaps = and a value, quoted or not.
_FLAG = re.compile(
    rf"""(?P<lead>[-{_DASHES}]+|(?=xla_))(?P<name>[A-Za-z][\w-]*)
    (?:(?:\s+=\s*(?![-{_DASHES}]{{2}})|=)(?P<value>(?:{_QUOTED})(?=[\s,;]|$)|\S*))?(?=[\s,;]|$)""",
    re.VERBOSE | re.DOTALL,
)
_CONTINUATION = re.compile(r"\\\r?\n|(?<=\s)\\(?=\s+--)")  # also where the newline was lost
_COMMENT_LINE = re.compile(r"(?m)^\s*#.*$")
_ASSIGNMENT = re.compile(r"(?:export\s+)?XLA_FLAGS\+?=")
_LITERAL_VARIABLE = re.compile(r"\$\{?XLA_FLAGS\}?")
# Flags whose value is a list. A second value replaces the first; XLA does not join them.
_LIST_FLAG = re.compile(
    r"xla_(disable_hlo_passes|enable_hlo_passes_only|backend_extra_options|gpu_ptx_file"
    r"|gpu_enable_command_buffer|gpu_disable_async_collectives|gpu_llvm_ir_file"
    r"|gpu_experimental_autotune_backends|cpu_experimental_\w+_fusion_type)"
)


@dataclass(frozen=True)
class Parsed:
    flags: dict[str, str | None]  # None: given without a value
    notes: tuple[str, ...]


def lost_entries(name: str, earlier: str | None, later: str | None) -> str:
    """The entries of a list flag that its later value leaves out, joined by commas."""
    if not _LIST_FLAG.fullmatch(name):
        return ""
    kept = {entry.strip().lstrip("+").lower() for entry in (later or "").split(",")}
    entries = (entry.strip() for entry in (earlier or "").split(","))
    return ",".join(entry for entry in entries if entry and entry.lstrip("+").lower() not in kept)


def _unwrap(text: str) -> str:
    """Without what surrounds the flags in a shell script or an env file."""
    text = _CONTINUATION.sub(" ", text.translate(_PLAIN))
    text = _COMMENT_LINE.sub("", text).strip()
    if assignment := _ASSIGNMENT.match(text):
        text = text[assignment.end() :]
    while len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        inner = text[1:-1]
        if re.search(rf"{text[0]}\s+{text[0]}", inner):  # each flag in quotes of its own
            inner = re.sub(rf"{text[0]}\s+{text[0]}", " ", inner)
        text = inner.strip()
    return text


def _from_file(text: str) -> str:
    """Like XLA, take a value that names a file as the flags in that file."""
    if text.startswith("-") or not os.path.isfile(text):
        return text
    try:
        return _unwrap(decode(Path(text).read_bytes()))
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot read the flag file {text}: {error}", remedy="save it as UTF-8 text"
        ) from None


def _value(raw: str, name: str, origin: str) -> str:
    if re.fullmatch(_QUOTED, raw, re.DOTALL):
        return raw[1:-1] if raw[0] == "'" else re.sub(r"\\(.)", r"\1", raw[1:-1], flags=re.DOTALL)
    if raw.startswith(("'", '"')):
        raise UsageError(
            f"the value of {name} opens a quote that is not closed: {raw}",
            set_by=origin,
            remedy="close the quote",
        )
    return raw.rstrip(",;")


def parse(text: str, origin: str) -> Parsed:
    """The last value of a repeated flag wins, as in XLA."""
    rest = _from_file(_unwrap(text))
    flags: dict[str, str | None] = {}
    notes: list[str] = []
    bare = None  # the flag before this word, if it had no value
    while rest := rest.lstrip().lstrip(",;").lstrip():
        if not (match := _FLAG.match(rest)):
            word = rest.split()[0]
            rest = rest[len(word) :]
            if word.startswith("#"):  # a comment, to the end of its line
                rest = rest.partition("\n")[2]
            elif bare and "=" not in word and not _LITERAL_VARIABLE.fullmatch(word):
                flags[bare] = _value(word, bare, origin)
                notes.append(f"read '--{bare} {word}' as --{bare}={word}")
            elif "xla_" in word or (not flags and "/" in word):
                raise UsageError(
                    f"{word!r} is neither a flag nor a file of flags",
                    set_by=origin,
                    remedy="write --name=value, with spaces between flags",
                )
            else:
                notes.append(f"dropped {word!r}: XLA would ignore it, and every flag after it")
            bare = None
            continue
        name, raw, end = match["name"].replace("-", "_"), match["value"], match.end()
        if raw and raw[0] not in "'\"" and (glued := re.search(r"[,;]?--xla_", raw)):
            raw, end = raw[: glued.start()], match.start("value") + glued.start()
            notes.append(f"put the missing space after {name}")
        if match["lead"] != "--" or name != match["name"]:
            notes.append(f"read {match['lead']}{match['name']} as --{name}, with two plain dashes")
        earlier = flags.pop(name, None)
        flags[name] = None if raw is None else _value(raw, name, origin)
        if lost := lost_entries(name, earlier, flags[name]):
            notes.append(f"{name} is given twice, and the last one drops {lost}")
        bare = name if raw is None else None
        rest = rest[end:]
    return Parsed(flags, tuple(notes))


def word(name: str, value: str | None) -> str:
    if value is None:
        return f"--{name}"
    if re.search(r"""[\s'"\\]|[,;]$|--xla_""", value):  # quoted as XLA's own parser expects
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"--{name}={value}"


def render(flags: Mapping[str, str]) -> str:
    return " ".join(word(name, value) for name, value in flags.items())
