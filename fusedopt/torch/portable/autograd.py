"""What a differentiable step needs beyond the torch back end's own operations."""

from typing import Any

import torch

from ...language.graph import Node, live
from ...language.ops import OPS
from ...runtime.entries import Entry
from ...runtime.hyper import Values
from ...runtime.paths import Path
from ...runtime.step import Step
from .operations import TORCH, number


def check(tensor: Any, param: torch.Tensor, entry: Entry, state: list[torch.Tensor]) -> None:
    """Raise if gradients would not flow through this tensor's step."""
    storage, written = entry.plan.kind.storage, [param, *state]
    formats = {storage.param, storage.grad or storage.param, *(format.name for _, format in storage.slots)}
    for is_wrong, fault in (
        (not formats <= {"float32", "float64"}, "it, its gradient and its state must be float32 or float64"),
        (type(param) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_complex, "it must be a plain, real tensor"),
        (storage.sparse, "its gradient must be dense"),
        (
            any(own.is_leaf and own.requires_grad for own in written),
            "it or its state is a leaf that requires grad, which autograd lets nothing write. Step its .clone()",
        ),
    ):
        if is_wrong:
            raise ValueError(f'differentiable=True cannot step "{tensor.name}": {fault}. Nothing was updated.')


def follow_hyperparameters(scalars: list[torch.Tensor], path: Path, tensor: Any, step: Step) -> None:
    """Compute again, through autograd, those step-wide values that depend on a tensor which requires grad."""
    given: dict[int, Any] = {}
    floats = step.values_for(tensor).floats

    def note(_: str, value: Any, place: int) -> float:
        given[place] = value
        return floats[place] if not callable(value) else step.varying.scheduled[id(value)]  # type: ignore[union-attr]

    Values(step.settings.values[step.settings.which[tensor.index]].named, note)
    numbers: dict[Node, Any] = {}
    tensors: dict[Node, torch.Tensor] = {}
    for node in live(path.hoisted.scalars):
        if node.args:
            numbers[node] = OPS[node.op].on_host(*map(numbers.__getitem__, node.args))
        elif node.op in ("hyper", "count"):
            numbers[node] = (
                floats[node.attr] if node.op == "hyper" else float(step.counts.by_tensor[tensor.index, node.attr])
            )
        else:
            numbers[node] = step.grad_scale if node.op == "grad_scale" else node.attr
        if node.op == "hyper" and getattr(given.get(node.attr), "requires_grad", False):
            tensors[node] = given[node.attr].reshape(()).to(scalars[0], copy=True)
        elif node.dtype == "float" and not tensors.keys().isdisjoint(node.args):
            wide, place = str(scalars[0].dtype).removeprefix("torch."), scalars[0].device
            known = [number(numbers[arg], "bool" if arg.dtype == "bool" else wide, place) for arg in node.args]
            tensors[node] = TORCH.elementwise[node.op](*map(tensors.get, node.args, known))
    for node, i in path.hoisted.scalars.items():
        scalars[i] = tensors.get(node, scalars[i])
