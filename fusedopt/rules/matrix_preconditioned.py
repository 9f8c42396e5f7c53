"""Rules that find the directions in which a matrix's gradients vary, and adapt the step to those."""

from math import prod
from typing import Any

from ..language import (
    Expr,
    State,
    amax,
    argsort,
    eigh,
    eye,
    isfinite,
    lerp,
    maximum,
    minimum,
    norm,
    qr,
    rsqrt,
    rule,
    sign,
    sqrt,
    sum,
    svd,
    take,
    tril,
    triu,
    where,
)
from .axes import rotated, transposed, turned, unfolded
from .blocks import Blocks, BlockSize, check_block_size
from .checks import at_least, checked_betas, checked_rate, decay_rate, fraction, positive, whole
from .terms import times_square


@rule
def shampoo(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, shampoo_beta: float | None = None, matrix_eps: float = 1e-12,
    precondition_frequency: int = 10, block_size: BlockSize = 1024, graft: bool = True,
) -> Expr:  # fmt: skip
    """Momentum between the inverse fourth roots of the gradient's two covariances (Gupta et al. 2018).

    Matches `pytorch_optimizer.Shampoo` with `betas[0]=0, shampoo_beta=1, precondition_frequency=1, graft=False`. The
    rest is from Shi et al. 2023: covariances are averages, with `betas[1]` unless `shampoo_beta` is given, where 1
    makes them sums; a matrix is cut into blocks; and `graft` gives each block's step the length of Adam's. A
    convolution's kernel is its first axis by the rest. A vector gets AdamW.

    A side is cut into the longest equal blocks that are at most `block_size`. If those would be under half that
    size, as for a prime number of rows, it is cut into the fewest blocks that fit, and the last is shorter. A pair like
    `block_size=(1024, "exact")` always takes equal blocks. A checkpoint keeps the blocks that it has.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    beta = b2 if shampoo_beta is None else shampoo_beta
    fraction(shampoo_beta=beta)
    positive(matrix_eps=matrix_eps)
    whole(1, precondition_frequency=precondition_frequency)
    check_block_size(block_size)
    is_matrix = p.ndim > 1 and p.size > 0
    if is_matrix:
        blocks = Blocks(p.shape, block_size)
        s.init(left=0.0, left_root=eye(blocks.height), shape=(*blocks.grid, blocks.height, blocks.height))
        s.init(right=0.0, right_root=eye(blocks.width), shape=(*blocks.grid, blocks.width, blocks.width))
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    update = m = 1 / (1 - b1**s.t) * s.exp_avg
    if graft or not is_matrix:
        s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
        update = m / (sqrt(s.exp_avg_sq) * rsqrt(1 - b2**s.t) + eps)
    if is_matrix:
        g, weight = blocks.cut(g), where(beta < 1, 1 - beta, 1)
        s.left = beta * s.left + weight * (g @ g.mT)
        s.right = beta * s.right + weight * (g.mT @ g)
        if (s.t == 1) | (s.t % precondition_frequency == 0):
            unbias, noise = 1 / where(beta < 1, 1 - beta**s.t, 1), min(p.eps, 2**-23)
            s.left_root = _or_else(_inverse_fourth_root(unbias * s.left, matrix_eps, noise), s.left_root)
            s.right_root = _or_else(_inverse_fourth_root(unbias * s.right, matrix_eps, noise), s.right_root)
        direction = s.left_root @ blocks.cut(m) @ s.right_root
        if graft:
            adam, length = blocks.cut(update), norm(direction, per=(0, 1))
            direction = where(isfinite(length) & (length > 0), norm(adam, per=(0, 1)) / length * direction, adam)
        update = blocks.join(direction)
    return (1 - lr * weight_decay) * p - lr * update


def _inverse_fourth_root(covariances: Expr, eps: float, noise: float) -> Expr:
    """An eigenvalue that is less than `noise` times the largest is only rounding error, and is raised to that."""
    values, vectors = eigh(covariances)
    values = maximum(values, noise * amax(values, per=(0, 1))) + eps
    return (vectors * rsqrt(sqrt(values))[..., None, :]) @ vectors.mT


def _or_else(new: Expr, old: Expr) -> Expr:
    """A decomposition that fails gives a whole matrix of NaN."""
    return where(isfinite(new), new, old)


@rule
def soap(
    p: Expr, g: Expr, s: State, *, lr: float = 3e-3, betas: tuple[float, float] = (0.95, 0.95), eps: float = 1e-8,
    weight_decay: float = 0.01, shampoo_beta: float | None = None, precondition_frequency: int = 10,
    max_precondition_dim: int = 10000,
) -> Expr:  # fmt: skip
    """Adam in the eigenbasis of the gradient's covariance along each axis (Vyas et al. 2024).

    Matches `pytorch_optimizer.SOAP`. As there, the first step only finds the bases, and one step of power iteration
    refreshes them. An axis longer than `max_precondition_dim` is not rotated, and a vector gets plain Adam.
    `exp_avg` is kept in the rotated space, which saves a quarter of the products.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    beta = b2 if shampoo_beta is None else shampoo_beta
    fraction(shampoo_beta=beta)
    whole(1, precondition_frequency=precondition_frequency, max_precondition_dim=max_precondition_dim)
    s.init(exp_avg=0.0, exp_avg_sq=0.0)
    old, bases = _factors(s, p.shape, max_precondition_dim)
    covariances = _store(s, "covariance", {axis: beta * old[axis] + (1 - beta) * _gram(g, axis) for axis in old})
    if s.t == 1:
        _store(s, "basis", _eigenbases(covariances, bases))
        return p

    t, g = s.t - 1, rotated(g, bases)
    m = lerp(s.exp_avg, g, 1 - b1)
    v = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    p = p - lr * sqrt(1 - b2**t) / (1 - b1**t) * rotated(m / (sqrt(v) + eps), transposed(bases))
    if bases and t % precondition_frequency == 0:
        bases, m, v = _refreshed(covariances, bases, m, v)
        _store(s, "basis", bases)
    s.exp_avg, s.exp_avg_sq = m, v
    return (1 - lr * weight_decay) * p


