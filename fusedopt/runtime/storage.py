"""Reads `state_dtype`, and chooses the format of each slot of state."""

import fnmatch
import math
import warnings
from collections.abc import Mapping

import numpy as np

from ..formats import BLOCK, COMPANIONS, FORMATS, LINEAR, Format
from ..formats.floats import BFLOAT16
from ..language.extents import ELEMENT, MODEL, TENSOR
from ..language.rule import suggest
from ..language.trace import Slot
from .paths import Path
from .tensors import Tensor

Patterns = Mapping[str, str | None]  # over PARAMETER/SLOT, each with the name of a format


def dtype_names(given: object) -> object:
    """With NumPy's and torch's dtypes as their names."""
    if isinstance(given, Mapping):
        return {pattern: dtype_names(dtype) for pattern, dtype in given.items()}
    if isinstance(given, type | np.dtype):
        return np.dtype(given).name
    return str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given


def format_for(tensor: Tensor, name: str, slot: Slot, patterns: Patterns) -> Format:
    if name in COMPANIONS and (companion := COMPANIONS[name].companion):
        return companion.format
    if slot.extent in (MODEL, TENSOR):
        return FORMATS[tensor.backend.target.wide]
    pattern = _first_match(f"{tensor.name}/{name}", patterns)
    format = FORMATS[(pattern is not None and patterns[pattern]) or tensor.compute]
    if format.name == "float64":
        return format
    shape = slot.shape_for(tensor.shard.shape)
    narrowable = slot.narrowable if slot.shape is None else pattern != "*"
    if slot.extent != ELEMENT or not narrowable or math.prod(shape) < format.smallest:
        return FORMATS[tensor.compute]
    format = LINEAR.get(format.name, format) if slot.linear else format
    if not (format.blockwise and tensor.split):
        return format
    # The format must not depend on the number of ranks, so no block may lie across a place where a cut could come.
    has_rows = slot.shape is None and math.prod(shape[tensor.split :]) >= BLOCK
    return format.in_rows(tensor.split) if has_rows else BFLOAT16


def _first_match(name: str, patterns: Patterns) -> str | None:
    return next((pattern for pattern in patterns if _matches(name, pattern)), None)


def _matches(name: str, pattern: str) -> bool:
    return pattern in ("*", name) or fnmatch.fnmatchcase(name, pattern)


def refuse_partial_blocks(tensor: Tensor, path: Path, patterns: Patterns) -> None:
    """For a tensor that gets `Rows`. Writing a block would round the state of rows that are not listed."""
    row = math.prod(tensor.shape[1:])
    for name, slot in path.trace.slots.items():
        format = tensor.slots[name].format if name in tensor.slots else format_for(tensor, name, slot, patterns)
        if row % format.block and (name in tensor.slots or name not in path.uses.wide):
            raise ValueError(
                f'state_dtype="{format}" cannot be used with Rows for "{tensor.name}", whose rows of {row} are not '
                f"whole blocks of {format.block}. Pad the rows, or keep its state wider, as in "
                f'state_dtype={{"{tensor.name}/*": "bfloat16", "*": "{format}"}}. Nothing was updated.'
            )


def warn_of_unmatched(patterns: Patterns, paths: Mapping[Tensor, Path]) -> None:
    """It is no error, as a later step or group may bring the state that is meant."""
    slots = {tensor.name: path.trace.slots for tensor, path in paths.items()}
    names = [f"{parameter}/{slot}" for parameter, own in slots.items() for slot in own]
    firsts = {name: _first_match(name, patterns) for name in names}
    for pattern in (pattern for pattern in patterns if pattern != "*" and pattern not in firsts.values()):
        parameter, slash, slot = pattern.rpartition("/")
        if taken := next((name for name in names if _matches(name, pattern)), None):
            advice = f'The first match wins, and {firsts[taken]!r} takes "{taken}". Put this pattern before it.'
        elif not names:
            advice = "The rule keeps none."
        elif not slash:
            advice = f'A pattern is over PARAMETER/SLOT, as in "{names[0]}".'
        elif matched := [name for name in slots if _matches(name, parameter)]:
            advice = suggest(slot, sorted({own for name in matched for own in slots[name]}))
        else:
            is_unnamed = all(map(str.isdecimal, slots))
            advice = suggest(parameter, slots) + " To name them, pass a dict or model.named_parameters()." * is_unnamed
        warnings.warn(f"{pattern!r} in state_dtype matches no state of the first step. {advice}", stacklevel=1)
