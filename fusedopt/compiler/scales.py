"""Adds to a step the nodes that find the new scales of int4's columns. formats/scaled.py describes those."""

import functools
import itertools
from collections.abc import Hashable, Mapping

from ..language.extents import ELEMENT
from ..language.graph import Node
from ..language.trace import Trace
from .harms import Uses
from .moments import second_moments

# The two ops that a slot's format spells. Their `attr` starts with the slot's name.
EXPONENT, SCALE = "exponent", "scale"


def column_scales(trace: Trace, scaled: Mapping[str, int], first_index: int) -> dict[str, Node]:
    """For each slot in `scaled` that the step stores, the bytes of its scales, which have the extent given there.

    A slot that the step divides by the root of a second moment takes the roots of that one's scales. Its error is then
    always small beside its divisor, and a column that has decayed to nearly nothing takes no range from its neighbours.
    """
    roots, moments = Uses(trace).roots(), second_moments(trace.stores, trace.result)
    indices, owner = itertools.count(first_index), next(iter(scaled))

    def node(op: str, args: tuple[Node, ...], attr: Hashable, extent: int, label: str | None = None) -> Node:
        return Node(op, args, attr, "uint8" if op == SCALE else "float", extent, next(indices), None, label)

    @functools.cache
    def exponents_of(slot: str, extent: int) -> tuple[Node, Node]:
        """Each column's typical exponent, and its largest."""
        exponents = node(EXPONENT, (trace.stores[slot],), (owner,), ELEMENT)
        top = node("reduce", (exponents,), ("max", extent, None), extent, f"{slot}_top")
        if slot not in moments:
            return top, top
        total = node("reduce", (exponents,), ("sum", extent, None), extent, f"{slot}_exponents")
        counted = node("sign", (exponents,), None, ELEMENT)
        count = node("reduce", (counted,), ("sum", extent, None), extent, f"{slot}_count")
        return node("div", (total, count), None, extent), top

    scales = {}
    for slot, extent in ((slot, extent) for slot, extent in scaled.items() if slot in trace.stores):
        exponents = exponents_of(roots.get(slot, slot), extent)
        scales[slot] = node(SCALE, exponents, (slot, slot in roots), extent, f"{slot}_columns_new")
    return scales
