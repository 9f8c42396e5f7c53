"""The training weights, kept aside while the parameters hold a rule's evaluation weights, and in checkpoints."""

from typing import Any

import torch

from ..runtime.evaluation import evaluation_paths, write_evaluation_weights
from .binding import Binding, Groups
from .meshes import is_dtensor, local_of
from .saving import STATE_NAMES

KEY = "weights:training"  # in a parameter's saved state. No rule's state can have that name.


class TrainingWeights:
    def __init__(self, weights: dict[torch.Tensor, torch.Tensor]) -> None:
        self.weights = weights
        self.is_lent = False  # if not, they come from a checkpoint, and the parameters may hold anything
        self._marks: dict[torch.Tensor, tuple[int, torch.Tensor]] = {}  # of the evaluation weights

    def lend(self, binding: Binding) -> None:
        """Keep them, and write the evaluation weights in their place."""
        runtime, members = binding.runtime, binding.members
        step, paths = evaluation_paths(runtime, [member.tensor for member in members])
        if params := [members[tensor.index].param for tensor in paths]:
            self.weights = {param: param.detach().clone() for param in params}
            write_evaluation_weights(runtime, step, paths)
            torch.autograd.graph.increment_version(params)
        self._marks, self.is_lent = {param: _mark(param) for param in params}, True

    @torch.no_grad()
    def put_back(self) -> None:
        for param, weights in self.weights.items():
            if param.shape != weights.shape:
                raise ValueError(
                    f"a parameter of shape {tuple(weights.shape)} was changed to {tuple(param.shape)} while it held "
                    "evaluation weights. Change it back, and call train() first."
                )
        for param, weights in self.weights.items():
            param.copy_(weights)

    def give_way_to(self, loaded: dict[torch.Tensor, torch.Tensor]) -> None:
        """A parameter that has been written since it was lent has been loaded too, and must stay as it is."""
        untouched = [p for p, mark in self._marks.items() if p not in loaded and _mark(p) == mark]
        TrainingWeights({param: self.weights[param] for param in untouched}).put_back()

    def add_to(self, saved: dict[str, Any], groups: Groups) -> None:
        for group, packed in zip(groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], packed["params"], strict=True):
                if param in self.weights:
                    saved["state"].setdefault(key, {})[KEY] = self.weights[param]


def _mark(param: torch.Tensor) -> tuple[int, torch.Tensor]:
    """Its version, and a checksum of its bits: a write through `.data` leaves the version as it is."""
    values = local_of(param.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    integers = getattr(torch, f"int{8 * values.element_size()}")
    return param._version, values.view(integers).sum(dtype=integers)


def take_from(state: dict[Any, Any], groups: Groups, notes: Groups) -> dict[torch.Tensor, torch.Tensor]:
    """Copies of the training weights in loaded state. It, and the notes that list them, are left without them."""
    found = {}
    for home, (group, note) in enumerate(zip(groups, notes, strict=True)):
        for param in (p for p in group["params"] if isinstance(state.get(p), dict) and KEY in state[p]):
            weights = state[param].pop(KEY)
            is_whole = isinstance(weights, torch.Tensor) and not weights.is_meta and weights.layout == torch.strided
            if not is_whole or weights.shape != param.shape or weights.is_complex() != param.is_complex():
                raise ValueError(f"its {KEY!r} in group {home} do not fit a parameter of shape {tuple(param.shape)}.")
            found[param] = _placed_as(param, weights.detach().clone())
            if not state[param]:
                del state[param]
            if STATE_NAMES in note:
                note[STATE_NAMES] = [name for name in note[STATE_NAMES] if name != KEY]
    return found


def _placed_as(param: Any, weights: Any) -> torch.Tensor:
    if is_dtensor(param) and not is_dtensor(weights):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(weights, param.device_mesh, param.placements)
    if is_dtensor(weights) and not (is_dtensor(param) and param.device_mesh == weights.device_mesh):
        raise ValueError(f"its {KEY!r} are not sharded as their parameter is. Pass their .full_tensor().")
    return weights
