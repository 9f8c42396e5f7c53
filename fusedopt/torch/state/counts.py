"""Reads and advances the counts where users keep them: each is a tensor of its own in `optimizer.state`."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...backends.llvm.counts import native_counts
from ...backends.protocol import ABSENT, Matcher
from ...runtime.step import Counts
from ..devices.cpu import view_of

_IN_PLACE = torch.float64, torch.float32, torch.int64, torch.int32

Native = tuple[Callable[[], bool], Callable[[], bool]]  # what says whether any count differs, and what advances them


class CountKeys:
    """Where some tensors' counts are: in which of their dicts, under which key, and at which place in `Counts`."""

    def __init__(
        self,
        indices: list[int],
        names: Sequence[dict[str, int]],
        counts: Counts,
        matcher: type[Matcher],
        record: Any,
    ) -> None:
        """`names` has each tensor's keys, each with its column in `counts`."""
        self.indices, own = indices, list(map(names.__getitem__, indices))
        self.keys = list(itertools.chain.from_iterable(own))
        owners: Sequence[int] = range(len(indices))
        self.places: np.ndarray = np.array(indices, np.int64) * counts.depth
        if len(self.keys) > len(indices):
            owners = [i for i, keys in enumerate(own) for _ in keys]
            self.places = self.places[owners]
        self.places += np.fromiter(itertools.chain.from_iterable(map(dict.values, own)), np.int64)
        self.owners = picker(owners)
        self.matcher = matcher(np.full(len(self.keys), ABSENT, np.int64), [record] * len(self.keys))
        self._counts = counts
        self.native: Native | None = None

    def find(self) -> Native | None:
        """The native code for them, if the matcher has found them all as float64."""
        if np.count_nonzero(self.matcher.positions & 7):  # as `ABSENT` and `UNSEEN` have
            return None
        return native_counts(self.matcher.positions, self.places, self._counts.all, self._counts.moves)


def picker(indices: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """A quick function that gives a list's items at these indices. One more follows, so that it is always a tuple."""
    return operator.itemgetter(*indices, 0) if indices else tuple


def new_count(number: float) -> torch.Tensor:
    """It is float64, which goes on counting past 2**24."""
    with torch.inference_mode(False):  # or it could not be written outside that mode
        return torch.full((), number, dtype=torch.float64, device="cpu")


def count_record(matcher: type[Matcher]) -> Any:
    return matcher.record(count := new_count(0), view_of(count))


def move_count(own: dict[str, Any], key: str, by: int, to: int) -> None:
    """Add to a count in place, as other processes may share it, or else put a new one there."""
    count = own.get(key)
    if isinstance(count, torch.Tensor) and count.is_cpu and count.dtype in _IN_PLACE and not count.is_inference():
        count.detach().add_(by)
    else:
        own[key] = new_count(to)
