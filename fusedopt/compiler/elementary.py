"""Elementary functions of float32 and float64, written in primitives without a branch.

Each has NumPy's meaning for NaN, infinities, signed zeros and subnormals, and uses no type wider than its argument.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ..language.values import Value, select, smaller

_LN2 = Fraction("0.6931471805599453094172321214581765680755")


@dataclass(frozen=True)
class _Format:
    """A float type, and polynomials that are just long enough for it, constant term first.

    Each interpolates the function beside it at Chebyshev's nodes: `mpmath.chebyfit` with 60 digits.
    """

    fraction_bits: int
    bias: int
    expm1: tuple[float, ...]  # (expm1(r) - r) / r**2 for r in [-0.35, 0.35]
    log: tuple[float, ...]  # 2 * (atanh(s) - s) / s**3 for s**2 in [0, 0.03]
    log_tail: tuple[float, ...]  # (atanh(s) - s - s**3 / 3) / s**5 for s**2 in [0, 0.03]
    atan: tuple[float, ...]  # (atan(t) - t) / t**3 for t**2 in [0, 1]

    @property
    def whole(self) -> float:
        """From here to twice this, the floats are the integers."""
        return 2.0**self.fraction_bits

    @property
    def saturation(self) -> float:
        """Well before this size of argument, exp is zero or infinite."""
        return 0.875 * self.bias

    @property
    def ln2(self) -> tuple[float, float]:
        """Two parts, the first so short that its product with any exponent is exact."""
        scale = 2 ** (self.fraction_bits - self.bias.bit_length())
        high = Fraction(round(_LN2 * scale), scale)
        return float(high), float(_LN2 - high)


_FLOAT32 = _Format(
    fraction_bits=23,
    bias=127,
    expm1=(0.5, 0.16666573, 0.04166655, 0.008363767, 0.0013926919),
    log=(0.66666687, 0.3998834, 0.29599774),
    log_tail=(0.20000008, 0.14280938, 0.11532202),
    atan=(
        -0.3333333,
        0.1999974,
        -0.14278568,
        0.110337645,
        -0.0865688,
        0.06250169,
        -0.03587154,
        0.013507771,
        -0.0023869972,
    ),
)
_FLOAT64 = _Format(
    fraction_bits=52,
    bias=1023,
    expm1=(
        0.5,
        0.1666666666666667,
        0.04166666666666667,
        0.008333333333325551,
        0.0013888888888883332,
        0.00019841269876840357,
        2.480158732699005e-05,
        2.755725286336732e-06,
        2.755727183153613e-07,
        2.5106262550879078e-08,
        2.0915433598076003e-09,
    ),
    log=(
        0.666666666666667,
        0.3999999999988721,
        0.2857142863149868,
        0.2222221024179833,
        0.18182953568471374,
        0.15329599853096998,
        0.14642427179098602,
    ),
    log_tail=(
        0.2,
        0.1428571428571474,
        0.11111111110793406,
        0.09090909175450952,
        0.07692296660585005,
        0.06667446557890934,
        0.0585194545348343,
        0.05873736835424951,
    ),
    atan=(
        -0.3333333333333333,
        0.19999999999999554,
        -0.14285714285648404,
        0.11111111107234799,
        -0.09090908969557403,
        0.07692305354678655,
        -0.06666636435777692,
        0.05882074956371294,
        -0.05261265735709454,
        0.04752086773576656,
        -0.04308119655330471,
        0.03872640214042632,
        -0.033750132001619734,
        0.027567942297344678,
        -0.020238706986393514,
        0.012756172907694298,
        -0.006575683344151699,
        0.002622977891906089,
        -0.0007518472526973822,
        0.0001368724853148122,
        -1.1832505417555692e-05,
    ),
)
_FORMATS = {"float32": _FLOAT32, "float64": _FLOAT64}

# t + quantile(p) as a ratio of polynomials in t = sqrt(-2 log p), for p from 5e-324 to 0.5. Fitted by least squares,
# reweighted until the peaks of error / max(1, |quantile|) were level (Lawson's method).
_QUANTILE_NUMERATOR = (3.07957521, 6.56016409, 1.27298837, 0.0255562382)
_QUANTILE_DENOMINATOR = (1, 4.40003073, 2.89806755, 0.30913671, 0.0037343548)


def copysign(x: Value, y: Value) -> Value:
    # Not by masks: for AVX-512, the LLVM 15 in PoCL miscompiles a select between such a blend and one of its operands.
    return select(_sign_bit(y).ne(0), -abs(x), abs(x))


def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def minimum(a: Value, b: Value) -> Value:
    """NaN if either is, and `b` if they are equal."""
    return select((a < b) | a.ne(a), a, b)


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is, and `b` if they are equal."""
    return select((a > b) | a.ne(a), a, b)


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf


