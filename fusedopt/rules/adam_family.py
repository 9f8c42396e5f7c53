"""Adam and its descendants."""

from ..language import Expr, State, lerp, maximum, rsqrt, rule, shape, sign, sqrt, where
from .checks import at_least, checked_betas, checked_rate, positive
from .terms import times_square, varying_as, with_l2


@rule
def adam(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, amsgrad: bool = False, maximize: bool = False, decoupled_weight_decay: bool = False,
) -> Expr:  # fmt: skip
    """The mean gradient over its root mean square, both corrected for bias (Kingma and Ba 2015).

    Matches `torch.optim.Adam`. `amsgrad` divides by the largest second moment so far (Reddi et al. 2018).
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    g = -g if maximize else g
    if decoupled_weight_decay:
        p = (1 - lr * weight_decay) * p
    else:
        g = with_l2(g, p, weight_decay)
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    if amsgrad:
        v = s.max_exp_avg_sq = maximum(s.max_exp_avg_sq, v)
    step_size = lr / (1 - b1**s.t)
    return p - step_size * m / (sqrt(v) * rsqrt(1 - b2**s.t) + eps)


@rule
def adamw(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 1e-2, amsgrad: bool = False, maximize: bool = False,
) -> Expr:  # fmt: skip
    """Adam with weight decay kept out of the moments (Loshchilov and Hutter 2019).

    Matches `torch.optim.AdamW`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    g = -g if maximize else g
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    if amsgrad:
        v = s.max_exp_avg_sq = maximum(s.max_exp_avg_sq, v)
    step_size = lr / (1 - b1**s.t)
    return (1 - lr * weight_decay) * p - step_size * m / (sqrt(v) * rsqrt(1 - b2**s.t) + eps)


@rule
def keras_adam(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-7,
    amsgrad: bool = False,
) -> Expr:  # fmt: skip
    """Adam with the bias corrections folded into the step size (Kingma and Ba 2015, section 2).

    Matches the formula of Keras and yarnn. It equals `adam` with `eps / sqrt(1 - betas[1]**t)` for `eps`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps)
    b1, b2 = checked_betas(betas)
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    if amsgrad:
        v = s.max_exp_avg_sq = maximum(s.max_exp_avg_sq, v)
    step_size = lr * sqrt(1 - b2**s.t) / (1 - b1**s.t)
    return p - step_size * m / (sqrt(v) + eps)


@rule
def sparse_adam(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    maximize: bool = False,
) -> Expr:  # fmt: skip
    """Adam for `fo.Rows`, in the form of `keras_adam` (Kingma and Ba 2015, section 2).

    Matches `torch.optim.SparseAdam`. It also takes dense gradients, and `lr=0`, where a warm-up starts.
    """
    lr = checked_rate(lr)
    positive(eps=eps)
    b1, b2 = checked_betas(betas)
    g = -g if maximize else g
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    step_size = lr * sqrt(1 - b2**s.t) / (1 - b1**s.t)
    return p - step_size * m / (sqrt(v) + eps)


@rule
def adamax(
    p: Expr, g: Expr, s: State, *, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, maximize: bool = False,
) -> Expr:  # fmt: skip
    """Adam with the infinity norm in place of the root mean square (Kingma and Ba 2015, section 7).

    Matches `torch.optim.Adamax`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    g = with_l2(-g if maximize else g, p, weight_decay)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_inf = maximum(b2 * s.exp_inf, abs(g) + eps)
    return p - lr / (1 - b1**s.t) * s.exp_avg / s.exp_inf


