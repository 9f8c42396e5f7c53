"""Lays out the table that kernels read: a few words for each job, with its addresses left open.

A program's tensors go by their numbers: 0 for the first that takes part, and so on.
"""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backends.protocol import Backend, Launch, Mailbox, View
from ..backends.routines import Routines
from ..compiler.body import Operand
from ..compiler.buffers import Access, Buffer
from ..compiler.kernel import Kernel
from ..compiler.pipeline import NOISE_KEY, Job, aligned, is_models
from ..compiler.plan import Stage, model_key
from ..language.graph import Node
from .arrays import Role
from .entries import Entry
from .scalars import Scalars
from .step import Action, Number, Step

INDEX = "row_count", "rows", "starts", "order"  # the parts of a sparse gradient's index
_SCRATCH = "temporary", "partial", "total", "source", "result"


class Addresses:
    """The words of a program's tables that depend on which tensors take part and where their arrays are."""

    def __init__(self, roles: Sequence[Role], entries: Sequence[Entry]) -> None:
        count, size = len(entries), len(roles) * len(entries)
        *starts, end = itertools.accumulate([len(entry.state.buffers) for entry in entries], initial=size)
        others = [(name, None) for name in ("count", "scalars", NOISE_KEY[0], *INDEX)]
        self.words = np.zeros(end + len(others) * count + 1, np.int64)  # the last stays zero
        self.arrays, self.state, self.positions = self.words[:size], self.words[size:end], self.words[:end]
        self.firsts = {role: i * count for i, role in enumerate(roles)}  # of the run of one word for each tensor
        self.firsts |= {role: end + i * count for i, role in enumerate(others)}
        self.starts = np.array(starts, np.int64)  # of each tensor's state
        # For each array of state: its tensor's number, and which of `buffers` it is.
        self.buffers: dict[tuple[str, int], int] = {}
        kinds = [self.buffers.setdefault(own, len(self.buffers)) for entry in entries for own in entry.state.buffers]
        self.owners, self.kinds = np.repeat(range(count), np.diff([*starts, end])).astype(int), np.array(kinds, int)
        self.used: set[str] = set()  # the names of the runs that some job reads
        reaches = np.frombuffer(b"".join([entry.state.reaches for entry in entries]), np.int64)
        self.reaches = np.concatenate((np.zeros((2, size), np.int64), reaches.reshape(-1, 2).T), axis=1).copy()
        self._lows, self._highs = np.zeros((2, end), np.int64)
        self._neighbours = self._lows[1:], self._highs[:-1]

    def may_overlap(self) -> bool:
        """Whether the bytes from any array's first element to its last reach into another's."""
        np.add(self.reaches[0], self.positions, self._lows).sort()
        np.add(self.reaches[1], self.positions, self._highs).sort()
        return 1 in np.less(*self._neighbours).tobytes()  # which is quicker than `any`

    def run(self, name: str) -> np.ndarray:
        """One word for each tensor."""
        return self.words[self.firsts[name, None] :][: len(self.starts)]


@dataclass(eq=False)
class KernelCall:
    """The instruction that runs one kernel over jobs of one back end."""

    table: "Table"
    work: list[tuple[Job, Sequence[int]]] = field(default_factory=list)  # each job's tensors; none if it is the model's
    copies_to: list[int] = field(default_factory=list)  # for copies to the model's state, its places in `Addresses`

    @property
    def kernel(self) -> Kernel:
        return self.work[0][0].looped.kernel


class Memory:
    """The table and the scratch memory that one thread's programs share on one back end."""

    def __init__(self, backend: Backend, words: int, scratch: int) -> None:
        self.table, self.scratch = backend.mailbox(words), backend.allocate([scratch])[0]
        self._backend, self._numbers = backend, backend.mailbox(16)

    def numbers(self, words: int) -> Mailbox:
        """Room for the counts and the step-wide values that kernels read."""
        if len(self._numbers.words) < words:
            self._numbers = self._backend.mailbox(2 * words)
        return self._numbers