def floor(x: Value) -> Value:
    nearest = copysign(_nearest_integer(abs(x)), x)
    return select(nearest > x, nearest - 1, nearest)


def remainder(a: Value, b: Value) -> Value:
    rest = a.rem(b)
    return copysign(select(_opposes(rest, b), rest + b, rest), b)


def floor_divide(a: Value, b: Value) -> Value:
    rest = a.rem(b)
    truncated = (a - rest) / b
    quotient = select(_opposes(rest, b), truncated - 1, truncated)
    below = floor(quotient)
    snapped = select(quotient - below > 0.5, below + 1, below)  # the division may have just missed an integer
    return select(b.eq(0), a / b, copysign(snapped, a / b))


def exp(x: Value) -> Value:
    limit = _FORMATS[x.dtype].saturation
    return _exp_of_sum(_clamp(x, -limit, limit))


def expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    exponent, excess = _reduce_exp(_clamp(x, -form.fraction_bits, form.saturation), form.bias - 1)
    # Half of 2**k is finite for every finite result. The bound keeps larger ones infinite.
    top = 1.5 * form.whole + 2 * form.bias
    half = _power_of_two(smaller(exponent, top))
    result = (half * excess + (half - 0.5)) * 2
    return select(exponent > top, math.inf, select(_is_tiny(x), x, result))


