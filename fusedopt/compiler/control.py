"""Kernels for what the host does between passes, where only the device knows enough: step-wide math, and skipping.

A step's *verdict* is two words. The first is 0 if it is taken, 1 if it is skipped, and more if it has a *fault*, such
as a bad index: the number of its source, plus a detail times `FAULTS`. The second is 0 only if it is skipped.
Kernels store to them or else to the words behind, as they have no branches. Jobs may race, and any may win.
"""

import functools
from collections.abc import Mapping, Sequence

from ..language.extents import STEP
from ..language.graph import Graph, Node, live
from ..language.values import Value, constant, leaf, select
from .hoist import Hoisted, compile_on_host, label_of
from .kernel import Kernel, Stream, Target
from .lower import spell

TAKEN = 0, 1, 0, 0
FAULTS = 2**24
Leaf = tuple[str, int | None]  # the `op` and the `attr` of a step-wide leaf
SCALE: Leaf = "grad_scale", None

_TEAM = 32  # the fewest that a GPU runs together. All do the same


class _Builder:
    """A kernel without loops. Its streams and fields go by their labels."""

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.graph, self._team = name, Graph(), min(_TEAM, target.team)
        self._streams: dict[str, str] = {}
        self._fields: dict[str, int] = {}
        self._stores: list[tuple[str, Value, Value]] = []

    def word(self, number: int) -> Value:
        return constant(self.graph, number, "int64")

    def field(self, label: str) -> Value:
        return leaf(self.graph, "field", "int64", self._fields.setdefault(label, len(self._fields))).named(label)

    def _stream(self, label: str, dtype: str) -> int:
        self._streams.setdefault(label, dtype)
        return list(self._streams).index(label)

    def load(self, label: str, dtype: str, offset: Value) -> Value:
        return offset.apply("load", offset, dtype=dtype, attr=self._stream(label, dtype))

    def store(self, label: str, offset: Value, value: Value) -> None:
        self._stores.append((label, offset, value))

    def veto(self, condition: Value, detail: Value | None = None) -> None:
        """With a `detail` it is a fault. That also goes to the stream `fault`, which outlasts a graph's replay."""
        fault = None if detail is None else self.field("fault_source") + detail * FAULTS
        at = select(condition, self.word(0), 2)
        self.store("verdict", at, self.word(1) if fault is None else fault)
        self.store("verdict", at + 1, self.word(fault is not None))
        if fault is not None:
            self.store("fault", at, fault)

    def finish(self) -> Kernel:
        self.graph.origin = None
        columns = self.word(0).node, self.word(1).node
        stores = [
            self.graph.add("store", (at.node, value.node), value.dtype, self._stream(label, value.dtype))
            for label, at, value in self._stores
        ]
        written = {label for label, _, _ in self._stores}
        streams = tuple(Stream(label, dtype, label in written) for label, dtype in self._streams.items())
        nodes, notes = tuple(live([*stores, *columns])), ("for the whole step",)
        return Kernel(self.name, notes, streams, tuple(self._fields), 2, self._team, None, columns, None, nodes, 0.0)


@functools.cache
def veto_kernel(target: Target, dtype: str, is_fault: bool) -> Kernel:
    """Skips the step if its `source` is not zero. If that is a fault, `source` is its detail."""
    builder = _Builder("veto", target)
    source = builder.load("source", dtype, builder.word(0))
    builder.veto(source.ne(0), source if is_fault else None)
    return builder.finish()


@functools.cache
def commit_kernel(target: Target) -> Kernel:
    """Each tile adds a word of `moves` to one of `counts`."""
    builder = _Builder("commit", target)
    at = leaf(builder.graph, "tile", "int64")
    builder.store("counts", at, builder.load("counts", "int64", at) + builder.load("moves", "int64", at))
    return builder.finish()


