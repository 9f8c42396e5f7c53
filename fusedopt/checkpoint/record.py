"""Describes an optimizer's state as plain data and arrays. docs/checkpoints.md gives the format."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import View
from ..language.extents import ELEMENT, MODEL, TENSOR, varies
from ..language.trace import Slot
from ..runtime.cohorts import Cohort
from ..runtime.engine import Engine
from ..runtime.hyper import plain
from ..runtime.tensors import Store
from .view import counts_of, stores_of

FORMAT = 1
EXTENTS = {"element": ELEMENT, "tensor": TENSOR, "model": MODEL}


def state_dict(engine: Engine) -> dict[str, Any]:
    with engine.lock:
        return record(engine, lambda array: np.array(array, order="C"))


def record(engine: Engine, keep: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """`keep` gets each array as it is stored, perhaps the live one. Hold the engine's lock."""
    backend = engine.backend

    def kept(view: View) -> Any:
        return keep(backend.fetch(backend.array(view)))

    upcoming: Mapping[str, Mapping[str, Slot]] = {}
    with contextlib.suppress(Exception):  # a schedule that has run out, or a bad rate, must not cost a checkpoint
        upcoming = slots_by_tensor(engine.next_cohorts())
    tensors, state = {}, {}
    for name, (group, tensor) in engine.members.items():
        stores = stores_of(engine, tensor)
        tensors[name] = {
            "group": group.label,
            "shape": list(tensor.shape),
            "slots": {slot: _described(store, len(tensor.shape)) for slot, store in stores.items()},
            "next": sorted(upcoming[name]) if name in upcoming else None,
        }
        state[name] = counts_of(engine, group, tensor) | {
            slot + buffer.suffix: kept(view)
            for slot, store in stores.items()
            for buffer, view in zip(store.format.buffers, store.views, strict=True)
        }
    groups = {group.label: {"rule": group.title, "hyper": plain(group.given)} for group in engine.groups}
    totals = {"format": FORMAT, "seed": engine.seed, "steps": engine.counts.steps}
    return totals | {"groups": groups, "tensors": tensors, "state": state}


def slots_by_tensor(cohorts: Sequence[Cohort]) -> dict[str, dict[str, Slot]]:
    return {tensor.name: cohort.path.trace.slots for cohort in cohorts if cohort.path for tensor in cohort.tensors}


def _described(store: Store, ndim: int) -> dict[str, Any]:
    extent = store.slot.extent
    named = [name for name, known in EXTENTS.items() if known == extent]
    per = named[0] if named else [axis for axis in range(ndim) if varies(extent, axis)]
    return {"per": per, "narrowable": store.slot.narrowable}
