"""Software pipelining: what follows a loop's first roots and divisions runs one turn behind the rest.

A CPU holds only a few dozen instructions that wait for operands. In a long loop, those behind a root fill these places,
and then nothing else can start. A turn later their operands are ready.
"""

from typing import NamedTuple

from ..compiler.kernel import BLOCKS, COLUMN, LANES, Kernel, is_vector
from ..language.graph import Node, live

_LEAST_LANES = 32  # a shorter vector is one register, or two, and a CPU overlaps such turns itself
_MOST_CARRIED = 4  # vectors. Each is stored and loaded again, and takes stack
_CHEAP = ("splat", "parts", "convert", "bitcast", "shl", "shr")  # done again, as they merge with their neighbours


class Halves(NamedTuple):
    """The nodes of the loop over columns. Some are in both halves."""

    early: list[Node]
    carried: list[Node]  # the early ones whose values the late ones use
    late: list[Node]


def halves_of(kernel: Kernel) -> Halves | None:
    """None if the loop would not gain. One that encodes blocks is bound by the number of its instructions."""
    if (
        kernel.lanes < _LEAST_LANES
        or kernel.guard
        or any(n.op in ("fold", "reduce", "block_max") for n in kernel.nodes)
    ):
        return None
    nodes, slow, waiting = kernel.within(COLUMN), set[Node](), set[Node]()
    for node in nodes:
        if any(arg in slow or arg in waiting for arg in node.args):
            waiting.add(node)
        elif node.op in ("sqrt", "div") and is_vector(node):
            slow.add(node)
    if not slow:
        return None

    inner = set(nodes)
    effects = inner - {arg for node in nodes for arg in node.args}
    written = {node.attr for node in effects - waiting if node.op != "prefetch"}
    overwritten = {node for node in nodes if node.op.startswith(("load", "gather")) and node.attr in written}
    early = inner.intersection(live(slow | (effects - waiting) | overwritten))
    kept = {n for n in early if n.extent & (LANES | BLOCKS) and n.dtype != "bool" and n.op not in _CHEAP} | overwritten
    late = inner.intersection(live(effects & waiting, kept.__contains__))
    if len(late & kept) > _MOST_CARRIED:
        return None
    return Halves(*([node for node in nodes if node in own] for own in (early, late & kept, late - kept)))
