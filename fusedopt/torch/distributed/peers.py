"""The processes that hold the rest of a model, and what they must tell each other in a step."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...backends.protocol import Unusable
from ...compiler.shard import Shard
from ...runtime.program import Total
from . import hosts
from .meshes import block_of, is_dtensor, splits_of

Exchanges = Sequence[object]  # what a rank will exchange in a step, in terms whose `repr` is the same on all


def shard_of(param: Any, local: tuple[int, ...], peers: "Peers | None") -> Shard:
    """Where this rank's part of a parameter lies. `local` is its shape, with one more axis if it is complex."""
    if not (splits := splits_of(param)):
        return Shard(local, (0,) * len(local), (), True)
    if not peers or peers.is_partition:
        raise Unusable("is sharded, so ZeroRedundancyOptimizer cannot give it to one rank. Use one or the other.")
    whole = (*param.shape, *local[param.ndim :])
    offset, expected = block_of(whole, splits)
    if local != expected:
        raise Unusable(f"has a shard of shape {local} here, but torch.chunk would give this rank {expected}.")
    groups = tuple((split.axis, peers.numbers[split.ranks]) for split in splits)
    axes = tuple(sorted({split.axis for split in splits}))
    is_even = all(whole[axis] % math.prod(len(s.ranks) for s in splits if s.axis == axis) == 0 for axis in axes)
    return Shard(whole, offset, axes, True, groups=groups, is_even=is_even)


class Peers:
    """The ranks that together hold one copy of the parameters: those that its process groups reach, one after another.

    All ranks number the groups alike, by the first parameter that is split along each.
    """

    def __init__(self, groups: Iterable[Any], is_partition: bool = False) -> None:
        """In a partition, as ZeRO makes, each parameter is whole, and on one rank alone."""
        by_ranks: dict[tuple[int, ...], Any] = {}
        for group in dict.fromkeys(groups):
            by_ranks.setdefault(tuple(dist.get_process_group_ranks(group)), group)
        self.groups, self.is_partition = list(by_ranks.values()), is_partition
        self.numbers = {ranks: number for number, ranks in enumerate(by_ranks)}
        self.has_voted = False  # if not, the others will wait for this rank's vote on the step
        self._widest = tuple(n for own, n in self.numbers.items() if not any(set(own) < set(r) for r in by_ranks))

    @classmethod
    def sharing(cls, params: Iterable[torch.Tensor]) -> "Peers | None":
        groups = []
        for param in filter(is_dtensor, params):
            with contextlib.suppress(Unusable):  # it is refused by name, once it has a gradient
                groups += [split.group for split in splits_of(param)]
        return cls(groups) if groups else None

    def vote(self, exchanges: Exchanges = (), *, skips: bool = False, failed: bool = False) -> bool:
        """Agree on whether all ranks go on. A rank calls it before it writes or exchanges, or leaves the step."""
        self.has_voted = True
        digest = zlib.crc32(repr(exchanges).encode())
        votes = torch.tensor([failed * (dist.get_rank() + 1), skips, digest, -digest], device="cpu")
        self.all_reduce(votes, "max")
        culprit, any_skips, highest, minus_lowest = votes.tolist()
        if culprit and not failed:
            raise RuntimeError(f"the step failed on rank {culprit - 1}, whose error says why. Nothing was updated.")
        if not culprit and not any_skips and highest != -minus_lowest:
            raise RuntimeError(
                "the ranks would not take the same reductions in this step. Give them the same rule, hyperparameters "
                "and state, and a gradient for each shard of a parameter or for none. Nothing was updated."
            )
        return not (culprit or any_skips)

    def agree_before_step(self, exchanges: Exchanges = (), asks: bool = False) -> bool:
        """A vote on a collective that precedes the step's own vote. Returns whether any rank `asks` for it."""
        is_asked = not self.vote(exchanges, skips=asks)
        self.has_voted = False
        return is_asked

    def gather(self, own: Any) -> list[Any]:
        """Each rank's object, in a partition."""
        (group,) = self.groups
        return hosts.all_gather(own, group)

    def routes(self, total: Total) -> list[tuple[int, ...]]:
        """The groups that each of a total's parts is reduced along."""
        if not total.is_split:
            return [()] * len(total.places)
        return [self._widest if self.is_partition or across is None else across for across in total.across]

    def outline(self, total: Total) -> object:
        """What all ranks must agree on. A tensor that is cut along two axes keeps other numbers of rows on others."""
        size = total.tensor.shard.shape if total.tensor and len(total.tensor.shard.axes) > 1 else total.size
        return total.kind, size, sorted(set(self.routes(total)))

    def all_reduce(self, values: torch.Tensor, kind: str, route: tuple[int, ...] | None = None) -> None:
        """Reduce in place along the groups of that route, or over all ranks."""
        for number in self._widest if route is None else route:
            hosts.all_reduce(values, dist.ReduceOp.MAX if kind == "max" else dist.ReduceOp.SUM, self.groups[number])
