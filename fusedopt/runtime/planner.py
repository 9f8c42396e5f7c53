"""Finds the path, the state and the program for the tensors that take part in a step, keeping all that it works out."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..backends.protocol import ABSENT, Backend, View
from ..compiler.pipeline import Pipeline
from ..compiler.plan import Stage, plan_step, with_squares
from ..language.extents import ELEMENT
from .arrays import GRAD, OUTPUT, PARAM, Arrays, Owner, Role, refuse_overlap
from .entries import Entry, Located, StateLayout, locate
from .journal import Journal
from .paths import MAX_PATHS, Path, Paths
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

_entries, _layout, _pipeline = map(operator.attrgetter, ("entries", "layout", "pipeline"))


class Client(Owner, Protocol):
    """The runtime that a planner works for."""

    backend: Backend
    links: Links | None
    in_parts: bool

    def check_paths(self, step: Step, paths: Mapping[Tensor, Path]) -> None: ...


class Planner:
    """Makes a `Selection` for one runtime. Its traces and plans pass on to the runtime that replaces it."""

    def __init__(self, tensors: list[Tensor], state: State, counts: Counts, earlier: "Planner | None") -> None:
        self._tensors, self._state, self._counts = tensors, state, counts
        self.layouts: dict[Hashable, Any] = earlier.layouts if earlier else {}
        self._journal: Journal = earlier._journal if earlier else Journal()
        self._rules: dict[object, Paths] = earlier._rules if earlier else {}
        self._paths = [self._rules.get(g.rule) or self._rules.setdefault(g.rule, Paths(g.layers)) for g in state.groups]
        self._are_patterns_checked: bool = (
            earlier._are_patterns_checked if earlier else list(state.options.patterns) == ["*"]
        )
        self.last_paths: list[Any] = [None] * len(tensors)  # tried first, and checked by `Scalars.evaluate`
        self._located: list[dict[Hashable, Located]] = [{} for _ in tensors]  # by path

    def forget(self, index: int | None = None) -> None:
        """Look for the state of one tensor, or of all, afresh."""
        for i in range(len(self._tensors)) if index is None else [index]:
            self._located[i] = {}
        if index is not None:
            self.last_paths[index] = None
        if len(self.layouts) > MAX_LAYOUTS + 4 * len(self._tensors):
            self.layouts.clear()
            for paths in self._rules.values():
                paths.forget_layouts()
        self._counts.version += 1

    def paths_of(self, step: Step, tensors: Sequence[Tensor] | None = None) -> dict[Tensor, Path]:
        """The path that each tensor would take. A bad rule or hyperparameter is refused here."""
        tensors = [tensor for tensor in self._tensors if not tensor.is_idle] if tensors is None else tensors
        counts = step.counts.by_tensor.take([tensor.index for tensor in tensors], 0).tolist()
        paths, found = {}, dict[object, Path]()
        for tensor, own in zip(tensors, counts, strict=True):
            key = step.settings.which[tensor.index], tensor.dtype, tensor.shard.shape, *own
            if not (path := found.get(key) or self._paths[tensor.group].find(tensor, step)):
                if step.stop_guessing():  # a range check must judge the true values
                    return self.paths_of(step, tensors)
                path = self._paths[tensor.group].trace(tensor, step)
            if path.trace.shaped and self._state.options.hogwild:
                raise needs_matrices(self._state.groups[tensor.group], path.trace, "hogwild")
            paths[tensor] = found[key] = path
            if not step.evaluating:
                self.last_paths[tensor.index] = path
        return paths

    def check_patterns(self, step: Step) -> None:
        """Warn, once, of a pattern in `state_dtype` that matches nothing."""
        if not self._are_patterns_checked:
            warn_of_unmatched(self._state.options.patterns, self.paths_of(step))
            self._are_patterns_checked = True

    def select(self, step: Step, arrays: Arrays, space: Workspace, client: Client) -> Selection:
        """Prepare the step of the tensors that `arrays` has gradients for."""
        space.selection, indices = None, arrays.present
        tensors = list(map(self._tensors.__getitem__, indices))
        paths = list(map(self.last_paths.__getitem__, indices))
        if None in paths or not (scalars := Scalars(indices, paths, step)).evaluate(step):
            paths = list(self.paths_of(step, tensors).values())
            (scalars := Scalars(indices, paths, step)).evaluate(step)
        keys = (
            [(path, GRAD) if i in arrays.sparse else path for i, path in zip(indices, paths, strict=True)]
            if arrays.sparse
            else paths
        )
        located: list[Any] = list(map(dict.get, map(self._located.__getitem__, indices), keys))
        lost, stores, program = (
            [i for i, own in enumerate(located) if own is None] if None in located else [],
            Stores(),
            None,
        )
        # Assume that the state is laid out as it last was. `lost` are the tensors for which that is unknown or wrong.
        while lost or not program:
            found = self._provide(step, {tensors[i]: paths[i] for i in lost}, arrays, client) if lost else {}
            for i, (tensor, own) in zip(lost, found.items(), strict=True):
                stores[tensor], located[i] = own, locate(tensor, own, self.layouts)
            entries = self._entries(tensors, paths, arrays, list(map(_layout, located)), client)
            program = self._program(
                step, dict(zip(tensors, paths, strict=True)), entries, scalars, arrays, space, client
            )
            lost = self._place_state(step, program, located, [tensor in stores for tensor in tensors] if stores else [])
        self._set_moves(indices, paths)
        selection = Selection(step, arrays, tensors, paths, scalars, program, self._state.options)
        for tensor, key, own in zip(tensors, keys, located, strict=True) if stores else ():
            if tensor in stores:
                selection.located.append((self._located[tensor.index], key, own))
                if self._state.lacks(step, tensor, stores[tensor]):
                    selection.new[tensor] = stores[tensor]
        if not selection.new:  # or it would hold state that no tensor has, should its step not be taken
            self.keep(step, selection)
            space.selection = selection
        return selection

    def keep(self, step: Step, selection: Selection) -> list[tuple[dict[str, Any], str]]:
        """Give the tensors their new state. Returns the dict and the key of each slot that was added."""
        added = []
        while selection.new:
            tensor, stores = selection.new.popitem()
            own = self._state.dict_of(step.params, tensor)
            added += [(own, name) for name in stores if name not in own]
            self._state.keep(step, tensor, stores)
        while selection.located:
            by_path, key, located = selection.located.pop()
            if len(by_path) >= MAX_PATHS:
                by_path.clear()
            by_path[key] = located
        return added

    def _provide(self, step: Step, paths: Mapping[Tensor, Path], arrays: Arrays, client: Client) -> Stores:
        for tensor, path in paths.items() if arrays.sparse else ():
            if tensor.index in arrays.sparse:
                counts = step.counts.by_tensor[tensor.index].tolist()
                refuse_unsound_rows(tensor, self._state.groups[tensor.group], path.trace, counts)
                tensor.gets_rows = True
        for tensor, name, _, _ in self._state.held(step, paths)[1] if step.is_captured else ():
            raise refusal(
                f'"{tensor.name}" has no state {name!r} yet, and each replay would start it again. '
                "Take a step before the capture."
            )
        return self.started(step, paths, client, arrays.sparse)

    def started(self, step: Step, paths: Mapping[Tensor, Path], client: Client, sparse: Any = ()) -> Stores:
        """The state of those paths, in which what no step has used holds its starting values."""
        self.check_patterns(step)
        client.check_paths(step, paths)
        stores = self._state.provide(step, paths, sparse)
        if pipelines := starting(self._state, step, paths, stores, sparse):
            self.run_once(step, pipelines, paths, stores, client)
        return stores

    def _place_state(self, step: Step, program: Program, located: list[Located], is_found: list[bool]) -> list[int]:
        """Store the positions of the program's state. Returns the tensors whose state is not as it was last seen."""
        addresses = program.addresses
        if not self._state.is_watched or (is_found and all(is_found)):
            addresses.state[:] = np.frombuffer(b"".join([own.positions for own in located]), np.int64)
            return []
        self._state.match(step, program)
        for i in itertools.compress(itertools.count(), is_found):
            positions = np.frombuffer(located[i].positions, np.int64)
            addresses.words[addresses.starts[i] :][: len(positions)] = positions
        unseen = (addresses.state < 0).nonzero()[0]
        owners = addresses.starts.searchsorted(unseen + len(addresses.arrays), "right") - 1 if len(unseen) else unseen
        return list(dict.fromkeys(owners.tolist()))

    def _entries(
        self, tensors: list[Tensor], paths: list[Path], arrays: Arrays, states: list[StateLayout], client: Client
    ) -> list[Entry]:
        measures = client.in_parts and not client.links  # its owner frees the gradients, and shows their norm
        keys = list(zip(map(arrays.layouts.__getitem__, arrays.present), states, itertools.repeat(measures)))
        entries: list[Any] = list(map(dict.get, map(_entries, paths), keys))
        for i in [i for i, entry in enumerate(entries) if entry is None] if None in entries else ():
            tensor, path, state, options = tensors[i], paths[i], states[i], self._state.options
            if keys[i] not in path.entries:
                mode, flags = (
                    "updates" if OUTPUT in arrays.roles else "step",
                    (options.skip_nonfinite, options.zero_grads),
                )
                blocks, scaled = state.has_blocks, {} if tensor.index in arrays.sparse else dict(state.scaled)
                trace = with_squares(path.trace) if measures else path.trace
                whole = not tensor.backend.has_kernels
                stages = lambda: plan_step(trace, *flags, blocks, scaled, whole)  # noqa: B023, E731
                pipeline = path.pipeline((mode, measures, blocks, whole, *scaled.items()), mode, stages)
                if client.in_parts:
                    pipeline = pipeline.for_tensors
                path.entries[keys[i]] = Entry(tensor, path, pipeline, arrays, state, options.rounding)
            entries[i] = path.entries[keys[i]]
        return entries

    def _program(
        self,
        step: Step,
        paths: Mapping[Tensor, Path | None],
        entries: list[Entry],
        scalars: Scalars,
        arrays: Arrays,
        space: Workspace,
        client: Client,
    ) -> Program:
        oldest: list[int] = []
        if any(entry.pipeline.spans_tensors for entry in set(entries)):
            by_age = sorted(range(len(entries)), key=scalars.case_of.__getitem__)
            firsts = dict(zip(map(_pipeline, map(entries.__getitem__, by_age[::-1])), by_age[::-1], strict=True))
            oldest = sorted(firsts.values(), key=lambda i: (scalars.case_of[i], i))
        key = tuple(entries), tuple(oldest), tuple(paths) if client.links else None
        if (program := space.programs.get(key)) is None:
            before, parts = space.memories.copy(), (arrays.roles, space.memories, self._state, client.links)
            program = self._journal.record(lambda: Program(entries, list(paths), oldest, *parts), step, paths)
            space.add(key, program, before)
        return program

    def _set_moves(self, indices: list[int], paths: list[Path]) -> None:
        """Set what the step adds to the counts: 1 for each layer of the rule that runs."""
        counts, distinct = self._counts, set(paths)
        moves = np.zeros_like(counts.by_tensor)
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
        pipelines: Mapping[Tensor, Pipeline],
        paths: Mapping[Tensor, Path],
        stores: Stores,
        arrays: Arrays,
        client: Client,
    ) -> Selection:
        """Prepare pipelines other than a step's, for the tensors that `arrays` has."""
        own = {tensor: paths.get(tensor) for tensor in map(self._tensors.__getitem__, arrays.present)}
        (scalars := Scalars(arrays.present, list(own.values()), step)).evaluate(step)
        located = [locate(tensor, stores.get(tensor, {}), self.layouts) for tensor in own]
        entries, made, rounding = [], dict[object, Entry](), self._state.options.rounding
        for (tensor, path), (layout, _) in zip(own.items(), located, strict=True):
            key = pipelines[tensor], arrays.layouts[tensor.index], layout
            entries.append(made.get(key) or made.setdefault(key, Entry(tensor, path, key[0], arrays, layout, rounding)))
        program = self._program(step, own, entries, scalars, arrays, Workspace(), client)
        self._place_state(step, program, located, [True] * len(own))
        return Selection(step, arrays, list(own), list(own.values()), scalars, program, self._state.options)

    def clearing(self, step: Step, arrays: Arrays, client: Client) -> Selection:
        """What zeroes the gradients of a step that is skipped."""
        pipelines = dict.fromkeys(map(self._tensors.__getitem__, arrays.present), _CLEAR)
        return self._select_once(step, pipelines, {}, {}, arrays, client)

    def run_once(
        self,
        step: Step,
        pipelines: Mapping[Tensor, Pipeline],
        paths: Mapping[Tensor, Path],
        stores: Stores,
        client: Client,
        outputs: Sequence[Any] = (),
        prepare: Callable[[Program], object] = id,
    ) -> Selection:
        """Run a pipeline that needs no gradient for each of some tensors. `prepare` may fill in the model's totals."""
        arrays, given = self._without_gradients(step, pipelines, client, outputs)
        selection = self._select_once(step, pipelines, paths, stores, arrays, client)
        selection.new = stores  # where a back end without kernels finds the state
        selection.load(step, arrays)
        prepare(selection.program)
        with running(selection.program, given):
            for action in selection.program.writing:
                action()
        return selection

    def _without_gradients(
        self, step: Step, tensors: Any, client: Client, outputs: Sequence[Any] = ()
    ) -> tuple[Arrays, list[Any]]:
        """Check the parameters and inputs of some tensors."""
        roles: list[Role] = [PARAM, *(("input", name) for name in step.settings.inputs), *[OUTPUT] * bool(outputs)]
        params = [
            param if tensor in tensors else None for tensor, param in zip(self._tensors, step.params, strict=True)
        ]
        arrays, given = Arrays(roles, len(params), client.backend.matcher), [*params, *step.settings.arrays, *outputs]
        arrays.receive(given, client, step.params)
        return arrays, given

    def check_arrays(self, step: Step, client: Client, grads: Sequence[Any] = ()) -> None:
        """Raise if a step would refuse the parameters, the inputs, or any `grads`."""
        roles: list[Role] = [*[GRAD] * bool(grads), PARAM, *(("input", name) for name in step.settings.inputs)]
        arrays = Arrays(roles, len(self._tensors), client.backend.matcher)
        arrays.receive([*grads, *step.params, *step.settings.arrays], client, step.params)
        places = (arrays.positions != ABSENT).nonzero()[0]
        pairs = [(roles[place // arrays.count], self._tensors[place % arrays.count]) for place in places]
        views = list(map(arrays.views.__getitem__, places))
        refuse_overlap(
            pairs, views, arrays.positions[places], arrays.reaches[:, places], self._state.options.zero_grads
        )

    def preview(self, step: Step, client: Client) -> Selection:
        """The next step, for gradients laid out like their parameters. It allocates no state, and cannot run."""
        paths = self.paths_of(step)
        arrays, _ = self._without_gradients(step, paths, client)
        arrays.assume_gradients()
        stores, tensors, own = self.outline(step, paths), list(paths), list(paths.values())
        states = [
            locate(t, {n: stores[t][n] for n in self._state.slots_of(t, paths[t])}, self.layouts).layout for t in paths
        ]
        (scalars := Scalars(arrays.present, own, step)).evaluate(step)
        entries = self._entries(tensors, own, arrays, states, client)
        program = self._program(step, paths, entries, scalars, arrays, Workspace(), client)
        return Selection(step, arrays, tensors, own, scalars, program, self._state.options)

    def outline(self, step: Step, paths: Mapping[Tensor, Path]) -> Stores:
        """The state that the tensors have, and stores with no memory for what their paths would add."""
        stores, requests = self._state.held(step, paths)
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
