"""Search a script, and the local modules that it imports, for a sign of ranks.

Nothing is imported or run: the launcher must not load JAX, and a script acts when it is imported.
Installed packages are left out, since Flax and Orbax ask for the process's index whoever calls
them. What cannot be found or parsed is passed over, and Python reports it when the script runs.
"""

import ast
import os
import sys
import warnings
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from jaxrig.job import rank_signs
from jaxrig.job.rank_signs import Names, Sign

MOST_FILES = 2000
MOST_BYTES = 8 * 2**20  # of all files together
_ABSOLUTE = ("abspath", "realpath", "resolve", "absolute")
_JOINING = ("join", "joinpath", "Path", "str", "fspath", "normpath", "as_posix")


@dataclass(frozen=True)
class Search:
    sign: str | None = None  # as in "data.py:12 has jax.process_index"
    whole: bool = True  # false if a limit kept a file from being read


@dataclass(frozen=True)
class _Facts:
    sign: Sign | None = None
    imports: tuple[str, ...] = ()  # a relative one starts with its dots
    folders: tuple[str, ...] = ()  # that it adds to sys.path


class _Paths:
    """Works out the usual spellings of a path. Any other raises ValueError."""

    def __init__(self, nodes: list[ast.AST], names: Names, file: str) -> None:
        self._names, self._file = names, file
        self._assigned = {
            names.of(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)
        }

    def of(self, node: ast.AST) -> str:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id="__file__"):
                return self._file
            case ast.Name(id=name) if name in self._assigned:
                return self.of(self._assigned[name])
            case ast.Attribute(attr="pardir"):
                return os.pardir
            case ast.Attribute(value=inner, attr="parent"):
                return os.path.dirname(self.of(inner))
            case ast.Subscript(ast.Attribute(inner, "parents"), ast.Constant(value=int(level))):
                return str(Path(self.of(inner)).parents[level])
            case ast.BinOp(left, ast.Div(), right):
                return os.path.join(self.of(left), self.of(right))
            case ast.BinOp(left, ast.Add(), right):
                return self.of(left) + self.of(right)
            case ast.JoinedStr(parts):
                return "".join(map(self.of, parts))
            case ast.FormattedValue(inner):
                return self.of(inner)
            case ast.Call():
                return self._of_call(node)
        raise ValueError(node)

    def _of_call(self, call: ast.Call) -> str:
        owner, _, function = self._names.of(call.func).rpartition(".")
        if function in ("getcwd", "cwd"):
            return os.curdir
        parts = [self.of(each) for each in call.args]
        if isinstance(call.func, ast.Attribute) and owner not in ("os", "os.path", "pathlib"):
            parts.insert(0, self.of(call.func.value))  # a method of a Path
        path = os.path.join("", *parts)
        if function == "dirname":
            return os.path.dirname(path)
        if function == "expanduser":
            return os.path.expanduser(path)
        if function in _ABSOLUTE:
            return os.path.abspath(path)
        if function in _JOINING:
            return path
        raise ValueError(call)


def _added_to_path(node: ast.AST, names: Names) -> list[ast.expr]:
    if isinstance(node, ast.Call) and names.of(node.func).startswith(("sys.path.", "site.add")):
        added = node.args[-1:]
    elif isinstance(node, ast.AugAssign) and names.of(node.target) == "sys.path":
        added = [node.value]
    else:
        return []
    if added and isinstance(added[0], ast.List | ast.Tuple):
        return added[0].elts
    return added


def _folders(nodes: list[ast.AST], names: Names, file: str) -> Iterator[str]:
    paths = _Paths(nodes, names, file)
    for node in nodes:
        for added in _added_to_path(node, names):
            try:
                yield paths.of(added)
            except (ValueError, IndexError, RecursionError):
                continue


def _imports(nodes: list[ast.AST], names: Names) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import():
                yield from (each.name for each in node.names)
            case ast.ImportFrom():  # each name may be a module
                start = "." * node.level + (f"{node.module}." if node.module else "")
                yield from (start + each.name for each in node.names)
            case ast.Call(function, [ast.Constant(value=str(name)), *_]):
                if names.of(function) in ("importlib.import_module", "__import__"):
                    yield name


