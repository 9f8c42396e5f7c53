"""Follows each NaN or infinity that a step would write back to the operation that first gave it.

Every value that is not finite carries a mark: one integer that orders the operations, and says which and where.
A value that the rule discards, as the unused side of a `where`, takes its mark with it.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.plan import is_total, model_key
from ..language.evaluator import axes_in, axes_of, lined_up
from ..language.extents import ELEMENT, MODEL, STEP, has_axes, within
from ..language.formula import formula, name_of
from ..language.graph import Node, live
from ..language.shapes import ROUTINES, VIEWS
from .reference import Reference, outputs_of
from .shares import Share

_PLACE_BITS, _NODE_BITS = 48, 14
_ARRIVED = 1 << (_PLACE_BITS + _NODE_BITS)  # the operation only passed on what an array held already
_FINE = np.iinfo(np.int64).max
_ARRAYS = ("param", "grad", "state", "input")
_MOVING = (*VIEWS, *ROUTINES, "concatenate")


class Cause(NamedTuple):
    share: Share
    node: Node
    place: tuple[int, ...]
    arrived: bool


class Fault(NamedTuple):
    """The first cause of what is not finite in one tensor's step."""

    share: Share
    cause: Cause
    spoiled: dict[str, int]  # how many values of each output are not finite


class Blame:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._totals: dict[Hashable, Cause | None] = {}

    def fault(self, share: Share) -> Fault | None:
        outputs = outputs_of(share)
        marks = self._marks(share, [node for _, node in outputs])
        spoiled = {name: int((marks[node] != _FINE).sum()) for name, node in outputs if node in marks}
        return Fault(share, self._first(share, marks), spoiled) if spoiled else None

    def account(self, cause: Cause) -> list[str]:
        """The line of the rule, the operation, and the values that met there."""
        share, node, place, _ = cause
        if is_total(node):
            lines = [*_quote(node), f"{formula(node)} is {self._reference.totals[model_key(node)]} for the model"]
            if cause.arrived:
                value = _at(self._reference.values(share, node.args)[0], place)
                lines += [f'with {_name(node.args[0])} = {value} for "{share.tensor.name}" at {share.index(place)}']
            return lines
        if node.op in _MOVING:
            return self._account_of_whole(share, node, place)
        near = set(live([node], _moves_values))
        steps = (step for step in self._reference.walk(share, [node]) if step[0] in near)
        seen = {n: (_at(value, place), [_at(x, place) for x in own]) for n, value, own in steps}
        value, operands = seen[node]
        shown = {} if node.op == "reduce" else dict(zip(node.args, operands, strict=True))
        shown |= {n: seen[n][0] for n in seen if n.op in _ARRAYS and within(n.extent, node.extent)}
        if node.extent == STEP:
            shown |= {n: seen[n][0] for n in _sources(node)}
        values = ", ".join(f"{_name(n)} = {x!s}" for n, x in shown.items() if n.op != "const")
        where = "on this step" if node.extent == STEP else "for the model" if node.extent == MODEL else None
        at = f" at {share.index(place, node.extent)}" if node.extent == ELEMENT or has_axes(node.extent) else ""
        at = at if node.shape is None else f" at {list(place)} of its shape {node.shape}"
        where = where or f'for "{share.tensor.name}"{at}'
        return [*_quote(node), f"{formula(node)} is {value} {where}", *[f"with {values}"] * bool(values)]

    def _account_of_whole(self, share: Share, node: Node, place: Sequence[int]) -> list[str]:
        *_, (_, value, operands) = self._reference.walk(share, [node])
        sizes = (f"{_name(arg)} up to {abs(x).max(initial=0)!s}" for arg, x in zip(node.args, operands, strict=True))
        found = f'{formula(node)} is {value[tuple(place)]} for "{share.tensor.name}" at {list(place)}'
        return [*_quote(node), f"{found} of its shape {node.shape}", f"with {', '.join(dict.fromkeys(sizes))}"]

    def _marks(self, share: Share, roots: Sequence[Node]) -> dict[Node, np.ndarray]:
        """Of those `roots` that have any."""
        marks: dict[Node, np.ndarray] = {}
        last_reader = {arg: node for node in live(roots, is_total) for arg in node.args}
        for node, value, operands in self._reference.walk(share, roots):
            if node.args and node.dtype != "bool" and not (finite := np.isfinite(value)).all():
                own = (node.index << _PLACE_BITS) + np.arange(value.size).reshape(value.shape)
                if is_total(node):
                    cause = self._cause_of_total(node)
                    mark = own + _ARRIVED * bool(cause and cause.arrived)
                else:
                    mark = _passed_on(share, node, operands, marks, own)
                marks[node] = np.where(finite, _FINE, mark)
            for arg in (arg for arg in node.args if last_reader[arg] is node and arg not in roots):
                marks.pop(arg, None)
        return {node: marks[node] for node in roots if node in marks}

    def _first(self, share: Share, marks: dict[Node, np.ndarray]) -> Cause:
        arrived, mark = divmod(min(int(own.min()) for own in marks.values()), _ARRIVED)
        index, flat = divmod(mark, 1 << _PLACE_BITS)
        node = next(node for node in live(marks, is_total) if node.index == index)
        place = tuple(map(int, np.unravel_index(flat, axes_in(node, share.shape))))
        return (self._cause_of_total(node) if is_total(node) else None) or Cause(share, node, place, bool(arrived))

    def _cause_of_total(self, total: Node) -> Cause | None:
        """In whichever tensor it lies. None if the terms are finite, and the total overflowed."""
        key = model_key(total)
        if key not in self._totals:
            causes = []
            for share, node in self._reference.terms[key]:
                if marks := self._marks(share, node.args):
                    causes.append(self._first(share, marks))
                elif node.args[0].op in _ARRAYS:
                    bad = np.argwhere(~np.isfinite(self._reference.values(share, node.args)[0]))
                    causes += [Cause(share, node, tuple(place), True) for place in bad[:1].tolist()]
            self._totals[key] = min(causes, key=lambda cause: cause.arrived, default=None)
        return self._totals[key]


