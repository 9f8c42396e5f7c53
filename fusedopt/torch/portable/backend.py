"""Describes and allocates tensors on any device, for a back end that has no kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from ...backends.protocol import ITEMSIZE, Backend, Mailbox, Unusable, View
from ...compiler.kernel import Target
from ...language.extents import Shape
from ..devices.cpu import as_array, as_tensor, dense_zeros, is_wrapper, view_of
from ..devices.routines import TorchRoutines
from .arrays import plain
from .evaluation import TorchEvaluation
from .operations import is_mature


class PortableBackend(Backend):
    name, has_kernels, offloads = "torch", False, False

    def __init__(self, place: torch.device, differentiable: bool) -> None:
        self.place, self.differentiable, self.lags = place, differentiable, place.type != "cpu"
        self.routines = TorchRoutines(self.array, False)
        self.device = "the CPU" if place.type == "cpu" else str(place)
        self.target = Target(0, wide="float64" if is_mature(place) else "float32")

    def table(self, *program: Any) -> TorchEvaluation:
        return TorchEvaluation(self, *program)

    def view(self, array: object) -> View:
        if not isinstance(array, torch.Tensor):
            raise Unusable(f"is a {type(array).__name__}, but must be a tensor on {self.device}.", TypeError)
        if array.device != self.place:
            raise Unusable(f"is on {array.device}, but the parameter is on {self.place}. Move it there.")
        return view_of(array, may_be_opaque=True)

    def own(self, array: object) -> View | None:
        is_there = isinstance(array, torch.Tensor) and array.device == self.place and not is_wrapper(array)
        return self.view(array)._replace(base=array) if is_there else None

    def zeros(self, dtype: str, shape: Shape, strides: Shape, is_large: bool) -> torch.Tensor:
        """A new tensor of state."""
        try:
            if is_mature(self.place):
                return dense_zeros(dtype, shape, strides, self.place)
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.place)
        except RuntimeError as error:  # which is all that most of torch's allocators raise
            raise MemoryError(f"{error}.") from None

    def holds(self, tensor: torch.Tensor, is_large: bool) -> bool:
        return tensor.device == self.place

    def allocate(self, sizes: Sequence[int]) -> list[View]:
        """Only totals lie in it."""
        with torch.inference_mode(False):
            rooms = [self.zeros(self.target.wide, (-(-n // ITEMSIZE[self.target.wide]),), (1,), False) for n in sizes]
        return [view_of(room, room, may_be_opaque=True) for room in rooms]

    def mailbox(self, words: int) -> Mailbox:
        return Mailbox(np.zeros(words, np.int64), View("int64", (words,), (1,), True, 0, 0))

    def array(self, view: View) -> torch.Tensor:
        return view.base

    @torch.inference_mode(False)  # in which the lazy device takes no view
    def fetch(self, array: Any) -> np.ndarray:
        return as_array(plain(array.detach(), []).cpu())

    def write(self, view: View, values: np.ndarray) -> None:
        with torch.no_grad():
            given = as_tensor(np.array(values)).to(view.base.dtype)
            view.base.copy_(given) if given.ndim else view.base.fill_(given.item())  # which does not wait

    def take(self, views: Sequence[View], arrays: Sequence[Any]) -> bool:
        """Copy loaded state so that it keeps its history for autograd, as in torch. Returns whether it has one."""
        if follows := self.differentiable and arrays[0].requires_grad:
            with torch.enable_grad():
                views[0].base.copy_(arrays[0].to(views[0].base.dtype).reshape(views[0].shape))
        return bool(follows)

    @torch.inference_mode(False)
    def fetch_later(self, view: View) -> Callable[[], np.ndarray]:
        return functools.partial(self.fetch, view.base.detach().reshape(-1).clone())

    def _has_no_kernels(self, *_: Any) -> NoReturn:
        raise TypeError("the torch back end has no kernels.")

    for_array = prepare = source = assembly = _has_no_kernels  # type: ignore[assignment]