@lru_cache(MOST_FILES)  # each arm of a bench asks anew
def _facts(source: bytes, file: str, strong: bool) -> _Facts:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
        names = Names(nodes)
        sign = rank_signs.first(nodes, names, strong)
        return _Facts(sign, tuple(_imports(nodes, names)), tuple(_folders(nodes, names, file)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return _Facts()


def _is_installed(spec: ModuleSpec) -> bool:
    places = spec.submodule_search_locations or [spec.origin or ""]
    return all({"site-packages", "dist-packages"}.intersection(Path(each).parts) for each in places)


def _shown(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


class _Reader:
    """Goes through the imports in their order, nearest first."""

    def __init__(self, folders: Sequence[str], strong: bool, own_package: str = "") -> None:
        self._strong = strong
        self._folders = [os.path.abspath(each) for each in folders]
        self._own_package = own_package  # it is read even where it is installed
        self._imports: deque[str] = deque()
        self._tried: set[tuple[str, int]] = set()
        self._files: set[str] = set()
        self._bytes = 0
        self._sign: str | None = None
        self._whole = True

    def _top_level(self, name: str) -> ModuleSpec | None:
        if not name.isidentifier() or name == "jaxrig":
            return None
        spec = PathFinder.find_spec(name, self._folders)
        elsewhere = name not in sys.stdlib_module_names and name != "__main__"
        if elsewhere and (spec is None or spec.origin is None):
            spec = find_spec(name) or spec  # pip install -e. With no dot, it imports nothing.
        if spec and _is_installed(spec) and name != self._own_package:
            return None
        return spec

    def _modules(self, name: str) -> Iterator[tuple[str, ModuleSpec]]:
        """Those that `import name` runs, each with the package of its relative imports."""
        parts = name.split(".")
        spec, depth = self._top_level(parts[0]), 1
        while spec:
            inside = spec.submodule_search_locations
            if not inside:
                yield ".".join(parts[: depth - 1]), spec
                return
            yield ".".join(parts[:depth]), spec
            if depth == len(parts):
                return
            spec = PathFinder.find_spec(parts[depth], list(inside))
            depth += 1

    def _source(self, file: str, loader: object) -> bytes:
        if os.path.isfile(file):
            with open(file, "rb") as opened:
                return opened.read(MOST_BYTES + 1)
        if hasattr(loader, "archive") and hasattr(loader, "get_data"):  # in a zip file
            return loader.get_data(file)
        return b""  # reading a pipe would empty it

    def read(self, file: str, package: str = "", loader: object = None) -> None:
        if self._sign or file in self._files:
            return
        self._files.add(file)
        try:
            source = self._source(file, loader)
        except OSError:
            return
        if len(self._files) > MOST_FILES or self._bytes + len(source) > MOST_BYTES:
            self._whole = False
            return
        self._bytes += len(source)
        facts = _facts(source, file, self._strong)
        if facts.sign:
            self._sign = f"{_shown(file)}:{facts.sign.line} has {facts.sign.name}"
        added = [os.path.abspath(each) for each in facts.folders if "\0" not in each]
        self._folders = list(dict.fromkeys([*self._folders, *added]))
        parents = package.split(".")
        for name in facts.imports:
            level = len(name) - len(name.lstrip("."))
            if level == 0:
                self._imports.append(name)
            elif package and level <= len(parents):
                self._imports.append(".".join([*parents[: len(parents) - level + 1], name[level:]]))

    def follow(self, *names: str) -> Search:
        self._imports.extend(names)
        while self._imports and not self._sign:
            name = self._imports.popleft()
            attempt = (name, len(self._folders))  # a new folder may hold it
            if attempt in self._tried:
                continue
            self._tried.add(attempt)
            for package, spec in self._modules(name):
                if spec.origin and spec.origin.endswith(".py"):
                    self.read(spec.origin, package, spec.loader)
        return Search(self._sign, self._whole)


def search(script: Sequence[str], python_path: str = "", strong: bool = False) -> Search:
    """`script` is the words after `--`, and `python_path` the PYTHONPATH that it will have."""
    others = [each for each in python_path.split(os.pathsep) if each]
    if script[0] == "-m":
        module = script[1]
        reader = _Reader([os.curdir, *others], strong, own_package=module.partition(".")[0])
        return reader.follow(f"{module}.__main__")
    path = os.path.abspath(script[0])
    if os.path.isdir(path) or (os.path.isfile(path) and zipfile.is_zipfile(path)):
        return _Reader([path, *others], strong).follow("__main__")
    reader = _Reader([os.path.dirname(os.path.realpath(path)), *others], strong)
    reader.read(path)
    return reader.follow()