def tanh(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    size = abs(x)
    flat = form.fraction_bits / 2  # tanh rounds to 1 before this
    exponent, excess = _reduce_exp(select(size > flat, flat, size) * 2, form.bias)
    scale = _power_of_two(exponent)
    grown = scale * excess + (scale - 1)
    return copysign(grown / (grown + 2), x)


def log(x: Value) -> Value:
    return _with_log_limits(x, _log_of_parts(*_reduce_log(x)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    result = _log_of_parts(*_reduce_normal(rounded), lost)
    return select(x.eq(0), x, _with_log_limits(rounded, result))


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), select(run.eq(0), run, 1), ratio)  # 0 / 0 and inf / inf
    t = select(_is_tiny(slope), 0, slope)
    angle = slope + t * (t * t * _polynomial(t * t, _FORMATS[x.dtype].atan))
    angle = select(steep, math.pi / 2 - angle, angle)
    return copysign(select(_sign_bit(x).ne(0), math.pi - angle, angle), y)


def power(x: Value, y: Value) -> Value:
    base, count = abs(x), abs(y)
    magnitude = select(base.eq(1) & count.eq(math.inf), 1, _positive_power(base, y))
    integer = _nearest_integer(count).eq(count)
    odd = integer & _nearest_integer(count * 0.5).ne(count * 0.5)
    signed = select(odd, copysign(magnitude, x), magnitude)
    result = select((x < 0) & isfinite(x) & ~integer, math.nan, signed)
    return select(x.eq(1) | y.eq(0), 1, result)


def power_of_size(x: Value, y: Value) -> Value:
    """For an `x` that has no sign."""
    return select(y.eq(0), 1, select(x.eq(1), 1, _positive_power(x, y)))


def standard_normal(u: Value) -> Value:
    """The normal distribution's quantile at `u`, which must be a normal number between 0 and 1."""
    t = (_log_of_parts(*_reduce_normal(smaller(u, 1 - u))) * -2).sqrt()
    return copysign(t - _polynomial(t, _QUANTILE_NUMERATOR) / _polynomial(t, _QUANTILE_DENOMINATOR), u - 0.5)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _sign_bit(x: Value) -> Value:
    return x.bits & (1 << (8 * np.dtype(x.dtype).itemsize - 1))


def _clamp(x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    raised = select(x < low, low, x)
    return select(raised > high, high, raised)


def _is_tiny(x: Value) -> Value:
    """Whether a series ends at its linear term. The later terms could be subnormal, which is slow."""
    return abs(x) < 0.25 / _FORMATS[x.dtype].whole


def _nearest_integer(size: Value) -> Value:
    whole = _FORMATS[size.dtype].whole
    return select(size < whole, (size + whole) - whole, size)


def _opposes(rest: Value, divisor: Value) -> Value:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _leading(x: Value, count: int) -> Value:
    """The first `count` significant bits. Products of such short numbers are exact."""
    dropped = _FORMATS[x.dtype].fraction_bits + 1 - count
    return (x.bits & (2 ** (8 * np.dtype(x.dtype).itemsize) - 2**dropped)).view(x.dtype)


def _power_of_two(exponent: Value) -> Value:
    """The float whose exponent field is the last bits of `exponent`."""
    return (exponent.bits << _FORMATS[exponent.dtype].fraction_bits).view(exponent.dtype)


def _reduce_exp(x: Value, offset: int, low: Value | None = None) -> tuple[Value, Value]:
    """Write exp(x + low) as 2**k * (1 + excess). Gives a float whose last bits are k + offset, and the excess."""
    form = _FORMATS[x.dtype]
    ln2_high, ln2_low = form.ln2
    shift = 1.5 * form.whole + offset  # adding it rounds to an integer
    exponent = (x if low is None else x + low) * float(1 / _LN2) + shift
    k = exponent - shift
    r = (x - k * ln2_high) - (k * ln2_low if low is None else k * ln2_low - low)
    t = select(_is_tiny(r), 0, r)
    return exponent, r + t * t * _polynomial(t, form.expm1)


def _exp_of_sum(x: Value, low: Value | None = None) -> Value:
    form = _FORMATS[x.dtype]
    exponent, excess = _reduce_exp(x, 2 * form.bias, low)
    # 2**k may be out of range, so it is applied as two factors. Only the second can round.
    first = (exponent.bits >> 1) << form.fraction_bits
    second = _power_of_two(exponent).bits - first
    return (excess + 1) * first.view(x.dtype) * second.view(x.dtype)


def _reduce_normal(x: Value) -> tuple[Value, Value]:
    """The integer k and the f for which a positive normal x is 2**k * (1 + f), with 1 + f within sqrt(2) of 1."""
    form = _FORMATS[x.dtype]
    root = np.array(math.sqrt(0.5), x.dtype).view(x.bits.dtype).item()
    shifted = x.bits + ((form.bias << form.fraction_bits) - root)
    # The field is set into a float's last bits, as many CPUs cannot convert a vector of 64-bit integers.
    field = (shifted >> form.fraction_bits) | ((form.bias + form.fraction_bits) << form.fraction_bits)
    significand = (shifted & (2**form.fraction_bits - 1)) + root
    return field.view(x.dtype) - (form.whole + form.bias), significand.view(x.dtype) - 1


def _reduce_log(x: Value) -> tuple[Value, Value]:
    """As `_reduce_normal`, for subnormals too."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    k, f = _reduce_normal(select(subnormal, x * form.whole, x))
    return select(subnormal, k - form.fraction_bits, k), f


def _log_of_parts(k: Value, f: Value, correction: Value | None = None) -> Value:
    """log(1 + f) is 2 atanh(s) for s = f / (2 + f). As 2s = f - sf, the leading term is the exact f."""
    form = _FORMATS[f.dtype]
    ln2_high, ln2_low = form.ln2
    s = f / (f + 2)
    low = k * ln2_low if correction is None else k * ln2_low + correction
    return k * ln2_high + (f - (s * (f - s * s * _polynomial(s * s, form.log)) - low))


def _with_log_limits(x: Value, logarithm: Value) -> Value:
    limit = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, limit)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a part of half a float's length and the rest. The sum has about as many more bits as an exponent."""
    form = _FORMATS[x.dtype]
    ln2_high, ln2_low = form.ln2
    length = form.fraction_bits + 1
    k, f = _reduce_log(x)
    # atanh(f / (2 + f)) = atanh(s) + atanh(d), where s is short enough to cube exactly and d is small.
    spread = f / (f + 2) * (2.0 ** (length - length // 3) + 1)
    s = spread - (spread - f / (f + 2))  # Veltkamp's rounding
    f_high = _leading(f, length // 2)
    d = (((f - s * 2) - s * f_high) - s * (f - f_high)) / ((f + 2) - s * f)
    cube = s * s * s
    third = cube * (1 / 3)
    lost = (cube - third * 2) - third
    tail = d + ((lost + d * d * d) * (1 / 3) + cube * (s * s * _polynomial(s * s, form.log_tail)))
    terms = (k * ln2_high, s * 2, third * 2, tail * 2 + k * ln2_low)
    high = _leading(terms[0] + terms[1] + terms[2] + terms[3], length // 2)
    return _with_log_limits(x, high), terms[0] - high + terms[1] + terms[2] + terms[3]


def _positive_power(x: Value, y: Value) -> Value:
    """exp(y * log(x)). The product's absolute error is the result's relative error, so it is kept in two parts."""
    form = _FORMATS[x.dtype]
    log_high, log_low = _long_log(x)
    y_high = _leading(y, (form.fraction_bits + 1) // 2)
    rough = y * log_high
    in_range = abs(rough) < form.saturation
    high = select(in_range, y_high * log_high, _clamp(rough, -form.saturation, form.saturation))
    return _exp_of_sum(high, select(in_range, (y - y_high) * log_high + y * log_low, 0))
