"""One parameter, and the way between tensors as torch has them and as kernels take them: real, local and dense."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.protocol import Unusable
from ..formats import Buffer
from ..language.extents import ELEMENT, stored_shape, varies
from ..language.trace import Slot
from ..runtime.sparse import Rows
from ..runtime.tensors import FLOATS, Tensor
from .backend import unsupported, view_of
from .devices import Devices
from .distributed import Peers, shard_of
from .meshes import is_dtensor, local_of, splits_of


def kind_of(param: Any) -> object:
    """What a runtime cannot follow a change of."""
    if torch.nn.parameter.is_lazy(param) or param.is_nested:  # they have no shape
        return type(param)
    placed = is_dtensor(param) and (param.device_mesh, param.placements)
    return type(param), param.dtype, param.shape, param.layout, param.device, placed


class Idle(NamedTuple):
    """A parameter that kernels could not step, such as a frozen float8 or a lazy one, and that has no gradient."""

    name: str
    param: Any
    group: int
    kind: object


class Member:
    def __init__(
        self, index: int, name: str, param: Any, group: int, devices: Devices, peers: Peers | None, merged: int = 1
    ) -> None:
        """Kernels see the first `merged` axes as one."""
        self.name, self.param, self.merged = name, param, merged
        self.is_distributed = is_dtensor(param)
        try:
            if fault := unsupported(param):
                raise Unusable(fault)
            if param.is_conj():
                raise Unusable("is a lazily conjugated view. Use its .resolve_conj().")
            view = view_of(self.memory())
            if view.dtype not in FLOATS:
                raise Unusable(f"has dtype {view.dtype}. Use float32, float64, float16 or bfloat16.", TypeError)
            shard = shard_of(param, view.shape, peers)
        except Unusable as error:
            raise error.kind(f'the parameter "{name}" {error}') from None
        backend = devices.backend_of(param)
        self.tensor = Tensor(index, name, view.dtype, view.shape, view.strides, shard, backend, group)
        self.kind = kind_of(param)
        self.is_plain = not (self.is_distributed or param.is_complex() or merged > 1)
        self._placements = param.placements if self.is_distributed else ()
        if merged == 1:  # a mesh of one rank cuts nothing, but its checkpoints must suit a larger one
            self.tensor.split = max(
                (at.dim % param.ndim + 1 for at in self._placements if hasattr(at, "dim")), default=0
            )
        self._is_complex, self._shape = param.is_complex(), tuple(param.shape)

    def memory(self) -> torch.Tensor:
        """The parameter's own, as it is now."""
        local = _real(local_of(self.param))
        if self.merged > 1 and not local.is_contiguous():
            raise ValueError(f'"{self.name}" must be contiguous to take a gradient with {self.merged} sparse axes.')
        return local.detach().flatten(0, self.merged - 1) if self.merged > 1 else local

    def is_misplaced(self, grad: Any) -> bool:
        """As are the partial sums that tensor parallelism leaves."""
        return self.is_distributed and is_dtensor(grad) and grad.placements != self.param.placements

    def gradient(self, grad: Any, densify: bool) -> torch.Tensor | Rows:
        if self.is_misplaced(grad):
            grad = grad.redistribute(self.param.device_mesh, self.param.placements)
        grad = (local_of(grad) if self.is_distributed else grad).resolve_neg()
        if grad.is_sparse and grad.sparse_dim() == self.merged and not densify:
            return Rows(_rows(grad._indices(), self._shape[: self.merged]), _real(grad._values().resolve_conj()))
        grad = _real((grad.to_dense() if grad.is_sparse else grad).resolve_conj())
        return grad.flatten(0, self.merged - 1) if self.merged > 1 else grad

    def outward(self, state: torch.Tensor, slot: Slot, buffer: Buffer) -> torch.Tensor:
        """Local state, in the form in which torch's optimizers keep it."""
        if slot.shape is not None or buffer.is_flat or (buffer.split and not self.is_distributed):
            return state
        extent = slot.extent
        if extent == ELEMENT and self.merged > 1:
            state = state.unflatten(0, self._shape[: self.merged])
        if extent == ELEMENT and self._is_complex and state.dtype in (torch.float32, torch.float64):
            state = torch.view_as_complex(state)
        if not self.is_distributed or not state.ndim:
            return state
        from torch.distributed.tensor import DTensor, Replicate

        varied = extent & buffer.extent(len(self.tensor.shape))
        placements = [at if hasattr(at, "dim") and varies(varied, at.dim) else Replicate() for at in self._placements]
        whole = buffer.shape(stored_shape(extent, self.tensor.shard.shape))[: state.ndim]
        strides = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
        mesh, layout = self.param.device_mesh, dict[str, Any](shape=torch.Size(whole), stride=strides)
        if state.device.type == mesh.device_type:
            return DTensor.from_local(state, mesh, placements, **layout)
        # `from_local` would copy offloaded state to the mesh's device, and a load into that copy would be lost.
        spec = DTensor.from_local(torch.empty_like(state, device="meta"), mesh, placements, **layout)._spec
        return DTensor(state, spec, requires_grad=False)

    def inward(self, state: Any, slot: Slot, who: str, buffer: Buffer | None = None) -> torch.Tensor:
        """This rank's part of state that is sharded as the parameter is, or whole."""
        if slot.shape is not None:
            if state.shape != slot.shape:
                raise ValueError(f"{who} has shape {tuple(state.shape)}, but the rule gives it {slot.shape}.")
            return torch.as_tensor(state)
        extent = slot.extent
        shard, local = self.tensor.shard, stored_shape(extent, self.tensor.shape)
        given, expected = tuple(state.shape), stored_shape(extent, shard.shape)
        if buffer:
            local, expected = buffer.shape(local), buffer.shape(expected)
            extent &= buffer.extent(len(self.tensor.shape))
        if is_dtensor(state):
            if _cuts(state) != [cut for cut in _cuts(self.param) or () if varies(extent, cut[0])]:
                raise ValueError(f"{who} is not sharded as its parameter is. Pass its .full_tensor().")
            state, expected = local_of(state), local
        state = _real((state.to_dense() if state.is_sparse else state).resolve_conj())
        if extent == ELEMENT and self.merged > 1 and given == self._shape:
            state = state.flatten(0, self.merged - 1)
        if state.shape != expected:
            raise ValueError(f"{who} has shape {given}, which does not fit a parameter of shape {self._shape}.")
        for axis in shard.axes if expected != local else ():
            state = state.narrow(axis, shard.offset[axis], local[axis]) if varies(extent, axis) else state
        return state

    def across(self, own: np.ndarray, axis: int, op: str) -> np.ndarray:
        """The "sum" or "max" of each value over the ranks that this axis is cut between. All of them must call."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        cuts = [hasattr(at, "dim") and at.dim % self.param.ndim == axis for at in self._placements]
        placements = [Partial(op) if is_cut else Replicate() for is_cut in cuts]
        return DTensor.from_local(torch.from_numpy(own), self.param.device_mesh, placements).full_tensor().cpu().numpy()


def _cuts(tensor: Any) -> list[tuple[int, tuple[int, ...]]] | None:
    try:
        return [(split.axis, split.ranks) for split in splits_of(tensor)]
    except Unusable:
        return None


def _rows(indices: torch.Tensor, shape: tuple[int, ...]) -> Any:
    """Along the sparse axes, seen as one. A GPU's stay there, and one that is out of range becomes -1."""
    if indices.is_cpu:
        return indices.numpy()[0] if len(shape) == 1 else np.ravel_multi_index(tuple(indices.numpy()), shape)
    rows = indices[0]
    for own, size in zip(indices[1:], shape[1:], strict=True):
        rows = (rows * size + own).masked_fill((own < 0) | (own >= size), -1)
    return rows


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor
