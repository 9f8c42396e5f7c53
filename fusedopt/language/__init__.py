"""The rule language: what a rule, built in or not, is written with."""

from .advice import PUBLIC
from .conditions import when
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
from .matrices import (
    arange,
    argsort,
    cholesky,
    concatenate,
    diagonal,
    eigh,
    eye,
    matmul,
    put,
    qr,
    shape,
    solve_triangular,
    svd,
    take,
    tril,
    triu,
)
from .newton_schulz import orthogonalize
from .rule import Rule, rule
from .state import Inner, State
from .update import update

__all__ = [
    "Expr", "Inner", "Rule", "RuleError", "State", "amax", "arange", "argsort", "atan2", "cholesky", "clip",
    "concatenate", "copysign", "cos", "diagonal", "eigh", "exp", "expm1", "eye", "floor", "isfinite", "lerp", "log",
    "log1p", "matmul", "maximum", "mean", "minimum", "norm", "normal", "orthogonalize", "put", "qr", "rsqrt", "rule",
    "shape", "sign", "sin", "solve_triangular", "sqrt", "square", "sum", "svd", "take", "tanh", "tril", "triu",
    "uniform", "update", "when", "where",
]  # fmt: skip
PUBLIC.update(__all__)
