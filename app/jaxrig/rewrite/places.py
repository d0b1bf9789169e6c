"""Where in the user's code an equation was made, and whether `rewrite.exclude` names that."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import jax

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _frames(equation: Any) -> Iterator[Any]:
    """From the innermost to the function that is differentiated, without JAX's own."""
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.file_name.startswith(_OUR_FOLDER + "rewrite"):
            return
        if not frame.file_name.startswith((JAX_FOLDER, _OUR_FOLDER + "rank", "<frozen")):
            yield frame


def _is_installed(file: str) -> bool:
    return "-packages" + os.sep in file or file.startswith(os.path.dirname(os.__file__))


@cache
def short_name(file: str) -> str:
    return file.rpartition("-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)


def source(equation: Any) -> str | None:
    """The user's own line, or where the whole model is installed, the library's."""
    frames = list(_frames(equation))
    own = [frame for frame in frames if not _is_installed(frame.file_name)] or frames
    return f"{short_name(own[0].file_name)}:{own[0].line_num}" if own else None


def scope(enclosing: Sequence[Any], equation: Any) -> str:
    names = (str(each.source_info.name_stack) for each in (*enclosing, equation))
    return "/".join(filter(None, names))


def _runs_of(path: str) -> set[str]:
    """a/b/c gives a, a/b, b/c and so on, so that a pattern may name any stretch of it."""
    parts = path.split("/")
    ends = range(1, len(parts) + 1)
    return {"/".join(parts[start:end]) for end in ends for start in range(end)}


def matching(patterns: Sequence[str], enclosing: Sequence[Any], equation: Any) -> str | None:
    """The first pattern that names one of its scopes, files, lines or functions."""
    if not patterns:
        return None
    scopes = scope(enclosing, equation)
    names = _runs_of(scopes) | _runs_of(scopes.replace("(", "/").replace(")", ""))
    for each in (*enclosing, equation):
        for frame in _frames(each):
            file = os.path.basename(frame.file_name)
            names |= _runs_of(frame.file_name) | _runs_of(frame.function_name.replace(".", "/"))
            names |= {frame.function_name, f"{file}:{frame.line_num}"}
            names.add(f"{short_name(frame.file_name)}:{frame.line_num}")
    for pattern in patterns:
        if any(fnmatchcase(name, pattern.removeprefix("./").rstrip("/")) for name in names):
            return pattern
    return None
