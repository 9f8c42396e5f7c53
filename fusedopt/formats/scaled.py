"""int4 over a scale for each column. Checkpoints hold these bytes, so they never change.

A block's 16 values share one unit, which leaves nothing of a column whose gradients are far smaller than its
neighbours'. So each column is first divided by a power of two that follows the sum of its magnitudes, which every
dense step finds anew. Rows are padded to whole blocks, so the blocks' own units serve as the scales of the rows.

A column's byte is the exponent of its scale, in two's complement. With zeros there, this is the unscaled format.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..language.values import Value, larger, select, smaller
from .base import BLOCK, Buffer, Dither
from .floats import BINADE, INFINITY, SIGN
from .int4 import SIGNED_BIAS, Int4

BIAS = 127  # of a float32's exponent
# A scale is this many binades below its column's total. That leaves most of the blocks' range for small rows.
BELOW = 24
LEAST = (SIGNED_BIAS - 1) * BINADE  # the bits of the least level that a block with signs can have
LARGEST = 254 * BINADE  # the bits of the largest power of two


class ScaledInt4(Int4):
    name = "int4"
    buffers = (
        Buffer(":pairs", "uint8", "uint8", 2),
        Buffer(":units", "uint8", "uint8", BLOCK),
        Buffer(":columns", "uint8", "uint8", by_column=True),
    )

    def decode(self, *stored: Value) -> Value:
        return super().decode(*stored[:2]) * _power_of_two(stored[2].to("uint32"))

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        inverse, size = _power_of_two(0 - columns[0].to("uint32")), abs(x).bits
        # The division must not make a second moment zero, nor a finite value one that decodes to infinity.
        limit = smaller(inverse.bits, BIAS * BINADE) + (LARGEST - BIAS * BINADE)
        divided = smaller(larger((abs(x) * inverse).bits, BINADE), limit)
        if not floors:  # rounded up to the least level, however seldom, it would be a wild step
            divided = select(divided < LEAST, 0, divided)
        size = select(size < BINADE, 0, select(size < INFINITY, divided, size))
        return super().encode((size | (x.bits & SIGN)).view("float32"), dither, floors)

    def magnitude(self, x: Value, floors: bool) -> Value:
        """What is added up over a column. For a second moment it is the root, so that an outlier counts no more."""
        size = select(abs(x).bits < INFINITY, abs(x), 0.0)
        return size.sqrt() if floors else size

    def column(self, total: Value, floors: bool) -> Value:
        """The byte of a column whose magnitudes add up to `total`."""
        total = total.to("float32")
        exponent = larger((total * total if floors else total).bits >> 23, BELOW + 1) - BELOW
        return select(total > 0.0, exponent - BIAS, 0).to("uint8")

    def columns_for(
        self, values: NDArray[Any], floors: bool, add_up: Callable[[NDArray[Any], int], NDArray[Any]] | None = None
    ) -> NDArray[Any]:
        """On the host: the bytes of the columns. For a shard, `add_up` adds the other shards' totals to its own."""
        sizes = self._each(lambda x: self.magnitude(x.to("float32"), floors), values, "float32")
        totals = sizes.sum(self.split - 1, np.float64, keepdims=True)
        totals = add_up(totals, self.split - 1) if add_up else totals
        return self._each(lambda total: self.column(total, floors), totals, "uint8")

    def from_values(self, values: NDArray[Any], floors: bool = False, *columns: NDArray[Any]) -> list[NDArray[Any]]:
        return super().from_values(values, floors, *columns or [self.columns_for(values, floors)])

    def _each(self, function: Callable[[Value], Value], array: NDArray[Any], dtype: str) -> NDArray[Any]:
        result = np.empty(array.shape, dtype)
        self._by_chunks(lambda x: [function(x)], [(array.reshape(-1), 1)], [(result.reshape(-1), 1)])
        return result


def _power_of_two(exponent: Value) -> Value:
    return (((exponent + BIAS) & 255) << 23).view("float32")
