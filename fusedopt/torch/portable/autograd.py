"""What a differentiable step needs beyond the torch back end's own operations."""

from collections.abc import Callable
from typing import Any

import torch

from ...formats import FLOATS
from ...language.extents import MODEL
from ...language.graph import Node, live

_TIE = "{} is exactly {}, where the rule gives it no gradient. Move it a little"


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
    """Find a learned hyperparameter whose gradient a shortcut of the rule would lose. Returns the message, if any."""
    branches = [guard for guard in path.trace.guards if _is_learned(guard, values) and not path.is_range_check(guard)]
    nodes = live([*path.hoisted.scalars, *branches]) if values else []
    clamps = {(test, x) for own in nodes if own.op == "where" for test in live(own.args[:1]) for x in own.args[1:]}
    for test in (node for node in nodes if node.op in ("lt", "le", "eq", "ne")):
        side, limit = sorted(test.args, key=lambda arg: arg.op == "const")
        is_shortcut = limit.op == "const" and (test.op in ("eq", "ne") or (test, side) not in clamps)
        if is_shortcut and is_followed(values[side]) and values[side].item() == limit.attr:
            for node in (node for node in live([side]) if node.op == "hyper" and is_followed(values[node])):
                # One that stays put as the leaves move, like the start of a warm-up, has nothing to lose.
                if _moves(values[side], [own := values[node]]) and _moves(own, _leaves(own)):
                    return _TIE.format(node.label, own.item())
    return None


def lost_in_an_array(trace: Any, arrays: dict[str, Any]) -> str | None:
    """As `lost_at_a_tie`, for the hyperparameters that have many values, given by name."""
    nodes = live([trace.result, *trace.stores.values()]) if any(map(is_followed, arrays.values())) else []
    for test in (node for node in nodes if node.op in ("eq", "ne")):
        side, limit = sorted(test.args, key=lambda arg: arg.op == "const")
        for node in live([side], lambda node: node.op not in ("where", "cast")) if limit.op == "const" else ():
            if node.op == "input" and is_followed(own := arrays[node.attr]):
                tied = own[own == limit.attr]
                if tied.numel() and _moves(tied.sum(), _leaves(tied)):
                    return _TIE.format(f"a value of {node.label}", limit.attr)
    return None


def _is_learned(node: Node, values: dict[Node, Any]) -> bool:
    return any(is_followed(values.get(own)) for own in live([node]))


def _moves(value: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
    """Whether the value has a derivative other than zero by any of the inputs."""
    slopes = torch.autograd.grad(value, inputs, retain_graph=True, allow_unused=True)
    return any(slope is not None and slope.any() for slope in slopes)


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
