"""Turns stages into jobs: finds the memory of each operand, and orders the stages of all cohorts into rounds."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.protocol import ITEMSIZE, View
from ..compiler.body import POSITION, Body, Operand, utility
from ..compiler.kernel import Target
from ..compiler.layout import Layout, Pattern, dense_strides, lay_out
from ..compiler.loops import Looped, build_loops
from ..compiler.lower import Storage, lower
from ..compiler.plan import NONFINITE, Stage, model_key
from ..language.errors import rule_error
from ..language.extents import ELEMENT, MODEL, TENSOR, Shape, along, domain, varies
from ..language.graph import Node
from .cohorts import Path
from .feed import Feed
from .tensors import Tensor


@dataclass(eq=False)
class Block:
    """Memory that a program will allocate."""

    size: int = 0


@dataclass(eq=False)
class Spot:
    block: Block
    offset: int = 0


Source = View | Spot | int  # an int is one of the feed's arrays


class Job(NamedTuple):
    looped: Looped
    layout: Layout
    sources: list[Source]  # of each stream
    fields: list[int]
    values: int  # how many it loops over
    tensor: Tensor | None = None
    stage: Stage | None = None


@dataclass(eq=False)
class Part:
    """Tensors that go through the same stages with the same step-wide values."""

    path: Path | None
    tensors: Sequence[Tensor]
    stages: Sequence[Stage]
    mode: str


@dataclass(eq=False)
class Sum:
    """The memory of a reduction: `parts` copies of its `kept` results. The first copy ends up with the total."""

    kind: str
    kept: int = 1
    parts: int = 0
    shared: bool = False  # with other processes
    block: Block = field(default_factory=Block)
    shares: list[tuple[int, int, Spot]] = field(default_factory=list)  # of the model's: whose, how many parts, where


@dataclass
class Round:
    """Three waves of independent jobs, and what the host does after them."""

    fills: list[Job] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    totals: list[Job] = field(default_factory=list)
    shared: list[Sum] = field(default_factory=list)
    decides: bool = False  # whether the step is skipped


class Compiler:
    """One optimizer's bodies and kernels, each made once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._utilities: dict[Hashable, Body] = {}

    def body(self, part: Part, stage: Stage, storage: Storage) -> Body:
        path = part.path
        known = path.bodies if path else self._utilities
        key = (stage if path else None, part.mode, storage)
        if key not in known:
            title, hoisted = (path.title, path.hoisted) if path else (part.mode, None)
            known[key] = lower(title, stage, part.mode, storage, hoisted, self.target)
        return known[key]

    def utility(self, job: str, kind: str = "add", target: int = ELEMENT) -> Body:
        if (job, kind, target) not in self._utilities:
            self._utilities[job, kind, target] = utility(job, kind, self.target.wide, target)
        return self._utilities[job, kind, target]

    def loops(self, body: Body, pattern: Pattern) -> Looped:
        if pattern not in body.kernels:
            body.kernels[pattern] = build_loops(body, pattern)
        looped: Looped = body.kernels[pattern]
        return looped


