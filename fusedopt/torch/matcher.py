"""Checks a step's tensors in native code, through torch's stable C interface."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.llvm.jit import Function, Machine
from ..backends.protocol import DIFFERENT, ITEMSIZE, MOVED, SAME, Matcher, View
from ..codegen.render import template
from ..runtime.overlap import reach

_FIELDS = ("dtype", "dim", "sizes", "strides", "storage_offset", "storage_size", "data_ptr")
_GETTERS = [f"aoti_torch_get_{field}" for field in _FIELDS]
_HEADER = object.__basicsize__
_IMPL_WORDS = 24  # at least so many are in the C++ object behind a tensor

_Match = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)  # keeps the GIL


class Native(NamedTuple):
    function: Function
    keys_at: int  # in the C++ object
    dtypes: dict[str, int]  # torch's codes


class TensorMatcher(Matcher):
    def __init__(self, native: Native, arrays: list[Any], views: list[View | None]) -> None:
        self.addresses = self.positions = np.array([view.address if view else 0 for view in views], np.int64)
        words = [len(arrays), self.addresses.ctypes.data]
        for tensor, view in zip(arrays, views, strict=True):
            words.append(id(type(tensor)))
            if view:
                span = reach(view)[1]
                words += (_word(tensor._cdata + native.keys_at), native.dtypes[view.dtype], len(view.shape))
                words += (ITEMSIZE[view.dtype] if span else 0, span)
                for pair in zip(view.shape, view.strides, strict=True):
                    words += pair
        self._expected = np.array(words, np.int64)
        self._kept = native, set(map(type, arrays))  # so that no other type takes the same address
        self._match = functools.partial(_Match(native.function.address), self._expected.ctypes.data)

    def __call__(self, arrays: list[Any]) -> int:
        return self._match(arrays) if type(arrays) is list else DIFFERENT


@functools.cache
def native() -> Native | None:
    """None if this torch or this Python lays out its objects otherwise. Python checks them then."""
    library = ctypes.CDLL(torch._C.__file__)
    plain = torch.zeros(1, device="cpu")
    probes = [plain, torch._neg_view(plain)]
    at = {"type": _HEADER - 8, "length": _HEADER, "elements": _HEADER + 8, "handle": _HEADER}
    if not (
        all(hasattr(library, name) for name in _GETTERS)
        and (_word(id(probes) + at["type"]), _word(id(probes) + at["length"])) == (id(list), len(probes))
        and _word(_word(id(probes) + at["elements"])) == id(plain)
        and _word(id(plain) + at["handle"]) == plain._cdata
    ):
        return None
    keys = [ctypes.c_int64(torch._C._dispatch_keys(probe).raw_repr()).value for probe in probes]
    places = (at for at in range(0, 8 * _IMPL_WORDS, 8) if [_word(probe._cdata + at) for probe in probes] == keys)
    if (keys_at := next(places, None)) is None:
        return None
    dtypes = {}
    for name in ITEMSIZE:
        probe, code = plain.new_empty(0, dtype=getattr(torch, name)), ctypes.c_int32()
        library.aoti_torch_get_dtype(ctypes.c_void_p(id(probe) + at["handle"]), ctypes.byref(code))
        dtypes[name] = code.value
    source = template("llvm/match_torch.ll.j2").render(
        at=at | {"dispatch_keys": keys_at}, getters=_GETTERS, SAME=SAME, MOVED=MOVED, DIFFERENT=DIFFERENT
    )
    imports = {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _GETTERS}
    return Native(Machine().function(source, "match", imports | {"None": id(None)}), keys_at, dtypes)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value
