"""Puts a body in its loops: gives every read and write an offset, and so every node its place and width."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..formats import BLOCK
from ..language.extents import ELEMENT, STEP, varies
from ..language.graph import Graph, Node, live
from ..language.primitives import PRIMITIVES
from ..language.values import Value, constant, leaf, select, smaller
from .body import POSITION, Body, Operand
from .kernel import BLOCKS, COLUMN, HORIZON, IDENTITY, LANES, REPEAT, ROW, TILE, Kernel, Stream, loop_of
from .layout import AHEAD, AHEAD_BYTES, CACHE_LINE, Pattern

_WHOLE_TABLE = ("param", "state", "input", "position")  # with sparse rows, all else holds just the listed rows
_ACCESSES = {
    "one": ("load", "store", 0),
    "blocks": ("load_run", "store_run", BLOCKS),
    "run": ("load_run", "store_run", LANES),
    "packed": ("load_packed", "store_packed", LANES),
    "each": ("gather", "scatter", LANES),
}


@dataclass(frozen=True, eq=False)
class Looped:
    """A kernel, and what each word of its jobs must hold."""

    kernel: Kernel
    streams: tuple[Operand, ...]
    fields: tuple[object, ...]


class _VectorGraph(Graph):
    """Splats the operands of a primitive to the width of the widest."""

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.blocks = BLOCKS if lanes > BLOCK else 0

    def add(self, op: str, args: tuple[Node, ...], dtype: str, attr: Any = None, extent: int | None = None) -> Node:
        if op == "block_max":
            return super().add(op, (self.vector(args[0]),), dtype, attr, args[0].extent & ~LANES | self.blocks)
        if op in PRIMITIVES and {arg.op for arg in args if arg.extent & (LANES | BLOCKS)} == {"parts"}:
            count = max(len(arg.args) for arg in args if arg.op == "parts")
            scalars = zip(*(arg.args if arg.op == "parts" else [arg] * count for arg in args), strict=True)
            return self.parts([self.add(op, own, dtype, attr) for own in scalars])
        if op in PRIMITIVES:
            width = next((width for width in (LANES, BLOCKS) if any(arg.extent & width for arg in args)), 0)
            args = tuple(self.vector(arg, width) for arg in args)
        return super().add(op, args, dtype, attr, extent)

    def parts(self, scalars: list[Node]) -> Node:
        """Math on it alone is done on each scalar."""
        first = scalars[0]
        return super().add("parts", (*scalars,), first.dtype, None, first.extent | LANES) if scalars[1:] else first

    def vector(self, node: Node, width: int = LANES) -> Node:
        if node.extent & width == width:
            return node
        # LLVM would carry a vector of conditions into the loop as bytes, and widen them again in each turn.
        place = COLUMN if node.dtype == "bool" else 0
        splat = super().add("splat", (node,), node.dtype, width, node.extent & ~BLOCKS | width | place)
        splat.origin = None
        return splat


def build_loops(body: Body, pattern: Pattern) -> Looped:
    return _Loops(body, pattern).build()


class _Loops:
    def __init__(self, body: Body, pattern: Pattern) -> None:
        self._body, self._pattern = body, pattern
        self._graph = _VectorGraph(pattern.lanes)
        self._rank = len(pattern.steps[0])
        self._outside = self._rank - pattern.inner  # how many dimensions the columns do not count through
        self._has_rows = self._outside > 0
        self._row = leaf(self._graph, "row", "int64", extent=ROW)
        self._column = leaf(self._graph, "column", "int64", extent=COLUMN)
        self._active = leaf(self._graph, "active", "bool", extent=COLUMN | LANES)
        self._bounds: dict[int, tuple[Node, Node]] = {}
        self._tiles: dict[str, Value] = {}
        self._outer: list[Value] = []
        self._effects: list[Node] = []
        self._guard: Node | None = None
        self._totals: dict[int, Value] = {}  # of the job's rows and columns

    def build(self) -> Looped:
        body, graph = self._body, self._graph
        self._find_tile()
        made: dict[Node, Node] = {}
        for node in dict.fromkeys([*live([body.guard] if body.guard else []), *body.nodes]):
            graph.origin = node.origin
            made[node] = self._copy(node, tuple(made[arg] for arg in node.args))
            if made[node].op != "const":
                made[node].label = made[node].label or node.label
            if node is body.guard and (not made[node].extent & COLUMN or not (body.blocks or body.sparse)):
                self._guard = made[node]  # but threads that share a block, or a sum of repeats, must stay together
        graph.origin = None
        writes = {
            operand: self._only_where([made[each] for each in body.conditions.get(operand, ())], operand, made[node])
            for operand, node in body.writes.items()
        }
        for operand, (kind, node) in body.sums.items():
            self._sum(operand, kind, Value(graph, graph.vector(made[node])))
        for operand, node in writes.items():
            self._write(operand, node)
        return self._finish([made[node] for node in body.kept])

    def _find_tile(self) -> None:
        rest = leaf(self._graph, "tile", "int64")
        for loop, name in [(COLUMN, "column"), (ROW, "row")][: 1 + self._has_rows]:
            is_last = not self._has_rows or (loop == ROW and self._outside == 1)
            tile = rest if is_last else rest.rem(self._field(f"{name}_tiles")).named(f"{name}_tile")
            rest //= self._field(f"{name}_tiles")
            listed = loop == ROW and self._body.sparse
            total = self._index("row_count", tile.like(0)) if listed else self._field(f"{name}s")
            first = (tile * self._field(f"tile_{name}s")).named(f"first_{name}")
            end = smaller(first + self._field(f"tile_{name}s"), total).named(f"end_{name}")
            self._tiles[name], self._bounds[loop], self._totals[loop] = tile, (first.node, end.node), total
        if self._has_rows:
            self._outer = self._unravel(rest, range(self._outside - 1))

    def _unravel(self, index: Value, dimensions: range) -> list[Value]:
        coordinates = []
        for d in reversed(dimensions):
            coordinates.append(index.rem(self._field(("length", d))) if d != dimensions[0] else index)
            index //= self._field(("length", d))
        return coordinates[::-1]

    def _copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        graph = self._graph
        if node.op == "read":
            return self._read(*node.attr)
        if node.op == "select" and self._holds(args[0]):
            return args[1]
        if node.op == "position":
            return self._position(node.attr).node
        if node.op in ("and", "shr") and (bits := self._bits_of_index(node)) is not None:
            return bits.node
        if node.op == "fold":
            starts = (self._index("starts", at) for at in (self._row, self._row + 1))
            self._bounds[REPEAT] = next(starts).named("first_repeat").node, next(starts).named("end_repeat").node
            return graph.add("fold", (graph.vector(args[0]),), node.dtype, None, ROW | COLUMN | LANES)
        return self._active.node if node.op == "active" else graph.add(node.op, args, node.dtype, node.attr)

    def _holds(self, condition: Node) -> bool:
        """Whether nothing runs where it is false."""
        return condition is self._guard and not condition.extent & COLUMN

    def _only_where(self, conditions: list[Node], operand: Operand, new: Node) -> Node:
        """What to write so that the operand keeps its bits where any of the conditions fails."""
        tests = [Value(self._graph, node) for node in conditions if not self._holds(node)]
        if not tests:
            return new
        on = functools.reduce(operator.and_, tests)
        if operand.per == BLOCK and on.node.extent & LANES:  # it is alike in all of a block's active lanes
            on = select(on & self._active, constant(self._graph, 1, "uint32"), 0).block_max().ne(0)
        wide = operand.dtype if np.dtype(operand.dtype).itemsize >= 4 else "uint32"
        values = (Value(self._graph, node).to(wide) for node in (new, self._read(operand)))
        return select(on, *values).to(operand.dtype).node

    def _field(self, key: object) -> Value:
        return leaf(self._graph, "field", "int64", key)

    def _index(self, part: str, at: Value) -> Value:
        """A word of the sparse rows' index."""
        return at.apply("load", at, attr=Operand(part, None, "int64", STEP, part))

    @property
    def _skips_rows(self) -> bool:
        return self._guard is not None and loop_of(self._guard) == ROW and self._pattern.looks_ahead

    def _row_of(self, operand: Operand, ahead: int = 0) -> Value:
        row = self._row
        if ahead:
            row = leaf(self._graph, "row_ahead", "int64", extent=ROW) if self._skips_rows else row + ahead
        if self._body.sparse and operand.role == "grad":
            repeat = leaf(self._graph, "repeat", "int64", extent=ROW | COLUMN | REPEAT)
            return self._index("order", self._index("starts", row) if ahead else repeat)
        if self._body.sparse and operand.role in _WHOLE_TABLE:
            return self._index("rows", row).named("row_ahead" if ahead else "listed_row")
        return row

    def _start(self, operand: Operand, ahead: int = 0) -> Value | None:
        """The operand's offset at column 0 of this row, or None for zero."""
        i = self._body.operands.index(operand)
        steps, terms = self._pattern.steps[i], []
        if operand in self._body.sums:
            summed = [name for name, step in zip(("column", "row"), steps[::-1], strict=False) if step == 0]
            terms += [self._tiles[name] * self._field((f"{name}_part", i)) for name in summed if name in self._tiles]
        if self._has_rows:
            coordinates = enumerate([*self._outer, self._row_of(operand, ahead)])
            first = self._pattern.alike[i] if self._pattern.alike else i
            terms += [at * self._field(("stride", first, d)) for d, at in coordinates if steps[d] != 0]
        return sum(terms[1:], terms[0]) if terms else None

    def _locate(self, operand: Operand, ahead: int = 0) -> tuple[str, Value]:
        """How the operand is reached from a vector of columns, which is a key of `_ACCESSES`, and where."""
        if operand.per == 1:
            return self._locate_values(operand, ahead)
        access, offset = self._locate_values(operand, ahead)
        if access == "run" and self._pattern.whole_blocks:
            return "packed" if operand.per == 2 else "blocks" if self._graph.blocks else "one", offset // operand.per
        return "each", self._each_value(operand) // operand.per

    def _each_value(self, operand: Operand) -> Value:
        access, offset = self._locate_values(operand)
        return offset if access == "each" else offset + self._iota("int64") * int(access == "run")

    def _locate_values(self, operand: Operand, ahead: int = 0) -> tuple[str, Value]:
        """As if each value had an element to itself. The buffers of one slot then lie alike."""
        if operand.buffer and operand.blockwise:
            operand = next(first for first in self._body.blocks if first.name == operand.name)
        i, in_order = self._body.operands.index(operand), self._pattern.in_order
        steps, start = self._pattern.steps[i], self._start(operand, ahead)
        if not any(step != 0 for step in steps[self._outside :]):
            return "one", self._column.like(0) if start is None else start
        if steps[-1] == 1 if in_order is None else i in in_order:
            access, offset = "run", self._column
        else:
            inner = range(self._outside, self._rank)
            coordinates = zip(inner, self._unravel(self._column + self._iota("int64"), inner), strict=True)
            terms = [at * self._field(("stride", i, d)) for d, at in coordinates if steps[d] != 0]
            access, offset = "each", sum(terms[1:], terms[0])
        return access, offset if start is None else start + offset

    def _iota(self, dtype: str) -> Value:
        return leaf(self._graph, "iota", dtype, extent=LANES)

    def _position(self, half: int) -> Value:
        access, offset = self._locate(POSITION)
        index = offset + self._field(("first_index", 0))
        if access == "run" and not half:
            return index.to("uint32") + self._iota("uint32")
        if access == "run":
            index = self._starts(index) if self._pattern.aligned > 1 else index + self._iota("int64")
        return (index >> 32 if half else index).to("uint32")

    def _starts(self, index: Value) -> Value:
        """The index at which each aligned part of a vector starts."""
        steps = range(0, self._pattern.lanes, self._pattern.aligned)
        return Value(self._graph, self._graph.parts([(index + step if step else index).node for step in steps]))

    def _bits_of_index(self, node: Node) -> Value | None:
        """A mask or a shift of the index, if it can be made of a constant vector and a scalar for each aligned part."""
        (index, by), aligned = node.args, self._pattern.aligned
        if (index.op, index.attr, by.op) != ("position", 0, "const") or aligned == 1:
            return None
        access, offset = self._locate(POSITION)
        if access != "run":
            return None
        starts = self._starts((offset + self._field(("first_index", 0))).to("uint32"))
        if node.op == "shr":
            return starts >> by.attr if 1 << by.attr >= aligned else None
        if by.attr < aligned:
            return self._iota("uint32") & by.attr
        if by.attr % aligned == aligned - 1:  # a product with this sum is then a scalar's, plus a constant
            return (starts & by.attr) + (self._iota("uint32") & aligned - 1)
        return None if by.attr % aligned else starts & by.attr

    def _read(self, operand: Operand, past: int = 0) -> Node:
        access, offset = self._locate(operand)
        if past:
            offset = offset.like(past)
        if access in ("run", "packed"):
            for ahead in self._needed_soon(operand, offset):
                self._effect("prefetch", operand, ahead.node)
        op, _, width = _ACCESSES[access]
        extent = offset.node.extent | (width and COLUMN | width)
        loaded = Value(self._graph, self._graph.add(op, (offset.node,), operand.dtype, operand, extent))
        if operand.per == 2 and access == "each":
            loaded = ((loaded.to("uint32") >> ((self._each_value(operand) & 1) << 2).to("uint32")) & 15).to("uint8")
        return loaded.node

    def _needed_soon(self, operand: Operand, offset: Value) -> list[Value]:
        """An offset in each cache line of a later vector."""
        itemsize, length = np.dtype(operand.dtype).itemsize, self._pattern.lanes // operand.per
        if self._body.sparse:
            by_rows = varies(operand.extent, 0) and operand.role in (*_WHOLE_TABLE, "grad")
        else:
            by_rows = self._skips_rows and operand.extent == ELEMENT
        last = []
        if by_rows:
            later = self._locate(operand, AHEAD)[1]
            if operand.per == 1 and (start := self._start(operand, AHEAD)) is not None:  # a row may end in another line
                last.append(start + (Value(self._graph, self._bounds[COLUMN][1]) - 1))
        elif not self._body.sparse and operand.extent == ELEMENT:
            later = (offset + AHEAD_BYTES // itemsize).named("ahead")
        else:
            return []
        return [later + lane if lane else later for lane in range(0, length, CACHE_LINE // itemsize)] + last

    def _write(self, operand: Operand, value: Node) -> None:
        access, offset = self._locate(operand)
        _, op, width = _ACCESSES[access]
        self._effect(op, operand, offset.node, self._graph.vector(value, width))

    def _effect(self, op: str, operand: Operand, *args: Node) -> None:
        self._effects.append(self._graph.add(op, args, operand.dtype, operand))

    def _sum(self, operand: Operand, kind: str, value: Value) -> None:
        access, offset = self._locate(operand)
        if access != "one":  # one result a column, kept in memory from row to row
            self._write(operand, value.apply(kind, Value(self._graph, self._read(operand)), value).node)
            return
        masked = select(self._active, value, constant(self._graph, IDENTITY[kind], value.dtype))
        place = ROW if offset.node.extent & ROW else TILE
        self._effects.append(self._graph.add("reduce", (offset.node, masked.node), value.dtype, (operand, kind), place))

    def _finish(self, kept: list[Node]) -> Looped:
        """Number the streams and fields that are really used."""
        body = self._body
        horizon = None
        if self._guard and loop_of(self._guard) == ROW:
            end = Value(self._graph, self._bounds[ROW][1])
            horizon = (smaller(end + HORIZON, self._totals[ROW]) if self._skips_rows else end).named("horizon").node
        kept = [*kept, *filter(None, [self._guard, horizon])]
        nodes = live([*self._effects, *kept, *(bound for bounds in self._bounds.values() for bound in bounds)])
        streams: dict[Operand, int] = {}
        fields: dict[object, int] = {}
        for node in nodes:
            if node.op == "field":
                node.label = self._field_name(node.attr)
                node.attr = fields.setdefault(node.attr, len(fields))
            elif node.op == "reduce":
                node.attr = streams.setdefault(node.attr[0], len(streams)), node.attr[1]
            elif isinstance(node.attr, Operand):
                node.attr = streams.setdefault(node.attr, len(streams))
        is_pass = body.extent == ELEMENT and not any(operand.role in ("source", "result") for operand in streams)
        kernel = Kernel(
            name=body.name,
            notes=(*body.notes, "layout: " + ("one flat run" if self._rank == 1 else f"{self._rank} dimensions")),
            streams=tuple(Stream(o.label, o.dtype, o in body.writes or o in body.sums) for o in streams),
            fields=tuple(map(self._field_name, fields)),
            lanes=self._pattern.lanes,
            team=self._pattern.team,
            rows=self._bounds.get(ROW),
            columns=self._bounds[COLUMN],
            repeats=self._bounds.get(REPEAT),
            nodes=tuple(nodes),
            bytes_per_element=body.bytes_per_value if is_pass else 0.0,
            guard=self._guard,
            horizon=horizon,
            tail=self._pattern.tail,
        )
        return Looped(kernel, tuple(streams), tuple(fields))

    def _field_name(self, key: Any) -> str:
        if isinstance(key, str):
            return key
        if key[0] in ("stride", "row_part", "column_part"):
            return "_".join([self._body.operands[key[1]].label, key[0], *map(str, key[2:])])
        return f"length_{key[1]}" if key[0] == "length" else str(key[0])