class DeviceMath:
    """The part of a path's step-wide math that depends on values in a device's memory, as a kernel with a job a row.

    It reads each of `leaves` from the stream `stream_of` it, or a count from `counts`, and whatever the host has
    computed for it from `known`. It writes over the host's guesses in `scalars` and `count`. If a guard does not hold
    it skips the step, with a fault whose detail is the guard's place in `guards`, from 1. The next is for `grad_scale`.
    """

    def __init__(
        self, title: str, hoisted: Hoisted, guards: Mapping[Node, bool], leaves: Mapping[Leaf, str], counts: bool
    ) -> None:
        """`leaves` has their dtypes. With `counts`, those are on the device too."""
        # An array is always divided by, so the branch around that holds whatever it is.
        guards = {node: way for node, way in guards.items() if not any(arg.op == "grad_scale" for arg in node.args)}
        nodes = live([*guards, *hoisted.scalars])
        self.nodes: set[Node] = set()  # that the host cannot know
        for node in nodes:
            is_leaf = not node.args and ((node.op, node.attr) in leaves or (counts and node.op == "count"))
            self.nodes |= {node} if is_leaf or not self.nodes.isdisjoint(node.args) else set()
        self.guards = {node: way for node, way in guards.items() if node in self.nodes}
        hypers = {node for node in self.nodes if node.op == "hyper"}
        self.hyper_guards = [guard for guard in self.guards if not hypers.isdisjoint(live([guard]))]
        self._title = title
        operands = {arg for node in self.nodes for arg in node.args if arg.op != "const"} - self.nodes
        known = [node for node in nodes if node in operands]
        self._prepare, self._evaluate = compile_on_host(live(known), {}, known)
        self.kernel = functools.cache(
            lambda target: self._lower(_Builder(title, target), nodes, known, hoisted, leaves, counts)
        )

    def known(self, hyper: Sequence[float], grad_scale: float, counts: Sequence[int]) -> tuple[float, ...]:
        values: tuple[float, ...] = self._evaluate(self._prepare(hyper, grad_scale), counts, 0)
        return values

    def fault(self, detail: int) -> str:
        """What a fault with that detail means."""
        if detail > len(self.guards):
            return "grad_scale was zero or not finite"
        guard = list(self.guards)[detail - 1]
        names = sorted({node.label or node.op for node in live([guard]) if node in self.nodes and not node.args})
        return f"{' or '.join(names)} failed the test of {self._title}" + f" at {guard.origin}" * bool(guard.origin)

    def _lower(
        self,
        builder: _Builder,
        nodes: list[Node],
        known: list[Node],
        hoisted: Hoisted,
        leaves: Mapping[Leaf, str],
        counts: bool,
    ) -> Kernel:
        values: dict[Node, Value] = {}
        for node in nodes:
            assert node.extent == STEP
            builder.graph.origin = node.origin
            if node.op == "const" or node in known:
                value = constant(builder.graph, float(node.attr or 0), "float64")
                value = builder.load("known", "float64", builder.word(known.index(node))) if node in known else value
                values[node] = value.ne(0.0) if node.dtype == "bool" else value
            elif node in self.nodes and node.args:
                values[node] = spell(node, values.__getitem__).named(label_of(node))
            elif node in self.nodes and node.op == "count":
                values[node] = builder.load("counts", "int64", builder.word(node.attr)).to("float64")
            elif node in self.nodes:
                key = node.op, node.attr
                values[node] = builder.load(stream_of(key), leaves[key], builder.word(0)).to("float64")
        builder.graph.origin = None
        one = constant(builder.graph, 1.0, "float64")
        for node, place in hoisted.scalars.items():
            if node in self.nodes:
                value = select(values[node], one, 0.0) if node.dtype == "bool" else values[node]
                builder.store("scalars", builder.word(place), value)
        if counts:
            builder.store("count", builder.word(0), builder.load("counts", "int64", builder.word(0)))
        failures = [~values[node] if way else values[node] for node, way in self.guards.items()]
        if dtype := leaves.get(SCALE):
            size = abs(builder.load(stream_of(SCALE), dtype, builder.word(0)))
            failures.append(~((size > 0.0) & (size < float("inf"))))
        if failures:
            first = builder.word(0)
            for number, failure in reversed(list(enumerate(failures, 1))):
                first = select(failure, builder.word(number), first)
            builder.veto(first > 0, first)
        return builder.finish()


def stream_of(key: Leaf) -> str:
    return f"{key[0]}_{key[1] or 0}"
