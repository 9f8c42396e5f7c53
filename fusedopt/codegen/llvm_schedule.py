"""Orders the work of a CPU's long loop so that slow results are asked for well before they are used.

A CPU holds only a few dozen instructions that wait for operands. Those behind a root, a division or a block's maximum
fill these places, and then nothing else can start. LLVM orders instructions to save registers, and does not mind that.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..compiler.kernel import BLOCKS, COLUMN, Kernel, is_vector
from ..language.graph import Node, live

_PIPELINED_LANES = 32  # four registers of AVX2, for which it was tuned. A CPU overlaps shorter turns itself
_MOST_CARRIED = 4  # vectors. Each is stored and loaded again, and takes stack
_CHEAP = ("splat", "parts", "convert", "bitcast", "shl", "shr")  # done again, as they merge with their neighbours


class Halves(NamedTuple):
    """The nodes of the loop over columns, for software pipelining. Some are in both halves."""

    early: list[Node]
    carried: list[Node]  # the early ones whose values the late ones use
    late: list[Node]


def halves_of(kernel: Kernel) -> Halves | None:
    """What follows the first roots and divisions is late, and runs a turn behind. None if the loop would not gain."""
    ops = {node.op for node in kernel.nodes}
    if kernel.lanes != _PIPELINED_LANES or kernel.guard or ops & {"fold", "reduce", "block_max"}:
        return None
    nodes = kernel.within(COLUMN)
    slow = {node for node in nodes if node.op in ("sqrt", "div") and is_vector(node)}
    if not (waiting := _after(slow, nodes)):
        return None

    inner = set(nodes)
    effects = inner - {arg for node in nodes for arg in node.args}
    written = {node.attr for node in effects - waiting if node.op != "prefetch"}
    overwritten = {node for node in nodes if _is_load(node) and node.attr in written}
    early = inner.intersection(live((slow - waiting) | (effects - waiting) | overwritten))
    # Addresses are found again, and so are conditions, which LLVM would store as bytes.
    kept = {node for node in early if node.dtype not in ("int64", "bool") and node.op not in _CHEAP} | overwritten
    late = inner.intersection(live(effects & waiting, kept.__contains__))
    if sum(map(is_vector, late & kept)) > _MOST_CARRIED:
        return None
    return Halves(*([node for node in nodes if node in own] for own in (early, late & kept, late - kept)))


def phases_of(kernel: Kernel) -> list[list[Node]]:
    """The loop over columns in parts, which LLVM must not mix. There are several if it encodes blocks.

    First comes all that needs no element, then the roots and the blocks' math, then the stores that need none of that
    math, and last the codes.
    """
    nodes = kernel.within(COLUMN)
    maxima = {node for node in nodes if node.op == "block_max"}
    if kernel.repeats or not maxima:
        return [nodes]
    loads = {node for node in nodes if _is_load(node) and is_vector(node)}
    inner, stores = set(nodes), {node for node in nodes if node.op.startswith("store")}
    goals = [
        inner - loads - _after(loads, nodes) - stores,
        {node for node in nodes if node.extent & BLOCKS or node.op == "sqrt"} - stores,
        loads | (stores - _after(maxima, nodes)),
    ]
    # A condition or a splat is cheap beside its users, and dear to carry from one phase to another.
    goals = [{node for node in own if node.dtype != "bool" and node.op not in ("splat", "parts")} for own in goals]
    phases, done = [], set[Node]()
    for own in [*goals, inner - {arg for node in nodes for arg in node.args}]:
        needed = inner.intersection(live(own, done.__contains__)) - done
        phases.append([node for node in nodes if node in needed])
        done |= {node for node in needed if node.dtype != "bool" or node.op == "splat"}
    return phases


def _is_load(node: Node) -> bool:
    return node.op.startswith(("load", "gather"))


def _after(sources: set[Node], nodes: Iterable[Node]) -> set[Node]:
    """The nodes that depend on any of the sources."""
    found: set[Node] = set()
    for node in nodes:
        if any(arg in sources or arg in found for arg in node.args):
            found.add(node)
    return found
