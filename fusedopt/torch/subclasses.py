"""Finds the plain tensor in a subclass that only wraps one, such as a weight of torchao's float8 training."""

import contextlib
import weakref
from typing import Any

import torch

from .devices.cpu import is_wrapper

_PROBED = weakref.WeakKeyDictionary[type, dict[object, bool]]()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds a wrapper's values just as they are, or else the tensor itself."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return tensor
    names, context = tensor.__tensor_flatten__()
    inner = getattr(tensor, names[0]) if len(names) == 1 else None
    if not isinstance(inner, torch.Tensor) or is_wrapper(inner):
        return tensor
    is_alike = (inner.shape, inner.dtype, inner.device) == (tensor.shape, tensor.dtype, tensor.device)
    return inner if is_alike and _keeps_values(tensor, names[0], context) else tensor


def _keeps_values(tensor: Any, name: str, context: Any) -> bool:
    """Whether another like it, around a few known numbers on the CPU, reads as those. One with a scale does not."""
    notes = _PROBED.setdefault(type(tensor), {})
    if (key := (repr(context), tensor.dtype, tensor.ndim)) not in notes:
        if len(notes) > 256:  # a context that changes on every step
            notes.clear()
        probe = torch.tensor([-3.0, 0.1, 7e-4, 1234.5], dtype=tensor.dtype, device="cpu").reshape(
            4, *[1] * (tensor.ndim - 1)
        )
        notes[key] = False
        with contextlib.suppress(Exception), torch.no_grad():  # the torch back end then steps it
            other = type(tensor).__tensor_unflatten__({name: probe.clone()}, context, probe.shape, probe.stride())
            notes[key] = torch.equal(torch.empty_like(probe).copy_(other), probe)
    return bool(notes[key])
