"""The floating-point formats, of parameters and gradients as well as state."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..language.extents import Shape
from ..language.values import Value, larger, select, smaller
from .base import Buffer, Dither, Format

# The bits of a float32.
SIGN, INFINITY, QUIET_NAN, BINADE = 0x80000000, 0x7F800000, 0x7FC00000, 1 << 23

HALF_INFINITY = 0x7C00
HALF_NORMAL = 2.0**-14  # the smallest normal float16
HALF_BIAS = (127 - 15) * BINADE


class Float(Format):
    """One that kernels compute in."""

    def __init__(self, name: str, mantissa: int, stored: str | None = None) -> None:
        self.name, self.mantissa, self.stored = name, mantissa, stored or name
        self.buffers = (Buffer("", name, self.stored, follows=True),)

    def decode(self, *stored: Value) -> Value:
        return stored[0]

    def round(self, x: Value) -> Value:
        """To the nearest, ties to even."""
        return x.to(self.name)

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        return (flush(x),)

    def to_values(self, arrays: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
        return arrays[0].reshape(shape)

    def from_values(self, values: NDArray[Any], floors: bool = False) -> list[NDArray[Any]]:
        return [values]  # a back end rounds what it writes


class Narrow(Float):
    """One of 16 bits. Its code is those bits as uint32."""

    least_binade = 0.0  # below it, steps stop shrinking, where float32's do not

    def __init__(self, name: str, mantissa: int) -> None:
        super().__init__(name, mantissa, "uint16")
        self.infinity = 0x8000 - (1 << mantissa)  # its code

    @abstractmethod
    def value(self, code: Value) -> Value: ...

    @abstractmethod
    def code(self, x: Value, dither: Value | None = None) -> Value:
        """Of the nearest, ties to even; or of a random neighbour, given 16 random bits."""

    @abstractmethod
    def place(self, size: Value) -> Value:
        """Where a magnitude lies among the codes, with 16 bits of fraction. Past infinity's code if it is too large."""

    @abstractmethod
    def size(self, place: Value) -> Value:
        """The finite magnitude that lies there."""

    def decode(self, *stored: Value) -> Value:
        return self.value(stored[0].to("uint32"))

    def round(self, x: Value, dither: Value | None = None) -> Value:
        return self.code(x.to("float32"), dither).to("uint16")


class BFloat16(Narrow):
    def __init__(self, word: str = "uint32") -> None:
        super().__init__("bfloat16", 7)
        self._word = word

    @functools.cached_property
    def short(self) -> "BFloat16":
        return BFloat16("uint16")

    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        code = self.code(x, dither() if dither else None).to(self._word)
        return (select((code & self.infinity).eq(0), code & 0x8000, code).to("uint16"),)

    def value(self, code: Value) -> Value:
        return (code << 16).view("float32")

    def code(self, x: Value, dither: Value | None = None) -> Value:
        if dither is not None:
            return select(x.eq(x), x.bits + dither, QUIET_NAN) >> 16
        return select(x.eq(x), _toward_even(x.bits, 16), (x.bits & SIGN) | QUIET_NAN) >> 16

    def place(self, size: Value) -> Value:
        return size.bits

    def size(self, place: Value) -> Value:
        return place.view("float32")


class Float16(Narrow):
    least_binade = HALF_NORMAL

    def __init__(self) -> None:
        super().__init__("float16", 10)

    def value(self, code: Value) -> Value:
        size = code & 0x7FFF
        normal = (size << 13) + HALF_BIAS
        subnormal = (normal + BINADE).view("float32") - HALF_NORMAL
        bits = select(size < 0x400, subnormal.bits, select(size < HALF_INFINITY, normal, normal | INFINITY))
        return (bits | ((code << 16) & SIGN)).view("float32")

    def code(self, x: Value, dither: Value | None = None) -> Value:
        size = abs(x)
        normal = size.bits - HALF_BIAS
        # Adding a power of two lines a subnormal's digits up at a known bit.
        if dither is None:
            code = select(size < HALF_NORMAL, (size + 0.5).bits & (BINADE - 1), _toward_even(normal, 13) >> 13)
        else:
            subnormal = (size + HALF_NORMAL).bits - (HALF_BIAS + BINADE)
            code = (select(size < HALF_NORMAL, subnormal, normal) + (dither >> 3)) >> 13
        nan = larger((x.bits >> 13) & 0x7FFF, HALF_INFINITY + 1)
        return select(x.eq(x), smaller(code, HALF_INFINITY), nan) | ((x.bits >> 16) & 0x8000)

    def place(self, size: Value) -> Value:
        doubled = size + larger(size, HALF_NORMAL)  # which also lines a subnormal's digits up
        return smaller(doubled.bits - (HALF_BIAS + BINADE), HALF_INFINITY << 13) << 3

    def size(self, place: Value) -> Value:
        doubled = ((place >> 3) + (HALF_BIAS + BINADE)).view("float32")
        return smaller(doubled - HALF_NORMAL, doubled * 0.5)


class NativeFloat16(Float16):
    """The same format, by the instructions that some targets have for it."""

    def value(self, code: Value) -> Value:
        return code.to("uint16").view("float16").to("float32")

    def code(self, x: Value, dither: Value | None = None) -> Value:
        if dither is not None:  # it becomes a number that float16 holds
            size = abs(x)
            offset = select(size < HALF_NORMAL, size.like(HALF_NORMAL), 0)  # which lines a subnormal's digits up
            size = (((size + offset).bits + (dither >> 3)) & 0xFFFFE000).view("float32") - offset
            x = select(x.eq(x), (size.bits | (x.bits & SIGN)).view("float32"), x)
        return x.to("float16").view("uint16").to("uint32")


def flush(x: Value) -> Value:
    """Subnormals, which slow a CPU down, become zeros of the same sign."""
    info = np.finfo(x.dtype)
    sign = 1 << (info.bits - 1)
    exponent = sign - (1 << info.nmant)
    return select((x.bits & exponent).eq(0), x.bits & sign, x.bits).view(x.dtype)


def _toward_even(bits: Value, dropped: int) -> Value:
    """What rounds to the nearest, ties to even, once its low bits are dropped."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)


FLOAT64, FLOAT32, BFLOAT16, FLOAT16 = Float("float64", 52), Float("float32", 23), BFloat16(), Float16()
NATIVE_FLOAT16 = NativeFloat16()
