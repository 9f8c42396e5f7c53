"""Keeps a rule's products in full float32, whatever the user allows the model's, such as TF32.

torch has only a setting for the whole process. So it is changed for the time of a product, and then put back exactly.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_C: Any = torch._C  # the public attributes cannot set oneDNN's own level
_lock = threading.Lock()
_users = Counter[str]()  # products that are running, by library
_restore: dict[str, Callable[[], None]] = {}


@contextlib.contextmanager
def full_float32(device: str) -> Iterator[None]:
    """Within the block, float32 products on that type of device round as IEEE 754 says. Threads may overlap in it."""
    library = "all" if not hasattr(torch.backends, "fp32_precision") else "cuda" if device == "cuda" else "mkldnn"
    with _lock:
        if not _users[library]:
            _restore[library] = _make_exact(library)
        _users[library] += 1
    try:
        yield
    finally:
        with _lock:
            _users[library] -= 1
            if not _users[library]:
                _restore.pop(library)()


def _make_exact(library: str) -> Callable[[], None]:
    """Returns what undoes it."""
    if library == "all":  # before torch 2.9
        if (before := torch.get_float32_matmul_precision()) == "highest":
            return lambda: None
        torch.set_float32_matmul_precision("highest")
        return functools.partial(torch.set_float32_matmul_precision, before)
    if _C._get_fp32_precision_getter(library, "matmul") in ("ieee", "none"):
        return lambda: None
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
