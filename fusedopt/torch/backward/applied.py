"""Stands in for the gradients that `in_backward` has applied and freed, between `backward()` and `step()`.

The smallest stepped parameter gets a `.grad` of zeros but for one value, the norm of all those gradients. So a script
that logs the model's norm, or looks for NaN, sees the truth. Clipping changes the stand-in just when it would have
changed the step, and that is how it is noticed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..distributed.meshes import block_of, is_dtensor, local_of, splits_of


class StandIn(NamedTuple):
    param: Any
    grad: Any
    norm: torch.Tensor
    version: int

    def is_intact(self) -> bool:
        if (grad := self.param.grad) is None:
            return False
        local = local_of(grad)
        if local.is_cuda and grad is self.grad and _version(grad) == self.version:
            return True  # to read it would make the host wait
        return not local.numel() or bool(torch.isclose(local[(0,) * local.ndim], self.norm, 0, 0, equal_nan=True))


class Applied:
    """The norms of one step's applied gradients. Those that lie alike, on a device or a mesh, share a stand-in."""

    def __init__(self) -> None:
        self._norms: dict[object, list[torch.Tensor]] = {}
        self._squares: dict[object, list[torch.Tensor]] = {}
        self._smallest: dict[object, Any] = {}
        self._stand_ins: list[StandIn] = []

    def add_measured(self, params: Sequence[Any], squares: torch.Tensor) -> None:
        """Like `add`, for plain tensors on one device. `squares` is the kernels' sum of their gradients' squares."""
        place = squares.device, False
        self._squares.setdefault(place, []).append(squares)
        if dense := [param for param in params if param.grad is not None and not param.grad.is_sparse]:
            self._smallest[place] = min([self._smallest.get(place, dense[0]), *dense], key=_plain_cost)

    @torch.no_grad()
    def add(self, params: Sequence[Any]) -> None:
        """Call it before their gradients are freed."""
        grads: dict[object, list[torch.Tensor]] = {}
        for param in params:
            if (grad := param.grad) is None:
                continue
            place: object = param.device, is_dtensor(param) and (param.device_mesh, param.placements)
            if is_dtensor(grad) and grad.placements != param.placements:
                grad = grad.redistribute(param.device_mesh, param.placements)
            grads.setdefault(place, []).append(grad.coalesce().values() if grad.is_sparse else local_of(grad))
            if not grad.is_sparse:  # a dense stand-in for a table would cost more than its step
                self._smallest[place] = min(self._smallest.get(place, param), param, key=_cost)
        for place, own in grads.items():
            self._norms.setdefault(place, []).append(torch.nn.utils.get_total_norm(own).double())

    @torch.no_grad()
    def show(self) -> None:
        for place, param in self._smallest.items():
            local = local_of(grad := torch.zeros_like(param))
            measured = [torch.cat(self._squares[place]).sum().sqrt().double()] if place in self._squares else []
            norm = torch.linalg.vector_norm(torch.stack(self._norms.get(place, []) + measured)).to(local.dtype)
            if local.numel():
                local[(0,) * local.ndim].copy_(norm)
            param.grad = grad
            self._stand_ins.append(StandIn(param, grad, norm, _version(grad)))

    def hide(self) -> bool:
        """Take the stand-ins away. Returns whether they were as they had been shown."""
        if not self._stand_ins:
            return True
        are_intact = all(stand_in.is_intact() for stand_in in self._stand_ins)
        while self._stand_ins:
            self._stand_ins.pop().param.grad = None
        return are_intact


def _version(grad: Any) -> int:
    return grad._version + local_of(grad)._version


def _plain_cost(param: Any) -> float:
    return param.numel() or math.inf


def _cost(param: Any) -> tuple[bool, int]:
    """Equal on all ranks. A parameter of which some rank has nothing cannot show that rank's norm."""
    last = [split._replace(place=len(split.ranks) - 1) for split in splits_of(param)]
    return 0 in block_of(param.shape, last)[1], param.numel()
