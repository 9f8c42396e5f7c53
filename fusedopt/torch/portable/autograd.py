"""What a differentiable step needs beyond the torch back end's own operations."""

from typing import Any

import torch

from ...formats import FLOATS
from ...language.extents import MODEL
from ...language.graph import Node, live
from ...runtime.hyper import Values
from ...runtime.paths import Path
from ...runtime.step import Step
from .operations import TORCH


def check(selection: Any, i: int, written: list[torch.Tensor]) -> None:
    """Raise if gradients would not flow through this tensor's step."""
    tensor, entry, devices = selection.tensors[i], selection.program.entries[i], len(selection.program.evaluations)
    storage, slots = entry.plan.kind.storage, [store.slot for store in entry.state.stores.values()]
    for is_wrong, fault in (
        (any(format.name not in FLOATS for _, format in storage.slots), "its state must be floats"),
        (storage.rounding not in ("nearest", "stochastic"), 'its rounding must be "nearest" or "stochastic"'),
        (tensor.mesh, "it must not be a DTensor"),
        (devices > 1 and any(slot.extent == MODEL for slot in slots), "state of the whole model needs one device"),
        (
            any(own.is_leaf and own.requires_grad for own in written),
            "it or its state is a leaf that requires grad, which autograd lets nothing write. Step its .clone()",
        ),
    ):
        if is_wrong:
            raise ValueError(f'differentiable=True cannot step "{tensor.name}": {fault}. Nothing was updated.')


def followed(scalars: torch.Tensor, path: Path, tensor: Any, step: Step) -> torch.Tensor:
    """The step-wide values, with those that depend on a tensor which requires grad computed again through autograd."""
    floats: list[Any] = [*step.values_for(tensor).floats]

    def note(_: str, value: Any, place: int) -> Any:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            floats[place] = value.cpu().reshape(())
        return step.varying.scheduled[id(value)] if callable(value) else value.item()  # type: ignore[union-attr]

    Values(step.settings.values[step.settings.which[tensor.index]].named, note)
    leaves = {"hyper": floats, "count": step.counts.by_tensor[tensor.index], "grad_scale": {None: step.grad_scale}}
    values: dict[Node, torch.Tensor] = {}
    for node in live(path.hoisted.scalars):
        if node.args:
            values[node] = TORCH.elementwise[node.op](*map(values.__getitem__, node.args))
        else:
            value = leaves[node.op][node.attr] if node.op in leaves else node.attr
            dtype = torch.bool if node.dtype == "bool" else torch.float64
            values[node] = torch.as_tensor(value, dtype=dtype, device="cpu").clone()
    pairs = zip(map(values.__getitem__, path.hoisted.scalars), scalars, strict=True)
    return torch.stack([new.to(old) if new.requires_grad else old for new, old in pairs])
