"""What the runtime asks of a back end whose device works on its own, so that the host need never wait for it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from .protocol import Backend, View


class StreamBackend(Backend):
    """Its work goes to a stream, which may be captured into a graph and replayed without the host."""

    queued = is_async = True
    captured: list[object]  # whatever holds memory that a graph uses, as it may be replayed at any time

    @abstractmethod
    def watch(self, view: View) -> Callable[[], np.ndarray]:
        """Return a function that reads a flat view at any time, even in a finalizer. It does not wait for replays."""

    @abstractmethod
    def sort_rows(self, indices: View, rows: int, capacity: int, index: Mapping[str, int]) -> None:
        """Sort flat indices into the parts of a sparse `Index`, whose positions `index` has.

        If one is not from 0 to `rows` - 1, no row is listed, and the part "bad" is its place plus 1, and not 0.
        """
