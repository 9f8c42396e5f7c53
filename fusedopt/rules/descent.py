"""Gradient descent and its kinds of momentum."""

from ..language import Expr, State, lerp, maximum, rule, shape, where
from .checks import a_number, at_least, checked_rate, require
from .terms import is_used, varying_as, with_l2


@rule
def sgd(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, momentum: float = 0.0, dampening: float = 0.0,
    weight_decay: float = 0.0, nesterov: bool = False, maximize: bool = False,
) -> Expr:  # fmt: skip
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al. 2013).

    Matches `torch.optim.SGD`. The buffer starts as the tensor's first gradient, undamped.
    """
    lr = checked_rate(lr)
    at_least(0, momentum=momentum, weight_decay=weight_decay)
    a_number(dampening=dampening)
    if nesterov:
        require(momentum > 0, "momentum", momentum, "above 0 with nesterov")
        require(dampening == 0, "dampening", dampening, "0 with nesterov")
    g = with_l2(-g if maximize else g, p, weight_decay)
    if is_used(momentum):
        s.momentum_buffer = momentum * s.momentum_buffer + where((s.t == 1) | (momentum == 0), 1, 1 - dampening) * g
        g = g + momentum * s.momentum_buffer if nesterov else s.momentum_buffer
    return p - lr * g


@rule
def classical_momentum(
    p: Expr, g: Expr, s: State, *, lr: float = 0.01, momentum: float = 0.9, nesterov: bool = False
) -> Expr:
    """Momentum whose velocity includes the learning rate (Polyak 1964; Sutskever et al. 2013).

    Matches gortex's SGD and Nesterov. It equals `sgd` until `lr` changes: here the old steps keep their old rate.
    """
    lr = checked_rate(lr)
    at_least(0, momentum=momentum)
    s.velocity = momentum * s.velocity - lr * g
    return p + (momentum * s.velocity - lr * g if nesterov else s.velocity)


@rule
def powerball(p: Expr, g: Expr, s: State, *, lr: float = 0.01, gamma: float = 0.5, momentum: float = 0.0) -> Expr:
    """Classical momentum on the gradient's magnitude to the power `gamma` (Yuan et al. 2016).

    Matches gortex's Powerball, in which a zero gradient counts as positive.
    """
    lr = checked_rate(lr)
    at_least(0, gamma=gamma, momentum=momentum)
    is_root = not shape(gamma) and gamma == 0.5  # a constant half is a square root, which is far quicker
    size = abs(g) ** (0.5 if is_root else gamma)
    step = where(g >= 0, -lr, lr) * size
    if is_used(momentum):
        step = s.velocity = momentum * s.velocity + step
    return p + step


@rule
def asgd(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, lambd: float = 1e-4, alpha: float = 0.75, t0: float = 1e6,
    weight_decay: float = 0.0, maximize: bool = False,
) -> Expr:  # fmt: skip
    """Averaged SGD (Polyak and Juditsky 1992). It evaluates with `ax`, the mean of the weights since step `t0`.

    Matches `torch.optim.ASGD`. Each step sets the rate of the next, so a new `lr` shows one step later.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    a_number(lambd=lambd, alpha=alpha)
    require(t0 == t0, "t0", t0, "a number")
    s.init(eta=lr, per=varying_as(p, lr, lambd, alpha))
    s.init(mu=1.0, per=varying_as(p, t0))
    s.init(ax=p)
    if s.evaluating:
        return s.ax
    g = with_l2(-g if maximize else g, p, weight_decay)
    p = (1 - lambd * s.eta) * p - s.eta * g
    s.ax = where(s.mu == 1, p, lerp(s.ax, p, s.mu))
    s.eta = lr / (1 + lambd * lr * s.t) ** alpha
    s.mu = 1 / maximum(1, s.t - t0)
    return p
