"""Copies saved state into new stores, converting it on the host if they have another format."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats import COMPANIONS, FORMATS, Format, ScaledInt4
from ..formats.scaled import Across
from ..language.extents import Shape
from ..language.trace import Slot
from ..runtime.hyper import dtype_name
from ..runtime.paths import Path
from ..runtime.state import State, Stores
from ..runtime.step import Step
from ..runtime.storage import has_same_blocks, in_like_blocks
from ..runtime.tensors import Request, Tensor


class Saved(NamedTuple):
    """One slot of state to load. The arrays have a `shape` and a `dtype`, and are read by `fetch`."""

    slot: Slot
    arrays: tuple[Any, ...]  # the values, or with `coded`, one for each of its buffers
    coded: Format | None = None
    keeps_format: bool = True  # unless `state_dtype` was given
    fetch: Callable[[Any], NDArray[Any]] = np.asarray

    @property
    def format(self) -> Format:
        """The format that holds it whole."""
        name = dtype_name(self.arrays[0].dtype)
        return self.coded or FORMATS[name if name in ("float64", "bfloat16") else "float32"]


def stores_from(
    state: State,
    step: Step,
    slots: Mapping[Tensor, Mapping[str, Saved]],
    paths: Mapping[Tensor, Path],
    held: Stores | None = None,
) -> Stores:
    """New stores with the saved values, in the formats that suit the next step's `paths`. Shapes must be right.

    `held` is the state that they will join.
    """
    keys, wanted = dict[tuple[Tensor, str], object](), dict[object, tuple[Request, Saved]]()
    for tensor, name, saved in ((tensor, *item) for tensor, own in slots.items() for item in own.items()):
        if name in COMPANIONS and not (tensor.is_narrow and COMPANIONS[name].name == state.options.rounding):
            continue
        path, slot = paths.get(tensor), saved.slot
        if not path:  # nothing tells what a narrower format would do to it
            slot = dataclasses.replace(
                slot, harm=(saved.format.name, "it was saved so, at a step that the rule could not take")
            )
        slot, choice = state.choice_for(step, tensor, path, name, slot, saved.format if saved.keeps_format else None)
        key = keys[tensor, name] = state.key_of(tensor, name, slot)
        wanted.setdefault(key, (Request(tensor, name, slot, choice.format), saved))
    requests = in_like_blocks([request for request, _ in wanted.values()], held or {})
    stores = dict(zip(wanted, state.allocate(requests), strict=True))
    for store, ((tensor, name, slot, _), saved) in zip(stores.values(), wanted.values(), strict=True):
        is_same = saved.coded is (store.format if store.format.blockwise else None)
        if is_same and tensor.backend.take(store.views, saved.arrays):
            continue
        arrays = list(map(saved.fetch, saved.arrays))
        if saved.coded is not store.format:
            floors = paths[tensor].is_second_moment(name) if tensor in paths else None
            across = getattr(tensor, "across", None) if tensor.shard.axes else None
            arrays = converted(arrays, saved.coded, store.format, tensor.shape_of(slot), floors, across)
        with np.errstate(all="ignore"):
            for view, array in zip(store.views, arrays, strict=True):
                tensor.backend.write(view, array.reshape(view.shape))
    used = {key: store._replace(filled=None) for key, store in stores.items()}
    return {t: {name: used[keys[t, name]] for name in own if (t, name) in keys} for t, own in slots.items()}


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
