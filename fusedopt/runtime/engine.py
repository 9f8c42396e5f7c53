"""Takes steps. One step goes: check the arrays, find each cohort's path, find the program for those paths, run it."""

import contextlib
import functools
import math
import numbers
import operator
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..backends.protocol import Backend
from ..compiler.plan import Stage, plan, plan_step
from ..language.extents import ELEMENT
from .cohorts import Cohort, Counts, Path, Paths, Regroup, Roster
from .feed import Feed, Intake
from .hyper import Changes, Group, Hyperparameters, Settings, number_in
from .interrupts import new_lock, uninterrupted
from .jobs import Compiler, Part, Planner
from .journal import Journal
from .options import Options, refuse_unsound
from .program import Action, Combine, Program
from .report import NOTHING_TO_REPORT, Report
from .sparse import Rows, capacity_for, count_listed
from .state import State
from .tensors import Store, Tensor, new_arrays

MAX_PROGRAMS = 16  # for one feed

_call = operator.call


@dataclass(eq=False)
class Step:
    """A program, and what else a step by it needs."""

    program: Program
    cohorts: list[Cohort]
    commit: list[Action]  # the writes, and last the move of the counts
    proven: bool = False  # it has been taken, so its state has been started


@dataclass(eq=False)
class Schedule:
    """What is known of the steps from one feed."""

    roster: Roster
    steps: dict[tuple[Path, ...], Step] = field(default_factory=dict)


