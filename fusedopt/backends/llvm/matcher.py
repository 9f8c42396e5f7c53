"""Checks a step's arrays in native code, by reading the fields that CPython's and NumPy's C macros read."""

import array
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...codegen.render import template
from ..protocol import ABSENT, CHANGED, MOVED, UNSEEN, Lookup, Matcher, View
from .jit import Function, Machine

HEADER = object.__basicsize__
_LIST = {"type": HEADER - 8, "length": HEADER, "elements": HEADER + 8}  # offsets: in any object, and in a list
_ARRAY = {"data": 0, "ndim": 8, "shape": 16, "strides": 24, "dtype": 40, "flags": 48}  # after the header
_WRITEABLE = 0x400

_Match = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.py_object] * 3)  # keeps the GIL
_PYTHON_FUNCTIONS = (
    "PyErr_SetString",
    "PyErr_Clear",
    "PyDict_GetItem",
    "PyDict_Size",
    "PyObject_GetAttr",
    "Py_IncRef",
    "Py_DecRef",
)


@dataclass(eq=False)
class Record:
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
        self._words = array.array("q", [len(positions), self.period, positions.ctypes.data] + [0] * len(positions))
        self._held: list[Record | None] = [None] * len(positions)  # what the words point to
        for place, record in enumerate(records):
            self.expect(place, record)

    def match(self, arrays: list[Any]) -> int:
        return self._native("match", None, None)(arrays)

    def look_up(self, firsts: list[Any], keys: list[Any], dicts: dict[Any, Any]) -> int:
        return self._native("look_up")(firsts, keys, dicts)

    def _native(self, name: str, *unused: None) -> Callable[..., int]:
        """Native code takes the method's place, once there is a record: a first step need not wait for it."""
        if not (any(self.records) and (function := self._function())):
            return getattr(super(), name)
        native = vars(self)[name] = functools.partial(_Match(function.address), self._words.buffer_info()[0], *unused)
        vars(native)["keeps_alive"] = self._words, self.positions, self._held
        return native

    def expect(self, place: int, record: Any) -> None:
        self._words[3 + place] = 0
        self.records[place] = record
        held = self._held[place] = _lookup_record(record) if isinstance(record, Lookup) else record
        self._words[3 + place] = held.address if held else 0

    def _function(self) -> Function | None:
        """None if objects are laid out in a way that is not known. Python checks them then."""
        raise NotImplementedError


@functools.lru_cache(1024)
def _lookup_record(lookup: Lookup) -> Record:
    """What native code reads of a lookup: addresses of the key, two attributes and the record, then `most_keys`."""
    first, second = [*map(id, lookup.attributes), *[0] * (2 - len(lookup.attributes))]
    record = lookup.record.address if lookup.record else 0
    return record_of.__wrapped__((id(lookup.key), first, second, record, lookup.most_keys), lookup)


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
    codes = {"ABSENT": ABSENT, "UNSEEN": UNSEEN, "MOVED": MOVED, "CHANGED": CHANGED}
    source = template("llvm/match.ll.j2").render(compare=compare, list=_LIST, **codes, **values)
    functions = {name: ctypes.pythonapi[name] for name in _PYTHON_FUNCTIONS}
    # A tensor's hash is its `id`, but is computed in Python. Without this call, the plain one ignores the hash.
    functions["get_by_hash"] = getattr(ctypes.pythonapi, "_PyDict_GetItem_KnownHash", functions["PyDict_GetItem"])
    python: dict[str, Any] = {name: ctypes.cast(own, ctypes.c_void_p).value for name, own in functions.items()}
    python |= {"None": id(None), "List": id(list), "TypeError": id(TypeError)}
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
