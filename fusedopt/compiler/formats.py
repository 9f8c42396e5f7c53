"""How floats are stored: a decode and encode pair for each format, and the roundings of a 16-bit weight."""

import math
from collections.abc import Callable

import numpy as np

from ..language.values import Value, larger, select, smaller

STORAGE = {"float16": "uint16", "bfloat16": "uint16", "float32": "float32", "float64": "float64"}

# The slot and the format of what a rounding keeps beside the weight. It starts as zeros.
COMPANION = {"master": ("rounding.master", "float32"), "kahan": ("rounding.compensation", "bfloat16")}

# The bits of a float32.
SIGN, INFINITY, QUIET_NAN, BINADE = 0x80000000, 0x7F800000, 0x7FC00000, 1 << 23

HALF_INFINITY = 0x7C00
HALF_NORMAL = 2.0**-14  # the smallest normal float16
HALF_BIAS = (127 - 15) * BINADE
NATIVE_HALF = "native float16"  # the same format, by the instructions that some targets have for it
MANTISSA = {"float16": 10, NATIVE_HALF: 10, "bfloat16": 7}


def decode(stored: Value, format: str) -> Value:
    """The stored number as float32, or as float64 if it is one."""
    return _DECODERS[format](stored.to("uint32")) if format in _DECODERS else stored


def encode(x: Value, format: str, dither: Value | None = None) -> Value:
    """Round to the nearest, ties to even; or to 16 bits stochastically, given 16 random bits in `dither`."""
    if format not in _ENCODERS:
        return x.to(format)
    return _ENCODERS[format](x.to("float32"), dither).to("uint16")


def flush(x: Value) -> Value:
    """Subnormals, which slow a CPU down, become zeros of the same sign."""
    info = np.finfo(x.dtype)
    sign = 1 << (info.bits - 1)
    exponent = sign - (1 << info.nmant)
    return select((x.bits & exponent).eq(0), x.bits & sign, x.bits).view(x.dtype)


def read_weight(stored: Value, format: str, rounding: str, companion: Value | None) -> Value:
    """The weight in full. A companion that does not fit the weight is stale: the user has written to the weight."""
    weight = decode(stored, format)
    if companion is None:
        return weight
    kept = decode(companion, COMPANION[rounding][1])
    if rounding == "master":
        return select(_ENCODERS[format](kept, None).eq(stored.to("uint32")), kept, weight)
    binade = (weight.bits & INFINITY).view("float32")
    if format in ("float16", NATIVE_HALF):
        binade = larger(binade, HALF_NORMAL)
    over_half_a_step = binade * ((1 + 2.0**-8) * 2.0 ** -(MANTISSA[format] + 1))
    return select(abs(kept) < over_half_a_step, weight + kept, weight)


def write_weight(x: Value, format: str, rounding: str, dither: Callable[[], Value]) -> tuple[Value, Value | None]:
    """What to store as the weight and as its companion."""
    if format not in _ENCODERS:
        return encode(x, format), None
    x = x.to("float32")
    code = _ENCODERS[format](x, dither() if rounding == "stochastic" else None)
    companion = x if rounding == "master" else None
    if rounding == "kahan":
        lost = x - _DECODERS[format](code)
        companion = encode(select(abs(lost) < math.inf, lost, 0), COMPANION[rounding][1], dither())
    return code.to("uint16"), companion


def _decode_bfloat16(code: Value) -> Value:
    return (code << 16).view("float32")


def _encode_bfloat16(x: Value, dither: Value | None) -> Value:
    if dither is not None:
        return select(x.eq(x), x.bits + dither, QUIET_NAN) >> 16
    return select(x.eq(x), _toward_even(x.bits, 16), (x.bits & SIGN) | QUIET_NAN) >> 16


def _decode_float16(code: Value) -> Value:
    size = code & 0x7FFF
    normal = (size << 13) + HALF_BIAS
    subnormal = (normal + BINADE).view("float32") - HALF_NORMAL
    bits = select(size < 0x400, subnormal.bits, select(size < HALF_INFINITY, normal, normal | INFINITY))
    return (bits | ((code << 16) & SIGN)).view("float32")


def _encode_float16(x: Value, dither: Value | None) -> Value:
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


def _decode_native_half(code: Value) -> Value:
    return code.to("uint16").view("float16").to("float32")


def _encode_native_half(x: Value, dither: Value | None) -> Value:
    return x.to("float16").view("uint16").to("uint32") if dither is None else _encode_float16(x, dither)


def _toward_even(bits: Value, dropped: int) -> Value:
    """What rounds to the nearest, ties to even, once its low bits are dropped."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)


_DECODERS = {"float16": _decode_float16, NATIVE_HALF: _decode_native_half, "bfloat16": _decode_bfloat16}
_ENCODERS = {"float16": _encode_float16, NATIVE_HALF: _encode_native_half, "bfloat16": _encode_bfloat16}
