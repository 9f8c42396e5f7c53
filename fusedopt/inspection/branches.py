"""Finds the paths through a rule by tracing it, with no arrays and no steps.

From each situation that runs new code, one thing is changed: the shape, a flag, or a count or number that turns a
condition the other way.
"""

import re
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from ..language.errors import RuleError, is_users
from ..language.extents import Shape
from ..language.graph import Node, live
from ..language.paths import trace
from ..language.rule import Layer
from ..language.trace import Situation, Trace
from .turning import Place, condition_key, numbers_in, turned

MOST_TRACES = 2_000

SHAPES: tuple[Shape, ...] = (
    (7, 33), (33, 7), (32, 32), (1, 1), (1024, 4096), (65536, 768), (), (0,), (1,), (17,), (2**26,), (3, 2, 17),
    (16, 8, 3, 3), (4, 2, 3, 3, 3),
)  # fmt: skip

_MISTYPED = re.compile("read but never assigned|there is no fo|the inner rule has no")
_OF_SIZES = re.compile(r"(?<!\.)\b(shapes?|axes|axis|whole number|integer)\b")


class Fault(NamedTuple):
    """An error on some path, and how a user would get there."""

    when: str
    error: RuleError


class Branches:
    """Every path that could be found from the rule's own hyperparameters."""

    def __init__(self, layers: list[Layer], shape: Shape) -> None:
        """The rule must take `shape`."""
        self.layers = layers
        self.paths: list[tuple[Situation, Trace]] = []
        self.faults: dict[str, Fault] = {}  # by line
        self.lines: set[tuple[str, int]] = set()  # that have run
        self.range_checks: set[Hashable] = set()  # conditions whose other way raises
        self._seen: set[Hashable] = set()
        self._words: dict[str, dict[str, None]] = {}  # that each string has been compared with
        hyper = {layer.prefix + name: first_value(value) for layer in layers for name, value in layer.hyper.items()}
        self.first = Situation("p", shape, 2.0**-23, hyper, (0,) * len(layers))
        self.is_complete = self._search()

    def late_counts(self, after: int) -> list[tuple[int, ...]]:
        """The counts, in order, at which the rule as it is given takes a new path after its first steps."""
        own = (at for at, _ in self.paths if at.hyper == self.first.hyper and not at.evaluating)
        return sorted({tuple(at.counts) for at in own if at.counts[0] >= after})

    def _search(self) -> bool:
        pending: deque[tuple[Situation, Node | None]] = deque([(self.first, None)])
        tried = set[str]()
        while pending and len(tried) < MOST_TRACES:
            situation, guard = pending.popleft()
            if repr(situation) in tried:
                continue
            tried.add(repr(situation))
            reached: set[Hashable] = set()
            try:
                traced = self._trace(situation, reached)
            except ValueError as error:
                self.range_checks |= {condition_key(guard)} if guard else set()
                if "shape" in str(error):  # a value may suit only some shapes, as a number of heads does
                    pending += [(replace(situation, shape=shape), None) for shape in SHAPES]
                continue
            except RuleError as error:
                if self._is_fault(error, situation):
                    self.faults.setdefault(str(error).partition(": ")[0], Fault(self._when(situation), error))
                continue
            reached |= {(condition_key(node), way) for node, way in traced.guards.items()}
            # What is new only with other hyperparameters must not hide the same path with the rule's own.
            is_own = situation.hyper == self.first.hyper and not situation.evaluating
            marks = {(mark, traced.ran, is_own) for mark in reached}
            if not marks <= self._seen:
                self._seen |= marks | {(mark, traced.ran, False) for mark in reached}
                self.paths.append((situation, traced))
                pending += self._neighbours(situation, traced)
        return not pending

    def _neighbours(self, situation: Situation, traced: Trace) -> Iterator[tuple[Situation, Node | None]]:
        guards = list(traced.guards.items())
        for index, (guard, _) in enumerate(guards):
            yield from ((other, guard) for other in turned(guards[: index + 1], situation))
        others = [replace(situation, shape=shape) for shape in SHAPES if traced.reads]
        others += [replace(situation, evaluating=True, counts=tuple(max(count, 1) for count in situation.counts))]
        for name, value in situation.hyper.items():
            others += [replace(situation, hyper={**situation.hyper, name: new}) for new in self._values(name, value)]
        yield from ((other, None) for other in others)

    def _values(self, name: str, value: object) -> list[object]:
        if isinstance(value, bool):
            return [not value]
        if isinstance(value, str):
            return [*self._words.get(name, ()), None]
        return [0.5, 2.0] if value is None else [None] if isinstance(value, float) else []

    def _trace(self, situation: Situation, reached: set[Hashable]) -> Trace:
        def follow(frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
            if event == "call" and not _is_in_rule(frame, codes):
                return None
            frame.f_trace_opcodes = True  # `a if flag else b` is two branches on one line
            reached.add((frame.f_code, frame.f_lasti))
            self.lines.add((frame.f_code.co_filename, frame.f_lineno))
            return follow

        functions = [layer.definition.function for layer in self.layers]
        codes = {function.__code__ for function in functions}
        hyper = {
            name: _Word(value, self._words.setdefault(name, {})) if isinstance(value, str) else value
            for name, value in situation.hyper.items()
        }
        debugger = sys.gettrace()
        sys.settrace(follow)
        try:
            return trace(self.layers, functions, replace(situation, hyper=hyper))
        finally:
            sys.settrace(debugger)

    def _is_fault(self, error: RuleError, situation: Situation) -> bool:
        """Whether it is a mistake in the rule, and not its way to refuse a shape or a value that was only a guess."""
        cause, message = error.__cause__, str(error).partition("\n")[0].partition(": ")[2]
        if type(cause) is NameError or _MISTYPED.search(message):
            return True
        is_meant = isinstance(cause, AssertionError | NotImplementedError) or "\n    raise " in str(error)
        if is_meant or any(type(value) is not type(self.first.hyper[n]) for n, value in situation.hyper.items()):
            return False
        is_of_sizes = isinstance(cause, ArithmeticError | LookupError | ValueError | UnboundLocalError)
        if not is_of_sizes and not _OF_SIZES.search(message):
            return True
        # A shape that the first step takes must not be refused later.
        try:
            self._trace(replace(self.first, shape=situation.shape), set())
        except (ValueError, RuleError):
            return False
        return situation.hyper == self.first.hyper

    def _when(self, situation: Situation) -> str:
        changed = [f"{name}={value!r}" for name, value in situation.hyper.items() if value != self.first.hyper[name]]
        words = ["While evaluating" if situation.evaluating else f"On step {situation.counts[0] + 1}"]
        words += [f"for shape {situation.shape}"] * (situation.shape != self.first.shape)
        return ", ".join(words + [f"with {' and '.join(changed)}"] * bool(changed))


def hyperparameters_in(roots: list[Node], hyper: Mapping[str, Any]) -> set[Place]:
    places = list(numbers_in(hyper))
    return {places[node.attr] for node in live(roots) if node.op == "hyper"}


class _Word(str):
    """A string that notes what it is compared with: those are the other values that it may have."""

    others: dict[str, None]

    def __new__(cls, text: str, others: dict[str, None]) -> "_Word":
        word = super().__new__(cls, text)
        word.others = others
        return word

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            self.others[str(other)] = None
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        self.__eq__(other)
        return str.__ne__(self, other)

    __hash__ = str.__hash__


def _is_in_rule(frame: FrameType, codes: set[CodeType]) -> bool:
    """A rule, or a helper that it calls."""
    return frame.f_code in codes or bool(frame.f_back and frame.f_back.f_trace and is_users(frame))


def first_value(value: Any) -> Any:
    """As the first step gives it to the tracer."""
    value = value(0) if callable(value) else value
    if isinstance(value, tuple | list):
        return tuple(map(first_value, value))
    value = np.asarray(value).item() if hasattr(value, "dtype") else value
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else value
