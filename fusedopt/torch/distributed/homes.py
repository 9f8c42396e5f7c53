"""Rules over matrices on sharded parameters: each matrix has a home, the one rank that works on the whole of it.

Values go there and back by all-to-all. State of a shape of its own lives only there, and is cut up for a checkpoint.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...backends.protocol import ITEMSIZE, View
from ...compiler.layout import dense_strides
from ...language.extents import Shape, varies
from ...runtime.batches import Part
from ...runtime.step import Action
from ...runtime.tensors import Tensor
from ..devices.cpu import as_tensor
from ..params import Param
from . import hosts
from .meshes import Split, block_of

_ALIGNMENT = 8  # of each piece of a message, so that dtypes can mix

Messages = list[list[torch.Tensor]]  # the pieces for each rank of a group
Rooms = dict[torch.device, torch.UntypedStorage]  # the memory for temporaries on each device


def choose_homes(
    tensors: Sequence[Param], params: Sequence[Any], rules: Sequence[Hashable], earlier: Iterable[Param]
) -> None:
    """Give each matrix, the costliest first, to the rank that has the least work. One that had a home keeps it.

    Which of the groups' `rules` work on matrices is not yet known, so the work of each is balanced on its own.
    """
    before = {(old.identity, old.shard.shape, old.placements): old for old in earlier}
    sharded = {t: before.get((t.identity, t.shard.shape, t.placements)) for t in tensors if t.shard.axes}
    loads: dict[Hashable, list[int]] = {}
    for tensor, old in sorted(sharded.items(), key=lambda pair: (not pair[1], -_cost(pair[0]))):
        key = (
            rules[tensor.group],
            tuple(sorted(split.ranks for split in tensor.splits)),
            params[tensor.index].requires_grad,
        )
        load = loads.setdefault(key, [0] * math.prod(len(split.ranks) for split in tensor.splits))
        tensor.home, tensor.at_home = (old.home, old.at_home) if old else (load.index(min(load)), {})
        load[tensor.home] += _cost(tensor)
        places = _places(tensor)
        tensor.shard = tensor.shard._replace(is_home=all(split.place == places[split.dim] for split in tensor.splits))


def _cost(tensor: Tensor) -> int:
    rows, columns = tensor.shard.shape[0], math.prod(tensor.shard.shape[1:])
    return rows * columns * min(rows, columns)


def _places(tensor: Param) -> dict[int, int]:
    """The coordinate of the tensor's home along each dimension of the mesh that cuts it."""
    sizes = dict(sorted((split.dim, len(split.ranks)) for split in tensor.splits))
    return dict(zip(sizes, map(int, np.unravel_index(tensor.home, list(sizes.values()))), strict=True))


class _Value(NamedTuple):
    """A value of `tensor` that travels between `local` on every rank and `whole` at the home."""

    tensor: Param
    shape: Shape  # of the whole
    splits: list[Split]  # an axis of -1 is not cut: all ranks along that dimension have the same
    local: torch.Tensor
    whole: torch.Tensor | None


def transfer(parts: list[Part], rooms: Rooms) -> tuple[Action, Action]:
    """What starts a `Transfer`, and what finishes it. All the memory that it needs is taken now, in `rooms`."""
    route = _Route(rooms)
    for gathers in (True, False):
        route.add([_value(part, route) for part in parts if part.gathers == gathers], gathers)
    return route.start, route.finish


def _value(part: Part, route: "_Route") -> _Value:
    tensor: Any = part.tensor
    shape = tuple(n if varies(part.extent, axis) else 1 for axis, n in enumerate(tensor.shard.shape))
    splits = [split if varies(part.extent, split.axis) else split._replace(axis=-1) for split in tensor.splits]
    local, whole = (view and route.tensor(tensor, view) for view in (part.local, part.whole))
    assert local is not None
    return _Value(tensor, shape, splits, local, whole)


def cut_up(tensor: Param, held: torch.Tensor, shape: Shape) -> Any:
    """A `DTensor` copy of state that lives at the home, where it has that shape. All ranks must call."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    axis, dims = int(np.argmax(shape)) if shape else -1, _places(tensor)
    splits = [split._replace(axis=axis) for split in sorted(tensor.splits, key=lambda split: split.dim)]
    placements = [Shard(axis) if shape and dim in dims else Replicate() for dim in range(tensor.mesh.ndim)]
    local = from_home(tensor, held, shape, splits)
    return DTensor.from_local(local, tensor.mesh, placements, shape=torch.Size(shape), stride=dense_strides(shape))


def from_home(tensor: Param, held: torch.Tensor, shape: Shape, splits: list[Split]) -> torch.Tensor:
    """This rank's part, after those cuts, of state that has that shape at the home. All ranks must call."""
    local, route = held.new_empty(_shape_after(shape, splits), device=_device(tensor)), _Route({})
    route.add([_Value(tensor, shape, splits, local, held if tensor.shard.is_home else None)], gathers=False)
    route.start()
    route.finish()
    return local


def _shape_after(shape: Shape, splits: Sequence[Split]) -> Shape:
    return block_of(shape, [split for split in splits if split.axis >= 0])[1]


def _device(tensor: Param) -> torch.device:
    """The device of its collectives. A shard that FSDP2 has offloaded is on the CPU, which NCCL cannot reach."""
    return tensor.device if tensor.device.type == tensor.mesh.device_type else torch.device(tensor.mesh.device_type)


