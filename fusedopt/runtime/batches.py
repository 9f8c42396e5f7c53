"""Takes the tensors of rules over matrices through one area of scratch memory, a round of them at a time.

Tensors whose calls are alike are a batch: their buffers lie side by side, and each call is made once for all of them.
"""

import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.protocol import View
from ..compiler.buffers import Call, Factor, Move, Pass, Ref
from ..compiler.pipeline import Plan
from ..compiler.plan import Stage
from .entries import Entry
from .scalars import Scalars
from .tables import Table
from .tensors import Tensor

# Of one round, unless one tensor needs more. It leaves the libraries room for their own work within 256 MiB.
SCRATCH_LIMIT = 192 << 20

Jobs = list[tuple[Stage, Entry, Table, list[int]]]  # stages that do not depend on each other, each for some tensors


@dataclass(eq=False)
class LibraryCall:
    """The instruction that runs one of the back end's matrix routines on a batch of tensors."""

    scratch: Table
    calls: dict[int, Call]  # for each tensor, in the order of the batch

    def prepare(self) -> Callable[[], object]:
        table, everyone = self.scratch, self._bound(0, len(self.calls))
        if next(iter(self.calls.values())).op != "matmul":
            return everyone
        bound = functools.lru_cache(len(self.calls))(self._bound)

        def run() -> None:
            """Hyperparameters may differ within a batch, so it finds the runs of tensors whose factors are equal."""
            keys = list(
                zip(map(table.scalars.case_of.__getitem__, self.calls), map(id, self.calls.values()), strict=True)
            )
            distinct = dict(zip(keys, self.calls.values(), strict=True))
            factors = {key: _factors(call, table.scalars, key[0]) for key, call in distinct.items()}
            if len(alike := set(factors.values())) == 1:
                everyone(*alike.pop())
                return
            first = 0
            for values, own in itertools.groupby(map(factors.__getitem__, keys)):
                bound(first, first := first + len(list(own)))(*values)

        return run

    def _bound(self, first: int, end: int) -> Callable[..., object]:
        i, call = next(itertools.islice(self.calls.items(), first, None))
        routines = self.scratch.backend.routines
        inputs, outputs = (
            [_stacked(view_of(self.scratch, i, ref), ref, end - first) for ref in refs]
            for refs in (call.inputs, call.outputs)
        )
        if call.op == "matmul":
            a, b, *addend = inputs
            c = addend[0] if addend else None
            return routines.matmul(outputs[0], a, b, c, call.precision, call.symmetric, call.triangles)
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

    moves: list[tuple[Table, int, Tensor, Move]]

    @functools.cached_property
    def outline(self) -> str:
        """What all processes must agree on."""
        return repr(
            [(t.index, t.shard.shape, t.home, m.gathers, m.extent, m.source.buffer.dtype) for *_, t, m in self.moves]
        )

    def parts(self) -> list[Part]:
        parts = []
        for table, i, tensor, move in self.moves:
            local, whole = (move.source, move.target) if move.gathers else (move.target, move.source)
            at_home = view_of(table, i, whole) if tensor.shard.is_home else None
            parts.append(Part(tensor, move.gathers, move.extent, view_of(table, i, local), at_home))
        return parts


@dataclass(eq=False)
class _Round:
    """Tensors that use the scratch area at the same time."""

    batches: dict[tuple[Table, Hashable], list[int]] = field(default_factory=dict)
    loads: Counter[Hashable] = field(default_factory=Counter)  # bytes, for each device or home


