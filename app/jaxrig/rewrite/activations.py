"""Keep activations in bf16 on their way from one rounded matmul to the next.

The kernels between matmuls are bound by memory, and XLA stores a value in the type that it has.
So sums of residuals, activation functions and changes of layout get bf16 operands and results.
A norm reads those and computes in fp32. Whatever reaches a softmax, the loss or a matmul that is
not rounded, with no rounded matmul in between, stays as it is.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import jax.numpy as jnp
from jax.extend.core import Var

from jaxrig.hooks import jaxprs
from jaxrig.hooks.jaxprs import Atom, Equation
from jaxrig.rewrite import bf16, record
from jaxrig.rewrite.body import Body, Site
from jaxrig.rewrite.editing import Editor, Pass, Rounding

NAME = "activations"
_ARITHMETIC = frozenset(
    "add div erf erfc integer_pow logistic max min mul neg select_n square sub tanh".split()  # noqa: SIM905
)
_MOVES = frozenset(
    """concatenate copy name reshape rev sharding_constraint slice split squeeze
    transpose""".split()  # noqa: SIM905
)
_OF_NORMS = frozenset(["broadcast_in_dim", "convert_element_type", "reduce_sum", "rsqrt", "sqrt"])


def _is_relu(equation: Equation) -> bool:
    """Its derivative is its own, so it is not edited. It rounds nothing, and XLA sees that."""
    is_call = equation.primitive.name == "custom_jvp_call"
    return is_call and jaxprs.primitives(equation.params["call_jaxpr"]) <= {"jit", "max"}


def _between_matmuls(body: Body, roundings: Sequence[Rounding]) -> set[Atom]:
    """The values that go into a rounded matmul, and into nothing that needs fp32."""
    rounded = {each.equation: each.inputs or each.equation.invars for each in roundings}
    feeding: set[Atom] = set()
    as_statistic: set[Atom] = set()  # these get there only through a norm's sum
    exact = set(jaxprs.variables(body.results))
    for equation in reversed(body.equations):
        name, results = equation.primitive.name, set(equation.outvars)
        inputs = jaxprs.variables(equation.invars)
        if equation in rounded:
            feeding.update(jaxprs.variables(rounded[equation]))
        elif not results & (feeding | as_statistic | exact):
            continue  # it is inside a fused attention
        elif not (name in _ARITHMETIC | _MOVES | _OF_NORMS or _is_relu(equation)):
            exact.update(inputs)
        elif name == "reduce_sum" and results & (feeding | as_statistic):
            as_statistic.update(inputs)  # also where a batch norm returns it
        elif results & exact:
            exact.update(inputs)
            as_statistic.update(inputs if results & (feeding | as_statistic) else ())
        else:
            (feeding if results & feeding else as_statistic).update(inputs)
    return feeding - exact


def _chosen(editor: Editor, body: Body) -> dict[Equation, Site]:
    """Each with the site of the latest matmul before it."""
    own = [each for each in editor.roundings if each.level is body.level]
    rounded = {each.equation: each.site._replace(part=NAME) for each in own}
    between = _between_matmuls(body, own)
    latest: dict[Atom, Site] = {}
    narrow: set[Atom] = set()
    statistics: set[Atom] = set()
    chosen = {}
    for equation in body.equations:
        name, results = equation.primitive.name, equation.outvars
        inputs = jaxprs.variables(equation.invars)
        following = [var for var in inputs if var in latest and var not in statistics]
        if equation in rounded:
            latest[results[0]] = rounded[equation]
            narrow.update(results)
        elif name == "reduce_sum" or (not following and statistics.intersection(inputs)):
            statistics.update(results)
        elif following:
            site = max((latest[var] for var in following), key=lambda site: site.depth)
            latest |= dict.fromkeys(results, site)
            is_residual = name == "add" and len(following) == 2
            if statistics.intersection(inputs) or not (is_residual or narrow.intersection(inputs)):
                continue
            is_wide = all(var.aval.dtype == jnp.float32 for var in results)
            if name in _ARITHMETIC | _MOVES and is_wide and between.issuperset(results):
                chosen[equation] = site
            if (equation in chosen and not editor.error(site)) or _is_relu(equation):
                narrow.update(results)
    return chosen


class _Twins:
    """Of fp32 values, in bf16. Each is cast once, so its gradients are summed in bf16 too."""

    def __init__(self, body: Body, on_cpu: bool) -> None:
        self._body, self._on_cpu = body, on_cpu
        self._known: dict[Atom, Atom] = {}

    def _of(self, atom: Atom, place: Equation, casts: list[Equation]) -> Atom:
        if atom.aval.dtype != jnp.float32:
            return atom
        key = atom if isinstance(atom, Var) else id(atom)
        if key not in self._known:
            self._known[key] = bf16.narrow(atom)
            casts += bf16.cast(atom, self._known[key], place, self._on_cpu)
        return self._known[key]

    def narrowed(self, equation: Equation) -> list[Equation]:
        equations: list[Equation] = []
        size = equation.outvars[0].aval.size
        # The gradient of a bias or a scale is a sum over all tokens, which must be in fp32.
        if any(self._body.is_learned(each) and each.aval.size < size for each in equation.invars):
            wide = [Var(var.aval) for var in equation.outvars]
            equations.append(equation.replace(outvars=wide))
            results = [self._of(var, equation, equations) for var in wide]
        else:
            operands = [self._of(atom, equation, equations) for atom in equation.invars]
            results = list(map(bf16.narrow, equation.outvars))
            equations.append(equation.replace(invars=operands, outvars=results))
        for twin, var in zip(results, equation.outvars, strict=True):
            self._known[var] = twin
            equations += bf16.cast(twin, var, equation, self._on_cpu)
        return equations


def _edit(editor: Editor, body: Body, equations: Iterable[Equation]) -> Iterator[Equation]:
    equations = list(equations)  # the passes before this one must have finished
    chosen, twins = _chosen(editor, body), _Twins(body, editor.settings.capability is None)
    noted: set[Site] = set()
    for equation in equations:
        site = chosen.get(equation)
        if site is None:
            yield equation
            continue
        error = editor.error(site)
        reason = editor.exclusion(body, equation)
        if error:
            reason = f"in bf16 it {record.would_be_off(error)}"
        if site not in noted:
            noted.add(site)
            fields = {"operation": "activation", "reason": reason, "error": error}
            editor.note(body.enclosing, equation, rewrite=NAME, **fields)
        if reason:
            yield equation
            continue
        if len(equation.invars) > 1 or equation.primitive.name in _ARITHMETIC:  # it may round
            editor.rounds(body, site, equation, rounded=partial(bf16.rounded, equation))
        yield from twins.narrowed(equation)


def _summary(entries: Sequence[record.Entry]) -> str:
    return "activations in bf16"


PASS = Pass(name=NAME, edit=_edit, summary=_summary)
