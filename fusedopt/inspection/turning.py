"""Finds a step count, or a value of one hyperparameter, that turns a rule's `if` the other way."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..language.graph import Node, live
from ..language.ops import OPS
from ..language.trace import Situation

Place = tuple[Any, ...]  # of a number: its hyperparameter's name, then its index in each tuple
Guards = Sequence[tuple[Node, bool]]

_STEPS = np.concatenate([np.arange(4096), np.geomspace(4096, 2**40, 512).round()])
_NUMBERS = [0.5, 1.0, 0.0, 2.0, 0.1, 10.0, 1e-3, 0.999, 1e3, -1.0]


def turned(guards: Guards, situation: Situation) -> Iterator[Situation]:
    """Situations, each one change away, in which the last of `guards` goes the other way and the rest as they did."""
    *earlier, (last, way) = guards
    wanted, numbers = [*earlier, (last, not way)], numbers_in(situation.hyper)
    places, nodes = list(numbers), live(node for node, _ in guards)
    leaves: dict[Hashable, Any] = {("hyper", i): value for i, value in enumerate(numbers.values())}
    leaves |= {("count", depth): count for depth, count in enumerate(situation.counts)}
    own = live([last])
    # A threshold is among the values that the condition is made of.
    known = values_of(nodes, leaves)
    marks = np.array([known[node] for node in own if node.dtype == "float"], float)
    marks = marks[abs(marks) < 2**50]

    def first(changed: list[Hashable], candidates: np.ndarray) -> list[Any]:
        values = values_of(nodes, leaves | dict.fromkeys(changed, candidates))
        holds = np.ones(candidates.shape, bool)
        for node, outcome in wanted:
            holds &= values[node] == outcome
        return list(candidates[holds][:1].tolist())

    if depths := {node.attr for node in own if node.op == "count"}:
        steps = steps_near(np.array([known[node] for node in nodes if node.dtype == "float"], float))
        counts = situation.counts
        for count in first([("count", depth) for depth in range(len(counts))], steps):
            yield replace(situation, counts=(int(count),) * len(counts))
            return
        for depth in depths:
            # An inner rule runs no more often than its wrapper.
            most, least = min(counts[:depth], default=np.inf), max(counts[depth + 1 :], default=0)
            for count in first([("count", depth)], steps[(least <= steps) & (steps <= most)]):
                yield replace(situation, counts=(*counts[:depth], int(count), *counts[depth + 1 :]))
                return
    for index in (node.attr for node in own if node.op == "hyper"):
        candidates = np.concatenate([_NUMBERS, marks, marks + 1, marks - 1, marks * 2, marks / 2])
        for number in first([("hyper", index)], candidates):
            yield replace(situation, hyper=_with(situation.hyper, places[index], number))


def numbers_in(hyper: Mapping[str, Any]) -> dict[Place, float]:
    """In the order in which the tracer numbers them."""

    def walk(value: object, place: Place) -> Iterator[tuple[Place, float]]:
        if isinstance(value, float):
            yield place, value
        for index, item in enumerate(value if isinstance(value, tuple) else ()):
            yield from walk(item, (*place, index))

    return {place: number for name, value in hyper.items() for place, number in walk(value, (name,))}


def condition_key(guard: Node) -> Hashable:
    """Alike for one condition in all traces. Constants are left out, as those from a shape differ."""
    return guard.origin, tuple(node.label if node.op in ("hyper", "count") else node.op for node in live([guard]))


def steps_near(marks: np.ndarray) -> np.ndarray:
    """The early steps, ever fewer of the later ones, and those around each mark and its first multiples."""
    marks = np.unique(abs(marks[abs(marks) < 2**50]).round())[-16:]
    around = np.add.outer(marks, np.concatenate([np.arange(-3, 128), marks - 1, marks]))
    multiples = np.multiply.outer(marks, np.arange(2, 64)) - 1
    steps = np.unique(np.concatenate([_STEPS, around.ravel(), multiples.ravel()]))
    later: np.ndarray = steps[steps >= 0]
    return later


def values_of(nodes: list[Node], leaves: Mapping[Hashable, Any]) -> dict[Node, Any]:
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.args:
                values[node] = OPS[node.op].numpy(*(values[arg] for arg in node.args))
            else:
                given = node.attr if node.op == "const" else leaves.get((node.op, node.attr), 1.0)
                values[node] = np.asarray(given, node.dtype)
    return values


def _with(values: Any, place: Place, number: float) -> Any:
    if not place:
        return number
    key, changed = place[0], _with(values[place[0]], place[1:], number)
    return {**values, key: changed} if isinstance(values, Mapping) else (*values[:key], changed, *values[key + 1 :])
