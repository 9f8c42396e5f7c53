"""Keeps torch's `optimizer.state` and the runtime's state the same thing.

Users, checkpoints and `ZeroRedundancyOptimizer` all reach into that dict. So it shows the runtime's own memory, and
when anything else is put in it, a new runtime starts from a copy of what is there, or from itself if it is shared.
"""

import dataclasses
import itertools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..checkpoint.restore import Saved, stores_from
from ..checkpoint.view import count_names, counts_of, stores_of
from ..formats import CODED, Format, coded_format, plain_dtypes
from ..language.extents import ELEMENT, MODEL, Shape
from ..language.trace import Slot
from ..runtime.paths import Path
from ..runtime.runtime import Runtime
from ..runtime.step import Counts, Step
from ..runtime.storage import has_same_blocks
from ..runtime.tensors import UNBORN, Store, Tensor
from .backend import Unfetched, as_tensor
from .members import Member
from .meshes import is_dtensor, whole_of
from .shared_memory import have_moved_alike, is_shared, store_in, warn_of_copy

# For a format's first buffer. Under the slot's bare name, torch.optim would load the codes and take them for values.
CODES = ":codes"


def keys_of(slot: str, format: Format) -> list[str]:
    return [slot + (buffer.suffix or CODES) for buffer in format.buffers] if format.blockwise else [slot]


_SUFFIXES = {key for format in CODED for key in keys_of("", format)}


def slot_of(key: str) -> str:
    return next((key.removesuffix(suffix) for suffix in _SUFFIXES if key.endswith(suffix)), key)


def is_count(key: str) -> bool:
    return key.rpartition(".")[2] == "step"


class Progress(NamedTuple):
    """What a rank of ZeRO knows of the run from the tensors that it has stepped."""

    steps: int
    counts: np.ndarray  # the highest, by group and layer
    shared: dict[tuple[int, str], Saved]  # the state of the model's extent, by group and name


