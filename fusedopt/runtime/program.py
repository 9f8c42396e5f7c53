"""A step as a list of instructions, put together from the plans of the tensors that take part."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import ITEMSIZE, Backend, Launch, View
from ..compiler.buffers import Pass
from ..compiler.order import turns
from ..compiler.pipeline import Job, Pipeline, Plan, Sum, totalling, utility_job
from ..compiler.plan import NONFINITE, Section, Stage, model_key
from ..language.extents import ELEMENT, MODEL
from .arrays import Arrays
from .batches import Batches, Jobs, LibraryCall, Part, Transfer
from .scalars import Scalars
from .step import Counts
from .tables import Entry, KernelCall, Memory, Table
from .tensors import Store, Tensor

Action = Callable[[], object]

_index = operator.attrgetter("index")


class Total(NamedTuple):
    """The result of a reduction, of which other devices or processes hold parts."""

    kind: str  # "add" or "max"
    size: int
    places: list[tuple[Table, int]]  # of this process's parts: a device and an offset in scratch. Each gets the whole.
    tensor: Tensor | None  # None for the model's
    across: list[tuple[int, ...] | None]  # for each place: the groups of processes that have the rest, or None for all
    is_split: bool = True  # whether other processes have parts, and not the same value

    @property
    def arrays(self) -> list[Any]:
        return [table.backend.array(table.view(offset, self.size)) for table, offset in self.places]


Combine = Callable[[list[Total]], Action]  # gives what carries out an `Exchange`


class Exchange(NamedTuple):
    """The instruction that combines totals in place. All processes have the same ones, in the same order."""

    totals: list[Total]


class Copy(NamedTuple):
    """The instruction that brings a value of the model's state from one device to another."""

    backend: Backend
    view: View
    other: Backend
    source: View


class Commit(NamedTuple):
    """The instruction that advances the counts."""

    counts: Counts
    moves: Counts


Instruction = Scalars | KernelCall | LibraryCall | Transfer | Exchange | Copy | Commit


