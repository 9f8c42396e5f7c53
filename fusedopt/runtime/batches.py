"""Takes the tensors of rules over matrices through one area of scratch memory, a round of them at a time.

Tensors whose calls are alike are a batch: their buffers lie side by side, and each call is made once for all of them.
"""

import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.protocol import View
from ..compiler.buffers import Call, Factor, Move, Pass, Ref
from ..compiler.pipeline import Plan
from ..compiler.plan import Stage
from .scalars import Scalars
from .tables import Entry, Table
from .tensors import Tensor

# Of one round, unless one tensor needs more. It leaves the libraries room for their own work within 256 MiB.
SCRATCH_LIMIT = 192 << 20

Jobs = list[tuple[Stage, Plan, Table, list[Entry]]]  # stages that do not depend on each other


@dataclass(eq=False)
class LibraryCall:
    """The instruction that runs one of the back end's matrix routines on a batch of tensors."""

    scratch: Table
    calls: dict[Entry, Call]  # in the order of the batch

    def prepare(self, scalars: Scalars) -> Callable[[], object]:
        everyone = self._bound(0, len(self.calls))
        if next(iter(self.calls.values())).op != "matmul":
            return everyone
        # Hyperparameters may differ within a batch, so each step finds the runs of tensors whose factors are equal.
        keys = [(scalars.row_of[entry.index], call) for entry, call in self.calls.items()]
        distinct = {key: _factors(entry, key[1], scalars) for key, entry in zip(keys, self.calls, strict=True)}
        bound = functools.lru_cache(len(keys))(self._bound)

        def run() -> None:
            factors = {key: find() for key, find in distinct.items()}
            if len(alike := set(factors.values())) == 1:
                everyone(*alike.pop())
                return
            first = 0
            for values, own in itertools.groupby(map(factors.__getitem__, keys)):
                bound(first, first := first + len(list(own)))(*values)

        return run

    def _bound(self, first: int, end: int) -> Callable[..., object]:
        entry, call = next(itertools.islice(self.calls.items(), first, None))
        routines = self.scratch.backend.routines
        inputs, outputs = (
            [_stacked(view_of(self.scratch, entry, ref), ref, end - first) for ref in refs]
            for refs in (call.inputs, call.outputs)
        )
        if call.op == "matmul":
            a, b, *addend = inputs
            return routines.matmul(outputs[0], a, b, addend[0] if addend else None, call.precision, call.symmetric)
        return routines.prepare(call.op, outputs, inputs, **call.options)


class Part(NamedTuple):
    """One value of a sharded tensor, between all processes and the tensor's home."""

    tensor: Tensor
    gathers: bool  # to its home; else from there
    extent: int  # the parameter's axes that it varies along. It has length 1 along the others, and is not split there
    local: View  # this process's part, in C order
    whole: View | None  # at its home only. It may have any strides; to be scattered, also 0 or negative ones


@dataclass(eq=False)
class Transfer:
    """The instruction that gathers and scatters. All processes have the same ones, in the same order."""

    moves: list[tuple[Table, Entry, Move]]

    @functools.cached_property
    def outline(self) -> str:
        """What all processes must agree on."""
        moves = [(entry.tensor, move) for _, entry, move in self.moves]
        return repr([(t.index, t.shard.shape, t.home, m.gathers, m.extent, m.source.buffer.dtype) for t, m in moves])

    def parts(self) -> list[Part]:
        parts = []
        for table, entry, move in self.moves:
            local, whole = (move.source, move.target) if move.gathers else (move.target, move.source)
            at_home = view_of(table, entry, whole) if entry.tensor.shard.is_home else None
            parts.append(Part(entry.tensor, move.gathers, move.extent, view_of(table, entry, local), at_home))
        return parts


@dataclass(eq=False)
class _Round:
    """Tensors that use the scratch area at the same time."""

    batches: dict[tuple[Table, Hashable], list[Entry]] = field(default_factory=dict)
    loads: Counter[Hashable] = field(default_factory=Counter)  # bytes, for each device or home


