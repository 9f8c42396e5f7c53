"""Fills the table that kernels read: a row of words for each job of each tensor that takes part."""

import itertools
import math
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..backends.protocol import ITEMSIZE, Backend, Launch, View
from ..compiler.body import Operand
from ..compiler.buffers import Access, Buffer, Placement
from ..compiler.kernel import Kernel
from ..compiler.lower import Storage
from ..compiler.pipeline import NOISE_KEY, Job, Kind, Pipeline, aligned, is_models
from ..compiler.plan import model_key
from ..compiler.strides import is_dense
from ..language.extents import ELEMENT
from ..language.graph import Node
from .arrays import Arrays
from .options import Options
from .paths import Path
from .scalars import Scalars
from .step import Counts
from .tensors import Tensor

_ARRAYS = ("grad", "param", "input", "output")
_SCRATCH = ("temporary", "partial", "total", "source", "result")


class Entry:
    """A tensor on a pipeline: its plan's jobs, with the addresses and keys that stay the same from step to step."""

    # A step evicts them from the cache, and the next program reads each several times.
    __slots__ = ("backend", "index", "is_started", "path", "pipeline", "plan", "tensor", "words")

    def __init__(
        self, tensor: Tensor, path: Path | None, pipeline: Pipeline, arrays: Arrays, options: Options, seed: int
    ) -> None:
        self.tensor, self.index, self.path, self.pipeline = tensor, tensor.index, path, pipeline
        self.backend = tensor.backend
        self.is_started = False  # whether its step has been taken, so that its state has had its starting values
        places, index = arrays.places(tensor.index), arrays.sparse.get(tensor.index)
        views = {key: view for key, place in places.items() if (view := arrays.views[place])}
        grad, stores = views.get(("grad", None)), tensor.slots.items()
        storage = Storage(
            param=tensor.dtype,
            grad=grad.dtype if grad else None,
            slots=tuple([(name, store.format) for name, store in stores]),
            inputs=tuple([(str(name), view.dtype) for (role, name), view in views.items() if role == "input"]),
            rounding=options.rounding if tensor.is_narrow else "nearest",
            sparse=index is not None,
            huge=math.prod(tensor.shard.shape) > 2**32,
            second_moments=path.second_moments if path and options.blockwise else frozenset(),
            scaled=tensor.scaled if options.blockwise else (),
        )
        held = {(*key, 0): view for key, view in views.items()}
        held |= {("state", n, i): view for n, store in stores for i, view in enumerate(store.walked(tensor.shape))}
        shape = (index.capacity, *tensor.shape[1:]) if index else tensor.shape
        strides = tuple([(key, view.strides) for key, view in held.items()])
        kind = Kind(tensor.backend.target, storage, shape, tensor.shard, strides)
        if path and path.trace.shaped:
            shapes = tuple([view.shape for view in held.values()])
            kind = kind._replace(placement=_placement(tensor, held.values()), shapes=shapes)
        self.plan = pipeline.plan(kind)
        self.words: list[bytes] = []
        for job in self.plan.jobs:
            words, (streams, fields) = job.words.copy(), (job.looped.streams, job.looped.fields)
            for column, operand in enumerate(streams, 1):
                if operand.role == "state":
                    store = tensor.slots[operand.name]  # type: ignore[index]
                    words[column] = store.views_on(tensor.backend)[operand.buffer].position
                elif operand.role in _ARRAYS:
                    words[column] = places[operand.role, operand.name]  # until `Table.load` knows its address
                elif index and operand.role in index.positions:
                    words[column] = index.positions[operand.role]
            if NOISE_KEY in fields:
                words[1 + len(streams) + fields.index(NOISE_KEY)] = tensor.noise_key(seed)
            self.words.append(array("q", words).tobytes())


def _placement(tensor: Tensor, views: Iterable[View]) -> Placement:
    formats = [store.format.name for store in tensor.slots.values() if store.slot.extent == ELEMENT]
    is_whole = tensor.shard.owner and not tensor.shard.axes
    return Placement(
        compute="float64" if "float64" in formats else tensor.compute,
        wide=tensor.backend.target.wide,
        bfloat16=tensor.backend.routines.bfloat16,
        # A shard's own arrays are read only along its own axes. So all ranks plan alike, whatever their strides.
        strided=is_whole and not all(is_dense(view.shape, view.strides) for view in views),
        local=None if is_whole else tensor.shape,
        is_home=tensor.shard.is_home,
    )


@dataclass(eq=False)
class KernelCall:
    """The instruction that runs one kernel over jobs of one back end."""

    table: "Table"
    # Each job, with its number in the plan and the entries that it is run for. One for the model has no entries.
    work: list[tuple[Job, int, Sequence[Entry]]] = field(default_factory=list)

    @property
    def kernel(self) -> Kernel:
        return self.work[0][0].looped.kernel


class Memory:
    """What one thread's programs take turns to use on one back end."""

    def __init__(self, backend: Backend, sizes: tuple[int, int, int]) -> None:
        self.sizes = sizes
        self.table, self.scalars = backend.mailbox(sizes[0]), backend.mailbox(sizes[1])
        self.scratch = backend.allocate([sizes[2]])[0]
        self.words: np.ndarray | None = None  # of the table that it holds
        self.moves = -1


