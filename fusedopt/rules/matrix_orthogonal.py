"""Rules that step along the momentum with its singular values set to 1."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from math import ceil, prod

from ..language import (
    Expr,
    State,
    argsort,
    concatenate,
    lerp,
    maximum,
    mean,
    norm,
    orthogonalize,
    put,
    rsqrt,
    rule,
    sign,
    sqrt,
    sum,
    take,
    where,
)
from .axes import turned
from .checks import a_matrix, at_least, blocks_of, checked_rate, decay_rate, newton_schulz, one_of, positive, require
from .terms import times_square, zeros_like

Triple = tuple[float, float, float]
Coefficients = Triple | tuple[Triple, ...] | str
Split = int | tuple[int, ...] | None

_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


@rule
def muon(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
    nesterov: bool = True, ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315), eps: float = 1e-7,
    ns_steps: int = 5, adjust_lr_fn: str | None = None, precision: str | None = "bfloat16", flatten: bool = True,
    split: Split = None, transposed: bool = False,
) -> Expr:  # fmt: skip
    """Momentum, orthogonalized by Newton-Schulz iterations (Jordan 2024; Liu et al. 2025 for "match_rms_adamw").

    Matches `torch.optim.Muon`, and with `precision=None` also `optax.contrib.muon`. A convolution's kernel is one
    matrix, its first axis by the rest. With `flatten=False` the leading axes are a stack of matrices, such as experts.
    It refuses a vector: give those to `adamw`, in the same optimizer.

    `adjust_lr_fn` scales the step: `None` or `"original"` by `sqrt(max(1, rows / columns))`, `"spectral_unclamped"` by
    `sqrt(rows / columns)`, and `"match_rms_adamw"` by `0.2 * sqrt(max(rows, columns))`.

    `ns_coefficients` is a triple, one for each step, or `"polar_express"` (Amsel et al. 2025). `split` cuts the rows
    into blocks, each of which is orthogonalized and scaled as a matrix of its own: a number of equal blocks, as for
    attention heads, or their sizes, as for a fused QKV with fewer key heads. `transposed` is for a matrix that is
    stored as inputs by outputs, as in Transformers' `Conv1D`: it gets the step that a `Linear`'s weight would.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, momentum=momentum, eps=eps)
    newton_schulz(ns_steps, ns_coefficients, precision)
    one_of(*_ADJUSTMENTS, adjust_lr_fn=adjust_lr_fn)
    a_matrix("muon", p.shape)
    *stack, rows, columns = (p.shape[0], prod(p.shape[1:])) if flatten else p.shape
    blocks_of(columns if transposed else rows, split)

    def step(x: Expr) -> Expr:
        rate = lr * _scale(x.shape[-2], x.shape[-1], adjust_lr_fn)
        return rate * orthogonalize(x, ns_steps, ns_coefficients, precision, eps=eps)

    m = s.momentum_buffer = lerp(s.momentum_buffer, g, 1 - momentum)
    x = turned((lerp(g, m, momentum) if nesterov else m).reshape(*stack, rows, columns), transposed)
    return (1 - lr * weight_decay) * p - turned(_in_blocks(step, split, x), transposed).reshape(p.shape)


@rule
def normuon(
    p: Expr, g: Expr, s: State, *, lr: float = 0.02, momentum: float = 0.95, beta2: float = 0.95,
    weight_decay: float = 0.0, nesterov: bool = True, ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5, update_scale: str = "preserve_norm", eps: float = 1e-10, precision: str | None = "bfloat16",
    adamw_betas: tuple[float, float] = (0.9, 0.95), split: Split = None, flatten: bool = True,
    transposed: bool = False,
) -> Expr:  # fmt: skip
    """Muon with each neuron's row divided by its own root mean square (Li et al. 2025).

    Matches `pytorch_optimizer.NorMuon`. `update_scale="preserve_norm"` keeps the size of Muon's update, as the authors'
    code does, and `"match_rms"` gives it AdamW's, as their paper does. A vector gets AdamW, with `adamw_betas`.
    `ns_coefficients`, `split`, `flatten` and `transposed` are as in `muon`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(eps=eps)
    b1, b2 = adamw_betas
    decay_rate(momentum=momentum, beta2=beta2, **{"adamw_betas[0]": b1, "adamw_betas[1]": b2})
    newton_schulz(ns_steps, ns_coefficients, precision)
    one_of("preserve_norm", "match_rms", update_scale=update_scale)
    if p.ndim < 2:
        m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
        v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
        return (1 - lr * weight_decay) * p - lr / (1 - b1**s.t) * m / (sqrt(v) * rsqrt(1 - b2**s.t) + eps)
    *stack, rows, columns = stored = (p.shape[0], prod(p.shape[1:])) if flatten else p.shape
    rows, columns = (columns, rows) if transposed else (rows, columns)
    blocks_of(rows, split)

    def normalized(x: Expr, v: Expr) -> Expr:
        height, each = x.shape[-2], tuple(range(x.ndim - 2))
        is_kept = update_scale == "preserve_norm"
        size = _scale(height, columns) * norm(x, per=each) if is_kept else 0.2 * (height * columns) ** 0.5
        x = x / (sqrt(v) + eps)
        return lr * size / (norm(x, per=each) + eps) * x

    s.init(second_momentum_buffer=0.0, shape=(*stack, rows, 1))
    m = s.momentum_buffer = lerp(s.momentum_buffer, g, 1 - momentum)
    x = turned((lerp(g, m, momentum) if nesterov else m).reshape(stored), transposed)
    x = _in_blocks(lambda block: orthogonalize(block, ns_steps, ns_coefficients, precision), split, x)
    v = s.second_momentum_buffer = lerp(s.second_momentum_buffer, mean(x**2, per="row"), 1 - beta2)
    return (1 - lr * weight_decay) * p - turned(_in_blocks(normalized, split, x, v), transposed).reshape(p.shape)


@rule
def dion2(
    p: Expr, g: Expr, s: State, *, lr: float = 0.01, fraction: float = 0.25, ef_decay: float = 0.95,
    weight_decay: float = 0.01, ns_coefficients: Coefficients = "polar_express", eps: float = 1e-8, ns_steps: int = 5,
    adjust_lr_fn: str | None = "spectral_unclamped", precision: str | None = "bfloat16", flatten: bool = True,
    transposed: bool = False,
) -> Expr:  # fmt: skip
    """Muon on only the largest `fraction` of the momentum's rows, while the others gather gradients (Ahn et al. 2025).

    Matches `Dion2` of microsoft/dion with `selection_scope="global"`, given the same iteration: its Polar Express has a
    margin of 2%, where the paper's has 1%. In a tall matrix it picks columns. Only the picked momentum decays, by
    `ef_decay`. The other arguments are as in `muon`, and it too refuses a vector.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, ef_decay=ef_decay, eps=eps)
    require((fraction > 0) & (fraction <= 1), "fraction", fraction, "above 0 and at most 1")
    newton_schulz(ns_steps, ns_coefficients, precision)
    one_of(*_ADJUSTMENTS, adjust_lr_fn=adjust_lr_fn)
    a_matrix("dion2", p.shape)
    *stack, rows, columns = (p.shape[0], prod(p.shape[1:])) if flatten else p.shape
    outputs, inputs = (columns, rows) if transposed else (rows, columns)
    axis, side = (-2, rows) if (outputs <= inputs) != transposed else (-1, columns)
    m = (s.momentum_buffer + g).reshape(*stack, rows, columns)
    sizes = sum(abs(m), per="row" if axis == -2 else "column")
    top = argsort(-sizes.reshape(*stack, side))[..., : ceil(fraction * side)]
    s.momentum_buffer = where(put(zeros_like(sizes), top, 1, axis), ef_decay * m, m).reshape(p.shape)
    x = put(zeros_like(m), top, orthogonalize(take(m, top, axis), ns_steps, ns_coefficients, precision, eps=eps), axis)
    return (1 - lr * weight_decay) * p - lr * _scale(outputs, inputs, adjust_lr_fn) * x.reshape(p.shape)


