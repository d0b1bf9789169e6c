"""Names of earlier releases, forwarded to where they are today. Nothing in jaxrig uses them.

Each module here stands for one package of an earlier release (`top` for the modules outside any
package), and has up to two tables:

    MODULES = {"slurm": "jaxrig.cluster.slurm"}                     a module that has moved
    NAMES = {"failure": {"of_signal": "jaxrig.errors:of_signal"}}   a name that has left its module

A name whose arguments have changed is forwarded to an adapter in the same file. The tables are
read only when a look-up fails, so today's code pays nothing for them.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def _entry(module: str, table: str) -> Any:
    """What a table says of `jaxrig.package.module`, or of `jaxrig.module`."""
    package, _, name = module.removeprefix("jaxrig.").rpartition(".")
    tables = f"{__name__}.{package or 'top'}"
    if "." in package or find_spec(tables) is None:
        return None
    return getattr(importlib.import_module(tables), table, {}).get(name)


def _missing_names(module: str, moved_to: str | None) -> Callable[[str], Any]:
    """The `__getattr__` of a module, which Python calls for a name that the module lacks."""

    def look_up(name: str) -> Any:
        if name == "__all__":  # for `import *`
            present = vars(importlib.import_module(moved_to or module))
            names = [*present, *(_entry(module, "NAMES") or {})]
            return [name for name in names if not name.startswith("_")]
        if not name.startswith("__"):
            if place := (_entry(module, "NAMES") or {}).get(name):
                owner, _, attribute = place.partition(":")
                return getattr(importlib.import_module(owner), attribute)
            if moved_to:
                return getattr(importlib.import_module(moved_to), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return look_up


class _Forwarder:
    """An import finder, and the loader of the modules that have moved."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: Any) -> ModuleSpec | None:
        if not name.startswith("jaxrig.") or name.startswith(__name__):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            loader: Any = self
            return ModuleSpec(name, loader) if _entry(name, "MODULES") else None
        if spec.loader and spec.submodule_search_locations is None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                vars(module).setdefault("__getattr__", _missing_names(name, None))

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default module will do."""

    def exec_module(self, module: ModuleType) -> None:
        moved_to = _entry(module.__name__, "MODULES")
        vars(module)["__getattr__"] = _missing_names(module.__name__, moved_to)


def install() -> None:
    sys.meta_path.insert(0, _Forwarder())
