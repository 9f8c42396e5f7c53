"""Rules that divide the gradient by the root of its past squares."""

from ..language import Expr, State, lerp, maximum, mean, minimum, rsqrt, rule, sqrt, where
from .checks import at_least, checked_betas, checked_rate, fraction, positive, require
from .terms import is_used, times_square, with_l2


@rule
def adagrad(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, lr_decay: float = 0.0, weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0, eps: float = 1e-10, maximize: bool = False,
) -> Expr:  # fmt: skip
    """The gradient over the root of the sum of all its squares (Duchi et al. 2011).

    Matches `torch.optim.Adagrad`, on dense and on sparse gradients.
    """
    lr = checked_rate(lr)
    at_least(0, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
    at_least(0, initial_accumulator_value=initial_accumulator_value)
    s.init(sum=initial_accumulator_value)
    g = with_l2(-g if maximize else g, p, weight_decay)
    s.sum += g**2
    return p - lr / (1 + (s.t - 1) * lr_decay) * g / (sqrt(s.sum) + eps)


@rule
def rowwise_adagrad(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, initial_accumulator_value: float = 0.0, eps: float = 1e-10
) -> Expr:
    """AdaGrad with one accumulator for each index of the first axis, for embedding tables (Mudigere et al. 2022).

    Matches the formula of FBGEMM's row-wise AdaGrad: a row adds up its mean squared gradient.
    """
    lr = checked_rate(lr)
    at_least(0, initial_accumulator_value=initial_accumulator_value, eps=eps)
    row = 0 if p.ndim else "tensor"
    s.init(sum=initial_accumulator_value, per=row)
    s.sum += mean(g**2, per=row)
    return p - lr / (sqrt(s.sum) + eps) * g


@rule
def rmsprop(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0.0,
    momentum: float = 0.0, centered: bool = False, maximize: bool = False,
) -> Expr:  # fmt: skip
    """The gradient over its moving root mean square, or its deviation if `centered` (Hinton 2012; Graves 2013).

    Matches `torch.optim.RMSprop`. If a steady gradient's variance rounds to zero or below, that element takes an
    uncentered step, where torch divides by `eps` alone or gives NaN.
    """
    lr = checked_rate(lr)
    at_least(0, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
    g = with_l2(-g if maximize else g, p, weight_decay)
    variance = s.square_avg = alpha * s.square_avg + times_square(1 - alpha, g)
    if centered:
        s.grad_avg = lerp(s.grad_avg, g, 1 - alpha)
        variance = where(variance > s.grad_avg**2, variance - s.grad_avg**2, variance)
    direction = g / (sqrt(variance) + eps)
    if is_used(momentum):
        direction = s.momentum_buffer = momentum * s.momentum_buffer + direction
    return p - lr * direction


@rule
def windowgrad(p: Expr, g: Expr, s: State, *, lr: float = 0.01, rho: float = 0.95, eps: float = 1e-8) -> Expr:
    """AdaGrad over a moving window of squared gradients (Zeiler 2012, idea 1).

    Matches gortex's WindowGrad. It is `rmsprop` with `eps` under the root.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps)
    fraction(rho=rho)
    s.square_avg = rho * s.square_avg + times_square(1 - rho, g)
    return p - lr * g / sqrt(s.square_avg + eps)


@rule
def adadelta(
    p: Expr, g: Expr, s: State, *, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0.0,
    maximize: bool = False,
) -> Expr:  # fmt: skip
    """The gradient, scaled by the size of recent steps over the size of recent gradients (Zeiler 2012).

    Matches `torch.optim.Adadelta`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    fraction(rho=rho)
    g = with_l2(-g if maximize else g, p, weight_decay)
    s.square_avg = rho * s.square_avg + times_square(1 - rho, g)
    delta = sqrt((s.acc_delta + eps) / (s.square_avg + eps)) * g
    s.acc_delta = rho * s.acc_delta + (1 - rho) * delta**2
    return p - lr * delta


@rule
def adafactor(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0, weight_decay: float = 0.0, maximize: bool = False,
) -> Expr:  # fmt: skip
    """RMSprop that keeps a matrix's second moment as a row factor and a column factor (Shazeer and Stern 2018).

    Matches `torch.optim.Adafactor`. `None` for `eps[0]` is the machine epsilon of the parameter's dtype.
    """
    eps1, eps2 = eps
    eps1 = p.eps if eps1 is None else eps1
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, **{"eps[0]": eps1, "eps[1]": eps2})
    at_least(1, d=d)
    require(beta2_decay <= 0, "beta2_decay", beta2_decay, "at most 0")
    g = -g if maximize else g
    weight = s.t**beta2_decay
    if p.ndim > 1:
        s.init(row_var=0.0, per="row")
        s.init(col_var=0.0, per="column")
        s.row_var = lerp(s.row_var, mean(g**2, per="row"), weight)
        s.col_var = lerp(s.col_var, mean(g**2, per="column"), weight)
        # Each factor takes its own root, so that an element needs none.
        scale = sqrt(maximum(mean(s.row_var, per="column"), eps1) / s.row_var) * rsqrt(s.col_var)
    else:
        s.variance = lerp(s.variance, g**2, weight)
        scale = rsqrt(s.variance)
    update = minimum(scale, rsqrt(eps1**2)) * g
    step_size = maximum(eps2, sqrt(mean(p**2))) * minimum(lr, rsqrt(s.t))
    return (1 - lr * weight_decay) * p - step_size / maximum(1, sqrt(mean(update**2)) / d) * update


@rule
def came(
    p: Expr, g: Expr, s: State, *, lr: float = 2e-4, betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    eps: tuple[float, float] = (1e-30, 1e-16), clip_threshold: float = 1.0, weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """Adafactor with momentum, which takes smaller steps where updates stray from that momentum (Luo et al. 2023).

    Matches `pytorch_optimizer.CAME`, whose `eps1` and `eps2` are the pair `eps` here. Weight decay is decoupled.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(clip_threshold=clip_threshold, **{"eps[0]": eps[0], "eps[1]": eps[1]})
    b1, b2, b3 = checked_betas(betas)
    if p.ndim > 1:
        s.init(exp_avg_sq_row=0.0, exp_avg_res_row=0.0, per="row")
        s.init(exp_avg_sq_col=0.0, exp_avg_res_col=0.0, per="column")
        rows = s.exp_avg_sq_row = b2 * s.exp_avg_sq_row + (1 - b2) * (mean(g**2, per="row") + eps[0])
        columns = s.exp_avg_sq_col = b2 * s.exp_avg_sq_col + (1 - b2) * (mean(g**2, per="column") + eps[0])
        u = sqrt(mean(rows, per="column") / rows) * rsqrt(columns) * g
    else:
        s.exp_avg_sq = b2 * s.exp_avg_sq + (1 - b2) * (g**2 + eps[0])
        u = g / sqrt(s.exp_avg_sq)
    u *= 1 / maximum(1, sqrt(mean(u**2)) / clip_threshold)
    update = s.exp_avg = lerp(s.exp_avg, u, 1 - b1)
    if p.ndim > 1:
        doubt = (u - s.exp_avg) ** 2
        rows = s.exp_avg_res_row = b3 * s.exp_avg_res_row + (1 - b3) * (mean(doubt, per="row") + eps[1])
        columns = s.exp_avg_res_col = b3 * s.exp_avg_res_col + (1 - b3) * (mean(doubt, per="column") + eps[1])
        update *= sqrt(mean(rows, per="column") / rows) * rsqrt(columns)
    return (1 - lr * weight_decay) * p - lr * update
