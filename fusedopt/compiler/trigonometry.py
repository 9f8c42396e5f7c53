"""The sine and cosine of any float32 or float64, written in primitives without a branch.

The angle is turned into a fraction of a turn by exact integer arithmetic (Payne and Hanek 1983), on words of 32 bits.
"""

import functools
import math

import numpy as np

from ..language.values import Value, select

_WORD = 2**32 - 1
_PAD = 64  # zero bits before those of 1 / (2 pi), for angles whose last bit is worth less than 1
_WORDS = {"float32": 3, "float64": 6}  # of the fraction: enough for the angle that is nearest to a quarter turn
_TERMS = {"float32": 5, "float64": 9}  # of each Taylor series, on an eighth of a turn


def sin(x: Value) -> Value:
    return _wave(x, 0)


def cos(x: Value) -> Value:
    return _wave(x, 1)


def _wave(x: Value, lead: int) -> Value:
    """The sine of `x` plus `lead` quarter turns."""
    size = abs(x)
    quarters, angle = _reduced(size)
    is_small = size < 0.75
    quarters, angle = select(is_small, 0, quarters) + lead, select(is_small, size, angle)
    t = select(abs(angle) < float(np.finfo(x.dtype).eps), 0, angle)  # its square could be subnormal, which is slow
    sine, cosine = angle + t * _series(t * t, 1), 1 + _series(t * t, 0)
    wave = select((quarters & 1).eq(0), sine, cosine)
    is_negative = (quarters & 2).ne(0)
    if not lead:
        is_negative ^= (x.bits >> (np.finfo(x.dtype).bits - 1)).ne(0)
    return select(size < math.inf, select(is_negative, -wave, wave), math.nan)


def _series(square: Value, power: int) -> Value:
    """The terms after the first: of cos(t) if `power` is 0, and of sin(t) / t if it is 1."""
    total = None
    for k in range(_TERMS[square.dtype], 0, -1):
        coefficient = (-1) ** k / math.factorial(2 * k + power)
        total = square * (coefficient if total is None else total + coefficient)
    assert total is not None
    return total


def _reduced(size: Value) -> tuple[Value, Value]:
    """The nearest number of quarter turns, as uint32, and the angle that is left. `size` is 0.75 or more."""
    info, count = np.finfo(size.dtype), _WORDS[size.dtype]
    bits = size.bits.to("uint64")
    whole = (bits & (2**info.nmant - 1)) | 2**info.nmant
    # Bits of 1 / (2 pi) before this place give whole turns.
    place = (bits >> info.nmant) - (info.maxexp - 1 + info.nmant - _PAD)
    window = _window(place, info.maxexp - info.nmant + _PAD, count)
    columns = [whole.like(0)] * count  # of the product, the most significant first
    for shift, factor in enumerate([whole & _WORD, whole >> 32][: info.bits // 32]):
        for i in range(shift, count):
            product = factor * window[i]
            columns[i - shift] += product & _WORD
            if i > shift:
                columns[i - shift - 1] += product >> 32
    for i in range(count - 1, 0, -1):
        columns[i - 1] += columns[i] >> 32
    words = [column.to("uint32") for column in columns]
    quarters = (words[0] + 2**29) >> 30
    is_before = (words[0] & 2**29).ne(0)
    words = [select(is_before, word ^ _WORD, word) for word in words]
    words[0] &= 2**29 - 1
    fraction = words[-1].to(size.dtype)
    for word in words[-2::-1]:
        fraction = fraction * 2.0**-32 + word.to(size.dtype)
    angle = fraction * (2 * math.pi * 2.0**-32)
    return quarters, select(is_before, -angle, angle)


def _window(place: Value, last: int, count: int) -> list[Value]:
    """`count` words of the padded 1 / (2 pi), from bit `place`. Each bit of that halves the table that is left."""
    levels = (last // 32).bit_length()
    table = [place.like(word) for word in _turns_in_a_radian(2**levels + count)]
    for level in reversed(range(levels)):
        is_later = (place & (32 << level)).ne(0)
        table = [select(is_later, later, own) for own, later in zip(table, table[2**level :], strict=False)]
    return [((table[i] << 32 | table[i + 1]) << (place & 31)) >> 32 for i in range(count)]


@functools.cache
def _turns_in_a_radian(words: int) -> list[int]:
    one = 1 << 32 * words + 64

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(8 * words + 16))

    turn = 32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239)  # by Machin's formula
    fraction = (one << 32 * words - _PAD) // turn
    return [fraction >> 32 * i & _WORD for i in reversed(range(words))]
