"""What the runtime knows of a parameter, and of one slot of its state."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..backends.protocol import ITEMSIZE, Backend, Lookup, View
from ..compiler.layout import dense_strides
from ..compiler.shard import Shard
from ..formats import Format, padded
from ..language.extents import Shape
from ..language.trace import Slot

FLOATS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}  # and their epsilons

Outline = tuple[str, Shape, Shape]  # of an array that is yet to be made: its dtype, shape and strides


@dataclass(eq=False)
class Tensor:
    """Describes a parameter. It holds neither the parameter nor its state."""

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
    is_idle: bool = False  # whether it is of a kind that cannot be stepped, which is fine until it has a gradient

    @property
    def compute(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def is_narrow(self) -> bool:
        """Whether `rounding` applies to it."""
        return ITEMSIZE[self.dtype] == 2

    def shape_of(self, slot: Slot) -> Shape:
        """The local shape of a slot. State of a shape of its own is all at the tensor's home, unless it is cut."""
        if slot.shape and slot.is_cut:
            return self.shape[0], *slot.shape[1:]
        return slot.shape_for(self.shape) if slot.shape is None or self.shard.is_home else (0,)


class Store(NamedTuple):
    """Where one slot of a tensor's state is, and in which format."""

    slot: Slot
    format: Format
    views: tuple[View, ...]  # one for each of the format's buffers
    filled: float | None = None  # None once a step has used it. Until then the value that it holds.
    value: Any = None  # what users see in their dict of state
    lookups: tuple[Lookup, ...] = ()  # by which a matcher finds its buffers there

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


class Request(NamedTuple):
    """A slot of state to allocate."""

    tensor: Tensor
    name: str
    slot: Slot
    format: Format

    def outlines(self) -> list[Outline]:
        """Its buffers. They take the parameter's memory order where they can, so that a kernel walks all as one run."""
        shape, like = self.tensor.shape_of(self.slot), self.tensor.strides if self.slot.is_like_parameter else None
        shapes = [(buffer, buffer.shape(shape)) for buffer in self.format.buffers]
        return [(buffer.dtype, own, dense_strides(own, like if buffer.follows else None)) for buffer, own in shapes]


def whole(shape: Shape) -> Shard:
    """The shard of a parameter that is not cut."""
    return Shard(shape, (0,) * len(shape), (), True)


@functools.lru_cache(2**16)
def noise_key(seed: int, name: str) -> int:
    """The key of a tensor's noise. It goes by name, so that adding or reordering tensors changes no other's."""
    text = f"{seed}:{name}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def new_arrays(backend: Backend, outlines: Sequence[Outline]) -> list[View]:
    """Allocate zeroed, dense arrays together."""
    blocks = backend.allocate([math.prod(shape) * ITEMSIZE[dtype] for dtype, shape, _ in outlines]) if outlines else []
    return [block.part(0, *outline) for block, outline in zip(blocks, outlines, strict=True)]
