"""Gives a program the tensors that take part in a step: their addresses, step-wide values and noise keys."""

import itertools
import operator
from collections.abc import Hashable, Sequence

import numpy as np

from ..backends.protocol import ITEMSIZE, Backend
from ..compiler.pipeline import NOISE_KEY
from .arrays import Arrays, refuse_overlap
from .entries import Entry, StateArrays
from .paths import Path
from .program import Program
from .scalars import Scalars
from .state import State, Stores
from .step import Step
from .tables import INDEX, Memory
from .tensors import Tensor, noise_key

MAX_PROGRAMS = 64  # that one thread keeps; past that, the one that was made first is put together again when needed


class Selection:
    """The tensors that take part in a step. Later steps reuse it while only addresses and numbers change."""

    clearing: "Selection | None" = None  # zeroes the same tensors' gradients, if a step is skipped

    def __init__(
        self,
        step: Step,
        arrays: Arrays,
        tensors: list[Tensor],
        paths: Sequence[Path | None],
        scalars: Scalars,
        program: Program,
        state: State,
        held: StateArrays,
    ) -> None:
        self.indices, self.tensors, self.paths = arrays.present, tensors, paths
        self.scalars, self.program, self.state, self._held = scalars, program, state, held
        self.which, self.counts_version = step.settings.which, step.counts.version
        self._loaded: tuple[int, bytes] | None = None  # the version of the arrays, and the positions of the state
        self.new: Stores = {}  # state that its tensors get once the step is taken
        self.planned: list[tuple[int, Hashable, Entry]] = []  # entries that hold from that moment, by tensor and key
        addresses, cases, case_of = program.addresses, scalars.cases, np.array(scalars.case_of, int)
        indices, runs = np.array(self.indices, int), np.array([held.runs[own] for own in addresses.buffers], int)
        self._places = np.add.outer(np.arange(len(arrays.roles)) * arrays.count, indices).ravel()
        self._state_places = runs.take(addresses.kinds) * held.count + indices.take(addresses.owners)
        self._counted = [case.first * step.counts.depth for case in cases] if "count" in addresses.used else []
        self.mailboxes = []  # for each table: where its counts and step-wide values go, and the latter as an array
        for table in program.tables:
            table.scalars, wide = scalars, table.backend.target.wide
            mailbox = table.memory.numbers(len(cases) + scalars.size + 1)
            self.mailboxes.append((mailbox, mailbox.words[len(cases) :].view(wide)[: scalars.size], table))
            own = table.tensors if len(table.tensors) < len(tensors) else slice(None)
            values = np.array(scalars.offsets) * ITEMSIZE[wide] + (mailbox.view.position + 8 * len(cases))
            addresses.run("scalars")[own] = values[case_of[own]]
            if self._counted:
                addresses.run("count")[own] = case_of[own] * 8 + mailbox.view.position
        if NOISE_KEY[0] in addresses.used:
            names = map(operator.attrgetter("name"), tensors)
            addresses.run(NOISE_KEY[0])[:] = list(map(noise_key, itertools.repeat(state.options.seed), names))
        self.sparse = (
            {i: arrays.sparse[at] for i, at in enumerate(self.indices) if at in arrays.sparse} if arrays.sparse else {}
        )
        for part in INDEX if self.sparse else ():
            addresses.run(part).put(list(self.sparse), [index.positions[part] for index in self.sparse.values()])

    def load(self, step: Step, arrays: Arrays) -> None:
        """Check that nothing which is written overlaps, and send the step's addresses and numbers to the kernels."""
        state = self._held.matcher.positions
        if self._loaded != (now := (arrays.version, state.tobytes())):
            addresses, loaded, self._loaded = self.program.addresses, self._loaded, None  # in case this raises
            if not loaded or loaded[1] != now[1]:
                addresses.state[:] = state.take(self._state_places)
            if not loaded or self.sparse:
                addresses.reaches[:, : len(self._places)] = arrays.reaches.take(self._places, 1)
            arrays.positions.take(self._places, None, addresses.arrays, "clip")  # which needs no buffer
            if addresses.may_overlap() and not self._only_inputs_meet(arrays):
                self._refuse_overlap(arrays)
            for table in self.program.tables:
                np.add(table.words, addresses.words.take(table.sources), table.filled)
                if table.backend.queued:
                    table.memory.table.send()
            self._loaded = now
        for mailbox, numbers, table in self.mailboxes:
            numbers[:] = self.scalars.numbers
            if self._counted:
                mailbox.words[: len(self._counted)] = step.counts.all.take(self._counted)
            if table.backend.queued:
                mailbox.send()
        for evaluation in self.program.evaluations:
            evaluation.load(step, self, arrays)

    def _only_inputs_meet(self, arrays: Arrays) -> bool:
        """A quick answer for one array that serves many tensors, which is no fault: inputs are only read."""
        ends = self.program.addresses.reaches + self.program.addresses.positions
        is_input = np.zeros(ends.shape[1], bool)
        is_input[: len(self._places)] = np.repeat([role == "input" for role, _ in arrays.roles], len(self.indices))
        (lows, highs), (firsts, lasts) = np.sort(ends[:, ~is_input]), ends[:, is_input]
        meet_others = lows.searchsorted(lasts) > highs.searchsorted(firsts, "right")
        return not (np.count_nonzero(lows[1:] < highs[:-1]) or np.count_nonzero(meet_others))

    def _refuse_overlap(self, arrays: Arrays) -> None:
        addresses, entries = self.program.addresses, zip(self.tensors, self.program.entries, strict=True)
        state = [
            (t, name, entry.state.stores[name].views[i]) for t, entry in entries for name, i in entry.state.buffers
        ]
        pairs = [*itertools.product(arrays.roles, self.tensors), *((("state", name), t) for t, name, _ in state)]
        views = [*map(arrays.views.__getitem__, self._places), *(view for _, _, view in state)]
        refuse_overlap(pairs, views, addresses.positions, addresses.reaches, self.state.options.zero_grads)


class Workspace:
    """What one thread keeps from step to step: its programs, the memory that they share, and the latest selection."""

    def __init__(self) -> None:
        self.programs: dict[Hashable, Program] = {}
        self.memories: dict[Backend, Memory] = {}
        self.selection: Selection | None = None

    def add(self, key: Hashable, program: Program, memories_before: dict[Backend, Memory]) -> None:
        if any(self.memories[backend] is not memory for backend, memory in memories_before.items()):
            self.programs.clear()  # they would keep the smaller memory alive
        if len(self.programs) >= MAX_PROGRAMS:
            del self.programs[next(iter(self.programs))]
        self.programs[key] = program
