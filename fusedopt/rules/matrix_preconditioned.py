"""Rules that find the directions in which a matrix's gradients vary, and adapt the step to those."""

from math import prod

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
    norm,
    qr,
    rsqrt,
    rule,
    sqrt,
    sum,
    svd,
    take,
    where,
)
from .blocks import Blocks, BlockSize, check_block_size
from .checks import at_least, checked_betas, checked_rate, fraction, positive, whole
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

    A side is cut into the longest equal blocks that are at most `block_size`. If those would be under half of it, as
    for a prime number of rows, it is cut into as few as can be, of which the last is shorter. A pair such as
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
    refreshes them. An axis longer than `max_precondition_dim` is not rotated, and nor is a vector, which so gets Adam.
    `exp_avg` is kept in the rotated space, which saves a quarter of the products.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    beta = b2 if shampoo_beta is None else shampoo_beta
    fraction(shampoo_beta=beta)
    whole(1, precondition_frequency=precondition_frequency, max_precondition_dim=max_precondition_dim)
    axes = [axis for axis, n in enumerate(p.shape) if p.ndim > 1 and p.size and n <= max_precondition_dim]
    s.init(exp_avg=0.0, exp_avg_sq=0.0)
    covariances, bases = {}, {}
    for axis in axes:
        n, rows = p.shape[axis], _unfolded(g, axis)
        s.init(**{f"covariance_{axis}": 0.0, f"basis_{axis}": eye(n)}, shape=(n, n))  # type: ignore[arg-type]
        covariances[axis] = beta * getattr(s, f"covariance_{axis}") + (1 - beta) * (rows @ rows.mT)
        setattr(s, f"covariance_{axis}", covariances[axis])
        bases[axis] = getattr(s, f"basis_{axis}")
    if s.t == 1:
        for axis in axes:
            setattr(s, f"basis_{axis}", _or_else(eigh(covariances[axis]).eigenvectors[:, ::-1], bases[axis]))
        return p

    t, backs = s.t - 1, {axis: basis.mT for axis, basis in bases.items()}
    g = _rotated(g, bases)
    m = lerp(s.exp_avg, g, 1 - b1)
    v = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    p = p - lr * sqrt(1 - b2**t) / (1 - b1**t) * _rotated(m / (sqrt(v) + eps), backs)
    if axes and t % precondition_frequency == 0:
        for axis in axes:
            image = covariances[axis] @ bases[axis]
            order = argsort(-sum(bases[axis] * image, per="column").reshape(-1))  # by the estimated eigenvalues
            basis = qr(take(image, order, 1)).Q
            v = where(isfinite(basis[0, 0]), take(v, order, axis), v)
            bases[axis] = _or_else(basis, bases[axis])
            setattr(s, f"basis_{axis}", bases[axis])
        m = _rotated(_rotated(m, backs), bases)
    s.exp_avg, s.exp_avg_sq = m, v
    return (1 - lr * weight_decay) * p


def _unfolded(x: Expr, axis: int) -> Expr:
    """A matrix with one row for each index of that axis."""
    sides = x.shape
    return x.reshape(prod(sides[:axis]), -1).mT.reshape(sides[axis], -1)


def _rotated(x: Expr, bases: dict[int, Expr]) -> Expr:
    """`bases[0].mT @ x @ bases[1]` for a matrix, and likewise along any axes."""
    sides = x.shape
    for axis, basis in bases.items():
        if axis == len(sides) - 1:
            x = x.reshape(-1, sides[axis]) @ basis
        else:
            x = (basis.mT @ _unfolded(x, axis)).reshape(-1, prod(sides[:axis])).mT
        x = x.reshape(sides)
    return x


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
            s.basis = _or_else(svd(_turned(g, is_tall)).U[:, :r], s.basis)
        g = _turned(s.basis.mT @ _turned(g, is_tall), is_tall)
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    update = m / (sqrt(v) + eps)
    if is_matrix:
        update = scale * _turned(s.basis @ _turned(update, is_tall), is_tall).reshape(p.shape)
    return (1 - lr * weight_decay) * (p - lr * sqrt(1 - b2**s.t) / (1 - b1**s.t) * update)


def _turned(x: Expr, is_tall: bool) -> Expr:
    """Working on a tall matrix's transpose makes the same calls as for a wide one, so both are one batch."""
    return x.mT if is_tall else x
