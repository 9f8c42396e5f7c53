"""Checks the arrays of a step. What was checked last time is only matched, which is far quicker."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import DIFFERENT, Backend, Matcher, Unusable, View
from .overlap import find_overlap, reach, unwritable
from .sparse import Listed, Rows, SparseInput, list_rows
from .tensors import FLOATS, Tensor

Inputs = Sequence[tuple[int, str]]  # the tensor and the name of each hyperparameter that is an array

MAX_FEEDS = 8
_UNUSUAL = (Rows, np.generic, float)


class Feed:
    """One way of laying out a step's arrays: the gradients, the parameters, hyperparameters' arrays, and outputs."""

    def __init__(self, views: list[View | None], written: list[bool], sparse: dict[int, SparseInput]) -> None:
        self.views = views  # only their layouts are kept up to date
        self.written = written
        self.sparse = sparse
        self.reaches = np.array([reach(view) for view in views], np.int64).reshape(-1, 2).T.copy()
        self.matcher: Matcher
        self.unusual = False  # whether some gradients are not plain arrays
        self.checked = False  # for overlaps, since the arrays last moved
        self.moves = 0
        self.spent: list[Any] = []
        self.schedules: dict[str, Any] = {}  # by mode; the engine's
        self.clearing: Any = None  # its program that zeroes the gradients of a skipped step


class Intake:
    """Finds the feed for a step's arrays. One thread uses it at a time."""

    def __init__(self, backend: Backend, tensors: Sequence[Tensor], zero_grads: bool) -> None:
        self._backend, self._tensors, self._zero_grads = backend, tensors, zero_grads
        self._feeds: dict[Hashable, Feed] = {}
        self._last: Feed | None = None
        self._inputs = 0  # of the last feed: any arrays after them are outputs

    def receive(self, arrays: list[Any], inputs: Inputs, state: np.ndarray) -> Feed:
        """Puts what kernels will read in place of each unusual gradient in `arrays`. `state` is its spans."""
        feed, listed, status, checked = self._last if len(inputs) == self._inputs else None, {}, DIFFERENT, False
        if feed is not None:
            checked, feed.checked = feed.checked, False
            if not feed.unusual:
                status = feed.matcher(arrays)
        if status == DIFFERENT:
            self._last, self._inputs = None, len(inputs)
            unusual = [i for i in range(len(self._tensors)) if isinstance(arrays[i], _UNUSUAL)]
            listed = {i: rows for i in unusual if (rows := self._adapt(arrays, i))}
            dense = [None if i in listed else array for i, array in enumerate(arrays)] if listed else arrays
            if feed is not None and feed.unusual and _same_rows(feed, listed):
                status = feed.matcher(dense)
            if feed is None or status == DIFFERENT:
                feed = self._find(dense, listed, inputs)
            feed.unusual = bool(unusual)
            self._take_rows(feed, listed)
        assert feed
        if status or listed or not checked:
            feed.moves += 1
            clash = find_overlap(feed.views, feed.matcher.positions, feed.reaches, feed.written, state)
            if clash:
                first, second = (self._describe(i, inputs, len(arrays)) for i in clash)
                raise ValueError(
                    f"{first} and {second} share memory, so the result would depend on the order of the writes. "
                    "List a tied parameter once, and give each gradient its own array. Nothing was updated."
                )
            self._last = feed
        feed.checked = True
        return feed

    def _find(self, dense: list[Any], listed: dict[int, Listed], inputs: Inputs) -> Feed:
        count = len(self._tensors)
        views = [None if array is None else self._view(array, i, inputs) for i, array in enumerate(dense)]
        key = (
            len(inputs),
            *[view and view.layout for view in views],
            *[(i, rows.layout) for i, rows in listed.items()],
        )
        feed = self._feeds.pop(key, None)
        if feed is None:
            all_views = [listed[i].view if i in listed else view for i, view in enumerate(views)]
            written = [self._zero_grads] * count + [True] * count + [False] * len(inputs)
            written += [True] * (len(views) - len(written))
            for i, view in enumerate(all_views[: 2 * count + len(inputs)]):
                if view and (fault := self._fault(view, i, inputs, written[i], i in listed)):
                    raise fault[0](f"{self._describe(i, inputs)} {fault[1]} Nothing was updated.")
            feed = Feed(all_views, written, {i: SparseInput(self._backend, rows) for i, rows in listed.items()})
        feed.matcher, feed.checked = self._backend.matcher(dense, views), False
        self._feeds[key] = feed
        if len(self._feeds) > MAX_FEEDS:
            del self._feeds[next(iter(self._feeds))]
        return feed

    def _view(self, array: object, i: int, inputs: Inputs) -> View:
        try:
            return self._backend.view(array)
        except Unusable as error:
            raise error.kind(f"{self._describe(i, inputs)} {error} Nothing was updated.") from None

    def _fault(
        self, view: View, i: int, inputs: Inputs, written: bool, sparse: bool
    ) -> tuple[type[Exception], str] | None:
        role, index = divmod(i, len(self._tensors))
        tensor = self._tensors[index if role < 2 else inputs[i - 2 * len(self._tensors)][0]]
        if role == 1 and (view.dtype, view.shape) != (tensor.dtype, tensor.shape):
            was = f"{tensor.dtype} of shape {tensor.shape}"
            return ValueError, f"was {was}, and is now {view.dtype} of shape {view.shape}. Make a new optimizer."
        if view.shape != tensor.shape and not sparse:
            return ValueError, f"has shape {view.shape} but the parameter has {tensor.shape}."
        if role == 0 and (view.dtype not in FLOATS or (view.dtype == "float64") != (tensor.dtype == "float64")):
            return TypeError, f'is {view.dtype} but the parameter is {tensor.dtype}. Use .astype("{tensor.dtype}").'
        return (ValueError, fault) if written and (fault := unwritable(view, role == 0)) else None

    def _describe(self, i: int, inputs: Inputs, arrays: float = math.inf) -> str:
        count = len(self._tensors)
        if i < 2 * count:
            return f'the {"gradient of" if i < count else "parameter"} "{self._tensors[i % count].name}"'
        if i < 2 * count + len(inputs):
            index, name = inputs[i - 2 * count]
            return f'{name} for "{self._tensors[index].name}"'
        return "the optimizer's state" if i >= arrays else "an update"

    def _adapt(self, arrays: list[Any], i: int) -> Listed | None:
        grad, tensor = arrays[i], self._tensors[i]
        if isinstance(grad, Rows):
            arrays[i], listed = list_rows(grad, tensor, self._backend, self._zero_grads, arrays)
            return listed
        # Arithmetic on a 0-d array gives a scalar.
        arrays[i] = np.array(grad, tensor.compute if type(grad) is float else None)
        return None

    def _take_rows(self, feed: Feed, listed: dict[int, Listed]) -> None:
        for i, (indices, view, _) in listed.items():
            feed.sparse[i].index.fill(indices)
            feed.sparse[i].mailbox.send()
            feed.matcher.addresses[i], feed.matcher.positions[i] = view.address, view.position
            feed.views[i], feed.reaches[:, i] = view, reach(view)
        feed.spent = [rows.spent for rows in listed.values() if rows.spent is not None]


def _same_rows(feed: Feed, listed: dict[int, Listed]) -> bool:
    return feed.sparse.keys() == listed.keys() and all(feed.sparse[i].layout == listed[i].layout for i in listed)
