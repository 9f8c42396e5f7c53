"""Lowers a stage once for all the traces that have one like it.

A rule that reads its parameter's shape is traced for each shape. Lengths and strides are run-time values of a kernel,
so the stages of those traces differ only in which buffers and totals they name.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..language.extents import STEP
from ..language.graph import Node
from .body import Body, Operand
from .buffers import Access
from .hoist import Hoisted, label_of
from .kernel import Target
from .layout import Pattern
from .loops import Looped, build_loops
from .lower import Storage, lower
from .plan import Stage


@dataclass(eq=False)
class _Original:
    body: Body
    names: list[Hashable]  # the nodes and accesses of the stage that it was lowered from
    loops: dict[Pattern, Looped] = field(default_factory=dict)


class Lowered:
    """A stage's body, which may have been lowered from another stage."""

    def __init__(self, original: _Original, names: list[Hashable]) -> None:
        self.body, self._original, own = original.body, original, dict(zip(original.names, names, strict=True))
        # Each of the body's operands, under this stage's name for it.
        self.operands: dict[Operand, Operand] = {
            operand: operand._replace(name=own[operand.name]) if isinstance(operand.name, Node | Access) else operand
            for operand in self.body.operands
        }
        self._loops: dict[Pattern, Looped] = {}

    def loops(self, pattern: Pattern) -> Looped:
        if pattern not in self._loops:
            shared = self._original.loops
            first = shared.get(pattern) or shared.setdefault(pattern, build_loops(self.body, pattern))
            streams = tuple([self.operands.get(operand, operand) for operand in first.streams])
            self._loops[pattern] = Looped(first.kernel, streams, first.fields)
        return self._loops[pattern]


class Bodies:
    """The bodies of one rule's stages, for as long as a plan uses them."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[Hashable, _Original] = weakref.WeakValueDictionary()

    def lower(
        self, title: str, stage: Stage, mode: str, storage: Storage, hoisted: Hoisted | None, target: Target
    ) -> Lowered:
        outline = _Outline(stage, hoisted)
        key, names = (title, mode, storage, target, outline.key), list(outline.numbers)
        if (original := self._known.get(key)) is None:
            original = self._known[key] = _Original(lower(title, stage, mode, storage, hoisted, target), names)
        return Lowered(original, names)


class _Outline:
    """All of a stage but its lengths, with a number in place of each node and access."""

    def __init__(self, stage: Stage, hoisted: Hoisted | None) -> None:
        self.numbers: dict[Hashable, int] = {}
        self._hoisted = hoisted
        nodes = [self._node(node, stage.loads(node)) for node in stage.nodes()]
        nodes += [self._node(node, False) for node in stage.reductions]
        fields = {each.name: getattr(stage, each.name) for each in dataclasses.fields(stage)}
        fields["shape"] = bool(fields.get("shape"))
        self.key = tuple(nodes), self._plain(fields)

    def _node(self, node: Node, is_loaded: bool) -> Hashable:
        common = self._plain(node), node.op, node.dtype, node.extent, node.label, node.origin
        if node.extent == STEP:
            assert self._hoisted
            value = repr(node.attr) if self._hoisted.is_literal(node) else self._hoisted.scalars.get(node)
            return common, value, label_of(node)
        # These hold lengths, which no kernel is made with.
        attr = None if node.op in ("spread", "arange") else node.attr[0] if node.op == "reduce" else node.attr
        return common, self._plain(attr), None if is_loaded else tuple(map(self._plain, node.args))

    def _plain(self, value: object) -> Hashable:
        if isinstance(value, Node):
            return self.numbers.setdefault(value, len(self.numbers))
        if isinstance(value, Access):
            number = self.numbers.setdefault(value, len(self.numbers))
            return number, value.extent, value.buffer.dtype, value.buffer.label
        if isinstance(value, dict):
            return tuple(map(self._plain, value.items()))
        if isinstance(value, list | tuple):
            return tuple(map(self._plain, value))
        return value
