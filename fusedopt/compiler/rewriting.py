"""Copies a section's graph, where one node may be wanted in several ways."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..language.extents import MODEL, STEP
from ..language.graph import Node
from ..language.recorder import MAX_OPERATIONS
from .plan import Section

Way = TypeVar("Way", bound=Hashable)


def is_shared(node: Node) -> bool:
    """Whether it is one value for all tensors, which a section only reads."""
    return node.extent in (STEP, MODEL)


def rewritten(
    section: Section,
    way_of: Callable[[Node, bool], Way],
    operands: Callable[[Node, Way], Sequence[Way]],
    changes: Callable[[Node, Way], dict[str, Any]],
) -> Section:
    """A section that has a copy of each node for each way in which it is wanted.

    `way_of` gives the way of a root, and is told whether that is summed. `operands` gives the ways of a node's
    operands, and `changes` the fields in which its copy differs.
    """
    summed = [(node.args[0], way_of(node.args[0], True)) for node in section.reductions]
    written = {node: way_of(node, False) for node in (*section.stores.values(), section.result) if node}
    wanted: dict[Node, dict[Way, Sequence[Way]]] = {node: {} for node in section.nodes()}
    pending = [*summed, *written.items()]
    while pending:
        node, way = pending.pop()
        if way not in wanted[node]:
            ways = wanted[node][way] = () if is_shared(node) else operands(node, way)
            pending += zip(node.args, ways, strict=False)
    copies: dict[tuple[Node, Way], Node] = {}
    for node, own in wanted.items():
        for way, ways in own.items():
            fields: dict[str, Any] = {"args": tuple(map(copies.__getitem__, zip(node.args, ways, strict=False)))}
            copies[node, way] = (
                node
                if is_shared(node)
                else replace(node, index=MAX_OPERATIONS + len(copies), **fields | changes(node, way))
            )
    return replace(
        section,
        reductions=[replace(node, args=(copies[root],)) for node, root in zip(section.reductions, summed, strict=True)],
        stores={slot: copies[node, written[node]] for slot, node in section.stores.items()},
        result=section.result and copies[section.result, written[section.result]],
    )
