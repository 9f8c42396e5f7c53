"""Finds, from a rule's math, the narrowest format that each slot of its state can stand.

bfloat16 and int8 round a value by a share of its own size: under 1%, and about 6%. int4 rounds it by a share of the
largest in its block. Each function here looks for one way in which a rule makes more of that error than Adam does.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..formats import FORMATS
from ..language.conditions import where_on
from ..language.extents import ELEMENT, STEP
from ..language.graph import Node, live
from ..language.ops import OPS
from ..language.shapes import DECOMPOSITIONS, VIEWS
from ..language.trace import Trace
from .moments import divisors_in, factors, second_moments

NARROWEST_FIRST = tuple(reversed(FORMATS))
# The slowest decay of a signed average that each format can stand. Every step rounds the average again, and past
# these the errors add up to more than the average's own noise.
SLOWEST = {"int4": 0.96, "int8": 0.993, "bfloat16": 0.99995}
LATE = 1e6  # the count at which a decay such as 1 - 1 / t is judged

_MOVES = ("spread", "take", "put", "concatenate", *VIEWS)  # ops that only move values about


class Harm(NamedTuple):
    least: str  # the narrowest format that is sound
    why: str  # what the rule does with the slot


def worst(harms: Iterable[Harm | None]) -> Harm | None:
    return max(filter(None, harms), key=lambda harm: NARROWEST_FIRST.index(harm.least), default=None)


class Uses:
    """What one path through a rule does with the slots that have a value for each of the parameter's elements."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._stores = trace, where_on(trace.stores)
        self._nodes = live([trace.result, *trace.stores.values()])
        self._slots = {name for name, slot in trace.slots.items() if slot.is_like_parameter}
        # The slots whose old values reach each node one by one, and not through a sum or a condition.
        self._sources: dict[Node, frozenset[str]] = {}
        for node in self._nodes:
            own = {node.attr} & self._slots if node.op == "state" else ()
            self._sources[node] = frozenset(own).union(*map(self._sources.__getitem__, _carriers(node)))
        self._powers = {name: self._powers_of(name) for name in sorted(self._slots)}
        only_read = {name for name in self._slots - trace.stores.keys() if self._powers[name] - {1}}
        self._signless = second_moments(trace.stores, trace.result) | only_read

    def harms(self) -> Iterator[tuple[str, Harm]]:
        yield from self._in_matrices()
        yield from self._in_differences()
        yield from self._in_the_step()

    def averages(self) -> dict[str, Node]:
        """The new value of each signed slot that is made from its old one. `slowness` judges these."""
        return {name: node for name, node in self._stores.items() if name in self._sources[node] - self._signless}

    def resets(self) -> set[str]:
        """The slots that this path sets to a number."""
        return {name for name, node in self._stores.items() if node.op == "spread" and node.args[0].extent == STEP}

    def quotients(self) -> set[tuple[str, str]]:
        """Each signed slot that is kept as it is, with each second moment that the step then divides it by."""
        divisors = {name for name in self._signless & self._slots if any(power < 0 for power in self._powers[name])}
        return {
            (above, below)
            for node in self._nodes
            for a, b in ((node.args, node.args[::-1]) if node.op in ("mul", "div") else ())
            for above in self._sources[a] - self._signless
            for below in self._sources[b] & divisors
            if above in self._stores and below not in self._sources[self._stores[above]]
        }

    def roots(self) -> dict[str, str]:
        """For a signed slot, a second moment that this path stores, and whose square root it is divided by."""
        pairs = sorted(self.quotients(), reverse=True)
        return {above: below for above, below in pairs if below in self._stores and self._powers[below] == {-0.5}}

    def _in_matrices(self) -> Iterator[tuple[str, Harm]]:
        mixed: dict[Node, frozenset[str]] = {}  # the sources that have gone through a product on their way
        for node in self._nodes if self._trace.shaped else ():
            carried = frozenset[str]().union(*map(mixed.__getitem__, _carriers(node)))
            mixed[node] = self._sources[node] if node.op == "matmul" else carried
            if node.op in (*DECOMPOSITIONS, "solve_triangular"):
                yield from _each(self._sources[node], "float32", f"it goes into {node.op}")
            for above, below in (node.args, node.args[::-1]) if node.op in ("mul", "div") else ():
                if (self._sources[below] - mixed[below]) & self._signless:
                    yield from _each(mixed[above], "float32", "it is rotated, and then scaled by a second moment")
        if mixed:
            again = [name for name, node in self._stores.items() if name in mixed[node]]
            yield from _each(again, "float32", "it is stored again after a matrix product has mixed its values")
            products = factors(self._stores, self._trace.result) & self._slots
            yield from _each(products, "bfloat16", "it goes into a matrix product, which can magnify its rounding")

    def _in_differences(self) -> Iterator[tuple[str, Harm]]:
        """An average of a difference's squares, as in AdaBelief, does no harm: the search stops at averages."""
        averages = {node for name, node in self._stores.items() if name in self._sources[node]}
        negative = self._negative()
        divisors = divisors_in(node for node in self._nodes if (_exponent(node) or 0) < 1)
        for node in live(divisors, lambda node: node in averages or not _carriers(node)):
            is_sum = node.op in ("add", "sub") and node not in averages
            if is_sum and ((node.args[0] in negative) == (node.args[1] in negative)) == (node.op == "sub"):
                yield from _each(self._sources[node], "float32", "it is in a difference under a root or in a divisor")

    def _negative(self) -> set[Node]:
        """The nodes that are written so as to be negative, such as `-abs(g)`. All others are taken to be positive."""
        found: set[Node] = set()
        for _ in range(2):  # the second time, old state has the sign of its update
            before, found = found, set()
            for node in self._nodes:
                signs = [arg in found for arg in node.args]
                if node.op == "const":
                    is_negative = node.attr < 0
                elif node.op == "state":
                    is_negative = self._stores.get(node.attr) in before
                elif node.op in ("mul", "div", "neg"):
                    is_negative = (sum(signs) + (node.op == "neg")) % 2 == 1
                elif node.op in ("add", "sub"):
                    is_negative = signs == [True, node.op == "add"]
                else:
                    is_negative = node.op in ("minimum", *_MOVES) and any(signs)
                found.update([node] * is_negative)
        return found

    def _in_the_step(self) -> Iterator[tuple[str, Harm]]:
        """int4 suits a signed slot that the step is proportional to, and a second moment whose root it divides by."""
        read = {node.attr for node in self._nodes if node.op == "state"}
        sizes = sorted(name for name in self._signless & self._slots if max(self._powers[name], default=0) > 0)
        for name, powers in self._powers.items():
            feeds_others = any(name in self._sources[node] for other, node in self._stores.items() if other != name)
            if name not in self._signless:
                if name in read and (powers - {1} or (not powers and self._is_compared(name))):
                    yield name, Harm("int8", "the step is not proportional to it, so its small values count too")
            elif any(not -0.5 <= power < 0 for power in powers):
                yield name, Harm("int8", "it scales the step, other than as a root in a divisor")
            elif sizes and powers:
                yield name, Harm("int8", f"the step goes by the ratio of {sizes[0]} to it, in which errors compound")
            if feeds_others and not powers:
                yield name, Harm("int8", "other state is made from it")

    def _is_compared(self, name: str) -> bool:
        tests = (node for node in self._nodes if node.dtype == "bool" or node.op in ("sign", "copysign"))
        return any(name in self._sources[arg] for node in tests for arg in node.args)

    def _powers_of(self, name: str) -> set[float]:
        """The powers of the slot that the new weight has terms in. Infinity stands for any other function of it."""
        powers: dict[Node, set[float]] = {}
        for node in (node for node in self._nodes if name in self._sources[node]):
            own = [powers.get(arg, set()) for arg in node.args]
            if node.op == "state":
                found = {1.0}
            elif node.op in ("mul", "div", "matmul"):
                sign = -1 if node.op == "div" else 1
                found = {a + sign * b for a in own[0] or [0] for b in own[1] or [0]}
            elif (exponent := _exponent(node)) is not None:
                found = {power * exponent for power in own[0]}
            elif node.op in ("add", "sub", "neg", "abs", "where", "minimum", "maximum", *_MOVES):
                found = set().union(*(powers.get(arg, ()) for arg in _carriers(node)))
            else:
                found = {math.inf}
            powers[node] = found if len(found) <= 8 else {math.inf}
        return powers.get(self._trace.result, set())


