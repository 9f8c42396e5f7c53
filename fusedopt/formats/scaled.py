"""int4 over a scale for each column. Checkpoints hold these bytes, so they never change.

A block's 16 values share one unit, which leaves nothing of a column whose gradients are far smaller than its
neighbours'. So each column is first divided by a power of two, which every dense step finds anew. Rows are padded to
whole blocks, so the blocks' own units serve as the scales of the rows.

A second moment's scale follows the mean of its column's exponents, which no outlier can move: it would remember one for
thousands of steps. Any other slot's follows the largest, so that no value stands out from its block.

A column's byte is the exponent of its scale, in two's complement. With zeros there, this is the unscaled format.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..language.values import Value, larger, select, smaller
from .base import BLOCK, Buffer, Dither
from .floats import INFINITY
from .int4 import SIGNED_BIAS, Int4

BIAS = 127  # of a float32's exponent
# A scale is this many binades below its column's values. That leaves most of the blocks' range for small rows.
BELOW = 24
HEADROOM = 96  # the most binades that a column's largest value may lie above the size that its scale follows
LEAST = 2.0 ** (SIGNED_BIAS - 1 - BIAS)  # the least level that a block with signs can have
LARGEST = 254  # the exponent of the largest power of two, with its bias

# Gives the "sum" or the "max" of a shard's values and those of the others along an axis. All their processes call it.
Across = Callable[[NDArray[Any], int, str], NDArray[Any]]


class ScaledInt4(Int4):
    name = "int4"
    buffers = (
        Buffer(":pairs", "uint8", "uint8", 2),
        Buffer(":units", "uint8", "uint8", BLOCK),
        Buffer(":columns", "uint8", "uint8", by_column=True),
    )

    def decode(self, *stored: Value) -> Value:
        word, scale = self.word, self._power_of_two(stored[2].to(self.word.dtype))
        most = (LARGEST + BIAS) << word.point  # of the sum of two factors' words: finite stays finite
        return self._decode(stored[0], stored[1], lambda size: smaller(size, most - scale)) * word.value(scale)

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        word, inverse = self.word, self._power_of_two(0 - columns[0].to(self.word.dtype))
        divided = abs(x) * word.value(select(word.size(x) < word.binade, 0, inverse))
        if not floors:  # rounded up to the least level, however seldom, it would be a wild step
            divided = select(divided < LEAST, 0, divided)
        return self._encode(x, divided, dither, floors)

    def _power_of_two(self, exponent: Value) -> Value:
        """As a word."""
        word = self.word
        return ((exponent << word.point) + (BIAS << word.point)) & word.infinity

    def exponent(self, x: Value) -> Value:
        """That of the float32 `x` with its bias, as a float32. It is 0 for what must not count toward a scale."""
        size = abs(x).bits
        return select(size < INFINITY, size >> 23, 0).to("float32")

    def column(self, typical: Value, top: Value, is_root: bool = False) -> Value:
        """The byte of a column with these exponents, or of its values' roots. A column of zeros gets 0."""
        top = top.to("float32")
        exponent = larger(typical.to("float32"), top - float(HEADROOM))
        whole = (((exponent + BIAS) * 0.5 if is_root else exponent) + 2.0**23).bits & 255
        return select(top > 0.0, larger(whole, BELOW + 1) - (BELOW + BIAS), 0).to("uint8")

    def columns_for(self, values: NDArray[Any], floors: bool, across: Across | None = None) -> NDArray[Any]:
        """On the host: the bytes of the columns. A shard's are those of the whole, by way of `across`."""

        def over_rows(terms: NDArray[Any], op: str) -> NDArray[Any]:
            own = np.float64(getattr(terms, op)(self.split - 1, keepdims=True, initial=0))
            return across(np.asarray(own), self.split - 1, op) if across else np.asarray(own)

        exponents = self._each(lambda x: self.exponent(x.to("float32")), "uint8", values)
        top = over_rows(exponents, "max")
        typical = over_rows(exponents, "sum") / np.maximum(over_rows(exponents > 0, "sum"), 1) if floors else top
        return self._each(self.column, "uint8", typical, top)

    def from_values(self, values: NDArray[Any], floors: bool = False, *columns: NDArray[Any]) -> list[NDArray[Any]]:
        return super().from_values(values, floors, *columns or [self.columns_for(values, floors)])

    def _each(self, function: Callable[..., Value], dtype: str, *arrays: NDArray[Any]) -> NDArray[Any]:
        result, inputs = np.empty(arrays[0].shape, dtype), [(array.reshape(-1), 1) for array in arrays]
        self._by_chunks(lambda *values: [function(*values)], inputs, [(result.reshape(-1), 1)])
        return result
