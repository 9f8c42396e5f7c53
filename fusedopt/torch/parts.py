"""Tells whether a call of `step()` begins a step or continues one, so that a schedule advances once for each.

DeepSpeed shows the optimizer one group, or one flat tensor, in each call.
"""

import math


class Parts:
    """The order in which a step takes the groups, or the tensors, that a trainer shows one at a time."""

    def __init__(self) -> None:
        self.last: int | None = None  # the `id` of the part that was stepped last, if it was a part
        self.listed: dict[int, int] = {}  # each group's place in `param_groups`, when that last had them all
        self._order: list[int] = []
        self._are_repeated = False

    def continues(self, part: int, is_group: bool, is_one_behind: bool) -> bool:
        """Whether the part with that `id` belongs to the last call's step. Its count may be one behind that step's.

        Once a trainer is seen to go round the groups, one that joins late belongs to the step whatever its count.
        """
        if part not in self._order:
            self._order.insert(self._place_for(part), part)
        if self.last is None:
            return False
        place, last = self._order.index(part), self._order.index(self.last)
        self._are_repeated |= place < last
        return place > last and (is_one_behind or (is_group and self._are_repeated))

    def _place_for(self, part: int) -> int:
        """A new part follows the last, unless the trainer goes by `param_groups`, and it is the first of those."""
        places = [self.listed.get(own, math.inf) for own in (part, *self._order)]
        is_first = self._are_repeated and places[0] < math.inf and places == sorted(places)
        return 0 if is_first or self.last is None else self._order.index(self.last) + 1
