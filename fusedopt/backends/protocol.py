"""What the runtime asks of a back end. Each optimizer has its own instance."""

import contextlib
import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.kernel import Kernel, Target
from ..language.extents import Shape

ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "bool": 1}
ITEMSIZE |= {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}

ABSENT, UNSEEN = -1, -2  # in place of a position: for `None`, and for an array that is not as a matcher expected
OPAQUE = -3  # in place of an address, for an array whose memory has none. Its position only tells it from others
MOVED, CHANGED = 1, 3  # a matcher's news: only positions differ; or an array has come or gone, or is `UNSEEN`


class View(NamedTuple):
    """Where an array's elements are."""

    dtype: str  # a key of `ITEMSIZE`
    shape: Shape
    strides: Shape  # in elements; may be zero or negative
    writable: bool
    address: int  # of the first element, in bytes: absolute on the host, from the start of its buffer on a device
    position: int  # the same, but in one space for all buffers, so that overlaps show. Tables hold these.
    base: Any = None  # for memory from `allocate` or `mailbox`, what keeps it alive

    @property
    def layout(self) -> tuple[str, Shape, Shape, bool]:
        return self[:4]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def part(self, offset: int, dtype: str, shape: Shape, strides: Shape) -> "View":
        """An array that starts `offset` bytes into this one."""
        return View(dtype, shape, strides, self.writable, self.address + offset, self.position + offset, self.base)


class Unusable(Exception):
    """Raised by `view`. The message continues a sentence that names the array: "is byte-swapped. Convert it..."."""

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.kind = kind


class Lookup(NamedTuple):
    """The record of an array that is under `key` in a dict, and from there perhaps in attributes."""

    key: str
    attributes: tuple[str, ...]  # at most two
    record: Any
    most_keys: int = sys.maxsize  # in the dict. Another may hold the same state in another form


class Matcher:
    """Finds the positions of arrays that are laid out as their records say. It keeps no array alive.

    This one makes no records, so it recognises nothing. A back end's own saves the time that `view` takes.
    """

    def __init__(self, positions: np.ndarray, records: Sequence[Any] = (), period: int = 0) -> None:
        """With a `period`, the arrays come in runs of that many, and one is absent if its partner in the first is."""
        self.positions, self.period = positions, period or len(positions)
        self.records = list(records) or [None] * len(positions)

    @staticmethod
    def record(array: Any, view: View) -> Any:
        """What later arrays are compared with, or None if those like it cannot be recognised."""

    def expect(self, place: int, record: Any) -> None:
        self.records[place] = record

    def match(self, arrays: list[Any]) -> int:
        """Store each array's position, or `ABSENT` or `UNSEEN`. Returns 0, `MOVED` or `CHANGED`."""
        return self._store(
            ABSENT if array is None or first is None else UNSEEN if record is None else self._position(array, record)
            for array, first, record in zip(arrays, itertools.cycle(arrays[: self.period]), self.records)
        )

    def look_up(self, firsts: list[Any], keys: list[Any], dicts: dict[Any, Any]) -> int:
        """`match`, for records that are `Lookup`s in `dicts[key]`. A place with no record is absent.

        `keys` has one period. `firsts` begins with one, and says by None which are absent.
        """
        cycles = itertools.cycle(firsts[: self.period]), itertools.cycle(map(dicts.get, keys))
        return self._store(map(self._found, *cycles, self.records))

    def _found(self, first: Any, own: Any, lookup: Lookup | None) -> int:
        if first is None or lookup is None:
            return ABSENT
        array = own.get(lookup.key) if isinstance(own, dict) and len(own) <= lookup.most_keys else None
        for name in lookup.attributes:
            array = getattr(array, name, None)
        return UNSEEN if array is None or lookup.record is None else self._position(array, lookup.record)

    def _store(self, positions: Iterable[int]) -> int:
        found, before = list(positions), self.positions.tolist()
        if found == before and UNSEEN not in found:
            return 0
        self.positions[:] = found
        is_moved = UNSEEN not in found and all(a == b or min(a, b) >= 0 for a, b in zip(found, before, strict=True))
        return MOVED if is_moved else CHANGED

    def _position(self, array: Any, record: Any) -> int:
        return UNSEEN


class Mailbox:
    """Memory that the host writes and kernels read."""

    def __init__(self, words: np.ndarray, view: View) -> None:
        self.words = words  # int64
        self.view = view

    def send(self) -> None:
        """Later launches see `words` as they are now. The host may change them again at once."""

    def forget(self) -> None:
        """A kernel writes over what was sent, so the next `send` must send all again."""


class Launch(NamedTuple):
    kernel: Kernel
    start: int  # of its first job in the table, in words
    jobs: int
    tiles: int
    traffic: int  # about how many bytes it moves