@rule
def scion(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, momentum: float = 0.1, norm_type: str = "spectral",
    scale: float = 1.0, constraint: bool = False, weight_decay: float = 0.0, eps: float = 1e-8,
    ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315), ns_steps: int = 5, precision: str | None = "bfloat16",
    flatten: bool = True, transposed: bool = False,
) -> Expr:  # fmt: skip
    """Of all steps whose norm is `scale`, takes the one that best follows the momentum (Pethick et al. 2025).

    Matches `pytorch_optimizer.SCION`. As in the paper, `momentum` is the weight of the new gradient. `norm_type` is
    `"spectral"` for hidden layers, or `"sign"`, `"row"` or `"column"` for the first and last. A convolution's kernel is
    its first axis by the rest, and a vector is divided by its root mean square. `constraint` keeps the weights inside
    the ball, in place of `weight_decay`. `flatten` and `transposed` are as in `muon`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, momentum=momentum)
    require(momentum <= 1, "momentum", momentum, "at most 1")
    positive(scale=scale, eps=eps)
    one_of("spectral", "sign", "row", "column", norm_type=norm_type)
    newton_schulz(ns_steps, ns_coefficients, precision)
    d = s.momentum_buffer = lerp(s.momentum_buffer, g, maximum(momentum, 0))
    if p.ndim < 2 or not p.size:
        x = d / (sqrt(mean(d**2)) + eps)
    else:
        stack = () if flatten else tuple(range(p.ndim - 2))
        sides = (len(stack),), tuple(range(len(stack) + 1, p.ndim))
        outputs, inputs = (prod(p.shape[axis] for axis in side) for side in sides[:: -1 if transposed else 1])
        row, column = (stack + side for side in sides[:: -1 if transposed else 1])
        if norm_type == "spectral":
            x = d.reshape(*p.shape[: len(stack) + 1], -1)
            x = orthogonalize(x, ns_steps, ns_coefficients, precision).reshape(p.shape)
            scale *= (outputs / inputs / prod(p.shape[len(stack) + 2 :])) ** 0.5
        elif norm_type == "sign":
            x = sign(d) / inputs
        elif norm_type == "row":
            x = d / (norm(d, per=row) * inputs**0.5 + eps)
        else:
            x = d / (norm(d, per=column) / outputs**0.5 + eps)
    return (1 - lr * (1 if constraint else weight_decay)) * p - lr * scale * x


def _in_blocks(function: Callable[..., Expr], split: Split, *values: Expr) -> Expr:
    """`function` of each block of the values' rows, joined again. Equal blocks are one batch."""
    *stack, rows, columns = values[0].shape
    if split is None:
        return function(*values)
    if isinstance(split, tuple):
        bounds = pairwise(accumulate(map(int, split), initial=0))
        return concatenate([function(*(x[..., first:end, :] for x in values)) for first, end in bounds], -2)
    blocks = (x.reshape(*stack, split, rows // int(split), x.shape[-1]) for x in values)
    return function(*blocks).reshape(*stack, rows, columns)


def _scale(rows: int, columns: int, adjust_lr_fn: str | None = None) -> float:
    """By default, it gives each row of a tall matrix a step as long as a square one's."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * max(rows, columns) ** 0.5
    return max(0 if adjust_lr_fn == "spectral_unclamped" else 1, rows / max(columns, 1)) ** 0.5
