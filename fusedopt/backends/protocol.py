"""What the runtime asks of a back end. Each optimizer has its own instance."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.kernel import Kernel, Target
from ..language.extents import Shape

ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "bool": 1}
ITEMSIZE |= {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}

ABSENT, UNSEEN = -1, -2  # in place of a position: for `None`, and for an array that is not as a matcher expected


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


class Matcher:
    """Finds, on every step, where the arrays are that are laid out as expected. It keeps none of them alive.

    This one expects nothing. Where one of the first `pairs` arrays is absent, so is its partner `pairs` places on.
    """

    def __init__(self, count: int, pairs: int) -> None:
        self.positions = np.full(count, ABSENT, np.int64)
        self._pairs = pairs

    def __call__(self, arrays: list[Any]) -> bool:
        """Store each array's position, or `ABSENT` or `UNSEEN`. Returns False only if none is new or `UNSEEN`."""
        self.positions[:] = [UNSEEN if is_there else ABSENT for is_there in self._presence(arrays)]
        return True

    def expect(self, place: int, array: Any, view: View) -> None:
        """From now on, recognise arrays like this one at that place."""

    def forget(self, place: int) -> None:
        """From now on, recognise none."""

    def _presence(self, arrays: list[Any]) -> list[bool]:
        present, pairs = [array is not None for array in arrays], self._pairs
        present[pairs : 2 * pairs] = map(operator.and_, present[:pairs], present[pairs : 2 * pairs])
        return present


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
    queued = False  # whether `begin`, `end` and `Mailbox.send` must be called
    native = False  # whether what `prepare` returns runs no Python, so that Ctrl-C cannot split it

    @classmethod
    @abstractmethod
    def for_array(cls, array: object, threads: int | None) -> "Backend":
        """The back end for an optimizer whose first parameter is `array`. May raise `Unusable`."""

    @abstractmethod
    def view(self, array: object) -> View:
        """Describe a user's array, or raise `Unusable`."""

    def matcher(self, count: int, pairs: int) -> Matcher:
        """One that recognises arrays saves the time that `view` takes."""
        return Matcher(count, pairs)

    @abstractmethod
    def allocate(self, sizes: Sequence[int]) -> list[View]:
        """Zeroed bytes, aligned to 64 and packed into few buffers. Raises `MemoryError`."""

    def allocate_state(self, sizes: Sequence[int]) -> list[View]:
        """As `allocate`, for state with a value for each element, which a back end may keep further away."""
        return self.allocate(sizes)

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

    def begin(self, arrays: list[Any]) -> None:  # noqa: B027
        """Launches until `end` use these arrays, some of them `None`, and must wait for work pending on them."""

    def end(self) -> None:  # noqa: B027
        """Make later work on those arrays, and on this back end's memory, wait for the launches. Forget the arrays."""
