"""Arrays in the host's memory, for the back ends that run on the CPU."""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import dlpack
from .blas import BlasRoutines
from .protocol import ITEMSIZE, Backend, Mailbox, Unusable, View
from .routines import Routines

_NAMES = {np.dtype(name): name for name in ITEMSIZE if name != "bfloat16"}
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def dtype_named(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # takes longer than all our other imports together

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask Linux for huge pages under new memory, as NumPy does. They are quicker to fill, and to reach at random."""
    if nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), (nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)  # a refusal costs only speed


def is_masked(array: object) -> bool:
    """Without `np.ma`, which is slow to import."""
    return type(array) is not np.ndarray and isinstance(array, np.ndarray) and hasattr(array, "mask")


def view_of(array: object) -> View:
    if not isinstance(array, np.ndarray):
        if place := dlpack.place_of(array):
            if place[0] != dlpack.CPU:
                raise dlpack.misplaced(place, "the CPU")
            return dlpack.view_of(array)
        if not isinstance(array, np.generic):
            raise Unusable(_not_an_array(array), TypeError)
        raise Unusable("is a NumPy scalar, which cannot change in place. Make it a 0-d array: np.array(x).", TypeError)
    if is_masked(array):
        raise Unusable("is a masked array. Pass its .data, and give the rule the mask as a hyperparameter.", TypeError)
    dtype = _NAMES.get(array.dtype) or ("bfloat16" if array.dtype == dtype_named("bfloat16") else None)
    if dtype is None:
        if not array.dtype.isnative:
            raise Unusable("is byte-swapped. Convert it with a.astype(a.dtype.newbyteorder('=')).")
        raise Unusable(f"has dtype {array.dtype}. Use float32, float64, float16 or bfloat16.", TypeError)
    itemsize, shape = array.itemsize, array.shape
    if not array.flags.forc and any(s % itemsize for s, n in zip(array.strides, shape, strict=True) if n > 1):
        raise Unusable("has strides that are not whole elements, as a field of a packed record has. Pass a copy.")
    address, readonly = array.__array_interface__["data"]
    return View(dtype, shape, tuple([stride // itemsize for stride in array.strides]), not readonly, address, address)


def _not_an_array(value: object) -> str:
    library = type(value).__module__.partition(".")[0]
    if library == "pyopencl":
        return (
            f"is on the OpenCL device {getattr(getattr(getattr(value, 'queue', None), 'device', None), 'name', '')}, "
            "but this optimizer steps arrays on the host. Keep all in one place, with fo.to_device or fo.to_host."
        )
    return f"is of type {type(value).__name__}, not a NumPy array or one with __dlpack__. Convert it with np.array."


class HostBackend(Backend):
    device = "the CPU"
    threads = 1

    @property
    def routines(self) -> Routines:
        return BlasRoutines(_numpy, lambda: self.threads)

    @classmethod
    def for_array(cls, array: object, threads: int | None) -> Backend:
        return cls()

    def view(self, array: object) -> View:
        return view_of(array)

    def own(self, array: object) -> View | None:
        return self.view(array)

    def allocate(self, sizes: Sequence[int]) -> list[View]:
        *offsets, total = itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        buffer = np.zeros(total + _ALIGNMENT, np.uint8)
        buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :]
        start = buffer.ctypes.data
        return [
            View("uint8", (size,), (1,), True, start + offset, start + offset, buffer)
            for size, offset in zip(sizes, offsets, strict=True)
        ]

    def mailbox(self, words: int) -> Mailbox:
        view = self.allocate([8 * words])[0].part(0, "int64", (words,), (1,))
        return Mailbox(_numpy(view), view)

    def array(self, view: View) -> Any:
        return _numpy(view)

    def fetch(self, array: Any) -> np.ndarray:
        if isinstance(array, np.ndarray | np.generic):
            return np.asarray(array)
        view = self.view(array)
        return dlpack.as_numpy(view, array, dtype_named(view.dtype))

    def write(self, view: View, values: np.ndarray) -> None:
        _numpy(view)[...] = values

    def fetch_later(self, view: View) -> Callable[[], np.ndarray]:
        # It runs in each step that reports, and copying bytes takes a third as long as making an array.
        return functools.partial(np.frombuffer, ctypes.string_at(view.address, view.nbytes), view.dtype)


def _numpy(view: View) -> np.ndarray:
    if not isinstance(view.base, np.ndarray):
        return dlpack.as_numpy(view, view.base, dtype_named(view.dtype))
    strides = [stride * ITEMSIZE[view.dtype] for stride in view.strides]
    return np.ndarray(view.shape, dtype_named(view.dtype), view.base, view.address - view.base.ctypes.data, strides)
