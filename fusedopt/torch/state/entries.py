"""Gives the runtime the state in `optimizer.state`. Whatever is there is stepped where it is, if a kernel can."""

import functools
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...backends.llvm.counts import LOST
from ...backends.overlap import unwritable
from ...backends.protocol import Lookup, Matcher, Unusable
from ...checkpoint.converting import Saved, stores_from
from ...formats import COMPANIONS, ScaledInt4
from ...language.extents import ELEMENT, MODEL
from ...language.trace import Slot
from ...runtime.hyper import Group, dtype_name
from ...runtime.interrupts import uninterrupted
from ...runtime.options import Options
from ...runtime.paths import Path
from ...runtime.state import State, Stores, fills_of
from ...runtime.step import Counts, Step
from ...runtime.tensors import Request, Store
from ..devices.cpu import view_of
from ..devices.gpu import copy
from ..distributed.meshes import is_dtensor, local_attribute, local_of
from .counts import NativeCounts, move_count, new_count
from .encoded import Coding, Encoded, suffixes_of, warn_of_copy
from .reading import count_in, placed, read_slot, slot_of

_NONE: dict[str, Any] = {}  # the state of a parameter that has none


class Entries(State):
    """The state of `tensors`, in the dict `entries`. It holds none of that itself."""

    is_watched = True

    def __init__(
        self,
        tensors: list[Any],
        groups: Sequence[Group],
        options: Options,
        hidden: int,
        matcher: type[Matcher],
        ahead: Any,
    ) -> None:
        """The counts of the `hidden` outermost wrappers are not shown: each equals the next."""
        super().__init__(groups, options)
        self.entries: dict[Any, Any] = {}
        self.stand_ins: dict[int, dict[str, Any]] = {t.index: {} for t in tensors if not t.shard.owner}
        self.ahead = WeakIdKeyDictionary() if ahead is None else ahead  # see `note_unused`
        # Each group's key for each layer's count, and each tensor's distinct keys with a column that holds each.
        self._layer_keys = [own.count_names[hidden:][:1] * hidden + own.count_names[hidden:] for own in groups]
        columns = [{name: column for column, name in enumerate(own)} for own in self._layer_keys]
        self.count_names = [columns[tensor.group] for tensor in tensors]
        self._tensors, self.matcher = tensors, matcher
        self._record = matcher.record(count := new_count(0), view_of(count))
        self._native: NativeCounts | None = None
        self._shared: dict[object, tuple[str, Slot]] = {}  # the slots of the model's extent

    def of(self, params: list[Any], tensor: Any) -> dict[str, Any]:
        """A tensor's state, which is empty if it has none."""
        own = (
            self.stand_ins.get(tensor.index)
            if not tensor.shard.owner
            else self.entries.get(params[tensor.index], _NONE)
        )
        if not isinstance(own, dict):
            raise TypeError(f'the state of "{tensor.name}" is {type(own).__name__}, not a dict.')
        return own

    def dict_of(self, params: list[Any], tensor: Any) -> dict[str, Any]:
        own = self.of(params, tensor)
        if own is _NONE:
            own = self.entries[params[tensor.index]] = _Offloaded() if tensor.backend.offloads else {}
        return own

    def read(self, step: Step, grads: list[Any], indices: list[int]) -> dict[Any, Any]:
        params, counts, dicts = step.params, step.counts, self.entries
        step.stepped = params if len(indices) == len(params) else list(map(params.__getitem__, indices))
        for key in self._shared:
            self.link(params, key)
        if self.stand_ins or not isinstance(dicts, dict):
            dicts = {**dicts, **{params[index]: own for index, own in self.stand_ins.items()}}
        outcome = LOST
        if counts.words[-1]:  # a first step waits for no compiler
            native = self._native = self._native or NativeCounts(self.count_names, counts, self.matcher, self._record)
            native.matcher.look_up(grads, params, dicts)
            outcome = native.compare()
        if outcome:
            self.read_counts(params, counts, indices)
        step.is_native = outcome != LOST
        step.commit = [native.advance if step.is_native else functools.partial(self._advance, params, counts, indices)]
        return dicts

    def read_counts(self, params: list[Any], counts: Counts, indices: Sequence[int]) -> None:
        """Check these tensors' counts, and copy them into `counts`."""
        for index in indices:
            own = self.of(params, tensor := self._tensors[index])
            found = [count_in(own.get(name), name, tensor) for name in self._layer_keys[tensor.group]]
            for place, count in enumerate(found, index * counts.depth):
                if counts.words[place] != count:
                    counts.words[place], counts.version = count, counts.version + 1

    def _advance(self, params: list[Any], counts: Counts, indices: Sequence[int]) -> None:
        for index in indices:
            own = self.dict_of(params, self._tensors[index])
            for name, column in self.count_names[index].items():
                place = index * counts.depth + column
                move_count(own, name, int(counts.moves[place]), counts.words[place])

    def recount(self, params: list[Any], before: np.ndarray, now: np.ndarray) -> None:
        for index in (before != now).any(axis=1).nonzero()[0].tolist():
            own, names = self.of(params, tensor := self._tensors[index]), self.count_names[index]
            for name, column in names.items():
                old, new = int(before[index, column]), int(now[index, column])
                if count_in(own.get(name), name, tensor) == old:  # one that the user has written meanwhile stays
                    move_count(self.dict_of(params, tensor), name, new - old, new)
            if not now[index].any() and own.keys() <= set(names):
                self.entries.pop(params[index], None)

    def slots_of(self, tensor: Any, path: Path) -> dict[str, Slot]:
        slots = super().slots_of(tensor, path)
        return placed(tensor, path, slots, {}, self.options.patterns_for(tensor)) if tensor.shard.axes else slots

    def provide(self, step: Step, paths: Mapping[Any, Path], sparse: Container[int] = ()) -> Stores:
        """Their state, with lookups that miss once a dict gains keys, as when a `state_dict`'s are put in it."""
        found = super().provide(step, paths, sparse)
        for tensor, stores in found.items():
            most = len({*map(slot_of, self.of(step.params, tensor)), *stores, *self.count_names[tensor.index]})
            for name, store in stores.items():
                stores[name] = store._replace(lookups=tuple([own._replace(most_keys=most) for own in store.lookups]))
        return found

    def find(self, step: Step, tensor: Any, path: Path) -> dict[str, Store]:
        slots = {name: slot for name, slot in self.slots_of(tensor, path).items() if slot.extent != MODEL}
        # A stand-in may be past the step on which a rule starts its state. It steps nothing, so any values will do.
        for name in path.trace.started.keys() & slots.keys() if not tensor.shard.owner else ():
            self.stand_ins[tensor.index].setdefault(name, torch.zeros(tensor.shape_of(slots[name]), device="cpu"))
        return self.adopt(step, tensor, path, slots, copies=False)

    def adopt(self, step: Step, tensor: Any, path: Path, slots: Mapping[str, Slot], copies: bool) -> dict[str, Store]:
        """Check those of the slots that the tensor has. What no kernel takes, or with `copies` all, is replaced."""
        own, stores, others = self.of(step.params, tensor), {}, {}
        slots = placed(tensor, path, slots, own, self.options.patterns_for(tensor)) if tensor.shard.axes else slots
        for name, slot in slots.items() if own else ():
            if not (saved := read_slot(tensor, name, slot, own)):
                continue
            is_plain = not (copies or saved.coded)
            if is_plain and self.choice_for(step, tensor, path, name, slot)[1].format.blockwise:
                others[name] = saved._replace(keeps_format=False)
            elif not copies and (store := self._in_place(step, tensor, path, name, own.get(name), saved)):
                stores[name] = store
            else:
                others[name] = saved
            if name in others and not copies and any(array.is_cpu and array.is_shared() for array in saved.arrays):
                warn_of_copy(f"the state {name!r}")
        if others:
            new = stores_from(self, step, {tensor: others}, {tensor: path}, {tensor: stores})[tensor]
            with uninterrupted():
                self.keep(step, tensor, new)
            stores |= new
        return stores

    def _in_place(self, step: Step, tensor: Any, path: Path, name: str, value: Any, saved: Saved) -> Store | None:
        slot, companion = saved.slot, name in COMPANIONS and COMPANIONS[name].companion
        format = companion.format if companion else saved.format
        if not isinstance(value, torch.Tensor) or self.is_ruined(tensor, path, name, format):
            return None
        may_widen = isinstance(format, ScaledInt4) and tensor.gets_rows
        if may_widen and self.choice_for(step, tensor, path, name, slot, format)[1].format is not format:
            return None
        given = list(map(local_of, value.coding.buffers if saved.coded and isinstance(value, Encoded) else [value]))
        if slot.shape is not None and tensor.shard.axes and is_dtensor(value) != slot.is_cut:
            return None
        is_here = tensor.shard.is_home or slot.shape is None or slot.is_cut
        arrays = saved.arrays if is_here else given
        may_stride = slot.is_like_parameter and not saved.coded
        for array, whole, buffer in zip(arrays, given, format.buffers, strict=True):
            if not (
                not isinstance(whole, Encoded)
                and (array is whole or (array.data_ptr(), array.nbytes) == (whole.data_ptr(), whole.nbytes))
                and dtype_name(array.dtype) == buffer.dtype
                and tensor.backend.holds(array, is_large=slot.extent == ELEMENT)
                and (may_stride or array.is_contiguous())
                and (is_here or not array.numel())
            ):
                return None
        try:
            store = self._store(tensor, name, slot, format, arrays, value)
        except Unusable as error:
            raise error.kind(f'the state {name!r} of "{tensor.name}" {error} Nothing was updated.') from None
        if self.ahead and not step.counts.of(tensor):
            store = store._replace(filled=self._filled(store, fills_of(path, tensor, step).get(name, 0.0)))
        return None if any(map(unwritable, store.views)) else store

    def note_unused(self, store: Store, filled: float) -> None:
        """This state was made before a first step, which may want it to start from another number."""
        self.ahead[store.value] = store.value._version, filled, _extremes(store)

    def _filled(self, store: Store, wanted: float | None) -> float | None:
        """The number that state was filled with, unless it has been written.

        A write to `.data` leaves no trace but the values, so those are read if the step would otherwise replace them.
        """
        version, filled, extremes = self.ahead.get(store.value, (None, None, None))
        is_unused = filled is not None and version == store.value._version
        return filled if is_unused and (filled == wanted or extremes == _extremes(store)) else None

    def _store(
        self, tensor: Any, name: str, slot: Slot, format: Any, arrays: Sequence[torch.Tensor], value: Any
    ) -> Store:
        views = [view_of(array, array, not tensor.backend.has_kernels) for array in arrays]
        if slot.shape is not None and tensor.shard.axes and not slot.is_cut:
            tensor.at_home[name] = slot.shape
        # The matcher sees only what is in the dict, and cannot tell pinned memory from any other.
        is_matched = not (tensor.is_complex or tensor.merged > 1 or arrays[0].device != tensor.device)
        shown = zip(suffixes_of(format), value.coding.buffers, strict=True) if format.blockwise else [("", value)]
        lookups = []
        for (suffix, own), array, view in zip(shown, arrays, views, strict=True):
            attributes = tuple(filter(None, [suffix, local_attribute() if is_dtensor(own) else None]))
            lookups.append(Lookup(name, attributes, self.matcher.record(array, view) if is_matched else None))
        return Store(slot, format, tuple(views), None, value, tuple(lookups))

    def allocate(self, requests: Sequence[Request]) -> list[Store]:
        stores = []
        with torch.inference_mode(False):  # or state that is made during a validation could not be written later
            for request in requests:
                tensor: Any
                tensor, name, slot, format = request
                arrays = [
                    tensor.backend.zeros(*outline, is_large=slot.extent == ELEMENT) for outline in request.outlines()
                ]
                shown = list(map(tensor.outward, arrays, itertools.repeat(slot), format.buffers))
                value = Encoded(Coding(tensor, slot, format, shown)) if format.blockwise else shown[0]
                stores.append(self._store(tensor, name, slot, format, arrays, value)._replace(filled=0.0))
        return stores

    def keep(self, step: Step, tensor: Any, stores: Mapping[str, Store]) -> None:
        own = self.dict_of(step.params, tensor)
        for key in [key for key in own if key not in stores and slot_of(key) in stores]:
            del own[key]  # the same state, as a checkpoint holds it
        for name, store in stores.items():
            own.update({name: store.value})  # which passes `_Offloaded.__setitem__` by
            if self.ahead:
                self.ahead.pop(store.value, None)

    def renew(self, params: list[Any], tensor: Any, counts: Mapping[str, Any]) -> None:
        """Give a tensor's loaded state these counts, in the kind of dict that its device needs."""
        own = {**counts, **self.entries.pop(params[tensor.index]), **counts}
        self.dict_of(params, tensor).update(own)

    def find_shared(self, step: Step, tensor: Any, name: str, slot: Slot) -> Store | None:
        self._shared[key := self.key_of(tensor, name, slot)] = name, slot
        self.read_counts(step.params, step.counts, range(len(self._tensors)))  # they tell whether it has started
        if (value := self.link(step.params, key, tensor).get(tensor.backend)) is None:
            return None
        format = self.choice_for(step, tensor, None, name, slot)[1].format
        store = self._store(tensor, name, slot, format, [value], value)
        return store if step.counts.words[-1] else store._replace(filled=self._filled(store, None))

    def link(self, params: list[Any], key: object, reader: Any = None, writer: Any = None) -> dict[Any, torch.Tensor]:
        """Make all parameters on a device share one tensor for a slot of the model's extent, and all devices agree.

        The value is the `writer`'s, or else the first parameter's. Returns each back end's tensor, the `reader`'s too.
        """
        name, slot = self._shared[key]
        states = [
            *map(self.entries.get, params[: len(params) - len(self.stand_ins)], itertools.repeat(_NONE)),
            *self.stand_ins.values(),
        ]
        if not reader and len(set(map(id, map(dict.get, states, itertools.repeat(name)))) - {id(None)}) < 2:
            return {}
        pairs = zip(self._tensors, states, strict=True)
        holders = {t: own for t, own in pairs if own.get(name) is not None and self.key_of(t, name, slot) == key}
        shared: dict[Any, torch.Tensor] = {}
        if holders:
            first = writer or next(iter(holders))
            source = read_slot(first, name, slot, holders[first]).arrays[0]  # type: ignore[union-attr]
            for tensor in [*holders, *filter(None, [reader])]:
                if tensor.backend not in shared:
                    own: Any = holders.get(tensor, _NONE).get(name)
                    wide = tensor.backend.target.wide
                    fits = isinstance(own, torch.Tensor) and dtype_name(own.dtype) == wide and own.shape == source.shape
                    fits = fits and tensor.backend.holds(own, is_large=False)
                    shared[tensor.backend] = own = own if fits else tensor.backend.zeros(wide, (), (), is_large=False)
                    if own is not source:
                        copy(own, source)
                holders.get(tensor, {})[name] = shared[tensor.backend]
        return shared


def _extremes(store: Store) -> list[float]:
    return [own.item() for view in store.views if view.nbytes for own in view.base.aminmax()]


class _Offloaded(dict[str, Any]):
    """A parameter's state under `offload`. It stays on the host when a framework sends each entry to the GPU."""

    def __setitem__(self, key: str, value: Any) -> None:
        old: Any = self.get(key)
        targets, sources = (list(own.coding.buffers) if isinstance(own, Encoded) else [own] for own in (old, value))
        if len(targets) == len(sources) and all(map(_is_upload, targets, sources)):
            for target, source in zip(targets, sources, strict=True):
                local_of(target).copy_(local_of(source))
        else:
            super().__setitem__(key, value)


def _is_upload(old: Any, new: Any) -> bool:
    are_tensors = isinstance(old, torch.Tensor) and type(new) is type(old)
    return (
        are_tensors and new.is_cuda and (old.shape, old.dtype) == (new.shape, new.dtype) and local_of(old).is_pinned()
    )