class Mirror:
    """`entries` holds what it does not yet know the meaning of, until the rule takes a path that asks for it."""

    def __init__(self, runtime: Runtime, members: Sequence[Member], entries: dict[Any, Any], hidden: int) -> None:
        """The counts of the `hidden` outermost wrappers are not shown: each equals the next."""
        self.entries = entries
        self._runtime, self._members, self._hidden = runtime, members, int(hidden)
        self._counted = np.zeros(runtime.counts.by_tensor.shape)  # float64, which goes on counting past 2**24
        self._shown: list[dict[str, Any]] = [{} for _ in members]
        self._shared_counts: dict[tuple[int, int], torch.Tensor] = {}  # by their place in `_counted`
        self._is_behind = False  # whether the counts that are shown may be old
        self._remember()

    def count_names(self, member: Member) -> list[str]:
        return count_names(self._runtime.groups[member.tensor.group])[self._hidden :]

    def adopt(self, earlier: "Mirror | None", steps: int | None) -> None:
        """Start from `entries`, which stay as they are. What is still the memory of `earlier` is not copied."""
        counts = Counts(*self._counted.shape)
        stores: dict[Tensor, dict[str, Store]] = {}
        intact = earlier._intact() if earlier else {}
        shared = {}
        for member in self._members:
            tensor, own = member.tensor, self._own(member)
            found = [_count(own.get(name, 0), name, member) for name in self.count_names(member)]
            found = found[:1] * self._hidden + found
            for depth, name in enumerate(self.count_names(member), self._hidden):
                if is_shared(own.get(name)):
                    shared[tensor.index, depth] = own[name]
            counts.by_tensor[tensor.index, : len(found)] = found
            before, kept = intact.get(id(member.param), (None, {}))
            if before and (before.kind, before.merged) == (member.kind, member.merged):
                # State that was made ahead of a first step stays unused, so that step can still set its start.
                stores[tensor] = {
                    name: dataclasses.replace(store, born=UNBORN if store.born == UNBORN and not any(found) else -1)
                    for name, (store, shown) in kept.items()
                    if store.slot.extent != MODEL and all(own.get(key) is value for key, value in shown.items())
                }
        counts.all[-1] = counts.all.max() if steps is None else steps
        self._runtime.replace(stores, counts, self._runtime.seed)
        self.show_counts()
        self._shared_counts = shared
        self._take_over(self._runtime.paths_of(self._runtime.look_ahead()))

    def load(self, paths: Mapping[Tensor, Path]) -> None:
        """Take from `entries` the state that these paths are the first to ask for."""
        if self._take_over(paths):
            self.show()
        # A stand-in may be past the step on which a rule starts its state. It steps nothing, so any values will do.
        found: dict[Tensor, dict[str, Saved]] = {}
        for tensor, path in (pair for pair in paths.items() if pair[0].index >= len(self._members)):
            for name, slot in path.trace.slots.items():
                if name in path.trace.started and not self._runtime.state.held(tensor, name, slot):
                    zeros = np.zeros(tensor.shape_of(slot), np.float32)
                    found.setdefault(tensor, {})[name] = Saved(slot, (zeros,))
        self._add(found)

    def _take_over(self, paths: Mapping[Tensor, Path]) -> bool:
        state, found = self._runtime.state, dict[Tensor, dict[str, Saved]]()
        shared = []
        for tensor, path in paths.items() if self.entries else ():
            for member in self._members[tensor.index : tensor.index + 1]:
                for name, slot in state.slots_of(tensor, path).items():
                    read = _saved_at_home if tensor.shard.axes and slot.shape is not None else _saved
                    if state.held(tensor, name, slot) or not (saved := read(member, name, slot, self._own(member))):
                        continue
                    if store := self._shared_store(member, name, slot):
                        shared.append((tensor, name, store))
                    else:
                        step = self._runtime.look_ahead()
                        found.setdefault(tensor, {})[name] = saved.for_path(self._runtime, tensor, path, name, step)
        self._add(found)
        state.add(shared)
        return bool(found or shared)

    def _shared_store(self, member: Member, name: str, slot: Slot) -> Store | None:
        own, usual = self._own(member), self._runtime.state.format_of(member.tensor, name, slot)
        store = store_in(own[name], member, name, slot, usual) if is_shared(own.get(name)) else None
        if not store and any(is_shared(own.get(key)) for key in (name, name + CODES)):
            warn_of_copy(name)
        return store

    def _add(self, found: Mapping[Tensor, Mapping[str, Saved]]) -> None:
        if found:
            new = stores_from(self._runtime, found, lambda tensor: self._members[tensor.index].across, joins=True)
            self._runtime.state.add([(tensor, *item) for tensor, own in new.items() for item in own.items()])

    def progress(self) -> Progress:
        runtime = self._runtime
        counts = np.zeros((len(runtime.groups), runtime.counts.depth), np.int64)
        shared = {}
        for home, group in enumerate(runtime.groups):
            for tensor in (t for t in group.tensors if t.index < len(self._members) and runtime.counts.of(t)):
                counts[home] = np.maximum(counts[home], runtime.counts.by_tensor[tensor.index])
                for name, store in stores_of(runtime, tensor).items():
                    if store.slot.extent == MODEL:
                        value = store.backend.fetch(store.backend.array(store.views[0]))
                        shared[home, name] = Saved(store.slot, (value,))
        return Progress(runtime.counts.steps, counts, shared)

    def catch_up(self, ranks: Sequence[Progress]) -> None:
        """Give each stand-in its group's counts, and this rank the model's state and count."""
        runtime = self._runtime
        runtime.counts.all[-1] = max(rank.steps for rank in ranks)
        for group, counts in zip(runtime.groups, np.max([rank.counts for rank in ranks], axis=0), strict=True):
            runtime.counts.by_tensor[[t.index for t in group.tensors if t.index >= len(self._members)]] = counts
        for (home, name), saved in (pair for rank in ranks for pair in rank.shared.items()):
            stand_in = runtime.groups[home].tensors[-1]
            if store := runtime.state.held(stand_in, name, saved.slot):
                store.backend.write(store.views[0], saved.arrays[0].reshape(store.views[0].shape))
                store.born = -1
            else:
                self._add({stand_in: {name: saved}})
        self.show_counts()
        runtime.replace({tensor: tensor.slots for tensor in runtime.tensors}, runtime.counts, runtime.seed)

    @torch.inference_mode(False)  # a checkpoint during validation must not leave state that refuses writes
    def show(self, unused: bool = False, members: Sequence[Member] | None = None) -> None:
        """Add to `entries` what has come into use or, with `unused`, all that trainable parameters have."""
        runtime = self._runtime
        for member in self._members if members is None else members:
            tensor, shown = member.tensor, self._shown[member.tensor.index]
            stores = tensor.slots if unused and member.param.requires_grad else stores_of(runtime, tensor)
            new: dict[str, Any] = {}
            if not shown and (stores or self._own(member) or runtime.counts.of(tensor)):
                for depth, name in enumerate(self.count_names(member), self._hidden):
                    place = tensor.index, depth
                    new[name] = self._shared_counts.get(place, as_tensor(self._counted[(*place, ...)]))
            for name, store in stores.items():
                for key, buffer, view in zip(
                    keys_of(name, store.format), store.format.buffers, store.views, strict=True
                ):
                    if key in shown:
                        continue
                    if is_shared(given := self._own(member).get(key)) and given.data_ptr() == view.address:
                        new[key] = given
                    else:
                        values = as_tensor(store.backend.array(view))
                        new[key] = member.outward(values, store.slot, buffer)
            if new:
                own = self.entries.setdefault(member.param, {})
                for key in [key for key in own if key not in new and slot_of(str(key)) in map(slot_of, new)]:
                    del own[key]  # the same state in another format
                own |= new
                shown |= new
        self._remember()

    def at_home(self, member: Member) -> dict[str, tuple[torch.Tensor, Shape]]:
        """The entries of a sharded parameter that only its home has values in, with the shapes that they have there."""
        stores = member.tensor.slots.items() if member.tensor.shard.axes else ()
        shown = self._shown[member.tensor.index]
        return {
            key: (shown[key], buffer.shape(store.slot.shape))
            for name, store in sorted(stores)
            for key, buffer in zip(keys_of(name, store.format), store.format.buffers, strict=True)
            if store.slot.shape is not None and key in shown
        }

    def show_counts(self) -> None:
        for place, count in self._shared_counts.items():  # other processes may have added to it meanwhile
            count.add_(int(self._runtime.counts.by_tensor[place] - self._counted[place]))
        self._counted[:] = self._runtime.counts.by_tensor
        self._counts_shown = self._counted.tobytes()

    def follow_counts(self) -> None:
        """After a step. If only a device knows whether it was taken, the counts wait until someone looks."""
        self._is_behind = not self._runtime.is_settled
        if not self._is_behind:
            self.show_counts()

    def settle(self) -> None:
        """Show the counts that `follow_counts` has left, apart from any that have been written meanwhile."""
        if self._is_behind:
            before = self._counted.copy()
            is_written = before != np.frombuffer(self._counts_shown).reshape(before.shape)
            self.show_counts()
            self._counted[is_written] = before[is_written]
            self._is_behind = not self._runtime.is_settled  # a graph may be replayed at any time

    def is_recounted(self) -> bool:
        """Whether a count that was shown has been written in place."""
        is_written = self._counted.tobytes() != self._counts_shown
        return is_written or (bool(self._shared_counts) and not self._keeps_up())

    def _keeps_up(self) -> bool:
        """Take up the steps of other processes, if the programs that were made for the old counts suit the new."""
        now = self._counted.copy()
        for place, count in self._shared_counts.items():
            now[place] = count.item()
        now[:, : self._hidden] = now[:, self._hidden, None]
        if (now == self._counted).all():
            return True
        if not (all(member.param.is_cpu for member in self._members) and have_moved_alike(self._counted, now)):
            return False
        self._runtime.counts.by_tensor[:] = self._counted[:] = now
        self._counts_shown = self._counted.tobytes()
        return True

    def is_edited(self) -> bool:
        """Whether `entries` holds anything but what was shown. A write in place to state needs no notice."""
        held = self._held()
        return not (
            len(held) == len(self._was_held)
            and all(map(operator.is_, held, self._was_held))
            and list(map(torch.Tensor.data_ptr, self._watched)) == self._pointers
        )

    def unstarted(self, step: Step) -> dict[Member, list[str]]:
        """State that the step uses, and that a rule which has already run for the tensor has no entry for."""
        missing: dict[Member, list[str]] = {}
        for member, path in zip(self._members, self._runtime.paths_of(step).values(), strict=False):
            counts, own = counts_of(self._runtime, member.tensor), self._own(member)
            names = [name for name in path.trace.slots if counts[name[: name.rfind(".") + 1] + "step"]]
            if absent := [name for name in names if name not in own and not coded_format(name, own)]:
                missing[member] = absent
        return missing

    def _own(self, member: Member) -> Mapping[str, Any]:
        own = self.entries.get(member.param, {})
        if not isinstance(own, dict):
            raise TypeError(f'the state of "{member.name}" is {type(own).__name__}, not a dict.')
        return own

    def _held(self) -> list[Any]:
        return [*self.entries, *self.entries.values(), *itertools.chain.from_iterable(self._values)]

    def _remember(self) -> None:
        self._values = [own.values() for own in self.entries.values() if isinstance(own, dict)]
        self._was_held = self._held()
        # `.data = ...` and `share_memory_()` give a tensor other memory and leave it the same object.
        self._watched = [value for shown in self._shown for key, value in shown.items() if not is_count(key)]
        self._pointers = list(map(torch.Tensor.data_ptr, self._watched))

    def _intact(self) -> dict[int, tuple[Member, dict[str, tuple[Store, dict[str, Any]]]]]:
        """By parameter and name, each store whose tensors still show its memory, and those tensors by key."""
        moved = {id(v) for v, pointer in zip(self._watched, self._pointers, strict=True) if v.data_ptr() != pointer}
        intact = {}
        for member, shown in zip(self._members, self._shown, strict=True):
            kept = {}
            for name, store in member.tensor.slots.items():
                own = {key: value for key, value in shown.items() if slot_of(key) == name}
                if own and moved.isdisjoint(map(id, own.values())):
                    kept[name] = store, own
            intact[id(member.param)] = member, kept
        return intact


