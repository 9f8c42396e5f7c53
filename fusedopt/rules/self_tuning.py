"""Rules that do without a schedule, or without a tuned learning rate."""

from math import inf

from ..language import Expr, State, lerp, maximum, mean, minimum, rsqrt, rule, shape, sqrt, sum, where
from .checks import a_number, at_least, checked_betas, checked_rate, decay_rate, positive, whole
from .terms import is_used, times_square, varying_as, with_l2


def _rate_and_share(s: State, lr: float, warmup_steps: float, r: float, weight_lr_power: float) -> tuple[Expr, Expr]:
    """A schedule-free step's learning rate, and its iterate's share of the average."""
    rate = lr * (s.t / maximum(s.t, warmup_steps))
    s.lr_max = where(lr == 0, s.lr_max, maximum(s.lr_max, rate))  # a zero lr is named, so that a learned one is refused
    weight = s.t**r * s.lr_max**weight_lr_power
    s.weight_sum += weight
    return rate, where(s.weight_sum > 0, weight / s.weight_sum, 0)


@rule
def schedule_free_adamw(
    p: Expr, g: Expr, s: State, *, lr: float = 2.5e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, warmup_steps: float = 0, r: float = 0.0, weight_lr_power: float = 2.0,
) -> Expr:  # fmt: skip
    """AdamW with an average of its iterates `z` in place of momentum and of a schedule (Defazio et al. 2024).

    Matches `schedulefree.AdamWScheduleFree`. The parameters lie between `z` and the average, so validate and export
    inside `opt.evaluating()`, which gives the average.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps)
    a_number(r=r, weight_lr_power=weight_lr_power)
    b1, b2 = checked_betas(betas)
    positive(**{"betas[0]": b1})
    s.init(z=p)
    s.init(lr_max=0.0, weight_sum=0.0, per=varying_as(p, lr, r, weight_lr_power, warmup_steps))
    if s.evaluating:
        return lerp(p, s.z, 1 - 1 / b1)
    rate, share = _rate_and_share(s, lr, warmup_steps, r, weight_lr_power)
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    update = g / (sqrt(s.exp_avg_sq) * rsqrt(1 - b2**s.t) + eps) + weight_decay * p
    p = lerp(p, s.z, share) - rate * (1 - b1 * (1 - share)) * update
    s.z -= rate * update
    return p


@rule
def schedule_free_sgd(
    p: Expr, g: Expr, s: State, *, lr: float = 1.0, momentum: float = 0.9, weight_decay: float = 0.0,
    warmup_steps: float = 0, r: float = 0.0, weight_lr_power: float = 2.0,
) -> Expr:  # fmt: skip
    """SGD with an average of its iterates `z` in place of momentum and of a schedule (Defazio et al. 2024).

    Matches `schedulefree.SGDScheduleFree`. The parameters lie between `z` and the average, so validate and export
    inside `opt.evaluating()`, which gives the average.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, warmup_steps=warmup_steps)
    a_number(r=r, weight_lr_power=weight_lr_power)
    positive(momentum=momentum)
    decay_rate(momentum=momentum)
    s.init(z=p)
    s.init(lr_max=0.0, weight_sum=0.0, per=varying_as(p, lr, r, weight_lr_power, warmup_steps))
    if s.evaluating:
        return lerp(p, s.z, 1 - 1 / momentum)
    rate, share = _rate_and_share(s, lr, warmup_steps, r, weight_lr_power)
    g = with_l2(g, p, weight_decay)
    p = lerp(p, s.z, share) - rate * (1 - momentum * (1 - share)) * g
    s.z -= rate * g
    return p


