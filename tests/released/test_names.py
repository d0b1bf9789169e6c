"""Every public name of a release still imports from its path, and takes the same calls."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

pytestmark = pytest.mark.ranks  # it imports JAX
LINES = {
    f"{path.parent.name}-{line.split()[0]}": line
    for path in sorted(Path(__file__).parent.glob("*/names.txt"))
    for line in path.read_text().splitlines()[1:]
}


def check_calls(function, parameters):
    positional, _, keywords = parameters.partition("*")
    positional, keywords = (part.replace(",", " ").split() for part in (positional, keywords))

    def names(words, required=False):
        return [word.rstrip("=") for word in words if not (required and word.endswith("="))]

    signature = inspect.signature(function)
    signature.bind(*names(positional, True), **dict.fromkeys(names(keywords, True)))
    signature.bind(*names(positional), **dict.fromkeys(names(keywords)))
    signature.bind(**dict.fromkeys(names(positional + keywords)))


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_the_names_of_a_module(line):
    module, *entries = line.split()
    root = importlib.import_module(module)
    for entry in entries:
        dotted, is_function, parameters = entry.removesuffix(")").partition("(")
        *classes, name = dotted.split(".")
        owner = getattr(root, classes[0]) if classes else root
        if is_function:
            check_calls(getattr(owner, name), parameters)
        elif not hasattr(owner, name):  # a field without a default
            declared = [
                getattr(base, "__annotations__", {}) for base in getattr(owner, "__mro__", ())
            ]
            assert any(name in annotations for annotations in declared), dotted
        if classes and dataclasses.is_dataclass(owner):  # a new field must have a default
            for field in dataclasses.fields(owner):
                optional = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
                assert optional or f"{classes[0]}.{field.name}" in entries


def test_what_was_never_there_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("jaxrig.launch.nothing")
    assert not hasattr(importlib.import_module("jaxrig.launch.slurm"), "nothing")


@pytest.mark.parametrize(
    ("module", "name"),
    [("launch.slurm", "detect"), ("launch.job", "settings"), ("launch.failure", "last_error")],
)
def test_a_star_import_has_the_names_that_moved(module, name):
    names = {}
    exec(f"from jaxrig.{module} import *", names)
    assert callable(names[name])
