"""Steps that a device decides on: whether they are skipped and, in a graph, which count they are.

The host queues all of such a step, with a verdict in the device's memory before its writes. It moves its own counts
when it next needs them, by which time the verdict has most often long been known.
"""

import collections
import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import View
from ..backends.streams import StreamBackend
from ..compiler.control import TAKEN, commit_kernel, stream_of, veto_kernel
from ..compiler.plan import NONFINITE
from ..language.errors import rule_error
from .arrays import Arrays
from .held import DeviceStep, HeldNumbers, Number, Row, starts_from_them
from .hyper import Settings
from .interrupts import uninterrupted
from .program import Action, Program
from .replays import refusal, refuse_changing_branches, refuse_decompositions, stores_alike
from .state import State
from .step import Counts
from .tables import Table
from .tensors import Tensor
from .verdicts import COMMIT, FAULT, MATH, SKIP, Control, Faults


class Decision(NamedTuple):
    """All that the devices need to decide on a step, which they have been sent."""

    controls: list[Control]
    turns: list[list[Action]]  # of each
    indexes: list[Any]  # of sparse gradients
    may_skip: bool
    waits: bool  # whether the host must know the verdict before the writes


class Device:
    """One optimizer's dealings with the devices that all of its tensors are on."""

    def __init__(
        self, backends: Sequence[StreamBackend], counts: Counts, state: State, tensors: Sequence[Tensor], graphs: bool
    ) -> None:
        """With `graphs`, its steps may be captured."""
        self._backends, self._counts, self._state, self._tensors = backends, counts, state, tensors
        self._graphs, self._has_counts = graphs, graphs and len(backends) == 1
        self._held, self._faults = HeldNumbers(backends, self._has_counts), Faults()
        self._controls = functools.cache(Control)
        self._clears: weakref.WeakKeyDictionary[Program, Program] = weakref.WeakKeyDictionary()
        self._pending: collections.deque[tuple[Callable[[], np.ndarray], Program, bool]] = collections.deque()
        self._fault: str | None = None
        self._is_replayed = False  # whether a graph may move the device's counts at any time
        self._seen = np.zeros_like(counts.all)  # what those were when the host last knew
        self._record: View | None = None  # a replay's fault and `_retired`, in a verdict's room, and then the counts
        if self._has_counts and not self.is_capturing():
            self._allocate_record()

    def _allocate_record(self) -> None:
        words = len(TAKEN) + len(self._seen)
        self._record = self._backends[0].allocate([8 * words])[0].part(0, "int64", (words,), (1,))

    def _recorded_counts(self) -> View:
        assert self._record
        return self._record.part(8 * len(TAKEN), "int64", self._seen.shape, (1,))

    def _retired(self) -> View:
        """The word that, unless it is zero, makes each replay skip its step."""
        assert self._record
        return self._record.part(8, "int64", (1,), (1,))

    @property
    def has_graphs(self) -> bool:
        return self._is_replayed

    def take_graphs(self, earlier: "Device") -> bool:
        """Move the state and counts into the memory that the graphs of `earlier` step, if they fit. Says whether.

        Both must have the same parameters and rules, and no program may have been made for this one's state.
        """
        pairs = stores_alike(self._tensors, earlier._tensors)
        moved = {new: old for new, old in (pairs or {}).items() if new.views is not old.views}
        if pairs is None or (moved and self.is_capturing()):
            return False
        (backend,) = self._backends
        for new, old in moved.items():
            for view, source in zip(old.views, new.views, strict=True):
                backend.overwrite(view, source)
            new.views = old.views
        self._state.replace({tensor: tensor.slots for tensor in self._tensors})
        self._record, self._faults, self._is_replayed = earlier._record, earlier._faults, True
        self._send_counts()
        return True

    def retire_graphs(self) -> None:
        """Their memory stays, as they may yet be replayed, but they step nothing."""
        self._backends[0].poke(self._retired(), np.ones(1, np.int64))

    def _send_counts(self) -> None:
        self._backends[0].poke(self._recorded_counts(), self._counts.all)
        self._seen = self._counts.all.copy()

    def is_capturing(self) -> bool:
        return any(backend.is_capturing() for backend in self._backends)

    @property
    def is_settled(self) -> bool:
        return not (self._pending or self._is_replayed)

    def settle(self) -> None:
        """Bring the host's counts up to date."""
        while self._pending:
            fetch, program, ends = self._pending[0]
            verdict = int(fetch()[0])
            with uninterrupted():
                self._pending.popleft()
                if not verdict:
                    self._commit(program, ends)
                elif verdict > 1:
                    self._fault = self._fault or self._faults.message(verdict)
        if self._is_replayed and self._record:
            words = self._backends[0].peek(self._record)
            with uninterrupted():  # what the host has written meanwhile stays
                self._counts.all += words[len(TAKEN) :] - self._seen
                self._seen = words[len(TAKEN) :]
            if words[0]:
                self._backends[0].poke(self._record._replace(shape=(1,)), np.zeros(1, np.int64))
                message = f"a replay of a CUDA graph skipped its step, as {self._faults.message(int(words[0]))}."
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _commit(self, program: Program, ends: bool) -> None:
        assert program.commit
        while program.unstarted:
            entry = program.unstarted.pop()
            self._state.enlist(entry.tensor, entry.path)
            entry.is_started = True
        program.commit.moves.words[-1] = ends
        self._counts.all += program.commit.moves.all
        self._seen += program.commit.moves.all

    def begin(self, settings: Settings, counts: Counts, grad_scale: Any, skip: Any) -> DeviceStep:
        return DeviceStep(settings, counts, grad_scale, skip, self._backends)

    def enter(self, step: DeviceStep, ends: bool) -> None:
        """Before a step looks at its arrays."""
        if self._fault:
            fault, self._fault = self._fault, None
            raise ValueError(f"the device skipped an earlier step, as {fault}. Nothing was updated, then or now.")
        if self.is_capturing():
            step.is_captured = True
            for is_wrong, reason in (
                (not self._graphs, "the optimizer's counts are on the host. Make it with capturable=True."),
                (not self._has_counts, "its parameters are not all on one CUDA device."),
                (not self._record, "the optimizer was made or changed in the capture. Take a step before it."),
                (not ends, "it is taken in parts, as with in_backward."),
                (step.skips_on_host, "whether to skip it is known on the host. Give a float32 tensor on the device."),
            ):
                if is_wrong:
                    raise refusal(reason)
        elif self._has_counts and not self._record:
            self._allocate_record()
        self._held.guess(step)

    def ready(self, step: DeviceStep, ready: Callable[[], Program]) -> tuple[Program, list[Row]]:
        """What `ready` gives with the guesses if they are good enough, and else with the true values."""
        try:
            program = ready()
        except ValueError:
            if not self._held.read(step):
                raise
            program = ready()
        rows = self._held.rows(step, program)
        needed = self._held.needed_by_host(program, rows) if rows else None
        if needed and step.is_captured:
            raise rule_error(
                f"{needed[0]} cannot be captured in a CUDA graph: the host needs this value, {needed[2]}, but it may "
                "change on the device between replays. Nothing was updated.",
                needed[1].origin,
            )
        if (needed or starts_from_them(program, rows)) and self._held.read(step):
            program = ready()
            rows = self._held.rows(step, program)
        return program, rows

    def prepare(
        self, step: DeviceStep, program: Program, rows: list[Row], arrays: Arrays, ends: bool
    ) -> Decision | None:
        """None for a step that leaves nothing to the devices."""
        unchecked = [i for i, index in arrays.sparse.items() if index.bad and i in program.scalars.row_of]
        if self._graphs:
            refuse_decompositions(program)
        if step.skipped or not (rows or unchecked or step.skip or program.predicate or self._has_counts):
            return None
        backends: list[Any] = [table.backend for table in program.tables] or [self._backends[0]]
        controls = [Control(own) if step.is_captured else self._controls(own) for own in backends]
        skips = bool(step.skip or program.predicate)
        may_skip = skips or bool(unchecked) or any(row.math.kernel.fields for row in rows)
        # A library's routine knows of no verdict, and only a product is safe on what skipped kernels left unwritten.
        waits = (skips and not ends) or (may_skip and any(op != "matmul" for _, op in program.routines))
        if waits and step.is_captured:
            raise refusal("the rule sorts, and the host would have to know first whether the step is skipped.")
        for control, table in itertools.zip_longest(controls, program.tables):
            control.clear()
            fault = {"fault": self._record.position} if step.is_captured and self._record else {}
            if table:
                self._add_math(control, step, rows, table, fault)
            if table and NONFINITE in table.totals:
                _add_veto(control, SKIP, Number(control.backend, table.view(table.totals[NONFINITE])), {})
            if step.skip:
                _add_veto(control, SKIP, step.skip, {})
            if self._has_counts:  # outside a graph too, so that a capture finds all of its kernels loaded
                _add_veto(control, SKIP, Number(control.backend, self._retired()), {})
            for tensor in map(self._tensors.__getitem__, unchecked):
                first = self._faults.of_indices(tensor.name, tensor.shape[0])
                bad = Number(tensor.backend, arrays.sparse[tensor.index].bad)  # type: ignore[arg-type]
                _add_veto(control, FAULT, bad, {"first_fault": first, **fault})
            if self._has_counts:
                self._add_commit(control, program, ends)
        turns = [control.send() for control in controls]
        return Decision(controls, turns, list(arrays.sparse.values()), may_skip, waits)

    def _add_math(
        self, control: Control, step: DeviceStep, rows: list[Row], table: Table, fault: dict[str, int]
    ) -> None:
        counts, checked, moved = self._counts, set[object](), dict[int, Number]()
        for row in (row for row in rows if row.math.kernel.streams):
            values, start = step.values_for(self._tensors[row.first]), row.first * counts.depth
            own = tuple(counts.words[start : start + counts.depth])
            if step.is_captured and (key := (row.math, own, *values.floats)) not in checked:
                checked.add(key)
                refuse_changing_branches(row.path, row.math.guards, values, step.grad_scale, own)
            given = {"first_fault": self._faults.of_math(row), **fault}
            for leaf, number in row.leaves.items():
                here = moved.get(id(number)) or moved.setdefault(id(number), number.on(control.backend))
                given[stream_of(leaf)] = here.view.position
            given["count"], given["scalars"] = table.positions_of(row.first)
            given["counts"] = self._recorded_counts().position + 8 * start if self._has_counts else 0
            known = control.data("d", row.math.known(values.floats, step.grad_scale, own))
            control.add(MATH, row.math.kernel, given, known=known)
            table.memory.scalars.forget()
        control.kept += moved.values()

    def _add_commit(self, control: Control, program: Program, ends: bool) -> None:
        assert program.commit
        counts, moves = self._recorded_counts(), program.commit.moves
        if not np.array_equal(self._seen, self._counts.all):
            self._send_counts()
        moves.words[-1] = ends
        offset = control.data("q", moves.all.tobytes())
        control.add(COMMIT, commit_kernel(), {"counts": counts.position}, len(moves.all), moves=offset)

    def clearing(self, program: Program, build: Callable[[], Program]) -> Program:
        """The program that zeroes the gradients of a skipped step."""
        return self._clears.get(program) or self._clears.setdefault(program, build())

    def run(self, step: DeviceStep, program: Program, decision: Decision, clear: Program | None, ends: bool) -> None:
        """Queue the step. Its counts move now if it cannot be skipped, and else when they are next asked for."""
        controls, turns, indexes, may_skip, waits = decision
        _each([*(own[MATH] for own in turns), *program.reading, *(own[t] for own in turns for t in (SKIP, FAULT))])
        fetch = controls[0].backend.fetch_later(controls[0].word(0)) if may_skip else None
        step.skipped = bool(fetch and waits and fetch()[0])
        if not step.skipped:
            with _unless(controls, 0):
                _each([*program.writing[:-1], *(own[COMMIT] for own in turns)])
        if clear:
            with _unless(controls, 1):
                _each(clear.writing)
        step.verdicts = [*step.verdicts, fetch] if fetch else step.verdicts
        if step.is_captured:
            stores = [list(entry.tensor.slots.values()) for entry in program.entries]
            controls[0].backend.captured += [stores, program, clear, controls, self._record, indexes]
            self._is_replayed = True
        elif fetch:
            self._pending.append((fetch, program, ends))
        else:
            self._commit(program, ends)


def device_for(tensors: Sequence[Tensor], counts: Counts, state: State, graphs: bool) -> Device | None:
    """None if any tensor is elsewhere. For those on the CPU, the host must know of a skip anyway."""
    backends = dict.fromkeys(tensor.backend for tensor in tensors)
    streams = [backend for backend in backends if isinstance(backend, StreamBackend)]
    return Device(streams, counts, state, tensors, graphs) if streams and len(streams) == len(backends) else None


def _add_veto(control: Control, turn: int, source: Number, given: dict[str, int]) -> None:
    control.kept.append(source := source.on(control.backend))
    control.add(turn, veto_kernel(source.view.dtype, turn == FAULT), {"source": source.view.position, **given})


@contextlib.contextmanager
def _unless(controls: list[Control], word: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for control in controls:
            stack.enter_context(control.backend.unless(control.word(word)))
        yield


def _each(actions: Sequence[Action]) -> None:
    for action in actions:
        action()
