"""Takes steps. One goes: check the arrays, find each tensor's path and plan, put a program together, run it."""

import contextlib
import operator
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

from ..backends import backend_for
from ..backends.protocol import Backend, Unusable
from ..compiler.pipeline import Pipeline
from ..compiler.plan import Stage, plan_step
from ..language.extents import ELEMENT
from . import journal
from .arrays import Arrays
from .batches import Part
from .device import Device, device_for
from .held import DeviceStep
from .hyper import Changes, Group, Hyperparameters, Settings, grouped
from .interrupts import new_lock, uninterrupted
from .options import Options, refuse_unsound
from .paths import MAX_PATHS, Path, Paths
from .program import Action, Combine, Program
from .replays import refuse_missing_state
from .report import NOTHING_TO_REPORT, Report
from .scalars import Scalars
from .sparse import Index, Rows, room_for_update
from .state import State, Work
from .step import Counts, Step
from .storage import warn_of_unmatched
from .tables import Entry, Memory
from .tensors import Store, Tensor, describe, new_arrays

MAX_PROGRAMS = 16  # kept while the same tensors take part, for rules that go from path to path

_CLEAR = Pipeline("clear", "clear", [Stage(ELEMENT, clears=True)])


class Framework(Protocol):
    """What a training framework's adapter adds to a step. Any of these may raise, as nothing has been written yet."""

    def convert(self, arrays: list[Any], places: list[int]) -> None:
        """The gradients and parameters at `places` are not as they were last time. It may put others there."""

    def load_state(self, paths: Mapping[Tensor, Path]) -> None:
        """These tensors are about to be given the state that their paths need, unless they have it."""

    def agree(self, program: Program) -> bool:
        """Whether all processes go on to run their programs."""

    @property
    def combine(self) -> Combine | None:
        """None unless the tensors are on several devices or processes."""

    def transfer(self, parts: list[Part]) -> Action:
        """What carries out a `Transfer`."""


class _Workspace:
    """What one thread keeps from step to step, for one mode and one set of per-element inputs."""

    def __init__(self, mode: str, arrays: Arrays) -> None:
        self.mode, self.arrays = mode, arrays
        self.memories: dict[Backend, Memory] = {}
        self.programs: list[Program] = []  # the latest first. All are for the same `present`, `rows` and sharing.
        self.present: list[int] = []
        self.rows: list[int] = []


