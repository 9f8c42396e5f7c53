"""The processes that hold the rest of a model, and what they must tell each other in a step."""

import inspect
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..backends.protocol import Unusable
from ..compiler.shard import Shard
from ..runtime.program import Total

Exchanges = Sequence[object]  # what a rank will exchange in a step, in terms whose `repr` is the same on all


def is_dtensor(value: object) -> bool:
    """Without importing the class, which is slow, and which no tensor can have until someone has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's part of a `DTensor`, or any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def split_of(param: Any) -> tuple[int, int] | None:
    """For a `DTensor` that is split: along which dimension of its mesh, and which of its own axes."""
    from torch.distributed import tensor

    mesh = param.device_mesh
    splits = [(i, at) for i, at in enumerate(param.placements) if mesh.size(i) > 1 and not at.is_replicate()]
    if len(splits) > 1 or any(type(at) is not tensor.Shard for _, at in splits):
        raise Unusable(
            f"has the placements {param.placements}. fusedopt.torch supports Shard along one dimension of a mesh, "
            "with Replicate along the others."
        )
    return (splits[0][0], splits[0][1].dim) if splits else None


def shard_of(param: Any, local: tuple[int, ...], owner: bool) -> Shard:
    """`local` is the shape that kernels see, which has one more axis if the parameter is complex."""
    split = split_of(param) if is_dtensor(param) else None
    if split is None:
        return Shard(local, (0,) * len(local), (), owner)
    (dim, axis), mesh = split, param.device_mesh
    whole = (*param.shape, *local[param.ndim :])
    chunk = -(-whole[axis] // mesh.size(dim))
    start = min(whole[axis], chunk * mesh.get_local_rank(dim))
    expected = (*whole[:axis], min(chunk, whole[axis] - start), *whole[axis + 1 :])
    if local != expected:
        raise Unusable(f"has a shard of shape {local} here, but torch.chunk would give this rank {expected}.")
    return Shard(whole, tuple(start if i == axis else 0 for i in range(len(whole))), (axis,), owner)


def enclosing_zero() -> Any:
    """The `ZeroRedundancyOptimizer` that is making its local optimizer, if one is.

    It keeps its process group to itself, and without that a norm of the model would cover one rank's part alone.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), module.ZeroRedundancyOptimizer):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class Disagreement(RuntimeError):
    """All ranks raise it together."""


class Peers:
    """The ranks that together hold one copy of the parameters."""

    def __init__(self, group: Any) -> None:
        self.is_first = dist.get_rank(group) == 0
        self.has_voted = False  # if not, the others will wait for this rank's vote on the step
        self._group = group

    @classmethod
    def sharing(cls, params: Iterable[torch.Tensor]) -> "Peers | None":
        sharded: list[Any] = list(filter(is_dtensor, params))
        groups = [p.device_mesh.get_group(split[0]) for p in sharded if (split := split_of(p))]
        ranks = {tuple(dist.get_process_group_ranks(group)) for group in set(groups)}
        if len(ranks) > 1:
            raise ValueError(f"the parameters are sharded over the ranks {sorted(ranks)}. Give each set an optimizer.")
        return cls(groups[0]) if groups else None

    def vote(self, exchanges: Exchanges = (), *, skips: bool = False, failed: bool = False) -> bool:
        """Comes before a rank writes or exchanges anything, or leaves the step. Returns whether all go on."""
        self.has_voted = True
        digest = zlib.crc32(repr(exchanges).encode())
        votes = torch.tensor([failed * (dist.get_rank() + 1), skips, digest, -digest], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        culprit, any_skips, highest, minus_lowest = votes.tolist()
        if culprit and not failed:
            raise RuntimeError(f"the step failed on rank {culprit - 1}, whose error says why. Nothing was updated.")
        if not culprit and not any_skips and highest != -minus_lowest:
            raise Disagreement(
                "the ranks would not take the same reductions in this step. Give them the same rule, hyperparameters "
                "and state, and a gradient for each shard of a parameter or for none. Nothing was updated."
            )
        return not (culprit or any_skips)

    def gather(self, own: Any) -> list[Any]:
        everyones = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(everyones, own, self._group)
        return everyones

    def combine(self, totals: Sequence[Total]) -> None:
        for kind in sorted({total.kind for total in totals}):
            self._all_reduce(kind, [total.arrays[0] for total in totals if total.kind == kind])

    def _all_reduce(self, kind: str, arrays: list[np.ndarray]) -> None:
        values = np.concatenate(arrays)
        if kind == "max":  # an all-reduce may drop a NaN, so flags for them travel along
            is_nan = np.isnan(values)
            both = np.stack([np.where(is_nan, -np.inf, values), is_nan])
            dist.all_reduce(torch.from_numpy(both), dist.ReduceOp.MAX, self._group)
            values = np.where(both[1], np.nan, both[0])
        else:
            dist.all_reduce(torch.from_numpy(values), dist.ReduceOp.SUM, self._group)
        start = 0
        for array in arrays:
            array[:] = values[start : start + len(array)]
            start += len(array)
