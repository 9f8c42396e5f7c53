"""What a section of a rule over matrices is carried out by: passes, calls, and the buffers between them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..formats import FLOATS
from ..language.extents import ELEMENT, Shape
from ..language.graph import Node
from .plan import Stage, is_total

_ITEMSIZES = {name: np.dtype(format.stored).itemsize for name, format in FLOATS.items()}


class Placement(NamedTuple):
    """What a section's plan depends on of the tensor, beside its shape."""

    compute: str  # the dtype of the elements' math
    wide: str  # and that of sums
    bfloat16: bool  # whether the back end's products are faster in it
    strided: bool  # whether any of the tensor's arrays is not one run in C order
    local: Shape | None  # for a sharded tensor, the shape of this process's part
    is_home: bool  # whether this process works on the whole matrix
    stacked: int | None = None  # for a part of a stack that is stepped where it lies, how many matrices it has


@dataclass(eq=False)
class Buffer:
    """A value in scratch memory."""

    shape: Shape
    dtype: str
    label: str
    local: bool = False  # it has the parameter's axes, and of a sharded one only this process's part
    total: Node | None = None  # the reduction that leaves it, in memory of its own
    batched: bool = False  # a call uses it, so those of all the tensors in a batch lie side by side
    offset: int = 0  # in bytes, among the tensor's buffers that are batched or among those that are not

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Ref(NamedTuple):
    """A view of a buffer, in elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0


class Access(NamedTuple):
    """How a pass reaches a buffer. It is the `attr` of a "load" node, and the name of the operand."""

    buffer: Buffer
    extent: int
    strides: Shape | None  # along the pass's axes; None for C order
    offset: int


@dataclass(eq=False)
class Pass(Stage):
    """A stage whose nodes have been rewritten for its own loop, so that each array has a value for each turn of it."""

    shape: Shape | None = None  # of the loop; None for the tensor's
    compute: str = "float32"
    is_cut: bool = False  # whether its own loop runs over a part of a stack, and other processes run the rest
    buffers: dict[Access, Node] = field(default_factory=dict)  # what it leaves in scratch memory

    @property
    def roots(self) -> list[Node]:
        return [*super().roots, *self.buffers.values()]

    def loads(self, node: Node) -> bool:
        return is_total(node)

    @property
    def touched(self) -> list[Buffer]:
        return [access.buffer for access in (*self.buffers, *(n.attr for n in self.nodes() if n.op == "load"))]


class Factor(NamedTuple):
    """A product of step-wide values."""

    sign: int = 1
    times: tuple[Node, ...] = ()

    def by(self, other: "Factor") -> "Factor":
        return Factor(self.sign * other.sign, self.times + other.times)


@dataclass(eq=False)
class Call:
    """One of the back end's matrix routines. A product is `alpha * inputs[0] @ inputs[1] + beta * inputs[2]`."""

    node: Node  # the routine in the trace
    inputs: list[Ref]
    outputs: list[Ref]
    alpha: Factor
    beta: Factor
    symmetric: bool = False  # whether the result is
    triangles: tuple[str | None, str | None] = (None, None)  # "upper" or "lower" for a factor that is triangular

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def precision(self) -> str | None:
        return self.node.attr if self.op == "matmul" else None

    @property
    def options(self) -> dict[str, object]:
        """What a routine other than a product takes beside its views."""
        return {"lower": self.node.attr} if self.op == "solve_triangular" else {}

    @property
    def touched(self) -> list[Buffer]:
        return [ref.buffer for ref in (*self.inputs, *self.outputs)]


@dataclass(eq=False)
class Move:
    """Takes a value of a sharded tensor from all processes to the one that owns the matrix, or back."""

    source: Ref
    target: Ref
    extent: int = ELEMENT  # the parameter's axes that it varies along: it is split along those alone

    @property
    def gathers(self) -> bool:
        return self.source.buffer.local

    @property
    def touched(self) -> list[Buffer]:
        return [self.source.buffer, self.target.buffer]


@dataclass(eq=False)
class Phase:
    """Passes and moves, in order, and then a call. A section's last phase has none."""

    before: list[Pass | Move] = field(default_factory=list)
    call: Call | None = None
