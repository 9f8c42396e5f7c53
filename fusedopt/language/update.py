"""`update`: the change that an inner rule makes, found by algebra on its trace.

`inner(p, g) - p` rounds the change to the precision of the weight, and a small one to zero. So the result is rewritten
as a multiple of `p` plus other terms, and `p` is taken from the multiple.
"""

from typing import Any, NamedTuple

from . import extents
from .errors import rule_error
from .expr import Expr, Operand, apply, node_of, recorder_for
from .extents import ELEMENT, STEP, Shape
from .graph import Node, live
from .recorder import Recorder
from .shapes import broadcast
from .state import Inner

Term = Any  # an `Expr` or a plain number. A plain 0 or 1 leaves no operation in the trace.


def update(inner: Inner, p: Operand, g: Operand, /, **overrides: Any) -> Expr:
    """In a wrapper, in place of `inner(p, g)`: run the inner rule, and return the change that it makes to `p`.

    It equals `inner(p, g) - p`, but keeps every digit of a small change to a large weight wherever the inner rule
    returns `p`, or a multiple of it, plus other terms.

    If `p` and `g` broadcast to another shape than the parameter's, the inner rule runs in that shape, and its state and
    the change have it. So `update(inner, 0, basis.mT @ g)` runs it in a subspace.
    """
    recorder = recorder_for("fo.update")
    if not isinstance(inner, Inner):
        raise rule_error("fo.update takes the wrapper's inner rule, not its result. Write fo.update(inner, p, g).")
    with recorder.within(_subspace(recorder, node_of(p, recorder), node_of(g, recorder))):
        result = node_of(inner(p, g, **overrides), recorder)
        algebra = _Algebra(recorder, recorder.for_each_weight(node_of(p, recorder)))
        return Expr(recorder, recorder.for_each_weight(node_of(algebra.solve(result), recorder)))


def _subspace(recorder: Recorder, p: Node, g: Node) -> Shape | None:
    """The shape in which the inner rule runs, or None for the parameter's."""
    if p.shape is None and g.shape is None and extents.canonical(p.extent | g.extent, len(recorder.shape)) == ELEMENT:
        return None  # without a look at any length, so that the trace holds for other tensors
    shapes = recorder.shape_of(p), recorder.shape_of(g)
    shape = broadcast(*shapes)
    if shape is None:
        raise rule_error(
            f"fo.update is given a p of shape {shapes[0]} and a g of shape {shapes[1]}, which do not broadcast. Bring "
            "both to one shape, or give 0 for p."
        )
    return None if shape == recorder.shape else shape


class _Split(NamedTuple):
    """`(whole + extra) * p + rest`. The plain number `whole` is kept apart, so that taking 1 from it is exact."""

    whole: float
    extra: Term
    rest: Term


class _Algebra:
    def __init__(self, recorder: Recorder, p: Node) -> None:
        self._recorder = recorder
        self._p = Expr(recorder, p)
        self._splits = {p: _Split(1, 0, 0)}

    def solve(self, result: Node) -> Term:
        for node in live([result], self._splits.__contains__):
            if any(arg in self._splits for arg in node.args) and (split := self._split(node)):
                self._splits[node] = split
        return self._change(result)

    def _change(self, node: Node) -> Term:
        whole, extra, rest = self._of(node)
        return _plus(rest, _times(_plus(whole - 1, extra), self._p))

    def _of(self, node: Node) -> _Split:
        return self._splits.get(node) or _Split(0, 0, Expr(self._recorder, node))

    def _split(self, node: Node) -> _Split | None:
        parts = [self._of(arg) for arg in node.args]
        if node.op in ("add", "sub"):
            return _Split(*map(_plus if node.op == "add" else _minus, *parts))
        if node.op == "neg":
            return _Split(*(_minus(0, term) for term in parts[0]))
        if node.op == "mul":
            return self._scaled(node.args[0], node.args[1]) or self._scaled(node.args[1], node.args[0])
        if node.op == "div":
            return self._scaled(node.args[0], node.args[1], divide=True)
        if node.op in ("minimum", "maximum") and any(part.whole == 1 for part in parts):
            return _Split(1, 0, _chosen(self._recorder, node.op, *map(self._change, node.args)))
        if node.op == "where" and any(part.whole == 1 for part in parts[1:]):
            condition = Expr(self._recorder, node.args[0])
            return _Split(1, 0, _chosen(self._recorder, "where", condition, *map(self._change, node.args[1:])))
        return None

    def _scaled(self, node: Node, factor: Node, divide: bool = False) -> _Split | None:
        whole, extra, rest = self._of(node)
        # The decay inside Adam's moment is a multiple of p too, but taking it out would only repeat work.
        if node not in self._splits or not (whole or factor.extent == STEP or node.op == "mul"):
            return None
        by = Expr(self._recorder, factor)
        number, excess = self._near_number(factor)
        if not divide:
            return _Split(whole * number, _plus(_times(whole, excess), _times(extra, by)), _times(rest, by))
        if number != 1:
            return _Split(0, _over(_plus(whole, extra), by), _over(rest, by))
        return _Split(whole, _over(_minus(extra, _times(whole, excess)), by), _over(rest, by))

    def _near_number(self, node: Node, depth: int = 4) -> tuple[float, Term]:
        """A factor such as `1 - lr * decay`, as a plain number and what is added to it."""
        if node.op == "const":
            return node.attr, 0
        if node.op == "exp":
            return 1, apply("expm1", Expr(self._recorder, node.args[0]))
        if depth and node.op in ("add", "sub", "mul"):
            (a, da), (b, db) = (self._near_number(arg, depth - 1) for arg in node.args)
            if node.op == "mul" and a and b:
                return a * b, _plus(_times(a, db), _times(da, Expr(self._recorder, node.args[1])))
            if node.op != "mul" and (a or b):
                return (a + b, _plus(da, db)) if node.op == "add" else (a - b, _minus(da, db))
        return 0, Expr(self._recorder, node)


def _is(term: Term, number: float) -> bool:
    return not isinstance(term, Expr) and bool(term == number)


def _plus(a: Term, b: Term) -> Term:
    return b if _is(a, 0) else a if _is(b, 0) else a + b


def _minus(a: Term, b: Term) -> Term:
    return a if _is(b, 0) else -b if _is(a, 0) else a - b


def _times(a: Term, b: Term) -> Term:
    return 0 if _is(a, 0) or _is(b, 0) else b if _is(a, 1) else -b if _is(a, -1) else a * b


def _over(a: Term, b: Expr) -> Term:
    return 0 if _is(a, 0) else a / b


def _chosen(recorder: Recorder, op: str, *terms: Term) -> Expr:
    return Expr(recorder, recorder.apply(op, *(node_of(term, recorder) for term in terms)))
