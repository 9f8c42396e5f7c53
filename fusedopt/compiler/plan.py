"""Splits a trace into the fewest passes over the elements, and the small stages between them.

A reduction that feeds the update ends a pass. Earlier passes only read and the last recomputes, so no temporary has
the size of a parameter. Values with one for each row or column are computed once, in a stage of their own; those with
one for the tensor or the model are cheap enough to recompute wherever they are used. All state is written at the end,
from the largest extent to the smallest, so that every stage reads the old state.

A rule over matrices is only split where it needs a total over the model, into sections, which `phases` plans further.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..language.extents import ELEMENT, MODEL, STEP, TENSOR, Shape, has_axes
from ..language.graph import Node, live
from ..language.recorder import MAX_OPERATIONS
from ..language.trace import PerTensor, Trace
from .scales import column_scales

NONFINITE = ("nonfinite",)  # the key of the total that is NaN if any gradient is not finite
SQUARES = ("squares",)  # the key of the sum of all gradients' squares

Time = tuple[int, float]  # how many passes come first, then how many small stages since


@dataclass(eq=False)
class Stage:
    """One loop over all the values of one extent."""

    extent: int
    number: int = 0  # of a pass over the elements, from 1
    reductions: list[Node] = field(default_factory=list)
    temporaries: list[Node] = field(default_factory=list)
    stores: dict[str, Node] = field(default_factory=dict)
    result: Node | None = None
    clears: bool = False  # zeroes the gradient
    # For each slot whose format has a scale for each column, its new scales. The pass that stores the slot divides by
    # them, and a later stage of their own extent stores them.
    columns: dict[str, Node] = field(default_factory=dict)
    # Sums of squares that only reports for each tensor use. Nothing cancels, so a tile may add them in float32.
    logged: list[Node] = field(default_factory=list)

    @property
    def roots(self) -> list[Node]:
        results = [] if self.result is None else [self.result]
        stored = [*self.stores.values(), *self.columns.values()]
        return [node.args[0] for node in self.reductions] + self.temporaries + stored + results

    @property
    def writes(self) -> bool:
        """Whether it changes anything that the user can see."""
        return bool(self.stores or self.columns or self.result or self.clears)

    def loads(self, node: Node) -> bool:
        """Whether an earlier stage has left `node` in memory."""
        return node.op == "reduce" or _is_temporary(node, self.extent)

    def nodes(self) -> list[Node]:
        """What it computes or loads. Step-wide values come from the host."""
        return live(self.roots, lambda node: node.extent == STEP or self.loads(node))


@dataclass(eq=False)
class Section(Stage):
    """All that one tensor does between two totals over the model. It keeps nothing for the next section.

    So its temporaries need exist only for one batch of tensors at a time, and a later section computes them again.
    """

    shape: Shape = ()  # of the whole parameter

    def loads(self, node: Node) -> bool:
        return is_total(node)


def is_total(node: Node) -> bool:
    return node.op == "reduce" and node.extent == MODEL


def model_key(node: Node) -> Hashable:
    """What a reduction is shared by across tensors, or None if it stays within one. A report's is its name."""
    key: Hashable = node.attr[2]
    return key


def _is_temporary(node: Node, reader: int) -> bool:
    return has_axes(node.extent) and node.extent != reader and bool(node.args) and node.op != "reduce"


def _total(node: Node, key: Hashable, kind: str, label: str, index: int) -> Node:
    return Node("reduce", (node,), (kind, MODEL, key), "float", MODEL, index, node.origin, label)


def with_squares(trace: Trace) -> Trace:
    """The trace, and the total `SQUARES`. A pass that reads the gradient anyway takes it almost for free."""
    total = _total(trace.grad, SQUARES, "squares", "squares", MAX_OPERATIONS - 1)
    return replace(trace, shared=[*trace.shared, total])


def plan_step(
    trace: Trace, skip_nonfinite: bool, clears: bool, blocks: bool, scaled: Mapping[str, int], whole: bool = False
) -> list[Stage]:
    """`scaled` has the slots whose columns get new scales, each with the extent of those."""
    after = MAX_OPERATIONS  # these nodes come after all of the trace's
    totals = [
        _total(node, key, "sum", key.name if isinstance(key, PerTensor) else key, after + i)
        for i, (key, node) in enumerate(trace.reports)
    ]
    check = _total(trace.grad, NONFINITE, "nonfinite", "nonfinite", after + len(totals)) if skip_nonfinite else None
    result = None if trace.result is trace.param else trace.result
    columns = column_scales(trace, scaled, after + len(totals) + 1) if scaled else {}
    return plan(trace, trace.stores, result, totals + trace.shared, check, clears, blocks, columns, whole)


