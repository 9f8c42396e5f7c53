"""Rules that scale each tensor's step by its norms."""

from math import inf

from ..language import Expr, State, lerp, norm, rsqrt, rule, sqrt, sum, where
from .checks import at_least, checked_betas, checked_rate, positive
from .terms import times_square


def _trust_ratio(p: Expr, update: Expr, coefficient: float = 1.0, eps: float = 0.0) -> Expr:
    """The size of the weights over the size of their update, or 1 if either is zero."""
    p_norm, update_norm = norm(p), norm(update)
    return where((p_norm == 0) | (update_norm == 0), 1, coefficient * p_norm / (update_norm + eps))


@rule
def lamb(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6,
    weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """AdamW's update, rescaled to the norm of each tensor (You et al. 2020).

    Matches `optax.lamb`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    update = 1 / (1 - b1**s.t) * s.exp_avg / (sqrt(s.exp_avg_sq) * rsqrt(1 - b2**s.t) + eps) + weight_decay * p
    return p - lr * _trust_ratio(p, update) * update


@rule
def lars(
    p: Expr, g: Expr, s: State, *, lr: float = 1.0, momentum: float = 0.9, weight_decay: float = 0.0,
    trust_coefficient: float = 1e-3, eps: float = 0.0, nesterov: bool = False,
) -> Expr:  # fmt: skip
    """Momentum on the gradient, rescaled to a fraction of the norm of each tensor (You et al. 2017).

    Matches `optax.lars`. For its masks, put biases in a group with `classical_momentum`.
    """
    lr = checked_rate(lr)
    at_least(0, momentum=momentum, weight_decay=weight_decay, eps=eps)
    positive(trust_coefficient=trust_coefficient)
    update = g + weight_decay * p
    step = lr * _trust_ratio(p, update, trust_coefficient, eps) * update
    s.velocity = momentum * s.velocity - step
    return p + (momentum * s.velocity - step if nesterov else s.velocity)


@rule
def novograd(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.25), eps: float = 1e-6,
    weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """Momentum on the gradient over a moving average of each tensor's gradient norm (Ginsburg et al. 2019).

    Matches `optax.novograd`. The average starts from the tensor's first gradient.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    s.init(exp_avg_sq=0.0, per="tensor")
    average = lerp(s.exp_avg_sq, sum(g**2), where(s.t == 1, 1, 1 - b2))
    s.exp_avg_sq = where(s.exp_avg_sq == inf, inf, average)  # one that has overflowed must not turn into NaN
    s.exp_avg = b1 * s.exp_avg + 1 / (sqrt(s.exp_avg_sq) + eps) * g + weight_decay * p
    return p - lr * s.exp_avg
