"""Moves trees of arrays to an OpenCL device, and back from any device."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .backends import backend_for
from .backends.dlpack import is_on_cuda
from .backends.host import is_masked
from .backends.protocol import ITEMSIZE
from .runtime.sparse import Rows
from .trees import flatten, map_leaves

if TYPE_CHECKING:
    import pyopencl


def to_device(tree: Any, queue: "pyopencl.CommandQueue | None" = None) -> Any:
    """A copy of `tree` as `pyopencl.array.Array`s, packed by dtype so that a pass over them is one launch.

    With no queue, the device is the one that `PYOPENCL_CTX` names, or else a GPU if there is one. `None` stays `None`,
    and the indices of `Rows` stay where they are.
    """
    import pyopencl

    from .backends.opencl import devices, memory

    if queue is None:
        queue = devices.default_queue()
    elif not isinstance(queue, pyopencl.CommandQueue):
        raise TypeError(f"queue must be a pyopencl.CommandQueue or None, not {type(queue).__name__}.")
    hosted = {
        name: _checked(name, leaf.values if isinstance(leaf, Rows) else leaf)
        for name, leaf in flatten(tree).items()
        if leaf is not None
    }
    moved: dict[str, Any] = {}
    for dtype in dict.fromkeys(values.dtype for values in hosted.values()):
        group = {name: values for name, values in hosted.items() if values.dtype == dtype}
        try:
            moved.update(zip(group, memory.upload(queue, list(group.values())), strict=True))
        except MemoryError as error:
            largest = max(group, key=lambda name: group[name].nbytes)
            raise MemoryError(f'the {dtype} arrays, of which "{largest}" is the largest, do not fit: {error}') from None
    copies = map(moved.get, hosted)
    return _map_arrays(lambda _: next(copies), tree, indices=lambda indices: indices)


def to_host(tree: Any) -> Any:
    """`tree` with a NumPy copy of each device array, once the work on it is done. Other leaves pass through."""
    return _map_arrays(_download, tree, indices=_download)


def _map_arrays(function: Callable[[Any], Any], tree: Any, indices: Callable[[Any], Any]) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return Rows(indices(leaf.indices), function(leaf.values))
        return None if leaf is None else function(leaf)

    return map_leaves(move, tree)


def _download(leaf: Any) -> Any:
    if is_on_cuda(leaf):
        return backend_for(leaf).fetch(leaf)
    arrays = sys.modules.get("pyopencl.array")  # no device array can exist before this is imported
    if arrays is None or not isinstance(leaf, arrays.Array):
        return leaf
    from .backends.opencl import memory

    return memory.download(leaf)


def _checked(name: str, leaf: Any) -> np.ndarray:
    if is_masked(leaf):
        raise TypeError(f'"{name}" is a masked array, and a device would lose its mask. Move its .data or .filled().')
    values = np.asarray(_download(leaf))
    if values.dtype.name not in ITEMSIZE:
        raise TypeError(
            f'"{name}" is a {type(leaf).__name__} of dtype {values.dtype}, but only arrays of real numbers can be '
            "moved to a device. Convert it, or leave it out of the tree."
        )
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())
