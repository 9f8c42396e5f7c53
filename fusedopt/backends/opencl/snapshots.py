"""Keeps a step's reports on the device until someone reads them."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ..protocol import View
from . import memory
from .programs import Program, byte_program
from .timeline import Timeline

_FIRST_BYTES = 8192  # of the slots of one size. They double when all are taken

_Slot = tuple[cl.Buffer, int]


class Snapshots:
    """Copies go to slots that are used again and again.

    With some drivers the host waits for the queue when it reads into its own memory, and when a buffer is first used or
    is freed. So a step does none of these.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._free: dict[int, dict[_Slot, object]] = defaultdict(dict)  # by their size
        self._taken: dict[_Slot, object] = {}
        self._slots: dict[int, int] = defaultdict(int)

    def take(self, view: View) -> Callable[[], np.ndarray]:
        """What reads the values that a small, flat view has after the work so far."""
        queue, shape, dtype = self._timeline.queue, view.shape, view.dtype
        size = 1 << (view.nbytes - 1).bit_length()
        free = self._free[size]
        if not free:
            more = self._slots[size] or max(_FIRST_BYTES // size, 1)
            ((buffer, start),) = memory.allocate(queue, [more * size])
            free |= {(buffer, start + slot * size): None for slot in range(more)}
            self._slots[size] += more
        slot = buffer, offset = free.popitem()[0]
        arguments = (buffer, np.int64(offset), view.base, np.int64(view.address), np.int64(view.nbytes))
        copied = self._timeline.enqueue(self._copy.launch, 1, arguments)
        queue.flush()

        def read() -> np.ndarray:
            return memory.download(Array(queue, shape, dtype, data=buffer, offset=offset, events=[copied]))

        # The timeline puts the slot's next copy after this one. A callback in Python would swallow Ctrl-C.
        self._taken[slot] = weakref.ref(read, functools.partial(free.__setitem__, slot))
        return read

    @functools.cached_property
    def _copy(self) -> Program:
        return byte_program(self._timeline.queue, "copy", 1)
