"""Stands in for the gradients that `in_backward` has applied and freed, between `backward()` and `step()`.

The smallest stepped parameter gets a `.grad` of zeros but for one value, the norm of all those gradients. So a script
that logs the model's norm, or looks for NaN, sees the truth. Clipping changes the stand-in just when it would have
changed the step, and that is how it is noticed.
"""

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
        if not local.is_cpu and grad is self.grad and _version(grad) == self.version:
            return True  # to read it would make the host wait
        return not local.numel() or bool(torch.isclose(local[(0,) * local.ndim], self.norm, 0, 0, equal_nan=True))


class Applied:
    """The norms of one step's applied gradients. Those that lie alike, on a device or a mesh, share a stand-in."""

    def __init__(self) -> None:
        self.is_edited = False  # whether a stand-in was changed while it was shown
        self._squares: dict[object, list[torch.Tensor]] = {}
        self._smallest: dict[object, Any] = {}
        self._stand_ins: list[StandIn] = []

    def add(self, params: Sequence[Any], squares: torch.Tensor | None) -> None:
        """Call it before their gradients are freed. `squares` is the sum of their squares, if the kernels took it."""
        places: dict[object, list[Any]] = {}
        for param in (param for param in params if param.grad is not None):
            where = squares is None and (param.device, is_dtensor(param) and (param.device_mesh, param.placements))
            places.setdefault(where, []).append(param)  # what the kernels have summed is in one place
        for place, own in places.items():
            self._squares.setdefault(place, []).append(_squares(own) if squares is None else squares)
            # A dense stand-in for a table would cost more than its step.
            if dense := [param for param in own if not param.grad.is_sparse]:
                self._smallest[place] = min(self._smallest.get(place, dense[0]), *dense, key=_cost)

    @torch.no_grad()
    def show(self) -> None:
        for place, param in self._smallest.items():
            local = local_of(grad := torch.zeros_like(param))
            norm = torch.cat(self._squares[place]).sum().sqrt().to(local.dtype)
            if local.numel():
                local[(0,) * local.ndim].copy_(norm)
            param.grad = grad
            self._stand_ins.append(StandIn(param, grad, norm, _version(grad)))

    def hide(self) -> None:
        """Take the stand-ins away."""
        while self._stand_ins:
            stand_in = self._stand_ins.pop()
            self.is_edited |= not stand_in.is_intact()
            stand_in.param.grad = None


@torch.no_grad()
def _squares(params: Sequence[Any]) -> torch.Tensor:
    """The sum of the squares of this rank's parts of their gradients."""
    grads = []
    for param in params:
        if is_dtensor(grad := param.grad) and grad.placements != param.placements:
            grad = grad.redistribute(param.device_mesh, param.placements)
        grads.append(grad.coalesce().values() if grad.is_sparse else local_of(grad))
    norm = torch.nn.utils.get_total_norm(grads)
    return (norm.double() if norm.is_cpu or norm.is_cuda else norm.float()).square().reshape(1)  # MPS has no float64


def _version(grad: Any) -> int:
    return grad._version + local_of(grad)._version


def _cost(param: Any) -> tuple[bool, int]:
    """Equal on all ranks. A parameter of which some rank has nothing cannot show that rank's norm."""
    if not is_dtensor(param):
        return not (size := param.numel()), size
    last = [split._replace(place=len(split.ranks) - 1) for split in splits_of(param)]
    return 0 in block_of(param.shape, last)[1], param.numel()
