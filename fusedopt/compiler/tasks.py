"""Decides which values of a section go through memory, and so what each pass must compute and load.

Element-wise math and reshapes are fused into the pass that reads them. A value is stored only if a call needs it, if it
is transposed or sliced, or if it is broadcast to a larger shape. Views of a stored value are strides, and the parts of
a concatenation are computed straight into their places.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..language.errors import rule_error
from ..language.extents import ELEMENT, MODEL, STEP, TENSOR, Shape, domain
from ..language.graph import Node
from ..language.shapes import DECOMPOSITIONS, ROUTINES, VIEWS, base_of, is_array, results_of, shape_of
from .buffers import Buffer, Call, Move, Placement, Ref
from .layout import dense_strides
from .plan import Section, is_total
from .products import Routine, find_routines
from .stacks import is_uncut
from .strides import broadcast_to, cuts_of, nest, viewed
from .structure import Structure

ARRAYS = ("param", "grad", "state", "input")


@dataclass(eq=False)
class Task:
    """One output of a pass: `node` for each element of `shape`, which is stored in one of four ways."""

    node: Node | None  # None for a result that only zeroes the gradient
    shape: Shape
    extent: int | None  # if its loop is along these axes of the tensor, and not a loop of its own
    into: Ref | None = None
    reduction: Node | None = None  # with `into`, unless it is a total of the model
    slot: str | None = None  # with none of the three, it is the new parameter
    cuts: set[int] = field(default_factory=set)
    fused: set[Node] = field(default_factory=set)
    loads: dict[tuple[Node, Shape], Ref] = field(default_factory=dict)  # by the shape that it is read in
    is_alone: bool = False  # it counts elements from 0, where other loops count from the start of a part of a stack

    @property
    def needs(self) -> list[Buffer]:
        return [ref.buffer for ref in self.loads.values()]

    @property
    def loop(self) -> Hashable:
        """Tasks can share a pass if this is equal, and their cuts nest."""
        if self.is_alone:
            return self
        return (self.extent,) if self.extent is not None else math.prod(self.shape) or self


class Tasks:
    def __init__(self, section: Section, placement: Placement) -> None:
        self.parameter, self._placement = section.shape, placement
        nodes = section.nodes()
        self._routines = find_routines(nodes, section.roots, section.shape)
        self._structure = Structure(nodes, section.shape, placement.bfloat16)
        self._late: set[Node] = set()  # what a call has gone into
        for node in nodes:
            if node.op == "arange" and placement.wide == "float32" and node.attr > 2**24:
                raise rule_error("a device without float64 counts at most 2**24 values. Count by rows.", node.origin)
            if node.op in ROUTINES or (not is_total(node) and not self._late.isdisjoint(node.args)):
                self._late.add(node)
        self._stored: dict[Hashable, Ref] = {}
        self._labels = Counter[str]()
        self._pending: list[Task] = []
        self.makers: dict[Buffer, list[Task | Call | Move]] = {}  # several only for a concatenation
        self.calls = [call for node in self._routines if (call := self._call(node, self._routines[node]))]
        self.totals = [self._task(node.args[0], reduction=node) for node in section.reductions]
        self.writes = [self._task(node, slot=slot) for slot, node in section.stores.items()]
        if section.result or section.clears:
            self.writes.insert(0, self._new(Task(section.result, section.shape, self._local(ELEMENT))))
        self._finish()

    def shape(self, node: Node) -> Shape:
        return shape_of(node, self.parameter)

    def from_memory(self, write: Task) -> Task:
        """The same write, of a value that an earlier pass has computed."""
        assert write.node
        again = Task(write.node, write.shape, None, slot=write.slot, cuts=self._cuts_of_array(write.shape))
        again.loads[write.node, write.shape] = self._buffer(write.node, write.shape, None)
        self._finish()
        return again

    def _finish(self) -> None:
        while self._pending:
            self._fuse(self._pending.pop(0))

    def _local(self, extent: int) -> int | None:
        return extent if self._placement.local is not None else None

    def _extent(self, node: Node) -> int | None:
        """The tensor's axes along which it is computed, or None for a loop of its own shape.

        Every process computes its part of a sharded tensor's own values. The matrix's owner computes all the others.
        """
        if not is_array(node):
            return TENSOR
        if node.op == "reduce":
            return None if self._extent(node.args[0]) is None else node.extent
        return self._local(node.extent) if node.shape is None and node not in self._routines else None

    def _task(self, node: Node, **output: object) -> Task:
        extent = self._local(node.extent) if output.get("slot") and node.shape is None else self._extent(node)
        return self._new(Task(node, self.shape(node), extent if is_array(node) else TENSOR, **output))  # type: ignore[arg-type]

    def _new(self, task: Task) -> Task:
        if task.extent is None and task.into:
            strides = broadcast_to(task.into.shape, task.into.strides, task.shape)
            task.cuts = cuts_of(task.shape, strides)
        elif task.extent is None and not task.reduction:
            task.cuts = self._cuts_of_array(task.shape)
        if task.into:
            self.makers.setdefault(task.into.buffer, []).append(task)
        self._pending.append(task)
        return task

    def _cuts_of_array(self, shape: Shape) -> set[int]:
        return cuts_of(shape) if self._placement.strided else set()

    def _allocate(self, node: Node, shape: Shape, extent: int | None, transposed: bool = False) -> Ref:
        placement = self._placement
        if extent is not None and placement.local is not None:
            shape = domain(extent, placement.local)
        dtype = placement.compute if node.extent == ELEMENT else placement.wide
        label = _label(node) or {"reduce": "total", "matmul": "product"}.get(node.op, "value")
        self._labels[label] += 1
        label += f"_{self._labels[label]}" * (self._labels[label] > 1)
        strides = dense_strides(shape)
        if transposed:
            *outer, columns, rows = dense_strides((*shape[:-2], shape[-1], shape[-2]))
            strides = (*outer, rows, columns)
        return Ref(Buffer(shape, dtype, label, local=extent is not None), shape, strides)

    def _buffer(self, node: Node, shape: Shape, extent: int | None, transposed: bool = False) -> Ref:
        """A new buffer, which a pass fills with `node`."""
        ref = self._allocate(node, shape, extent, transposed)
        self._new(Task(node, shape, extent, ref, is_alone=self._is_alone(node)))
        return ref

    def _copy(self, node: Node, source: Ref, shape: Shape) -> Ref:
        """`source`, broadcast to `shape`, in C order."""
        if (source, shape) not in self._stored:
            ref = self._stored[source, shape] = self._allocate(node, shape, None)
            source = source._replace(shape=shape, strides=broadcast_to(source.shape, source.strides, shape))
            task = Task(node, shape, None, ref, cuts=cuts_of(shape, source.strides), loads={(node, shape): source})
            self.makers[ref.buffer] = [task]
            return ref
        return self._stored[source, shape]

    def _is_alone(self, node: Node) -> bool:
        return self._placement.stacked is not None and is_uncut(node)

    def _is_computed(self, node: Node) -> bool:
        """Whether a pass can compute it, where others must be loaded."""
        while node.op == "reshape" and self._extent(node.args[0]) is None:
            node = node.args[0]
        return node.op not in ("reduce", "concatenate", *VIEWS) and node not in self._routines

    def _ref(self, node: Node, transposed: bool = False) -> Ref:
        """`node` in memory, where it is computed."""
        if node not in self._stored:
            shape, extent = self.shape(node), self._extent(node)
            if node.op == "reduce":
                extent = None if self._extent(node.args[0]) is None else node.extent
                ref = self._allocate(node, shape, extent)
                self._task(node.args[0], into=ref, reduction=node)
            elif self._is_computed(node):
                ref = self._buffer(node, shape, extent, transposed)
            elif node.op == "concatenate":
                ref, offset = self._allocate(node, shape, None, transposed), 0
                for part in node.args:
                    place = ref._replace(shape=self.shape(part), offset=offset)
                    self._new(Task(part, place.shape, None, place))
                    offset += place.shape[node.attr] * ref.strides[node.attr]
            else:
                source = self._whole(node.args[0])
                found = viewed(node.op, node.attr, source.shape, source.strides)
                if found is None:
                    source, found = self._copy(node.args[0], source, source.shape), (dense_strides(shape), 0)
                ref = Ref(source.buffer, shape, found[0], source.offset + found[1])
            self._stored[node] = ref
        return self._stored[node]

    def _whole(self, node: Node, transposed: bool = False) -> Ref:
        """All of `node` in memory, on the process that owns the matrix."""
        source = self._ref(node, transposed and self._extent(node) is None)
        if self._placement.local is None or not source.buffer.local or not is_array(node):
            return source
        if (node, None) not in self._stored:
            target = self._stored[node, None] = self._allocate(node, self.shape(node), None, transposed)
            self.makers[target.buffer] = [Move(source, target, node.extent)]
        return self._stored[node, None]

    def _part(self, node: Node, extent: int) -> Ref:
        """This process's part of `node` in memory, for a loop along those axes of the tensor."""
        source = self._ref(node)
        if self._placement.local is None or source.buffer.local:
            return source
        extent = extent if is_array(node) else TENSOR
        if (node, extent) not in self._stored:
            shape, target = domain(extent, self.parameter), self._allocate(node, (), extent)
            source = source._replace(shape=shape, strides=broadcast_to(source.shape, source.strides, shape))
            self._stored[node, extent], self.makers[target.buffer] = target, [Move(source, target, extent)]
        return self._stored[node, extent]

    def _operand(self, node: Node) -> Ref:
        """A tall matrix that a call takes transposed is stored so. Then it is batched with wide ones of that shape."""
        shape = self.shape(node)
        swapped = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        if (node.op, node.attr) == ("transpose", swapped) and shape[-2] < shape[-1]:
            self._whole(node.args[0], transposed=True)
        ref = self._whole(node)
        maker = self.makers[ref.buffer][0]
        if min(ref.strides, default=0) < 0 or (isinstance(maker, Task) and maker.reduction):
            ref = self._copy(node, ref, shape)
        return ref

    def _call(self, result: Node, routine: Routine) -> Call | None:
        node = routine.node
        inputs = list(map(self._operand, routine.operands))
        if node.op == "argsort" and self._placement.wide == "float32" and inputs[0].shape[-1] > 2**24:
            raise rule_error("a device without float64 sorts at most 2**24 values. Sort by rows.", node.origin)
        if node.op in DECOMPOSITIONS:
            if (key := (node.op, node.args)) in self._stored:  # each result is a node of its own
                (maker,) = self.makers[self._stored[key].buffer]
                assert isinstance(maker, Call)
                self._stored[result] = maker.outputs[node.attr]
                return None
            outputs = [self._allocate(node, shape, None) for shape in results_of(node.op, inputs[0].shape)]
            self._stored[key] = self._stored[result] = outputs[node.attr]
        else:
            # Rows that are picked from a matrix lie as rows again, so each is one run to copy.
            picks_rows = node.op in ("take", "put") and inputs[0].strides[-2:-1] == (1,) and inputs[0].strides[-1] > 1
            outputs = [self._allocate(result, self.shape(result), None, transposed=picks_rows)]
            self._stored[result] = outputs[0]
        call = Call(node, inputs, outputs, routine.alpha, routine.beta)
        self.makers |= {ref.buffer: [call] for ref in outputs}
        if len(inputs) > 1:
            _line_up(call)
        if node.op == "matmul":
            (a, b, *_), known = routine.operands, self._structure
            call.symmetric, call.triangles = result in known.symmetric, (known.triangles.get(a), known.triangles.get(b))
            if inputs[0] == inputs[1] and a in known.symmetric:
                inputs[1] = _transposed(inputs[0])  # which is how a library tells
        return call

    def _fuse(self, task: Task) -> None:
        """Find what the task computes, and what it loads."""
        pending = [(task.node, task.shape)] if task.node else []
        while pending:
            node, shape = pending.pop()
            shape = shape if is_array(node) else ()
            if node.extent in (STEP, MODEL) or (node, shape) in task.loads:
                continue
            if not self._is_fused(task, node, shape):
                task.loads[node, shape] = self._load(task, node, shape)
            elif node not in task.fused:
                task.fused.add(node)
                pending += [(arg, self.reading_shape(node, arg)) for arg in node.args]

    def reading_shape(self, reader: Node, arg: Node) -> Shape:
        return self.shape(arg if reader.op == "reshape" or not is_array(arg) else reader)

    def _is_fused(self, task: Task, node: Node, shape: Shape) -> bool:
        if not is_array(node):
            return node.op != "reduce"
        own = task.into is not None and self._stored.get(node) is task.into
        if not self._is_computed(node) or (node in self._late and node in self._stored and not own):
            return False
        if self._is_alone(node):
            return task.is_alone
        if task.extent is not None or self._extent(node) is not None:
            return self._extent(node) == task.extent
        if math.prod(self.shape(node)) != math.prod(shape) or math.prod(shape) != math.prod(task.shape):
            return False
        cuts = self._cuts_of_array(self.shape(node)) if node.op in ARRAYS else set()
        if fits := nest(task.cuts | cuts):
            task.cuts |= cuts
        return fits

    def _load(self, task: Task, node: Node, shape: Shape) -> Ref:
        if task.extent is not None:
            return self._part(node, task.extent if shape else TENSOR)
        ref = self._whole(node)
        if math.prod(shape) != math.prod(task.shape) or not is_array(node):  # one value for the whole loop
            return ref._replace(shape=task.shape, strides=(0,) * len(task.shape))
        strides = broadcast_to(ref.shape, ref.strides, shape)
        if not nest(task.cuts | cuts_of(shape, strides)):
            return self._copy(node, ref, shape)
        task.cuts |= cuts_of(shape, strides)
        return ref._replace(shape=shape, strides=strides)


def _label(node: Node) -> str | None:
    """The user's name for it, or for what it is a view of."""
    return node.label or base_of(node).label or (node.op if node.op in ROUTINES[1:] else None)


def _line_up(call: Call) -> None:
    """Give a call's inputs the batch axes of its result."""
    out = call.outputs[0]
    for i, ref in enumerate(call.inputs):
        own = 1 if call.op in ("take", "put") else 2
        shape = out.shape[:-own] + ref.shape[-own:]
        call.inputs[i] = ref._replace(shape=shape, strides=broadcast_to(ref.shape, ref.strides, shape))


def _transposed(ref: Ref) -> Ref:
    return ref._replace(shape=(*ref.shape[:-2], *ref.shape[:-3:-1]), strides=(*ref.strides[:-2], *ref.strides[:-3:-1]))
