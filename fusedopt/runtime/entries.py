"""Plans a pipeline for one kind of tensor. All tensors whose arrays and state are laid out alike share the result."""

import itertools
import math
from array import array
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..backends.overlap import reach
from ..backends.protocol import ABSENT, Matcher, View
from ..compiler.buffers import Placement
from ..compiler.lower import Storage
from ..compiler.pipeline import Kind, Pipeline, Plan
from ..compiler.strides import is_dense
from ..language.extents import ELEMENT, MODEL, Shape
from .arrays import GRAD, Arrays, Role
from .paths import MAX_PATHS, Path
from .storage import has_same_blocks
from .tensors import Store, Tensor


class StateLayout:
    """The formats and layouts of a tensor's state, without its memory."""

    @classmethod
    def of(cls, tensor: Tensor, stores: Mapping[str, Store], known: dict[Hashable, Any]) -> "StateLayout":
        """`known` holds those made so far, so that equal ones are one object."""
        keys = {
            name: (store.slot.extent, store.slot.shape, store.format, *[view.layout for view in store.views])
            for name, store in stores.items()
        }
        key = tensor.shape, *keys.items()
        return known.get(key) or known.setdefault(key, cls(tensor, stores, keys))

    def agrees_with(self, other: "StateLayout") -> bool:
        """Whether the slots that both have are laid out alike."""
        return all(other._keys.get(name, key) == key for name, key in self._keys.items())

    def __init__(self, tensor: Tensor, stores: Mapping[str, Store], keys: Mapping[str, Hashable]) -> None:
        self._keys = keys
        self.stores = {
            name: Store(store.slot, store.format, tuple([view._replace(base=None) for view in store.views]))
            for name, store in stores.items()
        }
        self.buffers = [(name, i) for name, store in stores.items() for i in range(len(store.views))]
        # All tensors share the model's state, so it is no overlap if they do.
        reaches = [(0, 0) if own.slot.extent == MODEL else reach(view) for own in stores.values() for view in own.views]
        self.reaches = array("q", itertools.chain(*reaches)).tobytes()
        self.has_blocks = any(store.format.blockwise for store in stores.values())
        lasts = [(name, store.format.buffers[-1]) for name, store in stores.items()]
        self.scaled = tuple([(name, buffer.extent(len(tensor.shape))) for name, buffer in lasts if buffer.by_column])
        coded = [own.format for own in stores.values() if own.format.blockwise and own.slot.is_like_parameter]
        if not all(has_same_blocks(coded[0], format, tensor.shard.shape) for format in coded):
            raise ValueError(
                f'the narrow state of "{tensor.name}" comes from runs that cut it into other blocks. Put plain tensors '
                "in its place. Nothing was updated."
            )


class StateArrays:
    """Where each tensor's arrays of state are, and its entries, which hold for as long as those keep their layouts.

    The positions are in runs: one for each buffer of any slot, with a place for each tensor.
    """

    def __init__(self, count: int, matcher: type[Matcher]) -> None:
        self.count, self.runs = count, dict[tuple[str, int], int]()
        self.matcher = matcher(np.zeros(0, np.int64), period=count)
        self.entries: list[dict[Hashable, Entry]] = [{} for _ in range(count)]  # by path and layout

    def place(self, index: int, layout: StateLayout, stores: Mapping[str, Store]) -> None:
        """Take note of a tensor's state for one path."""
        known = list(self.entries[index].items())[-MAX_PATHS:]
        self.entries[index] = {}  # until the end, in case this is cut short
        for buffer in layout.buffers:
            self.runs.setdefault(buffer, len(self.runs))
        if more := len(self.runs) * self.count - len(self.matcher.positions):
            positions, records = np.append(self.matcher.positions, [ABSENT] * more), self.matcher.records
            self.matcher = type(self.matcher)(positions, records + [None] * more, self.count)
        for name, i in layout.buffers:
            place, store = self.runs[name, i] * self.count + index, stores[name]
            self.matcher.positions[place] = store.views[i].position
            self.matcher.expect(place, store.lookups[i] if store.lookups else None)
        self.entries[index] = {key: entry for key, entry in known if entry.state.agrees_with(layout)}

    def forget(self, index: int) -> None:
        self.entries[index] = {}
        for place in range(index, len(self.matcher.records), self.count):
            self.matcher.expect(place, None)