@rule
def nadam(
    p: Expr, g: Expr, s: State, *, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Expr:  # fmt: skip
    """Adam with Nesterov momentum that warms up (Dozat 2016).

    Matches `torch.optim.NAdam`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
    b1, b2 = checked_betas(betas)
    s.init(mu_product=1.0, per=varying_as(p, b1, momentum_decay))
    g = -g if maximize else g
    if decoupled_weight_decay:
        p = (1 - lr * weight_decay) * p
    else:
        g = with_l2(g, p, weight_decay)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    mu, mu_next = (b1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (s.t, s.t + 1))
    s.mu_product *= mu
    ahead = lr * (1 - mu) / (1 - s.mu_product) * g + lr * mu_next / (1 - s.mu_product * mu_next) * s.exp_avg
    return p - ahead / (sqrt(s.exp_avg_sq) * rsqrt(1 - b2**s.t) + eps)


@rule
def radam(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, decoupled_weight_decay: bool = False, maximize: bool = False,
) -> Expr:  # fmt: skip
    """Rectified Adam: plain momentum until the second moment can be trusted (Liu et al. 2020).

    Matches `torch.optim.RAdam`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    g = -g if maximize else g
    if decoupled_weight_decay:
        p = (1 - lr * weight_decay) * p
    else:
        g = with_l2(g, p, weight_decay)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    step_size = lr / (1 - b1**s.t)
    rho_inf = 2 / (1 - b2) - 1
    rho = rho_inf - 2 * s.t * b2**s.t / (1 - b2**s.t)
    plain = step_size * s.exp_avg
    if not shape(rho) and not rho > 5:
        return p - plain
    rectifier = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    rectified = step_size * rectifier * sqrt(1 - b2**s.t) * s.exp_avg / (sqrt(s.exp_avg_sq) + eps)
    return p - (where(rho > 5, rectified, plain) if shape(rho) else rectified)


@rule
def adabelief(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-16,
    eps_root: float = 1e-16, weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """Adam that divides by how far the gradient strays from its mean (Zhuang et al. 2020).

    Matches `optax.adabelief`. Weight decay is decoupled.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_var = b2 * s.exp_avg_var + times_square(1 - b2, g - s.exp_avg) + eps_root
    step = lr / (1 - b1**s.t) * s.exp_avg / (sqrt(s.exp_avg_var) * rsqrt(1 - b2**s.t) + eps)
    return (1 - lr * weight_decay) * p - step


@rule
def yogi(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-2, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-3,
    initial_accumulator_value: float = 1e-6, weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """Adam whose second moment moves by addition, so that it cannot fall quickly (Zaheer et al. 2018).

    Matches `optax.yogi`. Weight decay is decoupled.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, initial_accumulator_value=initial_accumulator_value, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    s.init(exp_avg_sq=initial_accumulator_value)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_sq -= sign(s.exp_avg_sq - g**2) * times_square(1 - b2, g)
    step = lr / (1 - b1**s.t) * s.exp_avg / (sqrt(s.exp_avg_sq) * rsqrt(1 - b2**s.t) + eps)
    return (1 - lr * weight_decay) * p - step


@rule
def adan(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
    eps: float = 1e-8, eps_root: float = 1e-8, weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """Adaptive Nesterov momentum, which also averages the change in the gradient (Xie et al. 2022).

    Matches `optax.adan`. Weight decay is decoupled.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, eps_root=eps_root, weight_decay=weight_decay)
    b1, b2, b3 = checked_betas(betas)
    change = where(s.t == 1, 0, g - s.prev_grad)
    s.prev_grad = g
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_diff = lerp(s.exp_avg_diff, change, 1 - b2)
    s.exp_avg_sq = b3 * s.exp_avg_sq + times_square(1 - b3, g + (1 - b2) * change)
    ahead = lr / (1 - b1**s.t) * s.exp_avg + lr * (1 - b2) / (1 - b2**s.t) * s.exp_avg_diff
    return (1 - lr * weight_decay) * p - ahead / (sqrt(1 / (1 - b3**s.t) * s.exp_avg_sq + eps_root) + eps)


@rule
def ademamix(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0, eps: float = 1e-8, weight_decay: float = 0.0,
) -> Expr:  # fmt: skip
    """AdamW plus `alpha` times a second, much slower average of the gradient (Pagliardini et al. 2024).

    Matches `optax.contrib.ademamix`. For the paper's warm-ups, give `alpha` and `betas` schedules.
    """
    lr = checked_rate(lr)
    at_least(0, alpha=alpha, eps=eps, weight_decay=weight_decay)
    b1, b2, b3 = checked_betas(betas)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    s.exp_avg_slow = lerp(s.exp_avg_slow, g, 1 - b3)
    mixed = lr / (1 - b1**s.t) * s.exp_avg + lr * alpha * s.exp_avg_slow
    return (1 - lr * weight_decay) * p - mixed / (sqrt(s.exp_avg_sq) * rsqrt(1 - b2**s.t) + eps)
