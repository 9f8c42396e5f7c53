"""Plans a path's stages for a kind of tensor: their kernels, their tiles and their scratch memory.

Nothing here knows a tensor's addresses or which others take part, so all tensors of a kind share one plan.
"""

import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..language.extents import ELEMENT, MODEL, TENSOR, Shape, along, domain, varies
from ..language.graph import Node
from ..language.shapes import long_axes
from .bodies import Bodies, Lowered
from .body import POSITION, Body, Operand, utility
from .buffers import Access, Buffer, Pass, Phase, Placement
from .hoist import Hoisted
from .indices import with_local_indices
from .kernel import Target
from .layout import Layout, dense_strides, lay_out, with_alignment
from .loops import Looped, build_loops
from .lower import Storage
from .phases import Phases, plan_phases
from .plan import NONFINITE, Section, Stage, model_key
from .shard import Shard
from .stacks import Stack
from .strides import laid_along, reshaped

FILL, RUN, TOTAL = range(3)  # the waves of a stage: the jobs of one wave are independent
NOISE_KEY = ("noise_key", 0)  # the one field that differs between tensors of a kind
SCRATCH_ALIGNMENT = 64


class Kind(NamedTuple):
    """All that a plan depends on of a tensor."""

    target: Target
    storage: Storage
    shape: Shape  # for a sparse gradient, with room for its rows as the first axis
    shard: Shard
    strides: tuple[tuple[Hashable, Shape], ...]  # of each array, by its operand's role, name and buffer
    placement: Placement | None = None  # for a rule over matrices
    stack: Stack | None = None  # likewise, if it is a part of a stack that is stepped where it lies
    shapes: tuple[Shape, ...] = ()  # likewise, of each array
    inputs: tuple[tuple[Hashable, Shape], ...] = ()  # the name and shape of each input that is not laid out as p is


class Job(NamedTuple):
    """One tensor's work for one kernel."""

    looped: Looped
    layout: Layout
    words: list[int]  # its row of a table, with 0 for its first tile, and each stream's offset from its address
    values: int  # how many it loops over
    wave: int
    stage: Stage | None = None


class Sum(NamedTuple):
    """A reduction. Each tile leaves partial results, which are then added up."""

    kind: str  # "add" or "max"
    node: Node
    size: int  # for the model's, how many partial results this tensor leaves; else how many totals it has
    offset: int = 0  # of those totals in the tensor's scratch


class Pipeline:
    """The stages that one purpose takes, such as a path's step or the start of its state, and their plans."""

    def __init__(
        self,
        title: str,
        mode: str,
        stages: Sequence[Stage],
        hoisted: Hoisted | None = None,
        bodies: Bodies | None = None,
    ) -> None:
        self.title, self.mode, self.stages, self.hoisted = title, mode, stages, hoisted
        self._shared = bodies or Bodies()
        # The model's totals that each stage adds to, and that it waits for.
        self.gives = {stage: [model_key(n) for n in stage.reductions if n.extent == MODEL] for stage in stages}
        self.needs = {stage: _needs(stage) for stage in stages}
        self.spans_tensors = any(self.gives.values()) or any(stage.extent == MODEL for stage in stages)
        self._bodies: dict[Hashable, Lowered] = {}
        self._phases: dict[Hashable, Phases] = {}
        self._plans: dict[Kind, Plan] = {}
        self.wholes: dict[Hashable, Any] = {}  # its stages, as a back end without kernels has lowered them

    @functools.cached_property
    def for_tensors(self) -> "Pipeline":
        """Without the stages that run once for the whole model, which a step in parts leaves for its end."""
        stages = [stage for stage in self.stages if stage.extent != MODEL]
        return Pipeline(self.title, self.mode, stages, self.hoisted)

    def plan(self, kind: Kind) -> "Plan":
        if (plan := self._plans.get(kind)) is None:
            sections = {each: self._planned(each, kind) for each in self.stages if isinstance(each, Section)}
            stages = [own for each in self.stages for own in (sections[each].passes if each in sections else [each])]
            plan = self._plans[kind] = Plan([(stage, self._body(stage, kind)) for stage in stages], kind, sections)
            if sections:  # tensors are batched if they make the same calls on the same turns
                turns = [(sorted(map(repr, self.needs[stage])), self.gives[stage]) for stage in self.stages]
                plan.signature = repr((turns, [own.signature for own in sections.values()]))
        return plan

    def _planned(self, section: Section, kind: Kind) -> Phases:
        assert kind.placement
        if (key := (section, kind.placement)) not in self._phases:
            if kind.stack:
                section = kind.stack.part(section, kind.shape[0])
            elif kind.shard.axes:
                section = with_local_indices(section)
            self._phases[key] = plan_phases(section, kind.placement)
        return self._phases[key]

    def _body(self, stage: Stage, kind: Kind) -> Lowered:
        key = stage, kind.storage, kind.target
        if key not in self._bodies:
            self._bodies[key] = self._shared.lower(
                self.title, stage, self.mode, kind.storage, self.hoisted, kind.target
            )
        return self._bodies[key]


