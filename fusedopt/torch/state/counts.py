"""Reads and advances the counts where users keep them: each is a tensor of its own in `optimizer.state`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...backends.llvm.counts import native_counts
from ...backends.protocol import ABSENT, Lookup, Matcher
from ...runtime.step import Counts

_IN_PLACE = torch.float64, torch.float32, torch.int64, torch.int32


class NativeCounts:
    """Compares and advances the counts that its `matcher` has just found as float64 tensors."""

    def __init__(self, names: Sequence[dict[str, int]], counts: Counts, matcher: type[Matcher], record: Any) -> None:
        """`names` has each tensor's keys, each with its column in `counts`. `record` is that of any count."""
        positions = np.full(len(counts.all) - 1, ABSENT)
        self.matcher = matcher(positions, period=len(names))
        for index, own in enumerate(names):
            for name, column in own.items():
                self.matcher.expect(column * len(names) + index, Lookup(name, (), record))
        places = np.arange(len(positions)).reshape(counts.by_tensor.shape).T.ravel()
        self.compare, self.advance = native_counts(positions, places, counts.all, counts.moves)


def new_count(number: float) -> torch.Tensor:
    """It is float64, which goes on counting past 2**24."""
    with torch.inference_mode(False):  # or it could not be written outside that mode
        return torch.full((), number, dtype=torch.float64, device="cpu")


def move_count(own: dict[str, Any], key: str, by: int, to: int) -> None:
    """Add to a count in place, as other processes may share it, or else put a new one there."""
    count = own.get(key)
    if isinstance(count, torch.Tensor) and count.is_cpu and count.dtype in _IN_PLACE and not count.is_inference():
        count.detach().add_(by)
    else:
        own[key] = new_count(to)
