"""Finds arrays that share memory where one of them is written."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from .protocol import ITEMSIZE, OPAQUE, View

_MAX_WORK = 10**6  # for NumPy's exact test, which can take exponential time on contrived strides


def reach(view: View) -> tuple[int, int]:
    """The first and the end byte that an array touches, from its first element."""
    if 0 in view.shape:
        return 0, 0
    if view.address == OPAQUE:
        return 0, 1
    low = high = 0
    for size, stride in zip(view.shape, view.strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low * ITEMSIZE[view.dtype], (high + 1) * ITEMSIZE[view.dtype]


def unwritable(view: View, is_gradient: bool = False) -> str | None:
    """Why kernels cannot write to this array, if they cannot."""
    advice = "zero_grads writes to it. Pass a copy." if is_gradient else "it is stepped in place. Pass a copy."
    if not view.writable:
        return f"is read-only, but {advice}"
    if _repeats_elements(view):
        return f"has elements that share memory, as a broadcast array has, but {advice}"
    return None


def _repeats_elements(view: View) -> bool:
    """Whether two indices may reach the same element, as in a broadcast array."""
    covered = 1
    for stride, size in sorted((abs(stride), size) for size, stride in zip(view.shape, view.strides, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in view.shape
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