class Table:
    """One program's jobs on one back end, and the offset in scratch memory of all that they pass to each other."""

    memory: Memory
    scalars: Scalars  # of the step that is being taken

    def __init__(self, backend: Backend, entries: Sequence[Entry]) -> None:
        self.backend, self.entries = backend, entries
        self.tensors: list[int] = []  # those that are on the back end
        self.scratch_bytes = 0
        self.own: dict[int, int] = {}  # the scratch of each tensor's plan
        self.batched: dict[int, tuple[int, int, int]] = {}  # its batch's scratch and size, and its place in it
        self.parts: dict[tuple[int, Node], int] = {}  # a tensor's partial results for a total of the model
        self.totals: dict[Hashable, int] = {}  # of the model
        self.nexts: dict[tuple[int, Hashable], int] = {}  # the next value of the model's state

    @functools.cached_property
    def routines(self) -> Routines:
        return self.backend.routines

    def reserve(self, nbytes: int) -> int:
        offset = self.scratch_bytes
        self.scratch_bytes += aligned(nbytes)
        return offset

    def base_of(self, i: int, buffer: Buffer) -> int:
        if not buffer.batched:
            return self.own[i]
        start, count, place = self.batched[i]
        return start + count * buffer.offset + place * buffer.nbytes

    def view(self, offset: int, size: int = 1) -> View:
        return self.memory.scratch.part(offset, self.backend.target.wide, (size,), (1,))

    def fill(self, calls: Sequence[KernelCall], addresses: Addresses, memories: dict[Backend, Memory]) -> list[Launch]:
        """Give each call its jobs, and return their launches. The table is `words` plus the addresses at `sources`."""
        size = sum(call.kernel.job_words * sum(len(own) or 1 for _, own in call.work) for call in calls)
        memory, needed = memories.get(self.backend), (size + 1, self.scratch_bytes)
        had = (len(memory.table.words), memory.scratch.nbytes) if memory else needed
        if memory is None or any(map(int.__gt__, needed, had)):
            larger = [max(n, min(2 * old, old + 2**16)) if n > old else old for n, old in zip(needed, had, strict=True)]
            memory = memories[self.backend] = Memory(self.backend, *larger)
        self.memory, self.filled = memory, memory.table.words[:size]
        self.words, self.sources = np.empty((2, size), np.int64)
        launches, start = [], 0
        for call in calls:
            launches.append(self._fill_call(call, start, addresses))
            start += launches[-1].jobs * call.kernel.job_words
        return launches

    def _fill_call(self, call: KernelCall, start: int, addresses: Addresses) -> Launch:
        looped, firsts, tensors, tiles, values = call.work[0][0].looped, list[int](), list[int](), 0, 0
        for job, own in call.work:
            count = len(own) or 1
            firsts += range(tiles, tiles + count * job.layout.tiles, job.layout.tiles)
            tensors += own or [-1]
            tiles, values = tiles + count * job.layout.tiles, values + count * job.values
        width = looped.kernel.job_words
        words, sources = (
            own[start : start + width * len(firsts)].reshape(-1, width) for own in (self.words, self.sources)
        )
        words[:] = np.repeat([job.words for job, _ in call.work], [len(own) or 1 for _, own in call.work], axis=0)
        words[:, 0], sources[:], numbers = firsts, -1, np.array(tensors)
        for column, operand in enumerate(looped.streams, 1):
            if operand.role == "state" and call.copies_to:
                sources[:, column] = call.copies_to
            elif operand.role == "state":
                buffer = self.entries[tensors[0]].state.buffers.index((operand.name, operand.buffer))  # type: ignore[arg-type]
                sources[:, column] = addresses.starts[numbers] + buffer
            elif (offsets := self._offsets(operand, tensors)) is not None:
                words[:, column] += np.add(offsets, self.memory.scratch.position)
            else:
                addresses.used.add(operand.role)
                name = operand.name if operand.role == "input" else None
                sources[:, column] = numbers + addresses.firsts[operand.role, name]  # type: ignore[index]
        if NOISE_KEY in looped.fields:
            addresses.used.add(NOISE_KEY[0])
            sources[:, 1 + len(looped.streams) + looped.fields.index(NOISE_KEY)] = (
                numbers + addresses.firsts[NOISE_KEY[0], None]
            )
        return Launch(looped.kernel, start, len(firsts), tiles, int(values * max(looped.kernel.bytes_per_element, 8)))

    def _offsets(self, operand: Operand, tensors: list[int]) -> list[int] | None:
        """Each tensor's offset for an operand that is in scratch memory."""
        role, name = operand.role, operand.name
        if isinstance(name, Access):
            return [self.base_of(i, name.buffer) for i in tensors]
        if role == "next":
            return [self.nexts[i, name] for i in tensors]
        if role == "partial" and is_models(operand):
            return [self.parts[i, name] for i in tensors]  # type: ignore[index]
        if role == "total" and is_models(operand):
            return [self.totals[model_key(name)]]  # type: ignore[arg-type]
        return [self.own.get(i, 0) for i in tensors] if role in _SCRATCH else None


@dataclass(eq=False)
class Evaluate:
    """The instruction that works on whole arrays, on a back end that has no kernels."""

    title: str
    run: Action
    shared: tuple[int, ...] = ()  # the index and the shape of a sharded tensor, if its processes work on it together


class Evaluation(Table, ABC):
    """In place of a table, on a back end that has no kernels. It makes its own instructions."""

    unstepped: set[int]  # the tensors that the running step has yet to write
    running: Evaluate | None  # the latest of its stages to have begun

    @abstractmethod
    def stage(self, stage: Stage, entry: Entry, own: list[int]) -> list[Evaluate]:
        """What runs a stage for some tensors."""

    @abstractmethod
    def total(self, key: Hashable, kind: str | None, offset: int, parts: list[tuple[int, Node]]) -> Evaluate:
        """What leaves the "add" or "max" of those tensors' parts at that offset, or with no `kind` the parts."""

    @abstractmethod
    def copy_next(self, i: int, name: str) -> Evaluate:
        """What stores the next value of the model's state, once no tensor needs the old."""

    @abstractmethod
    def decide(self, maths: Sequence[Any], earlier: Number | None, number_of: Callable[[Any], int]) -> None:
        """Work out the verdict, in place of the kernels of `compiler/control.py`. Writes obey the step's `verdict`."""

    @abstractmethod
    def word(self, number: int) -> View:
        """Where the verdict is. It has only the word 0."""

    @abstractmethod
    def load(self, step: Step, selection: Any, arrays: Any) -> None:
        """Take note of the step that is about to run, and refuse it if it cannot."""

    @abstractmethod
    def using(self, given: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Its instructions run in this block, on the step's arrays."""
