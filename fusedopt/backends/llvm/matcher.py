"""Checks a step's arrays in native code, by reading the fields that CPython's and NumPy's C macros read."""

import array
import ctypes
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen.render import template
from ..protocol import ABSENT, UNSEEN, Matcher, View
from .jit import Function, Machine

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

    def __init__(self, positions: np.ndarray, records: Sequence[Any] = (), period: int = 0) -> None:
        super().__init__(positions, records, period)
        if len(self.records) != len(positions) or positions.dtype != np.int64 or not positions.flags.c_contiguous:
            raise ValueError("a matcher takes a dense int64 array of positions, and a record for each")
        self._words = array.array("q", [len(positions), self.period, positions.ctypes.data])
        self._words.extend(map(getattr, self.records, itertools.repeat("address"), itertools.repeat(0)))

    def match(self, arrays: list[Any]) -> bool:
        """The native code takes this method's place, once there is a record: a first step need not wait for it."""
        if not (any(self.records) and (function := self._function())):
            return super().match(arrays)
        native = vars(self)["match"] = functools.partial(_Match(function.address), self._words.buffer_info()[0])
        vars(native)["keeps_alive"] = self._words, self.positions, self.records
        return bool(native(arrays))

    def expect(self, place: int, record: Record | None) -> None:
        self._words[3 + place] = 0
        self.records[place] = record
        self._words[3 + place] = record.address if record else 0

    def _function(self) -> Function | None:
        """None if objects are laid out in a way that is not known. Python checks them then."""
        raise NotImplementedError


class NumpyMatcher(NativeMatcher):
    @staticmethod
    def record(array: Any, view: View) -> Record | None:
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
    python: dict[str, Any] = {"None": id(None), "List": id(list), "TypeError": id(TypeError)}
    python["PyErr_SetString"] = ctypes.cast(ctypes.pythonapi.PyErr_SetString, ctypes.c_void_p).value
    return Machine().function(source, "match", {**imports, **python})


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
