"""What a loop does to one element, in primitives, before anything is known of where the elements lie.

Beside the primitives, a body's graph has these ops:

    read        `attr` is (operand, offset): the operand's element, or the one `offset` places after it
    field       `attr` names a whole number that the runtime gives for each tensor
    position    uint32: the low (`attr` 0) or high (`attr` 1) half of the element's index in the whole tensor
    active      false in the lanes past the end
    fold(x)     the sum of `x` over the repeats of a sparse row
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..language.extents import ELEMENT
from ..language.graph import Graph, Node, live
from ..language.values import Value, constant, leaf
from .kernel import IDENTITY


class Operand(NamedTuple):
    """An array that a loop reads or writes. The runtime finds it by `role` and `name`."""

    role: str
    name: Hashable
    dtype: str  # as stored
    extent: int
    label: str
    buffer: int = 0  # which of a slot's buffers it is
    per: int = 1  # how many values share one of its elements
    blockwise: bool = False  # it lies in C order, and is written in whole blocks


POSITION = Operand("position", None, "int64", ELEMENT, "index")  # has strides like an array, but no memory


@dataclass(eq=False)
class Body:
    name: str
    extent: int
    compute: str  # the dtype that sets the number of lanes
    sparse: bool = False  # the first axis runs over the listed rows only
    notes: tuple[str, ...] = ()
    graph: Graph = field(default_factory=Graph)
    writes: dict[Operand, Node] = field(default_factory=dict)
    sums: dict[Operand, tuple[str, Node]] = field(default_factory=dict)  # "add" or "max", and of what
    conditions: dict[Operand, list[Node]] = field(default_factory=dict)  # a write changes bits only where all hold
    kept: list[Node] = field(default_factory=list)  # needed for their loops alone
    kernels: dict[Any, Any] = field(default_factory=dict)  # those made from it so far, by pattern
    nodes: list[Node] = field(init=False)
    reads: list[Operand] = field(init=False)
    operands: list[Operand] = field(init=False)

    def read(self, operand: Operand, offset: int = 0) -> Value:
        return leaf(self.graph, "read", operand.dtype, (operand, offset))

    def finish(self) -> "Body":
        conditions = [node for own in self.conditions.values() for node in own]
        self.nodes = live([*self.writes.values(), *(node for _, node in self.sums.values()), *self.kept, *conditions])
        self.reads = list(dict.fromkeys(node.attr[0] for node in self.nodes if node.op == "read"))
        self.reads += [POSITION] * any(node.op == "position" for node in self.nodes)
        self.operands = list(dict.fromkeys([*self.reads, *self.writes, *self.sums]))
        return self

    @property
    def blocks(self) -> list[Operand]:
        """The codes of the block-wise state that it touches."""
        return [operand for operand in self.operands if operand.blockwise and not operand.buffer]

    @functools.cached_property
    def guard(self) -> Node | None:
        """A condition without which it has nothing to do."""
        each = [self.conditions.get(operand, []) for operand in (*self.writes, *self.sums)]
        return next((node for own in each[:1] for node in own if all(node in other for other in each)), None)

    @functools.cached_property
    def work(self) -> int:
        """How many of its nodes vary by element."""
        varying: set[Node] = set()
        for node in self.nodes:
            is_source = node.op == "position" or (node.op == "read" and node.attr[0].extent == ELEMENT)
            if is_source or not varying.isdisjoint(node.args):
                varying.add(node)
        return len(varying)

    @property
    def bytes_per_value(self) -> float:
        """Read plus written, for each value of its own extent."""
        moved = (o for o in [*self.reads, *self.writes] if o.extent == self.extent and o != POSITION)
        return sum(np.dtype(o.dtype).itemsize / o.per for o in moved)


def utility(job: str, kind: str, wide: str, target: int = ELEMENT) -> Body:
    """A loop over scratch memory: "fill" with the identity of `kind`, "copy" to state, or "total" into `target`."""
    body = Body(job if job == "copy" else f"{job}_{kind}", ELEMENT, wide, notes=("bookkeeping between passes",))
    source = Operand("source", None, wide, ELEMENT, "parts")
    result = Operand("state" if job == "copy" else "result", None, wide, target, "result")
    if job == "total":
        body.sums[result] = kind, body.read(source).node
    else:
        body.writes[result] = (body.read(source) if job == "copy" else constant(body.graph, IDENTITY[kind], wide)).node
    return body.finish()
