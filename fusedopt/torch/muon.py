"""`torch.optim.Muon`, also for a torch that is too old to have it."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import rules
from ..language.elementwise import SHAPE
from .classes import SGD, Adafactor, _Named
from .distributed.flattening import flattened_by_fsdp1, refusal
from .instances import Instances

_Base: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)


class _Arguments(_Base):
    """torch's arguments, defaults and errors."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
    ) -> None:  # fmt: skip
        if isinstance(lr, torch.Tensor) and lr.numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        for name, value in [("Learning rate", lr), ("momentum", momentum), ("weight decay", weight_decay)]:
            if not value >= 0:
                raise ValueError(f"{name} should be >= 0 but is: {value}")
        if adjust_lr_fn not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(
                f'Adjust learning rate function {adjust_lr_fn} is not supported. Use "original", "match_rms_adamw" '
                'or "spectral_unclamped".'
            )
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        torch.optim.Optimizer.__init__(self, params, defaults)
        for group in (group for group in self.param_groups if group.keys().isdisjoint({"rule", "flatten"})):
            for param in (param for param in group["params"] if param.ndim != 2):
                for flattener in flattened_by_fsdp1([param], Instances()).values():
                    raise refusal("Muon", SHAPE, flattener)
                raise ValueError(
                    f"Muon only supports 2D parameters, but one has shape {tuple(param.shape)}. Put vectors in a group "
                    'with "rule": fo.rules.adamw(), convolutions in one with "flatten": True, and stacks of matrices '
                    'in one with "flatten": False.'
                )


class Muon(_Named, _Arguments, rule=rules.muon):
    _converted = SGD._converted  # torch keeps no count for either
    _before_step = Adafactor._before_step  # both refuse complex parameters
