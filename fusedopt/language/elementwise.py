"""Finds what a rule needs beyond the values of each element, which a flattened or cut tensor cannot give it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from .errors import RuleError
from .extents import ELEMENT, MODEL
from .graph import live
from .paths import MAX_NEARBY_PATHS, trace_and_assumptions
from .recorder import Undecided
from .rule import Layer
from .trace import Situation, Trace
from .tracer import Tracer


class Need(NamedTuple):
    what: str  # completes "the rule ..."
    is_of_model: bool = False  # if so, it does not matter where one tensor ends and the next begins


SHAPE = Need("depends on a parameter's shape")


def needs_of(trace: Trace) -> list[Need]:
    """For one path. What goes only into a report does not count."""
    needs = [SHAPE] if trace.reads else []
    for node in live([trace.result, *trace.stores.values()]):
        if node.op == "reduce":
            is_of_model = node.extent == MODEL
            needs.append(Need(f"takes a total over {'the model' if is_of_model else 'a parameter'}", is_of_model))
            if is_of_model and node.args[0].extent != ELEMENT:  # it has one term for each tensor
                needs.append(SHAPE)
        elif node.op == "size":
            needs.append(SHAPE)
        elif node.op in ("uniform", "normal"):
            needs.append(Need("draws noise by an element's place in its parameter"))
    return needs


def needs_on_any_step(
    layers: Sequence[Layer], functions: Sequence[Callable[..., Any]], situation: Situation
) -> list[Need]:
    """For every path that the count can lead to, in training and in evaluation."""
    try:
        assumed = trace_and_assumptions(layers, functions, situation)[1]
    except (ValueError, RuleError):
        assumed = []
    needs: list[Need] = []
    pending: list[tuple[Situation, tuple[int, ...]]] = [(situation, ()), (replace(situation, evaluating=True), ())]
    for own, contrary in islice(pending, MAX_NEARBY_PATHS):
        tracer = Tracer(layers, functions, own, assumed, contrary)
        try:
            path = tracer.run()
        except (ValueError, RuleError, Undecided):  # as when a rule for matrices refuses a vector
            needs += [SHAPE] if tracer.has_read_shape else []
            continue
        needs += needs_of(path)
        for i, guard in list(enumerate(path.guards))[contrary[-1] + 1 if contrary else 0 :]:
            if any(node.op == "count" for node in live([guard])):
                pending.append((own, (*contrary, i)))
    return needs
