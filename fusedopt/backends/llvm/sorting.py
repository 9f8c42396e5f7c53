"""Checks and sorts the rows that a sparse gradient lists, in native code."""

import ctypes
import functools
from collections.abc import Callable, Mapping

import numpy as np

from ...codegen.render import template
from .jit import Function, Machine

_NUMBERS = "limit", "place_bits", "digit_bits", "passes"
_ADDRESSES = "keys", "tallies", "row_count", "rows", "starts", "order"
_MOST_DIGIT_BITS = 11  # so that the tallies stay in the first cache
_FREES_GIL_FROM = 2**13  # indices. Fewer are sorted in less time than it takes threads to trade the GIL


def native_sorter(keys: np.ndarray, limit: int, index: Mapping[str, np.ndarray]) -> Callable[[int], bool]:
    """See `Backend.row_sorter`."""
    place_bits, row_bits = (len(keys) - 1).bit_length(), (limit - 1).bit_length()
    passes = -(-row_bits // min(place_bits, _MOST_DIGIT_BITS))
    digit_bits = -(-row_bits // max(passes, 1))
    arrays = {"keys": keys, "tallies": np.empty(1 << digit_bits, np.int64), **index}
    words = np.array([limit, place_bits, digit_bits, passes, *(arrays[name].ctypes.data for name in _ADDRESSES)])
    kind = ctypes.CFUNCTYPE if len(keys) >= _FREES_GIL_FROM else ctypes.PYFUNCTYPE
    sort = functools.partial(
        kind(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64)(_function().address), words.ctypes.data
    )
    vars(sort)["keeps_alive"] = words, arrays
    return sort


@functools.cache
def _function() -> Function:
    return Machine().function(template("llvm/sort.ll.j2").render(numbers=_NUMBERS, addresses=_ADDRESSES), "sort", {})
