"""Where the options of each Hydra group are found: in the package, then in the user's presets."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from jaxrig import paths
from jaxrig.errors import UsageError, closest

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
