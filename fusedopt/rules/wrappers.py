"""Wrappers: each changes what goes into an inner rule, or what comes out, in the same kernel."""

from typing import Any

from ..language import (
    Expr,
    Inner,
    State,
    arange,
    clip,
    isfinite,
    lerp,
    maximum,
    mean,
    minimum,
    norm,
    normal,
    rule,
    shape,
    sign,
    sqrt,
    update,
    when,
    where,
)
from .checks import at_least, checked_bounds, decay_rate, fraction, positive, require, rounded_rate, whole
from .terms import zeros_like


@rule
def clip_by_global_norm(p: Expr, g: Expr, s: State, inner: Inner, *, max_norm: float = 1.0) -> Expr:
    """Scale all gradients down together, to a norm of at most `max_norm` (Pascanu et al. 2013).

    Matches `torch.nn.utils.clip_grad_norm_`. Reports `"grad_norm"`, the norm before clipping.
    """
    at_least(0, max_norm=max_norm)
    grad_norm = norm(g, per="model")
    s.report("grad_norm", grad_norm)
    return inner(p, g * minimum(1, max_norm / (grad_norm + 1e-6)))


@rule
def clip_by_value(
    p: Expr, g: Expr, s: State, inner: Inner, *, low: float | None = -1.0, high: float | None = 1.0
) -> Expr:
    """Clip each element of the gradient between two bounds (Mikolov 2012). `None` is no bound.

    Matches the clipping of gortex and wyrm. Reports `"clipped"`, the number of elements out of bounds.
    """
    low, high = checked_bounds(low, high)
    s.report("clipped", (g < low) | (g > high))
    return inner(p, clip(g, low, high))


@rule
def adaptive_clip(p: Expr, g: Expr, s: State, inner: Inner, *, clipping: float = 0.01, eps: float = 1e-3) -> Expr:
    """Clip each unit's gradient to `clipping` times the norm of its weights (Brock et al. 2021).

    Matches `optax.adaptive_grad_clip`, with weights laid out as in torch: a unit is an index of the first axis, or a
    whole vector. A norm of the weights below `eps` counts as `eps`.
    """
    at_least(0, clipping=clipping, eps=eps)
    unit = 0 if p.ndim > 1 else "tensor"
    limit, size = clipping * maximum(norm(p, per=unit), eps), norm(g, per=unit)
    return inner(p, g * where(size < limit, 1, limit / maximum(size, 1e-6)))


@rule
def clip_by_running_norm(
    p: Expr, g: Expr, s: State, inner: Inner, *, ratio: float = 1.05, beta: float = 0.98, warmup_steps: float = 100,
    max_norm: float = 1.0,
) -> Expr:  # fmt: skip
    """Clip each tensor's gradient to `ratio` times a running average of its clipped norms (AdaGC, Wang et al. 2025).

    Matches `pytorch_optimizer.AdaGC`'s clipping of a lone tensor. No tensor waits for another, so it works with
    `in_backward`. Before step `warmup_steps`, the average is the least norm so far, and each tensor is clipped to
    `max_norm`, where the paper clips the whole model. A gradient that is zero or not finite leaves the average alone.
    """
    positive(ratio=ratio, max_norm=max_norm)
    decay_rate(beta=beta)
    at_least(0, warmup_steps=warmup_steps)
    s.init(running_norm=0.0, per="tensor")
    size, is_new = norm(g), s.running_norm == 0
    is_warming = is_new | (s.t < warmup_steps)
    limit = where(is_warming, max_norm, ratio * s.running_norm)
    clipped = minimum(size, limit)
    least = where(is_new, clipped, minimum(s.running_norm, clipped))
    average = where(is_warming, least, lerp(clipped, s.running_norm, beta))
    s.running_norm = where((size > 0) & isfinite(size), average, s.running_norm)
    return inner(p, g * where(size > limit, limit / size, 1))


@rule
def grokfast(p: Expr, g: Expr, s: State, inner: Inner, *, alpha: float = 0.98, lamb: float = 2.0) -> Expr:
    """Amplify the slow part of the gradient, by adding `lamb` times its moving average (Lee et al. 2024).

    Matches pytorch_optimizer's `gradfilter_ema`. The average starts from the tensor's first gradient.
    """
    fraction(alpha=alpha)
    at_least(0, lamb=lamb)
    s.average = lerp(s.average, g, where(s.t == 1, 1, 1 - alpha))
    return inner(p, g + lamb * s.average)


