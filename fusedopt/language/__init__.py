"""The rule language: what a rule, built in or not, is written with."""

from .advice import PUBLIC
from .errors import RuleError
from .expr import Expr
from .functions import (
    amax,
    atan2,
    clip,
    copysign,
    cos,
    exp,
    expm1,
    floor,
    isfinite,
    lerp,
    log,
    log1p,
    maximum,
    mean,
    minimum,
    norm,
    normal,
    rsqrt,
    sign,
    sin,
    sqrt,
    square,
    sum,
    tanh,
    uniform,
    where,
)
from .matrices import argsort, diagonal, eigh, eye, matmul, qr, shape, svd, take
from .newton_schulz import orthogonalize
from .rule import Rule, rule
from .state import Inner, State
from .update import update

__all__ = [
    "Expr", "Inner", "Rule", "RuleError", "State", "amax", "argsort", "atan2", "clip", "copysign", "cos", "diagonal",
    "eigh", "exp", "expm1", "eye", "floor", "isfinite", "lerp", "log", "log1p", "matmul", "maximum", "mean",
    "minimum", "norm", "normal", "orthogonalize", "qr", "rsqrt", "rule", "shape", "sign", "sin", "sqrt", "square",
    "sum", "svd", "take", "tanh", "uniform", "update", "where",
]  # fmt: skip
PUBLIC.update(__all__)