class _Route:
    """The copies and collectives of one transfer. Routes that are never under way together use the same `rooms`."""

    def __init__(self, rooms: Rooms) -> None:
        self._rooms, self._used = rooms, dict[torch.device, int]()
        self._actions: list[Callable[[], object]] = []
        self._sent: int | None = None  # how many of those it takes to set off the first collective
        self._pending: list[Any] = []  # the collective that is under way

    def start(self) -> None:
        _run(self._actions[: self._sent])

    def finish(self) -> None:
        _run(self._actions[self._sent :] if self._sent else [])

    def tensor(self, tensor: Tensor, view: View) -> torch.Tensor:
        """The view as a tensor. torch has no negative strides, so such a view, which is only read, is copied."""
        backwards = [axis for axis, stride in enumerate(view.strides) if stride < 0]
        start = sum((view.shape[axis] - 1) * view.strides[axis] for axis in backwards) * ITEMSIZE[view.dtype]
        forwards = view.part(start, view.dtype, view.shape, tuple(map(abs, view.strides)))
        with torch.inference_mode(False):  # or a later step outside that mode could not write it
            values = as_tensor(tensor.backend.array(forwards))
        for axis in backwards:
            order = torch.arange(view.shape[axis] - 1, -1, -1, device=values.device)
            source, values = values, self._new(view.shape, values.dtype, values.device)
            self._actions.append(functools.partial(torch.index_select, source, axis, order, out=values))
        return values

    def add(self, values: Sequence[_Value], gathers: bool) -> None:
        """Undo the cuts from the last, or make them from the first: one all-to-all for each cut and process group."""
        blocks = list(map(self._blocks, values))
        levels = range(max((len(value.splits) for value in values), default=0))
        for level in reversed(levels) if gathers else levels:
            # The pieces of the blocks that this rank puts together, and its pieces of the blocks that others do.
            messages: dict[tuple[Any, torch.device], tuple[Messages, Messages]] = {}
            for value, own in zip(values, blocks, strict=True):
                if level >= len(value.splits) or own[level + 1] is None:
                    continue
                split, (joined, piece) = value.splits[level], own[level : level + 2]
                if gathers and split.axis < 0:
                    self._copy([] if joined is None else [(joined, piece)])
                    continue
                empty: Any = ([[] for _ in split.ranks], [[] for _ in split.ranks])
                at_home, away = messages.setdefault((split.group, _device(value.tensor)), empty)
                away[_places(value.tensor)[split.dim]].append(piece)
                for place in range(len(split.ranks)) if joined is not None else ():
                    at_home[place].append(_piece(joined, split._replace(place=place)))
            for (group, device), (at_home, away) in messages.items():
                self._all_to_all(*((away, at_home) if gathers else (at_home, away)), group, device)

    def _blocks(self, value: _Value) -> list[Any]:
        """This rank's block before each cut and after the last. None where another rank has that block."""
        blocks: list[Any] = [value.whole]
        for level in range(1, len(value.splits)):
            is_here = all(split.place == _places(value.tensor)[split.dim] for split in value.splits[level:])
            shape = _shape_after(value.shape, value.splits[:level])
            blocks.append(self._new(shape, value.local.dtype, _device(value.tensor)) if is_here else None)
        return [*blocks, value.local]

    def _all_to_all(self, sent: Messages, received: Messages, group: Any, device: torch.device) -> None:
        outbox, sent_sizes, outgoing = self._packed(sent, device)
        inbox, received_sizes, incoming = self._packed(received, device)
        self._copy([(place, piece) for piece, place in outgoing])
        pending = self._pending

        def send() -> None:
            pending[:] = [hosts.all_to_all(inbox, outbox, received_sizes, sent_sizes, group)]

        self._actions += [send, lambda: pending.pop().wait()]
        self._sent = self._sent or len(self._actions) - 1
        self._copy(incoming)

    def _packed(self, messages: Messages, device: torch.device) -> tuple[torch.Tensor, list[int], list[Any]]:
        """One buffer, the bytes of each rank's message, and each piece with its place in the buffer."""
        sizes = [sum(_aligned(piece.nbytes) for piece in pieces) for pieces in messages]
        buffer, pairs, at = self._new((sum(sizes),), torch.uint8, device), [], 0
        for piece in (piece for pieces in messages for piece in pieces if piece.numel()):
            pairs.append((piece, buffer[at : at + piece.nbytes].view(piece.dtype).view(piece.shape)))
            at += _aligned(piece.nbytes)
        return buffer, sizes, pairs

    def _copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Add a copy for each pair of a target and its source."""
        if pairs:
            targets, sources = zip(*pairs, strict=True)
            self._actions.append(functools.partial(torch._foreach_copy_, targets, sources))

    def _new(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A temporary in the device's room. When a room grows, earlier routes' tensors in it move along."""
        start = self._used.get(device, 0)
        end = self._used[device] = start + _aligned(math.prod(shape) * dtype.itemsize)
        with torch.inference_mode(False):
            tensor = torch.empty(0, dtype=dtype, device=device)
            room = self._rooms.setdefault(device, tensor.new_empty(0).untyped_storage())
            if room.nbytes() < end:
                room.resize_(end)
            return tensor.set_(room, start // dtype.itemsize, shape, dense_strides(shape))


def _run(actions: Sequence[Action]) -> None:
    with torch.no_grad():
        for action in actions:
            action()


def _piece(block: torch.Tensor, split: Split) -> torch.Tensor:
    if split.axis < 0:
        return block
    offset, shape = block_of(tuple(block.shape), [split])
    return block.narrow(split.axis, offset[split.axis], shape[split.axis])


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