def _refreshed(
    covariances: dict[int, Expr], bases: dict[int, Expr], m: Expr, v: Expr
) -> tuple[dict[int, Expr], Expr, Expr]:
    """The bases after one step of power iteration, and Adam's moments in them."""
    new = {}
    for axis, old in bases.items():
        image = covariances[axis] @ old
        order = argsort(-sum(old * image, per="column").reshape(-1))  # by the estimated eigenvalues
        basis = qr(take(image, order, 1)).Q
        v = where(isfinite(basis[0, 0]), take(v, order, axis), v)
        new[axis] = _or_else(basis, old)
    return new, rotated(rotated(m, transposed(bases)), new), v


def _factors(s: State, shape: tuple[int, ...], longest: int) -> tuple[dict[int, Expr], dict[int, Expr]]:
    """The state's covariance and basis for each axis that is short enough. A vector has none."""
    axes = [axis for axis, n in enumerate(shape) if len(shape) > 1 and 0 not in shape and n <= longest]
    for axis in axes:
        starts: dict[str, Any] = {f"covariance_{axis}": 0.0, f"basis_{axis}": eye(shape[axis])}
        s.init(**starts, shape=(shape[axis], shape[axis]))
    return {a: getattr(s, f"covariance_{a}") for a in axes}, {a: getattr(s, f"basis_{a}") for a in axes}


def _store(s: State, name: str, values: dict[int, Expr]) -> dict[int, Expr]:
    for axis, value in values.items():
        setattr(s, f"{name}_{axis}", value)
    return values


def _gram(x: Expr, axis: int) -> Expr:
    rows = unfolded(x, axis)
    return rows @ rows.mT


def _eigenbases(covariances: dict[int, Expr], old: dict[int, Expr]) -> dict[int, Expr]:
    """With the largest eigenvalue first."""
    return {axis: _or_else(eigh(covariances[axis]).eigenvectors[:, ::-1], old[axis]) for axis in old}


