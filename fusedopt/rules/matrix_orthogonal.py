"""Rules that step along the momentum with its singular values set to 1."""

from math import prod

from ..language import Expr, State, lerp, mean, norm, orthogonalize, rsqrt, rule, sqrt
from .checks import a_number, at_least, checked_rate, decay_rate, one_of, positive, require, whole
from .terms import times_square

Triple = tuple[float, float, float]


def _check_iteration(ns_steps: int, ns_coefficients: Triple, precision: str | None) -> None:
    whole(0, ns_steps=ns_steps)
    require(ns_steps < 100, "ns_steps", ns_steps, "below 100")
    a_number(**{f"ns_coefficients[{index}]": value for index, value in enumerate(ns_coefficients)})
    one_of("bfloat16", None, precision=precision)


@rule
def muon(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
    nesterov: bool = True, ns_coefficients: Triple = (3.4445, -4.775, 2.0315), eps: float = 1e-7, ns_steps: int = 5,
    adjust_lr_fn: str | None = None, precision: str | None = "bfloat16", flatten: bool = True,
) -> Expr:  # fmt: skip
    """Momentum, orthogonalized by Newton-Schulz iterations (Jordan 2024; Liu et al. 2025 for "match_rms_adamw").

    Matches `torch.optim.Muon`, and with `precision=None` also `optax.contrib.muon`. A convolution's kernel is one
    matrix, its first axis by the rest. With `flatten=False` the leading axes are a stack of matrices, such as experts.
    It refuses a vector: give those to `adamw`, in the same optimizer.

    `adjust_lr_fn` scales the step: `None` or `"original"` by `sqrt(max(1, rows / columns))`, `"spectral_unclamped"` by
    `sqrt(rows / columns)`, and `"match_rms_adamw"` by `0.2 * sqrt(max(rows, columns))`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, momentum=momentum, eps=eps)
    _check_iteration(ns_steps, ns_coefficients, precision)
    one_of(None, "original", "match_rms_adamw", "spectral_unclamped", adjust_lr_fn=adjust_lr_fn)
    if p.ndim < 2:
        raise ValueError(
            f"muon steps matrices, but this parameter has shape {p.shape}. Give the others to AdamW in the same "
            'optimizer: fo.Optimizer(params, {"blocks.*.weight": fo.rules.muon(), "*": fo.rules.adamw()}), or in torch '
            'ft.Optimizer([{"params": matrices, "rule": fo.rules.muon()}, {"params": others}], fo.rules.adamw()).'
        )
    *stack, rows, columns = (p.shape[0], prod(p.shape[1:])) if flatten else p.shape
    m = s.momentum_buffer = lerp(s.momentum_buffer, g, 1 - momentum)
    x = (lerp(g, m, momentum) if nesterov else m).reshape(*stack, rows, columns)
    x = orthogonalize(x, ns_steps, ns_coefficients, precision, eps=eps)
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * max(rows, columns) ** 0.5
    elif adjust_lr_fn == "spectral_unclamped":
        scale = (rows / max(columns, 1)) ** 0.5
    else:
        scale = _aspect(rows, columns)
    return (1 - lr * weight_decay) * p - lr * scale * x.reshape(p.shape)


@rule
def normuon(
    p: Expr, g: Expr, s: State, *, lr: float = 0.02, momentum: float = 0.95, beta2: float = 0.95,
    weight_decay: float = 0.0, nesterov: bool = True, ns_coefficients: Triple = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5, update_scale: str = "preserve_norm", eps: float = 1e-10, precision: str | None = "bfloat16",
    adamw_betas: tuple[float, float] = (0.9, 0.95),
) -> Expr:  # fmt: skip
    """Muon with each neuron's row divided by its own root mean square (Li et al. 2025).

    Matches `pytorch_optimizer.NorMuon`. `update_scale="preserve_norm"` keeps the size of Muon's update, as the authors'
    code does, and `"match_rms"` gives it AdamW's, as their paper does. A vector gets AdamW, with `adamw_betas`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(eps=eps)
    b1, b2 = adamw_betas
    decay_rate(momentum=momentum, beta2=beta2, **{"adamw_betas[0]": b1, "adamw_betas[1]": b2})
    _check_iteration(ns_steps, ns_coefficients, precision)
    one_of("preserve_norm", "match_rms", update_scale=update_scale)
    if p.ndim < 2:
        m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
        v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
        return (1 - lr * weight_decay) * p - lr / (1 - b1**s.t) * m / (sqrt(v) * rsqrt(1 - b2**s.t) + eps)
    rows, columns = p.shape[0], prod(p.shape[1:])
    s.init(second_momentum_buffer=0.0, shape=(rows, 1))
    m = s.momentum_buffer = lerp(s.momentum_buffer, g, 1 - momentum)
    x = (lerp(g, m, momentum) if nesterov else m).reshape(rows, columns)
    x = orthogonalize(x, ns_steps, ns_coefficients, precision)
    v = s.second_momentum_buffer = lerp(s.second_momentum_buffer, mean(x**2, per="row"), 1 - beta2)
    size = _aspect(rows, columns) * norm(x) if update_scale == "preserve_norm" else 0.2 * p.size**0.5
    x = x / (sqrt(v) + eps)
    return (1 - lr * weight_decay) * p - (lr * size / (norm(x) + eps) * x).reshape(p.shape)


def _aspect(rows: int, columns: int) -> float:
    """Gives each row of a tall matrix a step as long as a square one's."""
    return max(1, rows / max(columns, 1)) ** 0.5
