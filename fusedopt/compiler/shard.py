"""What a plan must know of a parameter that is split among processes."""

from typing import NamedTuple

from ..language.extents import TENSOR, Shape, varies


class Shard(NamedTuple):
    """Where a parameter lies in a larger one that other processes hold the rest of."""

    shape: Shape  # of the whole
    offset: Shape
    axes: tuple[int, ...]  # along which it is split
    owner: bool  # false for a stand-in, which only joins other processes' reductions
    is_home: bool = True  # whether it is the one that works on the whole matrix, for a rule that needs that
    groups: tuple[tuple[int, int], ...] = ()  # for each cut: its axis, and the number of its group of processes
    is_even: bool = True  # whether the shards of all processes have one shape

    def reduced(self, extent: int, target: int = TENSOR) -> tuple[int, ...]:
        """The split axes that a reduction from `extent` to `target` runs along, and so across processes."""
        return tuple(axis for axis in self.axes if varies(extent, axis) and not varies(target, axis))

    def across(self, extent: int, target: int = TENSOR) -> tuple[int, ...]:
        """The groups of processes that hold the rest of that reduction. Along any other, all hold the same."""
        if not self.groups:
            return ()
        return tuple(sorted(group for axis, group in self.groups if axis in self.reduced(extent, target)))

    def counts(self, extent: int) -> bool:
        """Whether this process's values of that extent go into a total of the model."""
        return self.owner or bool(self.reduced(extent))
