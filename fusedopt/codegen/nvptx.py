"""Renders a kernel as LLVM IR for NVIDIA's GPUs: the CPU's writer, with what a block of threads does differently."""

from collections.abc import Iterator

import numpy as np

from ..compiler.kernel import COLUMN, Kernel, Target, is_vector, loop_of
from ..formats import BLOCK
from ..language.graph import Node
from ..language.primitives import PRIMITIVES, spelled
from .llvm import Reduction, Writer, scalar_type

TARGET = Target(vector_bytes=16, team=128, converts_half=True, turns=4, longer_sums=16, block_lanes=4, narrow_runs=4)
ENTRY = "fusedopt_kernel"
WARP = 32

_WIDEST_ACCESS = 16  # bytes
_SHUFFLE = "i32 @llvm.nvvm.shfl.sync.bfly.i32(i32, i32, i32, i32)"
_BARRIER = "void @llvm.nvvm.barrier0()"


def render(kernel: Kernel, annotated: bool) -> str:
    """The IR of `void @fusedopt_kernel(ptr jobs, i64 job count, ptr skip)`, for a block of `team` threads a tile."""
    return _Writer(kernel, annotated).render()


class _Writer(Writer):
    folder = "cuda"
    attributes = "alwaysinline convergent nounwind"

    def __init__(self, kernel: Kernel, annotated: bool) -> None:
        super().__init__(kernel, annotated)
        self.paired = False
        self.declarations |= {f"i32 @llvm.nvvm.read.ptx.sreg.{register}.x()" for register in ("tid", "ctaid")}
        self._helpers: set[tuple[str, tuple[object, ...]]] = set()
        # For each stream, the tile's integers that must be multiples for its runs to be aligned, and of what.
        self._multiples: dict[str, dict[str, int]] = {}
        self._shares_blocks = any(node.op == "block_max" for node in kernel.nodes)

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
        # A kernel that encodes blocks is limited by its instructions, and a choice for each stream costs it registers.
        alone = "false" if self._shares_blocks else f"{stream}.aligned"
        place = f"ptr {self.operands[node]}.at, <{lanes} x i1> {active}, i1 %whole.aligned, i1 {alone}"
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
        yield f"{largest[0]} = call i32 @llvm.vector.reduce.umax.v{lanes}i32({self._typed(node.args[0])})"
        for distance, own, both in zip(apart, largest, largest[1:], strict=False):
            yield f"{own}.other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 {own}, i32 {distance}, i32 31)"
            yield f"{both} = call i32 @llvm.umax.i32(i32 {own}, i32 {own}.other)"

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
        name, kind = reduction.name, reduction.type
        factor = f"{kind} {name}.factor"
        accumulate = [
            "",
            f"{name}.factor = select <{self.kernel.lanes} x i1> %active, {self._typed(value)}, {kind} zeroinitializer",
            f"{name}.old = load {kind}, ptr {name}",
            f"{name}.new = call {kind} @llvm.fma.{self._suffix(value)}({factor}, {factor}, {kind} {name}.old)",
            f"store {kind} {name}.new, ptr {name}",
        ]
        return reduction, self._declared(accumulate)

    def _store_total(self, name: str, op: str, dtype: str) -> Iterator[str]:
        assert dtype == TARGET.wide
        combine = spelled(PRIMITIVES[op].llvm, dtype).format("{0}", "{1}", t="double", n="f64")
        self._declared([combine])
        self.declarations |= {_SHUFFLE, _BARRIER}
        parts = self._helper("swap", "f64"), self._helper("store_if", "double", "double")
        function = self._helper("store_total", op, self.kernel.team, *parts, combine)
        yield f"call void @{function}(double {name}.all, ptr {name}.at)"


def _squared_float32(terms: Node) -> Node | None:
    """The widened float32 vector whose squares are a reduction's terms in the active lanes, if they are such."""
    if terms.op != "select" or terms.args[0].op != "active" or terms.args[1].op != "mul":
        return None
    value, other = terms.args[1].args
    is_widened = value.op == "convert" and (value.args[0].dtype, value.dtype) == ("float32", "float64")
    return value if value is other and is_widened else None