class Planner:
    """Lays out one program."""

    def __init__(
        self, compiler: Compiler, feed: Feed, inputs: Sequence[tuple[int, str]], count: int, rounding: str, seed: int
    ) -> None:
        self._compiler, self._feed, self._count, self._rounding, self._seed = compiler, feed, count, rounding, seed
        self._inputs: dict[int, dict[str, int]] = {}
        for place, (index, name) in enumerate(inputs, 2 * count):
            self._inputs.setdefault(index, {})[name] = place
        self._first_output = 2 * count + len(inputs)
        self._word = ITEMSIZE[compiler.target.wide]
        self._layouts: dict[Hashable, Layout] = {}
        self._own: dict[tuple[Tensor, Node], Sum] = {}
        self._temporaries: dict[tuple[Tensor, Node], Block] = {}
        self._next: dict[int, tuple[Block, View]] = {}
        self._claimed: dict[Hashable, Part] = {}
        self.model: dict[Hashable, Sum] = {}
        self.scalars: dict[Part, tuple[Spot, Spot]] = {}  # each part's step-wide values, and its count
        self.blocks: list[Block] = []

    def rounds(self, parts: Sequence[Part]) -> Iterator[Round]:
        """Each part runs its next stage as soon as the model's totals that it needs are known."""
        queues = {part: list(part.stages) for part in parts}
        owed: dict[Hashable, int] = {}
        for key in (key for part in parts for stage in part.stages for key in _gives(stage)):
            owed[key] = owed.get(key, 0) + 1
        needs = {stage: _needs(stage) for stage in {stage for part in parts for stage in part.stages}}
        while queues := {part: queue for part, queue in queues.items() if queue}:
            free = {stage for stage, keys in needs.items() if owed.keys().isdisjoint(keys)}
            ready = [(part, queue[0]) for part, queue in queues.items() if queue[0] in free]
            # Tensors with other numbers of axes may have planned unrelated totals in another order.
            ready = ready or [(part, s) for part, queue in queues.items() for s in _overtaking(queue, free)[:1]]
            if not ready:
                raise rule_error(
                    'tensors reach the reductions with per="model" in different orders, so each waits for the other. '
                    "Take them in one order on every branch.",
                    next(iter(queues)).path.trace.result.origin,  # type: ignore[union-attr]
                )
            turn = Round()
            for part, stage in ready:
                queues[part].remove(stage)
                for tensor in part.tensors[:1] if stage.extent == MODEL else part.tensors:
                    self._add(turn, part, stage, tensor)
                for key in _gives(stage):
                    owed[key] -= 1
            for key in [key for key, stages in owed.items() if not stages]:
                del owed[key]
                self._total(turn, self.model[key])
                turn.decides |= key == NONFINITE
            yield turn
        copy = self._compiler.utility("copy")
        yield Round(jobs=[self._chore(copy, (1,), Spot(block), view) for block, view in self._next.values()])

    def _add(self, turn: Round, part: Part, stage: Stage, tensor: Tensor) -> None:
        feed, i = self._feed, tensor.index
        sparse, grad, inputs = feed.sparse.get(i), feed.views[i], self._inputs.get(i, {})
        storage = Storage(
            param=tensor.dtype,
            grad=grad.dtype if grad else None,
            slots=tuple([(name, store.format) for name, store in tensor.slots.items()]),
            inputs=tuple([(name, feed.views[place].dtype) for name, place in inputs.items()]),  # type: ignore[union-attr]
            rounding=self._rounding if tensor.is_narrow else "nearest",
            sparse=sparse is not None,
            huge=math.prod(tensor.shard.shape) > 2**32,
        )
        body = self._compiler.body(part, stage, storage)
        shape = (sparse.capacity, *tensor.shape[1:]) if sparse else tensor.shape
        sources = {
            o: self._source(part, o, tensor, shape) for o in body.operands if o.role not in ("partial", "position")
        }
        views = {o: feed.views[s] if isinstance(s, int) else s for o, s in sources.items()}
        strides = {o: view.strides for o, view in views.items() if isinstance(view, View) and view.shape}
        if POSITION in body.reads:
            strides[POSITION] = dense_strides(tensor.shard.shape)
        layout = self._lay_out(body, shape, strides)
        for operand, (kind, _) in body.sums.items():
            sources[operand] = self._partial(turn, part, stage, tensor, operand, kind, shape, body, layout)
        if layout.tiles:
            looped = self._compiler.loops(body, layout.pattern)
            if sparse:
                index = sparse.mailbox.view
                words = {name: index.part(8 * at.start, "int64", (), ()) for name, at in sparse.sections.items()}
                sources |= {operand: words[operand.role] for operand in looped.streams if operand.role in words}
            fields = [layout.fields[key] if key in layout.fields else self._field(key, tensor) for key in looped.fields]
            values = math.prod(domain(stage.extent, shape))
            turn.jobs.append(Job(looped, layout, [sources[o] for o in looped.streams], fields, values, tensor, stage))

    def _source(self, part: Part, operand: Operand, tensor: Tensor, shape: Shape) -> Source:
        role, name, i = operand.role, operand.name, tensor.index
        if role in ("grad", "param", "output"):
            return i + {"grad": 0, "param": self._count, "output": self._first_output}[role]
        if role in ("scalars", "count"):
            return self.scalars[part][role == "count"]
        if role == "row_count":
            return self._feed.sparse[i].mailbox.view.part(0, "int64", (), ())
        if isinstance(name, Node):
            if role == "total":
                return Spot((self.model[model_key(name)] if name.extent == MODEL else self._own[tensor, name]).block)
            if (tensor, name) not in self._temporaries:
                self._temporaries[tensor, name] = self._block(math.prod(domain(name.extent, shape)))
            return Spot(self._temporaries[tensor, name])
        assert isinstance(name, str)
        if role == "input":
            return self._inputs[i][name]
        store = tensor.slots[name]
        if role == "next":
            block = self._block(1)
            self._next.setdefault(id(store), (block, store.views[0]))  # a later cohort's value goes unused
            return Spot(block)
        return store.views[operand.buffer]

    def _partial(
        self,
        turn: Round,
        part: Part,
        stage: Stage,
        tensor: Tensor,
        operand: Operand,
        kind: str,
        shape: Shape,
        body: Body,
        layout: Layout,
    ) -> Spot:
        node, parts, shard = operand.name, layout.parts[operand] if layout.tiles else 0, tensor.shard
        assert isinstance(node, Node)
        if node.extent == MODEL:
            key = model_key(node)
            total = self.model.get(key) or self.model.setdefault(key, Sum(kind, block=self._block(0)))
            total.shared |= stage.extent != MODEL
            # A value that many cohorts or processes hold alike is counted once.
            is_first = stage.extent != MODEL or self._claimed.setdefault(key, part) is part
            if not is_first or not (stage.extent == MODEL or shard.owner or shard.splits(stage.extent)):
                return Spot(self._block(parts))
            spot = Spot(total.block)
            total.shares.append((-1 if stage.extent == MODEL else tensor.index, parts, spot))
            return spot
        kept = math.prod(domain(node.extent, shape))
        total = Sum(kind, kept, parts, shard.splits(stage.extent, node.extent), self._block(0))
        self._own[tensor, node] = total
        if parts and layout.pattern.steps[body.operands.index(operand)][-1] != 0:  # added to in memory
            turn.fills.append(self._chore(self._compiler.utility("fill", kind), (parts * kept,), Spot(total.block)))
        self._total(turn, total)
        return Spot(total.block)

    def _total(self, turn: Round, total: Sum) -> None:
        # In the order of the tensors: that of the cohorts depends on history, so a load would change the last bit.
        for _, count, spot in sorted(total.shares, key=lambda share: share[0]):
            spot.offset = total.parts * self._word
            total.parts += count
        kind, kept, parts, first = total.kind, total.kept, total.parts, Spot(total.block)
        total.block.size = max(parts, 1) * kept * self._word
        if not parts and kept:
            turn.totals.append(self._chore(self._compiler.utility("fill", kind), (kept,), first))
        elif parts > 1 and kept == 1:
            turn.totals.append(self._chore(self._compiler.utility("total", kind, TENSOR), (parts,), first, first))
        elif parts > 1:
            rest = Spot(total.block, kept * self._word)
            turn.totals.append(
                self._chore(self._compiler.utility("total", kind, along(1)), (parts - 1, kept), rest, first)
            )
        turn.shared += [total] * (total.shared and kept > 0)

    def _chore(self, body: Body, shape: Shape, *places: Source) -> Job:
        """A job of a utility body, from its source, if it has one, to its result."""
        layout = self._lay_out(body, shape, {}, whole=bool(body.sums))
        looped = self._compiler.loops(body, layout.pattern)
        sources = [places[0 if operand.role == "source" else -1] for operand in looped.streams]
        return Job(looped, layout, sources, [layout.fields[key] for key in looped.fields], math.prod(shape))

    def _lay_out(self, body: Body, shape: Shape, strides: dict[Operand, Shape], whole: bool = False) -> Layout:
        key = (body, shape, *strides.values())
        if key not in self._layouts:
            self._layouts[key] = lay_out(body, shape, strides, self._compiler.target, whole)
        return self._layouts[key]

    def _field(self, key: object, tensor: Tensor) -> int:
        assert isinstance(key, tuple)
        shard = tensor.shard
        if key[0] == "noise_key":
            return tensor.noise_key(self._seed)
        if key[0] == "size":
            return math.prod(size for axis, size in enumerate(shard.shape) if varies(key[1], axis))
        return sum(at * stride for at, stride in zip(shard.offset, dense_strides(shard.shape), strict=True))

    def _block(self, words: int) -> Block:
        self.blocks.append(Block(words * self._word))
        return self.blocks[-1]


def _overtaking(queue: list[Stage], free: set[Stage]) -> list[Stage]:
    """The free stages that only read, and load nothing that the queue has yet to make."""
    unmade = {node for stage in queue for node in stage.reductions + stage.temporaries}
    reading = [stage for stage in queue if stage in free and not stage.writes]
    return [stage for stage in reading if not any(stage.loads(node) and node in unmade for node in stage.nodes())]


def _gives(stage: Stage) -> list[Hashable]:
    return [model_key(node) for node in stage.reductions if node.extent == MODEL]


def _needs(stage: Stage) -> set[Hashable]:
    totals = {model_key(node) for node in stage.nodes() if node.op == "reduce" and node.extent == MODEL}
    return totals | {NONFINITE} if stage.writes else totals
