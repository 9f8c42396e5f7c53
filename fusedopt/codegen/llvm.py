"""Renders a kernel as LLVM IR. This spells each node; the templates lay out the loops.

Names that come from the user never hold a dot, and the names that we add do, so the two cannot clash.
"""

import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.kernel import (
    BLOCKS,
    COLUMN,
    HORIZON,
    IDENTITY,
    MOST_GUARDED_ROWS,
    REPEAT,
    ROW,
    TILE,
    Kernel,
    is_vector,
    loop_of,
)
from ..compiler.layout import AHEAD
from ..formats import BLOCK
from ..language.graph import Node, live
from ..language.primitives import PRIMITIVES, spelled
from .llvm_guards import Guard, flag_of, leave_unless
from .llvm_lanes import (
    in_halves,
    join_pairs,
    moves,
    pack,
    resize,
    resize_in_halves,
    shuffle,
    split_pairs,
    unpack,
    vector,
)
from .render import Names, comment, template, with_source_lines

KERNEL_TEMPLATES = tuple(
    f"llvm/{name}.ll.j2" for name in ("kernel", "tile", "rows", "columns", "runs", "jobs", "search")
)

_COUNTERS = ("tile", "row", "row_ahead", "column", "active")  # the templates define these
_COPIES = 4  # of a block's value, to fill 128 bits: CPUs shuffle those as one
_SHUFFLED_LANES = 128  # eight registers of AVX-512, whose shuffles take any lanes from two
_LANES_IN_HALVES = 64  # eight registers of AVX2, whose shuffles are quick only within each half
_HALVES = (("uint32", "uint16"), ("uint16", "uint8"))
_MASKED = {"load_run": "load", "store_run": "store", "gather": "gather", "scatter": "scatter"}
_MASKED |= {"load_packed": "load", "store_packed": "store"}
_INTRINSIC_CALL = re.compile(r"call (.+?) (@llvm\.[\w.]+)\((.*)\)")
_LEADING_TYPE = re.compile(r"<\d+ x \w+>|\w+")


@dataclass(frozen=True)
class _Fold:
    name: str
    type: str
    counter: str
    start: str
    stop: str
    lines: list["str | _Fold"]
    term: str


@dataclass(frozen=True)
class Reduction:
    name: str
    type: str
    identity: str
    finish: list[str]


def render(kernel: Kernel, annotated: bool) -> str:
    """The IR of `void @kernel(ptr jobs, i64 job count, i64 first tile, i64 end tile)`.

    Without annotations it holds nothing that the machine code does not depend on, apart from names.
    """
    return Writer(kernel, annotated).render()


