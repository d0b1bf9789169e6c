"""Taking jaxprs apart and putting them together, alike on each JAX that jaxrig is tested on."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config
from jax._src.core import extend_axis_env_nd
from jax.extend.core import Literal, Var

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


def matching_pattern(
    patterns: Sequence[str], enclosing: Sequence[Any], equation: Any
) -> str | None:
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


Atom = Any  # a Var or a Literal
Equation = Any
Jaxpr = Any  # open or closed: JAX has made the two one class since 0.11


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> dict[Var, Any]:
    return dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))


def rebuilt(jaxpr: Jaxpr, equations: list[Equation], results: list[Atom]) -> Jaxpr:
    inner = opened(jaxpr).replace(eqns=equations, outvars=results)
    return inner if opened(jaxpr) is jaxpr else jaxpr.replace(jaxpr=inner)


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if hasattr(each, "eqns"):
                yield each


def everything_in(equation: Equation) -> Iterator[Equation]:
    for jaxpr in inner_jaxprs(equation):
        for inner in jaxpr.eqns:
            yield inner
            yield from everything_in(inner)


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_float(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.floating)


def inlined(
    jaxpr: Jaxpr, arguments: Sequence[Atom], caller: Equation, own_lines: bool = False
) -> tuple[list[Equation], list[Atom]]:
    """A copy of its equations that reads `arguments`, in the scope of `caller`, and its results.

    Without `own_lines`, the copy has the caller's source line too.
    """
    inner = opened(jaxpr)
    names = dict(zip(inner.invars, arguments, strict=True))
    names |= {var: Literal(value, var.aval) for var, value in constants(jaxpr).items()}

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

    equations = []
    for equation in inner.eqns:
        inputs = renamed(equation.invars)
        names |= {var: Var(var.aval) for var in equation.outvars}
        place = equation.source_info if own_lines else caller.source_info
        stack = caller.source_info.name_stack + equation.source_info.name_stack
        equations.append(
            equation.replace(
                invars=inputs,
                outvars=renamed(equation.outvars),
                source_info=place.replace(name_stack=stack),
            )
        )
    return equations, renamed(inner.outvars)


def traced(
    function: Callable[..., Any],
    arguments: Sequence[Atom],
    place: Equation,
    enclosing: Sequence[Equation],
) -> Jaxpr:
    """With the arguments' shardings, on the mesh of the equation `place`, and inside any shard_map
    among those that enclose it. JAX has no public way to go back into one."""
    with contextlib.ExitStack() as contexts:
        for level in enclosing:
            if level.primitive.name == "shard_map":
                contexts.enter_context(extend_axis_env_nd(level.params["mesh"].shape.items()))
                contexts.enter_context(config._check_vma(level.params["check_vma"]))
        contexts.enter_context(place.ctx.manager)
        return jax.make_jaxpr(function)(*(atom.aval for atom in arguments))


def in_place_of(old: Equation, jaxpr: Jaxpr, arguments: Sequence[Atom]) -> list[Equation]:
    """The jaxpr's equations, with its one result under the name of `old`'s."""
    equations, (result,) = inlined(jaxpr, arguments, old)
    (wanted,) = old.outvars
    # As text, a type has its explicit sharding, and not the mesh whose axes XLA is left to choose.
    if str(result.aval.update(weak_type=False)) != str(wanted.aval.update(weak_type=False)):
        raise TypeError(f"the replacement gives {result.aval}, and not {wanted.aval}")
    maker = next(each for each in equations if any(var is result for var in each.outvars))
    maker.outvars[maker.outvars.index(result)] = wanted
    return equations


def alive(equations: Sequence[Equation], results: Sequence[Atom]) -> list[Equation]:
    """Those that a result needs, or that have an effect."""
    needed, kept = set(variables(results)), []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return kept[::-1]
