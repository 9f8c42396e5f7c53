"""Views as strides, and the one loop that walks arrays of several shapes in step.

Splitting an axis in two never needs a copy, whatever the strides. So arrays of one size can share a loop if its axes
split theirs. A *cut* is a place where an array needs the loop to have an axis end: how many elements lie inside it.
"""

import functools
import itertools
import math
from collections.abc import Set
from typing import Any

from ..language.extents import Shape, domain
from ..language.shapes import long_axes
from .layout import dense_strides


def _runs(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The length and stride of each axis, from the innermost, with those that follow on from each other merged."""
    runs: list[tuple[int, int]] = []
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0] * length, runs[-1][1]
        elif length != 1:
            runs.append((length, stride))
    return runs


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether it is one run in C order."""
    return 0 in shape or _runs(shape, strides) in ([], [(math.prod(shape), 1)])


def cuts_of(shape: Shape, strides: Shape | None = None) -> set[int]:
    """Without `strides`, for any that the array may have."""
    lengths = shape[::-1] if strides is None else [length for length, _ in _runs(shape, strides)]
    return set() if 0 in shape else set(itertools.accumulate(lengths, int.__mul__)) - {1}


def nest(cuts: Set[int]) -> bool:
    """Whether one loop can have all of them."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(cuts)))


def loop_with(cuts: Set[int], size: int) -> Shape:
    return tuple(outer // inner for inner, outer in itertools.pairwise(sorted({1, size, *cuts})))[::-1] or (1,)


def reshaped(shape: Shape, strides: Shape, new: Shape) -> Shape | None:
    """The strides of the same elements in the shape `new`, or None if that takes a copy."""
    if is_dense(shape, strides):
        return dense_strides(new)
    runs, found = iter(_runs(shape, strides)), []
    left, stride = 1, 0
    for length in new[::-1]:
        if left == 1 and length != 1:
            left, stride = next(runs)
        if left % length:
            return None
        found.append(stride)
        left, stride = left // length, stride * length
    return tuple(found[::-1])


@functools.lru_cache(256)
def broadcast_to(shape: Shape, strides: Shape, new: Shape) -> Shape:
    own = tuple(stride * (length != 1) for length, stride in zip(shape, strides, strict=True))
    return ((0,) * len(new) + own)[len(own) :]


def laid_along(extent: int, parameter: Shape, shape: Shape, strides: Shape) -> Shape:
    """An array's strides along the parameter's axes. Apart from lengths of 1, it has the shape of that extent."""
    own = dict(zip(long_axes(domain(extent, parameter)), (strides[axis] for axis in long_axes(shape)), strict=True))
    return tuple(own.get(axis, 0) for axis in range(len(parameter)))


def viewed(op: str, attr: Any, shape: Shape, strides: Shape) -> tuple[Shape, int] | None:
    """The strides of one of the language's views, and how many elements further on it starts."""
    if op == "transpose":
        return tuple(strides[axis] for axis in attr), 0
    if op == "diagonal":
        return (*strides[:-2], strides[-2] + strides[-1]), 0
    if op == "slice":
        pairs = list(zip(attr, strides, strict=True))
        return tuple(own.step * stride for own, stride in pairs), sum(own.start * stride for own, stride in pairs)
    new = reshaped(shape, strides, attr)
    return None if new is None else (new, 0)
