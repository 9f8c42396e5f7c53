"""Finds whether a rule keeps a parameter's first axis apart, as that of a stack of experts, and plans a part of it.

A process that holds some of the stack's matrices can then step those on its own. It has each value either *cut* along
one axis, of which it holds the same share as of the stack, or whole, if the value does not depend on the matrices.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..language.extents import TENSOR, Shape, varies
from ..language.graph import Node, live
from ..language.shapes import DECOMPOSITIONS, is_array, shape_of
from ..language.trace import Trace
from .plan import Section, is_total
from .rewriting import is_shared, rewritten
from .shard import Shard

Cut = int | None  # the axis along which a value is cut, or None if it is whole

POSITIONAL = ("arange", "uniform", "normal")  # their values follow from each element's index

# How many of a result's last axes each of these works along.
_MIXED = {"solve_triangular": 2, "argsort": 1, "take": 1, "put": 1, "diagonal": 1}


def is_uncut(node: Node) -> bool:
    """Whether it is a count or noise of which a part of a stack has all, so that its indices start at 0."""
    if node.op not in POSITIONAL or node.shape is None:
        return False
    return bool(node.shape == ((node.attr,) if node.op == "arange" else node.attr[-1]))


class Stack:
    """The ways in which each value of one path through a rule can be cut."""

    def __init__(self, trace: Trace) -> None:
        self._shape, self._count = trace.shape, trace.shape[0]
        written = [trace.result, *trace.stores.values(), *trace.starts.values()]
        reported = [node for _, node, *_ in trace.reports]
        nodes = live([trace.grad, *written, *reported, *trace.shared])
        self._ways: dict[Node, dict[Cut, list[Cut]]] = {}
        for node in nodes:
            self._add(node)
        summed = [trace.grad, *reported, *(node.args[0] for node in nodes if is_total(node))]
        self._has_totals = any(node.op == "reduce" and node.extent == TENSOR for node in nodes)
        self._is_apart = (
            all(slot.shape is None or slot.shape[:1] == trace.shape[:1] for slot in trace.slots.values())
            and all(self._root(node, False) in self._ways[node] for node in written)
            and all(self._root(node, True) in self._ways[node] for node in summed)
        )

    def suits(self, shard: Shard) -> bool:
        """Whether the processes can each step their own shard. All of them find the same answer.

        Between a tensor's calls, they can exchange its totals only if they have one plan, and so equal shards.
        """
        return self._is_apart and (shard.is_even or not self._has_totals)

    def part(self, section: Section, count: int) -> Section:
        """The section for a process that holds `count` of the matrices."""

        def shrunk(shape: Shape, axis: int) -> Shape:
            return (*shape[:axis], shape[axis] // self._count * count, *shape[axis + 1 :])

        def changes(node: Node, cut: Cut) -> dict[str, Any]:
            if cut is None or node.shape is None:
                return {}
            shape = shrunk(node.shape, cut)
            if node.op == "slice":
                return {"shape": shape, "attr": (*node.attr[:cut], range(shape[cut]), *node.attr[cut + 1 :])}
            return {"shape": shape} | ({"attr": shape} if node.op == "reshape" else {})

        for node in section.nodes():  # a plan adds nodes of its own, as to fill state
            if node not in self._ways:
                self._add(node)
        part = rewritten(section, self._root, lambda node, cut: self._ways[node][cut], changes)
        return replace(part, shape=shrunk(self._shape, 0))

    def _root(self, node: Node, is_summed: bool) -> Cut:
        """State and the parameter are cut along their first axis. A sum takes any cut: each process adds its part."""
        if not is_array(node):
            return None
        if is_summed:
            return next((cut for cut in self._ways[node] if cut is not None), -1)
        return 0 if node.shape is not None or varies(node.extent, 0) else None

    def _add(self, node: Node) -> None:
        if is_shared(node):
            self._ways[node] = {None: []}
            return
        self._ways[node] = {}
        for cut in self._candidates(node):
            cuts = self._operands(node, cut)
            if cuts is not None and all(own in self._ways[arg] for arg, own in zip(node.args, cuts, strict=True)):
                self._ways[node][cut] = cuts

    def _candidates(self, node: Node) -> Iterable[Cut]:
        if not is_array(node):
            return [None]
        if node.shape is None:
            return [0 if varies(node.extent, 0) else None]
        if node.op == "state":
            return [0] if node.shape[:1] == self._shape[:1] else []
        axes = [axis for axis, length in enumerate(node.shape) if length and length % self._count == 0]
        if node.op in (*POSITIONAL, "input"):  # a part's indices must be one run
            return [None, *(axis for axis in axes if math.prod(node.shape[:axis]) == 1)]
        return [None, *axes] if node.args else [None]

    def _operands(self, node: Node, cut: Cut) -> list[Cut] | None:
        """How the operands must be cut to give that cut of the node. None if each process would need all of them."""
        shape, given = shape_of(node, self._shape), [shape_of(arg, self._shape) for arg in node.args]
        if node.op == "reduce" and node.extent == TENSOR:
            return [self._root(node.args[0], True)]
        if cut is None or not given:
            return [None] * len(given)
        back = len(shape) - cut  # its place from the end
        if back <= _MIXED.get(node.op, 0) or (node.op in DECOMPOSITIONS and cut >= len(given[0]) - 2):
            return None
        if node.op == "reshape":
            (old,), outer = given, math.prod(shape[:cut])
            axes = [axis for axis, n in enumerate(old) if math.prod(old[:axis]) == outer and n > 1]
            return [axes[0]] if axes else None
        if node.op == "transpose":
            return [node.attr[cut]]
        if node.op == "slice":
            return [cut] if node.attr[cut] == range(given[0][cut]) else None
        if node.op == "concatenate" and node.attr == cut:
            return None
        if node.op in ("diagonal", "reduce", *DECOMPOSITIONS):
            return [cut]
        if node.op == "matmul" and back <= 2:  # rows come from the left operand, and columns from the right
            return [len(given[0]) - 2, None] if back == 2 else [None, len(given[1]) - 1]
        return [len(own) - back if len(own) >= back and own[-back] > 1 else None for own in given]
