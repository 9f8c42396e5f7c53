"""Finds arrays that share memory where one of them is written."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from ..language.extents import Shape
from .protocol import ITEMSIZE, OPAQUE, View

_MAX_WORK = 10**6  # for NumPy's exact test, which can take exponential time on contrived strides


def reach(view: View) -> tuple[int, int]:
    """The first and the end byte that an array touches, from its first element."""
    return (0, 1) if view.address == OPAQUE and 0 not in view.shape else _reach(*view[:3])


@functools.lru_cache(4096)
def _reach(dtype: str, shape: Shape, strides: Shape) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = sum(end for end in ends if end < 0)
    return low * ITEMSIZE[dtype], (sum(ends) - low + 1) * ITEMSIZE[dtype]


def unwritable(view: View, is_gradient: bool = False) -> str | None:
    """Why kernels cannot write to this array, if they cannot."""
    advice = "zero_grads writes to it. Pass a copy." if is_gradient else "it is stepped in place. Pass a copy."
    if not view.writable:
        return f"is read-only, but {advice}"
    if _repeats_elements(view.shape, view.strides):
        return f"has elements that share memory, as a broadcast array has, but {advice}"
    return None


@functools.lru_cache(4096)
def _repeats_elements(shape: Shape, strides: Shape) -> bool:
    """Whether two indices may reach the same element, as in a broadcast array."""
    covered = 1
    for stride, size in sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False


def find_overlap(
    views: Sequence[View | None], positions: np.ndarray, reaches: np.ndarray, written: Sequence[bool]
) -> tuple[int, int] | None:
    """The indices of two arrays that clash. `reaches` has a row of first bytes and a row of end bytes."""
    lows, highs = (reaches + positions).tolist()
    writers: list[int] = []
    readers: list[int] = []
    for j in sorted((j for j, low in enumerate(lows) if low < highs[j]), key=lows.__getitem__):
        writers = [i for i in writers if highs[i] > lows[j]]
        if written[j]:
            readers = [i for i in readers if highs[i] > lows[j]]
        for i in writers + readers if written[j] else writers:
            if _shares(*(_outline(views[k], positions[k]) for k in (i, j))):
                return min(i, j), max(i, j)
        (writers if written[j] else readers).append(j)
    return None


def _outline(view: View | None, position: int) -> np.ndarray:
    """An array that only describes a place. Its elements are never read."""
    assert view
    size = ITEMSIZE[view.dtype]
    place = {"data": (int(position) + 8, True), "shape": view.shape, "typestr": f"|V{size}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=place | {"strides": tuple(s * size for s in view.strides)}))


def _shares(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