def _passed_on(
    share: Share, node: Node, operands: list[np.ndarray], marks: dict[Node, np.ndarray], own: np.ndarray
) -> np.ndarray:
    """The earliest mark among the operands that count, or else the node's own."""
    earliest: Any = _FINE
    arrived: Any = np.False_
    if node.op in VIEWS:
        return VIEWS[node.op](marks[node.args[0]], node.attr) if node.args[0] in marks else own + _ARRIVED
    if node.op == "concatenate":
        parts = [marks.get(arg, np.full(x.shape, _FINE)) for arg, x in zip(node.args, operands, strict=True)]
        earliest = np.concatenate(parts, node.attr)
        return np.where(earliest != _FINE, earliest, own + _ARRIVED)
    if node.op in ROUTINES:  # each result may depend on any value of the operands
        earliest = min((marks[arg].min() for arg in node.args if arg in marks), default=_FINE)
        arrived = not all(np.isfinite(operand).all() for operand in operands)
        return np.where(earliest != _FINE, earliest, own + _ARRIVED * arrived)
    # Beside a NaN an infinity is innocent, as the open bound in `minimum(x, inf)` is.
    has_nan = functools.reduce(np.logical_or, map(np.isnan, operands))
    for i, (arg, operand) in enumerate(zip(node.args, operands, strict=True)):
        counts = operands[0] == (i == 1) if node.op == "where" else np.isnan(operand) | ~has_nan
        if arg in marks:
            earliest = np.minimum(earliest, np.where(counts, lined_up(node, arg, marks[arg]), _FINE))
        elif arg.op in _ARRAYS:
            arrived = arrived | (counts & ~np.isfinite(operand))
    if node.op == "reduce":
        whole, axes = operands[0].shape, axes_of(node, share.shape)
        earliest = np.broadcast_to(earliest, whole).min(axes, initial=_FINE).reshape(own.shape)
        arrived = np.broadcast_to(arrived, whole).any(axes).reshape(own.shape)
    return np.where(earliest != _FINE, earliest, own + _ARRIVED * arrived)


def _sources(node: Node) -> list[Node]:
    """The hyperparameters and counts behind a step-wide value, with `t` in place of the count that it is made from."""

    def is_count(own: Node) -> bool:
        return own.op == "count" or (own.op == "add" and own.args[0].op == "count")

    return [own for own in live([node], is_count) if own.op == "hyper" or is_count(own)]


def _moves_values(node: Node) -> bool:
    """Whether its operands' places are not its own."""
    return node.op in _MOVING or (node.op == "reduce" and node.args[0].shape is not None)


def _at(values: np.ndarray, place: Sequence[int]) -> object:
    """As the values broadcast: from the last axis back."""
    index = [
        i if i < size else 0 for i, size in zip([*place[::-1], *[0] * values.ndim], values.shape[::-1], strict=False)
    ]
    return values[tuple(index[::-1])] if values.size else 0


def _name(node: Node) -> str:
    return f"s.{node.attr}" if node.op == "state" else name_of(node, 3)


def _quote(node: Node) -> list[str]:
    return [f"{node.origin}   {node.origin.text}".rstrip()] if node.origin else []
