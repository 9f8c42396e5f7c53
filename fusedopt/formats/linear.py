"""int8 for state that goes into a matrix product. Checkpoints hold these bytes, so they never change.

A product mixes neighbours, so a small value's own digits count for nothing, and equal steps have a fifth of the noise
of tiny floats. A code is a sign bit and a number of units. A block's unit is a bfloat16, kept in two bytes.
"""

from ..language.values import Value, larger, select, smaller
from .base import BLOCK, Blockwise, Buffer, Dither

MOST, INFINITE = 125, 126  # codes. The one after them is NaN.
NORMAL, INFINITY = 1 << 23, 255 << 23  # as the bits of a float32
LARGEST_UNIT = 0x7C03  # of which `MOST` are still finite


class LinearInt8(Blockwise):
    name = "int8"
    buffers = (
        Buffer(":multiples", "uint8", "uint8"),
        Buffer(":exponents", "uint8", "uint8", BLOCK),
        Buffer(":fractions", "uint8", "uint8", BLOCK),
    )

    def decode(self, *stored: Value) -> Value:
        codes, exponent, fraction = (value.to("uint32") for value in stored)
        code, unit = codes & 127, ((exponent << 23) | ((fraction & 127) << 16)).view("float32")
        size = select(code < INFINITE, (code.to("float32") * unit).bits, ((code & 1) << 22) | INFINITY)
        return (size | ((codes & 128) << 24)).view("float32")

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        size = abs(x).bits
        finite = size < INFINITY
        least = select(finite, size, 0).block_max().view("float32") / MOST
        unit = smaller(larger((least.bits + 0xFFFF) >> 16, NORMAL >> 16), LARGEST_UNIT)
        # Beside 256, a float32 has 15 bits after the point.
        units = (abs(x) / (unit << 16).view("float32") + 256.0).bits + (dither() >> 1 if dither else 1 << 14)
        code = smaller((units >> 15) & 255, MOST)
        code = select(size < NORMAL, 0, larger(code, 1) if floors else code)
        code = select(finite, code, smaller(size - INFINITY, 1) + INFINITE)
        codes = select(code.eq(0), 0, code | ((x.bits >> 24) & 128))
        return codes.to("uint8"), (unit >> 7).to("uint8"), (unit & 127).to("uint8")
