"""What a differentiable step needs beyond the torch back end's own operations."""

from collections.abc import Callable
from typing import Any

import torch

from ...formats import FLOATS
from ...language.extents import MODEL
from ...language.graph import Node, live


def is_followed(array: Any) -> bool:
    return torch.is_grad_enabled() and torch.is_tensor(array) and array.requires_grad


def without_nan(function: Callable[..., torch.Tensor], *operands: torch.Tensor, safe: Any = 1) -> torch.Tensor:
    """`function(*operands)`, with a derivative of 0 wherever the true one is not finite, so that no NaN flows back.

    Autograd is shown `safe` there. If that is a matrix, each of a stack of matrices is judged as a whole.
    """
    if not any(map(is_followed, operands)):
        return function(*operands)
    probes = [x.detach().requires_grad_(x.requires_grad) for x in torch.broadcast_tensors(*operands)]
    plain, wanted = function(*probes), [i for i, x in enumerate(probes) if x.requires_grad]
    with torch.autograd.set_detect_anomaly(False):  # a NaN is no fault here
        slopes = torch.autograd.grad(plain, [probes[i] for i in wanted], torch.ones_like(plain))
    shown, sound = list(operands), torch.zeros_like(slopes[0], dtype=torch.bool)
    for i, slope in zip(wanted, slopes, strict=True):  # a negative base has a slope, though its exponent has none
        shown[i], sound = torch.where(slope.isfinite(), shown[i], shown[i].detach()), sound.logical_or(slope.isfinite())
    sound = sound.flatten(1).all(1)[:, None, None] if torch.is_tensor(safe) else sound.logical_and(plain.isfinite())
    followed = function(*(torch.where(sound, x, safe) for x in shown))
    return torch.where(sound if sound.ndim == plain.ndim else sound[..., 0], followed, plain.detach())


def lost_at_a_tie(path: Any, values: dict[Node, Any]) -> str | None:
    """Find a learned hyperparameter whose gradient a shortcut of the rule would lose. Returns the message, if any.

    `values` has all that the rule computes from hyperparameters and counts alone.
    """
    branches = [guard for guard in path.trace.guards if _is_learned(guard, values) and not path.is_range_check(guard)]
    roots = [path.trace.result, *path.trace.stores.values(), *path.hoisted.scalars, *branches]
    nodes = [node for node in live(roots) if node in values] if values else []
    clamps = {(test, x) for own in nodes if own.op == "where" for test in live(own.args[:1]) for x in own.args[1:]}
    for test in (node for node in nodes if node.op in ("lt", "le", "eq", "ne")):
        side, limit = sorted(test.args, key=lambda arg: arg.op == "const")
        is_shortcut = limit.op == "const" and (test.op in ("eq", "ne") or (test, side) not in clamps)
        if is_shortcut and is_followed(values.get(side)) and (tied := values[side] == limit.attr).any():
            # Equal weights could hide slopes that cancel.
            weights = tied * (1 + torch.rand(tied.shape, generator=torch.Generator(), device="cpu").to(tied.device))
            for node in (node for node in live([side]) if not node.args and is_followed(values.get(node))):
                # One that stays put as the leaves move, like the start of a warm-up, has nothing to lose.
                for slope in _slopes(values[side], weights, [own := values[node]]):
                    if _slopes(own, slope, _leaves(own)):
                        label, value = "a value of " * (own.numel() > 1) + str(node.label), own[slope != 0][0].item()
                        return f"{label} is exactly {value}, where the rule gives it no gradient. Move it a little"
    return None


def _is_learned(node: Node, values: dict[Node, Any]) -> bool:
    return any(is_followed(values.get(own)) for own in live([node]))


def _slopes(value: torch.Tensor, weights: torch.Tensor, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The derivatives of the value's weighted sum by the inputs, without those that are zero."""
    slopes = torch.autograd.grad(value, inputs, weights, retain_graph=True, allow_unused=True)
    return [slope for slope in slopes if slope is not None and slope.any()]


def _leaves(value: torch.Tensor) -> list[torch.Tensor]:
    """The leaves of autograd's graph that the value was computed from."""
    seen, pending = set[Any](), {value.grad_fn}
    while pending := pending - seen - {None}:
        seen |= pending
        pending = {earlier for node in pending for earlier, _ in node.next_functions}  # type: ignore[union-attr]
    return [node.variable for node in seen if hasattr(node, "variable")]


def check(selection: Any, i: int, written: list[torch.Tensor], tie: str | None) -> None:
    """Raise if gradients would not flow through this tensor's step."""
    tensor, entry, devices = selection.tensors[i], selection.program.entries[i], len(selection.program.evaluations)
    storage, slots = entry.plan.kind.storage, [store.slot for store in entry.state.stores.values()]
    for is_wrong, fault in (
        (any(format.name not in FLOATS for _, format in storage.slots), "its state must be floats"),
        (storage.rounding not in ("nearest", "stochastic"), 'its rounding must be "nearest" or "stochastic"'),
        (tie, tie),
        (tensor.mesh, "it must not be a DTensor"),
        (devices > 1 and any(slot.extent == MODEL for slot in slots), "state of the whole model needs one device"),
        (
            any(own.is_leaf and own.requires_grad for own in written),
            "it or its state is a leaf that requires grad, which autograd lets nothing write. Step its .clone()",
        ),
    ):
        if is_wrong:
            raise ValueError(f'differentiable=True cannot step "{tensor.name}": {fault}. Nothing was updated.')
