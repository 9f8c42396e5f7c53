"""Checks one slot of what users keep in `optimizer.state`, and gives this rank's part of it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...checkpoint.converting import Saved
from ...formats import CODED, Format, plain_dtypes
from ...language.extents import ELEMENT
from ...language.trace import Slot
from ...runtime.hyper import dtype_name
from ...runtime.paths import Path
from ...runtime.storage import Patterns, choose, has_same_blocks
from ..devices.cpu import as_array, as_tensor
from ..distributed.homes import from_home
from ..distributed.meshes import is_dtensor, whole_of
from ..params import Param
from .encoded import suffixes_of, with_plain_tensors

_SUFFIXES = {suffix for format in CODED for suffix in suffixes_of(format)}
_FORMS = {"", *(suffixes_of(format)[0] for format in CODED)}  # the suffix of the first key of each


def slot_of(key: object) -> str:
    """The name of the slot that a key of a `state_dict` belongs to."""
    name, colon, suffix = str(key).rpartition(":")
    return name if colon + suffix in _SUFFIXES else str(key)


def placed(
    param: Param, path: Path, slots: Mapping[str, Slot], entry: Mapping[str, Any], patterns: Patterns
) -> dict[str, Slot]:
    """The slots of a sharded parameter. If each rank steps its own matrices of a stack, all are cut like the stack.

    State that has once been at a home stays there, lest it travel whenever the rule takes another branch. So does
    state in blocks, as those run across the stack's matrices.
    """
    own = {name: slot.shape for name, slot in slots.items() if slot.shape is not None}
    if not (own and path.stays_in_place(param.shard)):
        return dict(slots)
    plain = with_plain_tensors(entry)
    for name, shape in own.items():
        if choose(param, name, slots[name], patterns).format.blockwise or _coded_format(name, plain):
            param.at_home[name] = shape
    return dict(slots) | {name: replace(slots[name], is_cut=not param.at_home) for name in own}


def read_slot(param: Param, name: str, slot: Slot, entry: Mapping[str, Any]) -> Saved | None:
    """This rank's part of a slot in a parameter's state, or None if that lacks the slot."""
    own = with_plain_tensors({key: value for key, value in entry.items() if value is not None and slot_of(key) == name})
    coded = _coded_format(name, own)
    if len(forms := [key for key in own if key[len(name) :] in _FORMS]) > 1:
        raise ValueError(
            f'"{param.name}" has the state {name!r} in two forms, {forms[0]!r} and {forms[1]!r}. Replace its whole '
            "dict, or use load_state_dict. Nothing was updated."
        )
    if name not in own and not coded:
        return None
    if slot.is_cut and name in own and not is_dtensor(own[name]):
        # A rank cannot tell whether the others have all of it too, or only the home has.
        whole = read_slot(param, name, replace(slot, is_cut=False), own)
        assert whole and slot.shape
        return _saved(slot, [from_home(param, whole.arrays[0], slot.shape, param.splits)])
    if slot.shape is None or slot.is_cut:
        return _read(param, name, slot, own, coded)
    # State of a shape of its own: every rank checks it, and only the matrix's home keeps it.
    own = {key: whole_of(own[key]) for key in sorted(own)} if param.shard.axes else own
    if param.shard.is_home:
        return _read(param, name, slot, own, coded)
    if not any(isinstance(values, torch.Tensor) and not values.numel() for values in own.values()):
        _read(param, name, slot, own, coded)
    dtypes = [torch.uint8] * len(coded.buffers) if coded else [getattr(own[name], "dtype", None)]
    return _saved(slot, [torch.empty(0, dtype=dtype, device="cpu") for dtype in dtypes], coded)


def _saved(slot: Slot, tensors: list[torch.Tensor], coded: Format | None = None) -> Saved:
    return Saved(slot, tuple(tensors), coded, fetch=_fetch)


def _fetch(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_cpu and tensor.numel() and not tensor.data_ptr():  # NumPy would make values up
        raise ValueError("a tensor of the state has no memory, as when its storage was freed. Nothing was updated.")
    return as_array(tensor)


def _coded_format(name: str, own: Mapping[str, Any]) -> Format | None:
    """The int8 or int4 format whose codes are there in place of the slot's values, if any."""
    return next((format for format in CODED if name not in own and name + suffixes_of(format)[0] in own), None)


def _read(param: Param, name: str, slot: Slot, own: Mapping[str, Any], coded: Format | None) -> Saved:
    who = f'the state {name!r} of "{param.name}"'
    if coded:
        return _coded(param, name, slot, own, coded, who)
    values = own[name]
    if isinstance(values, float):  # as older releases of torch kept a value for the tensor
        values = torch.tensor(values, dtype=torch.float64, device="cpu")
    if not isinstance(values, torch.Tensor) or values.is_meta:
        raise TypeError(f"{who} is {type(values).__name__}, but must be a tensor that holds values.")
    values = param.inward(values, slot, who)
    if dtype_name(values.dtype) not in (allowed := plain_dtypes(name)):
        raise TypeError(f"{who} is {values.dtype}, but must be {'floating point' if allowed[1:] else allowed[0]}.")
    return _saved(slot, [values])


def _coded(param: Param, name: str, slot: Slot, own: Mapping[str, Any], format: Format, who: str) -> Saved:
    """Read int8 or int4 state, perhaps of a parameter that was sharded along other axes, or not at all."""
    if slot.extent != ELEMENT:
        raise ValueError(f"{who} is {format}, which only state with a value for each element can be.")
    parts: dict[str, Any] = {name + suffix: own.get(name + suffix) for suffix in suffixes_of(format)}
    for (key, part), buffer in zip(parts.items(), format.buffers, strict=True):
        if not isinstance(part, torch.Tensor) or part.is_meta or part.dtype != getattr(torch, buffer.dtype):
            raise TypeError(f"{who} is {format}, so {key!r} must be a {buffer.dtype} tensor that holds values.")
    arrays = list(parts.values())
    whole, cuts = (slot.shape, ()) if slot.shape is not None else (param.whole, param.shard.axes)
    split = max(arrays[1].ndim - 1, format.buffers[-1].by_column) if slot.shape is None else 0
    format = format.in_rows(split)
    for (key, part), buffer in zip(parts.items(), format.buffers, strict=True):
        if (buffer.per > 1 or split or cuts) and part.shape != buffer.shape(whole):
            raise ValueError(f"{who} has {key!r} of shape {tuple(part.shape)}, but needs {buffer.shape(whole)}.")
    if slot.shape is None and split < param.split and not any(map(is_dtensor, arrays)):
        if not format.buffers[-1].by_column and has_same_blocks(format, format.in_rows(param.split), whole):
            format = format.in_rows(param.split)
            arrays = [array.reshape(buffer.shape(whole)) for array, buffer in zip(arrays, format.buffers, strict=True)]
        elif cuts:
            values = as_tensor(format.to_values(list(map(_fetch, arrays)), whole))
            return _saved(slot, [param.inward(values, slot, who).clone()])
    pairs = zip(arrays, format.buffers, strict=True)
    local = [array if buffer.is_flat else param.inward(array, slot, who, buffer) for array, buffer in pairs]
    return _saved(slot, local, format)


def count_in(value: Any, name: str, param: Param) -> int:
    """The number in a count, which is 0 if there is none."""
    number: Any = (
        value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else 0 if value is None else value
    )
    if not (isinstance(number, int | float | np.number) and 0 <= number < 2**53 and number == math.floor(number)):
        raise ValueError(f'the {name!r} of "{param.name}" is {value!r}, but must be a whole number from 0 up.')
    return int(number)
