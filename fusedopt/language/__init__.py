"""The rule language: what a rule, built in or not, is written with."""

from .advice import PUBLIC
from .errors import RuleError
from .expr import Expr
from .functions import (
    amax,
    atan2,
    clip,
    copysign,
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
    sqrt,
    square,
    sum,
    tanh,
    uniform,
    where,
)
from .rule import Rule, rule
from .state import Inner, State
from .update import update

__all__ = [
    "Expr", "Inner", "Rule", "RuleError", "State", "amax", "atan2", "clip", "copysign", "exp", "expm1",
    "floor", "isfinite", "lerp", "log", "log1p", "maximum", "mean", "minimum", "norm", "normal", "rsqrt", "rule",
    "sign", "sqrt", "square", "sum", "tanh", "uniform", "update", "where",
]  # fmt: skip
PUBLIC.update(__all__)
