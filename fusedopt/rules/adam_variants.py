"""Recent rules that keep Adam's shape, and change what it divides by."""

from ..language import Expr, State, clip, lerp, maximum, mean, norm, rsqrt, rule, sqrt
from .checks import at_least, checked_betas, checked_rate, decay_rate, positive, require, whole
from .terms import times_square, with_l2


@rule
def adam_mini(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 0.0, blocks: int | None = None,
) -> Expr:  # fmt: skip
    """AdamW with one second moment for each block of a tensor, which halves the state (Zhang et al. 2024).

    Matches `pytorch_optimizer.AdamMini`, given the same blocks. `blocks` cuts a tensor into that many equal parts.
    `None` makes a block of each index of the first axis, as the authors do for most layers, so a bias gets plain AdamW.
    The authors give queries and keys a block for each head, and a norm's weights a single block. For 12 heads that is
    `blocks={"*q_proj.weight": 12, "*k_proj.weight": 12, "*norm.weight": 1, "*": None}`.
    """
    lr = checked_rate(lr)
    at_least(0, eps=eps, weight_decay=weight_decay)
    b1, b2 = checked_betas(betas)
    m = s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    if blocks is None or blocks == 1:
        block = 0 if blocks is None and p.ndim else "tensor"
        s.init(exp_avg_sq=0.0, per=block)
    else:
        whole(1, blocks=blocks)
        require(p.size % blocks == 0, "blocks", blocks, f"a divisor of the size of a tensor of shape {p.shape}")
        m, g, block = m.reshape(blocks, -1), g.reshape(blocks, -1), 0
        s.init(exp_avg_sq=0.0, shape=(blocks, 1))
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + mean(times_square(1 - b2, g), per=block)
    step = lr / (1 - b1**s.t) / (sqrt(v) * rsqrt(1 - b2**s.t) + eps) * m
    return (1 - lr * weight_decay) * p - (step if blocks is None or blocks == 1 else step.reshape(p.shape))


@rule
def adopt(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.9999), eps: float = 1e-6,
    weight_decay: float = 0.0, decouple: bool = False, clip_power: float | None = 0.25,
) -> Expr:  # fmt: skip
    """Momentum on each gradient divided by the root mean square of the earlier ones (Taniguchi et al. 2024).

    Matches `optax.contrib.adopt`. The first step only starts the second moment. The `n`th step after it clips the
    scaled gradient at `n**clip_power`, or not at all for `None`. The authors count `n` so; pytorch_optimizer adds one.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay, clip_power=0 if clip_power is None else clip_power)
    positive(eps=eps)
    b1, b2 = checked_betas(betas)
    s.init(exp_avg=0.0)
    g = g if decouple else with_l2(g, p, weight_decay)
    if s.t == 1:
        s.exp_avg_sq = g**2
        return p
    ratio = g / maximum(sqrt(s.exp_avg_sq), eps)
    if clip_power is not None:
        limit = (s.t - 1) ** clip_power
        ratio = clip(ratio, -limit, limit)
    s.exp_avg = lerp(s.exp_avg, ratio, 1 - b1)
    s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, g)
    p = (1 - lr * weight_decay) * p if decouple else p
    return p - lr * s.exp_avg


@rule
def mars(
    p: Expr, g: Expr, s: State, *, lr: float = 3e-3, betas: tuple[float, float] = (0.95, 0.99), gamma: float = 0.025,
    eps: float = 1e-8, weight_decay: float = 0.0, optimize_1d: bool = False, lr_1d_factor: float = 1.0,
    betas_1d: tuple[float, float] = (0.9, 0.95), weight_decay_1d: float = 0.1,
) -> Expr:  # fmt: skip
    """AdamW on the gradient, corrected by its change and clipped to a norm of 1: MARS-approx (Yuan et al. 2024).

    Matches `pytorch_optimizer.MARS`, but adds `eps` as the authors do: after the bias correction, and nothing under the
    root. Unless `optimize_1d`, a vector or a scalar gets plain AdamW. `lr_1d_factor` is their `lr_1d / lr`.
    """
    lr = checked_rate(lr)
    at_least(0, gamma=gamma, eps=eps, weight_decay=weight_decay)
    at_least(0, lr_1d_factor=lr_1d_factor, weight_decay_1d=weight_decay_1d)
    decay_rate(**{"betas_1d[0]": betas_1d[0], "betas_1d[1]": betas_1d[1]})
    b1, b2 = checked_betas(betas)
    if p.ndim > 1 or optimize_1d:
        c = g + gamma * b1 / (1 - b1) * (g - s.last_grad)
        c *= 1 / maximum(1, norm(c))
        s.last_grad = g
    else:
        c, lr, (b1, b2), weight_decay = g, lr * lr_1d_factor, betas_1d, weight_decay_1d
    m = s.exp_avg = lerp(s.exp_avg, c, 1 - b1)
    v = s.exp_avg_sq = b2 * s.exp_avg_sq + times_square(1 - b2, c)
    step_size = lr / (1 - b1**s.t)
    return (1 - lr * weight_decay) * p - step_size * m / (sqrt(v) * rsqrt(1 - b2**s.t) + eps)


@rule
def sophia(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-4, betas: tuple[float, float] = (0.965, 0.99), rho: float = 0.04,
    eps: float = 1e-12, weight_decay: float = 0.1, hessian: float | None = None,
) -> Expr:  # fmt: skip
    """Momentum over an average of the Hessian's diagonal, clipped to 1 in each element (Liu et al. 2024).

    Matches `pytorch_optimizer.SophiaH`, which spells the paper's `lr`, `rho` and `eps` as `lr / rho`, `p` and
    `eps / rho`. You estimate the diagonal, about every tenth step, and give it to that step alone:
    `opt.step(grads, hessian=estimates)`. Sophia-G's estimate is the batch size times the squared gradient on labels
    drawn from the model. Until the first estimate, a step is the sign of the momentum.
    """
    lr = checked_rate(lr)
    at_least(0, rho=rho, weight_decay=weight_decay)
    positive(eps=eps)
    b1, b2 = checked_betas(betas)
    s.init(hessian_avg=0.0)
    s.exp_avg = lerp(s.exp_avg, g, 1 - b1)
    if hessian is not None:
        s.hessian_avg = lerp(s.hessian_avg, hessian, 1 - b2)
    return (1 - lr * weight_decay) * p - lr * clip(s.exp_avg / maximum(rho * s.hessian_avg, eps), -1, 1)


@rule
def stable_adamw(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.99), eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> Expr:  # fmt: skip
    """AdamW that slows a tensor down while its gradients outgrow their second moment (Wortsman et al. 2023).

    Matches `pytorch_optimizer.StableAdamW`. The bias corrections are inside the moments.
    """
    lr = checked_rate(lr)
    at_least(0, weight_decay=weight_decay)
    positive(eps=eps)
    b1, b2 = checked_betas(betas)
    w1, w2 = (1 - b1) / (1 - b1**s.t), (1 - b2) / (1 - b2**s.t)
    m = s.exp_avg = lerp(s.exp_avg, g, w1)
    v = s.exp_avg_sq = (1 - w2) * s.exp_avg_sq + times_square(w2, g)
    rms = sqrt(mean(g / maximum(v, eps**2) * g))
    rate = lr / maximum(1, rms)
    return (1 - rate * weight_decay) * p - rate * m / (sqrt(v) + eps)
