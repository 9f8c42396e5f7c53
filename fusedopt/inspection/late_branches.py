"""Finds the counts at which a rule first does something new: in an `if`, a `fo.where`, a `fo.minimum` or the like."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..language.errors import Origin, RuleError
from ..language.extents import STEP, Shape
from ..language.graph import Node, live
from ..language.paths import trace
from ..language.rule import Layer
from ..language.trace import Situation, Trace
from .branches import first_value
from .turning import numbers_in, steps_near, values_of

MOST_TRACES = 300

# Which piece of a piecewise function its operands fall in. A condition is its own outcome.
_PIECES: dict[str, Any] = {
    "minimum": np.less, "maximum": np.less, "floor": np.floor, "floordiv": np.floor_divide, "mod": np.floor_divide,
    "sign": np.sign, "abs": np.signbit, "copysign": lambda _, sign: np.signbit(sign),
}  # fmt: skip


class Turn(NamedTuple):
    """A line that first goes another way when the layer at `depth` runs for the `step`th time."""

    step: int
    depth: int
    origin: Origin | None


class LateBranches:
    """The turns of a rule with its own hyperparameters. Each count up to `every` is tried, and ever fewer after it."""

    def __init__(self, layers: Sequence[Layer], shapes: Sequence[Shape], every: int) -> None:
        self._layers, self._every = layers, every
        self._turns: dict[Hashable, Turn] = {}
        self.refusals: list[Turn] = []  # where a range check of the rule raises
        self.is_complete = True
        given = {layer.prefix + name: value for layer in layers for name, value in layer.hyper.items()}
        hyper = {name: _stand_in(value) for name, value in given.items()}
        for shape in dict.fromkeys(shapes):
            self._search(Situation("p", shape, 2.0**-52, hyper, (0,) * len(layers)))
        self.turns = sorted({turn for turn in self._turns.values() if turn.step > 1}, key=lambda turn: turn[:2])

    def _search(self, first: Situation) -> None:
        functions = [layer.definition.function for layer in self._layers]
        pending: list[tuple[Situation, Hashable]] = [(first, None)]
        pending += [(replace(first, counts=(1,) * len(functions), evaluating=True), None)]
        for number, (situation, way) in enumerate(pending):
            if number == MOST_TRACES:
                self.is_complete = False
                return
            try:
                traced = trace(self._layers, functions, situation)
            except (RuleError, ValueError) as error:  # the run meets a RuleError, and raises it
                self.is_complete &= way is not None
                if isinstance(error, ValueError) and way in self._turns:
                    self.refusals.append(self._turns.pop(way))
                continue
            for depth in range(len(functions)):
                pending += self._follow(situation, traced, depth)

    def _follow(self, situation: Situation, traced: Trace, depth: int) -> Iterator[tuple[Situation, Hashable]]:
        """Notes what changes with one layer's count, and gives the situations that take other paths."""
        roots = [traced.result, *traced.stores.values(), *traced.guards]
        nodes = [node for node in live(roots) if node.extent == STEP]
        counted: dict[Node, None] = {}
        for node in nodes:
            if (node.op, node.attr) == ("count", depth) or any(arg in counted for arg in node.args):
                counted[node] = None
        switches = [node for node in counted if node.dtype == "bool" or node.op in _PIECES]
        if not switches:
            return
        leaves: dict[Hashable, Any] = {("hyper", i): x for i, x in enumerate(numbers_in(situation.hyper).values())}
        leaves |= {("count", d): count for d, count in enumerate(situation.counts)}
        nodes = live([*switches, *traced.guards])
        marks = np.array([x for node, x in values_of(nodes, leaves).items() if node.dtype == "float"], float)
        counts = np.union1d(np.arange(self._every), steps_near(marks))[int(situation.evaluating) :]
        values = values_of(nodes, leaves | {("count", depth): counts})

        def note(node: Node, outcome: object, where: np.ndarray) -> Iterator[tuple[Situation, Hashable]]:
            key = (situation.shape, situation.evaluating, depth, _formula(node), outcome)
            for count in map(int, counts[where][:1]):
                turn = Turn(count + (not situation.evaluating), depth, node.origin)
                if key not in self._turns or turn.step < self._turns[key].step:
                    self._turns[key] = turn
                    own = (*situation.counts[:depth], count, *situation.counts[depth + 1 :])
                    yield replace(situation, counts=own), key

        on_path = np.ones(counts.shape, bool)
        for guard, way in traced.guards.items():
            if guard in counted:
                yield from note(guard, not way, on_path & (values[guard] != way))
                on_path &= values[guard] == way
        for node in switches if on_path.any() else ():
            with np.errstate(all="ignore"):
                pieces = values[node] if node.dtype == "bool" else _PIECES[node.op](*map(values.get, node.args))
            pieces = np.nan_to_num(np.broadcast_to(pieces, counts.shape))
            list(note(node, "changes", on_path & (pieces != pieces[on_path][0])))


def _formula(node: Node) -> Hashable:
    """Alike for one expression in all traces."""
    return node.origin, tuple((part.op, None if part.args else part.attr) for part in live([node]))


def _stand_in(value: Any) -> Any:
    """No branch on the count can depend on an array, so any number will do for one."""
    if isinstance(value, Mapping):
        return _stand_in(next(iter(value.values()), None))
    if isinstance(value, tuple | list):
        return tuple(map(_stand_in, value))
    return 0.5 if getattr(value, "ndim", 0) else first_value(value)
