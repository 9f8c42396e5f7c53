"""Describes a torch parameter, and converts its tensors to and from the kernels' form: real, local and dense."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..backends.protocol import Unusable
from ..formats import Buffer
from ..language.extents import ELEMENT, Shape, along, stored_shape, varies
from ..language.trace import Slot
from ..runtime.sparse import Rows
from ..runtime.tensors import FLOATS, Tensor
from .devices.cpu import unsupported, view_of
from .devices.gpu import Devices
from .distributed.meshes import Split, is_dtensor, local_of, splits_of, whole_of
from .distributed.peers import Peers, shard_of
from .subclasses import unwrapped


def params_in(groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


def kind_of(param: Any) -> object:
    """All that its description depends on."""
    if torch.nn.parameter.is_lazy(param) or param.is_nested:  # they have no shape
        return type(param)
    return type(param), param.dtype, param.shape, param.layout, param.device, type(unwrapped(local_of(param)))


@dataclass(eq=False)
class Param(Tensor):
    kind: object = None
    identity: int = 0  # the `id` of the parameter that was described
    device: Any = None
    outer_shape: Shape = ()  # as users see it
    is_complex: bool = False
    merged: int = 1  # how many of its first axes kernels see as one
    mesh: Any = None  # of a `DTensor`
    placements: tuple[Any, ...] = ()
    splits: list[Split] = field(default_factory=list)
    at_home: dict[str, Shape] = field(default_factory=dict)  # if it is sharded, its slots with a shape of their own

    @classmethod
    def of(
        cls, index: int, name: str, group: int, param: Any, devices: Devices, peers: Peers | None, merged: int = 1
    ) -> "Param":
        """Raises if it cannot be stepped."""
        try:
            if fault := unsupported(param):
                raise Unusable(fault)
            if param.is_conj():
                raise Unusable("is a lazily conjugated view. Use its .resolve_conj().")
            view = view_of(memory := memory_of(param, merged), may_be_opaque=True)
            if view.dtype not in FLOATS:
                raise Unusable(f"has dtype {view.dtype}. Use float32, float64, float16 or bfloat16.", TypeError)
            layout = view.dtype, view.shape, view.strides, shard_of(param, view.shape, peers)
            backend = devices.backend_for(memory, name)
        except Unusable as error:
            raise error.kind(f'the parameter "{name}" {error}') from None
        new = cls(index, name, *layout, backend, group, kind=kind_of(param), identity=id(param))
        new.device, new.outer_shape, new.is_complex, new.merged = (
            memory.device,
            tuple(param.shape),
            param.is_complex(),
            merged,
        )
        if is_dtensor(param):
            new.mesh, new.placements, new.splits = param.device_mesh, param.placements, splits_of(param)
            # A mesh of one rank cuts nothing, but its checkpoints must suit a larger one.
            new.split = max(
                (at.dim % param.ndim + 1 for at in new.placements if hasattr(at, "dim") and merged == 1), default=0
            )
        return new

    @property
    def whole(self) -> Shape:
        """The shape that kernels would see if it were not sharded. A stand-in is no shard: it is empty."""
        return self.shard.shape if self.shard.owner else self.shape

    def gradient(self, grad: Any, densify: bool, lags: bool) -> torch.Tensor | Rows:
        """The gradient as kernels take it, which is mostly the same object. `lags` is the runtime's."""
        if type(grad) is not torch.Tensor:
            if is_dtensor(grad):
                is_placed = grad.placements == self.placements
                grad = local_of(grad if is_placed else grad.redistribute(self.mesh, self.placements))
            grad = unwrapped(grad.wait() if hasattr(grad, "wait") else grad)  # the result of a collective
        grad = grad.resolve_neg() if grad.is_neg() else grad
        if grad.is_sparse and grad.sparse_dim() == self.merged and not densify:
            indices = grad._indices() if self.backend.has_kernels or lags else grad._indices().cpu()
            values = _real(grad._values().resolve_conj()) if self.is_complex else grad._values()
            return Rows(_rows(indices, self.outer_shape[: self.merged]), values)
        if not (self.is_complex or self.merged > 1 or grad.is_sparse):
            return grad
        grad = _real((grad.to_dense() if grad.is_sparse else grad).resolve_conj())
        return grad.flatten(0, self.merged - 1) if self.merged > 1 else grad

    def check_broadcast(self, name: str, array: Any) -> None:
        """Refuse a hyperparameter of another shape than the parameter's where kernels would misread it."""
        fault = None
        if self.is_complex or self.merged > 1:
            kind = "is complex" if self.is_complex else f"has a gradient with {self.merged} sparse axes"
            fault = f"cannot be broadcast, as the parameter {kind}. Give a number, or the shape {self.shard.shape}."
        elif is_dtensor(array) and not all(at.is_replicate() for at in array.placements):
            fault = "is sharded, but has not the parameter's shape. Pass its .full_tensor() on every rank."
        if fault:
            raise ValueError(f'{name} for "{self.name}" {fault} Nothing was updated.')

    def outward(self, state: torch.Tensor, slot: Slot, buffer: Buffer) -> torch.Tensor:
        """Local state, in the form in which torch's optimizers keep it."""
        if (slot.shape is not None and not slot.is_cut) or buffer.is_flat or (buffer.split and not self.mesh):
            return state
        if slot.extent == ELEMENT and self.merged > 1:
            state = state.unflatten(0, self.outer_shape[: self.merged])
        if slot.extent == ELEMENT and self.is_complex and state.dtype in (torch.float32, torch.float64):
            state = torch.view_as_complex(state)
        if not self.mesh or not state.ndim:
            return state
        from torch.distributed.tensor import DTensor, Replicate

        varied = along(0) if slot.is_cut else slot.extent & buffer.extent(len(self.shape))
        placements = [at if hasattr(at, "dim") and varies(varied, at.dim) else Replicate() for at in self.placements]
        whole = buffer.shape(slot.shape_for(self.shard.shape))[: state.ndim]
        strides = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
        layout = dict[str, Any](shape=torch.Size(whole), stride=strides)
        if state.device.type == self.mesh.device_type:
            return DTensor.from_local(state, self.mesh, placements, **layout)
        # `from_local` would copy offloaded state to the mesh's device, and a load into that copy would be lost.
        spec = DTensor.from_local(torch.empty_like(state, device="meta"), self.mesh, placements, **layout)._spec
        return DTensor(state, spec, requires_grad=False)

    def inward(self, state: Any, slot: Slot, who: str, buffer: Buffer | None = None) -> torch.Tensor:
        """This rank's part of state that is sharded as the parameter is, or whole."""
        if slot.shape is not None:
            if state.shape != slot.shape:
                raise ValueError(f"{who} has shape {tuple(state.shape)}, but the rule gives it {slot.shape}.")
            return self._part_of_stack(state) if slot.is_cut else torch.as_tensor(state, device=state.device)
        extent, given = slot.extent, tuple(state.shape)
        local, expected = stored_shape(extent, self.shape), stored_shape(extent, self.whole)
        if buffer:
            local, expected = buffer.shape(local), buffer.shape(expected)
            extent &= buffer.extent(len(self.shape))
        if is_dtensor(state):
            if _cuts(state) != [(split.axis, split.ranks) for split in self.splits if varies(extent, split.axis)]:
                raise ValueError(f"{who} is not sharded as its parameter is. Pass its .full_tensor().")
            state, expected = local_of(state), local
        state = (state.to_dense() if state.is_sparse else state).resolve_conj().resolve_neg()
        state = torch.view_as_real(state) if state.is_complex() else state
        if extent == ELEMENT and self.merged > 1 and given == self.outer_shape:
            state = state.flatten(0, self.merged - 1)
        if state.shape != expected:
            raise ValueError(f"{who} has shape {given}, which does not fit a parameter of shape {self.outer_shape}.")
        for axis in self.shard.axes if expected != local else ():
            state = state.narrow(axis, self.shard.offset[axis], local[axis]) if varies(extent, axis) else state
        return state

    def _part_of_stack(self, state: Any) -> torch.Tensor:
        if is_dtensor(state) and _cuts(state) == [(0, split.ranks) for split in self.splits]:
            return local_of(state)
        return whole_of(state).narrow(0, self.shard.offset[0], self.shape[0])

    def across(self, own: np.ndarray, axis: int, op: str) -> np.ndarray:
        """The "sum" or "max" of each value over the ranks that this axis is cut between. All of them must call."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        cuts = [hasattr(at, "dim") and at.dim % len(self.outer_shape) == axis for at in self.placements]
        placements = [Partial(op) if is_cut else Replicate() for is_cut in cuts]
        return DTensor.from_local(torch.from_numpy(own), self.mesh, placements).full_tensor().cpu().numpy()


def memory_of(param: torch.Tensor, merged: int) -> torch.Tensor:
    """A parameter's own memory as kernels take it, which is mostly the same object."""
    local = _real(unwrapped(local_of(param)))
    if merged > 1 and not local.is_contiguous():
        raise Unusable(f"must be contiguous to take a gradient with {merged} sparse axes.")
    return local.detach().flatten(0, merged - 1) if merged > 1 else local


def _cuts(tensor: Any) -> list[tuple[int, tuple[int, ...]]] | None:
    try:
        return [(split.axis, split.ranks) for split in splits_of(tensor)]
    except Unusable:
        return None


def _rows(indices: torch.Tensor, shape: tuple[int, ...]) -> Any:
    """The indices along the sparse axes, seen as one. A GPU's stay there, and one that is out of range becomes -1."""
    if indices.is_cpu:
        return indices.numpy()[0] if len(shape) == 1 else np.ravel_multi_index(tuple(indices.numpy()), shape)
    rows = indices[0]
    for own, size in zip(indices[1:], shape[1:], strict=True):
        rows = (rows * size + own).masked_fill((own < 0) | (own >= size), -1)
    return rows


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor
