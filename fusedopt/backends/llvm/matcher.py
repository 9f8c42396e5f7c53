"""Checks a step's arrays in native code, by reading the fields that CPython's and NumPy's C macros read."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen.render import template
from ..protocol import ABSENT, UNSEEN, Matcher, View
from .jit import Function, Machine

_CALLS_IN_PYTHON = 2  # so that neither a first step nor arrays that are checked once wait for the compiler

HEADER = object.__basicsize__
_LIST = {"type": HEADER - 8, "length": HEADER, "elements": HEADER + 8}  # offsets: in any object, and in a list
_ARRAY = {"data": 0, "ndim": 8, "shape": 16, "strides": 24, "dtype": 40, "flags": 48}  # after the header
_WRITEABLE = 0x400

_Match = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.py_object)  # keeps the GIL


class Record(NamedTuple):
    """What native code compares an array with. The first word is the address of the array's type."""

    address: int
    keeps_alive: object  # the words, and what they point to, so that nothing else takes those addresses


@functools.lru_cache(1024)
def record_of(words: tuple[int, ...], *pointed_to: Any) -> Record:
    memory = (ctypes.c_int64 * len(words))(*words)
    return Record(ctypes.addressof(memory), (memory, pointed_to))


class NativeMatcher(Matcher):
    """A subclass gives each array's record, and the code that compares the two."""

    def __init__(self, count: int, pairs: int) -> None:
        super().__init__(count, pairs)
        self._records: list[Record | None] = [None] * count
        self._words = (ctypes.c_int64 * (3 + count))(count, pairs, self.positions.ctypes.data)
        self._calls = 0
        self._match: Callable[[list[Any]], bool] | None = None

    def __call__(self, arrays: list[Any]) -> bool:
        if type(arrays) is not list or len(arrays) != len(self._records):
            raise TypeError(f"a matcher takes a list of {len(self._records)} arrays")
        if self._match is None:
            self._calls += 1
            if self._calls <= _CALLS_IN_PYTHON or not (function := self._function()):
                return super().__call__(arrays)
            self._match = functools.partial(_Match(function.address), ctypes.addressof(self._words))
        return self._match(arrays)

    def expect(self, place: int, array: Any, view: View) -> None:
        self.forget(place)
        record = self._records[place] = self._record(array, view)
        self._words[3 + place] = record.address if record else 0

    def forget(self, place: int) -> None:
        self._words[3 + place] = 0

    def _record(self, array: Any, view: View) -> Record | None:
        raise NotImplementedError

    def _function(self) -> Function | None:
        """None if objects are laid out in a way that is not known. Python checks them then."""
        raise NotImplementedError


class NumpyMatcher(NativeMatcher):
    def _record(self, array: Any, view: View) -> Record | None:
        if not isinstance(array, np.ndarray):
            return None
        words = id(type(array)), id(array.dtype), array.flags.num & _WRITEABLE, array.ndim
        kind: Any = type(array)
        return record_of(words + interleaved(array.shape, array.strides), kind, array.dtype)

    def _function(self) -> Function | None:
        return _numpy_function()


def interleaved(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return sum(zip(shape, strides, strict=True), ())


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def compile_matcher(compare: str, imports: Mapping[str, int], **values: Any) -> Function | None:
    """`compare` names the template that defines `@position`. None if a list is not laid out as CPython's is."""
    items = [None]
    if (word_at(id(items) + _LIST["type"]), word_at(id(items) + _LIST["length"])) != (id(list), 1):
        return None
    if word_at(word_at(id(items) + _LIST["elements"])) != id(None):
        return None
    source = template("llvm/match.ll.j2").render(compare=compare, list=_LIST, ABSENT=ABSENT, UNSEEN=UNSEEN, **values)
    return Machine().function(source, "match", {**imports, "None": id(None)})


@functools.cache
def _numpy_function() -> Function | None:
    """Reads an array as the native code will. A pointer is followed only once the plain fields agree."""
    array = np.zeros((3, 5), np.float32)
    at = {name: HEADER + offset for name, offset in _ARRAY.items()}

    def field(name: str, kind: Any = ctypes.c_int64) -> Any:
        return kind.from_address(id(array) + at[name]).value

    def pair(name: str) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * 2).from_address(field(name)))

    is_known = (
        (field("data"), field("dtype")) == (array.ctypes.data, id(array.dtype))
        and (field("ndim", ctypes.c_int), field("flags", ctypes.c_int)) == (2, array.flags.num)
        and (pair("shape"), pair("strides")) == (array.shape, array.strides)
    )
    return compile_matcher("llvm/match_numpy.ll.j2", {}, at=at, writeable=_WRITEABLE) if is_known else None
