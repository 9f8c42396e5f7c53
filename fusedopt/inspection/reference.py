"""Works out a step from the rule's trace with plain NumPy, and stores nothing.

It shares no plan, loop or elementary function with the kernels, so it can judge them.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..compiler.plan import is_total, model_key
from ..language.errors import rule_error
from ..language.evaluator import Namespace, axes_in, lined_up
from ..language.extents import ELEMENT, MODEL, STEP
from ..language.graph import Node, live
from ..language.ops import OPS
from ..language.recorder import MAX_OPERATIONS
from ..language.shapes import ROUTINES, VIEWS
from ..language.trace import PerTensor
from ..runtime.tensors import FLOATS
from .linear_algebra import nudged, routine
from .shares import Share


class _NumPy(Namespace):
    xp, views, routine = np, VIEWS, staticmethod(routine)
    elementwise = {name: op.numpy for name, op in OPS.items()}  # noqa: RUF012

    def reduce(self, kind: str, terms: np.ndarray, axes: tuple[int, ...] | None) -> Any:
        return (
            np.max(terms, axes, initial=-math.inf, keepdims=True) if kind == "max" else terms.sum(axes, keepdims=True)
        )


_NUMPY = _NumPy()


class Reference:
    """A step in the kernels' own precision or, if `exact`, in float64.

    Only one tensor's values are held at a time: what a total over the model needs is worked out again after it.
    """

    def __init__(self, shares: Sequence[Share], exact: bool, nudge: float = 0.0) -> None:
        """With a `nudge`, each matrix routine errs by that many of the roundings that its library may make."""
        self.shares, self._exact, self._nudge = shares, exact, nudge
        self.totals: dict[Hashable, Any] = {}  # over the model; a report's key is its name
        self.terms: dict[Hashable, list[tuple[Share, Node]]] = {}  # the reductions that each of those joins
        self._add_up_model()

    def walk(self, share: Share, roots: Sequence[Node]) -> Iterator[tuple[Node, np.ndarray, list[np.ndarray]]]:
        """Each node that `roots` need, with its value and its operands'. Values are shaped as `axes_in` says."""
        nodes = live(roots, is_total)
        readers = Counter(arg for node in nodes if not is_total(node) for arg in node.args)
        values: dict[Node, np.ndarray] = {}
        for node in nodes:
            args = () if is_total(node) else node.args
            dtype = self._dtype(share, args[0] if node.op == "reduce" and args else node)
            with np.errstate(all="ignore"):
                operands = [values[a] if a.dtype == "bool" else values[a].astype(dtype, copy=False) for a in args]
                operands = [lined_up(node, *pair) for pair in zip(args, operands, strict=True)]
                value = np.asarray(self._value(share, node, operands, dtype))
                value = value.astype("bool" if node.dtype == "bool" else self._dtype(share, node), copy=False)
            values[node] = np.broadcast_to(value, axes_in(node, share.shape))
            yield node, values[node], operands
            readers.subtract(args)
            for arg in {arg for arg in args if not readers[arg]}:
                del values[arg]

    def values(self, share: Share, roots: Sequence[Node]) -> list[np.ndarray]:
        found = {node: value for node, value, _ in self.walk(share, roots) if node in roots}
        return [found[node] for node in roots]

    def _dtype(self, share: Share, node: Node) -> str:
        if self._exact or node.extent == STEP:
            return "float64"
        return share.compute if node.extent == ELEMENT else share.tensor.backend.target.wide

    def _value(self, share: Share, node: Node, operands: list[np.ndarray], dtype: str) -> Any:
        if is_total(node):
            return self.totals[model_key(node)]
        if node.op == "reduce":
            operands = [operands[0].astype(self._dtype(share, node))]
        if node.op in ROUTINES:
            is_rounded = (
                node.attr == "bfloat16" and share.compute == "float32" and share.tensor.backend.routines.bfloat16
            )
            error = self._nudge * (FLOATS["bfloat16"] / 16 if is_rounded else FLOATS[share.compute])
            operands = nudged(node, operands, error) if error else operands
        if node.op == "arange":
            return np.arange(node.attr)
        return _NUMPY.apply(node, operands, share.shape) if node.args else share.leaf(node, dtype)

    def _add_up_model(self) -> None:
        """As in the runtime, a term that is alike for all tensors is counted once."""
        pending: dict[Hashable, list[tuple[Share, Node]]] = {}
        claimed: dict[Hashable, Share] = {}
        for share in self.shares:
            for node in filter(is_total, live([*(node for _, node in outputs_of(share)), *share.trace.shared])):
                if node.args[0].extent not in (STEP, MODEL) or claimed.setdefault(model_key(node), share) is share:
                    pending.setdefault(model_key(node), []).append((share, node))
        needs = {
            key: {model_key(n) for n in live([node.args[0] for _, node in terms], is_total) if is_total(n)}
            for key, terms in pending.items()
        }
        while pending:
            key = next((key for key in pending if needs[key] <= self.totals.keys()), None)
            if key is None:
                raise rule_error(
                    'tensors reach the reductions with per="model" in different orders. Take them in one order.',
                    next(iter(pending.values()))[0][1].origin,
                )
            terms = self.terms[key] = pending.pop(key)
            kind = terms[0][1].attr[0]
            with np.errstate(all="ignore"):
                parts = [_total(kind, self.values(s, n.args)[0].astype(self._dtype(s, n))) for s, n in terms]
                self.totals[key] = (np.max if kind == "max" else np.sum)([part.reshape(()) for part in parts])


def outputs_of(share: Share) -> list[tuple[str, Node]]:
    """What the step writes or reports, by the name that users know."""
    trace = share.trace
    return [
        ("p", trace.result),
        *((f"s.{name}", node) for name, node in trace.stores.items()),
        *(_report(key, node, i) for i, (key, node) in enumerate(trace.reports)),
    ]


def _report(key: str | PerTensor, node: Node, number: int) -> tuple[str, Node]:
    if isinstance(key, PerTensor):
        return f'the report "{key.name}"', node
    total = Node("reduce", (node,), ("sum", MODEL, key), "float", MODEL, MAX_OPERATIONS + number, node.origin, key)
    return f'the report "{key}"', total


def _total(kind: str, terms: np.ndarray) -> Any:
    return _NUMPY.reduce(kind, terms * terms if kind == "squares" else terms, None)
