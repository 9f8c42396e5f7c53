"""Makes one plain tensor of each array that a stage needs, and copies the results back to where they belong."""

import math
from typing import Any

import torch

from ...compiler.body import Operand
from ...language.evaluator import axes_in
from ...language.extents import TENSOR
from ...language.graph import Node
from ...runtime.step import Action
from ..distributed.meshes import local_of
from .operations import is_mature, rows_of
from .pieces import Piece

Arrays = dict[Operand, list[torch.Tensor]]  # each tensor's, or one for all


def real_view(array: torch.Tensor, tensor: Any) -> torch.Tensor:
    """A user's tensor as the runtime sees it: local and real, with its sparse axes as one."""
    array = local_of(array)
    array = array.flatten(0, tensor.merged - 1) if tensor.merged > 1 and array.shape == tensor.outer_shape else array
    return torch.view_as_real(array) if array.is_complex() else array


def input_part(array: torch.Tensor, node: Node, tensor: Any) -> torch.Tensor:
    """This rank's part of an input, which may have the values of all ranks, and lack axes of length 1."""
    if array.numel() == math.prod(local := axes_in(node, tensor.shape)):
        return array.reshape(local)
    return _window(array.reshape(axes_in(node, tensor.shard.shape)), node.extent, tensor)


def _window(array: torch.Tensor, extent: int, tensor: Any) -> torch.Tensor:
    for axis in tensor.shard.reduced(extent):
        array = array.narrow(axis, tensor.shard.offset[axis], tensor.shape[axis])
    return array


def plain(array: torch.Tensor, back: list[Action]) -> torch.Tensor:
    """The values of a subclass. Like the next two, it adds to `back` what writes them to the array again."""
    if type(array) in (torch.Tensor, torch.nn.Parameter, list):
        return array
    copy = torch.empty(array.shape, dtype=array.dtype, device=array.device).copy_(array)
    back.append(lambda: array.copy_(copy))
    return copy


def distinct(indices: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Find the distinct indices into `count` rows. Returns them, a mask of the true ones, and each index's place.

    Only a device knows how many there are. So they are padded, with copies of the first, to as many as there may be.
    """
    ordered, order = indices.clamp(0, count - 1).sort()  # one that is out of range skips the step
    ranks = torch.cat([ordered[:1] * 0, ordered[1:] != ordered[:-1]]).cumsum(0)
    size = int(ranks[-1:].sum()) + 1 if indices.is_cpu else count
    rows = ordered[:1].repeat(min(size, len(indices))).scatter_(0, ranks, ordered)
    return rows, torch.arange(len(rows), device=rows.device) <= ranks[-1:], ranks.scatter(0, order, ranks)


def listed(array: torch.Tensor, piece: Piece, count: int, back: list[Action]) -> torch.Tensor:
    """Those of its `count` rows that a sparse gradient has."""
    table = array if len(array) == count else array.view(count, -1)
    part = table[piece.rows]
    back.append(lambda: table.index_put_((piece.rows,), piece.where_listed(part, part[:1].detach())))
    return part


def gathered(array: torch.Tensor, operand: Operand, piece: Piece, tensor: Any, back: list[Action]) -> torch.Tensor:
    """All of a sharded array, on every rank. State with a shape of its own may be at the tensor's home alone."""
    shard, store = tensor.shard, piece.stores[operand.name] if operand.role == "state" else None
    if store and store.slot.shape is not None and not store.slot.is_cut:
        whole = array.new_zeros(store.format.buffers[operand.buffer].shape(store.slot.shape))
        own = whole if shard.is_home else array
    else:
        axes = shard.reduced(operand.extent)
        whole = array.new_zeros([shard.shape[axis] if axis in axes else n for axis, n in enumerate(array.shape)])
        own = _window(whole, operand.extent, tensor)
    if operand in piece.stage.read:  # only one rank's bytes are not zero
        own.copy_(array)
        piece.all_reduce("add", shard.across(operand.extent), whole.view(-1).view(torch.uint8))
    back.append(lambda: array.copy_(own))
    return whole


def run_stacked(piece: Piece, limit: float, arrays: Arrays) -> list[torch.Tensor]:
    """Run a stage for some tensors as one: stacked if the piece has a batch, and else joined end to end."""
    stack = torch.stack if is_mature(piece.device) else lambda own: torch.stack([x.contiguous() for x in own])
    join = stack if piece.batch else _joined
    joined = {operand: join(own) if len(own) > 1 else own[0] for operand, own in arrays.items()}
    ones = piece.batch + (1,) * len(piece.shape)
    piece.arrays = {operand: x.view(ones) if operand.extent == TENSOR else x for operand, x in joined.items()}
    parts = piece.run(limit)
    written = [(own, joined[key]) for key, own in arrays.items() if len(own) > 1 and piece.stage.arrays[key]]
    for own, new in written:
        torch._foreach_copy_(own, rows_of(new) if piece.batch else _split(new, own))
    return parts


def _are_vectors(arrays: list[torch.Tensor]) -> bool:
    """Whether they can be joined and split with no view of each, which takes half the time."""
    return is_mature(arrays[0].device) and all(array.ndim == 1 for array in arrays)


def _joined(arrays: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(arrays) if _are_vectors(arrays) else torch.ops.aten.flatten_dense_tensors(arrays)


def _split(joined: torch.Tensor, like: list[torch.Tensor]) -> Any:
    if _are_vectors(like):
        return joined.split([array.numel() for array in like])
    return torch.ops.aten.unflatten_dense_tensors(joined, like)
