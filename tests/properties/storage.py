"""What each format may do to a value that is stored in it."""

import ml_dtypes
import numpy as np

from .intervals import widened

SINGLE = np.finfo(np.float32)
INT8_FROM, INT8_BLOCK = 4096, 16


def gap(size, dtype):
    """The distance between neighbouring values of `dtype` at this magnitude."""
    info = ml_dtypes.finfo(dtype)
    return np.exp2(np.floor(np.log2(np.maximum(size, float(info.smallest_normal)))) - info.nmant)


def rounded(low, high, dtype, stochastic=False):
    """Rounding is monotonic, so the bounds are rounded too."""
    down, up = (np.floor, np.ceil) if stochastic else (np.rint, np.rint)
    if np.dtype(dtype) != np.float64:
        low, high = widened(low, high, SINGLE)
        low, high = (way(x / gap(abs(x), dtype)) * gap(abs(x), dtype) for way, x in [(down, low), (up, high)])
    known = np.maximum(abs(low), abs(high)) <= float(ml_dtypes.finfo(dtype).max)
    return np.where(known, low, np.nan), np.where(known, high, np.nan)


def narrowed(low, high, state_dtype, size):
    """Per-element state that starts from a constant, of a tensor with `size` elements."""
    if state_dtype == "bfloat16":
        return rounded(low, high, "bfloat16", stochastic=True)
    if state_dtype in ("float32", "int8"):
        low, high = widened(low, high, SINGLE)
    if state_dtype != "int8" or size < INT8_FROM:
        return low, high
    most, least = np.maximum(-low, high), np.maximum(np.maximum(low, -high), 0)

    def over_block(reduce, values, neutral):
        blocks = np.pad(values.ravel(), (0, -values.size % INT8_BLOCK), constant_values=neutral).reshape(-1, INT8_BLOCK)
        return reduce(blocks, axis=1).repeat(INT8_BLOCK)[: values.size].reshape(low.shape)

    largest = over_block(np.max, most, 0)
    apart = largest / over_block(np.min, np.where(most == 0, np.inf, least), np.inf)
    bits = np.select([apart <= 2.0**7, apart <= 2.0**23], [3, 2], 1)
    slack = most * np.exp2(-bits) + largest * 2.0**-53
    return low - slack, high + slack


def full_weight(stored, state):
    """With what its rounding keeps beside it. A master copy counts only while it rounds to the weight."""
    weight = stored.astype(np.float64)
    if "rounding.master" in state:
        master = state["rounding.master"]
        return np.where(master.astype(stored.dtype) == stored, master, weight)
    return weight + state["rounding.compensation"].astype(np.float64) if "rounding.compensation" in state else weight