def slowness(name: str, new: Node, hyper: Callable[[Node], float]) -> Harm | None:
    """The harm to a signed slot from how long it remembers. `hyper` gives the value of a hyperparameter's node."""
    decay = _decay(name, new, hyper)
    if math.isnan(decay):
        return Harm("bfloat16", "its decay is not known ahead, and may be slow")
    least = next((format for format, slowest in SLOWEST.items() if decay <= slowest), "float32")
    kind = f"a slow average, with a decay of {decay:.6g}" if decay < 1 else "a sum that does not decay"
    return None if least == "int4" else Harm(least, f"it is {kind}, in which rounding errors add up")


def _decay(name: str, new: Node, hyper: Callable[[Node], float]) -> float:
    """The factor on the old value in the new one. NaN unless step-wide values tell it."""
    numbers: dict[Node, float] = {}
    slopes: dict[Node, float] = {}
    for node in live([new], lambda node: node.op == "reduce"):
        if node.extent == STEP:
            numbers[node] = _number(node, [numbers[arg] for arg in node.args], hyper)
        elif (node.op, node.attr) == ("state", name):
            slopes[node] = 1.0
        elif any(arg in slopes for arg in _carriers(node)):
            slopes[node] = _slope(node, slopes, numbers)
    return abs(slopes[new])


