"""Where a `DTensor`'s local part lies in the whole, and which ranks hold the rest."""

import math
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...backends.protocol import Unusable
from ..private import private


def is_dtensor(value: object) -> bool:
    """Whether it is a `DTensor`. Importing that class is slow, and no tensor can have it until someone has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's part of a `DTensor`, or any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_attribute() -> str:
    """The name of the attribute in which a `DTensor` holds its local part. Reading it is far quicker than a call."""
    for name in ("_spec", "_local_tensor"):
        private(f"torch.distributed.tensor:DTensor.{name}", "a sharded step")
    return name


def whole_of(value: Any) -> Any:
    """All of a `DTensor`, for which all of its ranks must call, or any other value itself."""
    return value.detach().full_tensor() if is_dtensor(value) else value


def is_elsewhere(tensor: Any) -> bool:
    """Whether it is on a mesh that this rank is no part of."""
    return is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is None


class Split(NamedTuple):
    """One cut of an axis, as by `torch.chunk`, among the ranks along one dimension of a mesh."""

    axis: int
    dim: int  # of the mesh
    group: Any
    ranks: tuple[int, ...]
    place: int  # this rank's, among those


def splits_of(tensor: Any) -> list[Split]:
    """A `DTensor`'s cuts, in the order of their making. FSDP2 cuts what tensor parallelism has left, as "strided"."""
    if not is_dtensor(tensor) or is_elsewhere(tensor):
        return []
    mesh, splits = tensor.device_mesh, list[Split]()
    for dim, at in reversed(list(enumerate(tensor.placements))):
        if mesh.size(dim) == 1 or at.is_replicate():
            continue
        axis, pieces = getattr(at, "dim", None), getattr(at, "split_factor", 1)
        sizes = [len(split.ranks) if split.axis == axis else 1 for split in splits]
        after = next((i for i in range(len(sizes) + 1) if math.prod(sizes[:i]) == pieces), None)
        if type(at).__name__ not in ("Shard", "_StridedShard") or after is None:
            raise Unusable(
                f"has the placements {tensor.placements}. Each rank must hold one block of it, as with Shard, "
                "Replicate, and FSDP2 over tensor parallelism."
            )
        group = mesh.get_group(dim)
        ranks = tuple(dist.get_process_group_ranks(group))
        splits.insert(after, Split(at.dim % tensor.ndim, dim, group, ranks, mesh.get_local_rank(dim)))
    return sorted(splits, key=lambda split: split.axis)


def block_of(whole: tuple[int, ...], splits: list[Split]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and the shape of the part that those cuts leave."""
    offset, shape = [0] * len(whole), list(whole)
    for split in splits:
        size = shape[split.axis]
        chunk = -(-size // len(split.ranks))
        start = min(size, chunk * split.place)
        offset[split.axis] += start
        shape[split.axis] = min(chunk, size - start)
    return tuple(offset), tuple(shape)
