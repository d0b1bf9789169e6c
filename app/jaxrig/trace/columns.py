"""A long list of (number, number, object), in a fifth of the memory that tuples would take."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Row = TypeVar("Row", bound=tuple[float, float, Any])


class Columns(Sequence[Row]):
    def __init__(self, row: Callable[[float, float, Any], Row]) -> None:
        self._row, self._first, self._second = row, array("d"), array("d")
        self._objects: list[Any] = []

    def append(self, row: Row) -> None:
        self._first.append(row[0])
        self._second.append(row[1])
        self._objects.append(row[2])

    def pop(self) -> Row:
        return self._row(self._first.pop(), self._second.pop(), self._objects.pop())

    def sort(self) -> None:
        """By the first number."""
        order = np.argsort(self._first, kind="stable")
        self._first = array("d", np.take(self._first, order).tobytes())
        self._second = array("d", np.take(self._second, order).tobytes())
        self._objects = [self._objects[index] for index in order]

    def __len__(self) -> int:
        return len(self._objects)

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, self._first, self._second, self._objects)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return self._row(self._first[index], self._second[index], self._objects[index])
