"""Keeps a rule's products in full float32, whatever the user allows the model's, such as TF32.

torch has only a setting for the whole process. So it is changed for the time of a product, and then put back exactly.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...runtime.interrupts import new_lock

_C: Any = torch._C  # the public attributes cannot set oneDNN's own level
_lock = new_lock()


@contextlib.contextmanager
def full_float32(device: str) -> Iterator[None]:
    """Within the block, float32 products on that type of device round as IEEE 754 says.

    Threads take turns in it if the setting has to change.
    """
    with _lock:
        if undo := _make_exact("cuda" if device == "cuda" else "mkldnn"):
            try:
                yield
            finally:
                undo()
            return
    yield


def _make_exact(library: str) -> Callable[[], None] | None:
    """Set full precision, and return what undoes that. None if it is set already."""
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        if (before := torch.get_float32_matmul_precision()) == "highest":
            return None
        torch.set_float32_matmul_precision("highest")
        return functools.partial(torch.set_float32_matmul_precision, before)
    if _C._get_fp32_precision_getter(library, "matmul") in ("ieee", "none"):
        return None
    before = _as_set([(library, "matmul"), (library, "all"), ("generic", "all")])
    _C._set_fp32_precision_setter(library, "matmul", "ieee")
    return functools.partial(_C._set_fp32_precision_setter, library, "matmul", before)


def _as_set(levels: Sequence[tuple[str, str]]) -> str:
    """The setting of the first level, which is "none" if it follows the next. torch shows only the value in force."""
    own, *above = levels
    value: str = _C._get_fp32_precision_getter(*own)
    if not above or value != _C._get_fp32_precision_getter(*above[0]):
        return value
    before = _as_set(above)
    _C._set_fp32_precision_setter(*above[0], "ieee")
    follows = _C._get_fp32_precision_getter(*own) == "ieee"
    _C._set_fp32_precision_setter(*above[0], before)
    return "none" if follows else value
