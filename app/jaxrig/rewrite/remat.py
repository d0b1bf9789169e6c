"""Recompute a loss's blocks in the backward pass, in place of keeping their activations.

No repeats are looked for. A block ends where fewest activations are alive, which in a residual
network is after each sum, and the body of a scan is a block. One with a single matmul, as the head
is, would save little and is left. Random numbers are recomputed from the same keys, so dropout
keeps its masks. `fitting` decides how much is recomputed.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import jax

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation, Jaxpr
from jaxrig.rewrite import record
from jaxrig.rewrite.body import Body
from jaxrig.rewrite.editing import Editor, Pass

_LOOK_AHEAD = 8  # matmuls, which spans an attention that is written out
_LAYER_PRODUCTS = 16  # a scan's body with more holds several layers
_CHECKPOINTS = frozenset(["checkpoint", "remat2"])


def _is_costly(primitive: Any, *_: Any, **params: Any) -> bool:
    """A batched matmul is left out: its result may be an attention's scores."""
    if primitive.name == "dot_general":
        return not params["dimension_numbers"][1][0]
    return primitive.name in jaxprs.PRODUCTS or "attention_fwd" in primitive.name


# What is recomputed, from less to more, with JAX's policy for what is kept.
POLICIES = {"all but the matmuls' outputs": _is_costly, "everything": None}


def _names(equations: Iterable[Equation]) -> list[str]:
    """Of their primitives, with those of all the levels inside."""
    return [
        each.primitive.name
        for equation in equations
        for each in (equation, *jaxprs.equations_of(*jaxprs.inner_jaxprs(equation)))
    ]


def _products(equations: Iterable[Equation]) -> int:
    return sum(name in jaxprs.PRODUCTS for name in _names(equations))


def _is_layer_loop(equation: Equation) -> bool:
    return equation.primitive.name == "scan" and _products([equation]) > 0


def _activations(body: Body, weights: set[Atom], active: set[Atom]) -> set[Atom]:
    """What follows from a matmul or a lookup that has an operand other than weights."""
    for equation in body.equations:
        inputs = set(jaxprs.variables(equation.invars))
        applies = not {*jaxprs.PRODUCTS, "gather"}.isdisjoint(_names([equation]))
        if inputs & active or (applies and inputs - weights):
            active.update(equation.outvars)
        elif inputs & weights:
            weights.update(equation.outvars)
    return {var for var in active if getattr(var.aval, "ndim", 0) > 1}  # not a norm's statistics


def _pieces(body: Body, activations: set[Atom]) -> Iterator[list[Equation]]:
    alive, counts = activations.intersection(jaxprs.variables(body.results)), []
    for equation in reversed(body.equations):
        counts.append(max(len(alive), 1))  # after the head there may be none
        alive.difference_update(equation.outvars)
        alive.update(activations.intersection(jaxprs.variables(equation.invars)))
    counts.reverse()
    products = list(accumulate(_products([each]) for each in body.equations))
    start = 0
    for end, count in enumerate(counts, 1):
        horizon = bisect_left(products, products[end - 1] + _LOOK_AHEAD)
        if count <= min(counts[end:horizon], default=count):
            yield body.equations[start:end]
            start = end


def _checkpointed(editor: Editor, body: Body, piece: list[Equation], in_scan: bool) -> Equation:
    made = {var: None for equation in piece for var in equation.outvars}
    inside = set(map(id, piece))
    read = (var for equation in piece for var in jaxprs.variables(equation.invars))
    inputs = [var for var in dict.fromkeys(read) if var not in made]
    outputs = [
        var
        for var in made
        if body.is_returned(var) or not inside.issuperset(map(id, body.users(var)))
    ]
    recomputed = editor.settings.recomputed or ""
    first = next(each for each in piece if _products([each]))
    editor.note((), first, rewrite="remat", operation="block", detail=recomputed)
    # A scan keeps XLA from merging the two computations, as a barrier must elsewhere.
    marked = jax.checkpoint(lambda x: -x, policy=POLICIES[recomputed], prevent_cse=not in_scan)
    (like,) = jax.make_jaxpr(marked)(0.0).eqns
    inner = like.params["jaxpr"]
    unnamed = inner.debug_info._replace(arg_names=None, result_paths=None)
    inner = inner.replace(invars=inputs, outvars=outputs, eqns=piece, debug_info=unnamed)
    place = piece[-1].source_info.replace(name_stack=like.source_info.name_stack)
    return like.replace(inputs, outputs, params=like.params | {"jaxpr": inner}, source_info=place)


def _is_block(piece: Sequence[Equation], least: int) -> bool:
    """Not with a checkpoint of the script's own, nor with an effect, which would happen twice."""
    if any(each.effects or _is_layer_loop(each) for each in piece):
        return False
    return _products(piece) >= least and _CHECKPOINTS.isdisjoint(_names(piece))


def _in_scan(editor: Editor, scan: Equation) -> Equation:
    jaxpr, (constants, carried) = scan.params["jaxpr"], jaxprs.scan_parts(scan)
    inputs = jaxprs.opened(jaxpr).invars
    body = Body(jaxpr, [False] * len(inputs))
    if _is_block(body.equations, least=1) and _products(body.equations) <= _LAYER_PRODUCTS:
        equations = [_checkpointed(editor, body, body.equations, in_scan=True)]
    else:
        equations = _in_blocks(
            editor, body, set(inputs[:constants]), set(inputs[constants:][:carried])
        )
    edited = jaxprs.rebuilt(jaxpr, equations, body.results)
    return scan.replace(params=scan.params | {"jaxpr": edited})


def _in_blocks(editor: Editor, body: Body, weights: set[Atom], active: set[Atom]) -> list[Equation]:
    equations = []
    for piece in _pieces(body, _activations(body, weights, active)):
        if _is_block(piece, least=2):
            equations.append(_checkpointed(editor, body, piece, in_scan=False))
        else:
            equations += [_in_scan(editor, e) if _is_layer_loop(e) else e for e in piece]
    return equations


def _finish(editor: Editor, jaxpr: Jaxpr) -> Jaxpr:
    inputs, before = jaxprs.opened(jaxpr).invars, len(editor.entries)
    body = Body(jaxpr, [False] * len(inputs), eager=editor.eager)
    equations = _in_blocks(editor, body, set(inputs), set())
    if len(editor.entries) > before:
        return jaxprs.rebuilt(jaxpr, equations, body.results)
    reason = "no block is left to recompute"
    editor.entries.append(record.Entry(rewrite="remat", operation="function", reason=reason))
    return jaxpr


def _summary(entries: Sequence[record.Entry]) -> str:
    return f"{entries[0].detail} recomputed in {record.counted(len(entries), 'block')}"


PASS = Pass(name="remat", finish=_finish, summary=_summary, doing="recomputing in")