def plan(
    trace: Trace,
    stores: dict[str, Node],
    result: Node | None = None,
    reports: Sequence[Node] = (),
    check: Node | None = None,
    clears: bool = False,
    blocks: bool = False,
    columns: Mapping[str, Node] | None = None,
    whole: bool = False,
) -> list[Stage]:
    """The stages in order. `check` must be known before any write. With `blocks`, the last pass reduces no rows.

    With `whole` they are sections, for a back end that works on whole arrays.
    """
    checks, columns = [] if check is None else [check], dict(columns or {})
    if trace.shaped or whole:
        last_section = Section(ELEMENT, result=result, clears=clears, columns=columns, shape=trace.shape)
        return _sections(last_section, stores, [*reports], checks)
    outputs = [node for node in stores.values() if node.extent == ELEMENT] + ([] if result is None else [result])
    outputs += columns.values()
    nodes = live([*stores.values(), *outputs, *reports, *checks], lambda node: node.extent == STEP)
    ready = _times(nodes)
    reductions = [node for node in nodes if node.op == "reduce"]
    over_elements = [node for node in reductions if node.args[0].extent == ELEMENT]

    early = checks + [node for node in over_elements if blocks and has_axes(node.extent)]
    needed = live([*outputs, *early, *(node.args[0] for node in over_elements)])
    last = max((ready[node][0] for node in needed if node in ready), default=0)
    # A reduction that no pass waits for rides in the last one, which loads its operands anyway.
    trailing = set(over_elements).difference(needed)
    ready = _times(nodes, dict.fromkeys(trailing, (last + 1, 0)))

    stages: dict[tuple[Time, int], Stage] = {}

    def stage_at(time: Time, extent: int) -> Stage:
        return stages.setdefault((time, extent), Stage(extent, time[0] + 1 if extent == ELEMENT else 0))

    for node in reductions:
        passes, small = ready[node]
        extent = node.args[0].extent or MODEL
        stage_at((passes - 1, math.inf) if extent == ELEMENT else (passes, small - 1), extent).reductions.append(node)
    if outputs or clears:
        final = stage_at((last, math.inf), ELEMENT)
        final.result, final.clears, final.columns = result, clears, columns
        final.stores = {slot: node for slot, node in stores.items() if node.extent == ELEMENT}
    for slot, node in stores.items():
        if node.extent != ELEMENT:
            stage_at((last + 2, -node.extent.bit_count()), node.extent).stores[slot] = node
    for slot, node in columns.items():
        stage_at((last + 2, -node.extent.bit_count()), node.extent).columns[slot] = node

    logs = [node for node in reductions if is_total(node) and isinstance(model_key(node), PerTensor)]
    if logs:
        exact = set(live([*stores.values(), *outputs, *checks, *(node for node in reports if node not in logs)]))
        for stage in stages.values():
            stage.logged = [node for node in stage.reductions if node not in exact and _sums_squares(node)]

    kept: set[Node] = set()
    pending = list(stages.values())
    while pending:
        stage = pending.pop()
        for node in (node for node in stage.nodes() if _is_temporary(node, stage.extent) and node not in kept):
            kept.add(node)
            pending.append(stage_at(ready[node], node.extent))
            pending[-1].temporaries.append(node)
    return [stages[key] for key in sorted(stages)]


def _sums_squares(node: Node) -> bool:
    """Whether it is a whole tensor's `sum(x**2)`. A norm is not: it promises float64's range."""
    term = node.args[0]
    is_square = term.op == "pow" and (term.args[1].op, term.args[1].attr) == ("const", 2)
    return is_square and (node.attr[0], node.extent, term.extent) == ("sum", TENSOR, ELEMENT)


def _sections(final: Section, stores: dict[str, Node], reports: list[Node], checks: list[Node]) -> list[Stage]:
    final.stores = {slot: node for slot, node in stores.items() if node.extent != MODEL}
    nodes = live([*stores.values(), *final.roots, *reports, *checks], lambda node: node.extent == STEP)
    totals = list(filter(is_total, nodes))
    over_tensors = [node for node in totals if node.args[0].extent not in (STEP, MODEL)]
    needed = live([*final.roots, *checks, *(node.args[0] for node in over_tensors)])

    def levels(fixed: dict[Node, int]) -> dict[Node, int]:
        """How many rounds of totals each node waits for."""
        for node in nodes if totals else ():
            fixed.setdefault(node, max((fixed.get(arg, 0) for arg in node.args), default=0) + is_total(node))
        return fixed

    last = max(map(levels({}).__getitem__, filter(is_total, needed)), default=0)
    ready = levels(dict.fromkeys(set(over_tensors).difference(needed), last + 1))  # these ride in the last section
    stages: dict[tuple[float, bool], Stage] = {(last, True): final}
    for node in totals:
        new = Section(ELEMENT, shape=final.shape) if node in over_tensors else Stage(MODEL)
        stages.setdefault((ready[node] - 1, node in over_tensors), new).reductions.append(node)
    stages[math.inf, False] = Stage(MODEL, stores={slot: node for slot, node in stores.items() if node.extent == MODEL})
    return [stages[key] for key in sorted(stages) if stages[key].roots or stages[key].clears]


def _times(nodes: list[Node], fixed: dict[Node, Time] | None = None) -> dict[Node, Time]:
    """The earliest moment at which a stage of its own extent can have each node."""
    ready: dict[Node, Time] = dict(fixed or {})

    def for_reader(node: Node, reader: int) -> Time:
        passes, small = ready[node]
        return passes, small + _is_temporary(node, reader)

    for node in (node for node in nodes if node not in ready):
        if node.extent == STEP or not node.args:
            ready[node] = (0, 0)
        elif node.op == "reduce":
            passes, small = ready[node.args[0]]
            ready[node] = (passes + 1, 0) if node.args[0].extent == ELEMENT else (passes, small + 1)
        else:
            ready[node] = max(for_reader(arg, node.extent) for arg in node.args)
    return ready
