"""Finds a trace's library calls, and folds step-wide factors and one addend into each product.

A factor is folded only where that changes no more than rounding. With `c = 1e-20` and `g = 1e20`, `(c * g) @ (c * g)`
is finite and `c * c * (g @ g)` is not, so such an operand is scaled by a pass, as it is written.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..language.extents import ELEMENT, STEP, Shape
from ..language.graph import Node, live
from ..language.shapes import ROUTINES, base_of, shape_of
from .buffers import Factor

_LARGEST_MOVED = 16


class Routine(NamedTuple):
    node: Node
    operands: tuple[Node, ...]  # a product may have a third, which is added to it
    alpha: Factor = Factor()
    beta: Factor = Factor()


def find_routines(nodes: Sequence[Node], roots: Sequence[Node], parameter: Shape) -> dict[Node, Routine]:
    """The call that gives each of those `nodes` that one gives, in the order of the trace."""
    return _Finder(nodes, roots, parameter).found


class _Finder:
    def __init__(self, nodes: Sequence[Node], roots: Sequence[Node], parameter: Shape) -> None:
        self._parameter = parameter
        self._readers = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        self._operands = {base_of(arg) for node in nodes if node.op in ROUTINES for arg in node.args}
        self._rounded = {base_of(arg) for node in nodes if _rounds(node) for arg in node.args}
        self._late: set[Node] = set()  # what a call has gone into
        self.found: dict[Node, Routine] = {}
        for node in nodes:
            if node.op in ROUTINES or not self._late.isdisjoint(node.args):
                self._late.add(node)
            if node.op == "matmul":
                (left, a), (right, b) = (_unscaled(arg, self._is_stored, _may_move) for arg in node.args)
                self.found[node] = Routine(node, (a, b), left.by(right))
            elif node.op in ROUTINES:
                self.found[node] = Routine(node, node.args)
            elif node.op in ("add", "sub") and node in self._late:
                terms = [(Factor(), node.args[0]), (Factor(1 if node.op == "add" else -1), node.args[1])]
                _ = self._fold(node, *terms[::-1]) or self._fold(node, *terms)

    def _is_stored(self, node: Node) -> bool:
        """Whether it is in memory anyway."""
        return base_of(node) in self.found or base_of(node) in self._operands

    def _may_round(self, total: Node, addend: Node, product: Routine) -> bool:
        """A product in bfloat16 rounds its addend and the sum too. That is only for values that are rounded anyway."""
        maker = self.found.get(base_of(addend))
        if maker and _rounds(maker.node):
            return True
        is_weight = any(node.op == "param" for node in live([addend], self.found.__contains__))
        return total in self._rounded and base_of(addend) in map(base_of, product.operands) and not is_weight

    def _fold(self, total: Node, first: tuple[Factor, Node], second: tuple[Factor, Node]) -> bool:
        """Make one call of a sum, if its first term is a multiple of a product that nothing else reads."""
        alpha, product = _unscaled(first[1], self.found.__contains__, _may_merge)
        beta, addend = _unscaled(second[1], self._is_stored, _may_merge)
        routine = self.found.get(product)
        if not routine or routine.node.op != "matmul" or len(routine.operands) > 2:
            return False
        if not _may_merge(routine.alpha.by(alpha)):
            return False
        link = first[1]
        while self._readers[link] == 1 and link is not product:
            link = next(arg for arg in link.args if arg.extent != STEP)
        shapes = {shape_of(node, self._parameter) for node in (total, product, addend)}
        if self._readers[link] > 1 or len(shapes) > 1 or addend.extent != ELEMENT:
            return False
        if routine.node.attr is None:
            # Else the next pass adds it, which costs less than a pass that stores it for the call.
            folds = self._is_stored(addend) or addend in self._late
        else:
            folds = self._may_round(total, addend, routine)
        if folds:
            del self.found[product]
            operands = (*routine.operands, addend)
            self.found[total] = Routine(
                routine.node, operands, routine.alpha.by(alpha).by(first[0]), beta.by(second[0])
            )
        return folds


def _rounds(node: Node) -> bool:
    return node.op == "matmul" and node.attr is not None


def _may_move(factor: Factor) -> bool:
    """Whether it can be applied after a product in place of before: literals that cannot cause an overflow there."""
    sizes = [abs(node.attr) if node.op == "const" else math.inf for node in factor.times]
    return all(size >= 1 for size in sizes) and math.prod(sizes) <= _LARGEST_MOVED


def _may_merge(factor: Factor) -> bool:
    """Whether it can be applied as one number. The product of two that fit in float32 may not."""
    return len(factor.times) < 2 or _may_move(factor)


def _unscaled(node: Node, wanted: Callable[[Node], bool], allowed: Callable[[Factor], bool]) -> tuple[Factor, Node]:
    """`node` as an `allowed` step-wide multiple of the innermost value that is `wanted`, or else of itself."""
    best = factor, _ = Factor(), node
    while node.extent != STEP:
        scales = [arg for arg in node.args if arg.extent == STEP]
        if node.op == "neg":
            factor = factor.by(Factor(-1))
        elif node.op == "mul" and len(scales) == 1:
            factor = factor.by(Factor(times=(scales[0],)))
        else:
            break
        node = next(arg for arg in node.args if arg.extent != STEP)
        if wanted(node) and allowed(factor):
            best = factor, node
    return best
