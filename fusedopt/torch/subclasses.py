"""Finds the plain tensor in a subclass that only wraps one, such as a weight of torchao's float8 training."""

import contextlib
import weakref
from typing import Any

import torch

from .devices.cpu import is_wrapper

_NAMES = weakref.WeakKeyDictionary[type, dict[str, str | None]]()  # of the inner tensor, by all else that it holds


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds a wrapper's values just as they are, or else the tensor itself."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return tensor
    # The answer is kept, as torchao's `__tensor_flatten__` waits for the device.
    known, held = _NAMES.setdefault(type(tensor), {}), vars(tensor).items()
    forms = [(name, (own.dtype, own.ndim) if isinstance(own, torch.Tensor) else own) for name, own in held]
    if (key := repr((tensor.dtype, tensor.ndim, forms))) not in known or known[key] not in (None, *vars(tensor)):
        if len(known) > 256:  # an attribute that changes on every step
            known.clear()
        known[key] = _inner_name(tensor)
    inner = getattr(tensor, name) if (name := known[key]) else tensor
    is_alike = (inner.shape, inner.dtype, inner.device) == (tensor.shape, tensor.dtype, tensor.device)
    return inner if is_alike and not is_wrapper(inner) else tensor


def _inner_name(tensor: Any) -> str | None:
    """The name of the attribute that holds a wrapper's values unchanged, or None.

    It wraps a few known numbers and reads them back, which a scale would change. Any other tensor must be one number.
    """
    names, context = tensor.__tensor_flatten__()
    values = torch.tensor([-3.0, 0.1, 7e-4, 1234.5], dtype=tensor.dtype, device="cpu").view(4, *[1] * (tensor.ndim - 1))
    with contextlib.suppress(Exception), torch.no_grad():  # the torch back end then steps it
        parts = {name: getattr(tensor, name) for name in names}
        name = next(name for name, own in parts.items() if own.shape == tensor.shape)
        others = {
            key: torch.full((), 3, dtype=own.dtype, device="cpu").view(own.shape)
            for key, own in parts.items()
            if key != name
        }
        other = type(tensor).__tensor_unflatten__(
            {name: values.clone(), **others}, context, values.shape, values.stride()
        )
        return name if torch.equal(torch.empty_like(values).copy_(other), values) else None
    return None
