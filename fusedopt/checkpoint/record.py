"""Describes an optimizer's state as plain data and arrays. docs/checkpoints.md gives the format."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backends.protocol import View
from ..language.extents import ELEMENT, MODEL, TENSOR, varies
from ..language.trace import Slot
from ..runtime.hyper import plain
from ..runtime.standalone import Standalone
from ..runtime.tensors import Store
from .view import counts_of

FORMAT = 3
EXTENTS = {"element": ELEMENT, "tensor": TENSOR, "model": MODEL}


def state_dict(runtime: Standalone) -> dict[str, Any]:
    with runtime.lock:
        return record(runtime, lambda array: np.array(array, order="C"))


def record(runtime: Standalone, keep: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """`keep` gets each array as it is stored, perhaps the live one. Hold the runtime's lock."""

    def kept(view: View) -> Any:
        return keep(tensor.backend.fetch(tensor.backend.array(view)))

    upcoming: Mapping[str, Mapping[str, Slot]] = {}
    with contextlib.suppress(Exception):  # a schedule that has run out, or a bad rate, must not cost a checkpoint
        paths = runtime.paths_of(runtime.look_ahead(asks=True))
        upcoming = {tensor.name: path.trace.slots for tensor, path in paths.items()}
    tensors, state = {}, {}
    for name, tensor in runtime.named.items():
        group = runtime.groups[tensor.group]
        stores = runtime.state.stores[tensor]
        tensors[name] = {
            "group": group.label,
            "shape": list(tensor.shape),
            "slots": {slot: _described(store, len(tensor.shape)) for slot, store in stores.items()},
            "next": sorted(upcoming[name]) if name in upcoming else None,
        }
        state[name] = counts_of(runtime, tensor) | {
            slot + buffer.suffix: kept(view)
            for slot, store in stores.items()
            for buffer, view in zip(store.format.buffers, store.views, strict=True)
        }
    groups = {}
    for group in runtime.groups:
        hyper = plain(group.given)
        groups[group.label] = {
            "rule": group.saved_title,
            "hyper": hyper,
            "unsaved": sorted(group.given.keys() - hyper.keys()),
        }
    totals = {
        "format": FORMAT,
        "seed": runtime.options.seed,
        "steps": runtime.counts.words[-1],
        "options": runtime.options.record,
    }
    return totals | {"groups": groups, "tensors": tensors, "state": state}


def _described(store: Store, ndim: int) -> dict[str, Any]:
    extent = store.slot.extent
    named = [name for name, known in EXTENTS.items() if known == extent]
    per = named[0] if named else [axis for axis in range(ndim) if varies(extent, axis)]
    own_shape = {} if store.slot.shape is None else {"shape": list(store.slot.shape)}
    return {"per": per, "narrowable": store.slot.narrowable, **own_shape}
