"""Checks a step's tensors quickly: in native code where torch's objects are recognised, and else by torch's guards."""

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.llvm.jit import Function
from ..backends.llvm.matcher import HEADER, NativeMatcher, Record, compile_matcher, interleaved, record_of, word_at
from ..backends.overlap import reach
from ..backends.protocol import ABSENT, ITEMSIZE, UNSEEN, Matcher, View

_FIELDS = ("dtype", "dim", "sizes", "strides", "storage_offset", "storage_size", "device_index", "data_ptr")
_GETTERS = [f"aoti_torch_get_{field}" for field in _FIELDS]  # of torch's stable C interface
_IMPL_WORDS = 24  # at least so many are in the C++ object behind a tensor
_NEVER = functools.partial(operator.is_, object())


def tensor_matcher(count: int, pairs: int) -> Matcher:
    """The quickest that this torch allows. With the last, every tensor is described again at each step."""
    return (TensorMatcher if _layout() else GuardMatcher if _has_guards() else Matcher)(count, pairs)


class _Layout(NamedTuple):
    handle_at: int  # in the Python object: the address of the C++ one
    keys_at: int  # in the C++ object
    dtypes: dict[str, int]  # torch's codes
    getters: dict[str, int]  # their addresses


class TensorMatcher(NativeMatcher):
    def _record(self, array: Any, view: View) -> Record | None:
        layout = _layout()
        if not (layout and isinstance(array, torch.Tensor)):
            return None
        span, keys = reach(view)[1], word_at(array._cdata + layout.keys_at)
        words = id(type(array)), keys, layout.dtypes[view.dtype], len(view.shape), span and ITEMSIZE[view.dtype], span
        return record_of((*words, array.get_device(), *interleaved(view.shape, view.strides)), type(array))

    def _function(self) -> Function | None:
        return _function()


class GuardMatcher(Matcher):
    """Reads no object's memory. `torch.compile`'s guards compare a tensor's type, keys, dtype, device and axes."""

    def __init__(self, count: int, pairs: int) -> None:
        super().__init__(count, pairs)
        self._guards: list[Callable[[Any], bool]] = [_NEVER] * count
        self._sizes = np.zeros((2, count), np.int64)  # of an element, and from the first to the last, in bytes

    def __call__(self, arrays: list[Any]) -> bool:
        passed = bytes(map(operator.call, self._guards, arrays))
        if 0 in passed:
            is_there = np.frombuffer(bytes(self._presence(arrays)), bool)
            is_known = is_there & np.frombuffer(passed, bool)
            found = np.where(is_there, UNSEEN, ABSENT)
            found[is_known] = _positions(list(itertools.compress(arrays, is_known.data)), self._sizes[:, is_known])
        else:
            found = _positions(arrays, self._sizes)
        is_new = found.tobytes() != self.positions.tobytes() or UNSEEN in found
        self.positions[:] = found
        return is_new

    def expect(self, place: int, array: Any, view: View) -> None:
        self.forget(place)
        if isinstance(array, torch.Tensor):
            span = reach(view)[1]
            self._sizes[:, place] = span and ITEMSIZE[view.dtype], span
            self._guards[place] = _guard(array)

    def forget(self, place: int) -> None:
        self._guards[place] = _NEVER


def _positions(tensors: list[torch.Tensor], sizes: np.ndarray) -> np.ndarray:
    """A storage can be shrunk or freed under a tensor that keeps its shape."""

    def column(values: Iterable[Any]) -> np.ndarray:
        return np.fromiter(values, np.int64, len(tensors))

    room = column(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors)))
    ends = column(map(torch.Tensor.storage_offset, tensors)) * sizes[0] + sizes[1]
    return np.where(ends <= room, column(map(torch.Tensor.data_ptr, tensors)), UNSEEN)


def _guard(tensor: torch.Tensor) -> Callable[[Any], bool]:
    guards: Any = torch._C._dynamo.guards  # its type stub is wrong
    return guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _has_guards() -> bool:
    """They are private to torch, so they are first shown to tell apart what they must."""
    with contextlib.suppress(AttributeError, TypeError):
        plain = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
        others = None, plain.t(), plain[:1], plain.double(), plain.to("meta"), plain.to_sparse(), torch._neg_view(plain)
        guard = _guard(plain)
        return guard(plain.clone()) is True and all(guard(other) is False for other in others)
    return False


@functools.cache
def _function() -> Function | None:
    layout = _layout()
    at = layout and {"handle": layout.handle_at, "dispatch_keys": layout.keys_at}
    return layout and compile_matcher("llvm/match_torch.ll.j2", layout.getters, at=at, getters=_GETTERS)


@functools.cache
def _layout() -> _Layout | None:
    """None if this torch lays out its objects in a way that is not known."""
    # Elsewhere, a library's symbols include those of the libraries that it needs.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    plain = torch.zeros(1, device="cpu")
    try:
        getters = {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _GETTERS}
        probes = [plain, torch._neg_view(plain)]
        impls = [probe._cdata for probe in probes]
        keys = [ctypes.c_int64(torch._C._dispatch_keys(probe).raw_repr()).value for probe in probes]
    except AttributeError:
        return None
    handle_at = _offset_of(impls, list(map(id, probes)), range(HEADER, torch._C.TensorBase.__basicsize__, 8))
    if handle_at is None or (keys_at := _offset_of(keys, impls, range(0, 8 * _IMPL_WORDS, 8))) is None:
        return None
    dtypes = {}
    for name in ITEMSIZE:
        probe, code = plain.new_empty(0, dtype=getattr(torch, name)), ctypes.c_int32()
        library.aoti_torch_get_dtype(ctypes.c_void_p(id(probe) + handle_at), ctypes.byref(code))
        dtypes[name] = code.value
    return _Layout(handle_at, keys_at, dtypes, getters)


def _offset_of(words: list[int], objects: list[int], offsets: range) -> int | None:
    """Where each of the objects holds its word."""
    return next((at for at in offsets if [word_at(address + at) for address in objects] == words), None)
