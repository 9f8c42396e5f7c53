"""Orders the passes and library calls of rules over matrices, which share one bounded area of scratch memory.

A round is the tensors that use the area at the same time. A batch is those of a round whose calls are alike: their
buffers lie side by side, and each call is made once for all of them. A round of large sharded tensors is split into
waves, so that one wave's shards travel while another's calls run.
"""

import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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

MOST_WAVES = 4  # of one round. Only the first wave's way there and the last one's way back overlap no call.
SMALLEST_WAVE = 1 << 19  # elements at one home. Below that, a collective's latency outweighs what overlapping gains.

Jobs = list[tuple[Stage, Entry, Table, list[int]]]  # stages that do not depend on each other, each for some tensors


@dataclass(eq=False)
class LibraryCall:
    """The instruction that runs one of the back end's matrix routines on a batch of tensors."""

    scratch: Table
    calls: dict[int, Call]  # for each tensor, in the order of the batch

    def prepare(self) -> Callable[[], object]:
        bound = functools.lru_cache(len(self.calls))(self._bound)
        everyone = bound(0, len(self.calls))
        if next(iter(self.calls.values())).op != "matmul":
            return everyone
        if all(call.alpha == call.beta == Factor() for call in self.calls.values()):
            return functools.partial(everyone, 1.0, 1.0)

        def run() -> None:
            """Hyperparameters may differ within a batch, so each run of tensors with equal factors gets a call."""
            scalars, known, first = self.scratch.scalars, dict[object, tuple[float, float]](), 0
            each = [
                known.get(key := (scalars.case_of[i], id(call))) or known.setdefault(key, _factors(call, scalars, i))
                for i, call in self.calls.items()
            ]
            for factors, own in itertools.groupby(each):
                bound(first, first := first + len(list(own)))(*factors)

        return run

    def _bound(self, first: int, end: int) -> Callable[..., object]:
        """The routine, bound to the buffers of the batch's tensors from `first` up to `end`."""
        i, call = next(itertools.islice(self.calls.items(), first, None))
        routines = self.scratch.routines

        def stacked(ref: Ref) -> View:
            one = view_of(self.scratch, i, ref)
            return one._replace(shape=(end - first, *one.shape), strides=(math.prod(ref.buffer.shape), *one.strides))

        inputs, outputs = list(map(stacked, call.inputs)), list(map(stacked, call.outputs))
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
    """The instruction that starts to gather and scatter. All processes have the same ones, in the same order."""

    moves: list[tuple[Table, int, Tensor, Move]]
    wave: int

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


class Wait(NamedTuple):
    """The instruction that finishes a transfer."""

    transfer: Transfer


Turn = tuple[Jobs, list[LibraryCall | Transfer | Wait]]  # passes, and the instructions that follow them
_Queue = tuple[Table, int, deque[Pass | Move]]  # what a tensor has yet to do before its next call
_Wave = dict[tuple[Table, Hashable], list[int]]  # batches whose shards travel together


