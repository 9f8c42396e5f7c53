"""`SelectiveAdam`: the optimizer of Gaussian splatting, which steps only the rows that a camera has seen."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..language import Expr, State, rule, sqrt
from ..rules import masked
from ..rules.checks import at_least, checked_betas
from .optimizer import Optimizer


@rule
def uncorrected_adam(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
) -> Expr:
    """Adam without bias correction, which would need a count for each row."""
    at_least(0, lr=lr, eps=eps)
    b1, b2 = checked_betas(betas)
    s.exp_avg = b1 * s.exp_avg + (1 - b1) * g
    s.exp_avg_sq = b2 * s.exp_avg_sq + (1 - b2) * g * g
    return p - lr * s.exp_avg / (sqrt(s.exp_avg_sq) + eps)


class SelectiveAdam(Optimizer):
    """gsplat's `SelectiveAdam`: Adam without bias correction, on the rows that are visible (Mallick et al. 2024).

    It takes `lr` and `Optimizer`'s options by name, and a group may hold several parameters.
    """

    def __init__(
        self, params: ParamsT, eps: float = 1e-8, betas: tuple[float, float] = (0.9, 0.999), **options: Any
    ) -> None:
        super().__init__(params, masked(uncorrected_adam(eps=eps, betas=betas)), **options)

    def step(self, visibility: torch.Tensor, **hyper: Any) -> None:  # type: ignore[override]
        """Update the rows for which `visibility`, with one value for each index of the first axis, is not zero."""
        if not isinstance(visibility, torch.Tensor):
            raise TypeError(f"visibility must be a tensor with a value for each row, not {type(visibility).__name__}.")
        self._take(None, {"masked.mask": visibility.detach().reshape(-1), **hyper})
