"""What may not go into a CUDA graph. The host does not run when one is replayed, so each is refused at the capture."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ..compiler.hoist import compile_on_host
from ..language.errors import rule_error
from ..language.graph import Node, live
from ..language.shapes import DECOMPOSITIONS
from .hyper import Values
from .paths import Path
from .program import Program
from .state import State
from .tensors import UNBORN, Store, Tensor

_PERIODIC = {"mod", "floordiv", "floor", "sin", "cos"}
_AHEAD = (*range(1, 1024), *(round(1.1**power) for power in range(73, 290)))  # up to 10**12 steps


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"this step cannot be captured in a CUDA graph: {reason} Nothing was updated.")


def refuse_missing_state(paths: Mapping[Tensor, Path], state: State) -> None:
    for tensor, path in paths.items():
        for name in state.slots_of(tensor, path):
            if name not in tensor.slots or not state.is_used(tensor, tensor.slots[name]):
                raise refusal(
                    f'"{tensor.name}" has no state {name!r} yet, and each replay would start it again. '
                    "Take a step before the capture."
                )


def stores_alike(tensors: Sequence[Tensor], earlier: Sequence[Tensor]) -> dict[Store, Store] | None:
    """For each store, the earlier one of its name. None unless a graph that steps those would be right for these."""
    pairs: dict[Store, Store] = {}
    for tensor, other in zip(tensors, earlier, strict=True):
        if tensor.slots.keys() != other.slots.keys():
            return None
        pairs |= {store: other.slots[name] for name, store in tensor.slots.items()}
    return pairs if all(_layout(new) == _layout(old) for new, old in pairs.items()) else None


def _layout(store: Store) -> object:
    return store.backend, store.format, store.born == UNBORN, [view.layout for view in store.views]


def refuse_decompositions(program: Program) -> None:
    for title, op in program.routines:
        if op in DECOMPOSITIONS:
            raise ValueError(
                f"{title} uses {op}, which waits for the device, so it cannot be used with capturable=True. "
                "Leave that out. Nothing was updated."
            )


def refuse_changing_branches(
    path: Path, guards: Iterable[Node], values: Values, grad_scale: float, counts: Sequence[int]
) -> None:
    """Looks at many later counts. The device checks each replay too, and skips one that would take another branch."""
    for guard in guards:
        nodes = live([guard])
        if not any(node.op == "count" for node in nodes):
            continue
        prepare, evaluate = compile_on_host(nodes, {guard: path.trace.guards[guard]}, [])
        prepared = prepare(values.floats, grad_scale)
        numbers = [*values.floats, *(node.attr for node in nodes if node.op == "const")]
        near = [int(n) - count + i for n in numbers if math.isfinite(n) for count in counts for i in (-1, 0, 1)]
        moves = [*path.trace.ran, *[False] * len(counts)]
        later = (
            [count + ahead * moves[i] for i, count in enumerate(counts)] for ahead in (*_AHEAD, *near) if ahead > 0
        )
        is_periodic = any(node.op in _PERIODIC and "count" in {own.op for own in live([node])} for node in nodes)
        if is_periodic or any(evaluate(prepared, own, 0) is None for own in later):
            raise rule_error(
                f"{path.title} cannot be captured in a CUDA graph at this step: this branch depends on the count, and "
                "would go the other way in a later replay. Write it with fo.where, or capture once it has settled. "
                "Nothing was updated.",
                guard.origin,
            )
