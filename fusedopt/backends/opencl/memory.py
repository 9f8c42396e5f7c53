"""Packing arrays into buffers, and reading them back."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from . import devices
from .devices import describe, refuse_forked
from .programs import ZERO_TILE, byte_program

_ALIGNMENT = 64
# Arrays that start at the same place in a page contend for the same part of a CPU's cache, which cost AdamW a tenth.
_PAGE, _STAGGER, _LEAST_STAGGERED = 4096, 1280, 1 << 20  # bytes
_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
    cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
)


def limits(device: cl.Device) -> tuple[int, int]:
    """The bytes in the largest buffer, and in the whole device."""
    return device.max_mem_alloc_size, device.global_mem_size


def allocate(queue: cl.CommandQueue, sizes: Sequence[int], staggered: bool = False) -> list[tuple[cl.Buffer, int]]:
    """A buffer and an offset for each size, in zeroed memory that the device has really given.

    If `staggered`, each long array starts at another place in its page than the last.
    """
    refuse_forked()
    device = queue.device
    largest, capacity = limits(device)
    lengths: list[int] = []
    places = []
    for number, size in enumerate(map(int, sizes), 1):
        if size > largest:
            raise MemoryError(
                f"{size:,} bytes are needed in one piece, but {describe(device)} allows at most {largest:,} in a "
                "buffer. Split the tensor, or use a narrower dtype."
            )
        offset = -(-lengths[-1] // _ALIGNMENT) * _ALIGNMENT if lengths else largest
        if offset + max(size, 1) > largest:
            lengths.append(0)
            offset = 0
        if staggered and _LEAST_STAGGERED <= size <= largest - offset - _PAGE:
            offset += (number * _STAGGER - offset) % _PAGE
        lengths[-1] = offset + max(size, 1)
        places.append((len(lengths) - 1, offset))
    shortage = (
        f"{describe(device)} has no room for {sum(lengths):,} more bytes; it has {capacity:,} in all. "
        "Free other arrays, or use a narrower dtype or state_dtype."
    )
    if sum(lengths) > capacity:
        raise MemoryError(shortage)
    try:
        buffers = _zeroed(queue, lengths)
    except cl.Error as error:
        if error.code not in _EXHAUSTED:
            raise
        raise MemoryError(shortage) from error
    return [(buffers[index], offset) for index, offset in places]


def _zeroed(queue: cl.CommandQueue, lengths: list[int]) -> list[cl.Buffer]:
    # Drivers allocate at first use, so wait for the zeros, on a queue that the user's work does not hold up.
    filling = cl.CommandQueue(queue.context, queue.device)
    zero = byte_program(filling, "zero", devices.target_of(queue.device).team)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, length) for length in lengths]
    for buffer in buffers:
        zero.launch(filling, -(-buffer.size // ZERO_TILE), (buffer, np.int64(buffer.size)), []).wait()
    return buffers


def span(array: Array) -> tuple[int, int]:
    """The first byte of its buffer that an array with elements touches, and the byte after the last."""
    reaches = [int(length - 1) * int(stride) for length, stride in zip(array.shape, array.strides, strict=True)]
    offset = int(array.offset)
    low = offset + sum(reach for reach in reaches if reach < 0)
    return low, offset + sum(reach for reach in reaches if reach > 0) + array.dtype.itemsize


def download(array: Any) -> np.ndarray:
    """A copy of an array of any strides, once the work pending on it is done."""
    refuse_forked()
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, high = span(array)
    raw = np.empty(high - low, np.uint8)
    queue = array.queue or cl.CommandQueue(array.context)
    cl.enqueue_copy(queue, raw, array.base_data, src_offset=low, wait_for=list(array.events))
    values = np.ndarray(array.shape, array.dtype, raw, int(array.offset) - low, array.strides)
    return values if values.flags.forc else values.copy("K")


def upload(queue: cl.CommandQueue, arrays: Sequence[np.ndarray]) -> list[Array]:
    """Copies of arrays, packed together. They share a list of events, as slices of one array do."""
    events: list[cl.Event] = []
    copies = []
    for values, (buffer, offset) in zip(arrays, allocate(queue, [values.nbytes for values in arrays]), strict=True):
        order: Literal["C", "F"] = "F" if values.flags.fnc else "C"
        if values.size:
            cl.enqueue_copy(queue, buffer, values.ravel(order).view(np.uint8), dst_offset=offset)
        copies.append(Array(queue, values.shape, values.dtype, order, data=buffer, offset=offset, events=events))
    queue.finish()  # a blocking write promises only that the host's memory has been read
    return copies
