"""`torch.optim.Muon`, also for a torch that is too old to have it, and Muon with AdamW for a whole model."""

import inspect
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import rules
from ..language.elementwise import SHAPE
from .classes import SGD, Adafactor, _Named
from .distributed.flattening import flattened_by_fsdp1, refusal
from .instances import Instances
from .model_groups import param_groups
from .optimizer import Optimizer

_Base: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)


class _Arguments(_Base):
    """The constructor of torch's Muon, with its defaults and errors. A group that says how may hold any shape."""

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
                    f"Muon only supports 2D parameters, but one has shape {tuple(param.shape)}. For a whole model, use "
                    'MuonWithAdamW. Or put vectors in a group with "rule": fo.rules.adamw(), convolutions in one with '
                    '"flatten": True, and stacks of matrices in one with "flatten": False.'
                )


class Muon(_Named, _Arguments, rule=rules.muon):
    _converted = SGD._converted  # torch keeps no count for either
    _before_step = Adafactor._before_step  # both refuse complex parameters


class MuonWithAdamW(Optimizer):
    """Muon for a model's hidden matrices and AdamW for the rest, as `param_groups` divides them.

    `params` is the model, or its `parameters()` or `named_parameters()`, which is what configuration tools pass.
    By default Muon's steps are scaled to the size of AdamW's (Liu et al. 2025), so one `lr` and one `weight_decay`
    serve both. `adamw_lr` gives AdamW another rate, and `betas` are AdamW's. The options are those of `Optimizer`.
    """

    _rule = rules.muon()  # tells it from other classes, whose options it must not inherit

    def __init__(
        self, params: torch.nn.Module | ParamsT, lr: float = 1e-3, *, weight_decay: float = 0.1, momentum: float = 0.95,
        adjust_lr_fn: str | None = "match_rms_adamw", split_qkv: bool = False, adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95), **options: Any,
    ) -> None:  # fmt: skip
        groups: Any = params
        if (model := _model_of(params)) is not None:
            hidden = rules.muon(lr=lr, weight_decay=weight_decay, momentum=momentum, adjust_lr_fn=adjust_lr_fn)
            other = rules.adamw(lr=lr if adamw_lr is None else adamw_lr, weight_decay=weight_decay, betas=betas)
            groups = param_groups(model, hidden=hidden, other=other, split_qkv=split_qkv)
        elif not _are_an_optimizers_groups(params):
            raise TypeError(
                "MuonWithAdamW needs the model, to tell its hidden matrices from its embeddings. Pass the model, or "
                'model.parameters() itself. Under Trainer: optimizer_cls_and_kwargs=(MuonWithAdamW, {"model": model}).'
            )
        super().__init__(groups, None, **options)


def _are_an_optimizers_groups(params: Any) -> bool:
    """Whether they are `param_groups` with all hyperparameters, as tools that rebuild an optimizer pass."""
    return isinstance(params, list) and all(isinstance(own, dict) and {"rule", "lr"} <= own.keys() for own in params)


def _model_of(params: Any) -> torch.nn.Module | None:
    """The module itself, or the one whose `parameters()` this is, if that has yet to give all of them."""
    if not inspect.isgenerator(params):
        return params if isinstance(params, torch.nn.Module) else None
    is_torchs = params.gi_code in (torch.nn.Module.parameters.__code__, torch.nn.Module.named_parameters.__code__)
    is_new = inspect.getgeneratorstate(params) == inspect.GEN_CREATED
    arguments = inspect.getgeneratorlocals(params)
    return arguments.get("self") if is_torchs and is_new and arguments.get("recurse") else None
