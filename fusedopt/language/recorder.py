"""The graph of the rule that is being traced, with the values of its step-wide nodes."""

import math
import numbers
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from types import FrameType
from typing import Any

import numpy as np

from . import extents
from .errors import Origin, origin_of, rule_error, user_frame
from .extents import ELEMENT, MODEL, STEP, TENSOR, Shape
from .graph import Graph, Node, live
from .inputs import Inputs
from .ops import LOGICAL, OPS
from .shapes import SUMMED, broadcast, is_array, shape_of

MAX_OPERATIONS = 5_000

ACTIVE: ContextVar["Recorder | None"] = ContextVar("fusedopt_recorder", default=None)


class Reads(IntEnum):
    """How much of the tensor's shape a trace depends on."""

    NOTHING = 0
    NDIM = 1
    SHAPE = 2

    def of(self, shape: Shape) -> object:
        return (None, len(shape), shape)[self]


class Undecided(BaseException):
    """An `if` on a hyperparameter that varies within a step. It may yet prove to be a range check."""


class Recorder:
    def __init__(self, name: str, shape: Shape, eps: float, assumed: list[bool]) -> None:
        self.name = name
        self.shape = shape
        self.eps = eps
        self.graph = Graph(MAX_OPERATIONS)
        self.inputs = Inputs(self.graph, shape)
        self.values: dict[Node, Any] = {}
        self.guards: dict[Node, bool] = {}
        self.contrary: tuple[int, ...] = ()  # the numbers of the guards to take the wrong way
        self.reads = Reads.NOTHING
        self.frames: dict[FrameType, None] = {}
        self.scope = ""  # the rule or wrapper that is running
        self.subspace: Shape | None = None  # the shape that it runs in, if that is not the parameter's
        self.uses: Counter[object] = Counter()
        self.shared: list[Node] = []  # the reductions across the model
        self.varying_hypers: set[Node] = set()
        self.first_shaped: Origin | None = None
        self.just_assumed = False
        self._assumed = list(assumed)
        self._decisions = 0

    def add(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: str,
        attr: Any = None,
        extent: int | None = None,
        shape: Shape | None = None,
    ) -> Node:
        frame = user_frame()
        self.frames[frame] = None
        self.graph.origin = origin_of(frame)
        self.just_assumed = False
        node = self.graph.add(op, args, dtype, attr, extent)
        if shape is None:
            node.extent = extents.canonical(node.extent, len(self.shape))
        else:
            node.shape = shape
            if (op in OPS or op == "reshape") and self.inputs.can_move(op, args, shape):
                self.read(Reads.SHAPE)
                self.inputs.movable.add(node)
            else:
                self.use_shapes()
        return node

    def aligned(self, node: Node) -> Node:
        """A value made from arrays of hyperparameters, along the parameter's axes if it broadcasts to them."""
        if node not in self.inputs.movable:
            return node
        self.read(Reads.SHAPE)
        aligned = self.inputs.aligned(node)
        copies = self.inputs.copies.items()
        self.varying_hypers.update([copy for (given, _), copy in copies if copy and given in self.varying_hypers])
        return aligned

    def refuse_misfit_inputs(self, problem: str, nodes: tuple[Node, ...]) -> None:
        """Shapes that do not fit are the fault of the caller's arrays, and not of the rule, if any went into them."""
        self.just_assumed = False
        self.inputs.refuse_misfits(self.name, problem, nodes)

    def use_shapes(self) -> None:
        self.read(Reads.SHAPE)
        self.first_shaped = self.first_shaped or origin_of(user_frame())

    @contextmanager
    def within(self, subspace: Shape | None) -> Iterator[None]:
        """For rules that run in that shape."""
        before, self.subspace = self.subspace, subspace
        try:
            yield
        finally:
            self.subspace = before

    def for_each_weight(self, node: Node, what: str = "the parameter") -> Node:
        """`node` in the shape of the running rule's `p`."""
        return self.spread(self.number(node), ELEMENT, self.subspace, what)

    def leaf(self, op: str, attr: Any, extent: int, label: str | None, value: Any = None, dtype: str = "float") -> Node:
        node = self.graph.add(op, (), dtype, attr, extent)
        node.label, node.origin = label, None
        if extent == STEP:
            self.values[node] = value
        return node

    def constant(self, value: object) -> Node:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        if isinstance(value, bool | np.bool_):
            return self.leaf("const", bool(value), STEP, None, bool(value), "bool")
        if isinstance(value, numbers.Real):
            return self.leaf("const", float(value), STEP, None, float(value))
        if isinstance(value, np.ndarray) and _is_scaled_identity(value):  # np.eye cannot know that it is in a rule
            return self.apply("where", self.eye(len(value)), self.constant(value[0, 0]), self.constant(0.0))
        if isinstance(value, np.ndarray) and _is_range(value):  # nor can np.arange
            places = self.apply("add", self.arange(value.size), self.constant(value.flat[0]))
            return places if value.ndim == 1 else self.view("reshape", places, value.shape, value.shape)
        advice = "Pass an array as a hyperparameter." if isinstance(value, np.ndarray) else "Use a number."
        raise rule_error(f"a rule cannot compute with a value of type {type(value).__name__}. {advice}")

    def number(self, node: Node) -> Node:
        """A condition counts as 1 or 0."""
        if node.dtype == "index":
            raise rule_error("indices from fo.argsort are only for fo.take and fo.put. They can be sliced, no more.")
        return node if node.dtype == "float" else self.apply("where", node, self.constant(1.0), self.constant(0.0))

    def condition(self, node: Node) -> Node:
        return node if node.dtype == "bool" else self.apply("ne", node, self.constant(0.0))

    def apply(self, op: str, *args: Node) -> Node:
        if op in LOGICAL:
            if any(arg.dtype != "bool" for arg in args):
                raise rule_error("& | ^ ~ work on conditions. Put each comparison in brackets: (a > 0) & (b > 0).")
        elif op == "where":
            condition, a, b = self.condition(args[0]), *args[1:]
            if a.dtype == b.dtype == "bool":
                otherwise = self.apply("and", self.apply("not", condition), b)
                return self.apply("or", self.apply("and", condition, a), otherwise)
            args = (condition, self.number(a), self.number(b))
        else:
            args = tuple(map(self.number, args))
        if self.inputs.movable and any(arg.shape is None and is_array(arg) for arg in args):
            aligned = tuple(map(self.aligned, args))
            args = aligned if all(arg.shape is None for arg in aligned) else args
        node = self.add(op, args, "bool" if OPS[op].gives_condition else "float", None, *self._broadcast(args))
        if node.extent == STEP:
            self.values[node] = OPS[op].on_host(*(self.values[arg] for arg in args))
        return node

    def _broadcast(self, args: tuple[Node, ...]) -> tuple[int | None, Shape | None]:
        """The extent and the shape of an element-wise result, where an operand has a shape of its own."""
        if all(arg.shape is None for arg in args):
            return None, None
        shapes = [self.shape_of(arg) for arg in args]
        shape = broadcast(*shapes)
        if shape is None:
            problem = f"values of shapes {' and '.join(str(own) for own in shapes if own)} do not broadcast"
            self.refuse_misfit_inputs(problem, args)
            raise rule_error(
                f"{problem}. Lengths must be equal or 1, from the last axis back: reshape one, or add an axis with "
                "x[:, None]."
            )
        if shape == self.shape and any(arg.shape is None and arg.extent == ELEMENT for arg in args):
            return ELEMENT, None
        return SUMMED if shape in shapes and all(arg.extent != ELEMENT for arg in args) else ELEMENT, shape

    def integer(self, node: Node, whole: bool) -> int:
        """A branch on the value of a hyperparameter. Unless it must be `whole`, the value is rounded towards zero."""
        node = self.number(node)
        if node.extent != STEP or any(source.op == "count" for source in live([node])):
            raise rule_error(
                "int(), round(), range() and indexing need a plain integer or a hyperparameter, but this value changes "
                "by itself. Write fo.floor(x) to round, `if x == 3:` to choose, or fo.take to reorder."
            )
        value = self.values[node]
        if not math.isfinite(value) or (whole and value != int(value)):
            raise rule_error(f"{node.label or 'this value'} is used as an integer, but is {value}.")
        if not whole:
            node = self.apply("copysign", self.apply("floor", self.apply("abs", node)), node)
        self.decide(self.apply("eq", node, self.constant(int(value))))
        return int(value)

    def decide(self, node: Node) -> bool:
        """Take a branch. The trace then holds only for steps that branch the same way."""
        node = self.condition(node)
        self._decisions += 1
        if self._decisions > MAX_OPERATIONS:
            raise rule_error(f"the rule branches more than {MAX_OPERATIONS:,} times. Does this loop end?")
        if node.extent == STEP:
            self.just_assumed = len(self.guards) in self.contrary and node not in self.guards
            return self.guards.setdefault(node, bool(self.values[node]) != self.just_assumed)
        error = rule_error(
            f"`if`, `and`, `or`, `min` and `max` need one answer for the whole step, but this value is known only "
            f"inside the kernel (one for each {self.describe(node.extent)}). Write fo.where(condition, a, b), "
            "`&`, `|`, fo.minimum or fo.maximum."
        )
        sources = live([node], self.varying_hypers.__contains__)
        if not all(n.args or n.extent == STEP or n in self.varying_hypers for n in sources):
            raise error
        if not self._assumed:
            raise Undecided(error)
        self.just_assumed = True
        return self._assumed.pop(0)

    def read(self, level: Reads) -> Shape:
        self.reads = max(self.reads, level)
        return self.shape

    def describe(self, extent: int) -> str:
        return extents.describe(extent, len(self.shape))

    def shape_of(self, node: Node) -> Shape:
        return shape_of(node, self.read(Reads.SHAPE))

    def own_shape(self, node: Node, reads: Reads = Reads.SHAPE) -> Shape:
        """As `shape_of`, but a reduction of a whole tensor has the axes of its operand.

        A caller that only counts the axes says so with `reads`, and the trace then holds for other lengths.
        """
        if node.extent in (STEP, MODEL):
            return ()
        parameter = self.read(reads)
        if node.extent != TENSOR:
            return shape_of(node, parameter)
        sources = live([node], lambda source: source.op in ("reduce", "spread"))
        operands = [source.args[0] for source in sources if source.op == "reduce" and source.extent == TENSOR]
        return (1,) * max((len(shape_of(operand, parameter)) for operand in operands), default=0)

    def shaped(self, node: Node) -> Node:
        """`node` as an array, which a view can be taken of."""
        if is_array(node):
            return node
        shape = self.own_shape(node)
        return self.add("spread", (node,), node.dtype, (SUMMED, shape), SUMMED, shape)

    def view(self, op: str, node: Node, attr: Any, shape: Shape) -> Node:
        return self.add(op, (node,), node.dtype, attr, ELEMENT if node.extent == ELEMENT else SUMMED, shape)

    def arange(self, n: int) -> Node:
        """In the precision of sums, which holds whole numbers past 2**24."""
        if n > 2**32:
            raise rule_error(f"fo.arange, fo.eye, fo.triu and fo.tril count to at most 2**32, not to {n:,}.")
        return self.add("arange", (), "float", n, SUMMED, (n,))

    def eye(self, n: int) -> Node:
        places = self.arange(n)
        node = self.number(self.apply("eq", self.view("reshape", places, (n, 1), (n, 1)), places))
        node.label = node.label or "eye"
        return node

    def spread(self, node: Node, extent: int, shape: Shape | None = None, what: str = "the parameter") -> Node:
        """`node` for each value of `extent`, or of `shape`, so that a sum over it counts them all."""
        if shape is None and (aligned := self.aligned(node)).shape is None and extents.within(aligned.extent, extent):
            node = aligned
        if node.shape == shape and node.extent == extent and node not in self.inputs.movable:
            return node
        if node.shape is None and shape is None:
            return self.add("spread", (node,), "float", extent, extent)
        given = self.shape_of(node)
        wanted = extents.stored_shape(extent, self.shape) if shape is None else shape
        extra = max(len(given) - len(wanted), 0)  # as in an assignment in NumPy, leading axes of length 1 may go
        if broadcast(given, wanted) != (1,) * extra + wanted:
            origin = node.origin if what == "the new p" else None  # the rule has returned
            advice = f" Reshape it, or declare s.init({what[2:]}=0.0, shape={given})." * what.startswith("s.")
            problem = f"{what} has shape {wanted}, but is given a value of shape {given}"
            self.refuse_misfit_inputs(problem, (node,))
            raise rule_error(f"{problem}.{advice}", origin)
        if extra:
            node = self.view("reshape", node, given[extra:], given[extra:])
        return self.add("spread", (node,), "float", extent if shape is None else (extent, shape), extent, shape)

    def occurrence(self, what: object) -> tuple[str, object, int]:
        """Names the nth use of something in this rule, alike in every trace that gets there."""
        self.uses[self.scope, what] += 1
        return self.scope, what, self.uses[self.scope, what]

    def draw(self, distribution: str, shape: Shape | None) -> tuple[object, ...]:
        """Names a stream of noise."""
        return self.occurrence(distribution) if shape is None else (*self.occurrence(distribution), shape)


def _is_scaled_identity(array: np.ndarray) -> bool:
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1] > 0 and array.dtype.kind in "fiu"
    return is_square and bool(array[0, 0]) and np.array_equal(array, array[0, 0] * np.eye(len(array)))


def _is_range(array: np.ndarray) -> bool:
    """Whether it counts up by 1 from a whole number."""
    is_whole = array.size > 0 and array.dtype.kind in "fiu" and float(array.flat[0]).is_integer()
    return is_whole and np.array_equal(array.reshape(-1), float(array.flat[0]) + np.arange(array.size))
