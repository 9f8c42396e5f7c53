"""The back ends of one optimizer: the CPU's, one for each CUDA device in use, and torch's for the rest."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...backends.cuda import CudaBackend
from ...backends.cuda.libraries import Library
from ...backends.dlpack import as_numpy
from ...backends.host import dtype_named
from ...backends.overlap import reach
from ...backends.protocol import ITEMSIZE, Backend, Unusable, View
from ...backends.routines import Routines
from ...language.extents import Shape
from ...runtime.hyper import dtype_name
from ...runtime.journal import logger
from ..portable.backend import PortableBackend
from . import cuda
from .cpu import TorchBackend, as_array, as_tensor, dense_zeros, has_kernels, is_wrapper, view_of
from .matcher import AnyMatcher, tensor_matcher
from .routines import TorchRoutines


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """A `MemoryError` that is also torch's own error, which tools that search for a batch size catch."""


class TorchLibrary(Library):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.device, self.matcher = torch.device("cuda", ordinal), tensor_matcher()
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

    def allocate(self, size: int) -> tuple[Any, int]:
        block = self.zeros("uint8", (size,), (1,))
        return block, block.data_ptr()

    def zeros(self, dtype: str, shape: Shape, strides: Shape) -> torch.Tensor:
        try:
            with torch.inference_mode(False):
                block = dense_zeros(dtype, shape, strides, self.device)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        if block.numel():
            self._blocks[id(block)], self._streams = block, {cuda.current_stream(self.ordinal)} & self._streams
        return block

    def array(self, view: View) -> torch.Tensor:
        """The view as a tensor with a storage of its own, or `torch.save` would write or refuse the whole block."""
        dtype, (_, end) = getattr(torch, view.dtype), reach(view)
        with torch.inference_mode(False):
            if not end:
                return torch.empty(view.shape, dtype=dtype, device=self.device)
            start = view.address - view.base.untyped_storage().data_ptr()
            storage = view.base.untyped_storage()[start : start + end]
            return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, view.shape, view.strides)

    def routines(self, capability: int) -> Routines:
        return TorchRoutines(self.array, capability >= 80)


class TorchCudaBackend(CudaBackend):
    """One CUDA device's back end. It takes only torch's tensors on that device."""

    def __init__(self, ordinal: int, offload: bool) -> None:
        super().__init__(TorchLibrary(ordinal))
        self.offloads = offload

    def view(self, array: object) -> View:
        if not isinstance(array, torch.Tensor):
            raise Unusable(f"is a {type(array).__name__}, but must be a tensor on {self.device}.", TypeError)
        if not array.is_cuda or array.get_device() != self.library.ordinal:
            raise Unusable(f"is on {array.device}, but the parameter is on cuda:{self.library.ordinal}. Move it there.")
        return super().view(array)

    def zeros(self, dtype: str, shape: Shape, strides: Shape, is_large: bool) -> torch.Tensor:
        """A new tensor of state. Pinned memory is the driver's, as torch's would be rounded up to a power of two."""
        size = math.prod(shape) * ITEMSIZE[dtype]
        try:
            with self.queue.turn():
                if not (self.offloads and is_large and size):
                    return self.library.zeros(dtype, shape, strides)  # type: ignore[attr-defined]
                memory = np.frombuffer(memoryview(self.queue.device.allocate_pinned(size, self.queue.done)), np.uint8)
        except MemoryError:
            if self.offloads and is_large:
                raise MemoryError(f"the host cannot pin {size:,} more bytes, which offload=True needs.") from None
            raise MemoryError(f"{self.device} has no room for {size:,} more bytes.") from None
        return torch.from_numpy(memory).view(getattr(torch, dtype)).as_strided(shape, strides)

    def holds(self, tensor: torch.Tensor, is_large: bool) -> bool:
        """Whether a tensor of state is where this back end's state belongs."""
        if self.offloads and is_large and tensor.numel():
            return tensor.is_cpu and tensor.is_pinned()
        return tensor.is_cuda and tensor.get_device() == self.library.ordinal

    def array(self, view: View) -> torch.Tensor:
        return as_tensor(
            as_numpy(view, view.base, dtype_named(view.dtype)) if view.base.is_cpu else super().array(view)
        )

    def fetch(self, array: Any) -> np.ndarray:
        if array.is_cuda:
            return super().fetch(array)
        self.wait()
        return as_array(array)

    def take(self, views: Sequence[View], arrays: Sequence[Any]) -> bool:
        pairs = list(zip(views, arrays, strict=True))
        if any(view.dtype not in (dtype_name(array.dtype), "float32", "float64") for view, array in pairs):
            return False  # the host rounds, so that all back ends do it alike
        with self.queue.turn() as turn, torch.inference_mode():
            turn.refuse_capture()
            for view, array in pairs:
                self.array(view).copy_(array.reshape(view.shape))
        return True

    def copy(self, view: View, other: Backend, source: View) -> None:
        with self.queue.turn():
            copy(self.array(view), as_tensor(other.array(source)))

    def wait(self) -> None:
        with self.queue.turn() as turn:
            turn.wait()


def copy(result: torch.Tensor, source: torch.Tensor) -> None:
    """Copy a few bytes after the work on both devices' current streams. The host waits only for a CPU `result`."""
    with torch.inference_mode():
        if result.dtype != source.dtype:  # on the CPU, as a device may have no float64
            source = source.cpu().to(result.dtype)
        result.copy_(source, non_blocking=result.is_cuda)


class Devices:
    def __init__(self, offload: bool, is_forced: bool = False, differentiable: bool = False) -> None:
        """If `is_forced`, all tensors get the torch back end."""
        self.cpu, self._offload, self.differentiable = TorchBackend(), offload, differentiable
        self.cuda: dict[int, TorchCudaBackend] = {}
        self.portable: dict[torch.device, PortableBackend] = {}
        self._is_forced = is_forced or differentiable

    def backend_for(self, tensor: torch.Tensor, name: str) -> Backend:
        """The back end for a parameter: one with kernels if those can reach its memory, and else torch's."""
        device = tensor.device
        if has_kernels(device) and not (self._is_forced or is_wrapper(tensor)):
            return self.backend_on(device)
        if self._offload and device.type != "cpu":
            raise Unusable("needs the torch back end, which cannot keep state on the host. Leave out offload=True.")
        if is_wrapper(tensor) or device.type not in ("cpu", "cuda"):
            self.cpu.matcher = AnyMatcher
        if device not in self.portable:
            self.portable[device] = PortableBackend(device, self.differentiable)
            if not self._is_forced:
                kind = f"a {type(tensor).__name__}" if is_wrapper(tensor) else f"on {device}"
                logger.info('"%s" is %s, which no kernel can reach. The torch back end steps such tensors.', name, kind)
        return self.portable[device]

    def backend_on(self, device: torch.device) -> Backend:
        """The back end with kernels for a device. It is made on first use, so that no other GPU is touched."""
        if device.type != "cuda":
            return self.cpu
        if (ordinal := device.index) not in self.cuda:
            self.cuda[ordinal] = TorchCudaBackend(ordinal, self._offload)
        return self.cuda[ordinal]

    def wait_for_offloaded(self) -> None:
        """Wait until no kernel uses offloaded state. torch takes that for ordinary CPU tensors, and would not."""
        for backend in self.cuda.values() if self._offload else ():
            backend.wait()
