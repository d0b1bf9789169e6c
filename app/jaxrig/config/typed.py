"""Plain data to the schema's dataclasses. OmegaConf cannot merge into nested frozen ones."""

from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from jaxrig.util.errors import UsageError, closest

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def help_for(key: str) -> str:
    """The command whose help lists a key."""
    section = key.partition(".")[0]
    command = {"target": "plan", "bench": "bench", "tune": "tune", "export": "export"}
    return f"`jaxrig {command.get(section, 'run')} --help`"


def _scalar(kind: type, value: Any, key: str) -> Any:
    if type(value) is kind or (kind, type(value)) in ((float, int), (str, int), (str, float)):
        return kind(value)
    if kind is int and isinstance(value, float) and value.is_integer():  # 1e3
        return int(value)
    if kind is bool and (value in (0, 1) or str(value).lower() in _BOOLEANS):
        return _BOOLEANS.get(str(value).lower(), bool(value))
    raise UsageError(f"{key} is {value!r}", remedy=f"give {_WORDS[kind]}")


def _dataclass(kind: Any, value: dict[str, Any], prefix: str) -> Any:
    known = {field.name: field for field in fields(kind)}
    for name in value.keys() - known.keys():
        raise UsageError(
            f"there is no config key {prefix}{name}",
            closest=closest(str(name), known),
            remedy=f"use one of {', '.join(known)}; see {help_for(f'{prefix}{name}')}",
        )
    for name in known.keys() - value.keys():
        if known[name].default is MISSING and known[name].default_factory is MISSING:
            raise UsageError(f"{prefix}{name} is missing", remedy="give it a value")
    return kind(**{name: build(known[name].type, value[name], prefix + name) for name in value})


def build(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as the annotation `kind` asks. `key` is its dotted name, for an error."""
    if kind is Any:
        return value
    if isinstance(kind, UnionType):  # always `X | None`
        return None if value is None else build(get_args(kind)[0], value, key)
    if kind in _WORDS:
        return _scalar(kind, value, key)
    if get_origin(kind) is tuple:
        if isinstance(value, str):  # a list of one
            value = [value]
        if not isinstance(value, list | tuple):
            raise UsageError(f"{key} is {value!r}", remedy=f"give a list, as in {key}=[a,b]")
        return tuple(build(get_args(kind)[0], item, key) for item in value)
    value = {} if value is None else value  # `flags:` with nothing under it
    if not isinstance(value, dict):
        raise UsageError(f"{key} is {value!r}", remedy="give it `name: value` pairs")
    if is_dataclass(kind):
        return _dataclass(kind, value, f"{key}." if key else "")
    assert get_origin(kind) is dict
    return {str(k): build(get_args(kind)[1], item, f"{key}.{k}") for k, item in value.items()}
