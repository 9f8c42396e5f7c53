"""Evaluates one stage for some tensors' arrays, and writes its results."""

import torch

from ...compiler.body import Operand
from ...compiler.whole import Whole
from ...language.extents import varies
from ...language.graph import Node
from ...runtime.step import Action
from .in_place import in_place
from .operations import TORCH
from .pieces import Given, Key, Piece, key_of

PLAIN = torch.Tensor, torch.nn.Parameter


def run_stage(
    whole: Whole,
    pieces: list[Piece],
    arrays: dict[Key, list[torch.Tensor]],
    scalars: list[torch.Tensor],
    keys: list[torch.Tensor],
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the parts of totals, and the model's next state. All memory is taken before the first write."""
    given = Given({key: _joined(arrays[key]) for key in map(key_of, whole.operands) if key in arrays}, scalars)
    if len(pieces) > 1 and pieces[0].device.type in ("cpu", "cuda") and (run := in_place(whole, pieces, given, arrays)):
        run()
        return [], []
    writes: list[Action] = []
    parts: dict[Operand, list[torch.Tensor]] = {operand: [] for operand in whole.sums}
    known = dict(zip(whole.keys, keys, strict=True))
    *rounds, (_, last) = whole.rounds if len(pieces) > 1 else [(set(), whole.freed)]
    for reductions, order in rounds:
        totals: dict[Node, torch.Tensor] = {}
        for values in (piece.compute(order, known, given) for piece in pieces):
            for node in reductions:
                combine = torch.maximum if node.attr.attr[0] == "max" else torch.add
                totals[node] = combine(totals[node], values[node]) if node in totals else values[node].clone()
        known |= totals
    for piece in pieces:
        values = piece.compute(last, known, given)
        for operand, total in piece.sums(values).items():
            parts[operand].append(total)
        for operand, node in whole.writes.items():
            if (targets := arrays.get(key_of(operand))) and (piece.is_first or varies(operand.extent, 0)):
                value = values[node].clone() if operand in whole.views else values[node]
                writes.append(piece.writing(operand, value, targets))
    nexts = [values[node].clone() for operand, node in whole.writes.items() if operand.role == "next"]
    sums = [TORCH.reduce(whole.sums[o][0], torch.stack(own), (0,))[0] for o, own in parts.items()]
    for write in writes:
        write()
    return sums, nexts


def _joined(arrays: list[torch.Tensor]) -> torch.Tensor:
    """One plain tensor. Autograd gets a copy, as it may save what the step will write over."""
    plain = [x if type(x) in PLAIN else torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x) for x in arrays]
    return torch.stack(plain) if len(plain) > 1 else plain[0].clone() if torch.is_grad_enabled() else plain[0]
