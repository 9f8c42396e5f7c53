"""`when`: runs an inner rule only where a condition holds.

It leaves ordinary `where` nodes in the trace, so whatever evaluates a trace gets the right values. Their `attr` is
`WHEN`, from which the compiler knows to keep the stored bits, and to skip what is off.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from . import extents
from .errors import rule_error
from .expr import Expr, Operand, node_of, recorder_for
from .extents import ELEMENT, MODEL, STEP, TENSOR
from .graph import Node, live
from .recorder import Recorder
from .reductions import reduce
from .shapes import is_array
from .state import Inner, revise_state
from .trace import Slot

WHEN = "when"
_WHOLE = (STEP, MODEL, TENSOR)  # the extents that do not vary within a tensor


def when(condition: Operand, inner: Inner, p: Operand, g: Operand, /, **overrides: Any) -> Expr:
    """In a wrapper, in place of `inner(p, g)`: the inner rule's new weight where the condition holds, and else `p`.

    Where it fails, the weight and the inner rule's state keep their bits, and kernels skip a row or tensor that is off.
    The inner rule's sums see a gradient of zero there. State that several elements share changes if any of them is on.
    The inner rule's count advances either way.
    """
    recorder = recorder_for("fo.when")
    if not isinstance(inner, Inner):
        raise rule_error("fo.when takes a condition and the wrapper's inner rule: fo.when(condition, inner, p, g).")
    on = node_of(condition, recorder)
    on = recorder.aligned(on) if recorder.subspace is None else on
    on = recorder.condition(on if on.dtype == "bool" else recorder.number(on))
    recorder.spread(recorder.number(on), ELEMENT, recorder.subspace, "the parameter of fo.when")  # checks its shape
    weight, grad = (recorder.for_each_weight(node_of(x, recorder)) for x in (p, g))
    grad = recorder.for_each_weight(recorder.apply("where", on, grad, recorder.constant(0.0)))
    result = node_of(inner(Expr(recorder, weight), Expr(recorder, grad), **overrides), recorder)

    def keep(name: str, slot: Slot, new: Node, old: Node) -> tuple[Slot, Node]:
        varying = _extent_of(recorder, on)
        is_of_all = varying not in _WHOLE and slot.extent & varying in _WHOLE  # no part of it belongs to what is off
        if not is_of_all and any(node.op == "grad" for node in live([old])):
            raise rule_error(
                f"the state {name!r} starts from the first gradient, so what fo.when turns off would get no start. "
                "Start it from a number or from p."
            )
        kept = _choose(recorder, _for_state(recorder, on, name, slot), new, old)
        rows = extents.along(0)  # in any case, as a later step may give a mask in place of a flag
        return replace(slot, condition=rows | varying | (slot.condition or 0)), kept

    revise_state(inner, keep)
    return Expr(recorder, _choose(recorder, on, recorder.for_each_weight(result), weight))


def _choose(recorder: Recorder, on: Node, new: Node, old: Node) -> Node:
    if new is old:
        return old
    if on.shape is not None and old.shape is None:  # so that the result has the parameter's axes, as `old` has
        on = recorder.condition(recorder.spread(recorder.number(on), old.extent))
    return recorder.add("where", (on, new, old), "float", WHEN, old.extent, old.shape)


def _extent_of(recorder: Recorder, on: Node) -> int:
    """The axes of the running rule's `p` along which the condition varies."""
    if on.shape is None:
        return on.extent
    ndim = len(recorder.shape if recorder.subspace is None else recorder.subspace)
    axes = [ndim + axis for axis in range(-len(on.shape), 0) if on.shape[axis] != 1]
    return extents.canonical(extents.along(*axes), ndim)


def _for_state(recorder: Recorder, on: Node, name: str, slot: Slot) -> Node:
    """For each value of the state, whether any of the elements that it serves is on."""
    if slot.shape is not None and slot.shape == recorder.subspace:
        return on
    if slot.shape is not None and _extent_of(recorder, on) not in _WHOLE:
        raise rule_error(
            f"the state {name!r} has a shape of its own, {slot.shape}, so fo.when cannot keep a part of it. Give a "
            "condition for the whole tensor, or an element-wise rule."
        )
    target = slot.extent if slot.shape is None else TENSOR
    if target == ELEMENT or (on.shape is None and extents.within(on.extent, target)):
        return on
    number = recorder.number(on)
    if on.shape is not None and is_array(on) and extents.has_axes(target):
        number = recorder.spread(number, ELEMENT)
    return recorder.apply("lt", recorder.constant(0.0), reduce(recorder, "max", number, target))


def conditions_of(node: Node, slot: str | None = None) -> tuple[list[Node], Node]:
    """For the new value of a slot, or else of the weight: the conditions that it is stored under, and its value then.

    Where any of the conditions fails, what is stored must keep its bits. The outermost comes first.
    """
    conditions, own = [], ("param", None) if slot is None else ("state", slot)
    while (node.op, node.attr) == ("where", WHEN) and (node.args[2].op, node.args[2].attr) == own:
        conditions.append(node.args[0])
        node = node.args[1]
    return conditions, node


def where_on(stores: Mapping[str, Node]) -> dict[str, Node]:
    """The new value of each slot where all its conditions hold."""
    return {slot: conditions_of(node, slot)[1] for slot, node in stores.items()}
