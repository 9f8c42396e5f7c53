"""Terms that several rules share."""

from collections.abc import Callable
from typing import cast

import numpy as np

from ..language import Expr, shape, where

zeros_like = cast(Callable[[Expr], Expr], np.zeros_like)  # NumPy's, which traces


def is_used(weight: float) -> bool | float:
    """Whether a term with this weight is needed: it is not 0, or it is an array, which an `if` cannot look into."""
    return bool(shape(weight)) or weight  # the caller's `if` tests it, so messages give that line


def varying_as(p: Expr, *values: float) -> str | tuple[int, ...]:
    """The `per` for state that follows these hyperparameters: the tensor, or the axes along which any is an array."""
    axes = {p.ndim - back for value in values for back, n in enumerate(shape(value)[::-1], 1) if n != 1}
    return tuple(sorted(axis for axis in axes if axis >= 0)) or "tensor"


def with_l2(g: Expr, p: Expr, weight_decay: float) -> Expr:
    """`g + weight_decay * p`. With no decay, an infinite weight, such as a mask's, stays out of the gradient."""
    return where(weight_decay != 0, g + weight_decay * p, g)


def times_square(weight: Expr | float, x: Expr) -> Expr:
    """`weight * x**2`, finite even where a small weight meets a square that would overflow."""
    # A power of two changes no digit. One near the weight's root makes the square underflow no sooner than it must.
    scale = where(weight < 9.7e-4, 2**-12, 2**-5)  # near 2**-10, which a learned 1 - beta could equal
    scaled_weight = weight / (scale * scale)
    return scaled_weight * (scale * x) ** 2
