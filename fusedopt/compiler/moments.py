"""Tells second moments from other state, by what a rule does with them.

A block-wise format cannot hold a value that is far below the largest of its block. A step must not grow for that, so
what the rule divides by is raised to the least value that fits, and anything else may become zero.
"""

from collections.abc import Iterable, Mapping
from functools import reduce

from ..language.conditions import where_on
from ..language.extents import ELEMENT
from ..language.graph import Node, live

# The operand of each op that must not become zero.
_DIVIDES = {"div": 1, "floordiv": 1, "mod": 1, "atan2": 1, "sqrt": 0, "pow": 0, "log": 0, "exp": 0}

# What a value does when the gradient and the weight change sign. Old state does whatever its update does.
_STAYS, _FLIPS, _EITHER, _UNKNOWN = range(4)


def second_moments(stores: Mapping[str, Node], result: Node | None) -> frozenset[str]:
    """The slots that do not take the gradient's sign, unless the step is seen only to multiply by them."""
    stores, results = where_on(stores), [] if result is None else [result]
    nodes = live([*stores.values(), *results])
    signs: dict[Node, int] = {}
    for node in nodes:
        signs[node] = _sign(node, [signs[arg] for arg in node.args])
    harmless = _slots_in(results, stores) - _slots_in(divisors_in(nodes), stores)
    return frozenset(slot for slot, node in stores.items() if signs[node] != _FLIPS and slot not in harmless)


def divisors_in(nodes: Iterable[Node]) -> list[Node]:
    """The operands that must not become zero: those of a root, a logarithm or the like, and divisors."""
    return [node.args[_DIVIDES[node.op]] for node in nodes if node.op in _DIVIDES]


def factors(stores: Mapping[str, Node], result: Node | None) -> set[str]:
    """The slots that a matrix product takes before any second moment has scaled their elements."""
    stores = where_on(stores)
    nodes = live([*stores.values(), *([] if result is None else [result])])
    operands = [operand for node in nodes if node.op == "matmul" for operand in node.args[:2]]
    scales = {slot for slot in second_moments(stores, result) if stores[slot].extent == ELEMENT} if operands else set()
    return {slot for own in (_slots_in([operand], stores) for operand in operands) if not own & scales for slot in own}


def _slots_in(roots: Iterable[Node], stores: Mapping[str, Node]) -> set[str]:
    """Those whose values reach `roots` one by one, in this step or a later one."""
    roots, found = list(roots), set[str]()
    while True:
        nodes = set(live([*roots, *(stores[slot] for slot in found)], lambda node: node.op == "reduce"))
        read = {node.attr for node in nodes if node.op == "state"}
        before, found = found, {slot for slot, node in stores.items() if slot in read or node in nodes}
        if found == before:
            return found


def _sign(node: Node, operands: list[int]) -> int:
    if node.extent != ELEMENT or node.op == "abs":
        return _EITHER if (node.op, node.attr) == ("const", 0.0) else _STAYS
    if not operands:
        return _FLIPS if node.op in ("grad", "param", "normal") else _EITHER if node.op == "state" else _STAYS
    if node.op in ("add", "sub", "where"):
        return reduce(lambda a, b: a if b in (a, _EITHER) else b if a == _EITHER else _UNKNOWN, operands[-2:])
    if node.op in ("mul", "div", "matmul"):
        return max(operands) if max(operands) > _FLIPS else operands[0] ^ operands[1]
    if node.op == "pow" and (node.args[1].op, node.args[1].attr) == ("const", 2.0):
        return _STAYS
    if len(operands) == 1 and node.op not in (*_DIVIDES, "log1p", "expm1", "cos", "floor"):
        return operands[0]
    return _STAYS if set(operands) <= {_STAYS, _EITHER} else _UNKNOWN
