"""Hyperparameters as configuration libraries give them, in Python's own containers."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

_FLOAT = {float}
_LEVELS = 4  # more than patterns of tuples have. What lies deeper is refused later, with its name.


def builtin(value: Any, usual: Any, levels: int = _LEVELS) -> Any:
    """`value` with a tuple for any other sequence and a dict for any other mapping, or itself if it has none.

    An array is a sequence too where the `usual` value is a tuple of as many numbers, as that of `betas` is.
    """
    if type(value) is float or (type(value) is tuple and _FLOAT.issuperset(map(type, value))):
        return value  # what schedulers set before each step
    if not levels or isinstance(value, str | bytes | bytearray):
        return value
    if isinstance(value, Mapping):
        items = {key: builtin(item, usual, levels - 1) for key, item in value.items()}
        return value if isinstance(value, dict) and all(map(operator.is_, items.values(), value.values())) else items
    if isinstance(value, Sequence):
        parts = tuple([builtin(item, None, levels - 1) for item in value])
        return value if isinstance(value, tuple | list) and all(map(operator.is_, parts, value)) else parts
    is_numbers = isinstance(usual, tuple) and not any(getattr(item, "shape", ()) for item in usual)
    return tuple(value) if is_numbers and getattr(value, "shape", None) == (len(usual),) else value