class Plan:
    def __init__(self, bodies: Sequence[tuple[Stage, Lowered]], kind: Kind, sections: Mapping[Section, Phases]) -> None:
        self.kind = kind
        self.phases: dict[Stage, list[Phase]] = {section: own.phases for section, own in sections.items()}
        self.signature: Hashable = None
        self.batched = max((own.batched for own in sections.values()), default=0)  # bytes of scratch for calls
        self.scratch = max((own.private for own in sections.values()), default=0)  # and for all else
        self.jobs: list[Job] = []
        self.numbers: dict[Stage, range] = {}  # of each stage's jobs
        self.sums: dict[Stage, list[Sum]] = {}  # those that go beyond the tensor: the model's, and those across shards
        self._offsets: dict[Node, int] = {}
        for stage, body in bodies:
            first, self.sums[stage] = len(self.jobs), []
            self._add(stage, body)
            self.numbers[stage] = range(first, len(self.jobs))

    def _add(self, stage: Stage, lowered: Lowered) -> None:
        body, names = lowered.body, {operand: own.name for operand, own in lowered.operands.items()}
        target, shape, shard, given = self.kind.target, self.kind.shape, self.kind.shard, dict(self.kind.strides)
        starts: dict[Operand, int] = {}  # in bytes, of a shard's part of an array that each process has whole
        positions, is_cut = dense_strides(shard.shape), isinstance(stage, Pass) and stage.is_cut
        if isinstance(stage, Pass) and stage.shape:  # a loop of its own over whole values, which only their home runs
            if not shard.is_home:
                totals = [(kind, names[o]) for o, (kind, _) in body.sums.items() if is_models(o)]
                self.sums[stage] += [Sum(kind, node, 0) for kind, node in totals if isinstance(node, Node)]
                return
            first = shard.offset[0] * math.prod(stage.shape) // max(shape[0], 1) if is_cut else 0
            shape, shard, positions = stage.shape, shard._replace(axes=()), dense_strides(stage.shape)
            arrays = zip(self.kind.strides, self.kind.shapes, strict=True)
            given = {key: found for (key, strides), own in arrays if (found := _along(shape, own, strides))}
            for operand in (o for o in body.operands if is_cut and o.role == "input"):
                if (
                    key := (operand.role, operand.name, operand.buffer)
                ) not in given:  # it has the whole stack's values
                    own, steps = dict(self.kind.inputs)[operand.name], dict(self.kind.strides)[key]
                    given[key], start = _part_along(shape, own, steps, shard)
                    starts[operand] = start * np.dtype(operand.dtype).itemsize
        else:
            if isinstance(stage, Pass) and any(node.op == "arange" for node in stage.nodes()):
                positions = tuple(int(varies(stage.extent, axis)) for axis in range(len(shape)))
            first = sum(at * stride for at, stride in zip(shard.offset, positions, strict=True))
        strides = {o: given[key] for o in body.operands if (key := (o.role, o.name, o.buffer)) in given}
        inputs = {} if isinstance(stage, Pass) and stage.shape else dict(self.kind.inputs)
        for operand in (o for o in body.operands if o.role == "input" and o.name in inputs):
            strides[operand] = laid_along(operand.extent, shard.shape, inputs[operand.name], strides[operand])
            starts[operand] = np.dtype(operand.dtype).itemsize * sum(map(operator.mul, shard.offset, strides[operand]))
        strides |= {o: name.strides for o, name in names.items() if isinstance(name, Access) and name.strides}
        layout = with_alignment(lay_out(body, shape, strides | {POSITION: positions}, target), body, first)
        for node in stage.temporaries:
            self._reserve(node, math.prod(domain(node.extent, shape)))
        for operand, (kind, _) in body.sums.items():
            total, parts = names[operand], layout.parts[operand] if layout.tiles else 0
            assert isinstance(total, Node)
            node = total
            if node.extent == MODEL:
                self.sums[stage].append(Sum(kind, node, parts))
                continue
            kept = math.prod(domain(node.extent, shape))
            offset = self._reserve(node, max(parts, 1) * kept)
            if parts and layout.pattern.steps[body.operands.index(operand)][-1] != 0:  # added to in memory
                self.jobs.append(utility_job(target, FILL, ("fill", kind), (parts * kept,), offset))
            self.jobs += totalling(target, kind, parts, kept, offset)
            is_split = shard.reduced(stage.extent, node.extent) and 0 not in domain(node.extent, shard.shape)
            if is_split or (is_cut and node.attr[1] == TENSOR):
                self.sums[stage].append(Sum(kind, node, kept, offset))
        if layout.tiles:
            looped = lowered.loops(layout.pattern)
            offsets = [starts.get(operand, 0) + self._offset(operand.name) for operand in looped.streams]
            fields = [layout.fields[k] if k in layout.fields else _field(k, shard, first) for k in looped.fields]
            values = math.prod(domain(stage.extent, shape))
            self.jobs.append(Job(looped, layout, [0, *offsets, *fields], values, RUN, stage))

    def _offset(self, name: Hashable) -> int:
        if isinstance(name, Access):
            return self.offset_of(name.buffer, name.offset)
        return self._offsets.get(name, 0) if isinstance(name, Node) else 0

    def offset_of(self, buffer: Buffer, element: int) -> int:
        """In bytes, from where `Table.base_of` says."""
        start = self._offsets[buffer.total] if buffer.total else 0 if buffer.batched else buffer.offset
        return start + element * buffer.itemsize

    def _reserve(self, node: Node, values: int) -> int:
        self._offsets[node] = self.scratch
        self.scratch += aligned(values * np.dtype(self.kind.target.wide).itemsize)
        return self._offsets[node]


