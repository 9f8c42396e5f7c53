"""State in four bits an element and one header byte a block. Checkpoints hold these bytes, so they never change.

A code is a float with one mantissa bit, in its block's unit: 0, 0.5, 1, 1.5, 2, 3, 4, 6, and on up to 64 if the block
has no signs. So a second moment has the square of a first moment's range, and a step that divides one by the other's
root stays bounded. The unit is a power of two, so a change of it rounds only the smallest values again.

    header: the unit's exponent (7 bits) | whether codes have a sign bit (1 bit)

Without signs the exponent counts in twos, and covers all of float32. With signs it covers the roots of that range.
"""

from collections.abc import Callable

from ..language.values import Value, larger, select, smaller
from .base import BLOCK, Blockwise, Buffer, Dither

SIGNED_BIAS = 63  # from the header's exponent to float32's
UNSIGNED_UNITS = 1, 124  # the header's exponents at which all codes are normal and finite
NAN, INFINITY = 8, 15  # in a block with signs, and in one without


class Int4(Blockwise):
    name = "int4_unscaled"
    buffers: tuple[Buffer, ...] = Buffer(":int4", "uint8", "uint8", 2), Buffer(":scales", "uint8", "uint8", BLOCK)

    def decode(self, *stored: Value) -> Value:
        return self._decode(stored[0], stored[1], lambda size: size)

    def _decode(self, codes: Value, header: Value, limited: Callable[[Value], Value]) -> Value:
        """`limited` may lower the word of a finite number's magnitude."""
        word = self.word
        codes, header = codes.to(word.dtype), header.to(word.dtype)
        signed = header & 1
        half_unit = (_exponent(header) - 1) << word.point
        sign = codes & (signed << 3)
        code = codes ^ sign
        size = select(code < 2, code * half_unit, half_unit + (code << word.point - 1))
        number = limited(size) | (sign << word.point + 5)
        special = word.infinity + signed * (word.nan - word.infinity)
        return word.value(select(codes.eq(_special(signed)), special, number))

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        return self._encode(x, abs(x), dither, floors)

    def _encode(self, x: Value, magnitude: Value, dither: Dither | None, floors: bool) -> tuple[Value, ...]:
        """Stores `magnitude` with the sign of `x`, if that is finite and not zero."""
        word = self.word
        bits, size = word.of(x), word.size(x)
        finite = size < word.infinity
        highest = word.highest(select(finite, word.of((magnitude.bits + 0xFFFF).view("float32")), 0))
        # The least unit of which 6, or 64, is enough.
        exponent = (highest + word.binade // 2) >> word.point
        header = (smaller(larger(exponent, SIGNED_BIAS + 2) - (SIGNED_BIAS + 2), 127) << 1) | 1
        signed = bits.like(1)
        if floors:
            pairs = smaller(larger(highest >> word.point + 1, UNSIGNED_UNITS[0] + 2) - 2, UNSIGNED_UNITS[1])
            signed = select(bits.block_max() > word.infinity + word.spare, signed, 0)
            header = select(signed.eq(1), header, pairs << 1)

        exponent = _exponent(header)
        # Adding the unit lines up the digits of what is below it. Above, this doubles.
        doubled = magnitude + larger(magnitude, word.value(exponent << word.point))
        steps = (((doubled.bits >> 6) + (dither() if dither else 1 << 15)) >> 16).to(word.dtype)
        code = smaller(steps - (exponent << 1), _special(signed) - 1)
        if floors:
            code = select(size < word.binade, 0, larger(code, 1))
        code = select(code.eq(0), 0, code | ((bits >> word.point + 5) & (signed << 3)))
        return select(finite, code, _special(signed)).to("uint8"), header.to("uint8")


def _exponent(header: Value) -> Value:
    """Of the unit, as float32 has it."""
    return select((header & 1).eq(1), (header >> 1) + SIGNED_BIAS, header)


def _special(signed: Value) -> Value:
    return INFINITY - signed * (INFINITY - NAN)
