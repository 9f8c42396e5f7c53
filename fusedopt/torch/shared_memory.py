"""State that users have put in shared memory, for processes that step one model together. It is stepped where it is."""

import warnings
from typing import TypeGuard

import numpy as np
import torch

from ..compiler.layout import dense_strides
from ..formats import COMPANIONS, FORMATS, Format
from ..language.extents import MODEL
from ..language.trace import Slot
from ..runtime.tensors import Store
from .backend import view_of
from .members import Member


def is_shared(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and value.is_shared()


def store_in(given: torch.Tensor, member: Member, name: str, slot: Slot, usual: Format) -> Store | None:
    """The tensor's own memory as a store, if kernels can use it. Its shape and dtype have been checked."""
    tensor, values = member.tensor, member.inward(given, slot, name)
    dtype, shape = str(values.dtype).removeprefix("torch."), tensor.shape_of(slot)
    format = FORMATS.get(dtype) if name not in COMPANIONS else usual if usual.buffers[0].dtype == dtype else None
    orders = dense_strides(shape), dense_strides(shape, tensor.strides if slot.is_like_parameter else None)
    strides = next((own for own in orders if _has_strides(values, own)), None)
    is_here = member.param.is_cpu and not member.is_distributed and values.data_ptr() == given.data_ptr()
    if not (format and is_here and slot.extent != MODEL) or strides is None or values.shape != shape:
        return None
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(values.untyped_storage()).numpy()
    return Store(slot, format, (view_of(values)._replace(strides=strides, base=whole),), tensor.backend, born=-1)


def _has_strides(values: torch.Tensor, strides: tuple[int, ...]) -> bool:
    return all(
        size == 1 or own == other for size, own, other in zip(values.shape, values.stride(), strides, strict=False)
    )


def have_moved_alike(before: np.ndarray, now: np.ndarray) -> bool:
    """Whether the counts that had started, and no others, have all gone up by one whole number."""
    moved = float((now - before).max())
    return 0 < moved < 2**32 and moved.is_integer() and bool((now == before + moved * (before > 0)).all())


def warn_of_copy(name: str) -> None:
    warnings.warn(
        f"the state {name!r} is in shared memory, but each process will step a copy of its own. To be shared, it must "
        "be one CPU parameter's, dense, and float64, float32 or bfloat16.",
        stacklevel=2,
    )