class Entry:
    """A pipeline and its plan, for all tensors whose arrays and state are laid out like those of `tensor`."""

    __slots__ = ("backend", "pipeline", "plan", "state")

    def __init__(
        self, tensor: Tensor, path: Path | None, pipeline: Pipeline, arrays: Arrays, state: StateLayout, rounding: str
    ) -> None:
        self.backend, self.pipeline, self.state = tensor.backend, pipeline, state
        views, index, stores = arrays.views_of(tensor.index), arrays.sparse.get(tensor.index), state.stores.items()
        storage = Storage(
            param=tensor.dtype,
            grad=views[GRAD].dtype if GRAD in views else None,
            slots=tuple([(name, store.format) for name, store in stores]),
            inputs=tuple([(str(name), view.dtype) for (role, name), view in views.items() if role == "input"]),
            rounding=rounding if tensor.is_narrow else "nearest",
            sparse=index is not None,
            huge=math.prod(tensor.shard.shape) > 2**32,
            second_moments=path.second_moments if path and state.has_blocks else frozenset(),
            scaled=state.scaled,
        )
        held: dict[Hashable, View] = {(*role, 0): view for role, view in views.items()}
        held |= {("state", n, i): view for n, store in stores for i, view in enumerate(store.walked(tensor.shape))}
        shape = (index.capacity, *tensor.shape[1:]) if index else tensor.shape
        strides = tuple([(key, view.strides) for key, view in held.items()])
        inputs = _whole_inputs(tensor, path.trace.inputs, views) if path else {}
        kind = Kind(tensor.backend.target, storage, shape, tensor.shard, strides, inputs=tuple(inputs.items()))
        if path and path.trace.shaped:
            shapes = tuple([view.shape for view in held.values()])
            placement, slots = _placement(tensor, state, held, bool(inputs)), [store.slot for _, store in stores]
            if path.stays_in_place(tensor.shard) and all(slot.shape is None or slot.is_cut for slot in slots):
                # It is planned as a tensor of its own, and alike on all ranks, whatever their strides.
                placement = placement._replace(strided=True, local=None, is_home=True, stacked=tensor.shape[0])
                kind = kind._replace(shard=tensor.shard._replace(is_home=True), stack=path.stack)
            kind = kind._replace(placement=placement, shapes=shapes)
        self.plan = pipeline.plan(kind) if self.backend.has_kernels else Plan([], kind, {})


def _whole_inputs(tensor: Tensor, traced: Mapping[str, Shape | None], views: Mapping[Role, View]) -> dict[Any, Shape]:
    """The shapes of the inputs that are not simply cut as the parameter is. Kernels rely on this check of them."""
    shapes = {}
    for name, own in traced.items():
        shape, expected = views["input", name].shape, tensor.shard.shape if own is None else own
        if own is not None or shape != tensor.shape:
            if shape != expected:
                raise ValueError(
                    f'{name} for "{tensor.name}" has shape {shape}, but was given with {expected}. If it was resized, '
                    "give a new array. If it is not sharded as its parameter is, give all of it. Nothing was updated."
                )
            shapes[name] = shape
    return shapes


def _placement(tensor: Tensor, state: StateLayout, views: Mapping[Hashable, View], has_inputs: bool) -> Placement:
    formats = [store.format.name for store in state.stores.values() if store.slot.extent == ELEMENT]
    is_whole = tensor.shard.owner and not tensor.shard.axes
    return Placement(
        compute="float64" if "float64" in formats else tensor.compute,
        wide=tensor.backend.target.wide,
        bfloat16=tensor.backend.routines.bfloat16,
        # A shard's own arrays are read only along its own axes. So all ranks plan alike, whatever their strides.
        strided=not all(is_dense(view.shape, view.strides) for view in views.values()) if is_whole else has_inputs,
        local=None if is_whole else tensor.shape,
        is_home=tensor.shard.is_home,
    )
