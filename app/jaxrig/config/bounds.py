"""Checks of a config value's range, for the schema."""

import math

from jaxrig.util.errors import UsageError


def at_most(ceiling: int, section: str, owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and value > ceiling:
            raise UsageError(
                f"{section}.{name} is {value}, and jaxrig's limit is {ceiling}",
                remedy=f"give {ceiling} or less",
            )


def at_least(floor: float, section: str, owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and not (math.isfinite(value) and value >= floor):
            raise UsageError(f"{section}.{name} is {value}", remedy=f"give {floor} or more")


def one_of(key: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise UsageError(f"{key} is {value!r}", remedy=f"use one of {', '.join(allowed)}")