def _number(node: Node, operands: list[float], hyper: Callable[[Node], float]) -> float:
    if operands:
        return float(OPS[node.op].numpy(*operands) if node.dtype == "bool" else OPS[node.op].on_host(*operands))
    if node.op == "hyper":
        return hyper(node)
    return float(node.attr) if node.op == "const" else LATE if node.op == "count" else 1.0


def _slope(node: Node, slopes: dict[Node, float], numbers: dict[Node, float]) -> float:
    own = [slopes.get(arg, 0.0) for arg in _carriers(node)]
    if node.op in ("add", "sub"):
        return OPS[node.op].on_host(*own)
    if node.op == "mul" or (node.op == "div" and node.args[1] not in slopes):
        return OPS[node.op].on_host(*(slopes.get(arg, numbers.get(arg, math.nan)) for arg in node.args))
    if node.op in ("where", "minimum", "maximum", "neg", *_MOVES):
        return math.nan if any(map(math.isnan, own)) else max(own, key=abs) * (-1 if node.op == "neg" else 1)
    return math.nan


def _exponent(node: Node) -> float | None:
    """If the node is a constant power of its first operand."""
    if node.op == "pow" and node.args[1].op == "const":
        return float(node.args[1].attr)
    return 0.5 if node.op == "sqrt" else None


def _carriers(node: Node) -> tuple[Node, ...]:
    """The operands whose rounding shows in the node's own values."""
    if node.op in ("reduce", "sign", "argsort") or node.dtype == "bool" or node.extent != ELEMENT:
        return ()
    return node.args[1:] if node.op == "where" else node.args[:1] if node.op in ("take", "copysign") else node.args


def _each(names: Iterable[str], least: str, why: str) -> Iterator[tuple[str, Harm]]:
    return ((name, Harm(least, why)) for name in names)