class Program:
    """The instructions from `writes_from` on are skipped if `predicate` is not zero after those before them."""

    def __init__(
        self,
        entries: Sequence[Entry],
        scalars: Scalars,
        memories: dict[Backend, Memory],
        counts: Counts | None = None,
        combine: Combine | None = None,
        transfer: Callable[[list[Part]], Action] | None = None,
    ) -> None:
        """With `counts` it ends by advancing them. `transfer` gives what carries out a `Transfer`."""
        self.entries, self.scalars = entries, scalars
        self.unstarted = [entry for entry in entries if not entry.is_started]
        self.instructions: list[Instruction] = [scalars]
        self.writes_from = 1
        self._tables: dict[Backend, Table] = {}
        self._members: dict[Pipeline, dict[tuple[Plan, Table], list[Entry]]] = {}
        self._enter(entries)
        self._assemble(combine is not None)
        self.commit = Commit(counts, self._moves(counts)) if counts else None
        self.instructions += [self.commit] if self.commit else []
        self.tables = list(self._tables.values())
        self.calls = [each for each in self.instructions if isinstance(each, KernelCall)]
        self.reading, self.writing = self._link(memories, combine, transfer)
        in_python = {LibraryCall, Transfer, Exchange, Copy}.intersection(map(type, self.instructions))
        self.is_native = all(backend.native for backend in self._tables) and not in_python
        totals = {key: (table.backend, table.view(at)) for table in self.tables for key, at in table.totals.items()}
        self.reports: dict[Any, tuple[Backend, View]] = {key: totals[key] for key in totals if isinstance(key, str)}
        self.predicate = totals.get(NONFINITE)

    @functools.cached_property
    def routines(self) -> list[tuple[str, str]]:
        """The rule and the op of each library call, here or at a tensor's home, so that all processes have the same."""
        plans = ((pipeline.title, plan) for pipeline, members in self._members.items() for plan, _ in members)
        phases = ((title, phase) for title, plan in plans for own in plan.phases.values() for phase in own)
        return list(dict.fromkeys((title, phase.call.op) for title, phase in phases if phase.call))

    def load(self, arrays: Arrays, counts: Counts) -> None:
        for table in self.tables:
            table.load(arrays, counts)

    def _enter(self, entries: Sequence[Entry]) -> None:
        by_plan: dict[tuple[Plan, Backend], list[Entry]] = {}
        for key, run in itertools.groupby(entries, operator.attrgetter("plan", "backend")):
            by_plan.setdefault(key, []).extend(run)
        batched = []
        for (plan, backend), own in by_plan.items():
            table = self._tables.get(backend) or self._tables.setdefault(backend, Table(backend, self.scalars))
            self._members.setdefault(own[0].pipeline, {})[plan, table] = own
            if plan.phases:
                batched += [(table, entry) for entry in own]
            elif plan.scratch:
                table.own.update(zip(own, itertools.count(table.reserve(plan.scratch * len(own)), plan.scratch)))
        if batched:
            self._batches = Batches(batched)

    def _oldest(self, pipeline: Pipeline) -> tuple[int, int, Entry]:
        ranks, row_of = self.scalars.ranks, self.scalars.row_of
        return min((ranks[row_of[e.index]], e.index, e) for own in self._members[pipeline].values() for e in own)

    def _assemble(self, exchanges: bool) -> None:
        pipelines = list(self._members)
        if len(pipelines) > 1:
            pipelines.sort(key=lambda pipeline: self._oldest(pipeline)[:2])
        parts: dict[Hashable, list[tuple[Stage, Table, Entry, Sum]]] = {}
        nexts: dict[Store, tuple[Table, int]] = {}
        self.instructions += _replications(self.entries) if exchanges else []
        for ready, finished in turns(pipelines):
            sections, jobs = {stage for _, stage in ready if isinstance(stage, Section)}, Jobs()
            for passes, after in self._batches.turns(sections) if sections else ():
                self._turn(passes, [], parts, exchanges)
                self.instructions += after
            for pipeline, stage in (pair for pair in ready if pair[1] not in sections):
                members = self._members[pipeline]
                if stage.extent == MODEL:  # it is the same for all tensors
                    entry = self._oldest(pipeline)[2]
                    table = self._tables[entry.tensor.backend]
                    members = {(entry.plan, table): [entry]}
                    for name in stage.stores:  # all tensors read the old value, so the next waits aside
                        table.nexts[entry, name] = table.reserve(8)
                        nexts.setdefault(entry.tensor.slots[name], (table, table.nexts[entry, name]))
                jobs += [(stage, plan, table, own) for (plan, table), own in members.items()]
            self._turn(jobs, finished, parts, exchanges)
            if NONFINITE in finished:
                self.writes_from = len(self.instructions)
        calls: dict[Any, KernelCall] = {}
        for store, (table, offset) in nexts.items():
            (view,) = store.views_on(table.backend)
            _add(calls, table, utility_job(table.backend.target, 0, ("copy",), (1,), view.position, offset))
        self.instructions += calls.values()
        for store, backend in ((store, table.backend) for store, (table, _) in nexts.items()):
            if backend is not store.backend:
                self.instructions.append(Copy(store.backend, store.views[0], backend, store.replicas[backend]))

    def _turn(self, jobs: Jobs, finished: list[Hashable], parts: dict[Hashable, list[Any]], exchanges: bool) -> None:
        """Run independent stages, and complete their sums and those totals of the model that are `finished`."""
        calls: dict[tuple[int, Table, object], KernelCall] = {}
        totals: list[Total] = []
        for stage, plan, table, own in jobs:
            for number in plan.numbers[stage]:
                _add(calls, table, plan.jobs[number], number, own)
            for each, entry in itertools.product(plan.sums[stage], own):
                if each.node.extent == MODEL:
                    parts.setdefault(model_key(each.node), []).append((stage, table, entry, each))
                else:
                    across = entry.tensor.shard.across(stage.extent, each.node.extent)
                    place = table, table.own[entry] + each.offset
                    totals.append(Total(each.kind, each.size, [place], entry.tensor, [across]))
        totals.sort(key=lambda total: total.tensor.index if total.tensor else 0)
        totals += [self._total(calls, key, parts[key]) for key in finished]
        self.instructions += [calls[key] for key in sorted(calls, key=lambda key: key[0])]
        if shared := [total for total in totals if exchanges and (total.is_split or len(total.places) > 1)]:
            self.instructions.append(Exchange(shared))

    def _total(
        self, calls: dict[Any, KernelCall], key: Hashable, parts: list[tuple[Stage, Table, Entry, Sum]]
    ) -> Total:
        """Lay the partial results of a total of the model side by side, and add up those that are split alike."""
        kind = parts[0][3].kind
        total = Total(kind, 1, [], None, [], any(stage.extent != MODEL for stage, *_ in parts))
        may_repeat = kind == "max" or key == NONFINITE  # a part that is counted twice changes nothing
        first = next((entry for stage, _, entry, _ in parts if stage.extent == MODEL), None)
        # In the order of the tensors: any order that depends on history would let a load change the last bit.
        parts = sorted(parts, key=lambda part: -1 if part[0].extent == MODEL else part[2].index)
        for table in self._tables.values():
            word, alike = ITEMSIZE[table.backend.target.wide], dict[tuple[int, ...], list[tuple[Entry, Sum]]]()
            for stage, _, entry, each in (part for part in parts if part[1] is table):
                extent = ELEMENT if isinstance(stage, Pass) and stage.shape else stage.extent
                # A value that many tensors hold alike is counted once.
                if entry is first if extent == MODEL else entry.tensor.shard.counts(extent):
                    alike.setdefault(() if may_repeat else entry.tensor.shard.across(extent), []).append((entry, each))
                else:
                    table.parts[entry, each.node] = table.reserve(each.size * word)
            for across, own in alike.items() or [((), [])]:
                *starts, size = itertools.accumulate((each.size for _, each in own), initial=0)
                offset = table.totals[key] = table.reserve(max(size, 1) * word)
                for (entry, each), start in zip(own, starts, strict=True):
                    table.parts[entry, each.node] = offset + start * word
                total.places.append((table, offset))
                total.across.append(None if may_repeat else across)
                for job in totalling(table.backend.target, kind, size, 1, offset):
                    _add(calls, table, job)
        return total

    def _moves(self, counts: Counts) -> Counts:
        moves = Counts(*counts.by_tensor.shape)
        for members in self._members.values():
            entries = list(itertools.chain(*members.values()))
            assert entries[0].path
            ran = entries[0].path.trace.ran
            moves.by_tensor[np.fromiter(map(_index, entries), np.intp, len(entries)), : len(ran)] = ran
        return moves

    def _link(self, memories: dict[Backend, Memory], combine: Any, transfer: Any) -> tuple[list[Action], list[Action]]:
        """What carries out the instructions. Neighbouring calls on one back end become one, native on a CPU."""
        launches: dict[Instruction, Launch] = {}
        for table in self.tables:
            calls = [call for call in self.calls if call.table is table]
            launches.update(zip(calls, table.fill([call.work for call in calls], memories), strict=True))
        halves: tuple[list[Action], list[Action]] = [], []
        sides = self.instructions[1 : self.writes_from], self.instructions[self.writes_from :]
        for actions, instructions in zip(halves, sides, strict=True):
            for own, run in itertools.groupby(instructions, lambda each: getattr(each, "table", None)):
                if own:
                    actions.append(own.backend.prepare([launches[call] for call in run], own.memory.table))
                    continue
                for each in run:
                    if isinstance(each, Commit):
                        actions.append(functools.partial(np.add, each.counts.all, each.moves.all, each.counts.all))
                    elif isinstance(each, Exchange):
                        actions.append(combine(each.totals))
                    elif isinstance(each, Copy):
                        actions.append(functools.partial(each.backend.copy, each.view, each.other, each.source))
                    elif isinstance(each, LibraryCall):
                        actions.append(each.prepare(self.scalars))
                    elif isinstance(each, Transfer):
                        actions.append(transfer(each.parts()))
        return halves


def _replications(entries: Sequence[Entry]) -> list[Copy]:
    """A replica that a skipped step did not write is copied back, so each starts as the true value."""
    pairs = ((store, entry.tensor.backend) for entry in entries for store in entry.tensor.slots.values())
    away = dict.fromkeys(pair for pair in pairs if pair[1] is not pair[0].backend)
    return [Copy(backend, store.views_on(backend)[0], store.backend, store.views[0]) for store, backend in away]


def _add(calls: dict[Any, KernelCall], table: Table, job: Job, number: int = 0, entries: Sequence[Entry] = ()) -> None:
    key = job.wave, table, job.looped
    (calls.get(key) or calls.setdefault(key, KernelCall(table))).work.append((job, number, entries))
