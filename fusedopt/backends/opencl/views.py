"""Checks users' device arrays, and notices when they move."""

import weakref
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ...codegen.opencl import OFFSET_BITS
from ..protocol import ITEMSIZE, UNSEEN, Matcher, Unusable, View
from .devices import describe
from .memory import span


class Viewer:
    """Describes the arrays of one context."""

    def __init__(self, queue: cl.CommandQueue, doubles: bool) -> None:
        self._context = queue.context
        self._device = describe(queue.device)
        self._doubles = doubles
        self._numbers: dict[int, int] = {}
        self.handles = [0]  # the driver's, for each buffer's number

    def origin(self, buffer: Any) -> int:
        """The position of a buffer's first byte. A sub-buffer lies inside its parent."""
        parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        handle = (buffer if parent is None else parent).int_ptr
        if handle not in self._numbers:
            self.handles.append(handle)
            self._numbers[handle] = len(self.handles) - 1
        return (self._numbers[handle] << OFFSET_BITS) + (0 if parent is None else buffer.get_info(cl.mem_info.OFFSET))

    def __call__(self, array: object) -> View:
        device = self._device
        if not isinstance(array, Array):
            kind = "a NumPy array on the host" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
            raise Unusable(f"is {kind}, but the optimizer runs on {device}. Move it with fo.to_device.", TypeError)
        dtype, size = array.dtype.name, array.dtype.itemsize
        if dtype not in ITEMSIZE:
            raise Unusable(f"has dtype {array.dtype}, which cannot be stepped on {device}. Use float32.", TypeError)
        if not array.dtype.isnative:
            raise Unusable(f"is byte-swapped, which {device} cannot read. Move it with fo.to_device.")
        if dtype == "float64" and not self._doubles:
            raise Unusable(f"is float64, which {device} does not have. Use float32.", TypeError)
        if len(array.strides) != len(array.shape) or any(step % size for step in (array.offset, *array.strides)):
            raise Unusable(
                f"has offset {array.offset} and strides {array.strides} on {device}, which are not whole elements "
                f"of {size} bytes along each axis. Copy it to a new array."
            )
        shape, strides = tuple(map(int, array.shape)), tuple(int(stride) // size for stride in array.strides)
        if not array.size:
            return View(dtype, shape, strides, True, 0, 0)
        buffer, offset = self._buffer(array), int(array.offset)
        writable = not buffer.get_info(cl.mem_info.FLAGS) & cl.mem_flags.READ_ONLY
        return View(dtype, shape, strides, writable, offset, self.origin(buffer) + offset)

    def _buffer(self, array: Array) -> Any:
        buffer: Any = array.base_data
        device = self._device
        if not isinstance(array.base_data, cl.MemoryObjectHolder) or isinstance(array.base_data, cl.Image):
            raise Unusable(
                f"is not in a buffer, and shared virtual memory cannot be stepped on {device}. "
                "Allocate it with fo.to_device, or without an SVM allocator."
            )
        context = buffer.get_info(cl.mem_info.CONTEXT)
        if context != self._context:
            raise Unusable(
                f"is in another OpenCL context, on {describe(context.devices[0])}, than the first parameter, on "
                f"{device}. Move it with fo.to_device(array, queue), giving that parameter's queue."
            )
        if buffer.get_info(cl.mem_info.FLAGS) & cl.mem_flags.WRITE_ONLY:
            raise Unusable(f"is in a WRITE_ONLY buffer, which kernels on {device} may not read. Use READ_WRITE.")
        (low, high), length = span(array), buffer.get_info(cl.mem_info.SIZE)
        if low < 0 or high > length:
            raise Unusable(
                f"reaches from byte {low:,} to {high:,} of a buffer of {length:,} bytes on {device}. "
                "Check its shape, strides and offset."
            )
        return buffer


class DeviceMatcher(Matcher):
    """An array that is the same object as last time is not looked at again: pyopencl never changes one's layout."""

    @staticmethod
    def record(array: Any, view: View) -> Any:
        return weakref.ref(array), view.position

    def _position(self, array: Any, record: Any) -> int:
        position: int = record[1] if record[0]() is array else UNSEEN
        return position
