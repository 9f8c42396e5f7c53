"""How a step's result becomes a 16-bit weight, and what is kept beside the weight."""

import math
from typing import NamedTuple

from ..language.values import Value, larger, select, smaller
from .base import Dither
from .floats import BFLOAT16, FLOAT32, INFINITY, SIGN, Float, Narrow


class Companion(NamedTuple):
    """A slot of state that a rounding keeps. It starts as zeros, which add nothing to the weight."""

    slot: str
    format: Float


class Rounding:
    """To the nearest, ties to even."""

    name = "nearest"
    companion: Companion | None = None

    def __repr__(self) -> str:
        return self.name

    def read(self, format: Narrow, stored: Value, *kept: Value) -> Value:
        """The weight in full. A companion that does not fit the weight is stale: the user has written to the weight."""
        return format.decode(stored)

    def write(self, format: Narrow, x: Value, dither: Dither) -> tuple[Value, ...]:
        """What to store for the float32 `x`: the weight, then any companion."""
        return (format.round(x),)


class Stochastic(Rounding):
    name = "stochastic"

    def write(self, format: Narrow, x: Value, dither: Dither) -> tuple[Value, ...]:
        return (format.round(x, dither()),)


class Kahan(Rounding):
    name = "kahan"
    companion = Companion("rounding.compensation", BFLOAT16)

    def read(self, format: Narrow, stored: Value, *kept: Value) -> Value:
        weight, lost = format.decode(stored), BFLOAT16.decode(*kept)
        binade = (weight.bits & INFINITY).view("float32")
        if format.least_binade:
            binade = larger(binade, format.least_binade)
        over_half_a_step = binade * ((1 + 2.0**-8) * 2.0 ** -(format.mantissa + 1))
        return select(abs(lost) < over_half_a_step, weight + lost, weight)

    def write(self, format: Narrow, x: Value, dither: Dither) -> tuple[Value, ...]:
        code = format.code(x)
        lost = x - format.value(code)
        finite = select(abs(lost) < math.inf, lost, 0)
        return code.to("uint16"), ((finite.bits + dither()) >> 16).to("uint16")


class Master(Rounding):
    name = "master"
    companion = Companion("rounding.master", FLOAT32)

    def read(self, format: Narrow, stored: Value, *kept: Value) -> Value:
        return select(format.code(kept[0]).eq(stored.to("uint32")), kept[0], format.decode(stored))

    def write(self, format: Narrow, x: Value, dither: Dither) -> tuple[Value, ...]:
        return format.round(x), x


class _Byte(Float):
    def __init__(self) -> None:
        super().__init__("int8", 0, "uint8")
        self.name = "byte"


class Residual(Rounding):
    """The weight and a signed byte count in steps of 1/256 of the weight's own. Those steps are taken at random."""

    name = "residual"
    companion = Companion("rounding.residual", _Byte())

    def read(self, format: Narrow, stored: Value, *kept: Value) -> Value:
        code = stored.to("uint32")
        size = code & 0x7FFF
        # A stale byte is under half a step too, so the sum still rounds to the weight. Nothing lies below zero.
        place = larger((size << 16) + ((kept[0].to("uint32") ^ 0x80) << 8), 0x8000) - 0x8000
        full = (format.size(place).bits | ((code << 16) & SIGN)).view("float32")
        return select(size < format.infinity, full, format.value(code))

    def write(self, format: Narrow, x: Value, dither: Dither) -> tuple[Value, ...]:
        place = smaller(format.place(abs(x)), format.infinity << 16) + (dither() >> 8)
        bits = select(
            x.eq(x), (place + 0x8000) | (x.bits & SIGN), (format.infinity << 16) | (1 << 15 + format.mantissa)
        )
        return (bits >> 16).to("uint16"), (place >> 8).to("uint8")
