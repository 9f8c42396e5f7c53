"""What a differentiable step needs beyond the torch back end's own operations."""

from typing import Any

import torch

from ...formats import FLOATS
from ...language.extents import MODEL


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
