"""The little of CuPy's interface that fusedopt and its tests use, on the simulated devices."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np

from fusedopt.backends import dlpack
from fusedopt.backends.blas import BlasRoutines
from fusedopt.backends.cuda.libraries import CupyLibrary
from fusedopt.backends.host import dtype_named, view_of

from . import machine


@contextlib.contextmanager
def Device(ordinal):
    before, machine.current.ordinal = machine.current.ordinal, ordinal
    try:
        yield
    finally:
        machine.current.ordinal = before


cuda = SimpleNamespace(Device=Device, get_current_stream=machine.current_stream)


class MemoryPointer:
    def __init__(self, memory, ptr, ordinal):
        self.mem, self.ptr, self.device_id = memory, ptr, ordinal

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr + offset, self.device_id)


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        dtype = np.dtype(dtype)
        if memptr is None:
            memory = machine.Memory(int(np.prod(shape)) * dtype.itemsize, machine.current_stream())
            memptr = MemoryPointer(memory, memory.ptr, machine.current.ordinal)
        self.data, self.device = memptr, SimpleNamespace(id=memptr.device_id)
        offset = (memptr.ptr - memptr.mem.ptr) * bool(np.prod(shape))
        self._host = host = np.ndarray(shape, dtype, memptr.mem.bytes, offset, strides)
        self.shape, self.dtype, self.strides, self.size, self.ndim = (
            host.shape,
            dtype,
            host.strides,
            host.size,
            host.ndim,
        )

    def cut(self, function):
        """The view that `function` makes of a NumPy array."""
        part = function(self._host)
        return ndarray(part.shape, part.dtype, self.data + (part.ctypes.data - self.data.ptr), part.strides)

    def __getitem__(self, key):
        return self.cut(lambda host: host[(*key, ...) if type(key) is tuple and ... not in key else key])

    def view(self, dtype):
        return self.cut(lambda host: host.view(dtype))

    def __len__(self):
        return len(self._host)

    def __setitem__(self, key, values):
        values = values._host if isinstance(values, ndarray) else np.copy(values)
        machine.current_stream(self.device.id).enqueue(functools.partial(self._host.__setitem__, key, values))

    def set(self, values):
        self[...] = values

    def get(self):
        machine.current_stream(self.device.id).synchronize()
        return self._host.copy("K")

    def item(self):
        return self.get().item()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream=None, **options):
        assert stream != 0, "DLPack forbids it"
        consumer = machine.streams[self.device.id, 0 if stream in (None, 1) else stream]
        consumer.wait_stream(machine.current_stream(self.device.id))
        return dlpack.export(view_of(self._host)._replace(base=self), self.device.id, **options)


def zeros(shape, dtype):
    array = ndarray(shape, dtype)
    array[...] = 0
    return array


def asarray(values):
    values = np.array(values)
    array = ndarray(values.shape, values.dtype, strides=values.strides)
    array[...] = values
    return array


class Library(CupyLibrary):
    package = __name__

    def routines(self, capability):
        return Routines(self.ordinal)


class Routines(BlasRoutines):
    """NumPy's, in the order of the stream."""

    def __init__(self, ordinal):
        super().__init__(lambda view: dlpack.as_numpy(view, view.base, dtype_named(view.dtype)), lambda: 1)
        self._ordinal = ordinal

    def _each(self, function, pieces):
        machine.current_stream(self._ordinal).enqueue(functools.partial(super()._each, function, pieces))
