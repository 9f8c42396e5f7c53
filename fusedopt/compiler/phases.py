"""Puts a section's tasks in order and fuses them into passes, then lays its buffers out in scratch memory.

Calls keep the rule's order. A buffer is filled just before it is needed, and its memory is used again once it has been
read for the last time. State and the parameter are written last of all, so that everything reads their old values.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..language.extents import ELEMENT, MODEL, STEP, TENSOR, Shape, along
from ..language.graph import Node
from ..language.recorder import MAX_OPERATIONS
from ..language.shapes import is_array
from .buffers import Access, Buffer, Call, Move, Pass, Phase, Placement, Ref
from .iterations import with_joined_steps
from .plan import Section
from .strides import broadcast_to, loop_with, nest, reshaped
from .tasks import Task, Tasks

ALIGNMENT = 64


class Phases(NamedTuple):
    phases: list[Phase]
    batched: int  # bytes of the buffers that calls use
    private: int  # and of the others, except sums

    @property
    def passes(self) -> list[Pass]:
        return [each for phase in self.phases for each in phase.before if isinstance(each, Pass)]

    @property
    def signature(self) -> object:
        """Plain values that are equal for tensors whose calls can be made as one."""
        calls = [phase.call for phase in self.phases if phase.call]
        return self.batched, [
            (c.op, c.precision, c.options, c.symmetric, c.triangles, [*map(_place, (*c.inputs, *c.outputs))])
            for c in calls
        ]


def _place(ref: Ref) -> object:
    strides = broadcast_to(ref.shape, ref.strides, ref.shape)
    return ref.buffer.offset, ref.buffer.nbytes, ref.buffer.dtype, ref.shape, strides, ref.offset


def plan_phases(section: Section, placement: Placement) -> Phases:
    section = section if placement.bfloat16 else with_joined_steps(section)
    tasks = Tasks(section, placement)
    writes = _writes(tasks)
    if placement.bfloat16 and placement.compute == "float32":
        _narrow(tasks, [task for group in writes for task in group])
    order = _Order(section, tasks, placement)
    for call in tasks.calls:
        order.make(call.touched[: len(call.inputs)])
        order.phases[-1].call = call
        order.done.update(call.touched)
        order.phases.append(Phase())
    order.make([buffer for group in writes for task in group for buffer in task.needs], tasks.totals)
    order.phases[-1].before += map(order.fused, writes)
    return Phases(order.phases, *_lay_out(order.phases, placement.is_home))


def _groups(tasks: Iterable[Task]) -> list[list[Task]]:
    groups: list[list[Task]] = []
    for task in tasks:
        if not _join(groups, task):
            groups.append([task])
    return groups


def _join(groups: list[list[Task]], task: Task) -> bool:
    for group in groups:
        if group[0].loop == task.loop and nest(task.cuts.union(*(other.cuts for other in group))):
            group.append(task)
            return True
    return False


def _writes(tasks: Tasks) -> list[list[Task]]:
    """A pass reads arrays of its own size only, and values of the whole tensor. So those are written last."""
    groups = sorted(_groups(tasks.writes), key=lambda group: group[0].extent == TENSOR)
    firsts = {group[0].loop: group for group in groups[::-1]}
    # A second pass of one size could read what the first has written, so its values are computed beforehand.
    late = [tasks.from_memory(task) for group in groups if firsts[group[0].loop] is not group for task in group]
    return [group for group in groups if firsts[group[0].loop] is group] + [[task] for task in late]


def _narrow(tasks: Tasks, writes: Sequence[Task]) -> None:
    """Store as bfloat16 what a product has rounded to it, and what only such products read."""
    makers = [maker for own in tasks.makers.values() for maker in own]
    rounding = [call for call in tasks.calls if call.precision]
    moves = [maker for maker in makers if isinstance(maker, Move)]
    readers = [*writes, *tasks.totals, *(maker for maker in makers if isinstance(maker, Task))]
    exact = {buffer for task in readers for buffer in task.needs}
    exact |= {buffer for call in tasks.calls if not call.precision for buffer in call.touched}
    exact |= {move.source.buffer for move in moves if not move.gathers}
    results = {call.outputs[0].buffer for call in rounding}
    narrow = {buffer for call in rounding for buffer in call.touched if buffer in results or buffer not in exact}
    narrow -= {buffer for call in tasks.calls if not call.precision for buffer in call.touched}
    for move in moves:  # both ends have one dtype
        if move.gathers and move.source.buffer in exact:
            narrow.discard(move.target.buffer)
        elif not narrow.isdisjoint(move.touched):
            narrow.update(move.touched)
    for buffer in narrow:
        buffer.dtype = "bfloat16"


class _Order:
    def __init__(self, section: Section, tasks: Tasks, placement: Placement) -> None:
        self._section, self._tasks, self._placement = section, tasks, placement
        self.phases = [Phase()]
        self.done: set[object] = set()  # buffers that are filled, and tasks
        self._passes = 0

    def make(self, buffers: Iterable[Buffer], goals: Sequence[Task] = ()) -> None:
        makers, done = self._tasks.makers, self.done
        wanted: dict[Task | Move, None] = {}
        pending = [*goals, *(maker for buffer in buffers for maker in makers[buffer])][::-1]
        while pending:
            maker = pending.pop()
            if not isinstance(maker, Call) and maker not in done and maker not in wanted:
                wanted[maker] = None
                pending += [earlier for buffer in _needs(maker) for earlier in makers[buffer]]
        while ready := [maker for maker in wanted if maker not in done and done.issuperset(_needs(maker))]:
            groups = _groups(task for task in ready if isinstance(task, Task))
            # A sum takes little memory, so it rides along early.
            for task in itertools.chain(*makers.values(), self._tasks.totals):
                is_due = isinstance(task, Task) and task.reduction and done.issuperset(task.needs)
                if is_due and task not in done and task not in ready:
                    _join(groups, task)  # type: ignore[arg-type]
            moves = [move for move in ready if isinstance(move, Move)]
            self.phases[-1].before += [*map(self.fused, groups), *moves]
            done.update(moves, (move.target.buffer for move in moves))
            done.update(*groups)
            written = [task.into.buffer for group in groups for task in group if task.into]
            done.update([buffer for buffer in written if done.issuperset(makers[buffer])])

    def fused(self, group: list[Task]) -> Pass:
        self._passes += 1
        stage = _Rewriter(self._tasks, group).build(self._passes, self._placement.compute, self._section.clears)
        stage.is_cut = self._placement.stacked is not None and bool(stage.shape) and not group[0].is_alone
        return stage


def _needs(maker: Task | Move) -> list[Buffer]:
    return maker.needs if isinstance(maker, Task) else [maker.source.buffer]


class _Rewriter:
    """Copies the nodes of some tasks into one pass, with loads in place of what they do not compute."""

    def __init__(self, tasks: Tasks, group: list[Task]) -> None:
        self._tasks, self._group, first = tasks, group, group[0]
        self._shape: Shape | None = None
        self._extent = self._wide = first.extent or ELEMENT
        if first.extent is None:
            size, kept = math.prod(first.shape), math.prod(first.into.shape) if first.into else 1
            self._shape = loop_with(set().union(*(task.cuts for task in group)), size) if size else (kept, 0)
            self._wide = along(*range(len(self._shape)))
            nodes = [node for task in group for node in (*task.fused, *(node for node, _ in task.loads))]
            is_wide = all(node.extent != ELEMENT for node in nodes) and all(
                t.into or t.slot or t.reduction for t in group
            )
            self._extent = self._wide if is_wide else ELEMENT
        self._made: dict[object, Node] = {}

    def build(self, number: int, compute: str, clears: bool) -> Pass:
        stage = Pass(self._extent, number, shape=self._shape, compute=compute)
        for task in self._group:
            for node in sorted(task.fused, key=lambda node: node.index):
                args = tuple(self._value(task, arg, self._tasks.reading_shape(node, arg)) for arg in node.args)
                op = "spread" if node.op == "reshape" else node.op
                if (node, args) not in self._made:
                    self._made[node, args] = self._copy(node, op=op, args=args)
                self._made[task, node] = self._made[node, args]
            value = task.node and self._value(task, task.node, task.shape)
            if task.reduction and value:
                stage.reductions.append(self._reduction(task, value))
            elif task.into and value:
                stage.buffers[self._access(task.into)] = value
            elif task.slot and value:
                stage.stores[task.slot] = value
            else:
                stage.result, stage.clears = value, clears
        return stage

    def _copy(self, node: Node, **changes: Any) -> Node:
        """Its index comes after those of the trace, whose step-wide values it may read."""
        extent = self._wide if self._shape and is_array(node) and node.extent != ELEMENT else node.extent
        return replace(node, extent=extent, shape=None, index=2 * MAX_OPERATIONS + len(self._made), **changes)

    def _value(self, task: Task, node: Node, shape: Shape) -> Node:
        if node.extent in (STEP, MODEL):
            return node
        ref = task.loads.get((node, shape if is_array(node) else ()))
        if ref is None:
            return self._made[task, node]
        access = self._access(ref, node)
        if (access, node) not in self._made:
            self._made[access, node] = self._copy(node, op="load", args=(), attr=access, label=ref.buffer.label)
        return self._made[access, node]

    def _access(self, ref: Ref, node: Node | None = None) -> Access:
        if self._shape is None:
            maker = self._tasks.makers[ref.buffer][0]
            extent = self._extent if node is None else maker.extent if isinstance(maker, Move) else node.extent
            return Access(ref.buffer, extent if ref.buffer.local else TENSOR, None, ref.offset)
        strides = reshaped(ref.shape, ref.strides, self._shape)
        assert strides is not None, "the loop has every cut"
        axes = [axis for axis, stride in enumerate(strides) if stride]
        return Access(ref.buffer, self._extent if len(axes) == len(strides) else along(*axes), strides, ref.offset)

    def _reduction(self, task: Task, value: Node) -> Node:
        node, into = task.reduction, task.into
        assert node
        extent = node.extent
        if self._shape and into and is_array(node):
            strides = reshaped(task.shape, broadcast_to(into.shape, into.strides, task.shape), self._shape)
            assert strides is not None, "the loop has every cut"
            extent = (
                along(*(axis for axis, stride in enumerate(strides) if stride)) if 0 not in task.shape else along(0)
            )
        rewritten = replace(node, args=(value,), extent=extent, shape=None)
        if into:
            into.buffer.total = rewritten
        return rewritten


def _lay_out(phases: Sequence[Phase], is_home: bool) -> tuple[int, int]:
    """Give each buffer its offset. The tensors of a batch are in step only at a call, so that is all that counts."""
    for buffer in (buffer for phase in phases if phase.call for buffer in phase.call.touched):
        buffer.batched = True
    lives: dict[Buffer, tuple[int, int]] = {}
    moment = 0
    for number, phase in enumerate(phases):
        for previous, each in itertools.pairwise([None, *phase.before, *([phase.call] if phase.call else [])]):
            assert each
            moment += not (isinstance(previous, Move) and isinstance(each, Move))  # those are made together
            for buffer in (buffer for buffer in each.touched if buffer.total is None):
                now = 2 * number + isinstance(each, Call) if buffer.batched else moment
                lives[buffer] = lives.get(buffer, (now,))[0], now
    used = [buffer for phase in phases if phase.call for buffer in phase.call.touched]
    private = {buffer: life for buffer, life in lives.items() if not buffer.batched and (is_home or buffer.local)}
    return _first_fit({buffer: lives[buffer] for buffer in used}), _first_fit(private)


def _first_fit(lives: dict[Buffer, tuple[int, int]]) -> int:
    """From the largest down, each goes in the lowest gap among those that are in use at the same time."""
    placed: list[Buffer] = []
    for buffer in sorted(lives, key=lambda buffer: -buffer.nbytes):
        first, last = lives[buffer]
        buffer.offset = 0
        for other in sorted(
            (b for b in placed if lives[b][0] <= last and first <= lives[b][1]), key=lambda b: b.offset
        ):
            if other.offset < buffer.offset + buffer.nbytes:
                buffer.offset = max(buffer.offset, _end(other))
        placed.append(buffer)
    return max(map(_end, placed), default=0)


def _end(buffer: Buffer) -> int:
    return buffer.offset + -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
