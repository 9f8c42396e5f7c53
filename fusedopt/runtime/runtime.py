"""Takes a step: checks the arrays, finds each tensor's path and state, and runs a program on their addresses."""

import contextlib
import functools
import itertools
import operator
import threading
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import CHANGED, UNSEEN, Backend
from ..backends.streams import StreamBackend
from .arrays import GRAD, OUTPUT, PARAM, Arrays
from .decisions import Decider, Decision, needs_true_values
from .hyper import Hyperparameters, Settings
from .interrupts import new_lock, uninterrupted
from .options import Options
from .planner import Planner, running
from .program import Observer, Program
from .replays import Replays, refuse_decompositions
from .report import NOTHING_TO_REPORT, Report
from .selection import Selection, Workspace
from .state import State
from .step import Action, Counts, Number, Step, Varying, refusal
from .tensors import Tensor

MOST_LAG = 16  # steps, after which the host asks a back end that `lags` whether it has skipped any


class _Open(NamedTuple):
    """A step that the host has counted, though only a device knows yet whether it was skipped."""

    word: Number  # where the device keeps its verdict
    verdict: Callable[[], np.ndarray]
    moves: np.ndarray
    params: list[Any]
    added: list[tuple[dict[str, Any], str]]  # the state that it brought


class Runtime(Planner):
    """Steps a fixed list of tensors. A subclass supplies the parameters, and `state` the state, anew for each step."""

    inner: str | None = None  # the attribute in which some of the arrays hold the plain arrays that are stepped
    asks_others = False  # whether each step must `agree`
    refusal: str | None = None  # why no step may be taken now

    def __init__(self, tensors: list[Tensor], state: State, backend: Backend, earlier: "Runtime | None" = None) -> None:
        """`backend` matches the arrays. What an `earlier` runtime has traced, planned and put together is kept."""
        super().__init__(tensors, state, backend, earlier)
        self.hyper = Hyperparameters(self.groups, tensors)
        self.lock: Any = earlier.lock if earlier else new_lock()
        self.observers: dict[str, Observer] = earlier.observers if earlier else {}
        self.latest: Selection | None = None  # of the last step that was taken
        self.replays: Replays | None = None
        self._workspace: Workspace = earlier._workspace if earlier else Workspace()
        self._decider: Decider = earlier._decider if earlier else Decider()
        self._faults = self._decider.faults
        self._scheduled: dict[int, Any] = earlier._scheduled if earlier else {}  # what the schedules last gave
        self._guesses: dict[Hashable, float] = {}
        self._open = deque[_Open]()
        self._advance = functools.partial(np.add, self.counts.all, self.counts.moves, self.counts.all)
        self._forget_arrays()

    @abstractmethod
    def parameters(self) -> list[Any]:
        """The parameter of each tensor."""

    def agree(self, step: Step, program: Program) -> bool:
        """Whether all processes go on to run their programs."""
        return True

    def running(self, step: Step, selection: Selection, given: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Gives the context in which a step's instructions run. A subclass may put things in order if one fails."""
        return running(selection.program, given)

    def replace(self, tensors: Iterable[Tensor]) -> None:
        """Go on with new descriptions of some tensors."""
        self.settle()  # their new devices would not know of a fault
        for tensor in tensors:
            self.tensors[tensor.index], self.last_paths[tensor.index] = tensor, None
            self.forget([tensor.index])
        self._forget_arrays()

    def use(self, options: Options) -> None:
        """Go on with other options, and perhaps other state."""
        self.options = self.state.options = options
        self.forget()
        self._forget_arrays()

    def _forget_arrays(self) -> None:
        """Check all arrays afresh on the next step, as the tensors or the options have changed."""
        self._local: Any = threading.local() if self.options.hogwild else SimpleNamespace()
        backends = list(dict.fromkeys(tensor.backend for tensor in self.tensors if not tensor.is_idle))
        self._streams = [backend for backend in backends if backend.is_async]
        self._may_replay = self.options.capturable and len(backends) == 1 and backends[0].has_kernels
        # Numbers stay on the devices only if the host need not wait for any of them anyway.
        self.lags = all(backend.lags for backend in backends)
        self._holders = backends if self._streams == backends or self._may_replay or self.lags else []
        if self.replays and [self.replays.backend] != backends:
            self.replays.retire()
            self.replays = None
        if self._may_replay and not (self.replays or backends[0].is_capturing()):
            self.replays = Replays(backends[0], len(self.counts.all))

    def begin(
        self, params: list[Any], settings: Settings, grad_scale: Any = 1.0, skip: Any = None, steps: int | None = None
    ) -> Step:
        """Start a step. Any `skip` but zero skips it. Given `steps`, it continues the step with that count."""
        if (self._open or self.replays) and not (self.lags and self.counts.words[-1] % MOST_LAG):
            self.settle()
        varying = None
        if settings.varies:
            varying = Varying(settings.values, self.counts.words[-1] if steps is None else steps, {}, self._guesses)
        step = Step(settings, self.counts, params, varying)
        step.advances = steps is None
        step.is_captured = bool(self._streams) and any(backend.is_capturing() for backend in self._streams)
        if varying is not None:
            varying.backends, varying.is_captured = self._holders, step.is_captured
        if skip is not None or type(grad_scale) is not float or grad_scale != 1.0:
            step.take_from_scaler(grad_scale, skip, [] if self.lags else self._holders)
        return step

    def look_ahead(self, asks: bool = False, settings: Settings | None = None, counts: Counts | None = None) -> Step:
        """The next step, to plan or inspect. Unless it `asks`, schedules are as last time: they may have run out."""
        self.settle()
        settings, counts, scheduled = (
            settings or self.hyper.settings,
            counts or self.counts,
            {} if asks else self._scheduled,
        )
        guesses = self._guesses if self.lags else {}  # so that even a first step reads nothing
        varying = Varying(settings.values, counts.words[-1], scheduled, guesses) if settings.varies else None
        return Step(settings, counts, self.parameters(), varying)

    def preview(self) -> Selection:
        """The latest step or, before any, the next."""
        with self.lock:
            return self.latest or self._preview(self.look_ahead(asks=True))

    def apply(self, step: Step, grads: list[Any], ends: bool = True, outputs: Sequence[Any] = ()) -> None:
        """Step the tensors that have gradients, all or none. With `outputs`, the changes go there."""
        if step.varying is not None and self.state.is_watched:  # a schedule may free arrays, so it must run first
            wanted = itertools.compress(step.settings.which, map(operator.is_not, grads, itertools.repeat(None)))
            deque(map(step.varying.__getitem__, dict.fromkeys(wanted)), 0)
        given = [*grads, *step.params, *step.settings.arrays, *outputs]
        if self.inner:
            given = list(map(getattr, given, itertools.repeat(self.inner), given))
        arrays = vars(self._local).get((step.settings.inputs, bool(outputs))) or self._new_arrays(step, bool(outputs))
        arrays.receive(given, self, step.params)
        with self.lock:
            selection, decision = self._prepare(step, given, arrays, ends)
            program = selection.program
            if step.is_trial:
                return
            if self.asks_others and not self.agree(step, program):
                step.skipped, decision = True, None
            is_plain = not (selection.new or arrays.spent)
            defers = is_plain and self.options.hogwild  # its threads take turns only to decide and to count
            if decision or step.skipped or not (defers or (is_plain and program.is_native and step.is_native)):
                with uninterrupted():
                    self._run(step, selection, decision, given, arrays, [] if defers else program.writing)
            elif defers:
                self._advance()
            else:  # no Python runs between these calls, so nor can Ctrl-C
                actions: list[Action] = [*program.writing, self._advance, *step.commit]
                deque(map(operator.call, actions), 0)
            if not step.skipped:
                self.latest, step.has_ended = selection, ends
                self._scheduled = self._scheduled if step.varying is None else step.varying.scheduled
        if defers and not step.skipped:
            _each(program.writing)
        for name, (backend, view) in program.reports.items():
            step.totals.setdefault(name, []).extend([] if step.skipped else [backend.fetch_later(view)])
        for reports in program.tensor_reports:
            reports.add_to(step.totals, selection.tensors, step.skipped)

    def _prepare(self, step: Step, given: list[Any], arrays: Arrays, ends: bool) -> tuple[Selection, Decision | None]:
        """Do everything short of a write that users could see. Whatever is wrong with the step is raised here."""
        if self._faults.unraised or self.refusal or step.is_captured:
            self._refuse(step, ends)
        if (step.scale or step.skip) and (self.lags or not self._holders):  # a parameter has moved since it began
            step.take_from_scaler(
                step.scale.array if step.scale else step.grad_scale, step.skip and step.skip.array, []
            )
        # A replay writes over its tables at any time, so a graph has its own. So does each of Hogwild's threads.
        space = Workspace() if step.is_captured else vars(self._local).get("workspace", self._workspace)
        selection, matcher = space.selection, self._held.matcher
        if self.state.is_watched:
            dicts = self.state.read(step, given, arrays.present)
            if matcher.look_up(given, step.params, dicts) == CHANGED:
                self.forget(set(((matcher.positions == UNSEEN).nonzero()[0] % arrays.count).tolist()))
        if not (
            selection
            and selection.indices is arrays.present
            and selection.which is step.settings.which
            and selection.counts_version == self.counts.version
            and selection.scalars.evaluate(step)
        ):
            selection = self.select(step, arrays, space)
        has_numbers = self._holders or (step.varying is not None and step.varying.held)  # the latter after a move
        if has_numbers and needs_true_values(step, selection, self._may_replay) and step.stop_guessing():
            selection = self.select(step, arrays, space)
        if self.observers or selection.program.observers:
            selection.program.observe(self.observers, ends and not step.is_trial)
        selection.load(step, arrays)
        self.counts.moves[-1] = ends and step.advances
        may_decide = has_numbers or selection.program.checks_gradients or selection.sparse or step.skipped
        return selection, self._decide(step, selection, arrays, ends) if may_decide else None

    def end(self, step: Step) -> Report:
        if not (step.has_ended or step.skipped):
            self.counts.all[-1] += step.advances
        has_news = step.totals or step.skipped or step.verdicts
        return Report(step.totals, step.skipped, step.verdicts) if has_news else NOTHING_TO_REPORT

    def settle(self) -> None:
        """Bring the counts up to date with what the devices have decided. It may wait for them."""
        if not (self._open or (self.replays and self.replays.has_graphs)):
            return
        with self.lock:
            while self._open:
                verdict = int(self._open[0].verdict()[0])
                with uninterrupted():
                    step = self._open.popleft()
                    if verdict:
                        self._take_back(step)
                        self._scheduled = {} if verdict > 1 else self._scheduled  # one of them may be the fault
                        self._faults.unraised = self._faults.unraised or (verdict if verdict > 1 else 0)
            self._faults.unread.clear()
            if self.replays and self.replays.has_graphs:
                verdict, counts = self.replays.fetch()
                with uninterrupted():
                    self._recount(counts - self.replays.seen, self.parameters())
                if verdict:
                    message = f"a replay of a CUDA graph skipped its step, as {self._faults.describe(verdict)}."
                    warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _take_back(self, step: _Open) -> None:
        for own, key in step.added:
            own.pop(key, None)
        if step.added:
            self.forget()
        self._recount(-step.moves, step.params)

    def _recount(self, change: np.ndarray, params: list[Any]) -> None:
        if change.any():
            before = self.counts.by_tensor.copy()
            self.counts.all += change
            self.counts.version += 1
            self.state.recount(params, before, self.counts.by_tensor)
            if self.replays:
                self.replays.seen += change

    def _new_arrays(self, step: Step, has_outputs: bool) -> Arrays:
        roles = [GRAD, PARAM, *(("input", name) for name in step.settings.inputs), *[OUTPUT] * has_outputs]
        arrays = Arrays(roles, len(self.tensors), self.backend.matcher, leaves_indices=not has_outputs)
        if self.options.hogwild:
            vars(self._local).setdefault("workspace", Workspace())
        vars(self._local)[step.settings.inputs, has_outputs] = arrays
        return arrays

    def _refuse(self, step: Step, ends: bool) -> None:
        if self._faults.unraised:
            fault, self._faults.unraised = self._faults.describe(self._faults.unraised), 0
            if self.in_parts:
                raise ValueError(
                    f"the device skipped a part of an earlier step, as {fault}. With in_backward, other buckets "
                    "of that step may have been applied. Nothing has been updated since."
                )
            raise ValueError(f"the device skipped an earlier step, as {fault}. Nothing was updated, then or since.")
        if self.refusal:
            raise RuntimeError(self.refusal)
        for is_wrong, reason in (
            (not self.options.capturable, "the optimizer's counts are on the host. Make it with capturable=True."),
            (not self._may_replay, "its parameters are not all on one CUDA device."),
            (not self.replays, "the optimizer was made or changed in the capture. Take a step before it."),
            (not ends, "it is taken in parts, as with in_backward."),
        ):
            if is_wrong:
                raise refusal(reason)

    def _decide(self, step: Step, selection: Selection, arrays: Arrays, ends: bool) -> Decision | None:
        if self._may_replay and not self.replays:
            self.replays = Replays(self._holders[0], len(self.counts.all))
        if self.options.capturable and self._streams:
            refuse_decompositions(selection.program)
        if self.replays:
            self.replays.send(self.counts.all)
        earlier = self._open[-1].word if self._open and self.lags else None
        decision = None if step.skipped else self._decider.decide(step, selection, self.replays, ends, earlier)
        if earlier and not (decision or step.skipped or step.is_trial):  # it has no gradients, but it counts
            self._open[-1].moves[-1] += self.counts.moves[-1]
        if self.options.zero_grads and (step.skipped or (decision and decision.may_skip)):
            selection.clearing = selection.clearing or self.clearing(step, arrays)
            selection.clearing.load(step, arrays)
        return decision

    def _run(
        self,
        step: Step,
        selection: Selection,
        decision: Decision | None,
        given: list[Any],
        arrays: Arrays,
        writes: list[Action],
    ) -> None:
        """Run a step that needs Python between its instructions. It is counted, unless it is known to be skipped."""
        verdict, known, step.verdict = None, 0, None
        with self.running(step, selection, given):
            if decision:
                _each(decision.before)
                word = Number(decision.controls[0].backend, decision.controls[0].word(0))
                verdict = word.backend.fetch_later(word.view) if decision.may_skip else None
                if verdict and decision.waits:
                    known, verdict = int(verdict()[0]), None
                if known > 1:
                    raise ValueError(f"{self._faults.describe(known)}. Nothing was updated.")
                step.skipped, step.verdict = step.skipped or bool(known), word if verdict else None
            controls = decision.controls if decision and verdict else []
            if not step.skipped:
                _unless(controls, 0, [*writes, *(decision.after if decision else ())])
            if selection.clearing and (step.skipped or verdict):
                _unless(controls, 1, selection.clearing.program.writing)
        while arrays.spent:
            arrays.spent.pop()[...] = 0
        step.verdicts = [*step.verdicts, verdict] if verdict else step.verdicts
        if step.is_captured and self.replays and isinstance(self.replays.backend, StreamBackend):
            self.replays.backend.captured += [selection, decision, self.replays]
            self.replays.has_graphs = True
            self._faults.replayed = [self.replays.backend.watch(self.replays.fault)]
        elif not step.skipped:
            _each([self._advance, *step.commit])
            added = self.keep(step, selection)
            self._open += [_Open(word, verdict, self.counts.moves.copy(), step.params, added)] if verdict else []
            self._faults.unread += [verdict] if verdict else []
            if self.replays:
                self.replays.seen += self.counts.moves


def _each(actions: Iterable[Action]) -> None:
    deque(map(operator.call, actions), 0)


def _unless(controls: Sequence[Any], word: int, actions: Iterable[Action]) -> None:
    """Launch kernels that do nothing if that word of their device's verdict is not zero."""
    with contextlib.ExitStack() as stack:
        for control in controls:
            stack.enter_context(control.backend.unless(control.word(word)))
        _each(actions)
