"""Hyperparameters that are arrays, and how their values are laid along the parameter's axes.

An array of another shape than the parameter's enters the graph with that `shape`, and so does element-wise math on it.
Where such a value meets one that has the parameter's axes, it is recorded again as a value that varies along some of
those axes. So a rule that only broadcasts its arrays stays element-wise, and needs none of the planning for matrices.
"""

from collections.abc import Iterable

from . import extents
from .errors import origin_of, user_frame
from .extents import ELEMENT, Shape
from .graph import Graph, Node, live
from .shapes import SUMMED, broadcast, is_array, long_axes, shape_of

Axes = tuple[int, ...]  # for each axis of a value that is not of length 1, the parameter's axis that it lies along


class Inputs:
    """The arrays of one trace, and the values made from them that have not met the parameter's axes yet."""

    def __init__(self, graph: Graph, parameter: Shape) -> None:
        self._graph, self._parameter = graph, parameter
        self.shapes: dict[str, Shape | None] = {}  # by name; None for the parameter's own
        self.movable: set[Node] = set()  # those that `aligned` can record again
        self.copies: dict[tuple[Node, Axes], Node | None] = {}

    def leaf(self, name: str, dtype: str, shape: Shape | None, label: str) -> Node:
        self.shapes[name] = shape
        node = self._leaf(name, dtype, None, ELEMENT if shape is None else SUMMED, label)
        if shape is not None:
            node.shape = shape
            self.movable.add(node)
        return node

    def can_move(self, op: str, args: tuple[Node, ...], shape: Shape) -> bool:
        """Whether `aligned` could record the result of this element-wise op or reshape again."""
        if op != "reshape":
            return all(arg in self.movable or not is_array(arg) for arg in args)
        (x,) = args
        old = shape_of(x, self._parameter)
        if [n for n in old if n != 1] != [n for n in shape if n != 1]:
            return False
        return x in self.movable or (x.shape is None and all(map(_needs_only_inputs, live([x]))))

    def aligned(self, node: Node) -> Node:
        """The same values without a shape of their own, if they broadcast to the parameter's. Otherwise `node`."""
        parameter = self._parameter
        if node not in self.movable or node.shape is None or broadcast(node.shape, parameter) != parameter:
            return node
        missing = len(parameter) - len(node.shape)
        return self._along(node, tuple(axis + missing for axis in long_axes(node.shape))) or node

    def refuse_misfits(self, tensor: str, problem: str, nodes: Iterable[Node]) -> None:
        """Raise if these values, whose shapes do not fit, are made from arrays that have shapes of their own."""
        leaves = (node for node in live(node for node in nodes if node.shape is not None) if node.op == "input")
        if shapes := {leaf.attr: shape for leaf in leaves if (shape := self.shapes[leaf.attr]) is not None}:
            arrays = " and ".join(f'{name} for "{tensor}" has shape {shape}' for name, shape in shapes.items())
            raise ValueError(
                f"{arrays} but the parameter has {self._parameter}. At {origin_of(user_frame())}, {problem}. Give a "
                "number, an array whose lengths are equal to those or 1 from the last axis back, or a dict with one "
                "for each parameter. Nothing was updated."
            )

    def _along(self, node: Node, axes: Axes) -> Node | None:
        if not is_array(node):
            return node
        if node.shape is None:  # it has the parameter's axes already, and cannot trade them for others
            return node if long_axes(shape_of(node, self._parameter)) == axes else None
        if (node, axes) not in self.copies:
            self.copies[node, axes] = self._copy(node, node.shape, axes)
        return self.copies[node, axes]

    def _copy(self, node: Node, shape: Shape, axes: Axes) -> Node | None:
        rank = len(self._parameter)
        if node.op == "input":
            return self._leaf(node.attr, node.dtype, axes, extents.canonical(extents.along(*axes), rank), node.label)
        if node.op == "reshape":
            return self._along(node.args[0], axes)
        places = {axis - len(shape): place for axis, place in zip(long_axes(shape), axes, strict=True)}
        args = []
        for arg in node.args:
            own = shape_of(arg, self._parameter)
            if (copy := self._along(arg, tuple(places[axis - len(own)] for axis in long_axes(own)))) is None:
                return None
            args.append(copy)
        self._graph.origin = node.origin
        made = self._graph.add(node.op, tuple(args), node.dtype)
        made.extent = extents.canonical(made.extent, rank)
        return made

    def _leaf(self, name: str, dtype: str, axes: Axes | None, extent: int, label: str | None) -> Node:
        node = self._graph.add("input", (), dtype, (name, axes), extent)  # one for each way in which it is laid out
        node.attr, node.label, node.origin = name, label, None
        return node


def _needs_only_inputs(node: Node) -> bool:
    return node.shape is None and (bool(node.args) or node.op == "input" or not is_array(node))
