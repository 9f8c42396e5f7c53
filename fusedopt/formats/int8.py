"""State in one byte an element and one header byte a block. Checkpoints hold these bytes, so they never change.

A float32's magnitude, read as an integer, falls in one of 32 groups of 8 binades. A header names a window of groups:

    the top group (5 bits) | log2 of the number of groups (2 bits) | whether codes have a sign bit (1 bit)

Codes count down from the top of the window in equal steps of that integer, so they are floats with 1 to 5 mantissa
bits, and a window that only moves rounds nothing again. Codes 0, 1 and 2 are zero, infinity and NaN.
"""

import math

from ..language.values import Value, larger, select, smaller
from .base import BLOCK, Blockwise, Buffer, Dither
from .floats import BINADE, INFINITY, QUIET_NAN

GROUP_SHIFT = 26
RESERVED = 3
WIDTHS = 0b11_10_10_01_00  # log2 of the window that holds 5 or more, 4, 3, 2 and 1 groups
SMALLEST_NORMAL = 2.0**-126


class Int8(Blockwise):
    name = "int8"
    buffers = Buffer("", "uint8", "uint8"), Buffer(":headers", "uint8", "uint8", BLOCK)

    def decode(self, *stored: Value) -> Value:
        codes, header = stored
        origin, step_shift, sign_bit = _window(header.to("uint32"))
        codes = codes.to("uint32")
        sign = codes & sign_bit
        code = codes ^ sign
        number = smaller(origin - (code << step_shift), INFINITY - 1)  # rounding up never overflows
        reserved = smaller(code * INFINITY, QUIET_NAN)
        return (select(code < RESERVED, reserved, number) | (sign << 24)).view("float32")

    def encode(self, x: Value, dither: Dither) -> tuple[Value, ...]:
        """The codes and each block's header, rounded stochastically. Subnormals become zero."""
        size, finite = abs(x).bits, abs(x) < math.inf
        signed = smaller(smaller(x, 0).bits.block_max(), 1)
        highest = larger(select(finite, size, 0).block_max(), 1) - 1
        # The reserved codes take up to a binade from the bottom of a window. Zeros wrap around, and so do not count.
        lowest = smaller(((BINADE - 1) - size).block_max() ^ 0xFFFFFFFF, highest)
        top = highest >> GROUP_SHIFT
        width = (WIDTHS >> (smaller(top - (lowest >> GROUP_SHIFT), 4) << 1)) & 3

        fraction_shift = width + signed + (GROUP_SHIFT - 8 - 16)
        # Half of the fraction's last place is added, so that cutting it to 16 bits has no bias.
        origin = ((top + 1) << GROUP_SHIFT) + (((RESERVED << 17) + 1) << fraction_shift >> 1)
        code = (((origin - size) >> fraction_shift) + dither()) >> 16
        # Below the window a second moment stays at the last code. With a sign bit, 128 wraps to zero.
        sign_bit = signed << 7
        code = smaller(code, signed + 255 - sign_bit) & (sign_bit ^ 255)
        code = select(finite, select(abs(x) < SMALLEST_NORMAL, 0, code), select(x.eq(x), code.like(1), 2))
        header = (top << 3) | (width << 1) | signed
        return (code | ((x.bits >> 24) & sign_bit)).to("uint8"), header.to("uint8")


def _window(header: Value) -> tuple[Value, Value, Value]:
    """The magnitude that code 0 would have, log2 of the step between codes, and the mask of a code's sign."""
    signed = header & 1
    step_shift = ((header >> 1) & 3) + signed + (GROUP_SHIFT - 8)
    return (((header >> 3) + 1) << GROUP_SHIFT) + (RESERVED << step_shift), step_shift, signed << 7
