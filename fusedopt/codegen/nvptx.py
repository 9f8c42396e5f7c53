"""Renders a kernel as LLVM IR for NVIDIA's GPUs: the CPU's writer, with what a block of threads does differently."""

from collections.abc import Iterator

import numpy as np

from ..compiler.kernel import COLUMN, Kernel, Target, is_vector, loop_of
from ..formats import BLOCK
from ..language.graph import Node
from ..language.primitives import PRIMITIVES, spelled
from .llvm import Writer, scalar_type

TARGET = Target(vector_bytes=16, team=128, converts_half=True, turns=4, block_lanes=4, narrow_runs=4)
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
        self._multiples: dict[str, int] = {}  # the tile's integers that must be multiples, for its runs to be aligned
        self._shares_blocks = any(node.op == "block_max" for node in kernel.nodes)

    def variables(self) -> dict[str, object]:
        variables = super().variables()
        assert isinstance(variables["tile"], list)
        variables["tile"] += self._test_alignment()
        # Threads that exchange values must all get there, so a warp of them leaves the whole vectors together.
        return variables | {"entry": ENTRY, "needed": self._helpers, "together": WARP if self._shares_blocks else 1}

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
        """A run is one wide access in a tile whose addresses allow it."""
        (lanes, element, suffix, active), size = self._in_memory(node), self._alignment(node)
        aligned = min(_WIDEST_ACCESS, lanes * size)
        if is_vector(node.args[0]) or not self._require_multiple(node.args[0], aligned // size):
            return super()._masked(node, stored)
        self._require(f"{self.streams[node.attr]}.address", aligned)
        kind, mask = f"<{lanes} x {element}>", f"<{lanes} x i1> %active"
        if stored:
            masked = f"call void @llvm.masked.store.{suffix}.p0({kind} %value, ptr %at, i32 {size}, {mask})"
        else:
            masked = f"call {kind} @llvm.masked.load.{suffix}.p0(ptr %at, i32 {size}, {mask}, {kind} zeroinitializer)"
        function = self._helper(
            "store_run" if stored else "load_run", suffix, lanes, element, aligned, *self._declared([masked])
        )
        place = f"ptr {self.operands[node]}.at, <{lanes} x i1> {active}, i1 %whole.aligned"
        return f"call void @{function}({kind} {stored}, {place})" if stored else f"call {kind} @{function}({place})"

    def _require_multiple(self, offset: Node, factor: int) -> bool:
        """Note what the tile must test for `offset` to be a multiple in all its loops. False if no test can tell."""
        if not offset.extent:
            self._require(self.operands[offset], factor)
            return True
        if offset.op == "column":
            return self.kernel.lanes % factor == 0 and self._require_multiple(self.kernel.columns[0], factor)
        if offset.op == "div" and offset.args[1].op == "const":
            return self._require_multiple(offset.args[0], factor * offset.args[1].attr)
        if offset.op == "add":
            return all(self._require_multiple(term, factor) for term in offset.args)
        return offset.op == "mul" and any(self._require_multiple(arg, factor) for arg in reversed(offset.args))

    def _require(self, integer: str, factor: int) -> None:
        self._multiples[integer] = max(factor, self._multiples.get(integer, 1))

    def _test_alignment(self) -> Iterator[str]:
        odd = "0"
        for number, (integer, factor) in enumerate(self._multiples.items()):
            yield f"%tile.rest{number} = and i64 {integer}, {factor - 1}"
            yield f"%tile.odd{number} = or i64 {odd}, %tile.rest{number}"
            odd = f"%tile.odd{number}"
        yield f"%tile.aligned = icmp eq i64 {odd}, 0"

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

    def _store_total(self, name: str, op: str, dtype: str) -> Iterator[str]:
        assert dtype == TARGET.wide
        combine = spelled(PRIMITIVES[op].llvm, dtype).format("{0}", "{1}", t="double", n="f64")
        self._declared([combine])
        self.declarations |= {_SHUFFLE, _BARRIER}
        parts = self._helper("swap", "f64"), self._helper("store_if", "double", "double")
        function = self._helper("store_total", op, self.kernel.team, *parts, combine)
        yield f"call void @{function}(double {name}.all, ptr {name}.at)"
