"""Sparse gradients, and the checked, sorted index through which kernels see them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.dlpack import is_on_cuda
from ..backends.host import is_masked, view_of
from ..backends.overlap import unwritable
from ..backends.protocol import Unusable, View
from ..backends.streams import StreamBackend
from ..compiler.layout import AHEAD, dense_strides
from ..language.extents import ELEMENT, Shape, varies
from ..language.graph import live
from ..language.trace import Trace
from .hyper import Group
from .tensors import Tensor, new_arrays


@dataclass(frozen=True, eq=False)
class Rows:
    """A gradient for some indices of the first axis: `values[i]` belongs to row `indices[i]`. Repeats are summed."""

    indices: Any
    values: Any


def capacity_for(listed: int) -> int:
    """Room for this many indices, coarse enough that batches of varying size share their launches."""
    return 16 if listed <= 16 else 256 if listed <= 256 else max(2048, 1 << (listed - 1).bit_length())


class Index:
    """Tells kernels which rows a sparse gradient of up to `capacity` values lists, and where each row's values are.

    `rows` has the `row_count` distinct ones in order. The values of `rows[i]` are at `order[starts[i]:starts[i + 1]]`.
    """

    def __init__(self, tensor: Tensor, capacity: int, on_device: bool) -> None:
        """With `on_device`, the device checks and sorts. For an index out of range it lists no rows, and sets `bad`."""
        if tensor.shape[0] * capacity >= 2**63:  # a row and its place are sorted as one word
            raise ValueError(f'up to {capacity} indices are too many for "{tensor.name}". Step in smaller batches.')
        padded = capacity + AHEAD  # prefetching reads a little past the last row
        sizes = {"bad": 1, "row_count": 1, "rows": padded, "starts": padded + 1, "order": capacity + 1}
        *firsts, end = itertools.accumulate(sizes.values(), initial=0)
        if on_device:
            view = tensor.backend.allocate([8 * end])[0]
        else:
            self._mailbox, self._keys = tensor.backend.mailbox(end), np.empty(capacity, np.int64)
            view, parts = self._mailbox.view, np.split(self._mailbox.words, firsts[1:])
            self._sort = tensor.backend.row_sorter(self._keys, tensor.shape[0], dict(zip(sizes, parts, strict=True)))
        self.tensor, self.capacity = tensor, capacity
        self.positions = {name: view.position + 8 * at for name, at in zip(sizes, firsts, strict=True)}
        self.bad = view.part(0, "int64", (1,), (1,)) if on_device else None

    def fill(self, indices: np.ndarray | View) -> None:
        """Check and sort a copy of flat indices, so that a later write to them cannot get past the check."""
        backend, rows = self.tensor.backend, self.tensor.shape[0]
        self.given: Any = None if backend.has_kernels else indices  # any other back end sorts them by itself
        if isinstance(indices, View):
            if isinstance(backend, StreamBackend):
                backend.sort_rows(indices, rows, self.capacity, self.positions)
            return
        keys = self._keys[: len(indices)]
        keys[:] = indices
        if not self._sort(len(keys)):
            raise ValueError(
                f'index {indices[np.argmax(keys.view(np.uint64) >= rows)]} is out of range for "{self.tensor.name}", '
                f"which has {rows} rows. Indices must be from 0 to {rows - 1}. Nothing was updated."
            )
        self._mailbox.send()


def checked_indices(given: Any, tensor: Tensor, stays: bool) -> tuple[np.ndarray | View, Shape]:
    """The indices of a `Rows` as one axis of integers, and the shape that they came in. An index checks their range.

    With `stays`, those that a device can check by itself are left there.
    """
    if not tensor.shape:
        raise ValueError(f'"{tensor.name}" is 0-d, so it has no rows. Give it a dense gradient.')
    if type(given) is not np.ndarray:
        if stays and tensor.backend.lags and (view := tensor.backend.own(given)):
            return view, view.shape
        if not (hasattr(given, "queue") or is_on_cuda(given)):
            given = _as_array(given, "indices", tensor)
        elif not tensor.backend.queued:
            raise TypeError(f'the indices for "{tensor.name}" are on a device. Use fo.to_host. Nothing was updated.')
        elif stays and (view := _left_on_device(given, tensor)):
            return view, tuple(given.shape)
        else:
            given = tensor.backend.fetch(given)
    if given.dtype.kind not in "iu" and given.size:
        raise ValueError(
            f'the indices for "{tensor.name}" are {given.dtype}, but must be integers. Nothing was updated.'
        )
    return given if given.ndim == 1 else given.reshape(-1), given.shape


def checked_values(
    values: Any, shape: Shape, tensor: Tensor, zero_grads: bool, arrays: list[Any]
) -> tuple[Any, View, Any]:
    """Check the values of a `Rows` whose indices have that shape, among the step's `arrays`.

    Returns the array that kernels will read, its view with one row for each index, and, if it is a copy, the user's
    array where that must be zeroed as well.
    """
    backend, expected = tensor.backend, shape + tensor.shape[1:]
    if isinstance(values, (list, tuple, float)):
        values = _as_array(values, "values", tensor)
        if values.dtype.kind in "OSUc":
            raise TypeError(f'the values for "{tensor.name}" must all be real numbers. Nothing was updated.')
        values = values.astype(tensor.compute, copy=False)
        values = values if values.size or 0 not in shape else values.reshape(expected)
    values = np.array(values) if isinstance(values, np.generic) else values
    must_upload = backend.queued and isinstance(values, np.ndarray)
    view = view_of(values) if must_upload else backend.view(values)
    if view.shape != expected:
        raise ValueError(
            f'the values for "{tensor.name}" have shape {view.shape}, but indices of shape {shape} into a '
            f"parameter of shape {tensor.shape} need {expected}. Nothing was updated."
        )
    # A layout leaves out the number of rows, and one row of a broadcast array repeats nothing.
    if zero_grads and (fault := unwritable(view, True)):
        raise Unusable(fault)
    if not must_upload and (merged := view if len(shape) == 1 else _as_one_axis(view, len(shape))):
        if 0 in shape:  # with a stride of 0, a kernel would read a value before it looks for rows
            merged = merged._replace(strides=dense_strides(merged.shape))
        return values, merged, None
    # Kernels get a copy, so the check for overlaps will not see these values.
    if zero_grads and (not isinstance(values, np.ndarray) or _meets(values, arrays)):
        raise ValueError(
            f'zero_grads cannot clear the values for "{tensor.name}". Pass a dense array with its own memory. '
            "Nothing was updated."
        )
    flat = math.prod(shape), *tensor.shape[1:]
    copy = new_arrays(backend, [(view.dtype, flat, dense_strides(flat))])[0]
    backend.write(copy, (values if must_upload else backend.fetch(values)).reshape(flat))
    return backend.array(copy), copy._replace(base=None), values if zero_grads else None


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


def _left_on_device(indices: Any, tensor: Tensor) -> View | None:
    """A flat view of indices on a device, if they are integers that its kernels can walk."""
    view = tensor.backend.own(indices)
    return _as_one_axis(view, len(view.shape)) if view and "int" in view.dtype and view.nbytes else None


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
    kept = [axis for axis in range(axes) if view.shape[axis] != 1]
    sizes, strides = (tuple(values[axis] for axis in kept) for values in (view.shape, view.strides))
    step = strides[-1] if kept else 0
    if strides != tuple(step * stride for stride in dense_strides(sizes)):
        return None
    return view._replace(shape=(math.prod(sizes), *view.shape[axes:]), strides=(step, *view.strides[axes:]))