@rule
def cautious(p: Expr, g: Expr, s: State, inner: Inner, *, eps: float = 1e-3) -> Expr:
    """Move only the elements whose update goes downhill, and those farther to make up for it (Liang et al. 2024).

    Matches the authors' code, which divides the step by the fraction of elements that move, or by `eps` if that is
    more. pytorch_optimizer counts one more element as moving. The mask covers the inner rule's whole change, so to keep
    weight decay out of it, as the paper's C-AdamW does, write `decoupled_decay(cautious(adam()))`.
    """
    positive(eps=eps)
    change = update(inner, p, g)
    downhill = change * g < 0
    return p + downhill * change * (1 / maximum(mean(downhill), eps))


@rule
def penalize(p: Expr, g: Expr, s: State, inner: Inner, *, l1: float = 0.0, l2: float = 0.0) -> Expr:
    """Add the gradients of an L1 and an L2 penalty: the elastic net (Zou and Hastie 2005).

    Matches gortex, in which a zero weight counts as positive. Reports `"l1_loss"` and `"l2_loss"`, the sums of
    `l1 * abs(p)` and `l2 * p**2 / 2` before the step.
    """
    at_least(0, l1=l1, l2=l2)
    s.report("l1_loss", l1 * abs(p))
    s.report("l2_loss", l2 / 2 * p**2)
    return inner(p, g + where(p >= 0, l1, -l1) + l2 * p)


@rule
def decoupled_decay(p: Expr, g: Expr, s: State, inner: Inner, *, weight_decay: float = 1e-2) -> Expr:
    """Shrink the weights by `weight_decay` times the inner rule's `lr` (Loshchilov and Hutter 2019).

    Matches `torch.optim.AdamW` when it wraps `adam`.
    """
    at_least(0, weight_decay=weight_decay)
    return inner(p, g) - rounded_rate(inner.lr) * weight_decay * p


@rule
def cautious_decay(p: Expr, g: Expr, s: State, inner: Inner, *, weight_decay: float = 1e-2) -> Expr:
    """As `decoupled_decay`, but not for a weight that the inner rule moves away from zero (Chen et al. 2025).

    Matches the weight decay of nanochat's Muon. Give the inner rule no decay of its own.
    """
    at_least(0, weight_decay=weight_decay)
    change = update(inner, p, g)
    return p + (change - where(sign(change) * p <= 0, rounded_rate(inner.lr) * weight_decay * p, 0))


@rule
def hyperball(p: Expr, g: Expr, s: State, inner: Inner) -> Expr:
    """Keep each matrix at its first norm, and step by the inner rule's `lr` times that norm (Wen et al. 2025).

    Matches `heavyball.HyperBallAdamW` when it wraps `adamw` with `betas[0]=0`. The inner rule gives only the direction.
    A vector gets the inner rule's step as it is, and so does a matrix that starts at zero, which could never move.
    """
    if p.ndim < 2:
        return inner(p, g)
    s.init(radius=norm(p), per="tensor")
    change = update(inner, p, g)
    is_held, length = s.radius > 0, norm(change)
    p = p + where(is_held & (length > 0), rounded_rate(inner.lr) * s.radius / length, 1) * change
    return where(is_held & (norm(p) > 0), s.radius / norm(p), 1) * p


