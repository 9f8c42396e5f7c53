"""Checks a step's tensors quickly: in native code where torch's objects are recognised, and else in Python."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import torch

from ...backends.llvm.jit import Function
from ...backends.llvm.matcher import HEADER, NativeMatcher, Record, compile_matcher, interleaved, record_of, word_at
from ...backends.overlap import reach
from ...backends.protocol import ITEMSIZE, OPAQUE, UNSEEN, Matcher, View
from ...language.extents import Shape

_FIELDS = ("dtype", "dim", "sizes", "strides", "storage_offset", "storage_size", "device_index", "data_ptr")
_GETTERS = [f"aoti_torch_get_{field}" for field in _FIELDS]  # of torch's stable C interface
_IMPL_WORDS = 24  # at least so many are in the C++ object behind a tensor


def tensor_matcher() -> type[Matcher]:
    """The quickest that this torch allows."""
    return TensorMatcher if _layout() else AnyMatcher


class _Layout(NamedTuple):
    handle_at: int  # in the Python object: the address of the C++ one
    keys_at: int  # in the C++ object
    dtypes: dict[str, int]  # torch's codes
    getters: dict[str, int]  # their addresses


class TensorMatcher(NativeMatcher):
    @staticmethod
    def record(array: Any, view: View) -> Record | None:
        layout = _layout()
        if not (layout and isinstance(array, torch.Tensor)) or view.address == OPAQUE:
            return None
        keys = word_at(array._cdata + layout.keys_at)
        return _record(type(array), keys, layout.dtypes[view.dtype], array.get_device(), view.layout)

    def _function(self) -> Function | None:
        return _function()


@functools.lru_cache(1024)
def _record(kind: type, keys: int, dtype: int, device: int, layout: tuple[str, Shape, Shape, bool]) -> Record:
    view = View(*layout, 0, 0)
    span = reach(view)[1]
    words = id(kind), keys, dtype, len(view.shape), span and ITEMSIZE[view.dtype], span, device
    return record_of(words + interleaved(view.shape, view.strides), kind)


class AnyMatcher(Matcher):
    """Asks only what every tensor can tell. It also serves those whose memory has no address."""

    @staticmethod
    def record(array: Any, view: View) -> Any:
        if not isinstance(array, torch.Tensor):
            return None
        return _form(array), None if view.address == OPAQUE else reach(view)[1]

    def _position(self, array: Any, record: Any) -> int:
        form, span = record
        if not isinstance(array, torch.Tensor) or _form(array) != form:
            return UNSEEN
        if span is None:
            return id(array)
        # A storage can be shrunk or freed under a tensor that keeps its shape.
        fits = array.storage_offset() * array.itemsize + span <= array.untyped_storage().nbytes()
        return array.data_ptr() if fits else UNSEEN


def _form(array: torch.Tensor) -> object:
    is_dense = array.layout is torch.strided and not (array.is_nested or array.is_neg())
    return is_dense and (type(array), array.dtype, array.device, array.shape, array.stride())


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
