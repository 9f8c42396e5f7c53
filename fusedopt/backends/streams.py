"""What the runtime asks of a back end whose device decides for itself, so that the host need never wait for it."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from .protocol import Backend, View


class StreamBackend(Backend):
    """Its work goes to a stream, which may be captured into a graph and replayed without the host."""

    queued = True
    captured: list[object]  # whatever holds memory that a graph uses, as it may be replayed at any time

    @abstractmethod
    def own(self, array: object) -> View | None:
        """Describe an array on this device that is written and freed in the order of the stream. None for any other."""

    @abstractmethod
    def unless(self, word: View) -> AbstractContextManager[None]:
        """Kernels launched in the block do nothing if that 64-bit word is not zero by the time that they run."""

    @abstractmethod
    def overwrite(self, view: View, source: View) -> None:
        """Copy between two dense views of its own memory that are laid out alike."""

    @abstractmethod
    def snapshot(self, view: View) -> View:
        """A copy on the device of a small, flat view."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Whether work goes into a graph now, in place of being done."""

    @abstractmethod
    def peek(self, view: View) -> np.ndarray:
        """A flat view's values after the work so far or, during a capture, after the work before it."""

    @abstractmethod
    def poke(self, view: View, values: np.ndarray) -> None:
        """Write a flat view, in that same order. It never becomes part of a graph."""

    @abstractmethod
    def sort_rows(self, indices: View, rows: int, capacity: int, index: Mapping[str, int]) -> None:
        """Sort flat indices into the parts of a sparse `Index`, whose positions `index` has.

        If one is not from 0 to `rows` - 1, no row is listed, and the part "bad" is its place plus 1, and not 0.
        """
