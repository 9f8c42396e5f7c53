"""A wrapper that runs its inner rule on a projection of the gradient."""

from math import prod

from ..language import Expr, Inner, State, maximum, norm, normal, rule, sqrt, update, where
from .axes import turned
from .checks import at_least, checked_rate, one_of, whole


@rule
def apollo(
    p: Expr, g: Expr, s: State, inner: Inner, *, rank: int = 256, update_proj_gap: int = 200, scale: float = 1.0,
    scale_type: str = "channel", max_growth: float = 1.01,
) -> Expr:  # fmt: skip
    """The gradient, scaled as the inner rule scales a random projection of it, to save memory (Zhu et al. 2024).

    Matches the authors' `apollo_torch.APOLLOAdamW` when it wraps `adamw`, except that `max_growth` limits how fast the
    update's norm grows after the bias correction, and not before it. `pytorch_optimizer.APOLLO` departs from the paper,
    and agrees only at full rank.

    It projects the shorter side, and finds one factor for each `"channel"` of the longer, or one for the `"tensor"`.
    APOLLO-Mini is `rank=1, scale=128, scale_type="tensor"`. The inner rule's `weight_decay` is applied as in AdamW. A
    convolution's kernel is its first axis by the rest, and a vector gets the inner rule as it is.
    """
    whole(1, rank=rank, update_proj_gap=update_proj_gap)
    at_least(0, scale=scale)
    at_least(1, max_growth=max_growth)
    one_of("channel", "tensor", scale_type=scale_type)
    if p.ndim < 2 or not p.size:
        return inner(p, g)
    lr = checked_rate(inner.lr)
    rows, columns = p.shape[0], prod(p.shape[1:])
    g, side, is_tall = g.reshape(rows, columns), min(rows, columns), rows >= columns
    r = min(int(rank), side)
    s.init(projection=0.0, shape=(side, r))
    s.init(last_norm=0.0, per="tensor")
    if (s.t - 1) % update_proj_gap == 0:
        s.projection = normal((side, r)) / r**0.5
    low = turned(s.projection.mT @ turned(g, is_tall), is_tall)
    per = "tensor" if scale_type == "tensor" else "row" if is_tall else "column"
    x = g * (norm(update(inner, 0, low, lr=1.0), per=per) / (norm(low, per=per) + 1e-8))
    size = norm(x)
    limit = where(s.last_norm > 0, maximum(size / (max_growth * (s.last_norm + 1e-8)), 1), 1)
    s.last_norm = size / limit
    rate = (-lr if getattr(inner, "maximize", False) else lr) * sqrt(scale)
    return (1 - lr * getattr(inner, "weight_decay", 0)) * (p - (rate / limit * x).reshape(p.shape))
