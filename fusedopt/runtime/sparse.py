"""Sparse gradients, and the checked, sorted index through which kernels see them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backends.dlpack import is_on_cuda
from ..backends.host import is_masked, view_of
from ..backends.overlap import unwritable
from ..backends.protocol import Unusable, View
from ..backends.streams import StreamBackend
from ..compiler.layout import AHEAD, dense_strides
from ..language.extents import ELEMENT, varies
from ..language.graph import live
from ..language.trace import Trace
from .hyper import Group
from .tensors import Outline, Tensor, new_arrays


@dataclass(frozen=True, eq=False)
class Rows:
    """A gradient for some indices of the first axis: `values[i]` belongs to row `indices[i]`. Repeats are summed."""

    indices: Any
    values: Any


def capacity_for(listed: int) -> int:
    """Room for this many indices, coarse enough that batches of varying size share their launches."""
    return next((size for size in (16, 256, 2048) if listed <= size), 1 << (listed - 1).bit_length())


def _sizes(capacity: int) -> dict[str, int]:
    # Prefetching reads a little past the last row, so `rows` and `starts` are padded, and every start is valid.
    return {"row_count": 1, "rows": capacity + AHEAD, "starts": capacity + AHEAD + 1, "order": capacity + 1}


class Index:
    """Through which kernels see up to `capacity` listed rows: how many are distinct, those rows, and where in `order`
    each one's values are.
    """

    bad: View | None = None  # a word that is not zero if only the device knows that an index is out of range

    def __init__(self, tensor: Tensor, capacity: int) -> None:
        sizes = _sizes(capacity)
        *firsts, end = itertools.accumulate(sizes.values(), initial=0)
        self.tensor, self.capacity, self._mailbox = tensor, capacity, tensor.backend.mailbox(end)
        self.positions = {name: self._mailbox.view.position + 8 * at for name, at in zip(sizes, firsts, strict=True)}
        self._count, self._rows, self._starts, self._order = np.split(self._mailbox.words, firsts[1:])
        self._places = np.arange(capacity)
        self._bits = capacity.bit_length() - 1
        self._is_first = np.ones(capacity + 1, bool)
        self._is_ascending = False

    def fill(self, indices: np.ndarray) -> None:
        """`indices` are used up."""
        if np.less(indices[:-1], indices[1:]).all():
            self._fill_ascending(indices)
        else:
            self._fill_sorting(indices)
        self._mailbox.send()

    def _fill_ascending(self, indices: np.ndarray) -> None:
        """As from a mask: each row has the value at its own place, so `starts` and `order` serve from step to step."""
        if not self._is_ascending:
            self._starts[: self.capacity + 1] = self._order[:] = np.arange(self.capacity + 1)
        self._count[0], self._rows[: len(indices)], self._is_ascending = len(indices), indices, True

    def _fill_sorting(self, indices: np.ndarray) -> None:
        """With its place in its low bits, one plain sort also keeps repeats in their order."""
        listed, is_first, self._is_ascending = len(indices), self._is_first, False
        indices <<= self._bits
        indices |= self._places[:listed]
        indices.sort()
        np.bitwise_and(indices, len(self._places) - 1, out=self._order[:listed])
        indices >>= self._bits
        np.not_equal(indices[1:], indices[:-1], out=is_first[1:listed])
        is_first[listed] = True
        starts = is_first[: listed + 1].nonzero()[0]
        self._count[0] = count = len(starts) - 1
        self._starts[: count + 1] = starts
        self._rows[:count] = indices[starts[:-1]]

    def distinct(self) -> np.ndarray:
        return self._rows[: self._count[0]].copy()

    def listing(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows, and the place among them of each index that was given."""
        starts = self._starts[: self._count[0] + 1]
        places = np.empty(starts[-1], np.int64)
        places[self._order[: starts[-1]]] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        return self.distinct(), places


