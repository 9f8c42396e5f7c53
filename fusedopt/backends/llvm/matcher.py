"""Checks a step's arrays in native code, by reading the fields that CPython's and NumPy's C macros read."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...codegen.render import template
from ..protocol import DIFFERENT, MOVED, SAME, Matcher
from .jit import Function, Machine

_CALLS_IN_PYTHON = 2  # so that neither a first step nor a layout that is seen once pays for the native check

_HEADER = object.__basicsize__
_OFFSETS = {"type": -8, "length": 0, "elements": 8}  # after the header: of any object, and of a list
_OFFSETS |= {"data": 0, "ndim": 8, "shape": 16, "strides": 24, "dtype": 40, "flags": 48}  # of an array
_WRITEABLE = 0x400

_Match = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)  # keeps the GIL


class NativeMatcher(Matcher):
    """Asks `slow` at first. Arrays that it has passed then become the pattern for the native check."""

    def __init__(self, slow: Matcher) -> None:
        self.addresses, self.positions = slow.addresses, slow.positions
        self._slow = slow
        self._calls = 0
        self._native: Callable[[list[Any]], int] | None = None

    def __call__(self, arrays: list[Any]) -> int:
        if self._native is not None:
            return self._native(arrays)
        answer = self._slow(arrays)
        self._calls += 1
        if self._calls == _CALLS_IN_PYTHON and answer != DIFFERENT:
            self._native = _native(arrays, self.addresses)
        return answer


def _native(arrays: list[Any], addresses: np.ndarray) -> Callable[[list[Any]], int] | None:
    """The check for arrays like these, unless some are not NumPy's."""
    function = _function()
    words = [id(list), len(arrays), addresses.ctypes.data]
    pointed_to: list[object] = []  # so that no other type or dtype takes the same address
    for array in arrays:
        words.append(id(type(array)))
        if issubclass(type(array), np.ndarray):
            dtype = array.dtype
            words += (id(dtype), array.flags.num & _WRITEABLE, array.ndim)
            for pair in zip(array.shape, array.strides, strict=True):
                words += pair
            pointed_to += (type(array), dtype)
        elif array is not None:
            return None
    expected = np.array(words, np.int64)
    check = functools.partial(_Match(function.address), ctypes.c_void_p(expected.ctypes.data))
    vars(check)["keeps_alive"] = (function, expected, addresses, pointed_to)
    return check


@functools.cache
def _function() -> Function:
    at = {name: _HEADER + offset for name, offset in _OFFSETS.items()}
    _verify(at)
    source = template("llvm/match.ll.j2").render(
        at=at, writeable=_WRITEABLE, SAME=SAME, MOVED=MOVED, DIFFERENT=DIFFERENT
    )
    return Machine().function(source, "match", {"None": id(None)})


def _verify(at: dict[str, int]) -> None:
    """Read a list and an array as the native code will. A pointer is followed only once the plain fields agree."""
    array = np.zeros((3, 5), np.float32)
    items = [array]

    def field(owner: object, name: str, kind: Any = ctypes.c_int64) -> Any:
        return kind.from_address(id(owner) + at[name]).value

    def pointee(owner: object, name: str, length: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * length).from_address(field(owner, name)))

    if not (
        (field(items, "type"), field(items, "length")) == (id(list), 1)
        and (field(array, "data"), field(array, "dtype")) == (array.ctypes.data, id(array.dtype))
        and (field(array, "ndim", ctypes.c_int), field(array, "flags", ctypes.c_int)) == (2, array.flags.num)
        and (pointee(array, "shape", 2), pointee(array, "strides", 2)) == (array.shape, array.strides)
        and pointee(items, "elements", 1) == (id(array),)
    ):
        raise RuntimeError(f"this Python, or NumPy {np.__version__}, lays out its objects in a way that is not known")
