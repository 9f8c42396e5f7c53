"""Checks a step's tensors in native code, through torch's stable C interface."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from ..backends.llvm.jit import Function
from ..backends.llvm.matcher import HEADER, NativeMatcher, Record, compile_matcher, interleaved, record_of, word_at
from ..backends.overlap import reach
from ..backends.protocol import ITEMSIZE, View

_FIELDS = ("dtype", "dim", "sizes", "strides", "storage_offset", "storage_size", "device_index", "data_ptr")
_GETTERS = [f"aoti_torch_get_{field}" for field in _FIELDS]
_IMPL_WORDS = 24  # at least so many are in the C++ object behind a tensor


class _Layout(NamedTuple):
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


@functools.cache
def _function() -> Function | None:
    layout = _layout()
    at = layout and {"handle": HEADER, "dispatch_keys": layout.keys_at}
    return layout and compile_matcher("llvm/match_torch.ll.j2", layout.getters, at=at, getters=_GETTERS)


@functools.cache
def _layout() -> _Layout | None:
    """None if this torch lays out its objects otherwise. Python checks them then."""
    library = ctypes.CDLL(torch._C.__file__)
    plain = torch.zeros(1, device="cpu")
    probes = [plain, torch._neg_view(plain)]
    if not all(hasattr(library, name) for name in _GETTERS) or word_at(id(plain) + HEADER) != plain._cdata:
        return None
    keys = [ctypes.c_int64(torch._C._dispatch_keys(probe).raw_repr()).value for probe in probes]
    places = (at for at in range(0, 8 * _IMPL_WORDS, 8) if [word_at(probe._cdata + at) for probe in probes] == keys)
    if (keys_at := next(places, None)) is None:
        return None
    dtypes = {}
    for name in ITEMSIZE:
        probe, code = plain.new_empty(0, dtype=getattr(torch, name)), ctypes.c_int32()
        library.aoti_torch_get_dtype(ctypes.c_void_p(id(probe) + HEADER), ctypes.byref(code))
        dtypes[name] = code.value
    return _Layout(keys_at, dtypes, {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _GETTERS})