class Batches:
    """Orders the passes and calls of a program's rules over matrices. Tensors go by their numbers in the program."""

    def __init__(self, tables: Mapping[int, Table], entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        """Reserves the area, and gives each of the tensors that `tables` has its place in it."""
        self._entries, self._tensors = entries, tensors
        alike: dict[tuple[Table, Hashable], list[int]] = {}
        for i in sorted(tables):
            alike.setdefault((tables[i], entries[i].plan.signature), []).append(i)
        self._rounds = [_Round()]
        for key, i in ((key, i) for key, own in alike.items() for i in own):
            where, size = (key[0], tensors[i].home), _cost(entries[i].plan)
            if self._rounds[-1].loads[where] and self._rounds[-1].loads[where] + size > SCRATCH_LIMIT:
                self._rounds.append(_Round())
            self._rounds[-1].loads[where] += size
            self._rounds[-1].batches.setdefault(key, []).append(i)
        for table in dict.fromkeys(table for table, _ in alike):
            start = table.scratch_bytes
            table.reserve(max(self._place(each, table, start) for each in self._rounds) - start)

    def _place(self, each: _Round, table: Table, at: int) -> int:
        """Lay a round out from that offset. Returns where it ends."""
        for batch in (batch for (own, _), batch in each.batches.items() if own is table):
            at_home = [i for i in batch if self._tensors[i].shard.is_home]
            table.batched.update((i, (at, len(at_home), place)) for place, i in enumerate(at_home))
            at += len(at_home) * self._entries[batch[0]].plan.batched
            for i in batch:
                table.own[i], at = at, at + self._entries[i].plan.scratch
        return at

    def turns(self, ready: Container[Stage]) -> Iterator[tuple[Jobs, list[LibraryCall | Transfer]]]:
        """The passes of the sections that are ready, in turns, each with the instructions that follow it."""
        for each in self._rounds:
            members = [
                (table, batch, i, phases)
                for batch, ((table, _), own) in enumerate(each.batches.items())
                for i in own
                for stage, phases in self._entries[i].plan.phases.items()
                if stage in ready
            ]
            last = max((len(phases) for *_, phases in members), default=0) - 1
            for number in range(last + 1):
                # All write together, once the round's calls are over.
                due = members if number == last else [member for member in members if number < len(member[3]) - 1]
                now = [(*member[:3], member[3][-1 if number == last else number]) for member in due]
                yield from self._before_calls([(table, i, deque(phase.before)) for table, _, i, phase in now])
                calls: dict[int, LibraryCall] = {}
                for table, batch, i, phase in now:
                    if phase.call and self._tensors[i].shard.is_home:
                        calls.setdefault(batch, LibraryCall(table, {})).calls[i] = phase.call
                yield [], [*calls.values()]

    def _before_calls(
        self, queues: Sequence[tuple[Table, int, deque[Pass | Move]]]
    ) -> Iterator[tuple[Jobs, list[LibraryCall | Transfer]]]:
        """A move waits until no tensor has a pass left to run, so that as many as can be are one transfer."""
        while queues := [each for each in queues if each[2]]:
            jobs: dict[tuple[Stage, Entry, Table], list[int]] = {}
            for table, i, queue in queues:
                if isinstance(stage := queue[0], Pass):
                    jobs.setdefault((stage, self._entries[i], table), []).append(i)
                    queue.popleft()
            moves = []
            for table, i, queue in queues if not jobs else ():
                while queue and isinstance(move := queue[0], Move):
                    tensor = self._tensors[i]
                    moves += [(table, i, tensor, move)] if tensor.shard.axes else []  # a stand-in has nothing to move
                    queue.popleft()
            yield [(*key, own) for key, own in jobs.items()], [Transfer(moves)] if moves else []


def _cost(plan: Plan) -> int:
    """The bytes that a tensor needs. For a sharded one it is an estimate, as all ranks must find the same rounds."""
    shard = plan.kind.shard
    return plan.batched + (8 * math.prod(shard.shape) if shard.axes else plan.scratch)


def view_of(table: Table, i: int, ref: Ref) -> View:
    offset = table.base_of(i, ref.buffer) + table.entries[i].plan.offset_of(ref.buffer, ref.offset)
    return table.memory.scratch.part(offset, ref.buffer.dtype, ref.shape, ref.strides)


def _stacked(first: View, ref: Ref, count: int) -> View:
    return first._replace(shape=(count, *first.shape), strides=(math.prod(ref.buffer.shape), *first.strides))


def _factors(call: Call, scalars: Scalars, case: int) -> tuple[float, float]:
    """A product's alpha and beta, from the step-wide values of the step that is being taken."""
    first, path = scalars.offsets[case], scalars.cases[case].path
    assert path

    def value(factor: Factor) -> float:
        places = path.hoisted.scalars
        numbers = [node.attr if node.op == "const" else scalars.numbers[first + places[node]] for node in factor.times]
        return float(factor.sign * math.prod(numbers))

    return value(call.alpha), value(call.beta)
