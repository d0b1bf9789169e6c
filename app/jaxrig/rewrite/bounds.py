"""What a mask that comes from data can keep at most.

`padding & causal` is no constant, and yet it keeps no later key. The kernel skips those if it is
told so.
"""

import numpy as np

from jaxrig.hooks.jaxprs import Atom
from jaxrig.rewrite.attention import Step
from jaxrig.rewrite.body import IDENTITIES, Body, Known, kept_axes


def _anything(atom: Atom) -> np.ndarray:
    return np.ones([1] * atom.aval.ndim, bool)


def _is_zero(body: Body, known: Known, atom: Atom) -> bool:
    value = known.value(body, atom)
    return value is not None and not value.any()


def _nonzero_at_most(body: Body, known: Known, atom: Atom) -> np.ndarray:
    value = known.value(body, atom)
    if value is not None:
        return value != 0
    if atom in body.outer:
        return _nonzero_at_most(body.outer[atom].body, known, body.outer[atom].atom)
    maker = body.maker(atom)
    if maker is None or not maker.invars:
        return _anything(atom)
    name, bound = maker.primitive.name, _anything(atom)
    is_test = name in ("ne", "gt") and _is_zero(body, known, maker.invars[1])
    if is_test or name in IDENTITIES or name == "convert_element_type":
        return bound & _nonzero_at_most(body, known, maker.invars[0])
    if name in ("and", "mul"):
        left, right = (_nonzero_at_most(body, known, each) for each in maker.invars)
        return left & right
    moves = kept_axes(maker)
    if moves is None:
        return bound
    source, shape = _nonzero_at_most(body, known, maker.invars[0]), list(bound.shape)
    for axis, target in moves.items():
        shape[target] = source.shape[axis]
    order = sorted(range(source.ndim), key=lambda axis: moves.get(axis, 0))
    return source.transpose(order).reshape(shape)


def kept_at_most(body: Body, known: Known, mask: Step) -> np.ndarray:
    """Like its operand, with length 1 along the axes that it does not vary on."""
    atom = mask.operand.atom
    if mask.operand.parts:
        return _anything(atom)
    if mask.keeps_where:
        return _nonzero_at_most(body, known, atom)
    maker = body.maker(atom)
    name = maker.primitive.name if maker else None
    if maker and (name == "not" or (name == "eq" and _is_zero(body, known, maker.invars[1]))):
        return _anything(atom) & _nonzero_at_most(body, known, maker.invars[0])
    return _anything(atom)
