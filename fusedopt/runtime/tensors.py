"""What the runtime knows of each parameter, and the memory that holds its state."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..backends.dlpack import is_immutable
from ..backends.protocol import ITEMSIZE, Backend, Unusable, View
from ..compiler.layout import dense_strides
from ..compiler.shard import Shard
from ..formats import Format, padded
from ..language.extents import ELEMENT, Shape
from ..language.trace import Slot

FLOATS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}  # and their epsilons
UNBORN = 2**63  # past every count: the state was made for a step that has not been taken, and may never be


@dataclass(eq=False)
class Store:
    """One slot of state."""

    slot: Slot
    format: Format
    views: tuple[View, ...]  # one for each of the format's buffers
    backend: Backend  # that holds them
    born: int  # the count before its first step, or -1 if it was loaded. It is unused until the count is past this.
    filled: float = 0.0  # what it holds until then
    replicas: dict[Backend, View] = field(default_factory=dict)  # of the model's state, for tensors on other devices

    def views_on(self, backend: Backend) -> tuple[View, ...]:
        """What kernels there use. A program brings a replica up to date before it reads it."""
        if backend is not self.backend and backend not in self.replicas:
            (self.replicas[backend],) = new_arrays(backend, [(view.dtype, view.shape, None) for view in self.views])
        return self.views if backend is self.backend else (self.replicas[backend],)

    def walked(self, parameter: Shape) -> Sequence[View]:
        """The views with the shape and the strides that a kernel walks. For state in blocks, those count values."""
        if not self.format.blockwise:
            return self.views
        shape, split = self.slot.shape_for(parameter), self.format.split
        strides = dense_strides(padded(shape, split))[:split] + dense_strides(shape[split:])
        columns = tuple(step * (axis != split - 1) for axis, step in enumerate(dense_strides(self.views[-1].shape)))
        return [
            view._replace(shape=shape, strides=columns if buffer.by_column else strides)
            for view, buffer in zip(self.views, self.format.buffers, strict=True)
        ]


@dataclass(eq=False)
class Tensor:
    index: int
    name: str
    dtype: str
    shape: Shape
    strides: Shape
    shard: Shard
    backend: Backend
    group: int = 0
    home: int = 0  # if it is sharded, the process for which `shard.is_home` is true
    split: int = 0  # how many leading axes hold all the cuts that any number of processes would make
    gets_rows: bool = False  # whether it has had a sparse gradient
    slots: dict[str, Store] = field(default_factory=dict)  # state of the model's extent is shared with other tensors

    @property
    def compute(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def is_narrow(self) -> bool:
        """Whether `rounding` applies to it."""
        return ITEMSIZE[self.dtype] == 2

    @property
    def scaled(self) -> tuple[tuple[str, int], ...]:
        """The slots whose format has a scale for each column, each with the extent of those scales."""
        lasts = ((name, store.format.buffers[-1]) for name, store in self.slots.items())
        return tuple([(name, buffer.extent(len(self.shape))) for name, buffer in lasts if buffer.by_column])

    def shape_of(self, slot: Slot) -> Shape:
        """State of a shape of its own is not sharded: all of it lives at the tensor's home."""
        return slot.shape_for(self.shape) if slot.shape is None or self.shard.is_home else (0,)

    def noise_key(self, seed: int) -> int:
        """By name, so that adding or reordering tensors changes no other's noise."""
        text = f"{seed}:{self.name}".encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


class Request(NamedTuple):
    tensor: Tensor
    slot: Slot
    format: Format
    born: int


def describe(backend: Backend, index: int, name: str, array: object) -> Tensor:
    """A parameter that is not sharded."""
    if is_immutable(array):
        raise TypeError(
            f'the parameter "{name}" is a JAX array, which is immutable and so cannot be stepped in place. '
            "Keep the parameters in NumPy, torch or CuPy arrays. JAX arrays serve as gradients."
        )
    try:
        view = backend.view(array)
    except Unusable as error:
        raise error.kind(f'the parameter "{name}" {error}') from None
    if view.dtype not in FLOATS:
        raise TypeError(f'the parameter "{name}" has dtype {view.dtype}. Use float32, float64, float16 or bfloat16.')
    whole = Shard(view.shape, (0,) * len(view.shape), (), True)
    return Tensor(index, name, view.dtype, view.shape, view.strides, whole, backend)


def new_stores(requests: Sequence[Request]) -> list[Store]:
    """Zeroed state, not yet attached to its tensors. It takes its parameter's memory order, so both are one run."""
    arrays: dict[tuple[Backend, bool], list[tuple[str, Shape, Shape | None]]] = {}
    places = [(tensor.backend, slot.extent == ELEMENT) for tensor, slot, _, _ in requests]
    for (tensor, slot, format, _), place in zip(requests, places, strict=True):
        shape, like = tensor.shape_of(slot), tensor.strides if slot.is_like_parameter else None
        own = arrays.setdefault(place, [])
        own += [(buffer.dtype, buffer.shape(shape), like if buffer.follows else None) for buffer in format.buffers]
    views = {place: iter(new_arrays(place[0], own, place[1])) for place, own in arrays.items()}
    return [
        Store(slot, format, tuple([next(views[place]) for _ in format.buffers]), tensor.backend, born)
        for (tensor, slot, format, born), place in zip(requests, places, strict=True)
    ]


def new_arrays(
    backend: Backend, arrays: Sequence[tuple[str, Shape, Shape | None]], is_state: bool = False
) -> list[View]:
    """For each dtype, shape, and strides whose order to follow: zeros."""
    allocate = backend.allocate_state if is_state else backend.allocate
    blocks = allocate([math.prod(shape) * ITEMSIZE[dtype] for dtype, shape, _ in arrays]) if arrays else []
    return [
        block.part(0, dtype, shape, dense_strides(shape, like))
        for block, (dtype, shape, like) in zip(blocks, arrays, strict=True)
    ]


def spans_of(stores: Sequence[Store]) -> np.ndarray:
    """The first and end position of the state in each buffer, as two rows."""
    spans: dict[int, tuple[int, int]] = {}
    for view in (v for store in stores for v in store.views):
        low, high = spans.get(id(view.base), (view.position, view.position))
        spans[id(view.base)] = min(low, view.position), max(high, view.position + view.nbytes)
    return np.array(list(spans.values()), np.int64).reshape(-1, 2).T
