"""The LLVM back end, on torch's tensors and torch's threads."""

import math
from typing import Any

import numpy as np
import torch

from ...backends.host import dtype_named, prefer_huge_pages
from ...backends.llvm import LlvmBackend
from ...backends.overlap import reach
from ...backends.protocol import ITEMSIZE, OPAQUE, Unusable, View
from ...backends.routines import Routines
from ...compiler.layout import dense_strides
from ...language.extents import Shape
from .matcher import tensor_matcher
from .routines import TorchRoutines, is_cpu_fast_in_bfloat16

_DTYPES = {getattr(torch, name): name for name in ITEMSIZE}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def unsupported(tensor: torch.Tensor) -> str | None:
    """Why no back end can step it, if none can."""
    if tensor.is_meta:
        return "is on the device meta, which holds no values. Give the model real ones first, as with to_empty()."
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return "is a FakeTensor, which has no memory of its own. Use a real tensor."
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialized yet. Run the lazy module once first."
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        return f"has the layout {layout}. Parameters must be dense, and gradients dense or sparse COO."
    return None


def view_of(tensor: torch.Tensor, base: object = None, may_be_opaque: bool = False) -> View:
    """Describe a tensor, or raise `Unusable`. Only the torch back end takes an opaque one, which has no address."""
    if fault := unsupported(tensor):
        raise Unusable(fault)
    wraps, dtype = is_wrapper(tensor), _DTYPES.get(tensor.dtype)
    if wraps and not may_be_opaque:
        raise Unusable(f"is a {type(tensor).__name__}, which has no memory of its own. Use a plain tensor.", TypeError)
    if not dtype:
        raise Unusable(f"has dtype {tensor.dtype}. Use float32, float64, float16 or bfloat16.", TypeError)
    if tensor.is_neg():
        raise Unusable("is a lazily negated view. Use its .resolve_neg().")
    if wraps or not (tensor.is_cpu or tensor.is_cuda):
        if not may_be_opaque:
            raise Unusable(f"is on the device {tensor.device}, but the parameter is not. Move it.")
        return View(dtype, tuple(tensor.shape), tensor.stride(), True, OPAQUE, id(tensor), base)
    address, storage = tensor.data_ptr(), tensor.untyped_storage()
    view, start = View(dtype, tuple(tensor.shape), tensor.stride(), True, address, address, base), storage.data_ptr()
    if 0 not in view.shape and not (start and address + reach(view)[1] <= start + storage.nbytes()):
        raise Unusable("has a storage that was freed or shrunk, and no longer holds all of its elements.")
    return view


class TorchBackend(LlvmBackend):
    """The CPU's back end. It takes tensors, and also NumPy arrays, in which it keeps its own memory."""

    offloads = False

    def __init__(self) -> None:
        super().__init__(torch.get_num_threads())
        self.matcher = tensor_matcher()
        if torch.backends.openmp.is_available():
            self.use_openmp_of(torch.__file__)

    @property
    def routines(self) -> Routines:
        tensors: dict[object, torch.Tensor] = {}  # a program's calls take the same few views again and again

        def tensor(view: View) -> torch.Tensor:
            if (key := (view.address, view.layout)) not in tensors:
                tensors[key] = as_tensor(self.array(view))
            return tensors[key]

        return TorchRoutines(tensor, is_cpu_fast_in_bfloat16())

    def view(self, array: object) -> View:
        if not isinstance(array, torch.Tensor):
            return super().view(array)
        if array.is_cuda:
            raise Unusable(f"is on {array.device}, but the parameter is on the CPU. Move it there.")
        return view_of(array)

    def fetch(self, array: object) -> np.ndarray:
        return as_array(array) if isinstance(array, torch.Tensor) else super().fetch(array)

    def zeros(self, dtype: str, shape: Shape, strides: Shape, is_large: bool) -> torch.Tensor:
        """A new tensor of state."""
        try:
            tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
        except RuntimeError as error:  # which is all that torch's allocator raises
            raise MemoryError(f"{error}.") from None
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor.zero_()

    def holds(self, tensor: torch.Tensor, is_large: bool) -> bool:
        """Whether a tensor of state is where this back end's state belongs."""
        return tensor.is_cpu


def dense_zeros(dtype: str, shape: Shape, strides: Shape, device: Any) -> torch.Tensor:
    if strides == dense_strides(shape):
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
    return torch.zeros(math.prod(shape), dtype=getattr(torch, dtype), device=device).as_strided(shape, strides)


def as_tensor(array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """The array as a tensor that shares its memory."""
    if isinstance(array, torch.Tensor):
        return array
    if not array.size:  # torch.save takes two storages at one address for the same
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if array.itemsize == 2 and array.dtype.name == "bfloat16":  # the name is slow to find
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor as a NumPy array, which shares its memory if that is on the CPU."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    return tensor.numpy(force=True)
