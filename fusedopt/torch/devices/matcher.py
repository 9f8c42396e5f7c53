"""Checks a step's tensors quickly: in native code where torch's objects are recognised, and else by torch's guards."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...backends.llvm.jit import Function
from ...backends.llvm.matcher import HEADER, NativeMatcher, Record, compile_matcher, interleaved, record_of, word_at
from ...backends.overlap import reach
from ...backends.protocol import ITEMSIZE, OPAQUE, UNSEEN, Matcher, View

_FIELDS = ("dtype", "dim", "sizes", "strides", "storage_offset", "storage_size", "device_index", "data_ptr")
_GETTERS = [f"aoti_torch_get_{field}" for field in _FIELDS]  # of torch's stable C interface
_IMPL_WORDS = 24  # at least so many are in the C++ object behind a tensor


def tensor_matcher() -> type[Matcher]:
    """The quickest that this torch allows. With the last, every tensor is described again at each step."""
    return TensorMatcher if _layout() else GuardMatcher if _has_guards() else Matcher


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
        span, keys = reach(view)[1], word_at(array._cdata + layout.keys_at)
        words = id(type(array)), keys, layout.dtypes[view.dtype], len(view.shape), span and ITEMSIZE[view.dtype], span
        return record_of((*words, array.get_device(), *interleaved(view.shape, view.strides)), type(array))

    def _function(self) -> Function | None:
        return _function()


class GuardMatcher(Matcher):
    """Reads no object's memory. `torch.compile`'s guards compare a tensor's type, keys, dtype, device and axes."""

    @staticmethod
    def record(array: Any, view: View) -> Any:
        span = reach(view)[1]
        has_address = isinstance(array, torch.Tensor) and view.address != OPAQUE
        return (_guard(array), span and ITEMSIZE[view.dtype], span) if has_address else None

    def _position(self, array: Any, record: Any) -> int:
        guard, itemsize, span = record
        # A storage can be shrunk or freed under a tensor that keeps its shape.
        is_known = guard(array) and array.storage_offset() * itemsize + span <= array.untyped_storage().nbytes()
        return array.data_ptr() if is_known else UNSEEN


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
