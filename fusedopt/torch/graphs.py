"""A captured CUDA graph holds addresses. When a binding is replaced, the graph must step the new state, or nothing."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .binding import Binding, Groups


def hand_over(earlier: Binding | None, before: Groups, binding: Binding, groups: Groups) -> bool:
    """`groups` is not `before` if it was loaded, and then it gets the tensors that the graphs read.

    Returns whether all graphs go on.
    """
    if not (earlier and earlier.runtime.has_graphs):
        return True
    kinds = [[(member.kind, member.merged) for member in own.members] for own in (earlier, binding)]
    rounds_alike = earlier.runtime.options.rounding == binding.runtime.options.rounding
    is_alike = earlier.holds(groups) and kinds[0] == kinds[1] and rounds_alike
    rows = zip(before, groups, binding.defaults, strict=True) if is_alike else ()
    changes = [(old, new, name) for old, new, names in rows for name in names if name in old and name in new]
    writes = _writes([pair for old, new, name in changes for pair in _pairs(old[name], new[name])])
    if not earlier.runtime.hand_graphs_to(binding.runtime if is_alike and writes is not None else None):
        return False
    with torch.inference_mode():
        for tensor, value in writes or ():
            tensor.fill_(value)
    for old, new, name in changes:
        new[name] = old[name]
    binding.mirror.follow_counts()
    return True


def warn_of_retired() -> None:
    warnings.warn(
        "the optimizer's parameters, state or hyperparameters no longer fit the CUDA graphs that hold its step, "
        "so their replays now leave the parameters as they are. Capture them again.",
        RuntimeWarning,
        stacklevel=1,
    )


def _pairs(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _pairs(*pair)
    elif isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _pairs(old[key], new[key])
    elif old is not new:
        yield old, new


def _writes(pairs: list[tuple[Any, Any]]) -> list[tuple[torch.Tensor, float]] | None:
    """What gives the old hyperparameters the new values. None if a graph holds another number, or two are needed."""
    writes: dict[int, tuple[torch.Tensor, float]] = {}
    for old, new in pairs:
        value = _number(new)
        if isinstance(old, torch.Tensor) and old.is_cuda and old.numel() == 1 and isinstance(value, int | float):
            if writes.setdefault(old.data_ptr(), (old, value))[1] != value:  # groups often share one tensor
                return None
        elif hasattr(value, "shape") or (_number(old) == value) is not True:
            return None
    return list(writes.values())


def _number(value: Any) -> Any:
    return value.item() if all(size == 1 for size in getattr(value, "shape", [0])) else value