@rule
def prodigy(
    p: Expr, g: Expr, s: State, *, lr: float = 1.0, betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None, eps: float = 1e-8, weight_decay: float = 0.0, decouple: bool = True,
    use_bias_correction: bool = False, safeguard_warmup: bool = False, d0: float = 1e-6, d_coef: float = 1.0,
    growth_rate: float = inf,
) -> Expr:  # fmt: skip
    """Adam whose step size `d` is its own estimate of the distance to the solution (Mishchenko and Defazio 2024).

    Matches `prodigyopt.Prodigy`, except that a step with `lr=0` still counts and gathers moments. `None` for `beta3`
    is `sqrt(betas[1])`. All tensors share `d`, so give every group the same `beta3`, `d0`, `d_coef` and `growth_rate`.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(eps=eps, d0=d0, d_coef=d_coef)
    at_least(1, growth_rate=growth_rate)
    b1, b2 = checked_betas(betas)
    if beta3 is not None:
        decay_rate(beta3=beta3)
    b3 = sqrt(b2) if beta3 is None else beta3
    s.init(p0=p)
    s.init(d=d0, d_max=d0, d_numerator=0.0, per="model")
    g = g if decouple else with_l2(g, p, weight_decay)
    d = s.d
    rate = d * lr * (sqrt(1 - b2**s.t) / (1 - b1**s.t) if use_bias_correction else 1)

    s.s = b3 * s.s + d / d0 * (d if safeguard_warmup else rate) * g
    s.d_numerator = b3 * s.d_numerator + sum(d / d0 * rate * g * (s.p0 - p), per="model")
    d_denominator = sum(abs(s.s), per="model")
    d_hat = where(d_denominator == 0, d, d_coef * s.d_numerator / d_denominator)
    s.d_max = maximum(s.d_max, d_hat)
    s.d = minimum(s.d_max, growth_rate * where(d == d0, maximum(d, d_hat), d))

    if is_used(b1):
        s.exp_avg = b1 * s.exp_avg + d * (1 - b1) * g
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(d**2 * (1 - b2), g)
    rate = where((d_denominator == 0) & (lr != 0), 0, rate)  # a zero lr is named, so that a learned one is refused
    p = (1 - rate * weight_decay) * p if decouple else p
    mean = where(b1 == 0, s.d * g, s.exp_avg) if shape(b1) else s.exp_avg if b1 else s.d * g
    return p - rate * mean / (sqrt(s.exp_avg_sq) + s.d * eps)


@rule
def prodigy_plus(
    p: Expr, g: Expr, s: State, *, lr: float = 1.0, betas: tuple[float, float] = (0.9, 0.99),
    beta3: float | None = None, eps: float = 1e-8, weight_decay: float = 0.0, d0: float = 1e-6, d_coef: float = 1.0,
    d_limiter: bool = True, factored: bool = True, use_stableadamw: bool = True, slice_p: int = 11,
) -> Expr:  # fmt: skip
    """Prodigy's step size with schedule-free averaging, so that it needs neither a rate nor a schedule (Booker 2024).

    Matches prodigy-plus-schedule-free 2.0 with `split_groups=False`: all tensors share `d`. A step uses the `d` of the
    step before, so it works with `in_backward`. Validate and export inside `opt.evaluating()`.

    `d` is found from every `slice_p`th weight. `slice_p=1` keeps two more values for each weight, but is element-wise:
    it needs no scratch memory, and moves no shards. `factored` keeps Adafactor's second moment for a tensor with a side
    of 32 or more. For a tall matrix this keeps the columns' factor, which that package drops.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(eps=eps, d0=d0, d_coef=d_coef)
    whole(1, slice_p=slice_p)
    b1, b2 = checked_betas(betas)
    positive(**{"betas[0]": b1})
    if beta3 is not None:
        decay_rate(beta3=beta3)
    b3 = sqrt(b2) if beta3 is None else beta3
    s.init(z=p)
    if s.evaluating:
        return lerp(p, s.z, 1 - 1 / b1)
    s.init(d=d0, d_numerator=0.0, per="model")
    s.init(weight_sum=0.0, per="tensor")
    if slice_p == 1:
        s.init(p0=p)
        some_g, some_z = g, s.z
    else:
        some_p, some_g, some_z = (x.reshape(-1)[::slice_p] for x in (p, g, s.z))
        s.init(p0=some_p, s=0.0, shape=some_p.shape)
    d = s.d
    s.s = b3 * s.s + d**2 * rsqrt(d0) * some_g
    progress = sum(d**2 * rsqrt(d0) * some_g * (s.p0 - some_z), per="model")
    s.d_numerator = b3 * s.d_numerator + where((d > d0) | (progress > 0), progress, 0)
    d_denominator = sum(abs(s.s), per="model")
    d_hat = minimum(s.d_numerator / d_denominator, 2**0.25 * d if d_limiter else inf)
    s.d = where(d_denominator > 0, maximum(d, d_coef * d_hat), d)

    square = times_square(d**2 * (1 - b2), g)
    if factored and p.ndim > 1 and max(p.shape) >= 32:
        *others, second, longest = sorted(range(p.ndim), key=p.shape.__getitem__)
        s.init(exp_avg_sq_row=0.0, per=(*others, second))
        s.init(exp_avg_sq_col=0.0, per=(*others, longest))
        s.exp_avg_sq_row = b2 * s.exp_avg_sq_row + mean(square, per=(*others, second))
        s.exp_avg_sq_col = b2 * s.exp_avg_sq_col + mean(square, per=(*others, longest))
        v = s.exp_avg_sq_row / (mean(s.exp_avg_sq_row, per=tuple(others)) + 1e-30) * s.exp_avg_sq_col
    else:
        v = s.exp_avg_sq = b2 * s.exp_avg_sq + square
    update = d * g / (sqrt(v) + d * eps)
    if use_stableadamw:
        update *= rsqrt(maximum(sqrt(mean(update**2)), 1))
    update, rate = update + weight_decay * p, d * lr
    s.weight_sum += rate**2
    share = where((s.weight_sum > 0) & (lr != 0), rate**2 / s.weight_sum, 0)  # so a learned zero lr is refused
    p = lerp(p, s.z, share) - rate * (1 - b1 * (1 - share)) * update
    s.z -= rate * update
    return p
