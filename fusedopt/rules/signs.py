"""Rules that steer by signs."""

from math import e

from ..language import Expr, State, clip, rule, sign, where
from .checks import a_number, at_least, checked_betas, checked_rate, decay_rate, positive, require


@rule
def lion(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
) -> Expr:
    """A step of fixed size along the sign of the momentum (Chen et al. 2023).

    Matches `optax.lion`, whose `weight_decay` defaults to 0.001. Weight decay is decoupled.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    direction = sign(b1 * s.exp_avg + (1 - b1) * g)
    s.exp_avg = b2 * s.exp_avg + (1 - b2) * g
    return (1 - lr * weight_decay) * p - lr * direction


@rule
def rprop(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50.0), maximize: bool = False,
) -> Expr:  # fmt: skip
    """A step size for each element, which grows while its gradient keeps its sign (Riedmiller and Braun 1993).

    Matches `torch.optim.Rprop`. `lr` is only the first step size. A NaN gradient has no sign, and moves nothing.
    """
    shrink, grow = etas
    smallest, largest = step_sizes
    lr = checked_rate(lr)
    require((shrink > 0) & (shrink < 1), "etas[0]", shrink, "above 0 and below 1")
    require(grow > 1, "etas[1]", grow, "above 1")
    require(smallest <= largest, "step_sizes", step_sizes, "in rising order")
    s.init(step_size=lr)
    g = -g if maximize else g
    agreement = g * s.prev
    s.step_size = clip(s.step_size * where(agreement > 0, grow, where(agreement < 0, shrink, 1)), smallest, largest)
    s.prev = where(agreement < 0, 0, g)
    return p - where(s.prev > 0, s.step_size, where(s.prev < 0, -s.step_size, 0))


@rule
def powersign(
    p: Expr, g: Expr, s: State, *, lr: float = 0.01, beta: float = 0.9, base: float = e, sign_decay: float = 1.0
) -> Expr:
    """SGD with exponentially longer steps where the gradient has the sign of its average (Bello et al. 2017).

    Matches gortex's PowerSign. The step is multiplied by `base**sign_decay` where the signs agree, and divided by it
    where they differ. For the paper's decay, give `sign_decay` a schedule.
    """
    lr = checked_rate(lr)
    positive(base=base)
    a_number(sign_decay=sign_decay)
    decay_rate(beta=beta)
    s.exp_avg = beta * s.exp_avg + (1 - beta) * g
    opposed = (g >= 0) ^ (s.exp_avg >= 0)
    return p - where(opposed, lr * base**-sign_decay, lr * base**sign_decay) * g


@rule
def addsign(
    p: Expr, g: Expr, s: State, *, lr: float = 0.01, beta: float = 0.9, alpha: float = 1.0, sign_decay: float = 1.0
) -> Expr:
    """SGD with longer steps where the gradient has the sign of its moving average (Bello et al. 2017).

    Matches gortex's AddSign. The step is scaled by `alpha + sign_decay` where the signs agree, and by
    `alpha - sign_decay` where they differ. For the paper's decay, give `sign_decay` a schedule.
    """
    lr = checked_rate(lr)
    at_least(0, alpha=alpha)
    a_number(sign_decay=sign_decay)
    decay_rate(beta=beta)
    s.exp_avg = beta * s.exp_avg + (1 - beta) * g
    opposed = (g >= 0) ^ (s.exp_avg >= 0)
    return p - where(opposed, lr * (alpha - sign_decay), lr * (alpha + sign_decay)) * g