def _count(value: Any, name: str, member: Member) -> int:
    number: Any = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < 2**53 and number == math.floor(number)):
        raise ValueError(f'the {name!r} of "{member.name}" is {value!r}, but must be a whole number from 0 up.')
    return int(float(number))


def _saved(member: Member, name: str, slot: Slot, own: Mapping[str, Any]) -> Saved | None:
    who = f'the state {name!r} of "{member.name}"'
    if own.get(name) is None:
        coded = next((f for f in CODED if own.get(keys_of(name, f)[0]) is not None), None)
        return _coded(member, name, slot, own, coded, who) if coded else None
    values = own[name]
    if isinstance(values, float):  # as older releases of torch kept a value for the tensor
        values = torch.tensor(values, dtype=torch.float64)
    if not isinstance(values, torch.Tensor) or values.is_meta:
        raise TypeError(f"{who} is {type(values).__name__}, but must be a tensor that holds values.")
    values = member.inward(values, slot, who)
    if str(values.dtype).removeprefix("torch.") not in (allowed := plain_dtypes(name)):
        raise TypeError(f"{who} is {values.dtype}, but must be {'floating point' if allowed[1:] else allowed[0]}.")
    return Saved(slot, (Unfetched(values),))


def _saved_at_home(member: Member, name: str, slot: Slot, own: Mapping[str, Any]) -> Saved | None:
    """State of a shape of its own, of a sharded parameter. Every rank checks it, and only its home keeps it."""
    own = {key: whole_of(own[key]) for key in sorted(own, key=str) if slot_of(str(key)) == name}
    if member.tensor.shard.is_home:
        return _saved(member, name, slot, own)
    is_placeholder = any(isinstance(values, torch.Tensor) and not values.numel() for values in own.values())
    return Saved(slot, (np.zeros(0, np.float32),)) if is_placeholder or _saved(member, name, slot, own) else None


