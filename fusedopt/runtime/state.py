"""Makes the state that a path needs, and works out what must be written to give it its starting values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..backends.protocol import Backend
from ..compiler.plan import plan
from ..formats import COMPANIONS, ROUNDINGS, Format
from ..language.errors import rule_error
from ..language.extents import ELEMENT, MODEL, describe
from ..language.graph import Node, live
from ..language.recorder import MAX_OPERATIONS
from ..language.trace import Slot
from .cohorts import Cohort, Counts
from .hyper import Group
from .jobs import Part
from .options import Options
from .tensors import UNBORN, Request, Store, Tensor, format_for, new_stores, spans_of


def model_slot(group: Group, name: str) -> tuple[str, str]:
    """State of the model's extent is shared by all groups in which the same rule has it."""
    return "" if "." in name else group.layers[-1].name, name


class State:
    def __init__(self, backend: Backend, tensors: Sequence[Tensor], options: Options, counts: Counts) -> None:
        self._backend, self._tensors, self._options, self._counts = backend, tensors, options, counts
        self.model: dict[tuple[str, str], Store] = {}
        self.spans = spans_of(tensors)

    def format_of(self, tensor: Tensor, name: str, slot: Slot) -> Format:
        if name in COMPANIONS and (companion := COMPANIONS[name].companion):
            return companion.format
        return format_for(tensor, slot, self._options.state_dtype, self._backend.target.wide)

    def slots_of(self, cohort: Cohort) -> dict[str, Slot]:
        """All that the cohort's coming step needs."""
        assert cohort.path
        companion = cohort.tensors[0].is_narrow and ROUNDINGS[self._options.rounding].companion
        return cohort.path.trace.slots | ({companion.slot: Slot(ELEMENT, False)} if companion else {})

    def is_used(self, tensor: Tensor, store: Store) -> bool:
        """Whether it was loaded, or a step that needs it has been taken. Users see no other state."""
        return store.born < self._age(tensor, store.slot)

    def provide(self, cohorts: Sequence[Cohort]) -> None:
        """Allocate what is missing, all of it or none."""
        requests: dict[object, Request] = {}
        wanted = []
        for cohort in cohorts:
            for name, slot in self.slots_of(cohort).items():
                for tensor in cohort.tensors:
                    key = model_slot(cohort.group, name) if slot.extent == MODEL else (tensor, name)
                    origin = cohort.path and cohort.path.trace.started.get(name)
                    held = tensor.slots.get(name) or self.model.get(key)  # type: ignore[arg-type]
                    if origin and not (held and held.born != UNBORN):
                        raise rule_error(
                            f'the state {name!r} of "{tensor.name}" takes its start on the first step, which did not '
                            "reach this line. Call s.init before any branch. Nothing was updated.",
                            origin,
                        )
                    if name in tensor.slots:
                        _check_extent(tensor, name, slot)
                        continue
                    wanted.append((tensor, name, key))
                    if not held and key not in requests:
                        requests[key] = Request(tensor, slot, self.format_of(tensor, name, slot), UNBORN)
        try:
            stores = dict(zip(requests, new_stores(self._backend, list(requests.values())), strict=True))
        except MemoryError as error:
            largest = max((request.tensor for request in requests.values()), key=lambda t: math.prod(t.shape))
            raise MemoryError(
                f'there is no room on {self._backend.device} for the state of "{largest.name}" and the other tensors: '
                f"{error} A narrower state_dtype takes less. Nothing was updated."
            ) from None
        for tensor, name, key in wanted:
            store = tensor.slots[name] = stores.get(key) or self.model[key]  # type: ignore[index]
            if store.slot.extent == MODEL:
                self.model[key] = store  # type: ignore[index]
        if wanted:
            self.spans = spans_of(self._tensors)

    def enlist(self, cohorts: Sequence[Cohort]) -> None:
        """Their step is about to be taken, so its state is in use as soon as the counts move."""
        for cohort in cohorts:
            for name in self.slots_of(cohort):
                for tensor in cohort.tensors:
                    store = tensor.slots[name]
                    store.born = min(store.born, self._age(tensor, store.slot))

    def refuse_second_start(self, cohort: Cohort, groups: Sequence[Group]) -> None:
        """A tensor's first step takes the starts that are not constant, and would spoil the model's running state."""
        assert cohort.path
        for name, node in cohort.path.trace.starts.items():
            store, prefix = cohort.tensors[0].slots[name], name[: name.rfind(".") + 1]
            for group in groups if store.slot.extent == MODEL else ():
                depths = [depth for depth, layer in enumerate(group.layers) if layer.prefix == prefix]
                sharers = [tensor.index for tensor in group.tensors if tensor.slots.get(name) is store]
                if self._counts.by_tensor[sharers][:, depths].any():
                    raise rule_error(
                        f'the first step of "{cohort.tensors[0].name}" would start the state {name!r} again, which '
                        "other tensors of the model already use. Start it from a number, or give them all a gradient "
                        "on the first step. Nothing was updated.",
                        node.origin,
                    )

    def replace(self, stores: Mapping[Tensor, dict[str, Store]], groups: Sequence[Group]) -> None:
        self.model = {}
        for group in groups:
            for tensor in group.tensors:
                tensor.slots = stores.get(tensor, {})
                self.model |= {model_slot(group, n): s for n, s in tensor.slots.items() if s.slot.extent == MODEL}
        self.spans = spans_of(self._tensors)

    def starting(self, cohort: Cohort, sparse: bool) -> tuple[list[Part], list[tuple[Store, float]]]:
        """The work that fills unused state, and the value that each store then holds.

        A step takes starts that vary by element as it goes, but a sparse one would miss the rows that are not listed.
        """
        path = cohort.path
        assert path
        trace = path.trace
        values = {name: cohort.scalars[path.hoisted.scalars[node]] for name, node in trace.fills.items()}
        starts = {name: node for name, node in trace.starts.items() if sparse and trace.grad not in live([node])}
        work: dict[tuple[str, ...], list[Tensor]] = {}
        filled = []
        for tensor in cohort.tensors if values or starts else ():
            stores = {name: tensor.slots[name] for name in values}
            names = [n for n, store in stores.items() if store.filled != values[n] and not self.is_used(tensor, store)]
            filled += [(stores[name], values[name]) for name in names]
            if names or starts:
                work.setdefault(tuple(names), []).append(tensor)
        parts = []
        for todo, tensors in work.items():
            if (todo, sparse) not in path.plans:
                fills = {name: _spread(trace.fills[name], trace.slots[name].extent, i) for i, name in enumerate(todo)}
                path.plans[todo, sparse] = plan(fills | starts, blocks=self._options.blockwise)
            parts.append(Part(path, tensors, path.plans[todo, sparse], "start"))
        return parts, filled

    def _age(self, tensor: Tensor, slot: Slot) -> int:
        return self._counts.steps if slot.extent == MODEL else self._counts.of(tensor)


def _spread(node: Node, extent: int, number: int) -> Node:
    return replace(node, op="spread", args=(node,), attr=extent, extent=extent, index=MAX_OPERATIONS + number)


def _check_extent(tensor: Tensor, name: str, slot: Slot) -> None:
    held, wanted = (describe(extent, len(tensor.shape)) for extent in (tensor.slots[name].slot.extent, slot.extent))
    if tensor.slots[name].slot.extent != slot.extent:
        raise ValueError(
            f'the state {name!r} of "{tensor.name}" holds one value for each {held}, but the rule now wants one for '
            f"each {wanted}. Give the two different names. Nothing was updated."
        )