class Runtime:
    def __init__(
        self,
        backend: Backend,
        params: list[Any],
        tensors: list[Tensor],
        groups: list[Group],
        options: Options,
        framework: Framework | None = None,
        earlier: "Runtime | None" = None,
    ) -> None:
        """`backend` is the first tensor's. What was traced and planned by an `earlier` runtime is not done again."""
        if options.hogwild and backend.queued:
            raise ValueError("hogwild works only on the CPU: steps on a device's queue take turns. Leave it out.")
        if "float64" in options.patterns.values() and backend.target.wide != "float64":
            raise ValueError(f'state_dtype="float64" needs float64, which {backend.device} lacks. Use "float32".')
        self.backend, self.params, self.tensors, self.groups, self.options = backend, params, tensors, groups, options
        self.named = {tensor.name: tensor for tensor in tensors}
        self.seed = options.seed
        self.lock = new_lock()
        self.hyper = Hyperparameters(groups, tensors)
        self._counts = Counts(len(tensors), max((len(group.layers) for group in groups), default=1))
        self.state = State(tensors, groups, options, self._counts)
        self._device = device_for(tensors, self._counts, self.state, options.capturable)
        self.evaluators: set[object] = set()  # see evaluation.py
        self.backups: list[Any] | None = None  # the training weights, while the parameters hold others
        self._turns = contextlib.nullcontext() if options.hogwild else self.lock
        self._framework, self._journal = framework, journal.Journal()
        self._rules: dict[object, Paths] = earlier._rules if earlier else {}
        self._paths = [self._rules.get(g.rule) or self._rules.setdefault(g.rule, Paths(g.layers)) for g in groups]
        self._last_paths: list[Any] = [None] * len(tensors)
        self._last_step: Step | None = None
        if earlier and (last := earlier._last_step):  # without its groups, which would keep the earlier state alive
            self._last_step = Step(last.settings._replace(spans={}), self._counts, scheduled=last.scheduled)
        self._patterns_checked: bool = earlier._patterns_checked if earlier else list(options.patterns) == ["*"]
        self._forget()

    def _forget(self) -> None:
        self.latest: Program | None = None
        self._sharing: object = None  # how the latest program shared its step-wide values out
        self._local: Any = threading.local() if self.options.hogwild else SimpleNamespace()

    @property
    def counts(self) -> Counts:
        """Unless `is_settled`, this waits for a device to say which steps it has taken."""
        if self._device and not self._device.is_settled:
            with self.lock:
                self._device.settle()
        return self._counts

    @property
    def is_settled(self) -> bool:
        return not self._device or self._device.is_settled

    def is_capturing(self) -> bool:
        return bool(self._device and self._device.is_capturing())

    @property
    def has_graphs(self) -> bool:
        """Whether a step has been captured."""
        return bool(self._device and self._device.has_graphs)

    def hand_graphs_to(self, heir: "Runtime | None") -> bool:
        """Let them step its state from now on, which has the same parameters and rules, or else nothing. Says which."""
        assert self._device
        if heir and heir._device and heir._device.take_graphs(self._device):
            heir._forget()
            return True
        self._device.retire_graphs()
        return False

    def step(
        self, grads: list[Any], grad_scale: Any = 1.0, overrides: Mapping[str, Any] | None = None, skip: Any = None
    ) -> Report:
        with self._turns:
            step = self.begin(grad_scale, overrides, skip)
            self.apply(step, grads, ends=True)
            return self.end(step)

    def begin(self, grad_scale: Any = 1.0, overrides: Mapping[str, Any] | None = None, skip: Any = None) -> Step:
        """Fix the hyperparameters of a step, with `overrides` in force for it alone. Any `skip` but zero skips it."""
        settings = self.hyper.changed(overrides) if overrides else self.hyper.settings
        if self._device:
            return self._device.begin(settings, self.counts, grad_scale, skip)
        return Step(settings, self._counts, grad_scale, None, skip)

    def apply(self, step: Step, grads: list[Any], ends: bool = False, outputs: Sequence[Any] = ()) -> None:
        """Step the tensors that have gradients, all or none. With `ends`, the model's count moves along with theirs."""
        if self._device and isinstance(step, DeviceStep) and not outputs:
            return self._apply_on_device(self._device, step, grads, ends)
        space, arrays = self._receive(step, grads, outputs)
        with self.lock:
            program = self._ready(step, space)
            if self._framework and not self._framework.agree(program):
                step.skipped = True
                return
            if step.skipped:
                return self._skip(step, space, program, arrays)
            if program.predicate:
                _run(program, program.reading, arrays)
                backend, flag = program.predicate
                if backend.fetch(backend.array(flag))[0] != 0:
                    return self._skip(step, space, program, arrays)
            self.latest, self._last_step = program, step
            program.commit.moves.words[-1] = step.has_ended = ends  # type: ignore[union-attr]
            if program.unstarted or not self.options.hogwild:
                return self._write(step, space, program, arrays)
            program.writing[-1]()
        deque(map(operator.call, program.writing[:-1]), 0)
        _finish(step, space, program)

    def _apply_on_device(self, device: Device, step: DeviceStep, grads: list[Any], ends: bool) -> None:
        """Whatever only the device knows, it decides on."""
        with self.lock:
            device.enter(step, ends)
            if step.is_captured:
                present = [tensor for tensor, grad in zip(self.tensors, grads, strict=True) if grad is not None]
                refuse_missing_state(self.paths_of(step, present), self.state)
            space, arrays = self._receive(step, grads)
            program, rows = device.ready(step, lambda: self._ready(step, space))
            decision, clear = device.prepare(step, program, rows, space.arrays, ends), None
            if decision and decision.may_skip and self.options.zero_grads:
                work = [(entry.tensor, None, _CLEAR) for entry in program.entries]
                clear = device.clearing(program, lambda: self._program_for(step, work, space.arrays))
                clear.load(space.arrays, self._counts)
            if self._framework and not self._framework.agree(program):
                step.skipped = True
                return
            if step.skipped:
                return self._skip(step, space, program, arrays)
            self.latest, self._last_step = program, step
            program.commit.moves.words[-1] = step.has_ended = ends  # type: ignore[union-attr]
            if not decision:
                return self._write(step, space, program, arrays)
            with uninterrupted():
                _run(program, [lambda: device.run(step, program, decision, clear, ends)], arrays)
                _finish(step, space, program, starts=False)

    def end(self, step: Step) -> Report:
        if not (step.has_ended or step.skipped):
            self._counts.all[-1] += 1
        has_news = step.totals or step.skipped or step.verdicts
        return Report(step.totals, step.skipped, step.verdicts) if has_news else NOTHING_TO_REPORT

    def check(self, grads: list[Any]) -> None:
        """Raise what a step from `grads` would."""
        with self.lock:
            step = self.begin()
            self._ready(step, self._receive(step, grads)[0])

    def updates(self, grads: list[Any]) -> list[Any]:
        """Step the state alone, and give what would have been added to each parameter."""
        if self.options.is_rounding_given and self.options.rounding != "nearest":
            raise ValueError(
                f'updates writes no weights, so it cannot use rounding="{self.options.rounding}". Leave the option out '
                'for the unrounded change, or give rounding="nearest".'
            )
        with self.lock:
            wanted = {t: room_for_update(t, grads[t.index]) for t in self.tensors if grads[t.index] is not None}
            views = dict(zip(wanted, new_arrays(self.backend, list(wanted.values())), strict=True))
            outputs = [self.backend.array(views[tensor]) if tensor in views else None for tensor in self.tensors]
            step = self.begin()
            self.apply(step, grads, True, outputs)
            for tensor, view in views.items():
                if isinstance(index := self._workspace("updates", step).arrays.sparse.get(tensor.index), Index):
                    rows = index.distinct()
                    outputs[tensor.index] = Rows(
                        rows, self.backend.array(view._replace(shape=(len(rows), *view.shape[1:])))
                    )
            return outputs

    def look_ahead(self, settings: Settings | None = None, counts: Counts | None = None) -> Step:
        """The next step, with the values that schedules last gave: they may have run out since."""
        scheduled = dict(self._last_step.scheduled) if self._last_step else None
        step = Step(settings or self.hyper.settings, counts or self.counts, scheduled=scheduled)
        self._last_step = self._last_step or step
        return step

    def paths_of(self, step: Step, tensors: Sequence[Tensor] | None = None) -> dict[Tensor, Path]:
        """The path that each tensor would take. A bad rule or hyperparameter is refused here."""
        tensors = self.tensors if tensors is None else tensors
        found: dict[object, Path] = {}
        paths = {}
        for tensor, counts in zip(tensors, step.counts.rows([tensor.index for tensor in tensors]), strict=True):
            key = step.settings.rows[tensor.index], counts, tensor.dtype, tensor.shard.shape
            path = paths[tensor] = found.get(key) or found.setdefault(key, self._paths[tensor.group].find(tensor, step))
            refuse_unsound(tensor, self.groups[tensor.group], path, False, self.options, step.counts)
            if not step.evaluating:
                self._last_paths[tensor.index] = path
        return paths

    def checked_arrays(self, step: Step, arrays: list[Any]) -> Arrays:
        """Check a list as `Arrays` takes it, for work that is done once."""
        has_outputs = len(arrays) > 2 * len(self.tensors) + len(step.settings.inputs)
        checked = Arrays(self.backend, self.tensors, step.settings.inputs, has_outputs, False)
        checked.receive(arrays, self.state.spans)
        return checked

    def replace(
        self,
        stores: Mapping[Tensor, dict[str, Store]],
        counts: Counts,
        seed: int,
        changes: Changes | None = None,
        options: Options | None = None,
    ) -> None:
        """Go on from other state, counts, hyperparameters and options, all of which have been checked."""
        with self.lock, uninterrupted():
            self._use(options or self.options)
            self.hyper.set_by_group(changes or {})
            self.state.replace(stores)
            self.counts.all[:] = counts.all
            self.seed = seed
            self._forget()

    @contextlib.contextmanager
    def trying(self, options: Options) -> Iterator[None]:
        """Within the block state is made by other options, as a load needs. Hold the lock."""
        before = self.options
        try:
            self._use(options)
            yield
        finally:
            self._use(before)

    def _use(self, options: Options) -> None:
        self.options = options
        self.state.use(options)

    def preview(self) -> Program:
        """The latest program or, before any, the next, for gradients that are laid out as their parameters are."""
        with self.lock:
            if self.latest:
                return self.latest
            step, count = self.begin(), len(self.tensors)
            paths = self.paths_of(step)
            arrays = self.checked_arrays(step, self._without_gradients(step, paths))
            arrays.views[:count], arrays.present = arrays.views[count : 2 * count], [t.index for t in paths]
            return self._assemble(step, _Workspace("step", arrays))

    def start_state(self, step: Step, paths: Mapping[Tensor, Path]) -> None:
        """Give the tensors the state of those paths now."""
        with self.lock:
            self._provide(step, paths)
            self.state.start(step, paths, {}, self.run_once)

    def run_once(self, step: Step, work: Work, outputs: Sequence[Any] = ()) -> None:
        """Run pipelines that need no gradients."""
        arrays = [*self._without_gradients(step, {tensor for tensor, _, _ in work}), *outputs]
        self._run_once(step, work, self.checked_arrays(step, arrays), arrays)

    def _without_gradients(self, step: Step, tensors: Any) -> list[Any]:
        params = [param if tensor in tensors else None for tensor, param in zip(self.tensors, self.params, strict=True)]
        return [None] * len(params) + params + step.settings.arrays

    def _run_once(self, step: Step, work: Work, checked: Arrays, arrays: list[Any]) -> None:
        program = self._program_for(step, work, checked)
        program.load(checked, self._counts)
        _run(program, program.writing, arrays)

    def _program_for(self, step: Step, work: Work, checked: Arrays) -> Program:
        scalars = Scalars([tensor.index for tensor, _, _ in work], [path for _, path, _ in work], step)
        scalars.evaluate(step)
        entries = [Entry(*each, checked, self.options, self.seed) for each in work]
        return self._journal.record(lambda: Program(entries, scalars, {}, None, *self._hooks), step)

    @property
    def _hooks(self) -> tuple[Any, ...]:
        return (self._framework.combine, self._framework.transfer) if self._framework else ()

    def _workspace(self, mode: str, step: Step) -> _Workspace:
        # A replay writes over its tables at any time, so a graph has its own.
        spaces, key = {} if step.is_captured else self._local.__dict__, (mode, step.settings.inputs)
        if (space := spaces.get(key)) is None:
            options = mode == "updates", self.options.zero_grads, self._framework is not None
            space = spaces[key] = _Workspace(mode, Arrays(self.backend, self.tensors, key[1], *options))
            space.arrays.leaves_indices = mode == "step" and self._device is not None
            if len(spaces) > MAX_PROGRAMS:
                del spaces[next(iter(spaces))]
        return space

    def _receive(self, step: Step, grads: list[Any], outputs: Sequence[Any] = ()) -> tuple[_Workspace, list[Any]]:
        space = self._workspace("updates" if outputs else "step", step)
        arrays = [*grads, *self.params, *step.settings.arrays, *outputs]
        space.arrays.receive(arrays, self.state.spans, self._framework)
        return space, arrays

    def _ready(self, step: Step, space: _Workspace) -> Program:
        """Everything short of a write that users could see. Whatever is wrong with the step is raised here."""
        if self.backups is not None:
            raise RuntimeError(
                "cannot step inside `with opt.evaluating()`. Leave the block first. Nothing was updated."
            )
        arrays, programs = space.arrays, space.programs
        if programs and not (
            space.present is arrays.present
            and space.rows is step.settings.rows
            and (programs[0].scalars.sharing is self._sharing or programs[0].scalars.sharing == self._sharing)
        ):
            programs.clear()
        for program in programs:
            if program.scalars.evaluate(step):
                if program is not programs[0]:
                    programs.sort(key=lambda other: other is not program)
                break
        else:
            program = self._assemble(step, space)
            alike = [
                other for other in programs[: MAX_PROGRAMS - 1] if other.scalars.sharing == program.scalars.sharing
            ]
            programs[:] = [program, *alike]
            space.present, space.rows = arrays.present, step.settings.rows
        self._sharing = program.scalars.sharing
        if program.unstarted:
            paths: dict[Tensor, Any] = {entry.tensor: entry.path for entry in program.unstarted}
            self.state.refuse_second_start(paths)
            self.state.start(step, paths, arrays.sparse, self.run_once)
        program.load(arrays, self._counts)
        return program

    def _assemble(self, step: Step, space: _Workspace) -> Program:
        arrays, present = space.arrays, space.arrays.present
        paths = list(map(self._last_paths.__getitem__, present))
        if None in paths or not (scalars := Scalars(present, paths, step)).evaluate(step):
            paths = list(self.paths_of(step, [self.tensors[i] for i in present]).values())
            (scalars := Scalars(present, paths, step)).evaluate(step)
        entries: list[Any] = list(map(dict.get, map(arrays.planned.__getitem__, present), paths))
        if None in entries:
            new = {self.tensors[i]: path for i, path, entry in zip(present, paths, entries, strict=True) if not entry}
            for tensor, path in (pair for pair in new.items() if pair[0].index in arrays.sparse):
                refuse_unsound(tensor, self.groups[tensor.group], path, True, self.options, self._counts)
                self.state.expect_rows(tensor, path, step)
            self._provide(step, new)
            for tensor, path in new.items():
                planned = arrays.planned[tensor.index]
                if len(planned) >= MAX_PATHS:
                    planned.clear()
                pipeline = self._pipeline(path, space.mode, () if tensor.index in arrays.sparse else tensor.scaled)
                planned[path] = Entry(tensor, path, pipeline, arrays, self.options, self.seed)
            entries = [arrays.planned[i][path] for i, path in zip(present, paths, strict=True)]
        return self._journal.record(lambda: Program(entries, scalars, space.memories, self._counts, *self._hooks), step)

    def check_patterns(self) -> None:
        """Once, before any state is made."""
        if not self._patterns_checked:
            warn_of_unmatched(self.options.patterns, self.paths_of(self.look_ahead()))
            self._patterns_checked = True

    def _provide(self, step: Step, paths: Mapping[Tensor, Path]) -> None:
        self.check_patterns()
        if self._framework:
            self._framework.load_state(paths)
        self.state.provide(step, paths)

    def _pipeline(self, path: Path, mode: str, scaled: tuple[tuple[str, int], ...]) -> Pipeline:
        options = self.options
        flags = options.skip_nonfinite, options.zero_grads, options.blockwise  # a load may change the last
        return path.pipeline((mode, flags, scaled), mode, lambda: plan_step(path.trace, *flags, dict(scaled)))

    def _write(self, step: Step, space: _Workspace, program: Program, arrays: list[Any]) -> None:
        for entry in program.unstarted:
            self.state.enlist(entry.tensor, entry.path)
        if program.is_native and not space.arrays.spent:
            deque(map(operator.call, program.writing), 0)  # no Python runs between the calls, so nor can Ctrl-C
            if program.reports or program.unstarted:
                _finish(step, space, program)
            return
        with uninterrupted():
            _run(program, program.writing, arrays)
            _finish(step, space, program)

    def _skip(self, step: Step, space: _Workspace, program: Program, arrays: list[Any]) -> None:
        if self.options.zero_grads:
            self._run_once(step, [(entry.tensor, None, _CLEAR) for entry in program.entries], space.arrays, arrays)
        step.skipped = True
        _finish(step, space, program)


