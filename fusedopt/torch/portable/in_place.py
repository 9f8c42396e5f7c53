"""Steps a large tensor piece by piece through a few reused buffers, if its stage is only element-wise math on floats.

It takes no memory once it has begun to write, so it need not hold the results back, as other stages must.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...compiler.whole import Whole
from ...language.extents import ELEMENT, has_axes
from ...language.graph import Node
from .operations import FUNCTIONS, dtype_of
from .pieces import Given, Key, Piece, key_of


def in_place(
    whole: Whole, pieces: list[Piece], given: Given, arrays: Mapping[Key, list[torch.Tensor]]
) -> Callable[[], None] | None:
    """What runs the whole stage, or None if it needs more than that."""
    reads, steps = dict[Node, torch.Tensor](), list[Node]()
    for node in whole.nodes:
        if node.op == "read" and node.attr[0].extent == ELEMENT:
            reads[node] = array = given.arrays[key_of(node.attr[0])]
            if not node.dtype.startswith("float") or (array.dtype, array.shape) != (
                dtype_of(node.dtype),
                pieces[0].local,
            ):
                return None
        elif node.op == "position" or any(arg in reads or arg in steps for arg in node.args):
            steps.append(node)
    functions = [FUNCTIONS.get(node.attr.op if node.op == "math" else node.op) for node in steps]
    targets = {node: arrays[key_of(own)][0] for own, node in whole.writes.items() if own.extent == ELEMENT}
    is_bits = any(node.dtype.startswith(("uint", "int")) for node in steps)
    if whole.sums or is_bits or None in functions or len(targets) < len(whole.writes) or not targets.keys() <= {*steps}:
        return None
    fixed: dict[Node, torch.Tensor] = {}
    for node in (node for node in whole.nodes if node not in reads and node not in steps):
        if (node.op == "read" and has_axes(node.attr[0].extent)) or (node.op == "math" and node.attr.op == "spread"):
            return None
        fixed[node] = pieces[0].value(node, [fixed[arg] for arg in node.args], given)
    # A result goes straight to its array once the old values there have been read for the last time.
    free, rooms, waiting = list[torch.Tensor](), dict[Node, torch.Tensor](), dict(reads)
    for node in steps:
        for arg in whole.freed[node]:
            waiting.pop(arg, None)
            free += [rooms[arg]] if arg in rooms else []
        if node in targets and not any(array is targets[node] for array in waiting.values()):
            reads[node] = targets.pop(node)
            continue
        place = next((i for i, room in enumerate(free) if room.dtype == dtype_of(node.dtype)), None)
        like = next(iter(reads.values()))[: pieces[0].shape[0]]
        rooms[node] = torch.empty_like(like, dtype=dtype_of(node.dtype)) if place is None else free.pop(place)
    return functools.partial(_run, pieces, list(zip(steps, functions, strict=True)), fixed, reads, rooms, targets)


def _run(pieces: list[Piece], steps: list[tuple[Node, Any]], fixed: Any, arrays: Any, rooms: Any, copies: Any) -> None:
    values = fixed | rooms
    for piece in pieces:
        rows = slice(piece.rows.start, piece.rows.stop)  # type: ignore[union-attr]
        values |= {node: array[rows] for node, array in arrays.items()}
        if piece.shape != pieces[0].shape:  # the last
            values |= {node: room[: piece.shape[0]] for node, room in rooms.items()}
        for node, function in steps:
            function(*map(values.__getitem__, node.args), out=values[node])
        for node, array in copies.items():
            array[rows].copy_(values[node])