class Batches:
    """The rounds of one program. Tensors go by their numbers in the program."""

    def __init__(self, tables: Mapping[int, Table], entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        """Reserves the area, and gives each of the tensors that `tables` has its place in it."""
        self._entries, self._tensors = entries, tensors
        # Ranks plan their parts of an uneven stack differently, which must not change the order of any collective.
        kinds: dict[tuple[bool, bool], _Wave] = {}
        for i in sorted(tables):
            plan = entries[i].plan
            alike = kinds.setdefault((True, plan.kind.shard.is_even) if plan.kind.stack else (False, False), {})
            alike.setdefault((tables[i], plan.signature), []).append(i)
        self._rounds = [self._waves(each) for alike in kinds.values() for each in self._in_rounds(alike)]
        for table in dict.fromkeys(map(tables.__getitem__, sorted(tables))):
            start = table.scratch_bytes
            table.reserve(max(self._place(each, table, start) for each in self._rounds) - start)

    def _in_rounds(self, alike: _Wave) -> list[_Wave]:
        """Cut batches into rounds that each fit in `SCRATCH_LIMIT`."""
        rounds, loads = [_Wave()], Counter[Hashable]()  # bytes, for each device or home
        for key, i in ((key, i) for key, own in alike.items() for i in own):
            plan = self._entries[i].plan
            where, size = (key[0], 0 if plan.kind.stack else self._tensors[i].home), _cost(plan)
            if loads[where] and loads[where] + size > SCRATCH_LIMIT:
                rounds.append({})
                loads.clear()
            loads[where] += size
            rounds[-1].setdefault(key, []).append(i)
        return rounds

    def _waves(self, batches: _Wave) -> list[_Wave]:
        """Cut a round into waves, each with about the same share of each home's matrices."""
        members = [(key, i) for key, own in batches.items() for i in own]
        totals, starts = Counter[int](), {}
        for _, i in members:
            tensor = self._tensors[i]
            if tensor.shard.axes and not self._entries[i].plan.kind.stack:
                starts[i] = totals[tensor.home] + math.prod(tensor.shard.shape) // 2
                totals[tensor.home] += math.prod(tensor.shard.shape)
        count = min(MOST_WAVES, max(totals.values(), default=0) // SMALLEST_WAVE)
        if count < 2:
            return [batches]
        waves = [_Wave() for _ in range(count)]
        for key, i in members:
            waves[count * starts.get(i, 0) // (totals[self._tensors[i].home] + 1)].setdefault(key, []).append(i)
        return list(filter(None, waves))

    def _place(self, waves: list[_Wave], table: Table, at: int) -> int:
        """Lay a round out from that offset. Returns where it ends."""
        for batch in (batch for wave in waves for (own, _), batch in wave.items() if own is table):
            at_home = [i for i in batch if self._entries[i].plan.kind.shard.is_home]
            table.batched.update((i, (at, len(at_home), place)) for place, i in enumerate(at_home))
            at += len(at_home) * self._entries[batch[0]].plan.batched
            for i in batch:
                table.own[i], at = at, at + self._entries[i].plan.scratch
        return at

    def turns(self, ready: Container[Stage]) -> Iterator[Turn]:
        """The passes of the sections that are ready, in turns, each with the instructions that follow it."""
        for waves in self._rounds:
            writes: list[_Queue] = []
            running = deque(self._until_writes(wave, number, ready, writes) for number, wave in enumerate(waves))
            while running:  # a wave that has started a transfer makes way for the next
                for jobs, after in (turns := running.popleft()):
                    yield jobs, after
                    if after and isinstance(after[0], Transfer):
                        running.append(turns)
                        break
            yield from self._before_calls(writes, 0)  # all write together, once the round's calls are over

    def _until_writes(self, wave: _Wave, place: int, ready: Container[Stage], writes: list[_Queue]) -> Iterator[Turn]:
        """A wave's turns. Each tensor's passes from the first that writes anything are left in `writes`."""
        members = [
            (table, batch, i, phases)
            for batch, ((table, _), own) in enumerate(wave.items())
            for i in own
            for stage, phases in self._entries[i].plan.phases.items()
            if stage in ready
        ]
        for number in range(max((len(phases) for *_, phases in members), default=0) - 1):
            now = [(*member[:3], member[3][number]) for member in members if number < len(member[3]) - 1]
            yield from self._before_calls([(table, i, deque(phase.before)) for table, _, i, phase in now], place)
            calls: dict[int, LibraryCall] = {}
            for table, batch, i, phase in now:
                if phase.call and self._entries[i].plan.kind.shard.is_home:
                    calls.setdefault(batch, LibraryCall(table, {})).calls[i] = phase.call
            yield [], [*calls.values()]
        queues = []
        for table, _, i, phases in members:
            last = phases[-1].before
            first = next((n for n, each in enumerate(last) if isinstance(each, Pass) and each.writes), len(last))
            queues.append((table, i, deque(last[:first])))
            writes.append((table, i, deque(last[first:])))
        yield from self._before_calls(queues, place)

    def _before_calls(self, queues: Sequence[_Queue], wave: int) -> Iterator[Turn]:
        """The turns that empty the queues. Moves wait until no pass can run, so that they make few transfers."""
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
            yield [(*key, own) for key, own in jobs.items()], []
            if moves:
                yield [], [transfer := Transfer(moves, wave)]
                yield [], [Wait(transfer)]


def _cost(plan: Plan) -> int:
    """The bytes that a tensor needs. For a sharded one it is an estimate, as all ranks must find the same rounds."""
    shard = plan.kind.shard
    return plan.batched + (8 * math.prod(shard.shape) if shard.axes and not plan.kind.stack else plan.scratch)


def view_of(table: Table, i: int, ref: Ref) -> View:
    offset = table.base_of(i, ref.buffer) + table.entries[i].plan.offset_of(ref.buffer, ref.offset)
    return table.memory.scratch.part(offset, ref.buffer.dtype, ref.shape, ref.strides)


def _factors(call: Call, scalars: Scalars, i: int) -> tuple[float, float]:
    """The alpha and beta of one tensor's product, from the step-wide values of the step that is being taken."""
    case = scalars.case_of[i]
    first, path = scalars.offsets[case], scalars.cases[case].path
    assert path

    def value(factor: Factor) -> float:
        places = path.hoisted.scalars
        numbers = [node.attr if node.op == "const" else scalars.numbers[first + places[node]] for node in factor.times]
        return float(factor.sign * math.prod(numbers))

    return value(call.alpha), value(call.beta)
