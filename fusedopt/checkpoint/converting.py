"""Converts a slot of state from the format that it was saved in to another, on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats import Format, ScaledInt4
from ..formats.scaled import Across
from ..language.extents import Shape
from ..runtime.storage import has_same_blocks


def converted(
    arrays: Sequence[NDArray[Any]],
    source: Format | None,
    target: Format,
    shape: Shape,
    is_second_moment: bool | None,
    across: Across | None,
) -> list[NDArray[Any]]:
    """The buffers of `target` for those of `source`, which is None for plain numbers."""
    if source and target.blockwise and has_same_blocks(source, target, shape):
        if isinstance(target, ScaledInt4) and source.name == "int4_unscaled":
            return [*arrays, np.zeros(target.buffers[-1].shape(shape), np.uint8)]  # scales of 1
        if type(source) is type(target) and not isinstance(target, ScaledInt4):
            return list(arrays)
    values = source.to_values(arrays, shape) if source else arrays[0].reshape(shape)
    if is_second_moment is None and target.blockwise:
        with np.errstate(all="ignore"):
            is_second_moment = not (values < 0).any()
    floors = bool(is_second_moment)
    if isinstance(target, ScaledInt4):
        return target.from_values(values, floors, target.columns_for(values, floors, across))
    return target.from_values(values, floors)