class DeviceIndex:
    """An `Index` that the device checks and sorts by itself. With an index out of range, it lists no rows."""

    def __init__(self, tensor: Tensor, capacity: int) -> None:
        sizes = _sizes(capacity) | {"bad": 1}
        self.tensor, self.capacity = tensor, capacity
        views = tensor.backend.allocate([8 * size for size in sizes.values()])
        self.positions = {name: view.position for name, view in zip(sizes, views, strict=True)}
        self.bad = views[-1].part(0, "int64", (1,), (1,))

    def fill(self, indices: View) -> None:
        backend = self.tensor.backend
        assert isinstance(backend, StreamBackend)
        backend.sort_rows(indices, self.tensor.shape[0], self.capacity, self.positions)


class Listed(NamedTuple):
    """A sparse gradient that has been checked."""

    indices: np.ndarray | View  # on a device, they are not checked yet
    view: View  # of the values, one row for each index
    spent: Any  # the user's values, if kernels get a copy and these must be zeroed as well


def list_rows(rows: Rows, tensor: Tensor, zero_grads: bool, arrays: list[Any], stays: bool) -> tuple[Any, Listed]:
    """Check a gradient among the step's `arrays`. Gives the values that kernels will read: the user's, or a copy.

    With `stays`, indices that a device can check by itself are left to it.
    """
    if not tensor.shape:
        raise ValueError(f'"{tensor.name}" is 0-d, so it has no rows. Give it a dense gradient.')
    backend, on_device = tensor.backend, hasattr(rows.indices, "queue") or is_on_cuda(rows.indices)
    if on_device and not backend.queued:
        raise TypeError(f'the indices for "{tensor.name}" are on a device. Use fo.to_host. Nothing was updated.')
    indices: np.ndarray | View | None = _left_on_device(rows.indices, tensor) if stays and on_device else None
    given, values = rows.indices, rows.values
    if indices is None:
        given = backend.fetch(given) if on_device else _as_array(given, "indices", tensor)
        indices = _checked_indices(given, tensor.shape[0], tensor.name)
    shape, (listed,) = tuple(given.shape), indices.shape
    if tensor.shape[0] * capacity_for(listed) >= 2**63:
        raise ValueError(f'{listed} indices are too many for "{tensor.name}". Step in smaller batches.')
    expected, flat = shape + tensor.shape[1:], (listed, *tensor.shape[1:])
    if isinstance(values, list | tuple | float):
        values = _as_array(values, "values", tensor)
        if values.dtype.kind in "OSUc":
            raise TypeError(f'the values for "{tensor.name}" must all be real numbers. Nothing was updated.')
        values = values.astype(tensor.compute, copy=False)
        values = values if values.size or listed else values.reshape(expected)
    values = np.array(values) if isinstance(values, np.generic) else values
    must_upload = backend.queued and isinstance(values, np.ndarray)
    try:
        view = view_of(values) if must_upload else backend.view(values)
    except Unusable as error:
        raise error.kind(f'the gradient of "{tensor.name}" {error} Nothing was updated.') from None
    if view.shape != expected:
        raise ValueError(
            f'the values for "{tensor.name}" have shape {view.shape}, but indices of shape {shape} into a '
            f"parameter of shape {tensor.shape} need {expected}. Nothing was updated."
        )
    # A layout leaves out the number of rows, and one row of a broadcast array repeats nothing.
    if zero_grads and (fault := unwritable(view, True)):
        raise ValueError(f'the gradient of "{tensor.name}" {fault} Nothing was updated.')
    merged = None if must_upload else _as_one_axis(view, len(shape))
    if merged and not listed:  # with a stride of 0, a kernel would read a value before it looks for rows
        merged = merged._replace(strides=dense_strides(merged.shape))
    if merged:
        return values, Listed(indices, merged, None)
    # Kernels get a copy, so the check for overlaps will not see these values.
    if zero_grads and (not isinstance(values, np.ndarray) or _meets(values, arrays)):
        raise ValueError(
            f'zero_grads cannot clear the values for "{tensor.name}". Pass a dense array with its own memory. '
            "Nothing was updated."
        )
    copy = new_arrays(backend, [(view.dtype, flat, dense_strides(flat))])[0]
    backend.write(copy, (values if must_upload else backend.fetch(values)).reshape(flat))
    return backend.array(copy), Listed(indices, copy._replace(base=None), values if zero_grads else None)


