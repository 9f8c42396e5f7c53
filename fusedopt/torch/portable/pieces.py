"""Evaluates one stage on plain tensors: a stack of small ones at once, or a large one a piece at a time."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...compiler.body import Operand
from ...compiler.layout import dense_strides
from ...compiler.shard import Shard
from ...compiler.whole import Order, Whole, array_of, reduces
from ...formats import BLOCK
from ...language.extents import ELEMENT, Shape, along, domain, varies
from ...language.graph import Node
from ...runtime.step import Action
from ...runtime.tensors import Store, whole
from .decompositions import decomposed
from .operations import FUNCTIONS, TORCH, dtype_of, is_mature, number, primitive

Values = dict[Node, torch.Tensor]


@dataclass
class Piece:
    """A slice of a tensor, or all of it. With a `batch`, the arrays are stacks of that many tensors."""

    stage: Whole
    stores: Mapping[Any, Store]
    device: torch.device
    shard: Shard  # where it lies in the whole tensor
    shape: Shape
    batch: Shape
    all_reduce: Any  # of the links, if other ranks work on the tensor too
    rows: Any = None  # the indices along the first axis, of a sparse gradient
    listed: Any = None  # for each of those, whether it is more than a spare copy of the first
    axis: int = 0  # along which it is cut
    arrays: dict[Operand, torch.Tensor] = field(default_factory=dict)

    def run(self, limit: float) -> list[torch.Tensor]:
        """Write the results, and return the parts of the model's totals. All memory is taken before the first write."""
        stage, pieces, waiting, axis = self.stage, self._cut(limit), list[Action](), self.axis
        rounds = stage.rounds(axis) if len(pieces) > 1 or self.all_reduce else [(stage.parts, stage.order)]
        known = self._compute(stage.fixed, {}, {})
        rooms = pieces[0]._rooms() if len(pieces) > 1 and is_mature(self.device) else {}
        for reductions, order in rounds:
            totals: Values = {}
            for piece in pieces:  # what all of them hold alike is left to the first
                values, is_first = piece._compute(order, known, rooms), piece is pieces[0]
                for node in (node for node in reductions if is_first or varies(node.attr.args[0].extent, axis)):
                    combine = TORCH.elementwise["maximum" if node.attr.attr[0] == "max" else "add"]
                    totals[node] = values[node] if is_first else combine(totals[node], values[node])
                for operand, node in stage.writes.items() if reductions is stage.parts else ():
                    if rooms:
                        piece.arrays[array_of(operand)].copy_(values[node])
                    elif is_first or varies(operand.extent, axis):
                        waiting.append(piece._writing(operand, node, values[node]))
            known |= {node: self._across(node, total, along(axis)) for node, total in totals.items()}
        for write in waiting:
            write()
        return [known[node] for node in stage.parts]

    def where_listed(self, values: torch.Tensor, spare: Any) -> torch.Tensor:
        """The values, with `spare` in the rows that only fill places. On a CPU there are none."""
        return values if values.is_cpu else torch.where(self.listed.view(-1, *[1] * (values.ndim - 1)), values, spare)

    def _cut(self, limit: float) -> list["Piece"]:
        """Choose `axis`, and give pieces along it of about `limit` values. Ranks that share a piece cut it alike."""
        whole, size, cuts = self.shard.shape, math.prod(self.shard.shape), []
        split = min((self.stores[own.name].format.split for own in self.arrays if own.blockwise), default=len(whole))
        for axis in range(len(whole)) if size > limit and not self.batch else ():
            # No block may lie across a cut, or across the end of what is cut.
            unit = BLOCK // math.gcd(math.prod(whole[axis + 1 :]), BLOCK) if axis >= split else 1
            if axis < split or math.prod(whole[split:axis]) == 1 or math.prod(whole[axis:]) % BLOCK == 0:
                slab = size // whole[axis]
                cuts.append((max(slab * unit, limit), axis, max(int(limit) // slab // unit, 1) * unit))
        _, self.axis, height = min(cuts, default=(0, 0, 0))
        length = self.shape[self.axis] if height else 0
        return [self._part(top, min(top + height, length)) for top in range(0, length, height or 1)] or [self]

    def _part(self, top: int, end: int) -> "Piece":
        axis, arrays, row = self.axis, dict(self.arrays), math.prod(self.shape[self.axis + 1 :])
        for operand, array in self.arrays.items():
            if operand.blockwise and self.stores[operand.name].format.split <= axis:  # it may lack that axis
                rest = array.view(*self.shape[:axis], -1) if array.numel() else array
                arrays[operand] = rest[..., top * row // operand.per : -(-end * row // operand.per)]
            elif varies(operand.extent, axis):
                arrays[operand] = array.narrow(axis, top, end - top)
        shape, offset = list(self.shape), list(self.shard.offset)
        shape[axis], offset[axis] = end - top, offset[axis] + top
        shard = self.shard._replace(offset=tuple(offset))
        return replace(self, shard=shard, shape=tuple(shape), arrays=arrays)

    def _rooms(self) -> Values:
        """For a stage that is only element-wise math on floats, a buffer for each value, which all pieces reuse.

        Such a stage takes no other memory, so each piece can be written at once, which is several times as fast.
        """
        steps = [node for node in self.stage.order if node.op != "read"]
        operands = [node.attr[0] for node in self.stage.order if node.op == "read"] + [*self.stage.writes]
        is_plain = all(o.extent == ELEMENT and o.dtype.startswith("float") and o.role != "input" for o in operands)
        if not (is_plain and all(node.op in FUNCTIONS for node in steps) and {*self.stage.writes.values()} <= {*steps}):
            return {}
        like, rooms, free = self.arrays[array_of(operands[0])], Values(), defaultdict[str, list[torch.Tensor]](list)
        for node in steps:
            for arg in rooms.keys() & self.stage.order[node]:
                free[arg.dtype].append(rooms[arg])
            spare = free[node.dtype]
            rooms[node] = spare.pop() if spare else torch.empty_like(like, dtype=dtype_of(node.dtype))
        return rooms

    def _compute(self, order: Order, known: Values, rooms: Values) -> Values:
        values, takes_strides = dict(known), is_mature(self.device)  # MPS's shifts, `where` and `sort` misread them
        for node, freed in order.items():
            operands = [values[arg] for arg in node.args]
            if node in rooms:
                room = rooms[node].narrow(self.axis, 0, self.shape[self.axis])
                values[node] = FUNCTIONS[node.op](*operands, out=room)
            else:
                value = self._value(node, *operands) if operands else self._leaf(node)
                values[node] = value if takes_strides or node.op == "decomposed" else value.contiguous()
            for arg in freed:
                del values[arg]
        return values

    def _value(self, node: Node, *operands: torch.Tensor) -> Any:
        if node.op == "math":
            if self.rows is not None and node.attr.op == "reduce" and reduces(node.attr, 0):
                terms = operands[0].expand(domain(node.attr.args[0].extent, self.shape))
                operands = (self.where_listed(terms, -math.inf if node.attr.attr[0] == "max" else 0),)
            return self._across(node, TORCH.apply(node.attr, operands, self.shape, self.batch), ~along(self.axis))
        if node.op == "decomposed":
            return decomposed(node.attr, operands[0])
        if node.op == "blocks":
            return self._in_blocks(operands[0].expand(self._shape_of(node.attr)), node.attr, 1)
        if node.op == "unblocked":
            return self._from_blocks(operands[0], node.attr, self._shape_of(node.attr))
        return primitive(node, *operands)

    def _across(self, node: Node, value: torch.Tensor, axes: int) -> torch.Tensor:
        """Complete a reduction over the ranks that those axes are cut between."""
        is_shared = self.all_reduce and node in self.stage.reductions
        if is_shared and (route := self.shard.across(node.attr.args[0].extent & axes, node.attr.extent)):
            self.all_reduce(node.attr.attr[0], route, value := value.contiguous())
        return value

    def _leaf(self, node: Node) -> torch.Tensor:
        if node.op == "position":
            return self._position(*node.attr)
        if node.op == "math":
            return torch.arange(node.attr.attr, dtype=dtype_of(node.dtype), device=self.device)
        if node.op != "read":
            value = math.prod(domain(node.attr[1], self.shard.shape)) if node.op == "field" else node.attr
            return number(value, node.dtype, self.device)
        (operand, place), dtype = node.attr, dtype_of(node.dtype)
        array = self.arrays[array_of(operand)]
        array = array[place] if operand.role in ("scalars", "keys") else array
        array = array.view(dtype) if node.dtype.startswith("uint") and array.dtype != dtype else array.to(dtype)
        if not operand.blockwise:  # autograd gets a copy, as it may save what the step will write over
            return array.clone() if torch.is_grad_enabled() else array
        array = self._in_blocks(array, operand.name, operand.per)
        return torch.stack([array & 15, array >> 4 & 15], -1).flatten(1) if operand.per == 2 else array

    def _writing(self, operand: Operand, node: Node, value: torch.Tensor) -> Action:
        """What writes a result to its array. That takes no more memory."""
        target = self.arrays[array_of(operand)]
        if operand.blockwise:
            value = value[:, ::2] | value[:, 1::2] << 4 if operand.per == 2 else value[:, :: operand.per]
            value = self._from_blocks(value, operand.name, target.shape)
        if operand.dtype.startswith("uint") and value.dtype != target.dtype:
            target, value = target.detach() if target.requires_grad else target, value.view(target.dtype)
        value = value.clone() if node.op in ("read", "math") else value  # it may be a view of what is written too
        return functools.partial(target.copy_, value.expand(target.shape) if target.ndim else value.reshape(()))

    def _shape_of(self, slot: Any) -> Shape:
        return self.batch + self.stores[slot].slot.shape_for(self.shape)

    def _runs(self, slot: Any) -> int:
        """How many runs of values a slot has, each of which is padded to whole blocks."""
        return math.prod(self._shape_of(slot)[: len(self.batch) + self.stores[slot].format.split]) or 1

    def _in_blocks(self, x: torch.Tensor, slot: Any, per: int) -> torch.Tensor:
        x = x.reshape(self._runs(slot), -1)
        if lack := -x.shape[1] % (BLOCK // per):
            x = torch.cat([x, x.new_zeros(len(x), lack)], 1)
        return x.reshape(-1, BLOCK // per)

    def _from_blocks(self, x: torch.Tensor, slot: Any, shape: Shape) -> torch.Tensor:
        return x.reshape(runs := self._runs(slot), -1)[:, : math.prod(shape) // runs].reshape(shape)

    def _position(self, half: int, own: Shape | None) -> torch.Tensor:
        """One half of each element's index in the whole tensor, or in a value with a shape of its own."""
        shape, shard = (self.shape, self.shard) if own is None else (own, whole(own))
        dtype = torch.int64 if math.prod(shard.shape) >= 2**31 else torch.int32
        index = torch.zeros((), dtype=dtype, device=self.device)
        for axis, stride in enumerate(dense_strides(shard.shape)):
            at = torch.arange(shape[axis], dtype=dtype, device=self.device) if axis or self.rows is None else self.rows
            index = index[..., None] + (at.to(dtype) + shard.offset[axis]) * stride
        return index if dtype == torch.int32 else (index >> 32 * half << 32 >> 32).int()
