"""The OpenCL back end's side of the protocol."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ...codegen.opencl import render
from ...compiler.kernel import Kernel
from ..protocol import ITEMSIZE, Backend, Launch, Mailbox, Unusable, View
from ..routines import Routines
from . import devices, memory
from .launches import DeviceMailbox, Launcher
from .programs import Program, program_for
from .routines import OpenclRoutines
from .snapshots import Snapshots
from .timeline import Timeline
from .views import DeviceMatcher, Viewer


class OpenclBackend(Backend):
    name = "opencl"
    suffix = "cl"
    queued = True
    matcher = DeviceMatcher

    def __init__(self, array: object) -> None:
        """Runs on the queue of `array`, the first parameter. Raises `Unusable` if it has none."""
        if not isinstance(array, Array):
            raise Unusable("is not on an OpenCL device. Move the parameters with fo.to_device.", TypeError)
        if array.queue is None:
            raise Unusable("has no queue to run on. Give it one with array.with_queue(queue).")
        self._queue = array.queue
        self.device = devices.describe(self._queue.device)
        self.target = devices.target_of(self._queue.device)
        self._viewer = Viewer(self._queue, doubles=self.target.wide == "float64")
        self._timeline = Timeline(self._queue)
        self._snapshots = Snapshots(self._timeline)
        self._program: Callable[[Kernel], Program] = functools.lru_cache(256)(
            functools.partial(program_for, self._queue)
        )

    @property
    def routines(self) -> Routines:
        return OpenclRoutines(self._timeline, self.array)

    @classmethod
    def for_array(cls, array: object, threads: int | None) -> "OpenclBackend":
        return cls(array)

    def view(self, array: object) -> View:
        return self._viewer(array)

    def allocate(self, sizes: Sequence[int]) -> list[View]:
        return [
            View("uint8", (size,), (1,), True, offset, self._viewer.origin(buffer) + offset, buffer)
            for size, (buffer, offset) in zip(sizes, memory.allocate(self._queue, sizes, staggered=True), strict=True)
        ]

    def mailbox(self, words: int) -> Mailbox:
        (view,) = self.allocate([8 * words])
        return DeviceMailbox(words, view.part(0, "int64", (words,), (1,)), self._timeline)

    def array(self, view: View) -> Array:
        return Array(
            self._queue,
            view.shape,
            view.dtype,
            data=view.base,
            offset=view.address,
            strides=_byte_strides(view),
            events=self._timeline.events,
        )

    def fetch(self, array: Any) -> np.ndarray:
        return memory.download(array)

    def write(self, view: View, values: np.ndarray) -> None:
        if view.nbytes:
            raw = np.empty(view.nbytes, np.uint8)
            np.ndarray(view.shape, view.dtype, raw, 0, _byte_strides(view))[...] = values
            self._timeline.enqueue(cl.enqueue_copy, view.base, raw, dst_offset=view.address, is_blocking=False)
            self._queue.flush()

    def fetch_later(self, view: View) -> Callable[[], np.ndarray]:
        return self._snapshots.take(view)

    def prepare(self, launches: Sequence[Launch], table: Mailbox) -> Callable[[], object]:
        assert isinstance(table, DeviceMailbox)
        return Launcher([(each, self._program(each.kernel)) for each in launches], table, self._viewer, self._timeline)

    def source(self, kernel: Kernel) -> str:
        team = self._program(kernel).team if kernel.team > 1 else 1
        return render(dataclasses.replace(kernel, team=team), annotated=True)

    def assembly(self, kernel: Kernel) -> str | bytes:
        """The driver's binary, as text if it is, like NVIDIA's PTX."""
        binary = self._program(kernel).binary
        text = binary.rstrip(b"\0")
        return text.decode() if text.isascii() and b"\0" not in text else binary

    def begin(self, arrays: list[Any]) -> None:
        self._timeline.begin(arrays)

    def end(self) -> None:
        self._timeline.end()


def _byte_strides(view: View) -> tuple[int, ...]:
    return tuple(stride * ITEMSIZE[view.dtype] for stride in view.strides)
