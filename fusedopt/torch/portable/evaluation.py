"""The torch back end's share of a program: gathers each stage's arrays, has them evaluated, and writes the results."""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...backends.protocol import ITEMSIZE, View
from ...compiler.kernel import Target
from ...compiler.plan import Stage, model_key
from ...compiler.whole import Whole
from ...language.extents import MODEL
from ...language.graph import Node, live
from ...language.primitives import interpret
from ...runtime.arrays import Arrays
from ...runtime.entries import Entry
from ...runtime.selection import Selection
from ...runtime.sparse import Index
from ...runtime.step import Step
from ...runtime.tables import Evaluate, Evaluation
from ...runtime.tensors import noise_key
from ..devices.cpu import is_wrapper
from . import autograd
from .compiling import compiled
from .operations import TORCH, number, rows_of
from .pieces import Key, Piece, key_of, pieces_of
from .stages import PLAIN, run_stage

CPU_PIECE, DEVICE_PIECE = 2**18, 2**19  # values at a time: a CPU's stay in its cache, and a device has fewer launches


class TorchEvaluation(Evaluation):
    """Each total of the model is a tensor on the device."""

    def __init__(self, backend: Any, entries: Sequence[Entry]) -> None:
        super().__init__(backend, entries)
        self._place, self._wide, self._on = backend.place, backend.target.wide, backend
        self._rooms: dict[int, View] = {}
        self.unstepped = set()
        self._running: Evaluate | None = None
        self._writers: set[int] = set()

    def view(self, offset: int, size: int = 1) -> View:
        return self._rooms.get(offset) or self._rooms.setdefault(
            offset, self.backend.allocate([size * ITEMSIZE[self._wide]])[0]
        )

    def load(self, step: Step, selection: Selection, arrays: Arrays) -> None:
        self._step, self._selection, self._arrays, self.unstepped = step, selection, arrays, set(self._writers)
        self._running = None
        self._known: dict[Hashable, Any] = {}  # this step's scalars, parts of totals, totals and next values
        for i in self.tensors if self._on.differentiable else ():
            state = [self._buffer(i, name, 0) for name in self.entries[i].state.stores]
            autograd.check(selection.tensors[i], step.params[selection.indices[i]], self.entries[i], state)
        if self._place.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError('backend="torch" cannot be captured in a CUDA graph. Nothing was updated.')

    @contextlib.contextmanager
    def using(self, given: list[Any]) -> Iterator[None]:
        self._given, differentiable = given, self._on.differentiable
        is_locked = any(isinstance(own, torch.Tensor) and own.is_inference() for own in self._step.params)
        device = self._place.type
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        try:
            with (
                torch.inference_mode(is_locked and not differentiable),  # only which may write such a tensor
                torch.set_grad_enabled(differentiable),
                torch.autocast(device, enabled=False) if casts else contextlib.nullcontext(),
            ):
                for i in self.tensors[::-1] if differentiable else ():
                    self._fill_again(i)
                yield
        finally:
            del self._given, self._step, self._selection, self._arrays, self._known

    def _fill_again(self, i: int) -> None:
        """New state gets its starting value through autograd too."""
        selection, path = self._selection, self._selection.paths[i]
        assert path
        for name, store in selection.new.get(selection.tensors[i], {}).items():
            if store.filled is not None and name in path.trace.fills:
                store.value.copy_(
                    self._scalars(selection.scalars.case_of[i], i)[path.hoisted.scalars[path.trace.fills[name]]]
                )

    def stage(self, stage: Stage, entry: Entry, own: list[int]) -> Evaluate:
        storage, shard = entry.plan.kind.storage, entry.plan.kind.shard
        shapes = {name: store.slot.shape for name, store in entry.state.stores.items()}
        whole = entry.pipeline.whole(stage, storage, Target(0, self._on.wide_for(storage.param)), shapes)
        if shard.axes and (
            entry.plan.kind.placement or any(shard.reduced(n.args[0].extent, n.extent) for n in whole.reductions)
        ):
            raise ValueError(
                f"{entry.pipeline.title}, or its int4 state, needs all of a sharded tensor at once, which the torch "
                "back end cannot gather. Use an element-wise rule with no int4 state. Nothing was updated."
            )
        self._writers.update(own if stage.writes and stage.extent != MODEL and shard.owner else ())

        def run() -> None:
            self._running = instruction
            if shard.owner or stage.extent == MODEL:  # a stand-in has no values
                self._run(whole, entry, own)

        instruction = Evaluate(entry.pipeline.title, run)
        return instruction

    def reached(self, instructions: list[Any]) -> int:
        """The place of its latest stage to have begun."""
        return instructions.index(self._running) if self._running else 0

    def total(self, key: Hashable, kind: str | None, offset: int, parts: list[tuple[int, Node]]) -> Evaluate:
        room = self.view(offset, 1 if kind else len(parts)).base

        def add_up() -> None:
            terms = [self._known.pop(part) if part in self._known else room.new_zeros(()) for part in parts]
            total = torch.stack(terms) if terms else room[:0]
            total = TORCH.reduce(kind, total, (0,)) if kind else total
            room.copy_(total.detach())
            self._known |= {("total", key): total} if total.requires_grad else {}

        return Evaluate("total", add_up)

    def copy_next(self, i: int, name: str) -> Evaluate:
        def copy() -> None:
            self._buffer(i, name, 0).copy_(self._known["next", i, name].reshape(()))

        return Evaluate("copy", copy)

    def _run(self, whole: Whole, entry: Entry, own: list[int]) -> None:
        selection, limit = self._selection, CPU_PIECE if self._place.type == "cpu" else DEVICE_PIECE
        limit //= 4 if entry.state.has_blocks else 1  # their codecs hold dozens of values at once
        is_alone = entry.plan.kind.placement or entry.plan.kind.storage.sparse or self._on.differentiable
        is_alone = is_alone or any(map(is_wrapper, self._find(("param", None, 0), own)))
        most = 1 if is_alone else max(1, limit // max(math.prod(entry.plan.kind.shape), 1))
        by_case: dict[int, list[int]] = {}
        for i in own:
            by_case.setdefault(selection.scalars.case_of[i], []).append(i)
        for case, alike in by_case.items():
            for members in (alike[first : first + most] for first in range(0, len(alike), most)):
                self._run_batch(whole, entry, members, case, limit)

    def _run_batch(self, whole: Whole, entry: Entry, members: list[int], case: int, limit: int) -> None:
        arrays = {key: self._find(key, members) for key in map(key_of, [*whole.operands, *whole.writes])}
        arrays = {key: own for key, own in arrays.items() if own}
        scalars, keys = self._scalars(case, members[0]), self._keys(whole, entry, members)
        are_plain = all(type(array) in PLAIN for own in arrays.values() for array in own)
        is_split = len(members) == 1 and are_plain and not (self._on.differentiable or self._on.compiler)
        pieces = [Piece(whole, entry, (len(members),) * (len(members) > 1))]
        if isinstance(index := self._selection.sparse.get(members[0]), Index):
            rows, places = (torch.from_numpy(own).to(self._place) for own in index.listing())
            row = entry.plan.kind.shape[1:]
            for grad in arrays.get(("grad", None, 0), ()):
                values = grad.to(torch.promote_types(grad.dtype, torch.float32)).reshape(len(places), *row)
                arrays["grad", None, 0] = [values.new_zeros(len(rows), *row).index_add_(0, places, values)]
            pieces = [Piece(whole, entry, (), rows)]
        elif is_split:
            pieces = pieces_of(whole, entry, limit)
        run = functools.partial(run_stage, whole, pieces)
        if self._on.compiler and are_plain and not (index or self._on.differentiable or entry.plan.kind.placement):
            run = compiled(run, self._on.compiler, self._on.graphs, (entry, whole, len(members)))
        sums, nexts = run(arrays, scalars, keys)
        self.unstepped.difference_update(members if len(nexts) < len(whole.writes) else ())
        for operand, parts in zip(whole.sums, sums, strict=True):
            self._known.update(
                zip([(i, operand.name) for i in members], rows_of(parts.to(getattr(torch, self._wide))), strict=True)
            )
        names = [operand.name for operand in whole.writes if operand.role == "next"]
        self._known.update(zip([("next", members[0], name) for name in names], nexts, strict=True))

    def _find(self, key: Key, members: list[int]) -> list[torch.Tensor]:
        """Each tensor's array."""
        (role, name, number), selection = key, self._selection
        if role == "total":
            total = model_key(name)  # type: ignore[arg-type]
            return [self._known.get((role, total), self.view(self.totals[total]).base).reshape(())]
        if role == "state":
            return [self._buffer(i, name, number) for i in members]
        if (role, name) not in self._arrays.roles:
            return []
        first = self._arrays.roles.index((role, name)) * self._arrays.count  # type: ignore[arg-type]
        return [self._given[first + selection.indices[i]] for i in members]

    def _buffer(self, i: int, name: Any, number: int) -> torch.Tensor:
        """One of the buffers of a tensor's slot: real, and local."""
        tensor: Any = self._selection.tensors[i]
        new = self._selection.new.get(tensor)
        array = self._selection.state.dict_of(self._step.params, tensor)[name] if new is None else new[name].value
        array = array.coding.buffers[number] if hasattr(array, "coding") else array  # int8 or int4
        if tensor.mesh or tensor.is_complex or tensor.merged > 1:
            slot, format = self.entries[i].state.stores[name][:2]
            if not (buffer := format.buffers[number]).is_flat:
                return tensor.inward(array, slot, "", buffer if format.blockwise else None)
        return array

    def _scalars(self, case: int, i: int) -> list[torch.Tensor]:
        scalars, wide = self._selection.scalars, self._on.wide_for(self._selection.tensors[i].dtype)
        if (key := ("scalars", case, wide)) not in self._known and (path := scalars.cases[case].path):
            numbers = scalars.numbers[scalars.offsets[case] :][: len(path.hoisted.scalars)]
            self._known[key] = [number(value, wide, self._place) for value in numbers]
            if self._on.differentiable:
                autograd.follow_hyperparameters(self._known[key], path, self._selection.tensors[i], self._step)
        return self._known.get(key, [])

    def _keys(self, whole: Whole, entry: Entry, members: list[int]) -> list[torch.Tensor]:
        if not whole.keys:
            return []
        tensors, seed = [self._selection.tensors[i] for i in members], self._selection.state.options.seed
        words = {"key": [noise_key(seed, t.name) for t in tensors], "count": list(map(self._step.counts.of, tensors))}
        values = interpret(live(whole.keys), lambda node: np.array(words[node.attr], np.int64).view(np.uint64))
        table = np.stack([values[node] for node in whole.keys]).view(np.int32)
        if self._place.type in ("cpu", "cuda"):
            keys = torch.from_numpy(table).to(self._place, non_blocking=True)
        else:  # where a copy from the host either waits or races
            keys = torch.stack([number(word, "int32", self._place) for word in table.ravel().tolist()])
        batch = (len(members), *[1] * len(entry.plan.kind.shape)) if len(members) > 1 else ()
        return rows_of(keys.reshape(len(table), *batch))
