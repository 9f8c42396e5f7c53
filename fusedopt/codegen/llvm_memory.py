"""Writes the LLVM IR of a kernel's loads and stores."""

from collections.abc import Iterator

from ..compiler.kernel import BLOCKS, Kernel, is_vector
from ..formats import BLOCK
from ..language.graph import Node
from .llvm_lanes import moves, pack, shuffle, unpack
from .llvm_types import scalar_type
from .llvm_values import ValueWriter
from .render import Names

_MASKED = {"load_run": "load", "store_run": "store", "gather": "gather", "scatter": "scatter"}
_MASKED |= {"load_packed": "load", "store_packed": "store"}
ACCESSES = (*_MASKED, "load", "store", "prefetch")


class MemoryWriter(ValueWriter):
    """Also writes the nodes that read the job's words or touch its streams."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        stream_names = Names()
        self.streams = [f"%{stream_names.fresh(stream.label)}.ptr" for stream in kernel.streams]
        self.runs: set[tuple[str, str]] = set()  # the suffix and element type of each that is moved without a mask

    def _instructions(self, node: Node) -> Iterator[str]:
        if node.op == "field":
            name = self._name(node, self.kernel.fields[node.attr])
            yield f"{name}.at = getelementptr i64, ptr %job.words, i64 {1 + len(self.streams) + node.attr}"
            yield f"{name} = load i64, ptr {name}.at"
        elif node.op in ACCESSES:
            yield from self._access(node)
        else:
            yield from super()._instructions(node)

    def _pointer(self, stream: str, word: int) -> Iterator[str]:
        yield f"{stream}.at = getelementptr i64, ptr %job.words, i64 {word}"
        yield f"{stream} = load ptr, ptr {stream}.at"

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
                yield shuffle(f"{name}.once", self._typed(value), moves(self._columns(value), range(0, lanes, BLOCK)))
                yield f"call void @llvm.masked.store.{suffix}({kind} {name}.once, {place})"
            else:
                yield f"{name}.once = call {kind} @llvm.masked.load.{suffix}({place}, {kind} zeroinitializer)"
                yield shuffle(name, f"{kind} {name}.once", [column // BLOCK for column in self._columns(node)])
        else:
            yield from self._vector_access(node, name, value)

    def _vector_access(self, node: Node, name: str, value: Node) -> Iterator[str]:
        """Memory has the columns in their order, whichever the lanes have."""
        lanes, is_packed, lines = self.kernel.lanes, node.op.endswith("_packed"), list[str]()
        if is_packed:
            yield shuffle(f"{name}.active", f"<{lanes} x i1> %active", range(0, lanes, 2))
        if value is not node:
            in_order = self._reordered(value, range(lanes), lines)
            yield from lines
            if is_packed:
                yield from pack(name, f"{self._type(value)} {in_order}", lanes)
            yield self._masked(node, name if is_packed else in_order)
            return
        run = name if self._columns(node) == list(range(lanes)) else f"{name}.run"
        if is_packed:
            yield f"{run}.packed = {self._masked(node)}"
            yield from unpack(run, f"{run}.packed", lanes)
        else:
            yield f"{run} = {self._masked(node)}"
        if run != name:
            yield shuffle(name, f"{self._type(node)} {run}", self._columns(node))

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
