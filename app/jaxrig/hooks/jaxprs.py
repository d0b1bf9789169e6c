"""Reading jaxprs and putting them together, alike on each JAX that jaxrig is tested on.

The launcher imports this with `plan`, so JAX is imported only inside the functions that need it.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

Atom = Any  # a Var or a Literal
Equation = Any
Jaxpr = Any  # open or closed: JAX has made the two one class since 0.11
PRODUCTS = ("dot_general", "conv_general_dilated")
# JAX marks the name stack of a gradient's equations with this, and so the names of its operations.
BACKWARD = "transpose("
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_SCRIPT = (_OUR_FOLDER + "rank", _OUR_FOLDER + "hooks", "<frozen")


@cache
def jax_folder() -> str:
    import jax

    return os.path.dirname(jax.__file__) + os.sep


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> dict[Atom, Any]:
    return dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))


def rebuilt(jaxpr: Jaxpr, equations: list[Equation], results: list[Atom]) -> Jaxpr:
    inner = opened(jaxpr).replace(eqns=equations, outvars=results)
    return inner if opened(jaxpr) is jaxpr else jaxpr.replace(jaxpr=inner)


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if hasattr(each, "eqns"):
                yield each


def equations_of(*jaxprs: Jaxpr) -> Iterator[Equation]:
    """With those of all the levels inside."""
    for jaxpr in jaxprs:
        for equation in jaxpr.eqns:
            yield equation
            yield from equations_of(*inner_jaxprs(equation))


def primitives(*jaxprs: Jaxpr) -> set[str]:
    return {equation.primitive.name for equation in equations_of(*jaxprs)}


def is_marked(equation: Equation, mark: str) -> bool:
    return mark in str(equation.source_info.name_stack)


def has_backward_pass(jaxpr: Jaxpr) -> bool:
    return any(is_marked(equation, BACKWARD) for equation in equations_of(jaxpr))


def products(equation: Equation) -> int:
    """How many products make one number of a matmul's or a convolution's result."""
    if equation.primitive.name == "dot_general":
        (contracting, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracting)
    kernel = equation.invars[1].aval
    return kernel.size // kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]


def flops(equation: Equation) -> int:
    return 2 * equation.outvars[0].aval.size * products(equation)


def states_precision(equation: Equation) -> bool:
    """`Precision.DEFAULT` is JAX's word for the fastest, and so states none."""
    from jax.lax import Precision

    return equation.params["precision"] not in (None, (Precision.DEFAULT, Precision.DEFAULT))


def scan_parts(scan: Equation) -> tuple[int, int]:
    """How many of its first arguments are constants, and how many of the next it carries."""
    params = scan.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].update(scan.invars).unpack()
    return len(list(constants)), len(list(carried))


def origin(jaxpr: Jaxpr) -> str:
    """Its function's name, file and line."""
    return opened(jaxpr).debug_info.func_src_info or ""


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    from jax.extend.core import Literal

    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_float(atom: Atom) -> bool:
    import jax.numpy as jnp

    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.floating)


def inlined(
    jaxpr: Jaxpr, arguments: Sequence[Atom], caller: Equation, own_lines: bool = False
) -> tuple[list[Equation], list[Atom]]:
    """A copy of its equations that reads `arguments`, in the scope of `caller`, and its results.

    Without `own_lines`, the copy has the caller's source line too.
    """
    from jax.extend.core import Literal, Var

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
    import jax
    from jax._src import config, core

    with contextlib.ExitStack() as contexts:
        for level in enclosing:
            if level.primitive.name == "shard_map":
                contexts.enter_context(core.extend_axis_env_nd(level.params["mesh"].shape.items()))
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


def frames(equation: Equation) -> Iterator[Any]:
    """From the innermost to the function that is differentiated, without JAX's own."""
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.file_name.startswith(_OUR_FOLDER + "rewrite"):
            return
        if not frame.file_name.startswith((jax_folder(), *_NOT_THE_SCRIPT)):
            yield frame


@cache
def short_name(file: str) -> str:
    return file.rpartition("-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)


def users_line(places: Iterable[tuple[str, int | None]]) -> str | None:
    """The first of these files and lines that is neither jaxrig's nor installed."""
    others = (_OUR_FOLDER, "<", os.path.dirname(os.__file__))
    for file, line in places:
        if "-packages" + os.sep not in file and not file.startswith(others):
            return f"{short_name(file)}:{line}"
    return None


def source(equation: Equation) -> str | None:
    """The user's own line, or where the whole model is installed, the library's."""
    places = [(frame.file_name, frame.line_num) for frame in frames(equation)]
    if not places:
        return None
    file, line = places[0]
    return users_line(places) or f"{short_name(file)}:{line}"


def scope(enclosing: Sequence[Equation], equation: Equation) -> str:
    names = (str(each.source_info.name_stack) for each in (*enclosing, equation))
    return "/".join(filter(None, names))
