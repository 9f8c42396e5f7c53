"""Numbers that a step is given in a device's memory: a learning rate, a gradient scale, whether to skip.

Reading one would make the host wait. So the host picks the path with the value that it read last, and the device redoes
the math that depends on it, range checks included. Only where the rule really branches on one is it read every step.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.protocol import View
from ..backends.streams import StreamBackend
from ..compiler.control import SCALE, DeviceMath, Leaf
from ..language.graph import Node, live
from .batches import LibraryCall
from .hyper import Held, Settings
from .paths import Path
from .program import Program
from .replays import refusal
from .step import ANY_SCALE, Counts, Step


class Number(NamedTuple):
    backend: StreamBackend
    view: View
    array: Any = None  # that keeps it alive

    def on(self, backend: StreamBackend) -> "Number":
        if backend is self.backend:
            return self
        room = backend.allocate([8])[0].part(0, self.view.dtype, (1,), (1,))
        backend.copy(room, self.backend, self.backend.snapshot(self.view))
        return Number(backend, room)

    def read(self) -> float:
        return float(self.backend.peek(self.view)[0])


def number_on(backends: Sequence[StreamBackend], array: Any) -> Number | None:
    """Where kernels can read a user's array of one value. None if the host must."""
    for backend in backends if hasattr(array, "shape") else ():
        if (view := backend.own(array)) and view.dtype in ("float32", "float64") and math.prod(view.shape) == 1:
            return Number(backend, view.part(0, view.dtype, (1,), (1,)), array)
    return None


class DeviceStep(Step):
    def __init__(
        self, settings: Settings, counts: Counts, grad_scale: Any, skip: Any, backends: Sequence[StreamBackend]
    ) -> None:
        self.scale, self.skip = number_on(backends, grad_scale), number_on(backends, skip)
        super().__init__(settings, counts, ANY_SCALE if self.scale else grad_scale, skip=None if self.skip else skip)
        self.skips_on_host = skip is not None and not self.skip
        self.held: dict[int, tuple[Hashable, Number]] = {}  # by the `id` of a hyperparameter's `Held`


class Row(NamedTuple):
    """One row of a program's step-wide values."""

    first: int  # the index of its first tensor
    path: Path
    math: DeviceMath
    leaves: dict[Leaf, Number]


class HeldNumbers:
    def __init__(self, backends: Sequence[StreamBackend], counts_too: bool) -> None:
        self._backends, self._counts_too = backends, counts_too
        self._guesses: dict[Hashable, float] = {}  # by group, name and place in a tuple, as arrays come and go
        self._maths: weakref.WeakKeyDictionary[Path, dict[Hashable, DeviceMath]] = weakref.WeakKeyDictionary()
        self._paths: weakref.WeakKeyDictionary[Program, dict[int, Any]] = weakref.WeakKeyDictionary()
        self._needs: weakref.WeakKeyDictionary[Program, tuple[list[DeviceMath], Any]] = weakref.WeakKeyDictionary()

    def guess(self, step: DeviceStep) -> None:
        """Put a guess in place of each such hyperparameter."""
        for group, rows in step.settings.spans.items() if step.settings.has_schedules else ():
            for row in rows:
                values = step.settings.values[row]
                for name in values.schedules:
                    for place, item in enumerate(_flat(values.named[name])):
                        self._guess(step, (group, row, name, place), name, item)

    def _guess(self, step: DeviceStep, key: Hashable, name: str, item: Any) -> None:
        if id(item) in step.held or not callable(item):
            return
        if isinstance(item, Held) and (number := number_on(self._backends, item.array)):
            if not math.isfinite(self._guesses.get(key, math.nan)):
                self._guesses[key] = number.read()
            step.held[id(item)] = key, number
            step.assume(id(item), name, self._guesses[key])
        elif step.is_captured:
            raise refusal(f"{name} is computed on the host, which a replay skips. Hold it in a tensor on the device.")

    def read(self, step: DeviceStep) -> bool:
        """Put the true values in place of the guesses. Returns whether any differs."""
        before = dict(step.scheduled)
        for key, _ in step.held.values():
            del self._guesses[key]
        step.held = {}
        self.guess(step)
        return step.scheduled != before

    def rows(self, step: DeviceStep, program: Program) -> list[Row]:
        """With the device's share of their math. There are none if the host knows all."""
        if not (step.held or step.scale or self._counts_too):
            return []
        if program not in self._paths:
            self._paths[program] = {e.index: e.path for e in program.entries if e.index in program.scalars.ranks}
        leaves_of = functools.cache(functools.partial(_leaves, step))
        rows = []
        for index, path in self._paths[program].items():
            leaves, maths = leaves_of(step.settings.rows[index]), self._maths.setdefault(path, {})
            dtypes = {leaf: number.view.dtype for leaf, number in leaves.items()}
            if (key := tuple(dtypes.items())) not in maths:
                maths[key] = DeviceMath(path.title, path.hoisted, path.trace.guards, dtypes, self._counts_too)
            rows.append(Row(index, path, maths[key], leaves))
        return rows

    def needed_by_host(self, program: Program, rows: list[Row]) -> tuple[str, Node, str] | None:
        """The rule, the node and why, for the first value that only the device would know."""
        maths = [row.math for row in rows]
        if program not in self._needs or self._needs[program][0] != maths:
            self._needs[program] = maths, next(_needs(program, rows), None)
        found: tuple[str, Node, str] | None = self._needs[program][1]
        return found


def starts_from_them(program: Program, rows: list[Row]) -> bool:
    """Whether the host is about to fill state with such a value."""
    return bool(program.unstarted) and any(not r.math.nodes.isdisjoint(r.path.trace.fills.values()) for r in rows)


def _needs(program: Program, rows: list[Row]) -> Iterator[tuple[str, Node, str]]:
    for path, own in {(row.path, row.math): None for row in rows}:
        for guard in own.guards:
            is_held = any(node.op == "hyper" and node in own.nodes for node in live([guard]))
            if is_held and not path.is_range_check(guard):
                yield path.title, guard, "to choose a branch (write it with fo.where)"
    maths = {row.first: row.math for row in rows}
    for each in program.instructions if rows else ():
        for entry, call in each.calls.items() if isinstance(each, LibraryCall) else ():
            for node in (*call.alpha.times, *call.beta.times):
                if node in maths[program.scalars.row_of[entry.index]].nodes:
                    yield entry.pipeline.title, node, "to scale a matrix product"


def _leaves(step: DeviceStep, setting: int) -> dict[Leaf, Number]:
    """What stands behind the guesses in a row of hyperparameters."""
    leaves = {SCALE: step.scale} if step.scale else {}
    if step.held:
        given, resolved = step.settings.values[setting].named, step.values[setting].named
        for i, item in enumerate(_numbers(tuple(given.values()), tuple(resolved.values()))):
            if id(item) in step.held:
                leaves["hyper", i] = step.held[id(item)][1]
    return leaves


def _flat(value: Any) -> list[Any]:
    return [item for own in value for item in _flat(own)] if type(value) is tuple else [value]


def _numbers(given: Any, resolved: Any) -> Iterator[Any]:
    """What was given for each float of the resolved values, in the tracer's order."""
    if type(resolved) is float:
        yield given
    elif type(resolved) is tuple:
        for pair in zip(given if type(given) is tuple else itertools.repeat(None), resolved, strict=False):
            yield from _numbers(*pair)
