"""Keeps a captured CUDA graph right when the state or hyperparameters whose addresses it holds are replaced."""

import warnings
from typing import Any

import torch

from ..trees import flatten
from .distributed.meshes import local_of
from .runtime import Groups, TorchRuntime
from .state.encoded import Encoded


def note(runtime: TorchRuntime, params: list[Any]) -> None:
    """After a capture: remember the state that the graph steps, and keep its memory alive."""
    assert runtime.replays
    for tensor in runtime.latest.tensors if runtime.latest else ():
        for name, value in runtime.state.of(params, tensor).items():
            if isinstance(value, torch.Tensor) and name not in runtime.groups[tensor.group].count_names:
                runtime.captured[tensor.index, name] = value.detach()
    runtime.replays.backend.captured.append(dict(runtime.captured))  # type: ignore[attr-defined]


def follow(earlier: TorchRuntime, runtime: TorchRuntime, params: list[Any], before: Groups | None = None) -> None:
    """Let the graphs of `earlier` go on from the state that `runtime` has now, or else retire them.

    After a load, `before` are the groups that they were captured with. The loaded ones get those groups' tensors.
    """
    assert earlier.replays
    if _carry_over(earlier, runtime, params, before):
        runtime.replays, runtime.captured = earlier.replays, earlier.captured
        runtime.state.read_counts(params, runtime.counts, range(len(runtime.tensors)))
        return runtime.replays.send(runtime.counts.all)
    earlier.replays.retire()
    earlier.replays, earlier.captured = None, {}
    warnings.warn(
        "the optimizer's parameters, state or hyperparameters no longer fit the CUDA graphs that hold its step, "
        "so their replays now leave the parameters as they are. Capture them again.",
        RuntimeWarning,
        stacklevel=1,
    )


def _carry_over(earlier: Any, runtime: TorchRuntime, params: list[Any], before: Groups | None) -> bool:
    """Put the graphs' own tensors back in the state and the groups, with the new values. Does all or nothing."""
    if _kinds(earlier) != _kinds(runtime):
        return False
    rows = zip(before, runtime.dicts, runtime.groups, strict=True) if before else ()
    changes = [(old, new, name) for old, new, group in rows for name in group.given if name in old and name in new]
    fills = _fills([old[name] for old, _, name in changes], [new[name] for _, new, name in changes])
    slots = [(runtime.state.of(params, runtime.tensors[i]), name, held) for (i, name), held in earlier.captured.items()]
    copies = [_copies(held, own.get(name)) for own, name, held in slots]
    if fills is None or None in copies or (any(copies) and earlier.replays.backend.is_capturing()):
        return False
    with torch.inference_mode():
        for (own, name, held), pairs in zip(slots, copies, strict=True):
            for target, source in pairs or ():
                target.copy_(source)
                dict.__setitem__(own, name, held)
        for tensor, value in fills:
            tensor.fill_(value)
    for old, new, name in changes:
        new[name] = old[name]
    return True


def _kinds(own: TorchRuntime) -> object:
    return own.options.rounding, [(t.kind, t.identity, t.merged, own.groups[t.group].rule) for t in own.tensors]


def _copies(held: Any, now: Any) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """What to copy so that the graph's tensor has the values that are in its place now. None if it cannot."""
    if isinstance(held, Encoded) and isinstance(now, Encoded) and held.coding.format is now.coding.format:
        pairs = list(zip(held.coding.buffers, now.coding.buffers, strict=True))
    elif isinstance(now, torch.Tensor) and (isinstance(held, Encoded) or now.dtype == held.dtype):
        pairs = [(held, now)]
    else:
        return None
    if any(target.shape != source.shape for target, source in pairs):
        return None
    return [pair for pair in pairs if Encoded in map(type, pair) or len({local_of(own).data_ptr() for own in pair}) > 1]


def _fills(before: list[Any], now: list[Any]) -> list[tuple[torch.Tensor, float]] | None:
    """The numbers to write into the hyperparameters' tensors, so that they equal `now`. None if that cannot be."""
    olds, news, fills = flatten(before), flatten(now), dict[int, tuple[torch.Tensor, float]]()
    if olds.keys() != news.keys():
        return None
    for old, new in ((olds[key], news[key]) for key in olds if olds[key] is not news[key]):
        value = _number(new)
        if isinstance(old, torch.Tensor) and old.is_cuda and old.numel() == 1 and isinstance(value, int | float):
            if fills.setdefault(old.data_ptr(), (old, value))[1] != value:  # groups often share one tensor
                return None
        elif hasattr(value, "shape") or (_number(old) == value) is not True:
            return None
    return list(fills.values())


def _number(value: Any) -> Any:
    return value.item() if all(size == 1 for size in getattr(value, "shape", [0])) else value