class Engine:
    def __init__(
        self,
        backend: Backend,
        params: list[Any],
        tensors: list[Tensor],
        groups: list[Group],
        options: Options,
        combine: Combine | None = None,
    ) -> None:
        if options.hogwild and backend.queued:
            raise ValueError("hogwild works only on the CPU: steps on an OpenCL queue take turns. Leave it out.")
        if options.state_dtype == "float64" != backend.target.wide:
            raise ValueError(f'state_dtype="float64" needs float64, which {backend.device} lacks. Use "float32".')
        self.backend, self.params, self.tensors, self.groups, self.options = backend, params, tensors, groups, options
        homes = {tensor: group for group in groups for tensor in group.tensors}
        self.members = {tensor.name: (homes[tensor], tensor) for tensor in tensors}
        self.seed = options.seed
        self.lock = new_lock()
        self.hyper = Hyperparameters(groups, tensors, backend)
        self.counts = Counts(len(tensors), max(len(group.layers) for group in groups))
        self.state = State(backend, tensors, options, self.counts)
        self._evaluators: set[object] = set()  # the open blocks of `evaluating`, of any thread
        self._restore: Action | None = None  # while the parameters hold the evaluation weights
        self._paths = [Paths(group) for group in groups]
        self._compiler = Compiler(backend.target)
        self._journal = Journal(backend)
        self._combine = combine
        self.forget()
        self._receive_params(self.hyper.settings)
        self.next_cohorts()  # a bad rule or hyperparameter is refused now

    def forget(self) -> None:
        """Drop all programs, as is needed once state, counts or the seed have been replaced."""
        self.latest: Step | None = None
        self._roster: Roster | None = None
        self._local: Any = threading.local() if self.options.hogwild else SimpleNamespace()

    def step(self, grads: list[Any], grad_scale: Any = 1.0, overrides: Mapping[str, Any] | None = None) -> Report:
        if not self.options.hogwild:
            with self.lock:
                settings = self.hyper.changed(overrides) if overrides else self.hyper.settings
                arrays = grads + self.params + settings.arrays
                feed = self._receive(arrays, settings)
                return self._take(self._ready("step", feed, settings, grad_scale), feed, arrays)
        settings = self.hyper.changed(overrides) if overrides else self.hyper.settings
        arrays = grads + self.params + settings.arrays
        feed = self._receive(arrays, settings)
        with self.lock:
            step = self._ready("step", feed, settings, grad_scale)
            if not step.proven:
                return self._take(step, feed, arrays)
            if step.program.reading and self._must_skip(step.program, arrays):
                return self._skip(step, feed, arrays)
            self.latest = step
            step.commit[-1]()
        deque(map(_call, step.program.writing), 0)
        return self._finish(step, feed)

    def check(self, grads: list[Any]) -> None:
        """Raise what a step from `grads` would."""
        with self.lock:
            settings = self.hyper.settings
            self._ready("step", self._receive(grads + self.params + settings.arrays, settings), settings, 1.0)

    def updates(self, grads: list[Any]) -> list[Any]:
        if self.options.rounding != "nearest":
            raise ValueError(f'updates needs rounding="nearest", but this optimizer has "{self.options.rounding}".')
        with self.lock:
            settings = self.hyper.settings
            wanted = {t.index: _update_of(t, grads[t.index]) for t in self.tensors if grads[t.index] is not None}
            views = dict(zip(wanted, new_arrays(self.backend, list(wanted.values())), strict=True))
            outputs = [self.backend.array(views[i]) if i in views else None for i in range(len(grads))]
            arrays = grads + self.params + settings.arrays + outputs
            feed = self._receive(arrays, settings)
            self._take(self._ready("updates", feed, settings, 1.0), feed, arrays)
            for i, sparse in feed.sparse.items():
                rows = sparse.index.distinct()
                outputs[i] = Rows(rows, self.backend.array(views[i]._replace(shape=(len(rows), *views[i].shape[1:]))))
            return outputs

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The first block to open lends the evaluation weights, and the last to close takes them back."""
        block = object()
        try:
            with self.lock, uninterrupted():
                self._evaluators.add(block)
                if not self._restore:
                    self._lend_weights()
            yield
        finally:
            try:
                self._close(block)
            except KeyboardInterrupt:  # it may have come before signals were held
                self._close(block)
                raise

    def _lend_weights(self) -> None:
        settings = self.hyper.settings
        cohorts = self.next_cohorts(evaluating=True)
        cohorts = [c for c in cohorts if c.path and c.path.trace.result is not c.path.trace.param]
        self.state.provide(cohorts)
        self._start(cohorts, {}, settings)
        tensors = [tensor for cohort in cohorts for tensor in cohort.tensors]
        backups: list[Any] = [None] * len(self.tensors)
        views = new_arrays(self.backend, [(t.dtype, t.shape, t.strides) for t in tensors])
        for tensor, view in zip(tensors, views, strict=True):
            backups[tensor.index] = self.backend.array(view)
        backup, restore = ([Part(None, tensors, [Stage(ELEMENT)], mode)] for mode in ("backup", "restore"))
        self._once(backup, [], settings, backups)
        self._restore = functools.partial(self._once, restore, [], settings, backups)
        self._once([self._part(cohort, "evaluate") for cohort in cohorts], cohorts, settings)

    def _close(self, block: object) -> None:
        with self.lock, uninterrupted():
            self._evaluators.discard(block)
            if self._restore and not self._evaluators:
                self._restore()  # should this fail, steps stay refused, and the next block to close tries again
                self._restore = None

    def next_cohorts(
        self, evaluating: bool = False, settings: Settings | None = None, counts: Counts | None = None
    ) -> list[Cohort]:
        """The cohorts of a dense step for all tensors, each on its path."""
        settings, counts = settings or self.hyper.settings, counts or self.counts
        self._roster = None  # tracing here may read more of the shape than it was sorted by
        while True:
            cohorts = Roster(self._paths, [False] * len(self.tensors), settings, counts, evaluating).cohorts
            called: dict[int, Any] = {}
            with contextlib.suppress(Regroup):
                for cohort in cohorts:
                    refuse_unsound(cohort, cohort.advance(settings, called, 1.0), False, self.options, counts)
                return cohorts

    def replace(
        self, stores: Mapping[Tensor, dict[str, Store]], counts: Counts, seed: int, changes: Changes | None = None
    ) -> None:
        """Go on from other state, counts and hyperparameters, all of which have been checked."""
        with self.lock, uninterrupted():
            self.hyper.set_by_group(changes or {})
            self.state.replace(stores, self.groups)
            self.counts.all[:] = counts.all
            self.seed = seed
            self.forget()

    def preview(self) -> Step:
        """The latest step or, before any, the next, for gradients that are laid out as their parameters are."""
        with self.lock:
            if self.latest:
                return self.latest
            settings, count = self.hyper.settings, len(self.tensors)
            views = self._receive_params(settings)[0].views
            feed = Feed(views[count : 2 * count] + views[count:], [], {})
            return self._build("step", feed, self.next_cohorts(), settings)

    def start_state(self) -> None:
        """Give every tensor the state of its next step now."""
        with self.lock:
            cohorts = self.next_cohorts()
            self.state.provide(cohorts)
            self._start(cohorts, {}, self.hyper.settings)

    def _receive(self, arrays: list[Any], settings: Settings) -> Feed:
        try:
            intake: Intake = self._local.intake
        except AttributeError:
            intake = self._local.intake = Intake(self.backend, self.tensors, self.options.zero_grads)
        return intake.receive(arrays, settings.inputs, self.state.spans)

    def _receive_params(self, settings: Settings, outputs: Sequence[Any] = ()) -> tuple[Feed, list[Any]]:
        arrays = [*[None] * len(self.tensors), *self.params, *settings.arrays, *outputs]
        return Intake(self.backend, self.tensors, False).receive(arrays, settings.inputs, self.state.spans), arrays

    def _ready(self, mode: str, feed: Feed, settings: Settings, grad_scale: Any) -> Step:
        """Everything short of a write that users could see. Whatever is wrong with the step is raised here."""
        if self._restore:
            raise RuntimeError(
                "cannot step inside `with opt.evaluating()`. Leave the block first. Nothing was updated."
            )
        if type(grad_scale) is not float or grad_scale != 1.0:
            grad_scale = _checked_scale(grad_scale)
        schedule: Schedule | None = feed.schedules.get(mode)
        if schedule and (schedule.roster is not self._roster or schedule.roster.split is not settings.split):
            holds = schedule.roster.split == settings.split and schedule.roster.still_holds()
            schedule = schedule if holds else None
        called: dict[int, Any] = {}
        while True:
            if schedule is None:
                present = [view and i in feed.sparse for i, view in enumerate(feed.views[: len(self.tensors)])]
                schedule = feed.schedules[mode] = Schedule(Roster(self._paths, present, settings, self.counts, False))
            self._roster = roster = schedule.roster
            try:
                paths = tuple([cohort.advance(settings, called, grad_scale) for cohort in roster.cohorts])
                break
            except Regroup:
                schedule = self._roster = None
        roster.split = settings.split
        step = schedule.steps.get(paths)
        if step is None:
            step = schedule.steps[paths] = self._build(mode, feed, roster.cohorts, settings)
            if len(schedule.steps) > MAX_PROGRAMS:
                del schedule.steps[next(iter(schedule.steps))]
        if not step.proven:
            for cohort in roster.cohorts:
                self.state.refuse_second_start(cohort, self.groups)
            self._start(roster.cohorts, feed.sparse, settings)
        self._load(step.program, feed, roster.cohorts)
        return step

    def _build(self, mode: str, feed: Feed, cohorts: list[Cohort], settings: Settings) -> Step:
        moves = Counts(len(self.tensors), self.counts.depth)
        moves.all[-1] = 1
        for cohort in cohorts:
            assert cohort.path
            refuse_unsound(cohort, cohort.path, cohort.tensors[0].index in feed.sparse, self.options, self.counts)
            ran = cohort.path.trace.ran
            moves.by_tensor[[tensor.index for tensor in cohort.tensors], : len(ran)] = ran
        self.state.provide(cohorts)
        program = self._program([self._part(cohort, mode) for cohort in cohorts], feed, settings)
        count = functools.partial(np.add, self.counts.all, moves.all, self.counts.all)
        return Step(program, cohorts, [*program.writing, count])

    def _part(self, cohort: Cohort, mode: str) -> Part:
        path, options = cohort.path, self.options
        assert path
        if mode not in path.plans:
            path.plans[mode] = (
                plan({}, path.trace.result)
                if mode == "evaluate"
                else plan_step(path.trace, options.skip_nonfinite, options.zero_grads, options.blockwise)
            )
        return Part(path, cohort.tensors, path.plans[mode], mode)

    def _program(self, parts: Sequence[Part], feed: Feed, settings: Settings) -> Program:
        planner = Planner(self._compiler, feed, settings.inputs, len(self.tensors), self.options.rounding, self.seed)
        return self._journal.record(lambda: Program(self.backend, planner, parts, self._combine), settings)

    def _load(self, program: Program, feed: Feed, cohorts: Sequence[Cohort]) -> None:
        scalars = cohorts[0].scalars if len(cohorts) == 1 else [x for cohort in cohorts for x in cohort.scalars]
        counts = [self.counts.words[cohort.first_count] for cohort in cohorts] if program.counts_steps else ()
        program.load(feed, scalars, counts)

    def _start(self, cohorts: Sequence[Cohort], sparse: Mapping[int, object], settings: Settings) -> None:
        work = [(cohort, *self.state.starting(cohort, cohort.tensors[0].index in sparse)) for cohort in cohorts]
        if any(parts for _, parts, _ in work):
            filled = [pair for _, _, pairs in work for pair in pairs]
            for store, _ in filled:
                store.filled = math.nan  # unknown, should this be cut short
            owners = [cohort for cohort, parts, _ in work for _ in parts]
            self._once([part for _, parts, _ in work for part in parts], owners, settings)
            for store, value in reversed(filled):
                store.filled = value

    def _once(
        self, parts: list[Part], cohorts: Sequence[Cohort], settings: Settings, outputs: Sequence[Any] = ()
    ) -> None:
        """Run work that needs no gradients."""
        feed, arrays = self._receive_params(settings, outputs)
        program = self._program(parts, feed, settings)
        self._load(program, feed, cohorts)
        self._run(program.writing, arrays)

    def _take(self, step: Step, feed: Feed, arrays: list[Any]) -> Report:
        program = step.program
        if program.reading and self._must_skip(program, arrays):
            return self._skip(step, feed, arrays)
        self.latest = step
        if not step.proven:
            self.state.enlist(step.cohorts)
        if program.is_native and not feed.spent:
            deque(map(_call, step.commit), 0)  # no Python runs between the calls, so Ctrl-C cannot come between them
            step.proven = True
            return self._finish(step, feed) if program.reports else NOTHING_TO_REPORT
        with uninterrupted():
            self._run(step.commit, arrays)
            step.proven = True
            return self._finish(step, feed)

    def _must_skip(self, program: Program, arrays: list[Any]) -> bool:
        self._run(program.reading, arrays)
        return bool(self.backend.fetch(program.nonfinite)[0] != 0)

    def _skip(self, step: Step, feed: Feed, arrays: list[Any]) -> Report:
        if self.options.zero_grads:
            if feed.clearing is None:
                tensors = [tensor for cohort in step.cohorts for tensor in cohort.tensors]
                part = Part(None, tensors, [Stage(ELEMENT, clears=True)], "clear")
                feed.clearing = self._program([part], feed, self.hyper.settings._replace(inputs=[]))
            self._load(feed.clearing, feed, [])
            self._run(feed.clearing.writing, arrays)
        return self._finish(step, feed, skipped=True)

    def _finish(self, step: Step, feed: Feed, skipped: bool = False) -> Report:
        while feed.spent:
            feed.spent.pop()[...] = 0
        reports = step.program.reports
        return Report({name: None if skipped else self.backend.fetch_later(reports[name]) for name in reports}, skipped)

    def _run(self, actions: Sequence[Action], arrays: list[Any]) -> None:
        self.backend.begin(arrays)
        try:
            for action in actions:
                action()
        finally:
            self.backend.end()


def _checked_scale(grad_scale: Any) -> float:
    if getattr(grad_scale, "shape", None) == ():
        grad_scale = number_in(grad_scale)
    if not isinstance(grad_scale, numbers.Real):
        raise TypeError(f"grad_scale must be a number, not {type(grad_scale).__name__}. Nothing was updated.")
    if not math.isfinite(grad_scale) or grad_scale == 0:
        raise ValueError(f"grad_scale must be finite and not zero, but is {grad_scale}. Nothing was updated.")
    return float(grad_scale)


def _update_of(tensor: Tensor, grad: object) -> tuple[str, tuple[int, ...], tuple[int, ...] | None]:
    if isinstance(grad, Rows):
        return tensor.compute, (capacity_for(count_listed(grad, tensor)), *tensor.shape[1:]), None
    return tensor.compute, tensor.shape, tensor.strides
