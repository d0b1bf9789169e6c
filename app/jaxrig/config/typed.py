"""The types of the config's values, and plain data to the schema's dataclasses, by pydantic.

The sections are dataclasses of the standard library, and only `build` imports pydantic: ranks get
a config that is checked already. So `dataclasses.replace` checks no type or bound, and only what a
section's `__post_init__` says of several keys together.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Annotated, Any, ClassVar

from annotated_types import Ge

from jaxrig.util.errors import UsageError, closest

# By pydantic's name for a fault. Its details fill the braces.
_REMEDIES = {
    "value_error": "{error}",
    "greater_than": "give a number above {gt:g}",
    "greater_than_equal": "give {ge:g} or more",
    "less_than": "give a number below {lt:g}",
    "less_than_equal": "give {le:,} or less: that is jaxrig's limit",
    "finite_number": "give a finite number",
    "int_parsing_size": "give a smaller number",
    "bool_type": "give true or false",
    "bool_parsing": "give true or false",
    "string_type": "give text",
    "tuple_type": "give a list, as in {key}=[a,b]",
}


@dataclass(frozen=True)
class Read:
    """A step before pydantic's own. It returns the value, or raises ValueError with the remedy."""

    step: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.step, handler(source))


def _number(value: Any) -> Any:
    """Pydantic would take true for 1, and the text 010 for 10."""
    if type(value) not in (int, float):
        raise ValueError("give a number")
    return value


def _whole(value: Any) -> Any:
    if type(value) not in (int, float) or value % 1:
        raise ValueError("give a whole number")
    return value


def _pairs(value: Any) -> Any:
    if not isinstance(value, dict | None):
        raise ValueError("give it `name: value` pairs")
    return value or {}  # a heading with nothing under it


def _chosen(allowed: tuple[str, ...], value: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"use one of {', '.join(allowed)}")
    return value


def one_of(*allowed: str) -> Read:
    return Read(partial(_chosen, allowed))


PAIRS = Read(_pairs)
LIST = Read(lambda value: [value] if isinstance(value, str) else value)
Integer = Annotated[int, Read(_whole)]
Real = Annotated[float, Read(_number)]
Whole = Annotated[Integer, Ge(0)]
Count = Annotated[Integer, Ge(1)]
Number = Annotated[Real, Ge(0)]
Pairs = Annotated[dict[str, Any], PAIRS]


class _UnknownKey(ValueError):
    pass


def only(known: Sequence[str]) -> Read:
    """Pairs with no other names."""

    def only_known(value: Any) -> Any:
        unknown = [name for name in _pairs(value) if name not in known]
        if unknown:
            raise _UnknownKey(str(unknown[0]), known)
        return value or {}

    return Read(only_known)


class Section:
    """The base of the schema's dataclasses."""

    __pydantic_config__: ClassVar = {"allow_inf_nan": False, "coerce_numbers_to_str": True}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        known = [field.name for field in fields(source) if field.compare]
        return only(known).__get_pydantic_core_schema__(source, handler)


def help_for(key: str) -> str:
    """The command whose help lists a key."""
    section = key.partition(".")[0]
    command = {"target": "plan", "bench": "bench", "tune": "tune", "export": "export"}
    return f"`jaxrig {command.get(section, 'run')} --help`"


def _explained(fault: Mapping[str, Any], section: str) -> UsageError:
    path = [name for name in (section, *fault["loc"]) if name and isinstance(name, str)]
    key, details = ".".join(path), fault.get("ctx", {})
    if isinstance(details.get("error"), _UnknownKey):
        name, known = details["error"].args
        key = ".".join([*path, name])
        return UsageError(
            f"there is no config key {key}",
            closest=closest(name, known),
            remedy=f"use one of {', '.join(known)}; see {help_for(key)}",
        )
    if fault["type"] == "missing":
        return UsageError(f"{key} is missing", remedy="give it a value")
    remedy = _REMEDIES.get(fault["type"], "{said}").format(key=key, said=fault["msg"], **details)
    if fault["loc"] and isinstance(fault["loc"][-1], int):
        key = f"an entry of {key}"
    return UsageError(f"{key} is {fault['input']!r}", remedy=remedy)


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def build(kind: Any, value: Any, section: str = "") -> Any:
    """`value` as the dataclass `kind`. `section` is its dotted name, for an error."""
    from pydantic_core import ValidationError

    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise _explained(error.errors()[0], section) from None
