"""Writes the LLVM IR of a kernel's arithmetic: names and types, primitives, and moves between lanes.

Names that come from the user never hold a dot, and the names that we add do, so the two cannot clash.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from ..compiler.kernel import BLOCKS, Kernel, is_vector
from ..formats import BLOCK
from ..language.graph import Node
from ..language.primitives import PRIMITIVES, spelled
from .llvm_lanes import COPIES, Order, moves, order_for, resize, resize_in_pairs, shifted_constant, shuffle, vector
from .llvm_types import bits_of, conversion, literal, scalar_type
from .render import Names

_COUNTERS = ("tile", "row", "row_ahead", "column", "active")  # the templates define these
_SHUFFLED_LANES = 128  # eight registers of AVX-512, whose shuffles take any lanes from two
_HALVES = (("uint32", "uint16"), ("uint16", "uint8"))
_INTRINSIC_CALL = re.compile(r"call (?:nsz )?(.+?) (@llvm\.[\w.]+)\((.*)\)")
_LEADING_TYPE = re.compile(r"<\d+ x \w+>|\w+")


class ValueWriter:
    """Gives each node that touches no memory its instructions, and the text by which others use it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.names = Names(_COUNTERS)
        self.operands: dict[Node, str] = {}
        self.declarations: set[str] = set()
        self.repeat = ""
        self.order = order_for(kernel)

    def _instructions(self, node: Node) -> Iterator[str]:
        if (inline := self._inline(node)) is not None:
            self.operands[node] = inline
        elif node.op == "splat":
            yield from self._splat(node)
        elif node.op == "parts":
            yield from self._parts(node)
        elif node.op == "block_max":
            yield from self._block_max(node)
        elif is_vector(node) and (resized := self._resized(node)):
            yield from resized
        elif self._shifts_a_byte(node):
            constant, counts = node.args[0].args[0].attr, self.operands[node.args[1]]
            yield from shifted_constant(self._name(node, node.op), node.op, constant, counts)
        elif node.op != "reduce":
            yield from self._primitive(node)

    def _inline(self, node: Node) -> str | None:
        """The text of a node that takes no instruction."""
        if node.op in _COUNTERS:
            return f"%{node.op}"
        if node.op == "repeat":
            return self.repeat
        if node.op == "iota":
            return vector(scalar_type(node.dtype), (literal(column, node.dtype) for column in self._columns(node)))
        if node.op == "const":
            return literal(node.attr, node.dtype)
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
            conversion=node.op == "convert" and conversion(operand.dtype, node.dtype),
        )

    def _resized(self, node: Node) -> Iterator[str] | None:
        """Takes one half of each lane, or makes it the upper half of a wider lane, if that is what `node` does."""

        def is_by_half(shift: Node, op: str) -> bool:
            bits = bits_of(shift.dtype)
            return shift.op == op and self.operands[shift.args[1]] == f"splat (i{bits} {bits // 2})"

        source, in_pairs = node.args[0], self.order is not Order.PLAIN
        if not in_pairs and self.kernel.lanes < _SHUFFLED_LANES:
            return None
        if node.op == "convert" and (source.dtype, node.dtype) in _HALVES:
            source, upper = (source.args[0], True) if is_by_half(source, "shr") else (source, False)
        elif is_by_half(node, "shl") and source.op == "convert" and (node.dtype, source.args[0].dtype) in _HALVES:
            source, upper = source.args[0], True
        elif in_pairs and node.op == "convert" and {node.dtype, source.dtype} < {"uint8", "uint16", "uint32"}:
            upper = False
        else:
            return None
        name, lanes = self._name(node, "resized"), self.kernel.lanes
        bits = bits_of(source.dtype), bits_of(node.dtype)
        if in_pairs:
            return resize_in_pairs(name, self.operands[source], self.order, lanes, *bits, upper)
        return resize(name, self._typed(source), range(lanes), *bits, upper)

    def _shifts_a_byte(self, node: Node) -> bool:
        """Whether it shifts a small constant by each block's own 16-bit count, in AVX2's registers."""
        if not (self.order is Order.HALVES and node.op in ("shl", "shr") and node.extent & BLOCKS):
            return False
        source = node.args[0].args[0] if node.args[0].op == "splat" else node.args[0]
        return node.dtype == "uint16" and source.op == "const" and source.attr < 256

    def _columns(self, node: Node) -> list[int]:
        """The column in each lane of a vector. A vector of blocks has the lanes of each block's first columns."""
        compared = node  # a condition lies as the values that it compares
        while compared.dtype == "bool" and compared.op in PRIMITIVES:
            compared = next((arg for arg in compared.args if arg.op != "splat"), compared.args[0])
        bits, lanes = bits_of(compared.dtype), self.kernel.lanes
        if is_vector(node):
            return self.order.columns(bits, lanes)
        return [column for column in self.order.columns(max(bits, 16), lanes) if column % BLOCK < COPIES]

    def _reordered(self, node: Node, columns: Sequence[int], lines: list[str]) -> str:
        """The node, with those columns in its lanes. Adds what that takes to `lines`."""
        if not self._width(node) or list(columns) == self._columns(node):
            return self.operands[node]
        name = f"%{self.names.fresh('reordered')}"
        lines.append(shuffle(name, self._typed(node), moves(self._columns(node), columns)))
        return name

    def _splat(self, node: Node) -> Iterator[str]:
        (narrow,), width = node.args, self._width(node)
        name = self.operands[node] = f"{self.operands[narrow]}.{'lanes' if is_vector(node) else 'blocks'}"
        if self._width(narrow):
            copies = [column - column % BLOCK + column % COPIES for column in self._columns(node)]
            yield shuffle(name, self._typed(narrow), moves(self._columns(narrow), copies))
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
        """Each level pairs the halves of every block, which then share registers, down to `COPIES` lanes a block."""
        name, value, element = self._name(node, node.op), self._typed(node.args[0]), scalar_type(node.dtype)
        columns = self._columns(node.args[0])
        for half in (BLOCK >> level for level in range(1, BLOCK.bit_length())):
            kept = [column for column in columns if column % BLOCK < max(half, COPIES)]
            kind, level = f"<{len(kept)} x {element}>", name if half == 1 and self._width(node) else f"{name}.{half}"
            sides = f"{name}.own{half}", f"{name}.other{half}"
            yield shuffle(sides[0], value, moves(columns, kept))
            yield shuffle(sides[1], value, moves(columns, [column ^ half for column in kept]))
            yield f"{level} = " + spelled(PRIMITIVES[node.op].llvm, node.dtype).format(
                *sides, t=kind, n=f"v{len(kept)}{element}"
            )
            value, columns = f"{kind} {level}", kept
        if not self._width(node):
            yield f"{name} = extractelement {value}, i32 0"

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
        if is_vector(node):
            return self.kernel.lanes
        return self.kernel.lanes // BLOCK * COPIES if node.extent & BLOCKS else 0

    def _type(self, node: Node) -> str:
        return f"<{self._width(node)} x {scalar_type(node.dtype)}>" if self._width(node) else scalar_type(node.dtype)

    def _typed(self, node: Node) -> str:
        return f"{self._type(node)} {self.operands[node]}"

    def _suffix(self, node: Node) -> str:
        scalar = node.dtype.replace("float", "f") if node.dtype.startswith("float") else scalar_type(node.dtype)
        return f"v{self._width(node)}{scalar}" if self._width(node) else scalar
