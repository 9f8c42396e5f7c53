"""Compares and advances counts that lie apart, each in a float64 of its own, in native code."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from ...codegen.render import template
from ..protocol import ABSENT
from .jit import Function, Machine

DIFFER, LOST = 1, 2  # what comparing may find: some count has another value, or no address

_Counts = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


def native_counts(
    addresses: np.ndarray, places: np.ndarray, expected: np.ndarray, moves: np.ndarray
) -> tuple[Callable[[], int], Callable[[], int]]:
    """What compares each count with `expected` at its place, and what adds `moves` there to each.

    All are dense int64 arrays. Call these only while a matcher has just found the counts at `addresses`.
    """
    if len(addresses) != len(places) or (
        len(places) and places.view(np.uint64).max() >= min(len(expected), len(moves))
    ):
        raise ValueError("each count needs a place among the expected values and the moves")
    shared = len(places), addresses.ctypes.data, places.ctypes.data
    words = (ctypes.c_int64 * 8)(*shared, expected.ctypes.data, *shared, moves.ctypes.data)
    differs, advance = (functools.partial(_function()[1], ctypes.addressof(words) + 32 * adds, adds) for adds in (0, 1))
    vars(differs)["keeps_alive"] = vars(advance)["keeps_alive"] = words, addresses, places, expected, moves
    return differs, advance


@functools.cache
def _function() -> tuple[Function, Callable[..., int]]:
    function = Machine().function(template("llvm/counts.ll.j2").render(ABSENT=ABSENT), "counts", {})
    return function, _Counts(function.address)