class Batches:
    def __init__(self, entries: Sequence[tuple[Table, Entry]]) -> None:
        """Reserves the area, and gives each entry its place in it."""
        alike: dict[tuple[Table, Hashable], list[Entry]] = {}
        for table, entry in sorted(entries, key=lambda pair: pair[1].index):
            alike.setdefault((table, entry.plan.signature), []).append(entry)
        self._rounds = [_Round()]
        for key, entry in ((key, entry) for key, own in alike.items() for entry in own):
            where, size = (key[0], entry.tensor.home), _cost(entry)
            if self._rounds[-1].loads[where] and self._rounds[-1].loads[where] + size > SCRATCH_LIMIT:
                self._rounds.append(_Round())
            self._rounds[-1].loads[where] += size
            self._rounds[-1].batches.setdefault(key, []).append(entry)
        for table in dict.fromkeys(table for table, _ in alike):
            start = table.scratch_bytes
            table.reserve(max(_place(each, table, start) for each in self._rounds) - start)

    def turns(self, ready: Container[Stage]) -> Iterator[tuple[Jobs, list[LibraryCall | Transfer]]]:
        """The passes of the sections that are ready, in turns, each with the instructions that follow it."""
        for each in self._rounds:
            members = [
                (table, batch, entry, entry.plan.phases[stage])
                for batch, ((table, _), entries) in enumerate(each.batches.items())
                for entry in entries
                for stage in entry.plan.phases
                if stage in ready
            ]
            last = max((len(phases) for *_, phases in members), default=0) - 1
            for number in range(last + 1):
                # All write together, once the round's calls are over.
                due = members if number == last else [member for member in members if number < len(member[3]) - 1]
                now = [(*member[:3], member[3][-1 if number == last else number]) for member in due]
                yield from _before_calls([(table, entry, deque(phase.before)) for table, _, entry, phase in now])
                calls: dict[int, LibraryCall] = {}
                for table, batch, entry, phase in now:
                    if phase.call and entry.tensor.shard.is_home:
                        calls.setdefault(batch, LibraryCall(table, {})).calls[entry] = phase.call
                yield [], [*calls.values()]


def _before_calls(
    queues: Sequence[tuple[Table, Entry, deque[Pass | Move]]],
) -> Iterator[tuple[Jobs, list[LibraryCall | Transfer]]]:
    """A move waits until no tensor has a pass left to run, so that as many as can be are one transfer."""
    while queues := [each for each in queues if each[2]]:
        jobs: dict[tuple[Stage, Plan, Table], list[Entry]] = {}
        for table, entry, queue in queues:
            if isinstance(stage := queue[0], Pass):
                jobs.setdefault((stage, entry.plan, table), []).append(entry)
                queue.popleft()
        moves = []
        for table, entry, queue in queues if not jobs else ():
            while queue and isinstance(move := queue[0], Move):
                moves += [(table, entry, move)] if entry.tensor.shard.axes else []  # a stand-in has nothing to move
                queue.popleft()
        yield [(*key, entries) for key, entries in jobs.items()], [Transfer(moves)] if moves else []


def _cost(entry: Entry) -> int:
    """For a sharded tensor it is an estimate, as all processes must arrive at the same rounds."""
    shard = entry.tensor.shard
    return entry.plan.batched + (8 * math.prod(shard.shape) if shard.axes else entry.plan.scratch)


def _place(each: _Round, table: Table, at: int) -> int:
    """Lay a round out from that offset. Returns where it ends."""
    for entries in (entries for (own, _), entries in each.batches.items() if own is table):
        at_home = [entry for entry in entries if entry.tensor.shard.is_home]
        table.batched.update((entry, (at, len(at_home), place)) for place, entry in enumerate(at_home))
        at += len(at_home) * entries[0].plan.batched
        for entry in entries:
            table.own[entry], at = at, at + entry.plan.scratch
    return at


def view_of(table: Table, entry: Entry, ref: Ref) -> View:
    offset = table.base_of(entry, ref.buffer) + entry.plan.offset_of(ref.buffer, ref.offset)
    return table.memory.scratch.part(offset, ref.buffer.dtype, ref.shape, ref.strides)


def _stacked(first: View, ref: Ref, count: int) -> View:
    return first._replace(shape=(count, *first.shape), strides=(math.prod(ref.buffer.shape), *first.strides))


def _factors(entry: Entry, call: Call, scalars: Scalars) -> Callable[[], tuple[float, float]]:
    """What gives a product's alpha and beta, from the step-wide values of the step that is being taken."""
    assert entry.path
    first, places = scalars.offsets[scalars.row_of[entry.index]], entry.path.hoisted.scalars

    def value(factor: Factor) -> float:
        numbers = [node.attr if node.op == "const" else scalars.numbers[first + places[node]] for node in factor.times]
        return float(factor.sign * math.prod(numbers))

    return lambda: (value(call.alpha), value(call.beta))
