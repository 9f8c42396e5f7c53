"""Tells whether a call of `step()` begins a step or continues one, so that a schedule advances once for each.

DeepSpeed shows the optimizer one group, or one flat tensor, in each call.
"""

import math


class Parts:
    """The groups or tensors that have been shown alone. A step takes them in the order in which they first came."""

    def __init__(self) -> None:
        self.last: float = math.inf  # the place of the part that was stepped last, if it was a part
        self._places: dict[int, int] = {}
        self._are_repeated = False

    def place_of(self, part: object) -> int:
        return self._places.setdefault(id(part), len(self._places))

    def continues(self, place: float, is_group: bool, is_one_behind: bool) -> bool:
        """Whether the part at that place belongs to the last call's step. Its count may be one behind that step's.

        Once a trainer is seen to go round the groups, one that joins late belongs to the step whatever its count.
        """
        self._are_repeated |= place < self.last < math.inf
        return place > self.last and (is_one_behind or (is_group and self._are_repeated))
