"""A preconditioner that is fitted by gradient descent, with no decomposition."""

from math import prod
from typing import Any

from ..language import (
    Expr,
    State,
    amax,
    argsort,
    exp,
    eye,
    floor,
    isfinite,
    lerp,
    maximum,
    minimum,
    norm,
    normal,
    rule,
    solve_triangular,
    sum,
    take,
    triu,
    where,
)
from .axes import folded, rotated, transposed, unfolded
from .checks import at_least, checked_rate, decay_rate, whole

_TINY = 2.0**-126


@rule
def psgd_kron(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, momentum: float = 0.9, weight_decay: float = 0.0,
    precondition_lr: float = 0.1, precondition_frequency: int | None = None, max_size_triangular: int = 8192,
) -> Expr:  # fmt: skip
    """Momentum, whitened by a factor `q` for each axis, which is fitted by gradient descent (Li 2018 and 2024).

    Matches `pytorch_optimizer.Kron`, given the same noise and an update probability of `1 / precondition_frequency`.
    With `None`, the factors are fitted on each of the first 500 steps, and then more and more rarely, down to every
    34th. A momentum of zero leaves the factors alone, where Kron's would grow without bound.

    A factor is upper triangular, or diagonal for a vector and for an axis longer than `max_size_triangular`. The
    update's root mean square is held to 1.1. Vectors get no weight decay.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    decay_rate(momentum=momentum, precondition_lr=precondition_lr)
    whole(1, max_size_triangular=max_size_triangular)
    if precondition_frequency is not None:
        whole(1, precondition_frequency=precondition_frequency)
    triangles, diagonals, each = _factors(s, p, max_size_triangular)
    s.momentum_buffer = lerp(s.momentum_buffer, g, 1 - momentum)
    m = 1 / (1 - momentum**s.t) * s.momentum_buffer
    rarer = minimum(-floor(-exp(maximum(s.t - 501, 0) / 1000)), 34)
    if s.t % (rarer if precondition_frequency is None else precondition_frequency) == 0:
        a, b = rotated(m, transposed(triangles)), normal()
        for axis, q in triangles.items():
            b = folded(solve_triangular(q.mT, unfolded(b, axis), lower=True), axis, p.shape)
        for q in diagonals.values():
            a, b = a * q, b / q
        rate = where(amax(abs(m)) > 0, precondition_lr, 0)
        for axis, q in triangles.items():
            aa, bb = (rows @ rows.mT for rows in (unfolded(a, axis), unfolded(b, axis)))
            bound = _largest_eigenvalue(aa + bb) + _TINY
            triangles[axis] = where(isfinite(bound), q - triu(rate / bound * (aa - bb)) @ q, q)
        for axis, q in diagonals.items():
            aa, bb = sum(a**2, per=each[axis]), sum(b**2, per=each[axis])
            bound = amax(aa + bb) + _TINY
            diagonals[axis] = where(isfinite(bound), q - rate / bound * (aa - bb) * q, q)
        for axis, q in _balanced(triangles | diagonals).items():
            setattr(s, f"q_{axis}", q)
    x = rotated(rotated(m, transposed(triangles)), triangles)
    for q in diagonals.values():
        x = q * (q * x)
    size = norm(x) / max(p.size, 1) ** 0.5
    return (1 - lr * weight_decay * (p.ndim > 1)) * p - lr * minimum(1.1 / (size + 1e-6), 1) * x


def _factors(s: State, p: Expr, longest: int) -> tuple[dict[int, Expr], dict[int, Expr], dict[int, int | str]]:
    """The state's triangular and diagonal factors by axis, which start as identities, and each diagonal one's `per`."""
    sides = p.shape if p.ndim > 1 else (1,)
    axes = [axis for axis, n in enumerate(sides) if 0 not in sides and 1 < n <= longest]
    each: dict[int, int | str] = {axis: axis if p.ndim else "tensor" for axis in range(len(sides)) if axis not in axes}
    for axis, n in enumerate(sides):
        start: dict[str, Any] = {f"q_{axis}": eye(n) if axis in axes else 1.0}
        s.init(**start | ({"shape": (n, n)} if axis in axes else {"per": each[axis]}))
    triangles = {axis: triu(getattr(s, f"q_{axis}")) for axis in axes}  # so that products skip the zeros
    return triangles, {axis: getattr(s, f"q_{axis}") for axis in each}, each


def _largest_eigenvalue(a: Expr) -> Expr:
    """A lower bound for a symmetric matrix, by two steps of power iteration from its longest row."""
    largest = amax(abs(a))
    a = a / where(largest > 0, largest, 1)
    x = take(a, argsort(-norm(a, per="row").reshape(-1))[:1], 0) @ a
    return largest * norm(x / maximum(norm(x), _TINY) @ a)


def _balanced(factors: dict[int, Expr]) -> dict[int, Expr]:
    """Scaled to equal largest entries. That leaves their product as it is, and keeps each far from overflow."""
    if len(factors) < 2:
        return factors
    sizes = {axis: maximum(amax(abs(q)), _TINY) for axis, q in factors.items()}
    common = prod(size ** (1 / len(sizes)) for size in sizes.values())
    return {axis: common / sizes[axis] * q for axis, q in factors.items()}
