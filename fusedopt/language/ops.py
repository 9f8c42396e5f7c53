"""The operations that a trace is made of. Each means what its NumPy function means."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Op:
    numpy: Callable[..., Any]
    python: Callable[..., Any] | None = None  # far quicker on one float, where it does not raise
    infix: str | None = None  # how it is written in a formula
    gives_condition: bool = False
    total: bool = False  # `python` never raises, so `infix` can stand in generated code

    def on_host(self, *operands: Any) -> Any:
        """The float64 value, with infinity or NaN where Python would raise."""
        if self.python is not None:
            try:
                return self.python(*operands)
            except (ArithmeticError, ValueError):
                pass
        with np.errstate(all="ignore"):
            return self.numpy(*operands).item()


OPS: dict[str, Op] = {
    "add": Op(np.add, operator.add, "{} + {}", total=True),
    "sub": Op(np.subtract, operator.sub, "{} - {}", total=True),
    "mul": Op(np.multiply, operator.mul, "{} * {}", total=True),
    "div": Op(np.divide, operator.truediv, "{} / {}"),
    "floordiv": Op(np.floor_divide, operator.floordiv, "{} // {}"),
    "mod": Op(np.remainder, operator.mod, "{} % {}"),
    "pow": Op(np.power, math.pow, "{} ** {}"),
    "neg": Op(np.negative, operator.neg, "-{}", total=True),
    "abs": Op(np.absolute, abs),
    "sqrt": Op(np.sqrt, math.sqrt),
    "exp": Op(np.exp, math.exp),
    "log": Op(np.log, math.log),
    "log1p": Op(np.log1p, math.log1p),
    "expm1": Op(np.expm1, math.expm1),
    "tanh": Op(np.tanh, math.tanh),
    "sin": Op(np.sin, math.sin),
    "cos": Op(np.cos, math.cos),
    "atan2": Op(np.arctan2, math.atan2),
    "sign": Op(np.sign),
    "copysign": Op(np.copysign, math.copysign),
    "floor": Op(np.floor),
    "minimum": Op(np.minimum, lambda a, b: a if a < b or a != a else b),
    "maximum": Op(np.maximum, lambda a, b: a if a > b or a != a else b),
    "where": Op(np.where, lambda condition, a, b: a if condition else b),
    "isfinite": Op(np.isfinite, math.isfinite, gives_condition=True),
    "lt": Op(np.less, operator.lt, "{} < {}", True, True),
    "le": Op(np.less_equal, operator.le, "{} <= {}", True, True),
    "eq": Op(np.equal, operator.eq, "{} == {}", True, True),
    "ne": Op(np.not_equal, operator.ne, "{} != {}", True, True),
    "and": Op(np.logical_and, operator.and_, "{} & {}", True, True),
    "or": Op(np.logical_or, operator.or_, "{} | {}", True, True),
    "xor": Op(np.logical_xor, operator.xor, "{} ^ {}", True, True),
    "not": Op(np.logical_not, operator.not_, "not {}", True, True),
}

LOGICAL = ("and", "or", "xor", "not")
