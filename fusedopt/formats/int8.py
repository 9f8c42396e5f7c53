"""State in one byte an element and one header byte a block. Checkpoints hold these bytes, so they never change.

A float32's magnitude, read as an integer, falls in one of 32 groups of 8 binades. A header names a window of groups:

    the top group (5 bits) | log2 of the number of groups (2 bits) | whether codes have a sign bit (1 bit)

Codes count down from the top of the window in equal steps of that integer, so they are floats with 1 to 5 mantissa
bits, and a window that only moves rounds nothing again. Codes 0, 1 and 2 are zero, infinity and NaN.
Only the blocks of a second moment go without a sign bit: the others would seldom gain from the search for a sign.
"""

from ..language.values import Value, select, smaller
from .base import BLOCK, Blockwise, Buffer, Dither

RESERVED = 3


class Int8(Blockwise):
    name = "int8"
    buffers = Buffer("", "uint8", "uint8"), Buffer(":headers", "uint8", "uint8", BLOCK)

    def decode(self, *stored: Value) -> Value:
        word, group_shift = self.word, self.word.point + 3
        codes, header = (value.to(word.dtype) for value in stored)
        signed = header & 1
        step = (1 << group_shift - 8) << (((header >> 1) & 3) + signed)
        origin = (((header >> 3) + 1) << group_shift) + RESERVED * step
        code, sign = codes & (255 - (signed << 7)), (codes << word.point + 1) & (signed * word.sign)
        number = smaller(origin - code * step, word.largest)  # rounding up never overflows
        reserved = smaller(code * word.infinity, word.nan)
        return word.value(select(code < RESERVED, reserved, number) | sign)

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        word, group_shift, random = self.word, self.word.point + 3, dither() if dither else None
        # Two roundings, neither with a bias: to a word, before the window is known, and then to a code.
        bits, size = word.of(x), word.size(x)
        finite, signed = size < word.infinity, bits.like(1)
        rounded = select(finite, word.size(x, random), 0)
        if floors:  # NaN wraps around, and so has no sign
            signed = select((bits + (word.binade - 1 - word.spare)).block_max() < word.sign + word.binade, 0, signed)
        highest = word.highest(rounded)
        # The reserved codes take up to a binade from the bottom of a window. Zeros wrap around, and so do not count.
        lowest = smaller(((word.binade - 1) - size).block_max() ^ (2 * word.sign - 1), highest)
        top = highest >> group_shift
        width = (3 * smaller(top - (lowest >> group_shift), 4) + 2) >> 2  # 0, 1, 2, 2 and 3: the log2 that holds them

        scale, byte = width + signed, word.point + 1
        step = (1 << group_shift - 8) << scale
        origin, last = ((top + 1) << group_shift) + RESERVED * step, (255 - (signed << 7)) * step
        fraction = (
            (step >> 1) - (word.spare + 1) if random is None else (random.to(word.dtype) << word.padding) & (step - 1)
        )
        depth = (origin + word.spare) - rounded + fraction
        least = word.binade if floors else (origin - smaller(last, origin - word.binade)) & (word.sign - 1)
        # Few CPUs shift each short word by its own count, so a product moves the code into the word's upper byte.
        code = select(size < least, 0, (smaller(depth, last) if floors else depth) * (64 >> scale))
        code = select(finite, code, smaller((size - word.largest) >> word.padding, 2) << byte)
        header = (top << 3) | (width << 1) | signed
        return ((code | (bits & (signed * word.sign))) >> byte).to("uint8"), header.to("uint8")
