"""Joins two steps of an iteration such as Newton-Schulz into one, which halves the products with a long matrix.

A step is `y = m @ x`, where `m` is a polynomial in `x @ x.mT`. The next step needs `y @ y.mT`, which is
`m @ (x @ x.mT) @ m`, and its own `m2 @ y` is `(m2 @ m) @ x`. So `y` is never computed. This magnifies the rounding
errors of `x @ x.mT`. So it is only for products that the rule lets round to bfloat16, where the back end does not.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..language.extents import STEP
from ..language.graph import Node
from .plan import Section
from .structure import Structure, is_transposed


class _Step(NamedTuple):
    """`scale * x + polynomial @ x`."""

    scale: Node | None
    polynomial: Node
    x: Node
    parts: tuple[Node, ...]  # the result, and the product in it


def with_joined_steps(section: Section) -> Section:
    nodes = section.nodes()
    joins = _joins(section, nodes)
    if not joins:
        return section
    numbers, copies = itertools.count(nodes[-1].index + 1), dict[Node, Node]()

    def new(op: str, like: Node, *args: Node) -> Node:
        own = tuple([copies.get(arg, arg) for arg in args])
        return Node(op, own, None, like.dtype, like.extent, next(numbers), like.origin, None, like.shape)

    def applied(step: _Step, to: Node) -> Node:
        product = new("matmul", to, step.polynomial, to)
        return new("add", to, new("mul", to, step.scale, to), product) if step.scale else product

    for node in nodes:
        match joins.get(node):
            case (first, Node() as gram):  # the factors commute, so both may stand on the left
                copies[node] = applied(first, applied(first, gram))
            case (first, _Step() as second):
                both, x = applied(second, first.polynomial), first.x
                if first.scale:
                    both = new("add", both, new("mul", both, first.scale, second.polynomial), both)
                copies[node] = new("matmul", node, both, x)
                if first.scale and second.scale:
                    kept = new("mul", node, second.scale, new("mul", node, first.scale, x))
                    copies[node] = new("add", node, kept, copies[node])
            case _ if not (section.loads(node) or copies.keys().isdisjoint(node.args)):
                copies[node] = replace(node, args=tuple([copies.get(a, a) for a in node.args]), index=next(numbers))
        if node in joins:
            copies[node].label = node.label
    return replace(
        section,
        reductions=[replace(node, args=(copies.get(node.args[0], node.args[0]),)) for node in section.reductions],
        stores={slot: copies.get(node, node) for slot, node in section.stores.items()},
        result=section.result and copies.get(section.result, section.result),
    )


def _joins(section: Section, nodes: Sequence[Node]) -> dict[Node, tuple[_Step, Node | _Step]]:
    """For each `y @ y.mT` to replace, the first step and its `x @ x.mT`. For each result to replace, both steps."""
    grams = {node.args[0]: node for node in nodes if _is_long_gram(node)}
    if len(grams) < 2:
        return {}
    readers = Counter([*section.roots, *(arg for node in nodes if not section.loads(node) for arg in node.args)])
    structure = functools.cache(lambda: Structure(nodes, section.shape, rounds=False))

    def step_to(y: Node) -> _Step | None:
        """Its terms must have no other use."""
        step = _Step(None, y.args[0], y.args[1], (y,)) if y.op == "matmul" else None
        for scaled, other in (y.args, y.args[::-1]) if y.op == "add" else ():
            if scaled.op == "mul" and other.op == "matmul" and readers[scaled] == readers[other] == 1:
                scale, x = sorted(scaled.args, key=lambda arg: arg.extent != STEP)
                if scale.extent == STEP and x is other.args[1]:
                    step = _Step(scale, other.args[0], x, (y, other))
        if not step or not step.parts[-1].attr or step.x not in grams or y.shape != step.x.shape:
            return None
        gram = grams[step.x]
        return (
            step if step.polynomial.shape == gram.shape and structure().variables.get(step.polynomial) is gram else None
        )

    joins: dict[Node, tuple[_Step, Node | _Step]] = {}
    taken: set[Node] = set()
    for node in reversed(nodes):  # the first steps of an iteration have the largest factors, so an odd one is the first
        if node not in taken and (second := step_to(node)) and (first := step_to(y := second.x)):
            is_only_stepped = readers[y] == 3 + bool(second.scale) and readers[grams[y].args[1]] == 1
            if is_only_stepped:
                joins[grams[y]], joins[node] = (first, grams[first.x]), (first, second)
                taken.update(second.parts, first.parts)
    return joins


def _is_long_gram(node: Node) -> bool:
    """Whether it is `x @ x.mT`, with so long an `x` that three small products cost less than two long ones."""
    if node.op != "matmul" or not node.attr or not is_transposed(node.args[1]):
        return False
    x, shape = node.args[0], node.args[0].shape
    return node.args[1].args[0] is x and shape is not None and shape[-1] >= 2 * shape[-2]
