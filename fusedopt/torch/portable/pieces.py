"""Evaluates one stage for a stack of small tensors, or for one tensor, a piece at a time."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ...compiler.body import Operand
from ...compiler.layout import dense_strides
from ...compiler.whole import Order, Whole
from ...formats import BLOCK, padded
from ...language.evaluator import axes_in
from ...language.extents import Shape, domain, varies
from ...language.graph import Node
from ...runtime.entries import Entry
from .operations import TORCH, dtype_of, loaded, number, primitive, rows_of, stored

Key = tuple[str, Hashable, int]  # of an array: its operand's role, name and buffer


def key_of(operand: Operand) -> Key:
    return operand.role, operand.name, operand.buffer


class Given(NamedTuple):
    """All that changes from one evaluation to the next."""

    arrays: Mapping[Key, torch.Tensor]
    scalars: Sequence[torch.Tensor]


class Piece:
    """Some rows of a tensor's first axis, or all of it. With a `batch`, the arrays are stacks of that many tensors."""

    def __init__(self, whole: Whole, entry: Entry, batch: Shape, rows: range | torch.Tensor | None = None) -> None:
        self._whole, self._stores, self._batch, self.rows = whole, entry.state.stores, batch, rows
        kind, self.device = entry.plan.kind, entry.backend.place  # type: ignore[attr-defined]
        self._shard, self.local = kind.shard, kind.shard.shape if kind.storage.sparse else kind.shape
        self.shape = self.local if rows is None else (len(rows), *self.local[1:])
        self.is_first = not (isinstance(rows, range) and rows.start)

    def compute(self, order: Order, known: Mapping[Node, torch.Tensor], given: Given) -> dict[Node, torch.Tensor]:
        values = dict(known)
        for node, freed in order.items():
            values[node] = self.value(node, [values[arg] for arg in node.args], given)
            for arg in freed:
                del values[arg]
        return values

    def sums(self, values: Mapping[Node, torch.Tensor]) -> dict[Operand, torch.Tensor]:
        """Each tensor's part of the totals of the model. What all pieces hold alike is left to the first."""
        sums = {}
        for operand, (kind, node) in self._whole.sums.items():
            term: Node = operand.name.args[0]  # type: ignore[attr-defined]
            if self.is_first or varies(term.extent, 0):
                terms = values[node].expand(self._batch + axes_in(term, self.shape))
                sums[operand] = TORCH.reduce(kind, terms, tuple(range(len(self._batch), terms.ndim))).reshape(-1)
        return sums

    def value(self, node: Node, operands: list[torch.Tensor], given: Given) -> torch.Tensor:
        if node.op == "math" and operands:
            return TORCH.apply(node.attr, operands, self.shape, self._batch)
        if node.op == "block_max":
            blocks = self._in_blocks(operands[0], slot := self._whole.slot_of[node])
            return self._from_blocks(primitive(node, blocks).expand(blocks.shape), slot)
        if operands:
            return primitive(node, *operands)
        if node.op == "read":
            operand, place = node.attr
            if operand.role == "row_count":
                return number(self.shape[0], "int64", self.device)
            if operand.role == "scalars":
                return given.scalars[place]
            return self._read(operand, given.arrays[key_of(operand)])
        if node.op == "position":
            return self._position(*node.attr)
        if node.op == "math":
            return torch.arange(node.attr.attr, dtype=dtype_of(node.dtype), device=self.device)
        value = math.prod(domain(node.attr[1], self._shard.shape)) if node.op == "field" else node.attr
        return number(node.op == "active" or value, node.dtype, self.device)

    def _read(self, operand: Operand, array: torch.Tensor) -> torch.Tensor:
        is_listed = operand.role == "grad" and isinstance(self.rows, torch.Tensor)  # it has only those rows
        if is_listed or operand.role == "total":
            return loaded(array, operand.dtype)
        if node := self._whole.inputs.get(operand):
            array = self._own_part(array, node)
        value = loaded(self.part(operand, array), operand.dtype)
        if not self._is_in_blocks(operand):
            shape = self._batch + (axes_in(node, self.shape) if node else self._shape_of(operand))
            return value if value.shape == shape else value.reshape(shape)
        if operand.per == 2:
            return self._from_blocks(torch.stack([value & 15, value >> 4], -1), operand.name)
        return self._from_blocks(value[..., None].expand(*value.shape, operand.per), operand.name)

    def _own_part(self, array: torch.Tensor, node: Node) -> torch.Tensor:
        """An input may have the values of all ranks, and lack axes of length 1."""
        local = axes_in(node, self.local)
        if array.numel() == math.prod(self._batch + local):
            return array.reshape(self._batch + local)
        array = array.reshape(self._batch + axes_in(node, self._shard.shape))
        for axis in (axis for axis in self._shard.axes if varies(node.extent, axis)):
            array = array.narrow(len(self._batch) + axis, self._shard.offset[axis], local[axis])
        return array

    def part(self, operand: Operand, array: torch.Tensor) -> torch.Tensor:
        """This piece of an array. It is a view, unless the rows are listed."""
        rows = self.rows
        if rows is None or not varies(operand.extent, 0):
            return array
        if isinstance(rows, torch.Tensor):
            return self._by_rows(array).index_select(0, rows)
        if operand.per > 1 and not self._stores[operand.name].format.split:  # type: ignore[index]
            row = math.prod(self.local[1:])
            return array[rows.start * row // operand.per : -(-rows.stop * row // operand.per)]
        return array[rows.start : rows.stop]

    def writing(self, operand: Operand, value: torch.Tensor, targets: list[torch.Tensor]) -> Callable[[], object]:
        """What writes a result to each tensor's array. That takes no more memory."""
        like = self.part(operand, target := targets[0])
        if self._is_in_blocks(operand):
            value = self._in_blocks(value, operand.name)
            value = value[..., ::2] | value[..., 1::2] << 4 if operand.per == 2 else value[..., :: operand.per]
            value = value.reshape(*self._batch, -1)[..., : like.numel()]
        elif value.numel() != math.prod(self._batch) * like.numel():
            value = value.expand(self._batch + self._shape_of(operand))
        value = stored(value, like.dtype)
        value = value if value.shape == self._batch + like.shape else value.reshape(self._batch + like.shape)
        if self._batch:
            return functools.partial(torch._foreach_copy_, targets, rows_of(value))
        if isinstance(self.rows, torch.Tensor) and like is not target:
            return functools.partial(self._by_rows(target).index_copy_, 0, self.rows, value)
        return functools.partial(like.copy_, value)

    def _by_rows(self, array: torch.Tensor) -> torch.Tensor:
        return array if len(array) == self.local[0] else array.view(self.local[0], -1)

    def _is_in_blocks(self, operand: Operand) -> bool:
        """Whether its array lacks the shape of its values."""
        return operand.per > 1 or (operand.blockwise and bool(self._stores[operand.name].format.split))  # type: ignore[index]

    def _shape_of(self, operand: Operand) -> Shape:
        own = self._stores[operand.name].slot.shape if operand.role in ("state", "next") else None  # type: ignore[index]
        return domain(operand.extent, self.shape) if own is None else own

    def _blocks(self, slot: Any) -> tuple[Shape, Shape, int]:
        """A slot's shape, the shape of its rows of whole blocks, and how many of a row's values are in use."""
        store = self._stores[slot]
        shape, split = store.slot.shape_for(self.shape), store.format.split
        return self._batch + shape, self._batch + padded(shape, split), math.prod(shape[split:])

    def _in_blocks(self, value: torch.Tensor, slot: Any) -> torch.Tensor:
        shape, (*outer, row), used = self._blocks(slot)
        value = value.expand(shape).reshape(*outer, used)
        return (pad(value, (0, row - used)) if row > used else value).reshape(*outer, row // BLOCK, BLOCK)

    def _from_blocks(self, value: torch.Tensor, slot: Any) -> torch.Tensor:
        shape, (*outer, _), used = self._blocks(slot)
        return value.reshape(*outer, value.numel() // (math.prod(outer) or 1))[..., :used].reshape(shape)

    def _position(self, half: int, own: Shape | None) -> torch.Tensor:
        """One half of each element's index in the whole tensor, or in a value with a shape of its own."""
        shape, whole = (self.shape, self._shard.shape) if own is None else (own, own)
        offsets = self._shard.offset if own is None else (0,) * len(own)
        dtype = torch.int64 if math.prod(whole) >= 2**31 else torch.int32
        index = torch.zeros((), dtype=dtype, device=self.device)
        for axis, (length, offset, stride) in enumerate(zip(shape, offsets, dense_strides(whole), strict=True)):
            first = offset + (self.rows.start if isinstance(self.rows, range) and not axis else 0)
            at = torch.arange(first, first + length, dtype=dtype, device=self.device)
            at = self.rows.to(dtype) if isinstance(self.rows, torch.Tensor) and not axis else at
            index = index[..., None] + at * stride
        return index if dtype == torch.int32 else (((index >> 32 * half) << 32) >> 32).int()


def pieces_of(whole: Whole, entry: Entry, limit: int) -> list[Piece]:
    """Pieces of one tensor with about `limit` values each, unless its rule works on whole matrices."""
    shape, row = entry.plan.kind.shape, math.prod(entry.plan.kind.shape[1:])
    if math.prod(shape) <= limit or entry.plan.kind.placement:
        return [Piece(whole, entry, ())]
    unit = BLOCK // math.gcd(row, BLOCK)  # rows that make whole blocks
    height = max(limit // row // unit, 1) * unit
    return [Piece(whole, entry, (), range(top, min(top + height, shape[0]))) for top in range(0, shape[0], height)]
