"""The CUDA back end's side of the protocol."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...codegen import nvptx
from ...compiler.kernel import Kernel
from .. import dlpack
from ..host import dtype_named
from ..llvm.nvptx import annotated_ptx
from ..overlap import reach
from ..protocol import ITEMSIZE, Launch, Mailbox, Unusable, View
from ..routines import Routines
from ..streams import StreamBackend
from . import driver
from .launches import MOST_BLOCKS, Arguments, DeviceMailbox, Ready, function_for
from .libraries import Library, library_for
from .queue import Queue
from .sorting import FEWEST_KEYS, sorting

_ALIGNMENT = 256
_SPARES, _SPARE_BYTES = 256, 8  # places for the totals of reports


class CudaBackend(StreamBackend):
    name = "cuda"
    suffix = "ll"
    target = nvptx.TARGET

    def __init__(self, library: Library) -> None:
        self.library, self.matcher = library, library.matcher
        self._device = driver.device(library.ordinal)
        self.device = self._device.name
        self.queue = Queue(self._device, library)
        self._functions: weakref.WeakKeyDictionary[Kernel, int] = weakref.WeakKeyDictionary()
        self._guest_types: set[type] = set()  # of the arrays of other libraries that it has seen
        self._guests: list[Any] = []
        self._spare: list[View] = []
        self._skip = 0  # the address of the word that launches look at first
        self.captured = []

    @classmethod
    def for_array(cls, array: object, threads: int | None) -> "CudaBackend":
        place = dlpack.place_of(array)
        if place is None or place[0] != dlpack.CUDA:
            raise Unusable("is not on a CUDA device. Move it there with torch, CuPy or another library.", TypeError)
        return cls(library_for(array, place[1]))

    @functools.cached_property
    def routines(self) -> Routines:
        return self.library.routines(self._device.capability)

    def view(self, array: object) -> View:
        view = self.library.view(array) or self._view_guest(array)
        if view.address % ITEMSIZE[view.dtype] and view.nbytes:
            raise Unusable(f"starts at an address that {self.device} cannot read {view.dtype} from. Pass a copy.")
        return view

    def own(self, array: object) -> View | None:
        return self.library.view(array)

    def _view_guest(self, array: object) -> View:
        place = dlpack.place_of(array)
        if place is None:
            raise Unusable(f"is a {type(array).__name__}, not an array on {self.device}. Move it there.", TypeError)
        if place != (dlpack.CUDA, self.library.ordinal):
            raise dlpack.misplaced(place, self.device)
        self._guest_types.add(type(array))
        return dlpack.view_of(array, self.library.stream() or 1)  # DLPack's number for the default stream

    def allocate(self, sizes: Sequence[int]) -> list[View]:
        *offsets, total = itertools.accumulate((-(-int(size) // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        try:
            with self.queue.turn():
                owner, start = self.library.allocate(total or _ALIGNMENT)
        except MemoryError as error:
            raise MemoryError(
                f"{self.device} has no room for {total:,} more bytes. "
                "Free other arrays, or use a narrower dtype or state_dtype."
            ) from error
        return [
            View("uint8", (size,), (1,), True, start + offset, start + offset, owner)
            for size, offset in zip(sizes, offsets, strict=True)
        ]

    def mailbox(self, words: int) -> Mailbox:
        return DeviceMailbox(words, self.allocate([8 * words])[0].part(0, "int64", (words,), (1,)), self.queue)

    def array(self, view: View) -> Any:
        return self.library.array(view)

    def upload(self, values: np.ndarray) -> Any:
        """A copy of a dense array, in the same memory order."""
        strides = tuple(stride // values.itemsize for stride in values.strides)
        view = self.allocate([values.nbytes])[0].part(0, values.dtype.name, values.shape, strides)
        self.write(view, values)
        return self.array(view)

    def fetch(self, array: Any) -> np.ndarray:
        return self._download(self.view(array))

    def _download(self, view: View) -> np.ndarray:
        low, high = reach(view)
        raw = np.empty(high - low, np.uint8)
        if raw.size:
            with self.queue.turn() as turn:
                turn.refuse_capture()
                self._device.copy(raw.ctypes.data, view.address + low, raw.size, turn.stream)
                turn.wait()
        values = _over(raw, view, -low)
        return values if values.flags.forc else values.copy("K")

    def write(self, view: View, values: np.ndarray) -> None:
        if view.nbytes:
            raw = np.empty(view.nbytes, np.uint8)
            _over(raw, view)[...] = values
            with self.queue.turn() as turn:
                turn.refuse_capture()
                self._device.copy(view.address, raw.ctypes.data, raw.size, turn.stream)

    def fetch_later(self, view: View) -> Callable[[], np.ndarray]:
        copy = self._snapshot(view)
        with self.queue.turn() as turn:
            if turn.is_captured:  # each replay makes the copy again
                return functools.partial(self._download, copy)
            made = driver.Event(self._device)
            made.record(turn.stream)
        # A finalizer may hold this, so it must not lead back to the optimizer.
        return functools.cache(functools.partial(_read_aside, self._device, copy, made))

    def is_capturing(self) -> bool:
        return self.queue.is_capturing()

    def watch(self, view: View) -> Callable[[], np.ndarray]:
        return functools.partial(_read_aside, self._device, view, self.queue.done)

    def peek(self, view: View) -> np.ndarray:
        return self.watch(view)() if self.is_capturing() else self._download(view)

    def poke(self, view: View, values: np.ndarray) -> None:
        if self.is_capturing():
            self._device.copy_aside(view.address, values.ctypes.data, view.nbytes, self.queue.done)
        else:
            self.write(view, values)

    def sort_rows(self, indices: View, rows: int, capacity: int, index: Mapping[str, int]) -> None:
        keys = self.allocate([8 * max(capacity, FEWEST_KEYS)])[0]
        self.launch(sorting(self._device, indices, rows, capacity, keys, index))

    def _snapshot(self, view: View) -> View:
        """A copy on the device of a small, flat view."""
        with self.queue.turn() as turn:
            room = self._spare.pop() if self._spare and view.nbytes <= _SPARE_BYTES else self.allocate([view.nbytes])[0]
            self._device.copy(room.address, view.address, view.nbytes, turn.stream)
        self.captured += [room] * turn.is_captured
        return room.part(0, view.dtype, view.shape, view.strides)

    def prepare(self, launches: Sequence[Launch], table: Mailbox) -> Callable[[], object]:
        ready = []
        for kernel, start, jobs, tiles, _ in (launch for launch in launches if launch.tiles):
            if tiles > MOST_BLOCKS:
                raise ValueError(f"{tiles:,} tiles are too many for a launch. Make the arrays contiguous.")
            if kernel not in self._functions:
                self._functions[kernel] = function_for(self._device, nvptx.render(kernel, annotated=False))
            arguments = Arguments([table.view.address + 8 * start, jobs, 0])
            ready.append((self._functions[kernel], tiles, kernel.team, arguments))
        return functools.partial(self._run, ready)

    def _run(self, launches: Sequence[Ready]) -> None:
        for *_, arguments in launches:
            arguments.words[2] = self._skip
        self.launch(launches)

    @contextlib.contextmanager
    def unless(self, word: View) -> Iterator[None]:
        self._skip = word.address
        try:
            yield
        finally:
            self._skip = 0

    def launch(self, launches: Sequence[Ready]) -> None:
        with self.queue.turn() as turn:
            for function, blocks, threads, arguments in launches:
                self._device.launch(function, blocks, threads, turn.stream, arguments.pointers)

    def source(self, kernel: Kernel) -> str:
        return nvptx.render(kernel, annotated=True)

    def assembly(self, kernel: Kernel) -> str:
        return annotated_ptx(self.source(kernel), self._device.capability)

    def begin(self, arrays: list[Any]) -> None:
        self._guests = [array for array in arrays if type(array) in self._guest_types] if self._guest_types else []
        if len(self._spare) < _SPARES // 2 and not self.queue.is_capturing():  # lest memory run out after the writes
            block = self.allocate([_SPARES * _SPARE_BYTES])[0]
            self._spare = [block.part(i * _SPARE_BYTES, "uint8", (), ()) for i in range(_SPARES)]

    def end(self) -> None:
        guests, self._guests = self._guests, []
        # We can tell no other library to wait for our stream, so the host waits if we may have written its arrays.
        if not all(map(dlpack.is_immutable, guests)):
            with self.queue.turn() as turn:
                turn.wait()
        elif guests:
            self.queue.keep(guests)


def _read_aside(device: driver.Device, view: View, written: driver.Event) -> np.ndarray:
    """Read a flat view once that event has passed, without waiting for what the user has queued since."""
    values = np.empty(view.shape, view.dtype)
    device.copy_aside(values.ctypes.data, view.address, view.nbytes, written)
    return values


def _over(raw: np.ndarray, view: View, offset: int = 0) -> np.ndarray:
    strides = [stride * ITEMSIZE[view.dtype] for stride in view.strides]
    return np.ndarray(view.shape, dtype_named(view.dtype), raw, offset, strides if raw.size else None)
