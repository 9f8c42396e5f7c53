"""The shapes of values, and the operations that give a value a shape of its own.

Most values have their parameter's axes, and their extent says along which of them they vary. They hold for a parameter
of any shape. A value that a view or a matrix routine has gone into has a `shape` instead. Its extent then only gives
its precision: `ELEMENT` for that of the elements, or `SUMMED` for the wider one of sums.

    reshape     `attr` is the new shape
    transpose   `attr` is the order of the axes
    slice       `attr` has a `range` for each axis
    diagonal    of the last two axes
    arange      0, 1, 2, ... up to `attr`
    concatenate     `attr` is the axis
    matmul      `attr` is the precision. Both operands have two axes or more.
    qr, eigh, svd, cholesky     result number `attr`
    solve_triangular(a, b)      `attr` says whether `a` is lower
    argsort     along the last axis
    take(x, indices)    along the last axis, with the indices broadcast to the result
    put(x, indices, values)     likewise, with the indices broadcast to the values
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .extents import ELEMENT, Shape, along, domain, has_axes
from .graph import Node

SUMMED = along(0)

VIEWS: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {
    "reshape": np.reshape,
    "transpose": np.transpose,
    "slice": lambda x, ranges: x[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)],
    "diagonal": lambda x, _: x.diagonal(0, -2, -1),
}
DECOMPOSITIONS = ("qr", "eigh", "svd", "cholesky")
ROUTINES = ("matmul", *DECOMPOSITIONS, "solve_triangular", "argsort", "take", "put")


def is_array(node: Node) -> bool:
    """Whether it has more values than one for the tensor."""
    return node.extent == ELEMENT or has_axes(node.extent)


def base_of(node: Node) -> Node:
    """What it is a view of."""
    while node.op in VIEWS:
        node = node.args[0]
    return node


def shape_of(node: Node, parameter: Shape) -> Shape:
    """The shape with which it broadcasts. One value for a tensor, or for all, fits any other without adding axes."""
    if node.shape is not None:
        return node.shape
    return domain(node.extent, parameter) if is_array(node) else ()


def long_axes(shape: Shape) -> tuple[int, ...]:
    """Those that do not broadcast, as their length is not 1."""
    return tuple(axis for axis, length in enumerate(shape) if length != 1)


def broadcast(*shapes: Shape) -> Shape | None:
    if len(distinct := set(shapes) - {()}) < 2:  # as it mostly is, and NumPy takes long to see
        return next(iter(distinct), ())
    try:
        return tuple(np.broadcast_shapes(*shapes))
    except ValueError:
        return None


def results_of(decomposition: str, shape: Shape) -> list[Shape]:
    *batch, m, n = shape
    k = min(m, n)
    own: dict[str, list[Shape]] = {
        "qr": [(m, k), (k, n)],
        "eigh": [(m,), (m, m)],
        "svd": [(m, k), (k,), (k, n)],
        "cholesky": [(m, m)],
    }
    return [(*batch, *lengths) for lengths in own[decomposition]]


def is_integer(value: object) -> bool:
    """A plain one, or a traced value, which may be a hyperparameter."""
    is_plain_array = isinstance(value, np.ndarray) and (value.ndim > 0 or value.dtype.kind not in "iu")
    return hasattr(type(value), "__index__") and not isinstance(value, bool | np.bool_) and not is_plain_array


def integers(values: Any) -> tuple[int, ...] | None:
    """A shape or axes as the user gave them, or None if they are something else."""
    items: Sequence[Any] = values if isinstance(values, tuple | list) else [values]
    return tuple(operator.index(item) for item in items) if all(map(is_integer, items)) else None