@rule
def qk_clip(
    p: Expr, g: Expr, s: State, inner: Inner, *, logits: Expr | None = None, threshold: float = 100.0,
    exponent: float = 0.5,
) -> Expr:  # fmt: skip
    """After the step, shrink the query and key weights of each head whose largest logit is too high (Kimi Team 2025).

    Matches `pytorch_optimizer.MuonClip` when it wraps `muon(nesterov=False, adjust_lr_fn="match_rms_adamw")`. `logits`
    is an array of each head's largest attention logit in this step's batch, and the heads are equal parts of the first
    axis. A head is scaled by `min(1, threshold / logit) ** exponent`. Give each layer's array to its queries and keys,
    and `None` to all else: `opt.step(grads, logits={"layers.0.[qk]_proj.*": largest, "*": None})`.

    The exponents of a query and its key add up to 1. So where heads share a key, give the queries `exponent=1` and
    the key no logits. A fused QKV takes the logits twice, and then as many zeros for its values.
    """
    positive(threshold=threshold)
    fraction(exponent=exponent)
    p = inner(p, g)
    if logits is None:
        return p
    heads, rows = logits.size, p.shape[0] if p.ndim else 1
    expected = f"a vector with one value for each head, and the heads must divide the parameter's {rows} rows"
    require(logits.ndim <= 1 and heads > 0 and rows % heads == 0, "logits", logits, expected)
    scale = (threshold / maximum(logits, threshold)) ** exponent
    for_each_row = scale.reshape(heads, 1) + zeros_like(arange(rows // heads))
    return for_each_row.reshape(p.shape[:1] + (1,) * (p.ndim - 1)) * p


@rule
def monitor(p: Expr, g: Expr, s: State, inner: Inner) -> Expr:
    """Report `"grad_rms"`, `"update_rms"` and `"weight_rms"` for each tensor, from the inner rule's own pass.

    Matches NumPy's `sqrt(mean(x**2))` of the gradient that it gets, the change that the inner rule makes, and the
    weights before the step. With sparse rows, they cover the listed rows. It has no state and no count, so a checkpoint
    loads with it or without it.
    """
    moved = inner(p, g)
    s.report("grad_rms", sqrt(mean(g**2)), per="tensor")
    s.report("update_rms", sqrt(mean((moved - p) ** 2)), per="tensor")
    s.report("weight_rms", sqrt(mean(p**2)), per="tensor")
    return moved


monitor.shares_count = True


@rule
def gradient_noise(p: Expr, g: Expr, s: State, inner: Inner, *, eta: float = 0.01, gamma: float = 0.55) -> Expr:
    """Add Gaussian noise of variance `eta / t**gamma` to the gradient (Neelakantan et al. 2015).

    Matches `optax.add_noise` in distribution. The noise follows from the optimizer's `seed`.
    """
    at_least(0, eta=eta, gamma=gamma)
    return inner(p, g + sqrt(eta / s.t**gamma) * normal())


@rule
def accumulate(p: Expr, g: Expr, s: State, inner: Inner, *, k: int = 2) -> Expr:
    """Step on the mean of every `k` gradients, as one batch `k` times the size would (Ott et al. 2018).

    Matches `k` backward passes of `loss / k` in torch, but a schedule counts every gradient. If `k` changes, the next
    step comes at a multiple of the new `k`, on the mean of all gradients since the last.
    """
    whole(1, k=k)
    s.init(gathered=0.0, per="tensor")
    s.total += g
    s.gathered += 1
    if s.t % k:
        return p
    mean_grad = 1 / s.gathered * s.total
    s.total = s.gathered = 0
    return inner(p, mean_grad)


@rule
def hold(p: Expr, g: Expr, s: State, inner: Inner, *, steps: int = 10) -> Expr:
    """Let the inner rule gather state for `steps` steps before the weights move (Adam-2k in Liu et al. 2020).

    Matches the start of gortex's Adam and RMSProp.
    """
    whole(0, steps=steps)
    moved = inner(p, g)
    return moved if s.t > steps else p


@rule
def masked(p: Expr, g: Expr, s: State, inner: Inner, *, mask: Any = True) -> Expr:
    """Step only where `mask` is not zero, as for the Gaussians that a camera sees (Mallick et al. 2024).

    Matches the masking of gsplat's `SelectiveAdam`. The mask covers the first axes, so one of shape `(n,)` serves every
    tensor of `n` rows. Elsewhere the weights and the inner rule's state keep their bits, whatever the gradient.
    It has no state and no count, so a checkpoint loads with it or without it.
    """
    own = shape(mask)
    return when(mask.reshape(own + (1,) * (p.ndim - len(own))) if own else mask, inner, p, g)


masked.shares_count = True


@rule
def project(p: Expr, g: Expr, s: State, inner: Inner, *, low: float | None = None, high: float | None = None) -> Expr:
    """Keep the weights between two bounds: projected descent (Goldstein 1964). `None` is no bound.

    Matches `torch.clamp` of the weights after each step.
    """
    checked_bounds(low, high)
    return clip(inner(p, g), low, high)


@rule
def ema(p: Expr, g: Expr, s: State, inner: Inner, *, decay: float = 0.999) -> Expr:
    """Evaluate with an exponential moving average of the weights (Polyak and Juditsky 1992).

    Matches `torch.optim.swa_utils.AveragedModel` with `get_ema_avg_fn`, started from the initial weights.
    """
    fraction(decay=decay)
    s.init(average=p)
    if s.evaluating:
        return s.average
    p = inner(p, g)
    s.average = lerp(s.average, p, 1 - decay)
    return p


@rule
def lookahead(p: Expr, g: Expr, s: State, inner: Inner, *, k: int = 5, alpha: float = 0.5) -> Expr:
    """Every `k` steps, move slow weights `alpha` of the way to the weights, and restart there (Zhang et al. 2019).

    Matches `optax.lookahead`. It evaluates with the slow weights.
    """
    whole(1, k=k)
    fraction(alpha=alpha)
    s.init(slow=p)
    if s.evaluating:
        return s.slow
    p = inner(p, g)
    if s.t % k == 0:
        p = s.slow = lerp(s.slow, p, alpha)
    return p
