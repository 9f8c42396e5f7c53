"""Lets each shard compute what depends only on its elements' indices, as the mask of `triu` does."""

from typing import Any

from ..language.extents import ELEMENT, STEP, along
from ..language.graph import Node
from ..language.ops import OPS
from ..language.shapes import long_axes
from .plan import Section
from .rewriting import rewritten

Axes = tuple[int, ...] | None  # the parameter's axis for each of a value's axes longer than 1. None leaves it as it is


def with_local_indices(section: Section) -> Section:
    """The section, in which such values have the parameter's axes wherever a shard's own math reads them.

    An `arange` without a shape is each element's index along the one axis of its extent.
    """
    counted: set[Node] = set()
    for node in section.nodes():
        is_plain = node.op in (*OPS, "spread", "transpose") or (
            node.op == "reshape" and _lengths(node) == _lengths(node.args[0])
        )
        is_of_counts = is_plain and all(arg in counted or arg.extent == STEP for arg in node.args)
        if _lengths(node) and (node.op == "arange" or is_of_counts):
            counted.add(node)

    def operands(node: Node, axes: Axes) -> list[Axes]:
        if axes is None:
            is_local = node.shape is None and node.op != "reduce"
            return [_long_axes(arg, len(section.shape)) if is_local and arg in counted else None for arg in node.args]
        if node.op == "reshape":
            return [axes]
        ndim = len(node.shape or ())
        at = dict(zip(_long_axes(node, ndim), axes, strict=True))
        if node.op == "transpose":
            at = {node.attr[axis]: own for axis, own in at.items()}
        return [tuple(at[axis] for axis in _long_axes(arg, ndim)) if arg in counted else None for arg in node.args]

    def changes(node: Node, axes: Axes) -> dict[str, Any]:
        if axes is None:
            return {}
        op = "spread" if node.op in ("reshape", "transpose") else node.op
        return {"op": op, "shape": None, "extent": ELEMENT if node.extent == ELEMENT else along(*axes)}

    return rewritten(section, lambda node, is_summed: None, operands, changes) if counted else section


def _lengths(node: Node) -> list[int]:
    return [length for length in node.shape or () if length != 1]


def _long_axes(node: Node, ndim: int) -> tuple[int, ...]:
    """Those whose length is not 1, once it is broadcast to `ndim` axes."""
    shape = node.shape or ()
    return tuple(axis + ndim - len(shape) for axis in long_axes(shape))
