"""How numbers are stored: one object for each format and each rounding, found by name here."""

from collections.abc import Container

from .base import BLOCK, Buffer, Format, padded
from .floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Float, Narrow
from .int4 import Int4
from .int8 import Int8
from .linear import LinearInt8
from .roundings import Kahan, Master, Residual, Rounding, Stochastic
from .scaled import ScaledInt4

# What a parameter or a gradient may be, what `state_dtype` may be, from the most precise, and what `rounding` may be.
FLOATS: dict[str, Float] = {format.name: format for format in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}
FORMATS: dict[str, Format] = {each.name: each for each in (FLOAT64, FLOAT32, BFLOAT16, Int8(), ScaledInt4(), Int4())}
ROUNDINGS: dict[str, Rounding] = {each.name: each for each in (Rounding(), Stochastic(), Kahan(), Master(), Residual())}
# What stands in for one of those formats in state that goes into a matrix product.
LINEAR: dict[str, Format] = {format.name: format for format in (LinearInt8(),)}

# Each rounding that keeps a slot of state, by that slot's name.
COMPANIONS: dict[str, Rounding] = {each.companion.slot: each for each in ROUNDINGS.values() if each.companion}
# Each format that a checkpoint may hold and that is not plain numbers.
CODED: tuple[Format, ...] = tuple(format for format in (*FORMATS.values(), *LINEAR.values()) if format.blockwise)


def plain_dtypes(slot: str) -> tuple[str, ...]:
    """Those in which `slot` may have been saved, if it is not in blocks."""
    companion = COMPANIONS[slot].companion if slot in COMPANIONS else None
    return (companion.format.buffers[0].dtype,) if companion and companion.format.name not in FLOATS else tuple(FLOATS)


def coded_format(slot: str, keys: Container[object]) -> Format | None:
    """The format that saved arrays have for `slot`, which the name of its last buffer tells. None for plain numbers."""
    return next((format for format in CODED if slot + format.buffers[-1].suffix in keys), None)


__all__ = [
    "BLOCK",
    "CODED",
    "COMPANIONS",
    "FLOATS",
    "FORMATS",
    "LINEAR",
    "ROUNDINGS",
    "Buffer",
    "Float",
    "Format",
    "Narrow",
    "Rounding",
    "ScaledInt4",
    "coded_format",
    "padded",
    "plain_dtypes",
]
