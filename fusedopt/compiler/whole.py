"""Lowers a stage for evaluation with whole arrays: only formats, rounding and noise become primitives.

Beside the ops of a body, its graph has the language's element-wise ops, and these:

    math        `attr` is the node of the trace that it stands for, which depends on shapes
    decomposed  all results of the decomposition `attr`, so that it is computed once
    blocks      values of the slot `attr`, with one row for each block. Block-wise buffers are read and written so too.
    unblocked   the inverse
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from ..formats import Format, Narrow
from ..language.extents import ELEMENT, MODEL, STEP, TENSOR, Shape, varies
from ..language.graph import Node, live
from ..language.ops import OPS
from ..language.shapes import DECOMPOSITIONS
from ..language.trace import PerTensor
from ..language.values import Value, leaf, select
from .body import Operand
from .hoist import Hoisted
from .kernel import Target
from .lower import POWERS, Lowering, Storage
from .noise import Noise
from .plan import Section, Stage, is_total, model_key
from .scales import EXPONENT, SCALE

Order = dict[Node, list[Node]]  # the nodes to compute, each with those to free after it
TAKEN = Operand("taken", None, "bool", STEP, "taken")


class Whole(Lowering):
    """The graph of one stage. All that the stage does not get from a total of the model, it computes itself."""

    def __init__(
        self,
        stage: Stage,
        mode: str,
        storage: Storage,
        hoisted: Hoisted | None,
        wide: str,
        follows: bool,
        skips: bool,
    ) -> None:
        """If autograd `follows` the step, a 16-bit result is first written as a number, and then as its bits.

        If the device itself `skips` steps, each array gets its old values again unless the operand `TAKEN` holds.
        """
        totals = [*filter(is_total, stage.reductions)]
        own = Section(ELEMENT, 0, totals, [], stage.stores, stage.result, columns=stage.columns)
        if storage.sparse and storage.grad != "float64":  # its repeats have been summed
            storage = storage._replace(grad="float32")
        super().__init__("", own, storage, hoisted, Target(0, wide=wide))
        self._body.sparse, self._follows, self._skips = False, follows, skips
        self._noises: dict[Shape | None, Noise] = {}
        self._shape: Shape | None = None  # of the value that is being lowered, if it has its own
        self.compiled: dict[object, Any] = {}  # what `torch.compile` has been given for it
        self._rounds: dict[int, list[tuple[list[Node], Order]]] = {}
        self.inputs: dict[Operand, Node] = {}
        self.parts: list[Node] = []  # of the totals of the model
        self.keys: list[Node] = []  # of the noise: 64-bit hashes of a few numbers, which the host computes
        self.writes = self.run(mode).writes
        for node in self._graph.nodes.values():
            self._simplify(node)
        self.fixed: Order = {}  # what does not depend on which elements are taken
        for node in (nodes := live([*self.writes.values(), *self.parts])):
            is_array = node.op == "read" and not STEP <= node.attr[0].extent <= TENSOR
            if not (is_array or node.op in ("math", "blocks", "position")) and self.fixed.keys() >= {*node.args}:
                self.fixed[node] = []
        self.order = _order([*self.writes.values(), *self.parts], self.fixed)
        self.read = [array_of(node.attr[0]) for node in nodes if node.op == "read"]
        self.arrays = dict.fromkeys(self.read, False) | dict.fromkeys(map(array_of, self.writes), True)  # if written
        self.reductions = [n for n in nodes if n.op == "math" and n.attr.op == "reduce" and n not in self.parts]
        # Whether an element's step depends neither on its place nor on its tensor, so that tensors may be joined.
        sums = [n for n in self.parts if not isinstance(model_key(n.attr), PerTensor)]
        self.is_flat = all(own.extent in (ELEMENT, MODEL, STEP) and own.role != "input" for own in self.arrays)
        self.is_flat &= all(
            n in sums or n.op not in ("math", "blocks", "unblocked", "position", "field") for n in nodes
        )

    def rounds(self, axis: int) -> list[tuple[list[Node], Order]]:
        """For a tensor that is cut along that axis: each round's reductions along it, and their order."""
        if axis in self._rounds:
            return self._rounds[axis]
        pending = [node for node in self.reductions if reduces(node.attr, axis)]
        rounds, known = [], [*self.fixed]
        while ready := [node for node in pending if set(pending).isdisjoint(live(node.args))]:
            rounds.append((ready, _order(ready, known)))
            known, pending = known + ready, [node for node in pending if node not in ready]
        rounds.append((self.parts, _order([*self.writes.values(), *self.parts], known)))
        return self._rounds.setdefault(axis, rounds)

    def _simplify(self, node: Node) -> None:
        if node.op == "convert" and node.args[0].dtype == "uint64":
            self.keys += node.args
            node.op, node.args, node.attr = "read", (), (Operand("keys", None, "uint32", STEP, ""), len(self.keys) - 1)
        if (node.op, node.dtype) == ("select", "uint32"):  # torch compares and selects slowly on a CPU
            condition, choices = node.args[0], node.args[1:]
            if condition.op == "lt" and condition.args in (choices, choices[::-1]):
                node.op, node.args = "minimum" if condition.args == choices else "maximum", choices

    def _lower(self, node: Node) -> Value:
        self._shape, dtype = node.shape, self._compute if node.extent == ELEMENT else self._wide
        result = "bool" if node.dtype == "bool" else dtype
        if node.op == "input":
            self.inputs[array_of(operand := Operand("input", node.attr, result, node.extent, repr(node)))] = node
            return self._body.read(operand)
        is_product = node.op == "pow" and node.args[1].op == "const" and node.args[1].attr in POWERS
        if not (node.args or node.op == "arange") or is_total(node) or is_product or node.op in (EXPONENT, SCALE):
            return super()._lower(node)
        op, attr = (node.op, None) if node.op in OPS and node.shape is None else ("math", node)
        args = [self._get(arg, dtype) for arg in node.args]
        args = [args[0].apply("decomposed", *args, attr=node.op)] if node.op in DECOMPOSITIONS else args
        return Value(self._graph, self._graph.add(op, tuple(arg.node for arg in args), result, attr))

    def _reduce(self, node: Node) -> None:
        terms = self._get(node.args[0], self._wide)
        self.parts.append(terms.apply("math", terms * 0.0 if node.attr[0] == "nonfinite" else terms, attr=node).node)

    def _decoded(self, format: Format, *operands: Operand) -> Value:
        if isinstance(format, Narrow):  # a library converts these more quickly, and autograd can follow it
            return self._body.read(operands[0]._replace(dtype=format.name)).to("float32")
        if not format.blockwise:
            return super()._decoded(format, *operands)
        read, slot = self._body.read, operands[0].name
        value = format.decode(*(read(own) if own.blockwise else _blocks(read(own), slot) for own in operands))
        return value.apply("unblocked", value, attr=slot)

    def _encoded(self, slot: str, value: Value, floors: bool, columns: list[Value]) -> Sequence[Value]:
        format = self._slots[slot]
        own = functools.partial(_blocks, slot=slot) if format.blockwise else lambda value: value
        return format.encode(own(value), lambda: own(self._noise.dither()), floors, *map(own, columns))

    def _store(self, slot: str, node: Node) -> None:
        format, self._shape = self._slots[slot], node.shape
        operands = self._buffers("next" if node.extent == MODEL else "state", slot, node.extent)
        if format.name in ("float32", "float64"):  # subnormals stay: it would take four operations to flush them
            return self._write(operands, [self._get(node, format.name)])
        self._follow(operands[0], node)
        super()._store(slot, node)
        if slot in self._stage.columns:
            self._write(operands[-1:], [self._values[self._stage.columns[slot]]])

    def _write_result(self, result: Node, mode: str) -> None:
        self._shape = None
        self._follow(self._param, result)
        super()._write_result(result, mode)

    def _follow(self, operand: Operand, node: Node) -> None:
        if self._follows and operand.dtype == "uint16":
            self._write([operand._replace(dtype="float32")], [self._get(node, "float32")])

    def _write(self, operands: Sequence[Operand], values: Sequence[Value], conditions: Sequence[Node] = ()) -> None:
        for operand, value in zip(operands, values, strict=True):
            for on in (self._get(node, self._compute) for node in conditions):
                value = select(_blocks(on, operand.name) if operand.blockwise else on, value, self._body.read(operand))
            value = select(self._body.read(TAKEN), value, self._body.read(operand)) if self._skips else value
            self._body.writes[operand] = value.node

    @property
    def _noise(self) -> Noise:
        """That of the shape of the value that is being lowered."""
        if (shape := self._shape) not in self._noises:
            key, count = (leaf(self._graph, "field", "uint64", name) for name in ("key", "count"))
            low, high = (leaf(self._graph, "position", "uint32", (half, shape)) for half in (0, 1))
            self._noises[shape] = Noise(key, count, low, high if self._storage.huge else None)
        return self._noises[shape]


def reduces(reduction: Node, axis: int) -> bool:
    return varies(reduction.args[0].extent, axis) and not varies(reduction.extent, axis)


def array_of(operand: Operand) -> Operand:
    """What stands for its array, which may be read both as numbers and as bits."""
    return operand._replace(dtype="")


def _blocks(value: Value, slot: Any) -> Value:
    return value.apply("blocks", value, attr=slot)


def _order(roots: list[Node], known: Collection[Node]) -> Order:
    order: Order = {node: [] for node in live(roots, known.__contains__) if node not in known}
    for arg, reader in {arg: node for node in order for arg in node.args}.items():
        order[reader] += [arg] * (arg not in roots)
    return order