class Backend(ABC):
    name: str
    suffix = ""  # of a file that holds its `source`, if that is code
    device: str  # in words, for messages
    target: Target
    routines: Any  # a `routines.Routines`, which only rules over matrices ask for
    matcher: type[Matcher] = Matcher
    has_kernels = True  # if not, it has `table(entries, tensors, links)`, which gives a `tables.Evaluation`
    is_async = False  # whether it is a `StreamBackend`, whose kernels can skip a step without the host
    differentiable = False  # whether autograd follows its steps
    lags = False  # whether it can skip a step by itself, but the host can only ask about that by waiting for all work
    queued = False  # whether `begin`, `end` and `Mailbox.send` must be called
    native = False  # whether what `prepare` returns runs no Python, so that Ctrl-C cannot split it

    @classmethod
    @abstractmethod
    def for_array(cls, array: object, threads: int | None) -> "Backend":
        """The back end for an optimizer whose first parameter is `array`. May raise `Unusable`."""

    @abstractmethod
    def view(self, array: object) -> View:
        """Describe a user's array, or raise `Unusable`."""

    @abstractmethod
    def allocate(self, sizes: Sequence[int]) -> list[View]:
        """Zeroed bytes, aligned to 64 and packed into few buffers. Raises `MemoryError`."""

    @abstractmethod
    def mailbox(self, words: int) -> Mailbox:
        """Zeroed."""

    @abstractmethod
    def array(self, view: View) -> Any:
        """Memory from `allocate`, as the kind of array that users of this back end hold."""

    @abstractmethod
    def fetch(self, array: Any) -> np.ndarray:
        """The values of a user's array, or of one from `array`, once earlier work is done. May alias it."""

    @abstractmethod
    def write(self, view: View, values: np.ndarray) -> None:
        """Copy values of the view's shape and dtype into memory from `allocate`, which is dense in some axis order."""

    def take(self, views: Sequence[View], arrays: Sequence[Any]) -> bool:
        """Copy arrays into memory from `allocate` if it has a shorter way than through the host, and say so."""
        return False

    def copy(self, view: View, other: "Backend", source: View) -> None:
        """Copy a small array from another back end's memory, after the work so far on both."""
        self.write(view, other.fetch(other.array(source)))

    @abstractmethod
    def fetch_later(self, view: View) -> Callable[[], np.ndarray]:
        """Keep a small, flat view's values as they are after the work so far, without waiting for that work."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch], table: Mailbox) -> Callable[[], object]:
        """Compile, and return what runs the launches in order. A table is sent whenever it has changed.

        It is called whenever other tensors take part in a step, so it keeps what it makes from a kernel.
        """

    @abstractmethod
    def source(self, kernel: Kernel) -> str:
        """The code, with the rule's lines as comments."""

    @abstractmethod
    def assembly(self, kernel: Kernel) -> str | bytes:
        """What the code compiles to."""

    @staticmethod
    def row_sorter(keys: np.ndarray, limit: int, index: Mapping[str, np.ndarray]) -> Callable[[int], bool]:
        """What sorts so many of the row numbers in `keys` into the parts of a sparse `Index`, and uses them up.

        If one is not below `limit`, it returns False and changes nothing. All arrays are dense int64 on the host.
        """
        bits, places = (len(keys) - 1).bit_length(), np.arange(len(keys))

        def sort(count: int) -> bool:
            if count and keys[:count].view(np.uint64).max() >= limit:
                return False
            packed = keys[:count] << bits | places[:count]  # so that one plain sort keeps repeats in their order
            if (packed[1:] < packed[:-1]).any():
                packed.sort()
            rows, index["order"][:count] = packed >> bits, packed & ((1 << bits) - 1)
            starts = np.flatnonzero(np.concatenate(([True], rows[1:] != rows[:-1]))[:count])
            index["row_count"][0] = found = len(starts)
            index["rows"][:found], index["starts"][:found], index["starts"][found] = rows[starts], starts, count
            return True

        return sort

    def own(self, array: object) -> View | None:
        """Describe an array that is written and freed in the order of this back end's work. None for any other."""
        return None

    def unless(self, word: View) -> contextlib.AbstractContextManager[None]:
        """Kernels launched in the block do nothing if that 64-bit word is not zero by the time that they run.

        Unless the back end `is_async`, the caller reads the word, and launches only if it is zero.
        """
        return contextlib.nullcontext()

    def is_capturing(self) -> bool:
        """Whether work goes into a graph now, in place of being done."""
        return False

    def peek(self, view: View) -> np.ndarray:
        """A flat view's values after the work so far or, during a capture, after the work before it."""
        return self.fetch_later(view)()

    def poke(self, view: View, values: np.ndarray) -> None:
        """Write a flat view, in that same order. It never becomes part of a graph."""
        self.write(view, values)

    def begin(self, arrays: list[Any]) -> None:  # noqa: B027
        """Launches until `end` use these arrays, some of them `None`, and must wait for work pending on them."""

    def end(self) -> None:  # noqa: B027
        """Make later work on those arrays, and on this back end's memory, wait for the launches. Forget the arrays."""
