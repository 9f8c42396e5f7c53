"""Makes the state that a path needs, and gives it its starting values."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.harms import Harm, worst
from ..compiler.pipeline import Pipeline
from ..compiler.plan import plan
from ..formats import ROUNDINGS, Format
from ..formats.int4 import Int4
from ..language.errors import rule_error
from ..language.extents import ELEMENT, MODEL, describe
from ..language.graph import Node, live
from ..language.recorder import MAX_OPERATIONS
from ..language.trace import Slot
from .hyper import Group
from .options import Options
from .paths import Path
from .step import Counts, Step
from .storage import Choice, asked_for, choose, in_like_blocks, refuse_partial_block
from .tensors import UNBORN, Request, Store, Tensor, new_stores, spans_of

Work = Sequence[tuple[Tensor, Path | None, Pipeline]]


class State:
    def __init__(self, tensors: Sequence[Tensor], groups: Sequence[Group], options: Options, counts: Counts) -> None:
        self._tensors, self._groups, self._counts = tensors, groups, counts
        self.use(options)
        self.spans: np.ndarray  # the first and end position of the state in each buffer, as two rows
        self.replace({})

    def use(self, options: Options) -> None:
        """State is made by these options from now on."""
        self._options, companion = options, ROUNDINGS[options.rounding].companion
        self._companion = {companion.slot: Slot(ELEMENT, False)} if companion else {}

    def key_of(self, tensor: Tensor, name: str, slot: Slot) -> tuple[object, str]:
        """State of the model's extent is shared by all groups in which the same rule has it."""
        if slot.extent != MODEL:
            return tensor, name
        return "" if "." in name else self._groups[tensor.group].layers[-1].name, name

    def held(self, tensor: Tensor, name: str, slot: Slot) -> Store | None:
        """The tensor's own store or, for state of the model's extent, the one that other tensors have."""
        return tensor.slots.get(name) or self._model.get(self.key_of(tensor, name, slot))

    def choice_for(self, tensor: Tensor, name: str, slot: Slot, stored: Format | None = None) -> Choice:
        return choose(tensor, name, slot, self._options.patterns_for(tensor, name), stored)

    def format_of(self, tensor: Tensor, name: str, slot: Slot, stored: Format | None = None) -> Format:
        return self.choice_for(tensor, name, slot, stored).format

    def to_make(self, tensor: Tensor, path: Path, name: str, slot: Slot, step: Step) -> Slot:
        """The slot as it is allocated, once and for all paths."""
        if not self._options.narrows or slot.extent != ELEMENT:
            return slot
        needs, hyper = path.needs, step.values_for(tensor).floats
        harm = needs.harm_to(name, hyper)
        for other in sorted(needs.divisors.get(name, ())):
            asked, is_named = asked_for(tensor, other, self._options.patterns_for(tensor, other))
            if not isinstance(asked, Int4) or (not is_named and needs.harm_to(other, hyper)):
                # Its error, a share of its block's largest value, would be divided by a far smaller one.
                harm = worst([harm, Harm("int8", f"the step divides it by {other}, which is kept wider")])
        is_narrowable = slot.narrowable and name not in needs.copies
        is_linear = slot.linear or name in needs.linear
        return replace(slot, narrowable=is_narrowable, linear=is_linear, harm=harm, among_matrices=needs.has_matrices)

    def expect_rows(self, tensor: Tensor, path: Path, step: Step) -> None:
        """The tensor has a sparse gradient. Raises if its state, made or not, cannot be stepped by rows."""
        tensor.gets_rows = True
        for name, slot in path.trace.slots.items() if self._options.blockwise else ():
            held, slot = tensor.slots.get(name), self.to_make(tensor, path, name, slot, step)
            asked, _ = asked_for(tensor, name, self._options.patterns_for(tensor, name))
            refuse_partial_block(tensor, held.format if held else self.format_of(tensor, name, slot), asked)

    def slots_of(self, tensor: Tensor, path: Path) -> dict[str, Slot]:
        """All that the tensor's step on that path needs."""
        return path.trace.slots | self._companion if tensor.is_narrow else path.trace.slots

    def is_used(self, tensor: Tensor, store: Store) -> bool:
        """Whether it was loaded, or a step that needs it has been taken. Users see no other state."""
        return store.born < self._age(tensor, store.slot)

    def provide(self, step: Step, paths: Mapping[Tensor, Path]) -> None:
        """Allocate what is missing, all of it or none."""
        requests: dict[object, Request] = {}
        missing = []
        for tensor, path in paths.items():
            for name, slot in self.slots_of(tensor, path).items():
                held = self.held(tensor, name, slot)
                if name in path.trace.started and not (held and held.born != UNBORN):
                    raise rule_error(
                        f'the state {name!r} of "{tensor.name}" takes its start on the first step, which did not '
                        "reach this line. Call s.init before any branch. Nothing was updated.",
                        path.trace.started[name],
                    )
                if held:
                    _check_extent(tensor, name, held.slot, slot)
                    self._check_format(tensor, path, name, held.format)
                if name not in tensor.slots:
                    missing.append((tensor, name, held, key := self.key_of(tensor, name, slot)))
                    if not held and key not in requests:
                        slot = self.to_make(tensor, path, name, slot, step)
                        requests[key] = Request(tensor, slot, self.format_of(tensor, name, slot), UNBORN)
        try:
            stores = dict(zip(requests, new_stores(in_like_blocks(list(requests.values()), True)), strict=True))
        except MemoryError as error:
            largest = max((request.tensor for request in requests.values()), key=lambda t: math.prod(t.shape))
            raise MemoryError(
                f'there is no room on {largest.backend.device} for the state of "{largest.name}" and the other '
                f"tensors: {error} A narrower state_dtype takes less. Nothing was updated."
            ) from None
        self.add([(tensor, name, held or stores[key]) for tensor, name, held, key in missing])

    def _check_format(self, tensor: Tensor, path: Path, name: str, format: Format) -> None:
        """A path that could not be foreseen, such as one for another string, may need more than the state was given."""
        if format.name in ("float32", "float64") or name not in path.ruins:
            return
        if not asked_for(tensor, name, self._options.patterns_for(tensor, name))[1]:
            raise ValueError(
                f'the state {name!r} of "{tensor.name}" was made in {format}, but the rule has changed so that '
                f"{path.ruins[name]}, which needs float32. Make an optimizer with the new hyperparameters and "
                f'state_dtype={{"*/{name}": "float32", ...}}, and load this one\'s state into it. Nothing was updated.'
            )

    def add(self, stores: Sequence[tuple[Tensor, str, Store]]) -> None:
        if new := [store for tensor, name, store in stores if self.held(tensor, name, store.slot) is None]:
            self.spans = np.concatenate((self.spans, spans_of(new)), axis=1)
        for tensor, name, store in stores:
            tensor.slots[name] = store
            if store.slot.extent == MODEL:
                self._model[self.key_of(tensor, name, store.slot)] = store

    def replace(self, stores: Mapping[Tensor, dict[str, Store]]) -> None:
        self._model: dict[object, Store] = {}
        self.spans = spans_of([])
        for tensor in self._tensors:
            tensor.slots = {}
        self.add([(tensor, name, store) for tensor, own in stores.items() for name, store in own.items()])

    def enlist(self, tensor: Tensor, path: Path | None) -> None:
        """The tensor's step is about to be taken, so its state is in use as soon as the counts move."""
        for name in self.slots_of(tensor, path) if path else ():
            store = tensor.slots[name]
            store.born = min(store.born, self._age(tensor, store.slot))

    def refuse_second_start(self, paths: Mapping[Tensor, Path]) -> None:
        """A tensor's first step takes the starts that are not constant, and would spoil the model's running state."""
        starts = {
            t.slots[name]: (t, name, node) for t, path in paths.items() for name, node in path.trace.starts.items()
        }
        for store, (tensor, name, node) in starts.items():
            for group in self._groups if store.slot.extent == MODEL else ():
                depths = [i for i, layer in enumerate(group.layers) if layer.prefix == name[: name.rfind(".") + 1]]
                sharers = [other.index for other in group.tensors if other.slots.get(name) is store]
                if self._counts.by_tensor[sharers][:, depths].any():
                    raise rule_error(
                        f'the first step of "{tensor.name}" would start the state {name!r} again, which '
                        "other tensors of the model already use. Start it from a number, or give them all a gradient "
                        "on the first step. Nothing was updated.",
                        node.origin,
                    )

    def start(
        self, step: Step, paths: Mapping[Tensor, Path], sparse: Container[int], run: Callable[[Step, Work], None]
    ) -> None:
        """Fill the state that is not yet in use.

        A step takes starts that vary by element as it goes, but a sparse one would miss the rows that are not listed.
        """
        work, filled = [], dict[Store, tuple[tuple[int, int], float]]()
        for tensor, path in paths.items():
            starts = _starts_without_gradient(path) if tensor.index in sparse else {}
            scalars, names = path.scalars(tensor, step) if path.trace.fills else (), []
            for name, node in path.trace.fills.items():
                store, value = tensor.slots[name], scalars[path.hoisted.scalars[node]]
                if store.filled != value and not self.is_used(tensor, store):
                    names.append(name)
                    fill = (-self._counts.of(tensor), tensor.index), value  # the oldest tensor's is the model's
                    filled[store] = min(filled.get(store, fill), fill)
            if names or starts:
                work.append((tensor, path, self._starting(path, names, starts)))
        if work:
            for store in filled:
                store.filled = math.nan  # unknown, should this be cut short
            run(step, work)
            for store, (_, value) in filled.items():
                store.filled = value

    def _starting(self, path: Path, names: list[str], starts: dict[str, Node]) -> Pipeline:
        def stages() -> list:
            fills = {name: _spread(path.trace.fills[name], path.trace.slots[name], i) for i, name in enumerate(names)}
            return plan(path.trace, fills | starts, blocks=self._options.blockwise)

        return path.pipeline((*names, bool(starts), self._options.blockwise), "start", stages)

    def _age(self, tensor: Tensor, slot: Slot) -> int:
        return self._counts.steps if slot.extent == MODEL else self._counts.of(tensor)


def _starts_without_gradient(path: Path) -> dict[str, Node]:
    return {name: node for name, node in path.trace.starts.items() if path.trace.grad not in live([node])}


def _spread(node: Node, slot: Slot, number: int) -> Node:
    index = MAX_OPERATIONS + number
    return replace(node, op="spread", args=(node,), attr=slot.extent, extent=slot.extent, index=index, shape=slot.shape)


def _check_extent(tensor: Tensor, name: str, held: Slot, wanted: Slot) -> None:
    if held.shape != wanted.shape:
        was, now = ("that of the parameter" if slot.shape is None else slot.shape for slot in (held, wanted))
        raise ValueError(
            f'the shape of the state {name!r} of "{tensor.name}" is {was}, but the rule now wants {now}. Make a new '
            "optimizer for the new shape, or give the two different names. Nothing was updated."
        )
    if held.extent != wanted.extent:
        was, now = (describe(slot.extent, len(tensor.shape)) for slot in (held, wanted))
        raise ValueError(
            f'the state {name!r} of "{tensor.name}" holds one value for each {was}, but the rule now wants one for '
            f"each {now}. Give the two different names. Nothing was updated."
        )