def _coded(member: Member, name: str, slot: Slot, own: Mapping[str, Any], format: Format, who: str) -> Saved:
    """It may have been saved from a parameter that was sharded along other axes, or not at all."""
    if slot.extent != ELEMENT:
        raise ValueError(f"{who} is {format}, which only state with a value for each element can be.")
    parts: dict[str, Any] = {key: own.get(key) for key in keys_of(name, format)}
    for (key, part), buffer in zip(parts.items(), format.buffers, strict=True):
        if not isinstance(part, torch.Tensor) or part.is_meta or part.dtype != getattr(torch, buffer.dtype):
            raise TypeError(f"{who} is {format}, so {key!r} must be a {buffer.dtype} tensor that holds values.")
    tensor, arrays = member.tensor, list(parts.values())
    whole, cuts = (slot.shape, ()) if slot.shape is not None else (tensor.shard.shape, tensor.shard.axes)
    split = max(arrays[1].ndim - 1, format.buffers[-1].by_column) if slot.shape is None else 0
    format = format.in_rows(split)
    for (key, part), buffer in zip(parts.items(), format.buffers, strict=True):
        if (buffer.per > 1 or split or cuts) and part.shape != buffer.shape(whole):
            raise ValueError(f"{who} has {key!r} of shape {tuple(part.shape)}, but needs {buffer.shape(whole)}.")
    if slot.shape is None and split < tensor.split and not any(map(is_dtensor, arrays)):
        if not format.buffers[-1].by_column and has_same_blocks(format, format.in_rows(tensor.split), whole):
            format = format.in_rows(tensor.split)
            arrays = [array.reshape(buffer.shape(whole)) for array, buffer in zip(arrays, format.buffers, strict=True)]
        elif cuts:
            values = as_tensor(format.to_values([np.asarray(Unfetched(array)) for array in arrays], whole))
            return Saved(slot, (Unfetched(member.inward(values, slot, who).clone()),))
    pairs = zip(arrays, format.buffers, strict=True)
    local = [array if buffer.is_flat else member.inward(array, slot, who, buffer) for array, buffer in pairs]
    return Saved(slot, tuple(map(Unfetched, local)), format)
