"""The back ends of one optimizer: the CPU's, and one for each CUDA device that has a parameter."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..backends.cuda import CudaBackend
from ..backends.cuda.libraries import Library
from ..backends.dlpack import as_numpy
from ..backends.host import dtype_named
from ..backends.overlap import reach
from ..backends.protocol import Backend, Matcher, Unusable, View
from ..backends.routines import Routines
from . import cuda
from .backend import TorchBackend, Unfetched, as_array, as_tensor, view_of
from .matcher import tensor_matcher
from .routines import TorchRoutines


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """torch's too, as tools that search for a batch size catch that."""


class TorchLibrary(Library):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.device = torch.device("cuda", ordinal)
        self._blocks: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._streams: set[int] = set()  # that torch knows all of the blocks to be used on

    @staticmethod
    def has_cuda() -> bool:
        return cuda.is_available()

    def stream(self) -> int:
        stream = cuda.current_stream(self.ordinal)
        if stream not in self._streams:
            for block in list(self._blocks.values()):
                cuda.record_stream(block)
            self._streams.add(stream)
        return stream

    def view(self, array: object) -> View | None:
        return view_of(array) if isinstance(array, torch.Tensor) and array.device == self.device else None

    def matcher(self, count: int, pairs: int) -> Matcher:
        return tensor_matcher(count, pairs)

    def allocate(self, size: int) -> tuple[Any, int]:
        try:
            with torch.inference_mode(False):
                block = torch.zeros(size, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        self._blocks[id(block)], self._streams = block, {cuda.current_stream(self.ordinal)} & self._streams
        return block, block.data_ptr()

    def array(self, view: View) -> torch.Tensor:
        """In a storage of its own: `torch.save` would write the whole block, and refuses one with several dtypes."""
        dtype, (_, end) = getattr(torch, view.dtype), reach(view)
        with torch.inference_mode(False):
            if not end:
                return torch.empty(view.shape, dtype=dtype, device=self.device)
            start = view.address - view.base.data_ptr()
            storage = view.base.untyped_storage()[start : start + end]
            return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, view.shape, view.strides)

    def routines(self, capability: int) -> Routines:
        return TorchRoutines(self.array, capability >= 80)


class TorchCudaBackend(CudaBackend):
    """Takes only torch's tensors, and only those on its device."""

    def __init__(self, ordinal: int, offload: bool) -> None:
        super().__init__(TorchLibrary(ordinal))
        self._offload = offload

    def view(self, array: object) -> View:
        if not isinstance(array, torch.Tensor):
            raise Unusable(f"is a {type(array).__name__}, but must be a tensor on {self.device}.", TypeError)
        if not array.is_cuda or array.get_device() != self.library.ordinal:
            raise Unusable(f"is on {array.device}, but the parameter is on cuda:{self.library.ordinal}. Move it there.")
        return super().view(array)

    def allocate_state(self, sizes: Sequence[int]) -> list[View]:
        if not self._offload:
            return self.allocate(sizes)
        try:
            return self.allocate_with(self._pinned, sizes)
        except MemoryError:
            raise MemoryError(f"the host cannot pin {sum(sizes):,} more bytes, which offload=True needs.") from None

    def _pinned(self, size: int) -> tuple[np.ndarray, int]:
        """From the driver, as torch's allocator would round the size up to a power of two."""
        memory = np.frombuffer(memoryview(self.queue.device.allocate_pinned(size, self.queue.done)), np.uint8)
        return memory, memory.ctypes.data

    def array(self, view: View) -> torch.Tensor:
        is_pinned = isinstance(view.base, np.ndarray)
        return as_tensor(as_numpy(view, view.base, dtype_named(view.dtype)) if is_pinned else super().array(view))

    def fetch(self, array: Any) -> np.ndarray:
        if array.is_cuda:
            return super().fetch(array)
        self.wait()
        return as_array(array)

    def take(self, views: Sequence[View], arrays: Sequence[Any]) -> bool:
        for view, array in zip(views, arrays, strict=True):  # the host rounds, so that all back ends do it alike
            if not isinstance(array, Unfetched) or view.dtype not in (_name(array.tensor.dtype), "float32", "float64"):
                return False
        with self.queue.turn() as turn, torch.inference_mode():
            turn.refuse_capture()
            for view, array in zip(views, arrays, strict=True):
                self.array(view).copy_(array.tensor.reshape(view.shape))
        return True

    def copy(self, view: View, other: Backend, source: View) -> None:
        with self.queue.turn():
            copy(self.array(view), as_tensor(other.array(source)))

    def wait(self) -> None:
        with self.queue.turn() as turn:
            turn.wait()


def copy(result: torch.Tensor, source: torch.Tensor) -> None:
    """Of a few bytes, after the work on both devices' current streams. The host waits only if they are for the CPU."""
    with torch.inference_mode():
        result.copy_(source, non_blocking=result.is_cuda)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Devices:
    def __init__(self, offload: bool) -> None:
        self.cpu, self._offload = TorchBackend(), offload
        self.cuda: dict[int, TorchCudaBackend] = {}

    def backend_of(self, tensor: torch.Tensor) -> Backend:
        """A device is not touched until it has a parameter."""
        if not tensor.is_cuda:
            return self.cpu
        if (ordinal := tensor.get_device()) not in self.cuda:
            self.cuda[ordinal] = TorchCudaBackend(ordinal, self._offload)
        return self.cuda[ordinal]

    def wait_for_offloaded(self) -> None:
        """torch takes such state for any CPU tensor, and would read or write it while kernels still do."""
        for backend in self.cuda.values() if self._offload else ():
            backend.wait()
