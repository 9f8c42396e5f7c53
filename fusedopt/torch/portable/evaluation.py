"""The torch back end's share of a program: finds each stage's arrays, has them evaluated, and keeps the totals."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from ...backends.protocol import ITEMSIZE, View
from ...compiler.body import Operand
from ...compiler.plan import NONFINITE, Stage, model_key
from ...compiler.whole import Whole
from ...language.extents import ELEMENT, MODEL, STEP, varies
from ...language.graph import Node
from ...language.trace import PerTensor
from ...runtime.entries import Entry
from ...runtime.step import Action, Number, Step
from ...runtime.tables import Evaluate, Evaluation
from ...runtime.tensors import whole
from ..devices import cuda
from . import autograd
from .arrays import distinct, gathered, input_part, listed, plain, real_view, run_stacked
from .compiling import COMPILER, compiled
from .numbers import Numbers
from .operations import TORCH, dtype_of, number, rows_of
from .pieces import Piece

PIECE = 2**18  # values at a time. They stay in a CPU's cache, and a stage's temporaries under 32 MiB


class TorchEvaluation(Evaluation):
    """Each total of the model is a tensor on the device."""

    def __init__(self, backend: Any, entries: Sequence[Entry], tensors: Sequence[Any], links: Any) -> None:
        super().__init__(backend, entries)
        self._place, self._wide, self._follows = backend.place, backend.target.wide, backend.differentiable
        self._indices, self._links = [tensor.index for tensor in tensors], links
        self._rooms: dict[int, View] = {}
        self._writers: set[int] = set()
        self._members: dict[Hashable, list[int]] = {}  # of the instructions that take tensors of any shape
        self.unstepped, self.running = set(), None

    def view(self, offset: int, size: int = 1) -> View:
        if offset not in self._rooms:
            (self._rooms[offset],) = self.backend.allocate([size * ITEMSIZE[self._wide]])
        return self._rooms[offset]

    def load(self, step: Step, selection: Any, arrays: Any) -> None:
        self._step, self._selection, self._roles = step, selection, arrays.roles
        self.unstepped, self.running = set(self._writers), None
        self._numbers = Numbers(step, selection, self._place)
        self._known: dict[Hashable, Any] = {}  # this step's parts of totals, totals and next values
        for i in self.tensors if self._follows else ():
            with torch.inference_mode(False):  # which turns grad mode on too, or a view would pass for a leaf
                state = [self._state(i, *buffer) for buffer in self.entries[i].state.buffers]
                values = self._numbers.without_data(i, self._wide_for(selection.tensors[i].dtype))
                tie = autograd.lost_at_a_tie(selection.paths[i], values)
            autograd.check(selection, i, [step.params[selection.indices[i]], *state], tie)
        if self._place.type == "cuda" and cuda.is_capturing():
            raise RuntimeError('backend="torch" cannot be captured in a CUDA graph. Nothing was updated.')

    @contextlib.contextmanager
    def using(self, given: list[Any]) -> Iterator[None]:
        self._given, device = given, self._place.type
        is_locked = any(isinstance(own, torch.Tensor) and own.is_inference() for own in self._step.params)
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        try:
            with (
                torch.inference_mode(is_locked and not self._follows),  # only which may write such a tensor
                torch.set_grad_enabled(self._follows),
                torch.autocast(device, enabled=False) if casts else contextlib.nullcontext(),
            ):
                for i in self.tensors[::-1] if self._follows else ():
                    self._fill_again(i)
                yield
        finally:
            del self._given, self._step, self._selection, self._known, self._numbers

    def _fill_again(self, i: int) -> None:
        """New state gets its starting value through autograd too."""
        path = self._selection.paths[i]
        for name, store in self._selection.new.get(self._selection.tensors[i], {}).items():
            if store.filled is not None and name in path.trace.fills:
                self._state(i, name, 0).copy_(self._scalars(i)[path.hoisted.scalars[path.trace.fills[name]]])

    def stage(self, stage: Stage, entry: Entry, own: list[int]) -> list[Evaluate]:
        pipeline, kind = entry.pipeline, entry.plan.kind
        key = stage, pipeline.mode, kind.storage, pipeline.hoisted, self._wide_for(kind.storage.param), self._follows

        @functools.cache
        def lowered(may_skip: bool) -> Whole:
            own = *key, may_skip
            return pipeline.wholes.get(own) or pipeline.wholes.setdefault(own, Whole(*own))

        if not (kind.shard.owner or stage.extent == MODEL):  # a stand-in has no values
            return []
        self._writers.update(own if stage.writes and stage.extent != MODEL else ())
        sums = [node.attr for node in lowered(False).reductions] if kind.shard.axes else []
        crosses = any(kind.shard.reduced(node.args[0].extent, node.extent) for node in sums)
        is_shared = kind.shard.axes and stage.extent != MODEL and (kind.placement or crosses)

        def instruction(members: list[int], *shared: int) -> Evaluate:
            def run() -> None:
                self.running = made
                for batch in self._batches(members):
                    self._run(lowered(bool(self._step.verdict)), batch, bool(shared))

            return (made := Evaluate(pipeline.title, run, shared))

        if is_shared:
            return [instruction([i], self._indices[i], *kind.shard.shape) for i in own]
        may_join = stage.extent != MODEL and 0 not in kind.shape and lowered(False).is_flat
        route = kind.shard.across(ELEMENT), kind.shard.counts(ELEMENT)  # of the one sum that joined tensors give
        members = self._members.setdefault((key, route), []) if may_join else []
        members += own
        return [instruction(members)] if len(members) == len(own) else []

    def total(self, key: Hashable, kind: str | None, offset: int, parts: list[tuple[int, Node]]) -> Evaluate:
        room = self.view(offset, 1 if kind else len(parts)).base

        def add_up() -> None:
            given = [part for part in parts if part in self._known] if kind else parts  # joined tensors give one
            terms = [self._known.pop(part) if part in self._known else room.new_zeros(()) for part in given]
            total = torch.stack(terms) if terms else room[:0]
            total = self._known["total", key] = TORCH.reduce(kind, total, (0,)) if kind else total
            room.copy_(total.detach())

        return Evaluate("total", add_up)

    def copy_next(self, i: int, name: str) -> Evaluate:
        return Evaluate("copy", lambda: self._state(i, name, 0).copy_(self._known["next", i, name]))

    def decide(self, maths: Sequence[Any], earlier: Number | None, number_of: Callable[[Any], int]) -> None:
        verdict = number(0, "int64", self._place)
        if NONFINITE in self.totals:
            verdict = (self.view(self.totals[NONFINITE]).base != 0).long()
        for fails, fault in reversed(self._numbers.faults(maths, self._wide, number_of)):
            verdict = torch.where(fails, fault, verdict)
        if earlier:
            verdict = torch.where((before := earlier.view.base.to(self._place)) != 0, before, verdict)
        self._verdict = View("int64", (1,), (1,), True, 0, 0, verdict.reshape(1))

    def word(self, number: int) -> View:
        return self._verdict

    def _batches(self, own: list[int]) -> Iterator[list[int]]:
        """Small tensors are stepped together, if their step-wide values are equal."""
        is_alone, is_compiled, batches = _is_alone(self.entries[own[0]]), COMPILER.get(), list[list[int]]()
        filling: dict[Hashable, tuple[list[int], int]] = {}  # the latest batch of each kind, and its values
        for i in own:
            entry = self.entries[i]
            kind, size = (self._selection.scalars.case_of[i], is_compiled and entry), math.prod(entry.plan.kind.shape)
            batch, filled = filling.get(kind, ([], 0))
            if is_alone or not batch or filled + size > PIECE:
                batches.append(batch := [])
                filled = 0
            batch.append(i)
            filling[kind] = batch, filled + size
        for batch in batches:
            while count := len(batch):
                count = 1 << count.bit_length() - 1 if is_compiled else count  # each number needs its own graph
                yield batch[:count]
                del batch[:count]

    def _run(self, stage: Whole, members: list[int], is_shared: bool) -> None:
        """Evaluate a stage for one batch of tensors, write its results, and keep its parts of totals."""
        tensor, entry = self._selection.tensors[members[0]], self.entries[members[0]]
        gathers, batch = is_shared and entry.plan.kind.placement, (len(members),) * (len(members) > 1)
        shard, shape = (whole(tensor.shard.shape), tensor.shard.shape) if gathers else (tensor.shard, tensor.shape)
        if len(set(shapes := [self._selection.tensors[i].shape for i in members])) > 1:  # joined end to end
            batch, shard = (), whole(shape := (sum(map(math.prod, shapes)),))
        piece = Piece(stage, entry.state.stores, self._place, shard, shape, batch, is_shared and self._links.all_reduce)
        if index := self._selection.sparse.get(members[0]):
            given = index.given.base if index.bad else torch.tensor(index.given.astype(int), device=self._place)
            piece.rows, piece.listed, places = distinct(given, shape[0])
            piece.shape = len(piece.rows), *shape[1:]
        arrays, back = {}, list[Action]()
        for operand, is_written in stage.arrays.items():
            writes, node = back if is_written else [], stage.inputs.get(operand)
            own = [plain(array, writes) for array in self._find(operand, members, piece)]
            own = [input_part(array, node, tensor) for array in own] if node else own
            if index and operand.role == "grad" and not self._follows:  # add up its repeats
                values = own[0].to(dtype_of(tensor.compute)).reshape(len(places), *shape[1:])
                sums = values.new_zeros(piece.shape).index_add_(0, places, values)
                own = [piece.where_listed(sums, sums[:1])]
            elif piece.rows is not None and varies(operand.extent, 0):
                own = [listed(own[0], piece, shape[0], writes)]
            elif gathers and tensor.shard.reduced(operand.extent) and not (node and node.shape is not None):
                own = [gathered(own[0], operand, piece, tensor, writes)]
            arrays[operand] = own
        # torch cannot trace the lazy device's tensors.
        if COMPILER.get() and not (_is_alone(entry) or is_shared or self._place.type == "lazy"):
            parts = compiled(functools.partial(run_stacked, piece, math.inf), arrays, stage.compiled, (entry, batch))
        else:
            parts = run_stacked(piece, math.inf if _is_alone(entry) else PIECE, arrays)
        for write in reversed(back):
            write()
        self.unstepped.difference_update(members if any(own.role != "next" for own in stage.writes) else ())
        for node, part in zip(stage.parts, parts, strict=True):
            if not _is_repeated(node.attr, tensor.shard, gathers):
                part = part.to(dtype_of(self._wide)).reshape(-1)
                self._known.update(zip([(i, node.attr) for i in members], rows_of(part), strict=False))

    def _find(self, operand: Operand, members: list[int], piece: Piece) -> list[torch.Tensor]:
        """Each tensor's array, or one that serves them all."""
        role, name, selection = operand.role, operand.name, self._selection
        if role == "state":
            return [self._state(i, name, operand.buffer) for i in members[: 1 if operand.extent == MODEL else None]]
        if role in ("param", "grad") and self._follows:  # autograd knows only the user's own tensors
            param = self._step.params[selection.indices[members[0]]]
            array = param if role == "param" else param.grad.to_dense().resolve_conj()
            return [real_view(array, selection.tensors[members[0]])]
        if (role, name) in self._roles:
            first = self._roles.index((role, name)) * len(self._step.params)
            return [self._given[first + selection.indices[i]] for i in members]
        if role == "next":
            return [self._known.setdefault((role, members[0], name), self._state(members[0], name, 0).clone())]
        if role == "row_count":
            return [piece.listed.sum()]
        if role == "taken":
            return [self._step.verdict.view.base.to(self._place).reshape(()) == 0]  # type: ignore[union-attr]
        if role == "total":
            return [self._total(name)]
        if role == "keys":
            axes = (*piece.batch, *[1] * len(piece.shape)) if piece.batch else ()
            return [self._numbers.keys(piece.stage.keys, members).reshape(-1, *axes)]
        return [self._scalars(members[0])]

    def _state(self, i: int, name: Any, buffer: int) -> torch.Tensor:
        tensor = self._selection.tensors[i]
        new = self._selection.new.get(tensor)
        array = self._selection.state.dict_of(self._step.params, tensor)[name] if new is None else new[name].value
        array = array.coding.buffers[buffer] if hasattr(array, "coding") else array  # int8 or int4
        return real_view(array, tensor) if tensor.mesh or tensor.is_complex or tensor.merged > 1 else array

    def _total(self, node: Any) -> torch.Tensor:
        """Autograd cannot follow an `Exchange`, so for it the devices' totals are combined again."""
        room, key = self.view(self.totals[model_key(node)]).base, ("total", model_key(node))
        others = self._selection.program.evaluations if self._follows else ()
        totals = [other._known[key] for other in others if key in other._known]
        totals = [number(own, self._wide, self._place) for own in totals]
        return (TORCH.reduce(node.attr[0], torch.stack(totals), (0,)) if totals else room).reshape(())

    def _wide_for(self, dtype: str) -> str:
        return "float64" if dtype == "float64" else self._wide

    def _scalars(self, i: int) -> torch.Tensor:
        return self._numbers.scalars(i, self._wide_for(self._selection.tensors[i].dtype))


def _is_alone(entry: Entry) -> bool:
    """Whether its tensors are stepped one at a time, whole and uncompiled."""
    return bool(entry.plan.kind.placement or entry.plan.kind.storage.sparse or torch.is_grad_enabled())


def _is_repeated(total: Node, shard: Any, gathers: Any) -> bool:
    """Whether an earlier rank has the same part of that sum, and counts it."""
    extent = total.args[0].extent
    is_summed = total.attr[0] != "max" and extent not in (STEP, MODEL) and not isinstance(model_key(total), PerTensor)
    return is_summed and any(at and (gathers or not varies(extent, axis)) for axis, at in enumerate(shard.offset))
