"""Evaluates a graph with whole arrays, in any library: NumPy for the float64 reference, torch for its back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .extents import Shape, domain, varies
from .graph import Node
from .shapes import ROUTINES, VIEWS, is_array


class Namespace(ABC):
    """The language's operations in one library. A `batch` is a leading axis of tensors of one shape."""

    xp: Any  # the library, for `broadcast_to` and `concatenate`
    elementwise: Mapping[str, Callable[..., Any]]
    views: Mapping[str, Callable[[Any, Any], Any]]

    @abstractmethod
    def reduce(self, kind: str, terms: Any, axes: tuple[int, ...]) -> Any:
        """The "max" along those axes, or else the sum. The axes are kept."""

    @abstractmethod
    def routine(self, node: Node, *operands: Any) -> Any: ...

    def apply(self, node: Node, operands: Sequence[Any], parameter: Shape, batch: Shape = ()) -> Any:
        """The value of a node that has operands. It broadcasts to the shape that `axes_in` gives."""
        if node.shape is not None:
            operands = [lined_up(node, *pair) for pair in zip(node.args, operands, strict=True)]
        if node.op in self.elementwise:
            return self.elementwise[node.op](*operands)
        if node.op == "reduce":
            terms = self.xp.broadcast_to(operands[0], batch + axes_in(node.args[0], parameter))
            axes = tuple(axis + len(batch) for axis in axes_of(node, parameter))
            total = self.reduce(node.attr[0], terms * terms if node.attr[0] == "squares" else terms, axes)
            return total.reshape(batch + axes_in(node, parameter))
        if node.op == "spread":
            return self.xp.broadcast_to(operands[0], batch + axes_in(node, parameter))
        if node.op in VIEWS:
            return self.views[node.op](operands[0], node.attr)
        return self.routine(node, *operands) if node.op in ROUTINES else self.xp.concatenate(operands, node.attr)


def axes_in(node: Node, parameter: Shape) -> Shape:
    """The shape in which a value is held: its own, or else one with all the axes of the parameter."""
    return domain(node.extent, parameter) if node.shape is None else node.shape


def lined_up(node: Node, arg: Node, values: Any) -> Any:
    """One value for the whole tensor adds no axes to a value with a shape of its own."""
    return values if node.shape is None or is_array(arg) else values.reshape(())


def axes_of(reduction: Node, parameter: Shape) -> tuple[int, ...]:
    """Those of its operand that it reduces."""
    if reduction.shape is not None:
        return tuple(axis for axis, length in enumerate(reduction.shape) if length == 1)
    axes = range(len(axes_in(reduction.args[0], parameter)))
    return tuple(axis for axis in axes if not varies(reduction.extent, axis))
