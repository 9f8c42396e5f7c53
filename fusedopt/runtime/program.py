"""A step as a list of instructions. It depends on the paths and layouts of the tensors, and not on which they are."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..backends.protocol import ITEMSIZE, Backend, Launch, View
from ..compiler.buffers import Pass
from ..compiler.order import turns
from ..compiler.pipeline import Job, Pipeline, Sum, totalling, utility_job
from ..compiler.plan import NONFINITE, Section, Stage, is_total, model_key
from ..language.extents import ELEMENT, MODEL
from ..language.graph import Node
from ..language.trace import PerTensor
from .arrays import Role
from .batches import Batches, Jobs, LibraryCall, Part, Transfer, Wait
from .entries import Entry
from .report import TensorReports
from .state import State
from .step import Action
from .tables import Addresses, Evaluate, Evaluation, KernelCall, Memory, Table
from .tensors import Tensor

_Calls = dict[tuple[int, Table, object], KernelCall]  # by wave, table and kernel
_Part = tuple[Stage, Table, int, Sum]  # one tensor's share of a total of the model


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


class Exchange(NamedTuple):
    """The instruction that combines totals in place. All processes have the same ones, in the same order."""

    totals: list[Total]


class Links(Protocol):
    """Joins the devices and processes that a model is spread over."""

    def exchange(self, totals: list[Total]) -> Action:
        """What carries out an `Exchange`."""

    def transfer(self, parts: list[Part], wave: int) -> tuple[Action, Action]:
        """What starts a `Transfer`, and what waits for it. Those of different waves may be under way together."""


Instruction = KernelCall | LibraryCall | Transfer | Wait | Exchange | Evaluate


class Observer(ABC):
    """Sees each instruction run, as a profiler does."""

    steps = 0  # that it has seen

    @abstractmethod
    def wrap(self, program: "Program", instruction: Instruction, action: Action) -> Action:
        """What to run in place of the instruction's own `action`."""


