"""Finds the state that a path needs in its owner's dicts, and allocates what is missing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..backends.protocol import Matcher
from ..compiler.pipeline import Pipeline
from ..compiler.plan import plan
from ..formats import ROUNDINGS, Format
from ..language.errors import rule_error
from ..language.extents import ELEMENT, MODEL, describe
from ..language.graph import Node, live
from ..language.recorder import MAX_OPERATIONS
from ..language.trace import Slot
from .hyper import Group
from .options import Options
from .paths import Path
from .step import Step
from .storage import Choice, asked_for, can_keep_bits, choose, in_like_blocks, refuse_partial_block, with_needs
from .tensors import Request, Store, Tensor

Stores = dict[Tensor, dict[str, Store]]


class State(ABC):
    """The runtime's way to the state. A subclass knows where its owner keeps it, and the runtime keeps none."""

    is_watched = False  # whether users may change it between steps, so that each step must `read` and match it
    matcher: type[Matcher] = Matcher  # that made its stores' lookups

    def __init__(self, groups: Sequence[Group], options: Options) -> None:
        self.groups, self.options = groups, options

    @abstractmethod
    def find(self, step: Step, tensor: Tensor, path: Path) -> dict[str, Store]:
        """The tensor's state, in a form that kernels take: at least those of the path's slots that it has."""

    @abstractmethod
    def find_shared(self, step: Step, tensor: Tensor, name: str, slot: Slot) -> Store | None:
        """A slot of the model's extent, on the tensor's device, if any tensor that shares it has it."""

    @abstractmethod
    def allocate(self, requests: Sequence[Request]) -> list[Store]:
        """New state, filled with zeros. No tensor has it until `keep`. Raises `MemoryError`."""

    @abstractmethod
    def dict_of(self, params: list[Any], tensor: Tensor) -> dict[str, Any]:
        """The dict that holds a tensor's state. It is made if need be."""

    @abstractmethod
    def keep(self, step: Step, tensor: Tensor, stores: Mapping[str, Store]) -> None:
        """Put the stores in the tensor's dict, as state that is in use."""

    def lacks(self, step: Step, tensor: Tensor, stores: Mapping[str, Store]) -> bool:
        """Whether `keep` has anything to do."""
        is_unused = any(store.filled is not None for store in stores.values())
        return is_unused or (bool(stores) and not stores.keys() <= self.dict_of(step.params, tensor).keys())

    def read(self, step: Step, grads: list[Any], indices: list[int]) -> dict[Any, Any]:
        """If it is watched: read the counts of the tensors with gradients, and set the step's `stepped` and `commit`.

        Returns the dict of each parameter's state.
        """
        raise NotImplementedError

    def recount(self, params: list[Any], before: np.ndarray, now: np.ndarray) -> None:  # noqa: B027
        """A device has found that counts which were `before` are `now`. Correct those that users see."""

    def key_of(self, tensor: Tensor, name: str, slot: Slot) -> tuple[object, str]:
        """What tells slots apart. One of the model's extent is shared by all groups in which the same rule has it."""
        if slot.extent != MODEL:
            return tensor, name
        return "" if "." in name else self.groups[tensor.group].layers[-1].name, name

    def slots_of(self, tensor: Tensor, path: Path) -> dict[str, Slot]:
        """All the slots that the tensor's step on that path needs: the rule's, and any of the rounding's."""
        companion = ROUNDINGS[self.options.rounding].companion
        return (
            path.trace.slots | {companion.slot: Slot(ELEMENT, False)}
            if companion and tensor.is_narrow
            else path.trace.slots
        )

    def choice_for(
        self, step: Step, tensor: Tensor, path: Path | None, name: str, slot: Slot, stored: Format | None = None
    ) -> tuple[Slot, Choice]:
        """The format for a new slot, or for one that is loaded from `stored`, and the slot with the reasons for it."""
        patterns = self.options.patterns_for(tensor, stored)
        slot = with_needs(tensor, name, slot, patterns, path, partial(step.true_floats, tensor)) if path else slot
        return slot, choose(tensor, name, slot, patterns, stored if stored and stored.blockwise else None)

    def is_ruined(self, tensor: Tensor, path: Path, name: str, format: Format) -> bool:
        """Whether the path cannot bear a slot's narrow format, and the user has not asked for that by name."""
        is_wide = format.name in ("float32", "float64") or name not in path.ruins
        return not is_wide and not asked_for(tensor, name, self.options.patterns_for(tensor))[1]

    def held(self, step: Step, paths: Mapping[Tensor, Path]) -> tuple[Stores, list[Request]]:
        """The state that the tensors have, and requests for the slots of their paths that they lack."""
        found, requests, shared = Stores(), list[Request](), dict[object, Store | None]()
        for tensor, path in paths.items():
            own = found[tensor] = dict(self.find(step, tensor, path))
            for name, slot in self.slots_of(tensor, path).items():
                if slot.extent == MODEL and (name not in own or own[name].slot.extent == MODEL):
                    if (key := (self.key_of(tensor, name, slot), tensor.backend)) not in shared:
                        shared[key] = self.find_shared(step, tensor, name, slot)
                    own |= {name: store} if (store := shared[key]) else {}
                if name not in own:
                    slot, choice = self.choice_for(step, tensor, path, name, slot)
                    requests.append(Request(tensor, name, slot, choice.format))
        return found, in_like_blocks(requests, found)

    def provide(self, step: Step, paths: Mapping[Tensor, Path], sparse: Container[int] = ()) -> Stores:
        """The state of each tensor's path, checked, with what is missing allocated: all of that or none."""
        found, requests = self.held(step, paths)
        for tensor, path in paths.items():
            for name, slot in path.trace.slots.items():
                self._check(step, tensor, path, name, slot, found[tensor].get(name))
        for tensor, name, format in _formats(found, requests) if sparse else ():
            if tensor.index in sparse:
                refuse_partial_block(tensor, format, asked_for(tensor, name, self.options.patterns_for(tensor))[0])
        distinct = {(self.key_of(*request[:3]), request.tensor.backend): request for request in reversed(requests)}
        try:
            stores = dict(zip(reversed(distinct), self.allocate([*reversed(distinct.values())]), strict=True))
        except MemoryError as error:
            largest = max((request.tensor for request in requests), key=lambda tensor: math.prod(tensor.shape))
            raise MemoryError(
                f'there is no room on {largest.backend.device} for the state of "{largest.name}" and the other '
                f"tensors: {error} A narrower state_dtype takes less. Nothing was updated."
            ) from None
        for tensor, name, slot, _ in requests:
            found[tensor][name] = stores[self.key_of(tensor, name, slot), tensor.backend]
        return {t: {name: found[t][name] for name in self.slots_of(t, path)} for t, path in paths.items()}

    def _has_run(self, step: Step, tensor: Tensor, name: str) -> bool:
        """Whether the layer that keeps this slot of the model's extent has run for any tensor that shares it."""
        count, rule = name[: name.rfind(".") + 1] + "step", self.groups[tensor.group].layers[-1].name
        groups = [g for g in self.groups if count in g.count_names and ("." in name or g.layers[-1].name == rule)]
        return any(step.counts.by_tensor[g.indices, g.count_names.index(count)].any() for g in groups)

    def _check(self, step: Step, tensor: Tensor, path: Path, name: str, slot: Slot, store: Store | None) -> None:
        is_used, who = store is not None and store.filled is None, f'the state {name!r} of "{tensor.name}"'
        if name in path.trace.started and not is_used:
            raise rule_error(
                f"{who} takes its start on the first step, which did not reach this line. Call s.init before any "
                "branch. Nothing was updated.",
                path.trace.started[name],
            )
        if name in path.trace.starts and slot.extent == MODEL and is_used and self._has_run(step, tensor, name):
            raise rule_error(
                f'the first step of "{tensor.name}" would start the state {name!r} again, which other tensors of the '
                "model already use. Start it from a number, or give them all a gradient on the first step. "
                "Nothing was updated.",
                path.trace.starts[name].origin,
            )
        if store and store.slot.shape != slot.shape:
            was, now = ("that of the parameter" if own.shape is None else own.shape for own in (store.slot, slot))
            raise ValueError(
                f"the shape of {who} is {was}, but the rule now wants {now}. Make a new optimizer for the new shape, "
                "or give the two different names. Nothing was updated."
            )
        if store and store.slot.extent != slot.extent:
            was, now = (describe(own.extent, len(tensor.shape)) for own in (store.slot, slot))
            raise ValueError(
                f"{who} holds one value for each {was}, but the rule now wants one for each {now}. Give the two "
                "different names. Nothing was updated."
            )
        if store and not can_keep_bits(store.format, slot, tensor):
            raise ValueError(
                f"{who} was made in {store.format}, which cannot keep its values where this step's mask or condition "
                'is off. Make an optimizer with such a mask, or with state_dtype="bfloat16", and load this one\'s '
                "state into it. Nothing was updated."
            )
        if store and self.is_ruined(tensor, path, name, store.format):  # on a path that could not be foreseen
            raise ValueError(
                f"{who} was made in {store.format}, but the rule has changed so that {path.ruins[name]}, which needs "
                f'float32. Make an optimizer with the new hyperparameters and state_dtype={{"*/{name}": "float32", '
                "...}, and load this one's state into it. Nothing was updated."
            )