@rule
def kl_soap(
    p: Expr, g: Expr, s: State, *, lr: float = 3e-3, betas: tuple[float, float] = (0.9, 0.95), eps: float = 1e-8,
    weight_decay: float = 0.01, shampoo_beta: float = 0.95, precondition_frequency: int = 1,
    max_precondition_dim: int = 10000, max_update_rms: float = 1.0,
) -> Expr:  # fmt: skip
    """SOAP, with each axis's covariance taken after the gradient is whitened along the others (Lin et al. 2025).

    Matches `SOAP(use_kl_shampoo=True)` of NVIDIA's emerging-optimizers 0.3, which refreshes the bases on every step and
    takes only matrices. An axis longer than `max_precondition_dim` is not rotated, and a vector gets AdamW.

    The update's root mean square is capped at `max_update_rms`, as it is far above Adam's 1 when a basis turns quickly.
    For NVIDIA's default of no cap, give `inf`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(eps=eps, max_update_rms=max_update_rms)
    b1, b2 = checked_betas(betas)
    decay_rate(shampoo_beta=shampoo_beta)
    whole(1, precondition_frequency=precondition_frequency, max_precondition_dim=max_precondition_dim)
    old, bases = _factors(s, p.shape, max_precondition_dim)
    inverse_roots = {a: q * rsqrt(maximum(sum(q * (old[a] @ q), per="column"), eps)) for a, q in bases.items()}
    weight, covariances = (1 - shampoo_beta) / (1 - shampoo_beta**s.t), {}
    for axis in bases:
        whitened = rotated(g, {other: root for other, root in inverse_roots.items() if other != axis})
        covariances[axis] = (1 - weight) * old[axis] + weight * p.shape[axis] / p.size * _gram(whitened, axis)
    _store(s, "covariance", covariances)
    m, v = s.exp_avg, s.exp_avg_sq
    if bases and s.t == 1:
        bases = _eigenbases(covariances, bases)
    elif bases and s.t % precondition_frequency == 0:
        bases, m, v = _refreshed(covariances, bases, m, v)
    g = rotated(g, _store(s, "basis", bases))
    if len(bases) == p.ndim == 2 and s.t == 1:
        g = triu(tril(g))  # it is diagonal in its own bases, and Adam would take full steps on the rounding errors
    m = s.exp_avg = lerp(m, g, 1 - b1)
    v = s.exp_avg_sq = b2 * v + times_square(1 - b2, g)
    update = 1 / (1 - b1**s.t) * m / (sqrt(v) * rsqrt(1 - b2**s.t) + eps)
    rate = lr * minimum(max_update_rms / (norm(update) / p.size**0.5 + 1e-7), 1) if bases else lr
    return (1 - lr * weight_decay) * p - rate * rotated(update, transposed(bases))


@rule
def splus(
    p: Expr, g: Expr, s: State, *, lr: float = 0.1, betas: tuple[float, float] = (0.9, 0.999),
    weight_decay: float = 0.01, ema_rate: float = 0.999, inverse_steps: int = 100, nonstandard_constant: float = 1e-3,
    max_dim: int = 10000,
) -> Expr:  # fmt: skip
    """The sign of the momentum in the eigenbases of the gradient's two covariances (Frans et al. 2025).

    Matches `pytorch_optimizer.SPlus`, except in the null space of a covariance, which has no unique basis. It evaluates
    with an average of the weights. A side of `max_dim` or more is not rotated. A tensor that is not a matrix is not
    rotated at all. Its rate is scaled by `nonstandard_constant`, as is that of a matrix with a side above `max_dim`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, nonstandard_constant=nonstandard_constant)
    b1, b2 = checked_betas(betas)
    decay_rate(ema_rate=ema_rate)
    whole(1, inverse_steps=inverse_steps, max_dim=max_dim)
    s.init(average=p)
    if s.evaluating:
        return s.average
    is_matrix = p.ndim == 2 and p.size > 0
    old, bases = _factors(s, p.shape if is_matrix else (), max_dim - 1)
    rate = lr * (2 / (p.shape[0] + p.shape[1]) if is_matrix and max(p.shape) <= max_dim else nonstandard_constant)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    p = p - rate * rotated(sign(rotated(s.exp_avg, bases)), transposed(bases))
    s.average = lerp(s.average, p, (1 - ema_rate) / (1 - ema_rate**s.t))
    covariances = _store(s, "covariance", {axis: b2 * old[axis] + (1 - b2) * _gram(g, axis) for axis in old})
    if bases and (s.t == 1) | (s.t % inverse_steps == 0):
        _store(s, "basis", _eigenbases(covariances, bases))
    return (1 - rate * weight_decay) * p


@rule
def galore(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6,
    weight_decay: float = 0.0, rank: int = 128, update_proj_gap: int = 200, scale: float = 0.25,
) -> Expr:  # fmt: skip
    """Adam on the gradient's projection onto its leading singular vectors, to save memory (Zhao et al. 2024).

    Matches `pytorch_optimizer.GaLore`, up to the signs of the singular vectors. It projects the shorter side. A
    convolution's kernel is its first axis by the rest. A vector gets Adam, with no `scale`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay, scale=scale)
    b1, b2 = checked_betas(betas)
    whole(1, rank=rank, update_proj_gap=update_proj_gap)
    is_matrix = p.ndim > 1 and p.size > 0
    if is_matrix:
        rows, columns = p.shape[0], prod(p.shape[1:])
        g, side, is_tall = g.reshape(rows, columns), min(rows, columns), rows >= columns
        r = min(int(rank), side)
        s.init(basis=eye(side)[:, :r], shape=(side, r))
        s.init(exp_avg=0.0, exp_avg_sq=0.0, shape=(rows, r) if is_tall else (r, columns))
        if (s.t == 1) | (s.t % update_proj_gap == 0):
            s.basis = _or_else(svd(turned(g, is_tall)).U[:, :r], s.basis)
        g = turned(s.basis.mT @ turned(g, is_tall), is_tall)
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    update = m / (sqrt(v) + eps)
    if is_matrix:
        update = scale * turned(s.basis @ turned(update, is_tall), is_tall).reshape(p.shape)
    return (1 - lr * weight_decay) * (p - lr * sqrt(1 - b2**s.t) / (1 - b1**s.t) * update)
