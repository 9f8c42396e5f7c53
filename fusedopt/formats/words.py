"""The upper half of a float32, which holds all that a block-wise format keeps of it, as an unsigned integer."""

import numpy as np

from ..language.values import Value, larger, smaller


class Word:
    """Of 16 bits, or of 32 whose lower half counts for nothing. Codecs give the same bytes with either.

    A CPU's register holds twice as many short words, while a GPU would only spend instructions on making them.
    """

    def __init__(self, dtype: str) -> None:
        self.dtype, self.padding = dtype, 8 * np.dtype(dtype).itemsize - 16
        self.point = 7 + self.padding  # where the exponent starts
        self.binade, self.sign = 1 << self.point, 256 << self.point
        self.infinity = 255 << self.point
        self.nan = self.infinity + self.binade // 2
        self.spare = (1 << self.padding) - 1  # the bits that count for nothing
        self.largest = self.infinity - self.spare - 1

    def of(self, x: Value) -> Value:
        return x.bits if self.padding else (x.bits >> 16).to(self.dtype)

    def size(self, x: Value, above: Value | None = None) -> Value:
        """The word of the magnitude, or the next one if the lower half of `x` is more than the uint32 `above`."""
        size = self.of(x) & (self.sign - 1)
        if above is None:
            return size
        if self.padding:
            return size + self.spare - above
        least = above.to(self.dtype)
        return size + smaller(larger(x.bits.to(self.dtype), least) - least, 1)  # few CPUs compare without signs

    def highest(self, sizes: Value) -> Value:
        """Just below the largest in each block, or zero."""
        return larger(sizes.block_max() & (2 * self.sign - 1 - self.spare), 1) - 1

    def value(self, word: Value) -> Value:
        return (word if self.padding else word.to("uint32") << 16).view("float32")
