"""The functions of the rule language, and NumPy's spellings of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import reductions
from .advice import reduction_instead
from .errors import rule_error
from .expr import NUMPY_SPELLINGS, Expr, Operand, apply, node_of, recorder_for
from .extents import ELEMENT, Per, Shape
from .ops import LOGICAL, OPS
from .shaping import lengths


def sqrt(x: Operand) -> Expr:
    """The square root, correctly rounded."""
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Expr:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def square(x: Operand) -> Expr:
    """`x * x`."""
    return apply("mul", x, x)


def exp(x: Operand) -> Expr:
    """`e ** x`."""
    return apply("exp", x)


def log(x: Operand) -> Expr:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Operand) -> Expr:
    """`log(1 + x)`, accurate for small `x`."""
    return apply("log1p", x)


def expm1(x: Operand) -> Expr:
    """`exp(x) - 1`, accurate for small `x`."""
    return apply("expm1", x)


def tanh(x: Operand) -> Expr:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def sin(x: Operand) -> Expr:
    """The sine of `x` radians."""
    return apply("sin", x)


def cos(x: Operand) -> Expr:
    """The cosine of `x` radians."""
    return apply("cos", x)


def atan2(y: Operand, x: Operand) -> Expr:
    """The angle of the point `(x, y)`, from -pi to pi."""
    return apply("atan2", y, x)


def sign(x: Operand) -> Expr:
    """-1, 0 or 1; NaN stays NaN."""
    return apply("sign", x)


def copysign(x: Operand, y: Operand) -> Expr:
    """The magnitude of `x` with the sign of `y`."""
    return apply("copysign", x, y)


def floor(x: Operand) -> Expr:
    """The largest whole number that is not above `x`."""
    return apply("floor", x)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller value, or NaN if either is."""
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger value, or NaN if either is."""
    return apply("maximum", a, b)


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Expr:
    """`x` held between the bounds. `None` is no bound."""
    bounded: Any = x if low is None else maximum(x, low)
    return bounded if high is None else minimum(bounded, high)


def lerp(a: Operand, b: Operand, weight: Operand) -> Expr:
    """`a + weight * (b - a)`."""
    return apply("add", a, weight * (b - a))


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """`a` where the condition holds, else `b`."""
    return apply("where", condition, a, b)


def isfinite(x: Operand) -> Expr:
    """True unless `x` is infinite or NaN."""
    return apply("isfinite", x)


def _reduce(kind: str, x: Operand, per: Per) -> Expr:
    recorder = recorder_for("A reduction")
    return Expr(recorder, reductions.reduce_per(recorder, kind, node_of(x, recorder), per))


def sum(x: Operand, per: Per = "tensor") -> Expr:
    """The sum of `x` for each `per`: "row", "column", an axis or a tuple of axes to keep, "tensor" or "model"."""
    return _reduce("sum", x, per)


def mean(x: Operand, per: Per = "tensor") -> Expr:
    """The mean of `x` for each `per`. The mean of no values is 0."""
    recorder = recorder_for("A reduction")
    size = Expr(recorder, reductions.terms(recorder, node_of(x, recorder), per))
    return sum(x, per) / maximum(size, 1)


def amax(x: Operand, per: Per = "tensor") -> Expr:
    """The largest `x` for each `per`, or NaN if any is. For the largest magnitude, write `amax(abs(x))`."""
    return _reduce("max", x, per)


def norm(x: Operand, per: Per = "tensor") -> Expr:
    """The Euclidean norm of `x` for each `per`."""
    return sqrt(_reduce("squares", x, per))


def _noise(distribution: str, shape: Shape | None) -> Expr:
    recorder = recorder_for(f"fo.{distribution}()")
    own = recorder.subspace if shape is None else lengths(shape, f"the shape of fo.{distribution}")
    return Expr(recorder, recorder.add(distribution, (), "float", recorder.draw(distribution, own), ELEMENT, own))


def uniform(shape: Shape | None = None) -> Expr:
    """Noise in [0, 1) that depends only on the seed, the step, the tensor and the element. Each call is new noise.

    It has the parameter's shape, or `shape`: `()` is one draw for the tensor.
    """
    return _noise("uniform", shape)


def normal(shape: Shape | None = None) -> Expr:
    """Standard normal noise, shaped and reproducible as `uniform` is."""
    return _noise("normal", shape)


def _whole_tensor(reduction: Callable[[Operand], Expr]) -> Callable[..., Expr]:
    def spelled(x: Operand, *args: object, **kwargs: object) -> Expr:
        if args or kwargs:
            advice = reduction_instead(reduction.__name__, np.ndim(x), args, kwargs)
            raise rule_error(f"NumPy's reductions trace only without options. {advice}")
        return reduction(x)

    return spelled


def _logical(op: str, *operands: Operand) -> Expr:
    recorder = recorder_for("A traced value")
    return apply(op, *(Expr(recorder, recorder.condition(node_of(x, recorder))) for x in operands))


def _filled(value: float, like: Expr) -> Expr:
    recorder = recorder_for("A traced value")
    node = node_of(like, recorder)
    return Expr(recorder, recorder.spread(recorder.constant(value), node.extent, node.shape))


def _numpy_clip(a: Operand, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Expr:
    return clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


NUMPY_SPELLINGS.update({op.numpy: partial(_logical if name in LOGICAL else apply, name) for name, op in OPS.items()})
NUMPY_SPELLINGS.update(
    {
        np.greater: lambda a, b: apply("lt", b, a),
        np.greater_equal: lambda a, b: apply("le", b, a),
        np.bitwise_and: partial(apply, "and"),
        np.bitwise_or: partial(apply, "or"),
        np.bitwise_xor: partial(apply, "xor"),
        np.invert: partial(apply, "not"),
        np.fabs: abs,
        np.positive: lambda x: x,
        np.square: square,
        np.reciprocal: lambda x: 1 / x,
        np.ceil: lambda x: -floor(-x),
        np.isnan: lambda x: x != x,
        np.isinf: lambda x: abs(x) == np.inf,
        np.clip: _numpy_clip,
        np.zeros_like: partial(_filled, 0.0),
        np.ones_like: partial(_filled, 1.0),
        np.sum: _whole_tensor(sum),
        np.mean: _whole_tensor(mean),
        np.max: _whole_tensor(amax),
        np.amax: _whole_tensor(amax),
        np.linalg.norm: _whole_tensor(norm),
    }
)
