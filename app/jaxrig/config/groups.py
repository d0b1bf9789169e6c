"""Hydra's groups: where their options are found, and what each option and key means."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from jaxrig.config.overrides import spelt
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, closest

GROUPS = ("gpu", "xla", "nccl", "precision", "model", "parallel", "workload", "rewrite")
COMBINED = ("rewrite",)  # a list of options merges into one
LAYERED = ("xla", "nccl")  # their options combine, and stay apart so that values keep their origin
_config_path: list[Path] = []


def packaged_dir() -> Path:
    return paths.conf_dir()


def search_also(folder: Path | None) -> None:
    """Options are found in this folder too: that of --config-path, or of the experiment file."""
    _config_path[:] = [] if folder is None else [folder.absolute()]


def user_dirs() -> list[Path]:
    folders = {folder.resolve(): folder for folder in (*_config_path, paths.presets_dir())}
    folders.pop(packaged_dir().resolve(), None)
    return [folder for folder in folders.values() if folder.is_dir()]


@cache
def packaged(name: str) -> Any:
    """A packaged YAML file as plain data."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load((packaged_dir() / f"{name}.yaml").read_text(encoding="utf-8"), loader)


def default_option(group: str) -> str:
    entries = (entry for entry in packaged("config")["defaults"] if isinstance(entry, dict))
    return next(entry[group] for entry in entries if group in entry)


def is_section(key: str) -> bool:
    """Whether other keys lie under this one."""
    value = packaged("config")
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return key in GROUPS or isinstance(value, dict)


def options(group: str, root: Path) -> list[str]:
    return sorted(path.stem for path in (root / group).glob("*.yaml"))


def check_option(group: str, name: str) -> None:
    ours = options(group, packaged_dir())
    theirs = {option: root for root in user_dirs() for option in options(group, root)}
    if name in ours and name in theirs:  # Hydra would ignore the user's file without a word
        raise UsageError(
            f"{theirs[name] / group / name}.yaml has the name of a built-in option",
            remedy="rename the file",
        )
    known = [*ours, *theirs]
    if name not in known:
        misnamed = any((root / group / f"{name}.yml").exists() for root in user_dirs())
        raise UsageError(
            f"there is no option {group}={name}",
            closest=closest(name.lower(), known),
            remedy=f"rename {name}.yml to {name}.yaml"
            if misnamed
            else f"use one of {', '.join(known)}",
        )


_FILLED_BY_GROUPS = ("xla.options", "nccl.options")


@dataclass(frozen=True)
class Key:
    name: str
    default: str | None  # None: the chosen option sets it
    meaning: str


def _comment(lines: list[str], key: yaml.Node, value: yaml.Node) -> str:
    """The comment after a key, or else the comment lines just above it."""
    number = key.start_mark.line
    end = value.end_mark if value.end_mark.line == number else key.end_mark
    if after := lines[number][end.column :].partition("# ")[2]:
        return after.strip()
    above: list[str] = []
    while number > 0 and re.match(r"\s*# (?!@package)", lines[number - 1]):
        number -= 1
        above.insert(0, lines[number].strip("# "))
    is_only_key = len(lines) == len(above) + 1
    if number == 0 and not is_only_key:  # the comment is about the whole file
        return ""
    return " ".join(above)


def _keys_of(name: str, prefix: str = "") -> Iterator[Key]:
    text = (packaged_dir() / f"{name}.yaml").read_text(encoding="utf-8")
    lines = text.splitlines()
    if text.startswith("# @package _global_"):
        prefix = ""

    def walk(node: yaml.Node, data: dict[str, Any], prefix: str) -> Iterator[Key]:
        for key, value in node.value:
            full, default = prefix + key.value, data[key.value]
            if isinstance(default, dict) and default and not full.endswith((".flags", ".env")):
                if prefix and (meaning := _comment(lines, key, value)):
                    yield Key(full, None, meaning)
                yield from walk(value, default, f"{full}.")
            elif key.value != "defaults" and full not in _FILLED_BY_GROUPS:
                yield Key(full, spelt(default), _comment(lines, key, value))

    root = yaml.compose(text)
    assert root is not None
    return walk(root, packaged(name), prefix)


@cache
def keys() -> dict[str, Key]:
    """Those of config.yaml, and those that only the options of a group set."""
    found = {key.name: key for key in _keys_of("config")}
    for group in ("gpu", "model", "precision", "parallel", "workload"):
        for option in options(group, packaged_dir()):
            if (group, option) == ("model", "auto"):  # a table of options, and no option
                continue
            for key in _keys_of(f"{group}/{option}", f"{group}."):
                known = found.setdefault(key.name, Key(key.name, None, key.meaning))
                if not known.meaning:
                    found[key.name] = Key(key.name, known.default, key.meaning)
    return found


def summary(option: Path) -> str:
    """The first sentence of the comment that opens an option's file."""
    with option.open(encoding="utf-8-sig", errors="replace") as file:
        opening = re.match(r"(#.*\n)*", file.read(2000))
    assert opening is not None
    lines = [line.lstrip("# ") for line in opening[0].splitlines() if "@package" not in line]
    return re.split(r"(?<=\.)\s+(?=[A-Z])", " ".join(lines), maxsplit=1)[0]