class Program:
    """The instructions for tensors with these entries. A skipped step omits those from `writes_from` on."""

    observers: Mapping[str, Observer] = {}

    def __init__(
        self,
        entries: Sequence[Entry],
        tensors: Sequence[Tensor],
        oldest: Sequence[int],
        roles: Sequence[Role],
        memories: dict[Backend, Memory],
        state: State,
        links: Links | None,
    ) -> None:
        """`oldest` has the number of each pipeline's oldest tensor, the very oldest first, if there are any totals.

        It holds for other `tensors` with the same entries too, unless it has `links`.
        """
        self.entries, self.addresses = entries, Addresses(roles, entries)
        self.instructions: list[Instruction] = []
        self.writes_from = 0
        self.writers: dict[object, tuple[int, str]] = {}  # for each slot of the model's state, who writes it
        self.totals: dict[Hashable, Total] = {}  # those of the model that it computes
        self._tensors, self._oldest, self._links = tensors, {entries[i].pipeline: i for i in oldest}, links
        self._tables: dict[Backend, Table] = {}
        self._members: dict[Pipeline, dict[Entry, list[int]]] = {pipeline: {} for pipeline in self._oldest}
        self.tensor_reports: list[TensorReports] = []
        self._waits: dict[Transfer, Action] = {}
        self._batches: Batches | None = None
        self._enter()
        self._assemble(state)
        self.tables = [table for table in self._tables.values() if table.backend.has_kernels]
        self.evaluations = [table for table in self._tables.values() if isinstance(table, Evaluation)]
        self.calls = [each for each in self.instructions if isinstance(each, KernelCall)]
        self._launches: dict[Instruction, Launch] = {}
        for table in self.tables:
            calls = [call for call in self.calls if call.table is table]
            self._launches.update(zip(calls, table.fill(calls, self.addresses, memories), strict=True))
        self._link()
        tables = self._tables.values()
        totals = {key: (table.backend, table.view(at)) for table in tables for key, at in table.totals.items()}
        self.reports: dict[Any, tuple[Backend, View]] = {key: totals[key] for key in totals if isinstance(key, str)}
        self.checks_gradients = NONFINITE in totals

    @functools.cached_property
    def routines(self) -> list[tuple[str, str]]:
        """The rule and the op of each library call, here or at a tensor's home, so that all processes have the same."""
        plans = ((entry.pipeline.title, entry.plan) for entry in dict.fromkeys(self.entries))
        phases = ((title, phase) for title, plan in plans for own in plan.phases.values() for phase in own)
        return list(dict.fromkeys((title, phase.call.op) for title, phase in phases if phase.call))

    @functools.cached_property
    def factors(self) -> set[Node]:
        """The step-wide values that the host passes to matrix products."""
        calls = (call for each in self.instructions if isinstance(each, LibraryCall) for call in each.calls.values())
        return {node for call in calls for node in (*call.alpha.times, *call.beta.times)}

    def observe(self, observers: Mapping[str, Observer], ends_step: bool) -> None:
        """Have just these observers see the run that is coming."""
        if observers != self.observers:
            self.observers = dict(observers)
            self._link()
        for observer in observers.values():
            observer.steps += ends_step

    def _enter(self) -> None:
        by_entry: dict[Entry, list[int]] = {}
        for entry, run in itertools.groupby(range(len(self.entries)), self.entries.__getitem__):
            by_entry.setdefault(entry, []).extend(run)
        batched: dict[Any, Any] = {}
        for entry, own in by_entry.items():
            backend, plan = entry.backend, entry.plan
            if not (table := self._tables.get(backend)):
                table = self._tables[backend] = (
                    Table(backend, self.entries)
                    if backend.has_kernels
                    else backend.table(self.entries, self._tensors, self._links)  # type: ignore[attr-defined]
                )
            table.tensors += own
            self._members.setdefault(entry.pipeline, {})[entry] = own
            if plan.phases:
                batched |= dict.fromkeys(own, table)
            elif plan.scratch:
                table.own.update(zip(own, itertools.count(table.reserve(plan.scratch * len(own)), plan.scratch)))
        if batched:
            self._batches = Batches(batched, self.entries, self._tensors)

    def _assemble(self, state: State) -> None:
        parts: dict[Hashable, list[_Part]] = {}
        writes: list[tuple[int, str]] = []
        for ready, finished in turns(list(self._members)):
            sections, jobs = {stage for _, stage in ready if isinstance(stage, Section)}, Jobs()
            for passes, after in self._batches.turns(sections) if sections and self._batches else ():
                self._add_stages(passes, [], parts)
                self.instructions += after
            for pipeline, stage in ready:
                members = self._members[pipeline]
                if stage in sections:
                    members = {entry: own for entry, own in members.items() if not entry.backend.has_kernels}
                if stage.extent == MODEL:  # it is the same for all tensors
                    entry = self.entries[i := self._oldest[pipeline]]
                    members, table = {entry: [i]}, self._tables[entry.backend]
                    for name in stage.stores:  # all tensors read the old value, so the next waits aside
                        table.nexts[i, name] = table.reserve(8)
                        writes.append((i, name))
                    for key in pipeline.needs[stage] - table.totals.keys() - {NONFINITE}:  # from earlier parts
                        table.totals[key] = table.reserve(8)
                jobs += [(stage, entry, self._tables[entry.backend], own) for entry, own in members.items()]
            self._add_stages(jobs, finished, parts)
            if NONFINITE in finished:
                self.writes_from = len(self.instructions)
        if any(isinstance(key, PerTensor) for key in parts):
            self.tensor_reports = [TensorReports(table, parts) for table in self._tables.values()]
            self.instructions += [own.gather for own in self.tensor_reports if own.gather]
        calls, by_age = _Calls(), list(self._oldest.values())
        for i, name in sorted(writes, key=lambda write: by_age.index(write[0])):
            key = state.key_of(self._tensors[i], name, self.entries[i].state.stores[name].slot)
            self.writers.setdefault(key, (i, name))
        for i, name in self.writers.values():
            table = self._tables[self.entries[i].backend]
            if isinstance(table, Evaluation):
                self.instructions.append(table.copy_next(i, name))
                continue
            call = _add(calls, table, utility_job(table.backend.target, 0, ("copy",), (1,), 0, table.nexts[i, name]))
            call.copies_to.append(self.addresses.starts[i] + self.entries[i].state.buffers.index((name, 0)))
        self.instructions += calls.values()

    def _add_stages(self, jobs: Jobs, finished: list[Hashable], parts: dict[Hashable, list[_Part]]) -> None:
        """Add independent stages, and complete their sums and those totals of the model that are `finished`."""
        calls, totals, actions = _Calls(), list[Total](), list[Evaluate]()
        for stage, entry, table, own in jobs:
            if isinstance(table, Evaluation):
                actions += table.stage(stage, entry, own)
                for node in filter(is_total, stage.reductions):
                    each = Sum("max" if node.attr[0] == "max" else "add", node, 1)
                    parts.setdefault(model_key(node), []).extend((stage, table, i, each) for i in own)
                continue
            for number in entry.plan.numbers[stage]:
                _add(calls, table, entry.plan.jobs[number], own)
            for each, i in itertools.product(entry.plan.sums[stage], own):
                if each.node.extent == MODEL:
                    parts.setdefault(model_key(each.node), []).append((stage, table, i, each))
                else:
                    tensor, place = self._tensors[i], (table, table.own[i] + each.offset)
                    across = tensor.shard.across(stage.extent, each.node.extent)
                    totals.append(Total(each.kind, each.size, [place], tensor, [across]))
        actions.sort(key=lambda action: action.shared)  # all processes take them in one order
        totals.sort(key=lambda total: total.tensor.index if total.tensor else 0)
        totals += [self._total(calls, actions, key, parts[key]) for key in finished if not isinstance(key, PerTensor)]
        self.instructions += [*(calls[key] for key in sorted(calls, key=lambda key: key[0])), *actions]
        if shared := [total for total in totals if self._links and (total.is_split or len(total.places) > 1)]:
            self.instructions.append(Exchange(shared))

    def _total(self, calls: _Calls, actions: list[Evaluate], key: Hashable, parts: list[_Part]) -> Total:
        """Lay the partial results of a total of the model side by side, and add up those that are split alike."""
        kind = parts[0][3].kind
        total = self.totals[key] = Total(kind, 1, [], None, [], any(stage.extent != MODEL for stage, *_ in parts))
        may_repeat = kind == "max" or key == NONFINITE  # a part that is counted twice changes nothing
        first = next((i for stage, _, i, _ in parts if stage.extent == MODEL), None)
        # In the order of the tensors: any order that depends on history would let a load change the last bit.
        parts = sorted(parts, key=lambda part: -1 if part[0].extent == MODEL else part[2])
        for table in self._tables.values():
            word, alike = ITEMSIZE[table.backend.target.wide], dict[tuple[int, ...], list[tuple[int, Sum]]]()
            for stage, _, i, each in (part for part in parts if part[1] is table):
                extent, shard = (
                    ELEMENT if isinstance(stage, Pass) and stage.shape else stage.extent,
                    self._tensors[i].shard,
                )
                # A value that many tensors hold alike is counted once.
                if i == first if extent == MODEL else shard.counts(extent):
                    alike.setdefault(() if may_repeat else shard.across(extent), []).append((i, each))
                else:
                    table.parts[i, each.node] = table.reserve(each.size * word)
            for across, own in alike.items() or [((), [])]:
                *starts, size = itertools.accumulate((each.size for _, each in own), initial=0)
                offset = table.totals[key] = table.reserve(max(size, 1) * word)
                for (i, each), start in zip(own, starts, strict=True):
                    table.parts[i, each.node] = offset + start * word
                total.places.append((table, offset))
                total.across.append(None if may_repeat else across)
                if isinstance(table, Evaluation):
                    actions.append(table.total(key, kind, offset, [(i, each.node) for i, each in own]))
                    continue
                for job in totalling(table.backend.target, kind, size, 1, offset):
                    _add(calls, table, job)
        return total

    def _link(self) -> None:
        """Make the instructions' actions. Unobserved, neighbouring calls on one back end are one, native on a CPU."""
        halves: tuple[list[Action], list[Action]] = [], []
        sides = self.instructions[: self.writes_from], self.instructions[self.writes_from :]
        for actions, instructions in zip(halves, sides, strict=True):
            for own, run in itertools.groupby(instructions, lambda each: getattr(each, "table", None)):
                if own and not self.observers:
                    actions.append(own.backend.prepare([self._launches[call] for call in run], own.memory.table))
                else:
                    actions += map(self._observed, run)
        self.reading, self.writing = halves
        is_kernels = len(self.calls) == len(self.instructions) and not self.observers
        self.is_native = is_kernels and all(backend.native for backend in self._tables)

    def _observed(self, instruction: Instruction) -> Action:
        action = self._prepared(instruction)
        for observer in self.observers.values():
            action = observer.wrap(self, instruction, action)
        return action

    def _prepared(self, instruction: Instruction) -> Callable[[], object]:
        if isinstance(instruction, KernelCall):
            return instruction.table.backend.prepare([self._launches[instruction]], instruction.table.memory.table)
        if isinstance(instruction, Evaluate):
            return instruction.run
        if isinstance(instruction, LibraryCall):
            return instruction.prepare()
        assert self._links
        if isinstance(instruction, Exchange):
            return self._links.exchange(instruction.totals)
        if isinstance(instruction, Wait):
            return self._waits.pop(instruction.transfer)
        start, self._waits[instruction] = self._links.transfer(instruction.parts(), instruction.wave)
        return start


def _add(calls: _Calls, table: Table, job: Job, tensors: Sequence[int] = ()) -> KernelCall:
    key = job.wave, table, job.looped
    call = calls.get(key) or calls.setdefault(key, KernelCall(table))
    call.work.append((job, tensors))
    return call
