"""The one node type, shared by the trace and by everything that the compiler makes from it."""

import operator
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .errors import Origin, rule_error


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A single assignment. Operands are made first, so `index` is a topological order."""

    op: str
    args: tuple["Node", ...]
    attr: Any
    dtype: str
    extent: int
    index: int
    origin: Origin | None
    label: str | None = None
    shape: tuple[int, ...] | None = None  # its own, if it does not have the axes of the parameter: see `shapes`

    def __repr__(self) -> str:
        operands = [f"%{arg.index}" for arg in self.args] + ([] if self.attr is None else [repr(self.attr)])
        return f"%{self.index}: {self.dtype} = {self.op}({', '.join(operands)})"


class Graph:
    """Interns nodes, which is all that sharing subexpressions takes."""

    def __init__(self, limit: int | None = None, noun: str = "operations") -> None:
        self.nodes: dict[object, Node] = {}
        self.origin: Origin | None = None
        self._limit = limit
        self._noun = noun

    def add(self, op: str, args: tuple[Node, ...], dtype: str, attr: Any = None, extent: int | None = None) -> Node:
        # By their bits, 0.0 and -0.0 stay apart and NaN finds itself.
        key = (op, args, dtype, struct.pack("d", attr) if isinstance(attr, float) else attr)
        node = self.nodes.get(key)
        if node is None:
            if len(self.nodes) == self._limit:
                raise rule_error(
                    f"the rule has more than {self._limit:,} {self._noun}. A Python loop is unrolled as it is "
                    "traced: shorten it, or use a closed form.",
                    self.origin,
                )
            if extent is None:
                extent = 0
                for arg in args:
                    extent |= arg.extent
            node = self.nodes[key] = Node(op, args, attr, dtype, extent, len(self.nodes), self.origin)
        return node


def live(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """What `roots` depend on, operands first. A node that `stop` accepts is listed without its operands."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for arg in node.args:
                if arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
    return sorted(seen, key=operator.attrgetter("index"))
