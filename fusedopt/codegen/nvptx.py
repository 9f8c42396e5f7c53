"""Renders a kernel as LLVM IR for NVIDIA's GPUs: the CPU's writer, with what a block of threads does differently."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..compiler.kernel import COLUMN, Kernel, Target, is_vector, loop_of
from ..formats import BLOCK
from ..formats.floats import INFINITY
from ..language.graph import Node, live
from ..language.primitives import PRIMITIVES, spelled
from .llvm import Reduction, Writer
from .llvm_types import scalar_type
from .nvptx_lanes import all_numbers, extreme, less_product, narrow, widen

TARGET = Target(
    vector_bytes=16,
    team=128,
    converts_half=True,
    turns=4,
    longer_sums=16,
    block_lanes=4,
    long_block_lanes=8,
    narrow_runs=4,
)
ENTRY = "fusedopt_kernel"
WARP = 32

_WIDEST_ACCESS = 16  # bytes
_NARROW = {"uint8": 1, "uint16": 2}  # bytes
_SHUFFLE = "i32 @llvm.nvvm.shfl.sync.bfly.i32(i32, i32, i32, i32)"
_BARRIER = "void @llvm.nvvm.barrier0()"


def render(kernel: Kernel, annotated: bool) -> str:
    """The IR of `void @fusedopt_kernel(ptr jobs, i64 job count, ptr skip)`, for a block of `team` threads a tile."""
    return _Writer(_store_by_store(kernel), annotated).render()


def _store_by_store(kernel: Kernel) -> Kernel:
    """The same kernel, in an order that takes fewer registers if it encodes blocks.

    After all loads comes the work for one store at a time, with the blocks last.
    """
    if kernel.repeats or not _encodes(kernel.nodes):
        return kernel
    column = kernel.within(COLUMN)
    loads = live(node for node in column if node.op.startswith(("load", "gather")))
    stores = [live([node]) for node in column if node.op.startswith(("store", "scatter"))]
    outer = [node for node in kernel.nodes if loop_of(node) != COLUMN]
    order = itertools.chain(outer, loads, *sorted(stores, key=_encodes), column)
    return replace(kernel, nodes=tuple(dict.fromkeys(order)))


def _encodes(nodes: Iterable[Node]) -> bool:
    return any(node.op == "block_max" for node in nodes)


class _Writer(Writer):
    folder = "cuda"
    attributes = "alwaysinline convergent nounwind"

    def __init__(self, kernel: Kernel, annotated: bool) -> None:
        super().__init__(kernel, annotated)
        self.declarations |= {f"i32 @llvm.nvvm.read.ptx.sreg.{register}.x()" for register in ("tid", "ctaid")}
        self._helpers: set[tuple[str, tuple[object, ...]]] = set()
        # For each stream, the tile's integers that must be multiples for its runs to be aligned, and of what.
        self._multiples: dict[str, dict[str, int]] = {}
        self._shares_blocks = _encodes(kernel.nodes)

    def variables(self) -> dict[str, object]:
        variables = super().variables()
        assert isinstance(variables["tile"], list)
        variables["tile"] += self._test_alignment()
        # Threads that exchange values must all get there, so a warp of them leaves the whole vectors together.
        return variables | {"entry": ENTRY, "needed": self._helpers, "together": WARP if self._shares_blocks else 1}

    def captured(self) -> list[str]:
        return [*super().captured(), *(f"i1 {stream}.aligned" for stream in self._multiples)]

    def _helper(self, macro: str, suffix: str, *arguments: object) -> str:
        """The name of a function that a macro of the templates defines."""
        name = f"{macro}.{suffix}"
        self._helpers.add((macro, (name, *arguments)))
        return name

    def _pointer(self, stream: str, word: int) -> Iterator[str]:
        yield f"{stream}.at = getelementptr i64, ptr %job.words, i64 {word}"
        yield f"{stream}.global = load ptr addrspace(1), ptr {stream}.at"
        yield f"{stream} = addrspacecast ptr addrspace(1) {stream}.global to ptr"
        yield f"{stream}.address = ptrtoint ptr addrspace(1) {stream}.global to i64"

    def _alignment(self, node: Node) -> int:
        return np.dtype(self.kernel.streams[node.attr].dtype).itemsize

    def _access(self, node: Node) -> Iterator[str]:
        if node.op != "prefetch":
            yield from super()._access(node)

    def _one(self, node: Node, name: str) -> Iterator[str]:
        if loop_of(node) != COLUMN:
            if node.op == "store":  # every thread stores the same value, once all have read the old one
                yield "call void @llvm.nvvm.barrier0()"
            yield from super()._one(node, name)
            return
        # A value for a block of columns. A thread that is past their end is only here to exchange values.
        element = scalar_type(self.kernel.streams[node.attr].dtype)
        yield f"{name}.wanted = extractelement <{self.kernel.lanes} x i1> %active, i32 0"
        function, place = self._helper(f"{node.op}_if", element, element), f"ptr {name}.at, i1 {name}.wanted"
        if node.op == "load":
            yield f"{name} = call {element} @{function}({place})"
        else:
            yield from ["call void @llvm.nvvm.bar.warp.sync(i32 -1)"] * self._shares_blocks
            yield f"call void @{function}({self._typed(node.args[1])}, {place})"

    def _masked(self, node: Node, stored: str | None = None) -> str:
        """A run is one wide access in a tile whose addresses in that stream allow it."""
        (lanes, element, suffix, active), size = self._in_memory(node), self._alignment(node)
        aligned = min(_WIDEST_ACCESS, lanes * size)
        stream = self.streams[node.attr]
        needs = None if is_vector(node.args[0]) else self._needs(node.args[0], aligned // size)
        if needs is None:
            return super()._masked(node, stored)
        multiples = self._multiples.setdefault(stream, {})
        for integer, factor in [*needs, (f"{stream}.address", aligned)]:
            multiples[integer] = max(factor, multiples.get(integer, 1))
        kind, mask = f"<{lanes} x {element}>", f"<{lanes} x i1> %active"
        if stored:
            masked = f"call void @llvm.masked.store.{suffix}.p0({kind} %value, ptr %at, i32 {size}, {mask})"
        else:
            masked = f"call {kind} @llvm.masked.load.{suffix}.p0(ptr %at, i32 {size}, {mask}, {kind} zeroinitializer)"
        function = self._helper(
            "store_run" if stored else "load_run", suffix, lanes, element, aligned, *self._declared([masked])
        )
        place = f"ptr {self.operands[node]}.at, <{lanes} x i1> {active}, i1 %whole.aligned, i1 {stream}.aligned"
        return f"call void @{function}({kind} {stored}, {place})" if stored else f"call {kind} @{function}({place})"

    def _needs(self, offset: Node, factor: int) -> list[tuple[str, int]] | None:
        """The tile's integers that must be multiples, and of what, for `offset` to be one. None if no test can tell."""
        if not offset.extent:
            return [(self.operands[offset], factor)]
        if offset.op == "column":
            return None if self.kernel.lanes % factor else self._needs(self.kernel.columns[0], factor)
        if offset.op == "div" and offset.args[1].op == "const":
            return self._needs(offset.args[0], factor * offset.args[1].attr)
        if offset.op not in ("add", "mul"):
            return None
        first, second = (self._needs(arg, factor) for arg in offset.args)
        if offset.op == "mul":
            return second or first
        return first + second if first and second else None

    def _test_alignment(self) -> Iterator[str]:
        every = "true"
        for stream, multiples in self._multiples.items():
            odd = "0"
            for number, (integer, factor) in enumerate(multiples.items()):
                yield f"{stream}.rest{number} = and i64 {integer}, {factor - 1}"
                yield f"{stream}.odd{number} = or i64 {odd}, {stream}.rest{number}"
                odd = f"{stream}.odd{number}"
            yield f"{stream}.aligned = icmp eq i64 {odd}, 0"
            yield f"{stream}.all_aligned = and i1 {every}, {stream}.aligned"
            every = f"{stream}.all_aligned"
        yield f"%tile.aligned = and i1 {every}, true"

    def _block_max(self, node: Node) -> Iterator[str]:
        """Each thread's own lanes, then those of the neighbours that share its block."""
        name, lanes = self._name(node, node.op), self.kernel.lanes
        apart = [1 << level for level in range((BLOCK // lanes).bit_length() - 1)]
        largest = [*(f"{name}.{distance}" for distance in apart), name]
        if (terms := node.args[0]).op == "sub":  # the complement of `c - x` is a sum, which sm_90 adds as it compares
            yield f"{name}.complements = xor {self._typed(terms)}, splat (i32 -1)"
            yield from extreme(f"{name}.least", f"{name}.complements", lanes, "umin")
            yield f"{largest[0]} = xor i32 {name}.least, -1"
        else:
            yield from extreme(largest[0], self.operands[terms], lanes, "umax")
        for distance, own, both in zip(apart, largest, largest[1:], strict=False):
            yield f"{own}.other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 {own}, i32 {distance}, i32 31)"
            yield f"{both} = call i32 @llvm.umax.i32(i32 {own}, i32 {own}.other)"

    def _instructions(self, node: Node) -> Iterator[str]:
        if self._width(node) >= 4 and (shorter := self._moved_bytes(node) or self._in_codec(node)):
            return shorter
        return super()._instructions(node)

    def _moved_bytes(self, node: Node) -> Iterator[str] | None:
        """A shorter form, if all that the node does is to move whole bytes to or from 32-bit lanes."""
        lanes = self.kernel.lanes
        if node.op == "convert" and node.dtype in _NARROW and node.args[0].dtype == "uint32":
            (source, place), size = _unshifted(node.args[0], "shr"), _NARROW[node.dtype]
            if place + size <= 4:
                return narrow(self._name(node, "narrowed"), self.operands[source], lanes, size, place)
        if node.dtype != "uint32":
            return None
        wide, place = _unshifted(node, "shl")
        if wide.op == "convert" and (source := wide.args[0]).dtype in _NARROW:
            return widen(self._name(node, "widened"), self.operands[source], lanes, _NARROW[source.dtype], place)
        source, down = _unshifted(wide, "shr")
        if place and down == place:  # LLVM keeps the two shifts if the first has another use
            return iter([f"{self._name(node, 'upper')} = and {self._typed(source)}, splat (i32 {-1 << 8 * place})"])
        return None

    def _in_codec(self, node: Node) -> Iterator[str] | None:
        """A shorter form, if the node is one of two that block-wise formats spend much on."""
        if node.op == "sub" and node.dtype == "uint32" and node.args[1].op == "mul":
            first, (factors, common) = node.args[0], node.args[1].args
            if common.op == "splat":
                a, x, b = (self.operands[each] for each in (first, factors, common.args[0]))
                return less_product(self._name(node, "sub"), a, x, b, self.kernel.lanes)
        if node.op == "select" and self._shares_blocks and self.kernel.lanes > 4 and _tests_finite(node.args[0]):
            return self._select_rarely(node)
        return None

    def _select_rarely(self, node: Node) -> Iterator[str]:
        """Nearly all values are finite, so a thread tests its lanes together, and skips the work for any others."""
        name, lanes, (condition, usual, rare) = self._name(node, node.op), self.kernel.lanes, node.args
        tested = condition.args[0]
        if condition.op == "lt":
            yield from extreme(f"{name}.most", self.operands[tested], lanes, "umax")
            yield f"{name}.all = icmp ult i32 {name}.most, {INFINITY}"
        else:
            yield from all_numbers(f"{name}.all", self.operands[tested], lanes)
        kinds, test = (self._type(tested), self._type(node)), "icmp ult" if condition.op == "lt" else "fcmp ord"
        function = self._helper("select_rarely", f"{self._suffix(tested)}.{self._suffix(node)}", lanes, *kinds, test)
        operands = ", ".join(map(self._typed, (tested, usual, rare)))
        yield f"{name} = call {self._type(node)} @{function}(i1 {name}.all, {operands})"

    def _primitive(self, node: Node) -> Iterator[str]:
        if node.op != "rem" or not node.dtype.startswith("float"):
            yield from super()._primitive(node)
            return
        name, real, suffix = self._name(node, node.op), scalar_type(node.dtype), node.dtype.replace("float", "f")
        self.declarations |= {f"{real} @llvm.fabs.{suffix}({real})", f"{real} @llvm.copysign.{suffix}({real}, {real})"}
        function, (x, y) = self._helper("remainder", suffix, real, suffix), map(self._typed, node.args)
        if not self._width(node):
            yield f"{name} = call {real} @{function}({x}, {y})"
        done = "poison"
        for lane in range(self._width(node)):
            yield f"{name}.x{lane} = extractelement {x}, i32 {lane}"
            yield f"{name}.y{lane} = extractelement {y}, i32 {lane}"
            yield f"{name}.lane{lane} = call {real} @{function}({real} {name}.x{lane}, {real} {name}.y{lane})"
            before, done = done, name if lane + 1 == self._width(node) else f"{name}.{lane}"
            yield f"{done} = insertelement {self._type(node)} {before}, {real} {name}.lane{lane}, i32 {lane}"

    def reduction(self, node: Node) -> tuple[Reduction, list[str]]:
        """A float32's square is exact in float64, so one fused operation adds it with the same bits as two would.

        Most GPUs do float64 at a 64th of float32's rate, which would otherwise limit the pass that finds a norm.
        """
        reduction, accumulate = super().reduction(node)
        if node.attr[1] != "add" or not (value := _squared_float32(node.args[1])):
            return reduction, accumulate
        name, kind, lanes = reduction.name, reduction.type, self.kernel.lanes
        factors, function = f"<{lanes} x float>", self._helper("add_squares", f"v{lanes}f64", lanes)
        self.declarations.add(f"{kind} @llvm.fma.v{lanes}f64({kind}, {kind}, {kind})")
        self.declarations.add(f"{factors} @llvm.fabs.v{lanes}f32({factors})")
        return reduction, [
            "",
            f"{name}.factors = select <{lanes} x i1> %active, {self._typed(value)}, {factors} zeroinitializer",
            f"{name}.old = load {kind}, ptr {name}",
            f"{name}.new = call {kind} @{function}({factors} {name}.factors, {kind} {name}.old)",
            f"store {kind} {name}.new, ptr {name}",
        ]

    def _store_total(self, name: str, op: str, dtype: str) -> Iterator[str]:
        assert dtype == TARGET.wide
        combine = spelled(PRIMITIVES[op].llvm, dtype).format("{0}", "{1}", t="double", n="f64")
        self._declared([combine])
        self.declarations |= {_SHUFFLE, _BARRIER}
        parts = self._helper("swap", "f64"), self._helper("store_if", "double", "double")
        function = self._helper("store_total", op, self.kernel.team, *parts, combine)
        yield f"call void @{function}(double {name}.all, ptr {name}.at)"


def _constant(node: Node) -> object:
    return node.args[0].attr if node.op == "splat" and node.args[0].op == "const" else None


def _unshifted(node: Node, op: str) -> tuple[Node, int]:
    """What the node shifts by whole bytes, and by how many. If it does not, itself and 0."""
    if node.op == op and _constant(node.args[1]) in (8, 16, 24):
        return node.args[0], node.args[1].args[0].attr // 8
    return node, 0


def _tests_finite(condition: Node) -> bool:
    """Whether it says that a float32 is not NaN, or that the bits of a magnitude are below infinity's."""
    if condition.op == "eq":
        return condition.args[0] is condition.args[1] and condition.args[0].dtype == "float32"
    return condition.op == "lt" and condition.args[0].dtype == "uint32" and _constant(condition.args[1]) == INFINITY


def _squared_float32(terms: Node) -> Node | None:
    """The float32 vector whose squares in float64 are a reduction's terms in the active lanes, if they are such."""
    if terms.op != "select" or terms.args[0].op != "active" or terms.args[1].op != "mul":
        return None
    value, other = terms.args[1].args
    is_widened = value.op == "convert" and (value.args[0].dtype, value.dtype) == ("float32", "float64")
    return value.args[0] if value is other and is_widened else None
