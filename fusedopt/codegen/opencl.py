"""Renders a kernel as OpenCL C 1.2. A work-group runs a tile, and neighbouring items take neighbouring vectors."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..compiler.kernel import COLUMN, IDENTITY, REPEAT, ROW, TILE, Kernel, is_vector, loop_of
from ..language.graph import Node, live
from ..language.primitives import PRIMITIVES, spelled
from .opencl_expressions import TYPES, Code, lane_numbers, literal, primitive, splat
from .opencl_names import OpenclNames
from .render import comment, template, with_source_lines

OFFSET_BITS = 40  # of a position in a table. The bits above tell the host which buffer it lies in.

_STORES = ("store", "store_run", "store_packed", "scatter")
_COUNTERS = ("tile", "row", "column", "repeat")
_LONGEST_INLINED = 56  # characters, which also bounds how deeply brackets nest


class _Stream(NamedTuple):
    buffer: str
    pointer: str
    type: str
    const: str


class _Reducer(NamedTuple):
    name: str
    type: str
    lanes: int
    combine: Callable[[str, str], str]


@dataclass
class _Level:
    """The statements of the tile or of a row: all but `results` go before the loop inside it."""

    values: list[str] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    totals: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


def render(kernel: Kernel, annotated: bool) -> str:
    """The source of `kernel`. Annotations are comments and change no code."""
    return _Writer(kernel, annotated).source()


class _Writer:
    def __init__(self, kernel: Kernel, annotated: bool) -> None:
        self.kernel = kernel
        self.annotated = annotated
        self.names = OpenclNames()
        self.name = self.names.fresh(f"{kernel.name[:40]}_kernel")
        self.streams = [
            _Stream(
                self.names.fresh(f"{stream.label}_buffer"),
                self.names.fresh(f"{stream.label}_ptr"),
                TYPES[stream.dtype],
                "" if stream.written else "const ",
            )
            for stream in kernel.streams
        ]
        self.bounds = {*(kernel.rows or ()), *kernel.columns, *(kernel.repeats or ()), *filter(None, [kernel.guard])}
        effects = [node for node in kernel.nodes if node.op in (*_STORES, "reduce") or self.prefetches(node)]
        needed = set(live([*self.bounds, *effects]))
        self.nodes = [node for node in kernel.nodes if node in needed]
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for arg in node.args:
                self.users[arg].append(node)
        self.codes: dict[Node, Code] = {}
        self.temporaries = itertools.count(1)
        self.accesses: set[tuple[str, str]] = set()
        self.reducers: dict[str, _Reducer] = {}

    def prefetches(self, node: Node) -> bool:
        """Only a CPU gains, and only where the address is known without a load."""
        is_known = node.op == "prefetch" and all(step.op not in ("load", "row_ahead") for step in live([node]))
        return is_known and self.kernel.team == 1

    def source(self) -> str:
        kernel = self.kernel
        within: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node.op not in ("fold", "reduce"):
                within[loop_of(node)].append(node)
        tile, row = self.level(within[TILE]), self.level(within[ROW])

        folds = [node for node in self.nodes if node.op == "fold"]
        early = set(live([*within[REPEAT], *(fold.args[0] for fold in folds)]))
        before_repeats = self.statements([node for node in within[COLUMN] if node in early])
        repeat = self.statements(within[REPEAT])
        for fold in folds:
            self.accumulate(fold, "add", before_repeats, repeat)
        column = self.statements([node for node in within[COLUMN] if node not in early])
        for node in self.nodes:
            if node.op == "reduce":
                self.reduce(node, row if node.extent & ROW else tile, column)

        return template("opencl/kernel.cl.j2").render(
            header=self.header() if self.annotated else (),
            doubles="float64" in {item.dtype for item in self.nodes} | {item.dtype for item in kernel.streams},
            has_blocks=any(node.op == "block_max" for node in self.nodes),
            prefetches=any(node.op == "prefetch" for node in self.nodes),
            accesses=sorted(self.accesses),
            reducers=self.reducers.values(),
            shared=sorted({reducer.type for reducer in self.reducers.values() if kernel.team > 1}),
            name=self.name,
            streams=self.streams,
            job_words=kernel.job_words,
            offset_mask=f"{2**OFFSET_BITS - 1:#x}",
            lanes=kernel.lanes,
            team=kernel.team,
            # Two copies of the loop take longer to build, so only a CPU's passes over one long run have them.
            splits_loop=kernel.team == 1 and not kernel.rows and kernel.bytes_per_element > 0,
            rows=self.range(kernel.rows),
            columns=self.range(kernel.columns),
            repeats=self.range(kernel.repeats),
            tile=tile,
            row=row,
            before_repeats=before_repeats,
            repeat=repeat,
            column=column,
        )

    def header(self) -> list[str]:
        kernel = self.kernel
        words = ["its first tile", f"each buffer's offset in bytes (low {OFFSET_BITS} bits)", *kernel.fields]
        arguments = {"table": f"from word first_job, a row for each of the jobs (tensors): {', '.join(words)}"}
        for names, stream in zip(self.streams, kernel.streams, strict=True):
            arguments[names.buffer] = f"{stream.label}: {stream.dtype}, {'written' if stream.written else 'only read'}"
        width = max(map(len, arguments))
        listed = [f"  {name:{width}}  {meaning}" for name, meaning in arguments.items()]
        launch = f"A work-group of {kernel.team} runs one tile of one job, {kernel.lanes} elements an item at a time."
        return [comment(line) for line in (kernel.name, *kernel.notes, "", launch, "", "Arguments:", *listed, "")]

    def range(self, bounds: tuple[Node, Node] | None) -> list[str]:
        return [self.codes[bound].text for bound in bounds or ()]

    def level(self, nodes: list[Node]) -> _Level:
        values = self.statements([node for node in nodes if node.op not in _STORES])
        return _Level(values, self.statements([node for node in nodes if node.op in _STORES]))

    def statements(self, nodes: list[Node]) -> list[str]:
        texts = {node: text for node in nodes if (text := self.statement(node))}
        lines = []
        for note, node in with_source_lines(texts):
            if note and self.annotated:
                lines.append(f"// {note}")
            lines.append(texts[node])
            if node is self.kernel.guard:
                is_on = f"any({self.codes[node].text})" if is_vector(node) else self.codes[node].text
                lines.append(f"if (!{is_on}) {'return' if loop_of(node) == TILE else 'continue'};")
        return lines

    def statement(self, node: Node) -> str | None:
        """The line of C for `node`, or nothing if its users spell it out."""
        if node.op in _STORES:
            return f"{self.access(node)};"
        if node.op == "prefetch":
            return f"FETCH_SOON(&{self.streams[node.attr].pointer}[{self.codes[node.args[0]].text}]);"
        code = self.codes[node] = self.expression(node)
        if node.op in ("const", "splat", *_COUNTERS) or self.inlines(node):
            return None
        name = self.names.fresh(self.label(node) or f"t{next(self.temporaries)}")
        self.codes[node] = Code(name, code.type)
        return f"const {code.type}{self.kernel.lanes if is_vector(node) else ''} {name} = {code.text};"

    def label(self, node: Node) -> str | None:
        """The user's name for a value, which a scalar may have been given as a vector."""
        labels = [node.label, *(user.label for user in self.users[node] if user.op == "splat")]
        if node.op == "field":
            labels.append(self.kernel.fields[node.attr])
        elif node.op in ("load", "load_run", "load_packed", "gather"):
            labels.append(self.kernel.streams[node.attr].label)
        elif node.op in ("iota", "active"):
            labels.append(node.op)
        return next(filter(None, labels), None)

    def inlines(self, node: Node) -> bool:
        if node.op not in PRIMITIVES or node.label or node in self.bounds or len(self.users[node]) != 1:
            return False
        (user,) = self.users[node]
        return (
            user.op not in ("splat", "max", "reduce")  # which may spell an operand more than once
            and loop_of(user) == loop_of(node)
            and node.origin in (None, user.origin)
            and len(self.codes[node].text) <= _LONGEST_INLINED
        )

    def expression(self, node: Node) -> Code:
        kernel = self.kernel
        operands = [self.codes[arg] for arg in node.args]
        match node.op:
            case "const":
                code = literal(node.attr, node.dtype)
                return splat(code, kernel.lanes) if is_vector(node) else code
            case "splat":
                return splat(operands[0], kernel.lanes)
            case "iota":
                return lane_numbers(TYPES[node.dtype], kernel.lanes)
            case "active":
                return Code(f"{lane_numbers('int', kernel.lanes).text} < active_lanes", "int")
            case "field":
                return Code(f"job[{1 + len(kernel.streams) + node.attr}]", "long")
            case "load" | "load_run" | "load_packed" | "gather":
                return Code(self.access(node), TYPES[node.dtype])
            case op if op in _COUNTERS:
                return Code(op, "long")
        return primitive(node, operands, kernel.lanes)

    def access(self, node: Node) -> str:
        stream = self.streams[node.attr]
        offset, *value = (self.codes[arg].text for arg in node.args)
        if node.op in ("load", "store"):
            return " = ".join([f"{stream.pointer}[{offset}]", *value])
        self.accesses.add((node.op, stream.type))
        place = f"{stream.pointer}, {offset}" if node.op in ("gather", "scatter") else f"&{stream.pointer}[{offset}]"
        function = f"{node.op.removesuffix('_run')}_{stream.type}{self.kernel.lanes}"
        return f"{function}({', '.join([place, *value, 'active_lanes'])})"

    def accumulate(self, node: Node, op: str, before: list[str], loop: list[str]) -> Code:
        """Declare a running total of the node's last operand, and add to it at the end of `loop`."""
        value = node.args[-1]
        total = self.codes[node] = Code(self.names.fresh(node.label or "total"), TYPES[value.dtype])
        start = literal(IDENTITY[op] if op == "max" else 0, value.dtype)
        before.append(f"{total.type}{self.kernel.lanes} {total.text} = {start.text};")
        loop.append(f"{total.text} = {_combiner(op, value)(total.text, self.codes[value].bound(5))};")
        return total

    def reduce(self, node: Node, level: _Level, column: list[str]) -> None:
        stream, op = node.attr
        total = self.accumulate(node, op, level.totals, column)
        name = f"reduce_{op}_{total.type}{self.kernel.lanes}"
        self.reducers[name] = _Reducer(name, total.type, self.kernel.lanes, _combiner(op, node.args[1]))
        shared = f", shared_{total.type}" if self.kernel.team > 1 else ""
        offset = self.codes[node.args[0]].text
        level.results.append(f"{name}(&{self.streams[stream].pointer}[{offset}], {total.text}{shared});")


def _combiner(op: str, value: Node) -> Callable[[str, str], str]:
    return spelled(PRIMITIVES[op].opencl, value.dtype).format
