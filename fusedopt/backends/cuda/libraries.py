"""Memory and streams belong to the library of the parameters, so that its accounting and its order of work hold."""

import importlib
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from .. import dlpack
from ..host import dtype_named
from ..protocol import ITEMSIZE, UNSEEN, Matcher, Unusable, View
from ..routines import ArrayRoutines, Routines
from . import driver

# By the package that an array's class comes from. The arrays of any other get the driver's own memory.
LIBRARIES = {"torch": ("fusedopt.torch.devices.gpu", "TorchLibrary"), "cupy": (__name__, "CupyLibrary")}


class Library(ABC):
    """One array library on one device."""

    matcher = Matcher  # it may recognise only the library's arrays, as another's must be waited for on every step

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    @staticmethod
    def has_cuda() -> bool:
        """Whether this build of it can reach a device."""
        return True

    @abstractmethod
    def stream(self) -> int:
        """The handle of the stream that this thread's work goes to now."""

    @abstractmethod
    def view(self, array: object) -> View | None:
        """Describe one of its own arrays on this device, or raise `Unusable`. None for any other array."""

    @abstractmethod
    def allocate(self, size: int) -> tuple[Any, int]:
        """What owns some bytes, and their address. They are zeroed, and later freed, in the order of `stream()`.

        Raises `MemoryError`.
        """

    @abstractmethod
    def array(self, view: View) -> Any:
        """One of its arrays, over memory that `view.base` owns."""

    @abstractmethod
    def routines(self, capability: int) -> Routines:
        """Its matrix routines."""


def library_for(array: object, ordinal: int) -> Library:
    return next(_kinds(dlpack.libraries_of(array)), DriverLibrary)(ordinal)


def imported_library(ordinal: int) -> Library:
    """For arrays of our own: one that the program uses already, as only those have matrix routines."""
    kinds = _kinds(name for name in LIBRARIES if name in sys.modules)
    return next((kind for kind in kinds if kind.has_cuda()), DriverLibrary)(ordinal)


def _kinds(packages: Iterable[str]) -> Iterator[type[Library]]:
    for module, name in (LIBRARIES[package] for package in packages if package in LIBRARIES):
        yield getattr(importlib.import_module(module), name)


class _CupyMatcher(Matcher):
    _layout_of = operator.attrgetter("dtype", "shape", "strides", "data.device_id")

    @staticmethod
    def record(array: Any, view: View) -> Any:
        is_cupys = hasattr(getattr(array, "data", None), "device_id")
        return (type(array), _CupyMatcher._layout_of(array)) if is_cupys else None

    def _position(self, array: Any, record: Any) -> int:
        if type(array) is not record[0] or self._layout_of(array) != record[1]:
            return UNSEEN
        address: int = array.data.ptr
        return UNSEEN if address % array.dtype.itemsize else address


class CupyLibrary(Library):
    package = "cupy"
    matcher = _CupyMatcher

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self._cupy = sys.modules[self.package]  # it made the array

    def stream(self) -> int:
        with self._cupy.cuda.Device(self.ordinal):
            return int(self._cupy.cuda.get_current_stream().ptr)

    def view(self, array: Any) -> View | None:
        if not isinstance(array, self._cupy.ndarray) or (array.size and array.device.id != self.ordinal):
            return None
        if array.dtype.name not in ITEMSIZE:
            raise Unusable(f"has dtype {array.dtype}. Use float32, float64, float16 or bfloat16.", TypeError)
        size, address = array.dtype.itemsize, array.data.ptr
        if any(stride % size for stride, length in zip(array.strides, array.shape, strict=True) if length > 1):
            raise Unusable("has strides that are not whole elements. Pass a copy.")
        return View(array.dtype.name, array.shape, tuple([s // size for s in array.strides]), True, address, address)

    def allocate(self, size: int) -> tuple[Any, int]:
        with self._cupy.cuda.Device(self.ordinal):
            owner = self._cupy.zeros(size, "uint8")
        return owner, owner.data.ptr

    def array(self, view: View) -> Any:
        start, strides = view.base.data, tuple(stride * ITEMSIZE[view.dtype] for stride in view.strides)
        return self._cupy.ndarray(view.shape, dtype_named(view.dtype), start + (view.address - start.ptr), strides)

    def routines(self, capability: int) -> Routines:
        return _CupyRoutines(self._cupy, self)


class _CupyRoutines(ArrayRoutines):
    def __init__(self, cupy: Any, library: Library) -> None:
        super().__init__(cupy, library.array)
        self._ordinal = library.ordinal

    def _each(self, function: Any, pieces: list[list[Any]]) -> None:
        with self._xp.cuda.Device(self._ordinal):
            super()._each(function, pieces)


class DeviceArray:
    """An array in the driver's own memory. Any library takes it with `from_dlpack`, and `fo.to_host` copies it."""

    def __init__(self, view: View, ordinal: int) -> None:
        self.view, self.ordinal = view, ordinal
        self.shape, self.dtype = view.shape, dtype_named(view.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.ordinal

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can be shared where it is, but not copied. Use fo.to_host.")
        device = driver.device(self.ordinal)
        with device.current():
            device.wait_for(0)
        return dlpack.export(self.view, self.ordinal, max_version=max_version)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on cuda:{self.ordinal}>"


class _Owner:
    """Its memory is freed with it."""


class DriverLibrary(Library):
    """For the arrays of a library whose streams we cannot know."""

    def stream(self) -> int:
        return 0

    def view(self, array: object) -> View | None:
        return array.view if isinstance(array, DeviceArray) and array.ordinal == self.ordinal else None

    def allocate(self, size: int) -> tuple[Any, int]:
        device = driver.device(self.ordinal)
        with device.current():
            owner = _Owner()
            return owner, device.allocate(size, owner)

    def array(self, view: View) -> DeviceArray:
        return DeviceArray(view, self.ordinal)

    def routines(self, capability: int) -> Routines:
        raise TypeError("a matrix rule on a GPU needs torch's or CuPy's routines. Give it parameters of one of those.")
