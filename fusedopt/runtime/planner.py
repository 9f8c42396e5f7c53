"""Finds the path, the state and the program for the tensors that take part in a step, keeping all that it works out."""

import contextlib
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..backends.protocol import ABSENT, Backend, Matcher, View
from ..compiler.pipeline import Pipeline
from ..compiler.plan import Stage, plan_step, with_squares
from ..language.extents import ELEMENT
from .arrays import GRAD, OUTPUT, PARAM, Arrays, Role, refuse_overlap
from .entries import Entry, StateArrays, StateLayout
from .journal import Journal
from .paths import Path, Paths
from .program import Links, Program
from .scalars import Scalars
from .selection import Selection, Workspace
from .sparse import needs_matrices, refuse_unsound_rows
from .state import State, Stores, starting
from .step import Counts, Step, refusal
from .storage import warn_of_unmatched
from .tensors import Store, Tensor

MAX_LAYOUTS = 1024  # beside the tensors' own. Parameters that keep changing shape would fill the memory with plans
_CLEAR = Pipeline("clear", "clear", [Stage(ELEMENT, clears=True)])

_pipeline = operator.attrgetter("pipeline")


class Planner(ABC):
    """The part of a runtime that makes selections. Its traces and plans pass on to the runtime that replaces it."""

    links: Links | None = None  # unless all tensors are on one device of one process
    in_parts = False  # whether steps are applied in parts, whose owner runs the model's own stages at the end

    def __init__(self, tensors: list[Tensor], state: State, backend: Backend, earlier: "Planner | None") -> None:
        self.tensors, self.state, self.backend = tensors, state, backend
        self.groups, self.options = state.groups, state.options
        self.counts = Counts(len(tensors), max((len(group.layers) for group in self.groups), default=1))
        self.layouts: dict[Hashable, Any] = earlier.layouts if earlier else {}
        self.last_paths: list[Any] = [None] * len(tensors)  # tried first, and checked by `Scalars.evaluate`
        self._held = StateArrays(len(tensors), state.matcher)
        self._journal: Journal = earlier._journal if earlier else Journal()
        self._by_rule: dict[object, Paths] = earlier._by_rule if earlier else {}
        self._paths = [
            self._by_rule.get(g.rule) or self._by_rule.setdefault(g.rule, Paths(g.layers)) for g in state.groups
        ]
        self._are_patterns_checked: bool = (
            earlier._are_patterns_checked if earlier else list(state.options.patterns) == ["*"]
        )

    @abstractmethod
    def convert(self, tensor: Tensor, role: Role, array: Any) -> Any:
        """The array itself, or another in a form that kernels take."""

    def describe(self, index: int, param: Any) -> Tensor:
        """The tensor for a parameter as it is now. A subclass that lets parameters change calls `replace`."""
        return self.tensors[index]

    def check_paths(self, step: Step, paths: Mapping[Tensor, Path]) -> None:  # noqa: B027
        """These tensors are about to take these paths for the first time. A subclass may refuse."""

    def forget(self, indices: Iterable[int] | None = None) -> None:
        """Look for the state of some tensors, or of all, afresh."""
        self.counts.version += 1
        if len(self.layouts) > MAX_LAYOUTS + 4 * len(self.tensors):
            indices = None  # as their entries keep old plans alive
            self.layouts.clear()
            for paths in self._by_rule.values():
                paths.forget_layouts()
        for index in range(len(self.tensors)) if indices is None else indices:
            self._held.forget(index)

    def paths_of(self, step: Step, tensors: Sequence[Tensor] | None = None) -> dict[Tensor, Path]:
        """The path that each tensor would take. A bad rule or hyperparameter is refused here."""
        tensors = [tensor for tensor in self.tensors if not tensor.is_idle] if tensors is None else tensors
        counts = step.counts.by_tensor.take([tensor.index for tensor in tensors], 0).tolist()
        paths, found = {}, dict[object, Path]()
        for tensor, own in zip(tensors, counts, strict=True):
            key = step.settings.which[tensor.index], tensor.dtype, tensor.shard.shape, *own
            if not (path := found.get(key) or self._paths[tensor.group].find(tensor, step)):
                try:
                    path = self._paths[tensor.group].trace(tensor, step)
                except Exception:
                    if not step.stop_guessing():
                        raise
                    return self.paths_of(step, tensors)  # a range check must judge the true values
            if path.trace.shaped and self.options.hogwild:
                raise needs_matrices(self.state.groups[tensor.group], path.trace, "hogwild")
            paths[tensor] = found[key] = path
            if not step.evaluating:
                self.last_paths[tensor.index] = path
        return paths

    def check_patterns(self, step: Step) -> None:
        """Warn, once, of a pattern in `state_dtype` that matches nothing."""
        if not self._are_patterns_checked:
            warn_of_unmatched(self.options.patterns, self.paths_of(step))
            self._are_patterns_checked = True

    def select(self, step: Step, arrays: Arrays, space: Workspace) -> Selection:
        """Prepare the step of the tensors that `arrays` has gradients for."""
        space.selection, indices = None, arrays.present
        tensors = list(map(self.tensors.__getitem__, indices))
        paths = list(map(self.last_paths.__getitem__, indices))
        if None in paths or not (scalars := Scalars(indices, paths, step)).evaluate(step):
            paths = list(self.paths_of(step, tensors).values())
            (scalars := Scalars(indices, paths, step)).evaluate(step)
        keys = list(zip(paths, map(arrays.layouts.__getitem__, indices), itertools.repeat(not self.links)))
        entries: list[Any] = list(map(dict.get, map(self._held.entries.__getitem__, indices), keys))
        unplanned = [i for i, entry in enumerate(entries) if entry is None] if None in entries else []
        stores = self._provide(step, {tensors[i]: paths[i] for i in unplanned}, arrays) if unplanned else {}
        for i in unplanned:
            entries[i] = self._entry(tensors[i], paths[i], arrays, self._placed(self._held, tensors[i], stores))
        program = self._program(step, tensors, paths, entries, scalars, arrays, space)
        self._set_moves(indices, paths)
        selection = Selection(step, arrays, tensors, paths, scalars, program, self.state, self._held)
        selection.planned = [(indices[i], keys[i], entries[i]) for i in unplanned]
        selection.new = {tensor: own for tensor, own in stores.items() if self.state.lacks(step, tensor, own)}
        if not selection.new:  # or it would hold state that no tensor has, should its step not be taken
            self.keep(step, selection)
            space.selection = selection
        return selection

    def keep(self, step: Step, selection: Selection) -> list[tuple[dict[str, Any], str]]:
        """Give the tensors their new state. Returns the dict and the key of each slot that was added."""
        added = []
        while selection.new:
            tensor, stores = selection.new.popitem()
            own = self.state.dict_of(step.params, tensor)
            added += [(own, name) for name in stores if name not in own]
            self.state.keep(step, tensor, stores)
        while selection.planned:
            index, key, entry = selection.planned.pop()
            self._held.entries[index][key] = entry
        return added

    def _provide(self, step: Step, paths: Mapping[Tensor, Path], arrays: Arrays) -> Stores:
        for tensor, path in paths.items() if arrays.sparse else ():
            if tensor.index in arrays.sparse:
                counts = step.counts.by_tensor[tensor.index].tolist()
                refuse_unsound_rows(tensor, self.state.groups[tensor.group], path.trace, counts)
                tensor.gets_rows = True
        for tensor, name, _, _ in self.state.held(step, paths)[1] if step.is_captured else ():
            raise refusal(
                f'"{tensor.name}" has no state {name!r} yet, and each replay would start it again. '
                "Take a step before the capture."
            )
        return self.started(step, paths, arrays.sparse)

    def started(self, step: Step, paths: Mapping[Tensor, Path], sparse: Any = ()) -> Stores:
        """The state of those paths, in which what no step has used holds its starting values."""
        self.check_patterns(step)
        self.check_paths(step, paths)
        stores = self.state.provide(step, paths, sparse)
        if pipelines := starting(self.state, step, paths, stores, sparse):
            self.run_once(step, pipelines, paths, stores)
        return stores

    def _placed(self, held: StateArrays, tensor: Tensor, stores: Stores) -> StateLayout:
        own = stores.get(tensor, {})
        held.place(tensor.index, layout := StateLayout.of(tensor, own, self.layouts), own)
        return layout

    def _entry(self, tensor: Tensor, path: Path, arrays: Arrays, state: StateLayout) -> Entry:
        measures = self.in_parts and not self.links  # its owner frees the gradients, and shows their norm
        if (key := (arrays.layouts[tensor.index], state, measures)) not in path.entries:
            options, mode = self.options, "updates" if OUTPUT in arrays.roles else "step"
            blocks, scaled = state.has_blocks, {} if tensor.index in arrays.sparse else dict(state.scaled)
            trace, whole = with_squares(path.trace) if measures else path.trace, not tensor.backend.has_kernels
            stages = partial(plan_step, trace, options.skip_nonfinite, options.zero_grads, blocks, scaled, whole)
            pipeline = path.pipeline((mode, measures, blocks, whole, *scaled.items()), mode, stages)
            pipeline = pipeline.for_tensors if self.in_parts else pipeline
            path.entries[key] = Entry(tensor, path, pipeline, arrays, state, options.rounding)
        return path.entries[key]

    def _program(
        self,
        step: Step,
        tensors: list[Tensor],
        paths: Sequence[Path | None],
        entries: list[Entry],
        scalars: Scalars,
        arrays: Arrays,
        space: Workspace,
    ) -> Program:
        oldest: list[int] = []
        if any(entry.pipeline.spans_tensors for entry in set(entries)):
            by_age = sorted(range(len(entries)), key=scalars.case_of.__getitem__)
            firsts = dict(zip(map(_pipeline, map(entries.__getitem__, by_age[::-1])), by_age[::-1], strict=True))
            oldest = sorted(firsts.values(), key=lambda i: (scalars.case_of[i], i))
        key = tuple(entries), tuple(oldest), tuple(tensors) if self.links else None
        if (program := space.programs.get(key)) is None:
            before = space.memories.copy()
            build = partial(Program, entries, tensors, oldest, arrays.roles, space.memories, self.state, self.links)
            program = self._journal.record(build, step, dict(zip(tensors, paths, strict=True)))
            space.add(key, program, before)
        return program

    def _set_moves(self, indices: list[int], paths: list[Path]) -> None:
        """Set what the step adds to the counts: 1 for each layer of the rule that runs."""
        counts, distinct = self.counts, set(paths)
        moves = np.zeros(counts.by_tensor.shape, np.int64)
        for path in distinct:
            own = (
                indices if len(distinct) == 1 else [i for i, other in zip(indices, paths, strict=True) if other is path]
            )
            moves[own, : len(path.trace.ran)] = path.trace.ran
        if moves.tobytes() != counts.moves[:-1].tobytes():
            counts.moves[:-1] = moves.ravel()
            counts.version += 1

    def _select_once(
        self,
        step: Step,
        pipelines: Mapping[Tensor, Pipeline] | None,
        paths: Mapping[Tensor, Path],
        stores: Stores,
        arrays: Arrays,
    ) -> Selection:
        """A selection that no later step reuses, for the tensors that `arrays` has. With no `pipelines`, a step's."""
        tensors, held = [self.tensors[i] for i in arrays.present], StateArrays(len(self.tensors), Matcher)
        own, entries, made = list(map(paths.get, tensors)), [], dict[object, Entry]()
        for tensor, path in zip(tensors, own, strict=True):
            layout = self._placed(held, tensor, stores)
            if pipelines is None:
                entries.append(self._entry(tensor, paths[tensor], arrays, layout))
                continue
            if (key := (pipelines[tensor], arrays.layouts[tensor.index], layout)) not in made:
                made[key] = Entry(tensor, path, pipelines[tensor], arrays, layout, self.options.rounding)
            entries.append(made[key])
        (scalars := Scalars(arrays.present, own, step)).evaluate(step)
        program = self._program(step, tensors, own, entries, scalars, arrays, Workspace())
        return Selection(step, arrays, tensors, own, scalars, program, self.state, held)

    def clearing(self, step: Step, arrays: Arrays) -> Selection:
        """What zeroes the gradients of a step that is skipped."""
        pipelines = dict.fromkeys(map(self.tensors.__getitem__, arrays.present), _CLEAR)
        return self._select_once(step, pipelines, {}, {}, arrays)

    def run_once(
        self,
        step: Step,
        pipelines: Mapping[Tensor, Pipeline],
        paths: Mapping[Tensor, Path],
        stores: Stores,
        outputs: Sequence[Any] = (),
        prepare: Callable[[Program], object] = id,
    ) -> Selection:
        """Run a pipeline that needs no gradient for each of some tensors. `prepare` may fill in the model's totals."""
        arrays, given = self._without_gradients(step, pipelines, outputs)
        selection = self._select_once(step, pipelines, paths, stores, arrays)
        selection.new = stores  # where a back end without kernels finds the state
        selection.load(step, arrays)
        prepare(selection.program)
        with running(selection.program, given):
            for action in selection.program.writing:
                action()
        return selection

    def _without_gradients(self, step: Step, tensors: Any, outputs: Sequence[Any] = ()) -> tuple[Arrays, list[Any]]:
        """Check the parameters and inputs of some tensors."""
        roles: list[Role] = [PARAM, *(("input", name) for name in step.settings.inputs), *[OUTPUT] * bool(outputs)]
        params = [param if tensor in tensors else None for tensor, param in zip(self.tensors, step.params, strict=True)]
        arrays, given = Arrays(roles, len(params), self.backend.matcher), [*params, *step.settings.arrays, *outputs]
        arrays.receive(given, self, step.params)
        return arrays, given

    def check_arrays(self, step: Step, grads: Sequence[Any] = ()) -> None:
        """Raise if a step would refuse the parameters, the inputs, or any `grads`."""
        roles: list[Role] = [*[GRAD] * bool(grads), PARAM, *(("input", name) for name in step.settings.inputs)]
        arrays = Arrays(roles, len(self.tensors), self.backend.matcher)
        arrays.receive([*grads, *step.params, *step.settings.arrays], self, step.params)
        places = (arrays.positions != ABSENT).nonzero()[0]
        pairs = [(roles[place // arrays.count], self.tensors[place % arrays.count]) for place in places]
        views = list(map(arrays.views.__getitem__, places))
        refuse_overlap(pairs, views, arrays.positions[places], arrays.reaches[:, places], self.options.zero_grads)

    def _preview(self, step: Step) -> Selection:
        """The next step, for gradients laid out like their parameters. It allocates no state, and cannot run."""
        paths = self.paths_of(step)
        arrays, _ = self._without_gradients(step, paths)
        arrays.assume_gradients()
        known = self.outline(step, paths)
        stores = {t: {name: known[t][name] for name in self.state.slots_of(t, path)} for t, path in paths.items()}
        return self._select_once(step, None, paths, stores, arrays)

    def outline(self, step: Step, paths: Mapping[Tensor, Path]) -> Stores:
        """The state that the tensors have, and stores with no memory for what their paths would add."""
        stores, requests = self.state.held(step, paths)
        for request in requests:
            views = tuple([View(*outline, True, 0, 0) for outline in request.outlines()])
            stores[request.tensor][request.name] = Store(request.slot, request.format, views, filled=0.0)
        return stores


@contextlib.contextmanager
def running(program: Program, arrays: list[Any]) -> Iterator[None]:
    """Launches in the block wait for the work that is pending on the arrays, and later work on those waits for them."""
    with contextlib.ExitStack() as stack:
        for table in program.tables:
            table.backend.begin(arrays)
            stack.callback(table.backend.end)
        for evaluation in program.evaluations:
            stack.enter_context(evaluation.using(arrays))
        yield