def refuse_unsound_rows(tensor: Tensor, group: Group, trace: Trace, counts: Sequence[int]) -> None:
    """Raise if a step on that path would be wrong with a gradient for only some rows. `counts` are the tensor's."""
    if tensor.shard.axes:
        raise ValueError(f'"{tensor.name}" is sharded, so its gradient must be dense. Nothing was updated.')
    if trace.shaped:
        raise needs_matrices(group, trace, f'Rows, which "{tensor.name}" got')
    for name, start in trace.starts.items():
        if varies(trace.slots[name].extent, 0) and trace.grad in live([start]):
            raise ValueError(
                f'the state {name!r} of "{tensor.name}" starts from the first gradient, but that is sparse, so the '
                "rows that it does not list would get no start. Start it from a number or from p, or make the first "
                "gradient dense. Nothing was updated."
            )
    for depth, layer in enumerate(group.layers[:-1]):
        waits = trace.ran[depth] and (not trace.ran[depth + 1] or counts[depth] != counts[depth + 1])
        if waits and any(n.startswith(layer.prefix) and s.extent == ELEMENT for n, s in trace.slots.items()):
            raise ValueError(
                f'{layer.definition.name} cannot be used with Rows, which "{tensor.name}" got: it gathers state over '
                "several steps, and only the rows of the last would be applied. Join the batches' indices and values "
                "into one Rows instead. Nothing was updated."
            )


def needs_matrices(group: Group, trace: Trace, what: str) -> ValueError:
    return ValueError(
        f"{group.title} works on whole matrices ({trace.shaped}), so it cannot be used with {what}. "
        "Give such tensors an element-wise rule. Nothing was updated."
    )


def room_for_update(tensor: Tensor, grad: object) -> Outline:
    """The array that takes the update from this gradient."""
    if not isinstance(grad, Rows):
        return tensor.compute, tensor.shape, dense_strides(tensor.shape, tensor.strides)
    indices = grad.indices if hasattr(grad.indices, "shape") else _as_array(grad.indices, "indices", tensor)
    shape = capacity_for(math.prod(indices.shape)), *tensor.shape[1:]
    return tensor.compute, shape, dense_strides(shape)


def _left_on_device(indices: Any, tensor: Tensor) -> View | None:
    """As a flat view, if they are integers that the device's kernels can walk."""
    view = tensor.backend.own(indices)
    return _as_one_axis(view, len(view.shape)) if view and "int" in view.dtype and view.nbytes else None


def _checked_indices(indices: np.ndarray, rows: int, name: str) -> np.ndarray:
    """A flat int64 copy, so that a later write to the user's array cannot get past the check."""
    if indices.size and indices.dtype.kind not in "iu":
        raise ValueError(f'the indices for "{name}" are {indices.dtype}, but must be integers. Nothing was updated.')
    flat = indices.astype(np.int64, order="C").reshape(-1)
    if flat.size and flat.view(np.uint64).max() >= rows:
        bad = indices.flat[np.argmax(flat.view(np.uint64) >= rows)]
        raise ValueError(
            f'index {bad} is out of range for "{name}", which has {rows} rows. '
            f"Indices must be from 0 to {rows - 1}. Nothing was updated."
        )
    return flat


def _meets(values: np.ndarray, others: Sequence[object]) -> bool:
    return any(isinstance(other, np.ndarray) and np.shares_memory(values, other) for other in others)


def _as_array(given: object, what: str, tensor: Tensor) -> np.ndarray:
    if is_masked(given):
        raise TypeError(
            f'the {what} for "{tensor.name}" are a masked array. Leave out the masked {what} and their values. '
            "Nothing was updated."
        )
    try:
        return np.asarray(given)
    except ValueError as error:
        raise ValueError(f'the {what} for "{tensor.name}" make no array: {error} Nothing was updated.') from None


def _as_one_axis(view: View, axes: int) -> View | None:
    """The view with its first `axes` axes as one, if the strides allow."""
    if axes == 1:
        return view
    kept = [axis for axis in range(axes) if view.shape[axis] != 1]
    sizes, strides = (tuple(values[axis] for axis in kept) for values in (view.shape, view.strides))
    step = strides[-1] if kept else 0
    if strides != tuple(step * stride for stride in dense_strides(sizes)):
        return None
    return view._replace(shape=(math.prod(sizes), *view.shape[axes:]), strides=(step, *view.strides[axes:]))