class Writer:
    """Gives each node its instructions, and the text by which others use it. As it stands, it writes for a CPU."""

    folder = "llvm"  # of the templates for the loop over columns and the table of jobs
    attributes = "nounwind"  # of the function that runs a tile

    def __init__(self, kernel: Kernel, annotated: bool) -> None:
        self.kernel = kernel
        self.annotated = annotated
        self.names = Names(_COUNTERS)
        stream_names = Names()
        self.streams = [f"%{stream_names.fresh(stream.label)}.ptr" for stream in kernel.streams]
        self.operands: dict[Node, str] = {}
        self.declarations: set[str] = set()
        self.runs: set[tuple[str, str]] = set()  # the suffix and element type of each that is moved without a mask
        self.repeat = ""
        self.paired = _is_paired(kernel)
        self.in_halves = kernel.lanes == _LANES_IN_HALVES and _is_in_blocks(kernel)
        self._blocks = [0, 2, 1, 3] if self.in_halves else list(range(kernel.lanes // BLOCK))  # in a vector of blocks

    def render(self) -> str:
        return template(KERNEL_TEMPLATES[0]).render(self.variables())

    def variables(self) -> dict[str, object]:
        """What the templates lay out."""
        kernel = self.kernel
        pointers = [line for word, stream in enumerate(self.streams, 1) for line in self._pointer(stream, word)]
        tile, row, column = (self.lines(kernel.within(loop)) for loop in (TILE, ROW, COLUMN))
        reductions: dict[int, list[Reduction]] = {TILE: [], ROW: []}
        for node in kernel.nodes:
            if node.op == "reduce":
                reduction, accumulate = self.reduction(node)
                reductions[node.extent & ROW].append(reduction)
                column += accumulate
        return {
            "kernel": kernel,
            "annotated": self.annotated,
            "comment": comment,
            "folder": self.folder,
            "attributes": self.attributes,
            "streams": self.streams,
            "paired": self.paired,
            "tile": [*pointers, *tile],
            "row": row,
            "guard": type(self)(kernel, self.annotated).guard(self.declarations),
            "most_rows": MOST_GUARDED_ROWS + HORIZON,
            "ahead": AHEAD,
            "horizon": kernel.horizon and self.operands[kernel.horizon],
            "tail_lanes": vector("i1", (_literal(lane < kernel.tail, "bool") for lane in range(kernel.lanes))),
            "runs": sorted(self.runs),
            "column": column,
            "rows": kernel.rows and [self.operands[node] for node in kernel.rows],
            "columns": [self.operands[node] for node in kernel.columns],
            "captured": self.captured() + [f"ptr {own.name}" for own in reductions[TILE] + reductions[ROW]],
            "tile_reductions": reductions[TILE],
            "row_reductions": reductions[ROW],
            "lane_numbers": vector("i32", range(kernel.lanes)),
            "declarations": self.declarations,
        }

    def lines(self, nodes: Iterable[Node]) -> list[str | _Fold]:
        lines: list[str | _Fold] = []
        pending = None
        for source, node in with_source_lines(nodes) if self.annotated else ((None, node) for node in nodes):
            pending = source or pending
            instructions = [self._fold(node)] if node.op == "fold" else self._declared(self._instructions(node))
            if pending and instructions:
                lines += ["", f"; {pending}"]
                pending = None
            lines += instructions
            if node is self.kernel.guard and loop_of(node) == COLUMN:
                lines += self._declared(leave_unless(self.operands[node], self._width(node)))
        return lines

    def guard(self, declarations: set[str]) -> Guard | None:
        """The function that tests a tile or a row. It has names of its own, so it takes a writer of its own."""
        node, self.declarations = self.kernel.guard, declarations
        if node is None or loop_of(node) == COLUMN:
            return None
        nodes = live([node])
        read = sorted({each.attr for each in nodes if each.op == "load"})
        pointers = [line for stream in read for line in self._pointer(self.streams[stream], stream + 1)]
        lines, flag = [*pointers, *self.lines(nodes)], flag_of(node)
        return Guard(loop_of(node) == ROW, lines, self.operands[node], f"{self.operands[flag]}.at" if flag else None)

    def captured(self) -> list[str]:
        """What the column's nodes use from the loops around them, as arguments."""
        inner = [node for node in self.kernel.nodes if node.op != "reduce" and loop_of(node) in (COLUMN, REPEAT)]
        used = {arg for node in inner for arg in node.args} | set(self.kernel.repeats or ())
        used |= {node.args[1] for node in self.kernel.nodes if node.op == "reduce"}
        outer = [node for node in self.kernel.nodes if node in used and loop_of(node) in (TILE, ROW)]
        touched = {node.attr for node in inner if node.op in (*_MASKED, "load", "store", "prefetch")}
        pointers = [f"ptr {self.streams[stream]}" for stream in sorted(touched)]
        return pointers + [self._typed(node) for node in outer if self.operands[node].startswith("%")]

    def reduction(self, node: Node) -> tuple[Reduction, list[str]]:
        """Each lane keeps its own total. At the end, halves of the vector are combined until one lane is left."""
        (offset, terms), (stream, op) = node.args, node.attr
        name = f"%{self.names.fresh(node.label or self.kernel.streams[stream].label)}.totals"
        kind, element = self._type(terms), scalar_type(terms.dtype)

        def combine(a: str, b: str) -> str:
            return spelled(PRIMITIVES[op].llvm, terms.dtype).format(a, b, t=kind, n=self._suffix(terms))

        accumulate = [""]
        in_order = self._reordered(terms, range(self.kernel.lanes), accumulate)
        accumulate += [
            f"{name}.old = load {kind}, ptr {name}",
            f"{name}.new = {combine(f'{name}.old', in_order)}",
            f"store {kind} {name}.new, ptr {name}",
        ]
        width = self.kernel.lanes
        finish = [f"{name}.{width} = load {kind}, ptr {name}"]
        while half := width // 2:
            finish += [
                shuffle(f"{name}.other{half}", f"{kind} {name}.{width}", [i ^ half for i in range(self.kernel.lanes)]),
                f"{name}.{half} = {combine(f'{name}.{width}', f'{name}.other{half}')}",
            ]
            width = half
        stored = self.kernel.streams[stream].dtype
        finish.append(f"{name}.{'all' if stored == terms.dtype else 'narrow'} = extractelement {kind} {name}.1, i32 0")
        finish += [f"{name}.all = fpext {element} {name}.narrow to {scalar_type(stored)}"] * (stored != terms.dtype)
        finish += [
            f"{name}.at = getelementptr {scalar_type(stored)}, ptr {self.streams[stream]}, {self._typed(offset)}",
            *self._declared(self._store_total(name, op, stored)),
        ]
        identity = f"splat ({element} {_literal(IDENTITY[op], terms.dtype)})"
        return Reduction(name, kind, identity, finish), self._declared(accumulate)

    def _store_total(self, name: str, op: str, dtype: str) -> Iterator[str]:
        yield f"store {scalar_type(dtype)} {name}.all, ptr {name}.at, align 1"

    def _pointer(self, stream: str, word: int) -> Iterator[str]:
        yield f"{stream}.at = getelementptr i64, ptr %job.words, i64 {word}"
        yield f"{stream} = load ptr, ptr {stream}.at"

    def _fold(self, node: Node) -> _Fold:
        """The whole loop over repeats, its stores too: a kernel has only one fold."""
        assert self.kernel.repeats is not None
        self.repeat = f"%{self.names.fresh('repeat')}"
        lines = self.lines(self.kernel.within(REPEAT))
        start, stop = (self.operands[bound] for bound in self.kernel.repeats)
        name = self._name(node, "sum")
        return _Fold(name[1:], self._type(node), self.repeat, start, stop, lines, self.operands[node.args[0]])

    def _instructions(self, node: Node) -> Iterator[str]:
        if (inline := self._inline(node)) is not None:
            self.operands[node] = inline
        elif node.op == "field":
            name = self._name(node, self.kernel.fields[node.attr])
            yield f"{name}.at = getelementptr i64, ptr %job.words, i64 {1 + len(self.streams) + node.attr}"
            yield f"{name} = load i64, ptr {name}.at"
        elif node.op == "splat":
            yield from self._splat(node)
        elif node.op == "parts":
            yield from self._parts(node)
        elif node.op == "block_max":
            yield from self._block_max(node)
        elif is_vector(node) and (resized := self._resized(node)):
            yield from resized
        elif node.op in PRIMITIVES:
            yield from self._primitive(node)
        elif node.op != "reduce":
            yield from self._access(node)

    def _resized(self, node: Node) -> Iterator[str] | None:
        """Takes one half of each lane, or makes it the upper half of a wider lane, if that is what `node` does."""

        def is_by_half(shift: Node, op: str) -> bool:
            bits = _bits(shift.dtype)
            return shift.op == op and self.operands[shift.args[1]] == f"splat (i{bits} {bits // 2})"

        source = node.args[0] if node.args else node
        if not self.in_halves and self.kernel.lanes < _SHUFFLED_LANES:
            return None
        if node.op == "convert" and (source.dtype, node.dtype) in _HALVES:
            source, upper = (source.args[0], True) if is_by_half(source, "shr") else (source, False)
        elif is_by_half(node, "shl") and source.op == "convert" and (node.dtype, source.args[0].dtype) in _HALVES:
            source, upper = source.args[0], True
        elif self.in_halves and node.op == "convert" and {node.dtype, source.dtype} < {"uint8", "uint16", "uint32"}:
            upper = False
        else:
            return None
        name, lanes, bits = self._name(node, "resized"), self.kernel.lanes, (_bits(source.dtype), _bits(node.dtype))
        if self.in_halves:
            return resize_in_halves(name, self.operands[source], lanes, *bits, upper)
        return resize(name, self._typed(source), range(lanes), *bits, upper)

    def _columns(self, node: Node) -> list[int]:
        """The column in each lane of a vector. A condition lies as the values that it compares."""
        if not self.in_halves:
            return list(range(self.kernel.lanes))
        while node.dtype == "bool" and node.op in PRIMITIVES:
            node = next((arg for arg in node.args if arg.op != "splat"), node.args[0])
        return in_halves(_bits(node.dtype), self.kernel.lanes)

    def _reordered(self, node: Node, columns: Sequence[int], lines: list[str]) -> str:
        """The node, with those columns in its lanes. Adds what that takes to `lines`."""
        if not is_vector(node) or list(columns) == self._columns(node):
            return self.operands[node]
        name = f"%{self.names.fresh('reordered')}"
        lines.append(shuffle(name, self._typed(node), moves(self._columns(node), columns)))
        return name

    def _splat(self, node: Node) -> Iterator[str]:
        (narrow,), width = node.args, self._width(node)
        name = self.operands[node] = f"{self.operands[narrow]}.{'lanes' if is_vector(node) else 'blocks'}"
        if self._width(narrow):
            blocks = [self._blocks.index(column // BLOCK) for column in self._columns(node)]
            yield shuffle(name, self._typed(narrow), [block * _COPIES + i % _COPIES for i, block in enumerate(blocks)])
        else:
            kind = self._type(node)
            yield f"{name}.0 = insertelement {kind} poison, {self._typed(narrow)}, i32 0"
            yield f"{name} = shufflevector {kind} {name}.0, {kind} poison, <{width} x i32> zeroinitializer"

    def _parts(self, node: Node) -> Iterator[str]:
        name, count, last = self._name(node, node.op), len(node.args), "poison"
        kind = f"<{count} x {scalar_type(node.dtype)}>"
        for i, part in enumerate(node.args):
            yield f"{name}.{i} = insertelement {kind} {last}, {self._typed(part)}, i32 {i}"
            last = f"{name}.{i}"
        yield shuffle(name, f"{kind} {last}", [column * count // self.kernel.lanes for column in self._columns(node)])

    def _block_max(self, node: Node) -> Iterator[str]:
        """Each level pairs the halves of every block, which then share registers, down to `_COPIES` lanes a block."""
        name, value, element = self._name(node, node.op), self._typed(node.args[0]), scalar_type(node.dtype)
        blocks = [column // BLOCK for column in self._columns(node.args[0])]  # by lane
        for half in (BLOCK >> level for level in range(1, BLOCK.bit_length())):
            kept = max(half, _COPIES)
            order = self._blocks if kept == _COPIES else sorted(self._blocks)
            lanes = [[lane for lane, own in enumerate(blocks) if own == block] for block in order]
            own, other = ([each[i ^ flip] for each in lanes for i in range(kept)] for flip in (0, half))
            kind, level = f"<{len(own)} x {element}>", name if half == 1 and self._width(node) else f"{name}.{half}"
            sides = f"{name}.own{half}", f"{name}.other{half}"
            yield shuffle(sides[0], value, own)
            yield shuffle(sides[1], value, other)
            yield f"{level} = " + spelled(PRIMITIVES[node.op].llvm, node.dtype).format(
                *sides, t=kind, n=f"v{len(own)}{element}"
            )
            value, blocks = f"{kind} {level}", [block for block in order for _ in range(kept)]
        if not self._width(node):
            yield f"{name} = extractelement {value}, i32 0"

    def _inline(self, node: Node) -> str | None:
        """The text of a node that takes no instruction."""
        if node.op in _COUNTERS:
            return f"%{node.op}"
        if node.op == "repeat":
            return self.repeat
        if node.op == "iota":
            lanes = range(self.kernel.lanes)
            order = [*lanes[::2], *lanes[1::2]] if self.paired else self._columns(node)
            return vector(scalar_type(node.dtype), (_literal(lane, node.dtype) for lane in order))
        if node.op == "const":
            return _literal(node.attr, node.dtype)
        if node.op == "splat" and node.args[0].op == "const":
            return f"splat ({self._typed(node.args[0])})"
        return None

    def _primitive(self, node: Node) -> Iterator[str]:
        operand, lines = node.args[-1], list[str]()
        operands = [self._reordered(arg, self._columns(node), lines) for arg in node.args]
        yield from lines
        yield f"{self._name(node, node.op)} = " + spelled(PRIMITIVES[node.op].llvm, operand.dtype).format(
            *operands,
            t=self._type(operand),
            n=self._suffix(operand),
            result=self._type(node),
            condition=self._type(node.args[0]),
            true="splat (i1 true)" if self._width(node) else "true",
            conversion=node.op == "convert" and _conversion(operand.dtype, node.dtype),
        )

    def _access(self, node: Node) -> Iterator[str]:
        stream, (offset, *stored) = self.kernel.streams[node.attr], node.args
        name = self._name(node, stream.label + ("_out" if stored else "_ahead" if node.op == "prefetch" else ""))
        element, lanes = scalar_type(stream.dtype), self.kernel.lanes
        yield f"{name}.at = getelementptr {element}, ptr {self.streams[node.attr]}, {self._typed(offset)}"
        if node.op == "prefetch":
            yield f"call void @llvm.prefetch.p0(ptr {name}.at, i32 0, i32 3, i32 1)"
        elif node.op in ("load", "store"):
            yield from self._one(node, name)
        elif (value := stored[0] if stored else node).extent & BLOCKS:
            blocks = lanes // BLOCK
            kind, suffix = f"<{blocks} x {element}>", f"v{blocks}{element}.p0"
            place = f"ptr {name}.at, i32 1, <{blocks} x i1> {name}.active"
            yield shuffle(f"{name}.active", f"<{lanes} x i1> %active", range(0, lanes, BLOCK))
            if stored:
                yield shuffle(
                    f"{name}.once", self._typed(value), [_COPIES * i for i in moves(self._blocks, range(blocks))]
                )
                yield f"call void @llvm.masked.store.{suffix}({kind} {name}.once, {place})"
            else:
                yield f"{name}.once = call {kind} @llvm.masked.load.{suffix}({place}, {kind} zeroinitializer)"
                yield shuffle(name, f"{kind} {name}.once", [block for block in self._blocks for _ in range(_COPIES)])
        elif node.op.endswith("_packed"):
            yield shuffle(f"{name}.active", f"<{lanes} x i1> %active", range(0, lanes, 2))
            if stored:
                yield from pack(name, self._typed(value), lanes)
                yield self._masked(node, name)
            else:
                yield f"{name}.packed = {self._masked(node)}"
                yield from unpack(name, f"{name}.packed", lanes)
        elif stored and self.paired:
            yield from join_pairs(name, self._typed(value), lanes)
            yield self._masked(node, name)
        elif stored:
            lines: list[str] = []
            lines.append(self._masked(node, self._reordered(value, range(lanes), lines)))
            yield from lines
        elif self._columns(node) != list(range(lanes)):
            yield f"{name}.run = {self._masked(node)}"
            yield shuffle(name, f"{self._type(node)} {name}.run", self._columns(node))
        elif self.paired:
            yield f"{name}.run = {self._masked(node)}"
            yield from split_pairs(name, f"{self._type(value)} {name}.run", lanes)
        else:
            yield f"{name} = {self._masked(node)}"

    def _one(self, node: Node, name: str) -> Iterator[str]:
        """The load or store of a scalar."""
        place = f"ptr {name}.at, align {self._alignment(node)}"
        if node.op == "load":
            yield f"{name} = load {self._type(node)}, {place}"
        else:
            yield f"store {self._typed(node.args[1])}, {place}"

    def _masked(self, node: Node, stored: str | None = None) -> str:
        """The call that loads the active lanes, or stores them."""
        (lanes, element, suffix, mask), at = self._in_memory(node), f"{self.operands[node]}.at"
        address, space = (f"<{lanes} x ptr> {at}", f"v{lanes}p0") if is_vector(node.args[0]) else (f"ptr {at}", "p0")
        function, kind = f"@llvm.masked.{_MASKED[node.op]}.{suffix}.{space}", f"<{lanes} x {element}>"
        place = f"{address}, i32 {self._alignment(node)}, <{lanes} x i1> {mask}"
        if self.kernel.tail and node.op.endswith("_run"):  # plain moves, as masked ones are slow on many CPUs
            self.runs.add((suffix, element))
            function, place = f"@{node.op}.{suffix}", f"ptr {at}, <{lanes} x i1> {mask}"
            return f"call void {function}({kind} {stored}, {place})" if stored else f"call {kind} {function}({place})"
        if stored:
            return f"call void {function}({kind} {stored}, {place})"
        return f"call {kind} {function}({place}, {kind} zeroinitializer)"

    def _in_memory(self, node: Node) -> tuple[int, str, str, str]:
        """Of the elements that a vector's access moves: their number, their type, its suffix and their mask."""
        if node.op.endswith("_packed"):
            return self.kernel.lanes // 2, "i8", f"v{self.kernel.lanes // 2}i8", f"{self.operands[node]}.active"
        value = node.args[1] if len(node.args) > 1 else node
        return self.kernel.lanes, scalar_type(value.dtype), self._suffix(value), "%active"

    def _alignment(self, node: Node) -> int:
        """Users' arrays may lie at any address."""
        return 1

    def _declared(self, instructions: Iterable[str]) -> list[str]:
        """The same instructions, after noting the intrinsics that they call."""
        instructions = list(instructions)
        for call in filter(None, map(_INTRINSIC_CALL.search, instructions)):
            result, function, arguments = call.groups()
            types = [_LEADING_TYPE.findall(argument)[0] for argument in arguments.split(", ") if argument]
            self.declarations.add(f"{result} {function}({', '.join(types)})")
        return instructions

    def _name(self, node: Node, otherwise: str) -> str:
        self.operands[node] = f"%{self.names.fresh(node.label or otherwise)}"
        return self.operands[node]

    def _width(self, node: Node) -> int:
        """0 for a scalar."""
        return (
            self.kernel.lanes
            if is_vector(node)
            else self.kernel.lanes // BLOCK * _COPIES
            if node.extent & BLOCKS
            else 0
        )

    def _type(self, node: Node) -> str:
        return f"<{self._width(node)} x {scalar_type(node.dtype)}>" if self._width(node) else scalar_type(node.dtype)

    def _typed(self, node: Node) -> str:
        return f"{self._type(node)} {self.operands[node]}"

    def _suffix(self, node: Node) -> str:
        scalar = node.dtype.replace("float", "f") if node.dtype.startswith("float") else scalar_type(node.dtype)
        return f"v{self._width(node)}{scalar}" if self._width(node) else scalar


def _is_paired(kernel: Kernel) -> bool:
    """Whether the lanes hold the even columns, then the odd ones.

    A 16-bit value then widens and narrows within its 32-bit word, which takes no shuffle. That pays if all values in
    memory are so narrow, and is right if no lane depends on another.
    """
    by_lane = [node for node in kernel.nodes if node.op in (*_MASKED, "reduce", "block_max", "active")]
    return kernel.lanes >= 32 and all(node.op.endswith("_run") and node.dtype == "uint16" for node in by_lane)


def _is_in_blocks(kernel: Kernel) -> bool:
    """Whether it writes whole blocks, and needs no address for each lane."""
    ops = {node.op for node in kernel.nodes}
    return "block_max" in ops and ops.isdisjoint(("gather", "scatter"))


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * np.dtype(dtype).itemsize


def scalar_type(dtype: str) -> str:
    return {"float16": "half", "float32": "float", "float64": "double"}.get(dtype) or f"i{_bits(dtype)}"


def _literal(number: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if not dtype.startswith("float"):
        return f"u0x{number:X}" if dtype.startswith("u") and number >= 2**12 else str(number)
    if not math.isfinite(number):
        return f"0x{struct.pack('>d', number).hex().upper()}"
    # LLVM reads a decimal as a double, which must then be exact in its type: so 0.1f is 0.10000000149011612.
    digits, e, exponent = repr(float(number)).partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{e}{exponent}"


def _conversion(source: str, result: str) -> str:
    growth = _bits(result) - _bits(source)
    if source.startswith("float"):
        return "fpext" if growth > 0 else "fptrunc"
    signed = source.startswith("int")
    if result.startswith("float"):
        return "sitofp" if signed else "uitofp"
    if growth > 0:
        return "sext" if signed else "zext"
    return "trunc" if growth else "bitcast"