def _along(loop: Shape, shape: Shape, strides: Shape) -> Shape | None:
    """An array's strides along a loop's axes. A loop reads only those arrays that it has the size and the cuts of."""
    return reshaped(shape, strides, loop) if math.prod(shape) == math.prod(loop) else None


def _part_along(loop: Shape, shape: Shape, strides: Shape, shard: Shard) -> tuple[Shape, int]:
    """The same for a shard's part of an array whose first long axis runs along a stack, and where that part starts."""
    axis = long_axes(shape)[0]
    rest = shape[axis + 1 :]
    found = reshaped((math.prod(loop) // max(math.prod(rest), 1), *rest), strides[axis:], loop)
    assert found is not None, "the loop has every cut"
    return found, shard.offset[0] * (shape[axis] // shard.shape[0]) * strides[axis]


def aligned(nbytes: int) -> int:
    return -(-nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def totalling(target: Target, kind: str, parts: int, kept: int, offset: int) -> list[Job]:
    """The job, if one is needed, that leaves the totals of `parts` copies of `kept` values in the first copy."""
    if parts == 1 or not kept:
        return []
    if not parts:
        return [utility_job(target, TOTAL, ("fill", kind), (kept,), offset)]
    if kept == 1:
        return [utility_job(target, TOTAL, ("total", kind, TENSOR), (parts,), offset, offset)]
    rest = offset + kept * np.dtype(target.wide).itemsize
    return [utility_job(target, TOTAL, ("total", kind, along(1)), (parts - 1, kept), offset, rest)]


@functools.lru_cache(1024)
def utility_job(target: Target, wave: int, what: tuple, shape: Shape, result: int, source: int = 0) -> Job:
    """Bookkeeping between passes, from one offset in scratch to another. `what` is given to `utility`."""
    body = _utility(target, *what)
    layout = lay_out(body, shape, {}, target, whole=bool(body.sums))
    looped = _loops(body, layout)
    offsets = [source if operand.role == "source" else result for operand in looped.streams]
    return Job(looped, layout, [0, *offsets, *[layout.fields[key] for key in looped.fields]], math.prod(shape), wave)


@functools.cache
def _utility(target: Target, job: str, kind: str = "add", extent: int = ELEMENT) -> Body:
    return utility(job, kind, target.wide, extent)


def is_models(operand: Operand) -> bool:
    """Whether it is a total over the model, or a part of one."""
    return isinstance(operand.name, Node) and operand.name.extent == MODEL


def _loops(body: Body, layout: Layout) -> Looped:
    if layout.pattern not in body.kernels:
        body.kernels[layout.pattern] = build_loops(body, layout.pattern)
    looped: Looped = body.kernels[layout.pattern]
    return looped


def _field(key: object, shard: Shard, first_index: int) -> int:
    assert isinstance(key, tuple)
    if key[0] == "size":
        return math.prod(size for axis, size in enumerate(shard.shape) if varies(key[1], axis))
    return 0 if key == NOISE_KEY else first_index


def _needs(stage: Stage) -> set[Hashable]:
    totals = {model_key(node) for node in stage.nodes() if node.op == "reduce" and node.extent == MODEL}
    return totals | {NONFINITE} if stage.writes else totals
