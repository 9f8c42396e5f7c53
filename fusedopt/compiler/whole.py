"""Lowers a stage for evaluation with whole arrays: only formats, rounding and noise become primitives.

Beside the ops of a body, its graph has `math`, whose `attr` is the node of the trace that it stands for.
"""

from collections.abc import Sequence
from typing import Any

from ..language.evaluator import last_uses
from ..language.extents import ELEMENT, MODEL, Shape, varies
from ..language.graph import Node, live
from ..language.shapes import VIEWS
from ..language.values import Value, leaf, select
from .body import Operand
from .hoist import Hoisted
from .kernel import Target
from .lower import POWERS, Lowering, Storage
from .noise import Noise
from .plan import Section, Stage, is_total
from .scales import EXPONENT, SCALE

Order = dict[Node, list[Node]]  # the nodes to compute, each with those to free after it


class Whole(Lowering):
    """The graph of one stage. All that the stage does not get from a total of the model, it computes itself."""

    def __init__(
        self,
        stage: Stage,
        mode: str,
        storage: Storage,
        hoisted: Hoisted | None,
        target: Target,
        shapes: dict[str, Shape | None],
    ) -> None:
        """`shapes` has each slot's own shape, if it has one."""
        own = Section(ELEMENT, 0, [*filter(is_total, stage.reductions)], [], stage.stores, stage.result)
        own.columns = stage.columns
        if storage.sparse and storage.grad != "float64":  # its repeats have been summed
            storage = storage._replace(grad="float32")
        super().__init__("", own, storage, hoisted, target)
        self._body.sparse = False
        self._shapes, self._noises = shapes, dict[Shape | None, Noise]()
        self._shape: Shape | None = None  # of the value that is being lowered, if it has its own
        self.slot_of: dict[Node, str] = {}  # whose blocks each `block_max` runs over
        self.inputs: dict[Operand, Node] = {}
        body = self.run(mode)
        self.writes, self.sums = body.writes, body.sums
        self.views = {operand for operand, node in body.writes.items() if _is_view(node)}  # of what may be written too
        # The keys of the noise are 64-bit hashes of a few numbers, which the host computes.
        narrowed = [node for node in body.nodes if node.op == "convert" and node.args[0].dtype == "uint64"]
        self.keys = [node for node in narrowed if all(n.args or n.op in ("field", "const") for n in live([node]))]
        kept = {*body.writes.values(), *(node for _, node in body.sums.values())}
        self.nodes = live(kept, self.keys.__contains__)
        self.freed = _order(kept, {*self.keys})
        self.rounds = _rounds(self.nodes, kept, {*self.keys})
        self.operands = list(dict.fromkeys(node.attr[0] for node in self.nodes if node.op == "read"))
        self.reductions = [node.attr for node in self.nodes if node.op == "math" and node.attr.op == "reduce"]

    def _lower(self, node: Node) -> Value:
        self._shape, dtype = node.shape, self._compute if node.extent == ELEMENT else self._wide
        is_product = node.op == "pow" and node.args[1].op == "const" and node.args[1].attr in POWERS
        if node.op == "input":
            operand = Operand("input", node.attr, "bool" if node.dtype == "bool" else dtype, node.extent, repr(node))
            self.inputs[operand] = node
            return self._body.read(operand)
        if not (node.args or node.op == "arange") or is_total(node) or is_product or node.op in (EXPONENT, SCALE):
            return super()._lower(node)
        operands = tuple(self._get(arg, dtype).node for arg in node.args)
        return Value(self._graph, self._graph.add("math", operands, "bool" if node.dtype == "bool" else dtype, node))

    def _store(self, slot: str, node: Node) -> None:
        format, before = self._slots[slot], len(self._graph.nodes)
        operands = self._buffers("next" if node.extent == MODEL else "state", slot, node.extent)
        if format.name in ("float32", "float64"):  # subnormals stay: it would take four operations to flush them
            return self._write(
                operands, [self._get(node, self._compute if node.extent == ELEMENT else self._wide).to(format.name)]
            )
        self._shape = self._shapes[slot]
        super()._store(slot, node)
        self.slot_of |= dict.fromkeys(list(self._graph.nodes.values())[before:], slot)
        if slot in self._stage.columns:
            self._write(operands[-1:], [self._values[self._stage.columns[slot]]])
        self._shape = None

    def _write(self, operands: Sequence[Operand], values: Sequence[Value], conditions: Sequence[Node] = ()) -> None:
        for condition in (self._get(node, self._compute) for node in conditions):
            values = [select(condition, new, self._body.read(own)) for own, new in zip(operands, values, strict=True)]
        super()._write(operands, values)

    def _write_result(self, result: Any, mode: str) -> None:
        self._shape = None
        super()._write_result(result, mode)

    @property
    def _noise(self) -> Noise:
        """That of the shape of the value that is being lowered."""
        if (shape := self._shape) not in self._noises:
            key, count = (leaf(self._graph, "field", "uint64", name) for name in ("key", "count"))
            low, high = (leaf(self._graph, "position", "uint32", (half, shape)) for half in (0, 1))
            self._noises[shape] = Noise(key, count, low, high if self._storage.huge else None)
        return self._noises[shape]


def _order(roots: set[Node], known: set[Node]) -> Order:
    return last_uses([node for node in live(roots, known.__contains__) if node not in known], roots)


def _rounds(nodes: list[Node], roots: set[Node], known: set[Node]) -> list[tuple[set[Node], Order]]:
    """For a tensor that is cut along its first axis: each round's reductions down that axis, and last the `roots`."""
    reductions = [node for node in nodes if node.op == "math" and node.attr.op == "reduce"]
    pending = {n for n in reductions if varies(n.attr.args[0].extent, 0) and not varies(n.attr.extent, 0)}
    rounds = []
    while ready := {node for node in pending if pending.isdisjoint(live(node.args))}:
        rounds.append((ready, _order(ready, known)))
        known, pending = known | ready, pending - ready
    return [*rounds, (roots, _order(roots, known))]


def _is_view(node: Node) -> bool:
    while node.op == "math" and node.attr.op in (*VIEWS, "spread", "reduce"):
        node = node.args[0]
    return node.op == "read"