def _formats(found: Stores, requests: Sequence[Request]) -> list[tuple[Tensor, str, Format]]:
    held = [(tensor, name, store.format) for tensor, own in found.items() for name, store in own.items()]
    return held + [(tensor, name, format) for tensor, name, _, format in requests]


def fills_of(path: Path, tensor: Tensor, step: Step) -> dict[str, float]:
    """The starting value of each slot that starts from one number."""
    scalars = path.scalars(tensor, step) if path.trace.fills else ()
    return {name: scalars[path.hoisted.scalars[node]] for name, node in path.trace.fills.items()}


def starting(
    state: State, step: Step, paths: Mapping[Tensor, Path], stores: Stores, sparse: Container[int]
) -> dict[Tensor, Pipeline]:
    """Give unused state of the model's extent its starting value, and return the pipelines that start the rest.

    A step takes starts that vary by element as it goes, but a sparse one would miss the rows that are not listed.
    """
    pipelines, values, shared = {}, dict[object, float](), {}
    for tensor in sorted(paths, key=step.counts.of, reverse=True):  # the oldest decides the model's
        path, own, names = paths[tensor], stores[tensor], []
        trace = path.trace
        for name, value in fills_of(path, tensor, step).items():
            store = own[name]
            if store.filled is not None and store.slot.extent == MODEL:
                key = state.key_of(tensor, name, store.slot)
                shared[key, tensor.backend] = store.views[0], values.setdefault(key, value)
            elif store.filled not in (None, value):
                names.append(name)
        starts = {
            n: node for n, node in trace.starts.items() if tensor.index in sparse and trace.grad not in live([node])
        }
        if names or starts:
            pipelines[tensor] = _start(path, names, starts, any(store.format.blockwise for store in own.values()))
    for (_, backend), (view, value) in shared.items():
        backend.write(view, np.full(view.shape, value, view.dtype))
    return pipelines


def _start(path: Path, names: list[str], starts: dict[str, Node], blocks: bool) -> Pipeline:
    def stages() -> list:
        fills = {name: _spread(path.trace.fills[name], path.trace.slots[name], i) for i, name in enumerate(names)}
        return plan(path.trace, fills | starts, blocks=blocks)

    return path.pipeline(("start", *names, bool(starts), blocks), "start", stages)


def _spread(node: Node, slot: Slot, number: int) -> Node:
    index = MAX_OPERATIONS + number
    return replace(node, op="spread", args=(node,), attr=slot.extent, extent=slot.extent, index=index, shape=slot.shape)
