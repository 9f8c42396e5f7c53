"""Traces the path that a step takes through a rule's `if`s, and the paths near it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from .errors import RuleError
from .graph import live
from .recorder import Undecided
from .rule import Layer
from .trace import Situation, Trace
from .tracer import Tracer

MAX_NEARBY_PATHS = 64


def trace(layers: Sequence[Layer], functions: Sequence[Callable[..., Any]], situation: Situation) -> Trace:
    """Trace the path that `situation` takes.

    An array, or a wrapper's `lr * ratio`, has no one value for `if lr < 0: raise` to test. Such an `if` is tried both
    ways: if one way raises at once it is a range check, and the trace takes the other.
    """
    path = trace_and_assumptions(layers, functions, situation)[0]
    if len(layers) > 1 and (situation.evaluating or not all(path.ran)):
        return _without_misshapen(path, [other for other, _ in nearby_paths(layers, functions, situation)])
    return path


def _without_misshapen(path: Trace, others: Sequence[Trace]) -> Trace:
    """Drops idle state that other paths want in another shape, so that the first of those starts it.

    A rule that its wrapper does not call is rehearsed in the wrapper's shape, but `fo.update` may give it another.
    """
    roots = [path.result, *path.stores.values(), *(node for _, node in path.reports)]
    idle = path.slots.keys() - path.stores.keys() - {node.attr for node in live(roots) if node.op == "state"}
    gone = {n for other in others for n in idle & other.slots.keys() if other.slots[n].shape != path.slots[n].shape}
    kept = {
        part: {n: x for n, x in getattr(path, part).items() if n not in gone} for part in ("slots", "fills", "started")
    }
    return replace(path, reads=max(each.reads for each in (path, *others)), **kept)  # type: ignore[arg-type]


def is_range_check(
    layers: Sequence[Layer], functions: Sequence[Callable[..., Any]], situation: Situation, guard: int
) -> bool:
    """Whether the rule raises at once if the guard of that number, on the path of `situation`, goes the other way."""
    assumed = trace_and_assumptions(layers, functions, situation)[1]
    return Tracer(layers, functions, situation, assumed, (guard,)).fails()


def nearby_paths(
    layers: Sequence[Layer], functions: Sequence[Callable[..., Any]], situation: Situation
) -> Iterator[tuple[Trace, bool]]:
    """The path of `situation`, then those where one flag or branch, and any branches on a count, go the other way.

    Each comes with whether a flag was turned.
    """
    hyper, assumed = situation.hyper, trace_and_assumptions(layers, functions, situation)[1]
    flipped = [replace(situation, hyper={**hyper, n: not flag}) for n, flag in hyper.items() if isinstance(flag, bool)]
    pending: list[tuple[Situation, tuple[int, ...]]] = [(each, ()) for each in (situation, *flipped)]
    for own, contrary in islice(pending, MAX_NEARBY_PATHS):
        try:
            path = Tracer(layers, functions, own, assumed, contrary).run()
        except (ValueError, RuleError, Undecided):  # for the step that goes that way to raise
            continue
        yield path, own is not situation
        for i, guard in list(enumerate(path.guards))[contrary[-1] + 1 if contrary else 0 :]:
            if (own is situation and not contrary) or any(node.op == "count" for node in live([guard])):
                pending.append((own, (*contrary, i)))


def trace_and_assumptions(
    layers: Sequence[Layer], functions: Sequence[Callable[..., Any]], situation: Situation
) -> tuple[Trace, list[bool]]:
    assumed: list[bool] = []
    while True:
        try:
            return Tracer(layers, functions, situation, assumed).run(), assumed
        except Undecided as undecided:
            failing = [way for way in (True, False) if Tracer(layers, functions, situation, [*assumed, way]).fails()]
            if len(failing) != 1:
                raise undecided.args[0] from None
            assumed.append(not failing[0])