def runtime_for(
    arrays: Mapping[str, Any],
    rule: Any,
    options: Options,
    backend: Backend | str | None = None,
    threads: int | None = None,
) -> Runtime:
    """For parameters by name, all in one place, and a rule or a dict of patterns to rules. Checks all of them."""
    first = next(iter(arrays))
    try:
        backend = backend if isinstance(backend, Backend) else backend_for(arrays[first], backend, threads)
    except Unusable as error:
        raise error.kind(f'the parameter "{first}" {error}') from None
    tensors = [describe(backend, i, name, array) for i, (name, array) in enumerate(arrays.items())]
    runtime = Runtime(backend, list(arrays.values()), tensors, grouped(rule, tensors), options)
    step = runtime.look_ahead()
    runtime.checked_arrays(step, [*[None] * len(tensors), *runtime.params, *step.settings.arrays])
    runtime.paths_of(step)
    runtime.check_patterns()
    return runtime


def _run(program: Program, actions: Sequence[Action], arrays: list[Any]) -> None:
    with contextlib.ExitStack() as stack:
        for table in program.tables:
            table.backend.begin(arrays)
            stack.callback(table.backend.end)
        for action in actions:
            action()


def _finish(step: Step, space: _Workspace, program: Program, starts: bool = True) -> None:
    while space.arrays.spent:
        space.arrays.spent.pop()[...] = 0
    for name, (backend, view) in program.reports.items():
        step.totals.setdefault(name, []).extend([] if step.skipped else [backend.fetch_later(view)])
    if starts and not step.skipped:
        while program.unstarted:
            program.unstarted.pop().is_started = True