class Table:
    """One program's jobs on one back end, and the offset in scratch memory of all that they pass to each other."""

    def __init__(self, backend: Backend, scalars: Scalars) -> None:
        self.backend, self._scalars = backend, scalars
        self.scratch_bytes = 0
        self.own: dict[Entry, int] = {}  # the scratch of each tensor's plan
        self.batched: dict[Entry, tuple[int, int, int]] = {}  # its batch's scratch and size, and its place in it
        self.parts: dict[tuple[Entry, Node], int] = {}  # a tensor's partial results for a total of the model
        self.totals: dict[Hashable, int] = {}  # of the model
        self.nexts: dict[tuple[Entry, Hashable], int] = {}  # the next value of the model's state
        self._counted: list[int] = []  # the rows of scalars whose count a kernel reads

    def reserve(self, nbytes: int) -> int:
        offset = self.scratch_bytes
        self.scratch_bytes += aligned(nbytes)
        return offset

    def base_of(self, entry: Entry, buffer: Buffer) -> int:
        if not buffer.batched:
            return self.own[entry]
        start, count, place = self.batched[entry]
        return start + count * buffer.offset + place * buffer.nbytes

    def view(self, offset: int, size: int = 1) -> View:
        return self.memory.scratch.part(offset, self.backend.target.wide, (size,), (1,))

    def fill(
        self, work: Sequence[list[tuple[Job, int, Sequence[Entry]]]], memories: dict[Backend, Memory]
    ) -> list[Launch]:
        """Give each call's work its rows. Returns their launches."""
        text = bytearray()
        for job, number, entries in (item for own in work for item in own):
            text += b"".join([entry.words[number] for entry in entries]) if entries else array("q", job.words)
        self._words = np.frombuffer(text, np.int64)
        count_words, wide = len(self._scalars.ranks), self.backend.target.wide
        needed = len(self._words) + 1, count_words + self._scalars.size + 1, self.scratch_bytes
        memory = memories.get(self.backend)
        if memory is None or any(map(int.__gt__, needed, memory.sizes)):
            sizes = zip(needed, memory.sizes if memory else needed, strict=True)
            larger = [max(need, min(2 * had, had + 2**16)) if need > had else had for need, had in sizes]
            memory = memories[self.backend] = Memory(self.backend, (larger[0], larger[1], larger[2]))
        self.memory, self._numbers = memory, memory.scalars.words[count_words:].view(wide)[: self._scalars.size]
        launches, patched, start = [], np.zeros(len(self._words), bool), 0
        for own in work:
            launches.append(self._fill_call(own, start, patched))
            start += launches[-1].jobs * launches[-1].kernel.job_words
        self._patched = patched.nonzero()[0]
        self._places = self._words[self._patched]
        return launches

    def _fill_call(self, work: list[tuple[Job, int, Sequence[Entry]]], start: int, patched: np.ndarray) -> Launch:
        looped, firsts, tiles, values = work[0][0].looped, list[int](), 0, 0
        for job, _, entries in work:
            count = len(entries) or 1
            firsts += range(tiles, tiles + count * job.layout.tiles, job.layout.tiles)
            tiles, values = tiles + count * job.layout.tiles, values + count * job.values
        width = looped.kernel.job_words
        end, listed = start + width * len(firsts), list(itertools.chain(*(own or (None,) for _, _, own in work)))
        self._words[start:end:width] = firsts
        for at, operand in enumerate(looped.streams, start + 1):
            if operand.role in _ARRAYS:
                patched[at:end:width] = True
            elif bases := self._bases(operand, listed):
                self._words[at:end:width] += bases
        return Launch(looped.kernel, start, len(firsts), tiles, int(values * max(looped.kernel.bytes_per_element, 8)))

    def _bases(self, operand: Operand, entries: list) -> list[int] | None:
        """What to add to each entry's word, for an operand whose place depends on which tensors take part."""
        role, scalars, first = operand.role, self._scalars, self.memory.scalars.view.position
        scratch, row_of = self.memory.scratch.position, scalars.row_of
        if role == "scalars":
            first, size, offsets = first + 8 * len(scalars.ranks), ITEMSIZE[operand.dtype], scalars.offsets
            return [first + size * offsets[row_of[entry.index]] for entry in entries]
        if role == "count":
            self._counted = list(scalars.ranks)
            return [first + 8 * scalars.ranks[row_of[entry.index]] for entry in entries]
        if isinstance(operand.name, Access):
            return [scratch + self.base_of(entry, operand.name.buffer) for entry in entries]
        if role == "next":
            return [scratch + self.nexts[entry, operand.name] for entry in entries]
        if role == "partial" and is_models(operand):
            return [scratch + self.parts[entry, operand.name] for entry in entries]  # type: ignore[index]
        if role == "total" and is_models(operand):
            return [scratch + self.totals[model_key(operand.name)]] * len(entries)  # type: ignore[arg-type]
        return [scratch + self.own.get(entry, 0) for entry in entries] if role in _SCRATCH else None

    def positions_of(self, row: int) -> tuple[int, int]:
        """Where kernels read a row's count, and its step-wide values."""
        scalars, first = self._scalars, self.memory.scalars.view.position
        values = first + 8 * len(scalars.ranks) + ITEMSIZE[self.backend.target.wide] * scalars.offsets[row]
        return first + 8 * scalars.ranks[row], values

    def load(self, arrays: Arrays, counts: Counts) -> None:
        """Send this step's addresses, step-wide values and counts to where kernels read them."""
        memory = self.memory
        if memory.moves != arrays.moves or memory.words is not self._words:
            memory.words = None
            self._words[self._patched] = arrays.positions[self._places]
            memory.table.words[: len(self._words)] = self._words
            memory.table.send()
            memory.words, memory.moves = self._words, arrays.moves
        self._numbers[:] = self._scalars.numbers
        if self._counted:
            memory.scalars.words[: len(self._counted)] = [counts.words[row * counts.depth] for row in self._counted]
        if self.backend.queued:
            memory.scalars.send()
