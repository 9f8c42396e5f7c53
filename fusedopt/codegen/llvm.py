"""Renders a kernel as LLVM IR. This sorts the nodes' instructions into loops, which the templates lay out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..compiler.kernel import (
    COLUMN,
    HORIZON,
    IDENTITY,
    MOST_GUARDED_ROWS,
    REPEAT,
    ROW,
    TILE,
    Kernel,
    loop_of,
)
from ..compiler.layout import AHEAD
from ..language.graph import Node, live
from ..language.primitives import PRIMITIVES, spelled
from .llvm_guards import Guard, flag_of, leave_unless
from .llvm_lanes import Order, shuffle, vector
from .llvm_memory import ACCESSES, MemoryWriter
from .llvm_schedule import Halves, halves_of, phases_of
from .llvm_types import literal, scalar_type
from .render import comment, template, with_source_lines

KERNEL_TEMPLATES = tuple(
    f"llvm/{name}.ll.j2" for name in ("kernel", "tile", "rows", "columns", "runs", "jobs", "search")
)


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


class Writer(MemoryWriter):
    """Writes a whole kernel. As it stands, it writes for a CPU."""

    folder = "llvm"  # of the templates for the loop over columns and the table of jobs
    attributes = 'nounwind "stackrealign"'  # of the function that runs a tile: no spilled register crosses a cache line

    def __init__(self, kernel: Kernel, annotated: bool) -> None:
        super().__init__(kernel)
        self.annotated = annotated

    def render(self) -> str:
        return template(KERNEL_TEMPLATES[0]).render(self.variables())

    def variables(self) -> dict[str, object]:
        """What the templates lay out."""
        kernel = self.kernel
        pointers = [line for word, stream in enumerate(self.streams, 1) for line in self._pointer(stream, word)]
        tile, row = (self.lines(kernel.within(loop)) for loop in (TILE, ROW))
        if halves := halves_of(kernel):
            rings, column, late = self._pipelined(halves)
        else:
            rings, column, late = {}, self._phased(), []
        reductions: dict[int, list[Reduction]] = {TILE: [], ROW: []}
        for node in kernel.nodes:
            if node.op == "reduce":
                reduction, accumulate = self.reduction(node)
                reductions[node.extent & ROW].append(reduction)
                column += accumulate
        on_stack = [*(own.name for own in reductions[TILE] + reductions[ROW]), *rings]
        return {
            "kernel": kernel,
            "annotated": self.annotated,
            "comment": comment,
            "folder": self.folder,
            "attributes": self.attributes,
            "streams": self.streams,
            "shuffled": self.order is not Order.PLAIN,
            "tile": [*pointers, *tile],
            "row": row,
            "guard": type(self)(kernel, self.annotated).guard(self.declarations),
            "most_rows": MOST_GUARDED_ROWS + HORIZON,
            "ahead": AHEAD,
            "horizon": kernel.horizon and self.operands[kernel.horizon],
            "tail_lanes": vector("i1", (literal(lane < kernel.tail, "bool") for lane in range(kernel.lanes))),
            "runs": sorted(self.runs),
            "column": column,
            "late": late,
            "rings": rings,
            "rows": kernel.rows and [self.operands[node] for node in kernel.rows],
            "columns": [self.operands[node] for node in kernel.columns],
            "captured": self.captured() + [f"ptr {name}" for name in on_stack],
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

    def _phased(self) -> list[str | _Fold]:
        """The phases were tuned for AVX2. An empty assembly statement ends a basic block, which LLVM then keeps."""
        first, *rest = phases_of(self.kernel) if self.order is Order.HALVES else [self.kernel.within(COLUMN)]
        lines = self.lines(first)
        for number, nodes in enumerate(rest, 1):
            lines += [f'callbr void asm sideeffect "", ""() to label %phase.{number} []', f"phase.{number}:"]
            lines += self.lines(nodes)
        return lines

    def _pipelined(self, halves: Halves) -> tuple[dict[str, str], list[str | _Fold], list[str | _Fold]]:
        """The type of each ring, which holds a carried value of two turns, and the lines of each half."""
        turn = [f"%turn.number = udiv i64 %column, {self.kernel.lanes}", "%turn.parity = and i64 %turn.number, 1"]
        rings, early, late = {}, [*turn, *self.lines(halves.early)], list[str | _Fold](turn)
        for node in halves.carried:
            value, kind = self.operands[node], self._type(node)
            rings[f"{value}.ring"] = kind
            place = f"{value}.carried = getelementptr {kind}, ptr {value}.ring, i64 %turn.parity"
            early += [place, f"store {kind} {value}, ptr {value}.carried, align 1"]
            late += [place, f"{value} = load {kind}, ptr {value}.carried, align 1"]
        return rings, early, late + self.lines(halves.late)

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
        touched = {node.attr for node in inner if node.op in ACCESSES}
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
        identity = f"splat ({element} {literal(IDENTITY[op], terms.dtype)})"
        return Reduction(name, kind, identity, finish), self._declared(accumulate)

    def _store_total(self, name: str, op: str, dtype: str) -> Iterator[str]:
        yield f"store {scalar_type(dtype)} {name}.all, ptr {name}.at, align 1"

    def _fold(self, node: Node) -> _Fold:
        """The whole loop over repeats, its stores too: a kernel has only one fold."""
        assert self.kernel.repeats is not None
        self.repeat = f"%{self.names.fresh('repeat')}"
        lines = self.lines(self.kernel.within(REPEAT))
        start, stop = (self.operands[bound] for bound in self.kernel.repeats)
        name = self._name(node, "sum")
        return _Fold(name[1:], self._type(node), self.repeat, start, stop, lines, self.operands[node.args[0]])
