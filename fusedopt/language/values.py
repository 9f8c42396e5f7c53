"""Typed values over the primitives: what derived ops, storage formats and addresses are written in."""

from collections.abc import Callable
from typing import Any, Union

import numpy as np

from .graph import Graph, Node

Operand = Union["Value", float]

UNSIGNED = {"float32": "uint32", "float64": "uint64"}


def _binary(op: str, swapped: bool = False, dtype: str | None = None) -> Callable[["Value", Operand], "Value"]:
    def method(a: "Value", b: Operand) -> "Value":
        other = a.like(b)
        return a.apply(op, *((other, a) if swapped else (a, other)), dtype=dtype)

    return method


class Value:
    """A node whose dtype is one of NumPy's names. Operands have equal dtypes; a Python number takes the other's.

    Integers wrap, `>>` shifts in zeros, and `//` is for integers that are not negative.
    """

    __slots__ = ("graph", "node")

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph = graph
        self.node = node

    @property
    def dtype(self) -> str:
        return self.node.dtype

    def apply(self, op: str, *operands: "Value", dtype: str | None = None, attr: Any = None) -> "Value":
        return Value(self.graph, self.graph.add(op, tuple(v.node for v in operands), dtype or self.dtype, attr))

    def like(self, other: Operand) -> "Value":
        if not isinstance(other, Value):
            return constant(self.graph, other, self.dtype)
        if other.dtype != self.dtype:
            raise TypeError(f"operands of {self.dtype} and {other.dtype} need a conversion")
        return other

    def named(self, label: str | None) -> "Value":
        self.node.label = self.node.label or label
        return self

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__ = _binary("div")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
    __lt__, __gt__ = _binary("lt", dtype="bool"), _binary("lt", True, "bool")
    __le__, __ge__ = _binary("le", dtype="bool"), _binary("le", True, "bool")
    eq, ne = _binary("eq", dtype="bool"), _binary("ne", dtype="bool")
    rem = _binary("rem")  # C's fmod for floats

    def __neg__(self) -> "Value":
        return self.apply("neg", self)

    def __abs__(self) -> "Value":
        return self.apply("abs", self)

    def __invert__(self) -> "Value":
        return self.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use select")

    def sqrt(self) -> "Value":
        return self.apply("sqrt", self)

    def to(self, dtype: str) -> "Value":
        """The same number in another type. Floats become integers only by their bits."""
        return self if dtype == self.dtype else self.apply("convert", self, dtype=dtype)

    def view(self, dtype: str) -> "Value":
        """The same bits in another type."""
        return self if dtype == self.dtype else self.apply("bitcast", self, dtype=dtype)

    def block_max(self) -> "Value":
        """The largest uint32 in each block of lanes. Math on it is done once a block."""
        return self.apply("block_max", self)

    @property
    def bits(self) -> "Value":
        return self.view(UNSIGNED[self.dtype])


def constant(graph: Graph, number: float, dtype: str) -> Value:
    with np.errstate(over="ignore"):
        return Value(graph, graph.add("const", (), dtype, np.dtype(dtype).type(number).item()))


def leaf(graph: Graph, op: str, dtype: str, attr: Any = None, extent: int = 0) -> Value:
    return Value(graph, graph.add(op, (), dtype, attr, extent))


def select(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, else `b`. They have 32 or 64 bits, and one at least is a `Value`."""
    typed = a if isinstance(a, Value) else b
    assert isinstance(typed, Value)
    return typed.apply("select", condition, typed.like(a), typed.like(b))


def smaller(a: Value, b: Operand) -> Value:
    """`b` if either is NaN."""
    return select(a < b, a, b)


def larger(a: Value, b: Operand) -> Value:
    """`b` if either is NaN."""
    return select(a > b, a, b)
