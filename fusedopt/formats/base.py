"""What every storage format tells the rest of the program."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..language.extents import ELEMENT, Shape, along
from ..language.graph import Graph, live
from ..language.primitives import interpret
from ..language.values import Value, leaf
from .words import Word

BLOCK = 16  # values that share a header of block-wise state
CHUNK = 1 << 10  # blocks converted at a time on the host, where the interpreter keeps every value in between

Dither = Callable[[], Value]  # each call gives 16 fresh random bits a lane, as uint32


class Buffer(NamedTuple):
    """One of the arrays that hold a slot of state."""

    suffix: str  # after the slot's name, in a checkpoint
    dtype: str  # of the array
    stored: str  # as a kernel loads it: narrow floats travel as their bits
    per: int = 1  # how many values share one element: 1, `BLOCK`, or 2 of four bits, the first in the low bits
    follows: bool = False  # whether it takes its parameter's memory order, and not C order
    split: int = 0  # see `Format.in_rows`
    by_column: bool = False  # whether each element serves all the rows: those along the last of the `split` axes

    @property
    def is_flat(self) -> bool:
        """Whether it has none of its state's axes."""
        return self.per > 1 and not self.split

    def shape(self, of: Shape) -> Shape:
        """For state of the shape `of`."""
        if self.by_column:
            return (*of[: self.split - 1], 1, *of[self.split :])
        if self.split:
            *outer, row = padded(of, self.split)
            return (*outer, row // self.per)
        return (-(-math.prod(of) // self.per),) if self.is_flat else of

    def extent(self, ndim: int) -> int:
        """What it varies over, for state with a value for each element."""
        return along(*(axis for axis in range(ndim) if axis != self.split - 1)) if self.by_column else ELEMENT


def padded(shape: Shape, split: int) -> Shape:
    """With the axes after the first `split` as one row of whole blocks."""
    return (*shape[:split], -(-math.prod(shape[split:]) // BLOCK) * BLOCK)


class Format(ABC):
    """Zeroed buffers hold zeros."""

    name: str
    buffers: tuple[Buffer, ...]
    block = 1  # how many values, in C order, are written together
    smallest = 0  # the fewest elements of a tensor whose state takes this format

    @property
    def blockwise(self) -> bool:
        """If not, it has one buffer, which holds the values as NumPy reads them."""
        return self.block > 1

    @property
    def split(self) -> int:
        """See `in_rows`."""
        return self.buffers[0].split

    @property
    def short(self) -> "Format":
        """The same format, for a target on which 16-bit integers are quicker than 32-bit ones."""
        return self

    def in_rows(self, split: int) -> "Format":
        """The same format, for state that may be cut along its first `split` axes: no block lies across those."""
        return self

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def decode(self, *stored: Value) -> Value:
        """The number that an element of each buffer stands for: float32, or float64 if it is one."""

    @abstractmethod
    def encode(self, x: Value, dither: Dither | None, floors: bool = False, *columns: Value) -> tuple[Value, ...]:
        """What to store in each buffer for the state `x`, which has the dtype that `decode` gives.

        A buffer that is `by_column` depends on other elements too, so its element is given, and is not returned.
        Subnormals become zero. So may a value that is too small beside its neighbours, unless `floors` raises it.
        Without `dither`, the nearest value is stored.
        """

    @abstractmethod
    def to_values(self, arrays: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
        """On the host: the numbers that the buffers hold."""

    @abstractmethod
    def from_values(self, values: NDArray[Any], floors: bool = False) -> list[NDArray[Any]]:
        """On the host: what to write to each buffer to hold the nearest numbers to `values`."""


class Blockwise(Format):
    block = BLOCK
    smallest = 4096

    def __init__(self, word: str = "uint32") -> None:
        self.word = Word(word)
        self._in_rows = {0: self}

    @functools.cached_property
    def short(self) -> "Blockwise":
        return type(self)("uint16")

    def in_rows(self, split: int) -> "Blockwise":
        if split not in self._in_rows:  # which all of them share, as formats are told apart by identity
            other = copy.copy(self)
            other.buffers = tuple(buffer._replace(split=split) for buffer in self.buffers)
            self._in_rows.setdefault(split, other)
        return self._in_rows[split]

    def to_values(self, arrays: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
        split = self.split
        values = np.empty(padded(shape, split) if split else shape, np.float32)
        self._by_chunks(lambda *stored: [self.decode(*stored)], self._flat(arrays, shape), [(values.reshape(-1), 1)])
        return values[..., : math.prod(shape[split:])].reshape(shape) if split else values

    def from_values(self, values: NDArray[Any], floors: bool = False, *columns: NDArray[Any]) -> list[NDArray[Any]]:
        own = [np.empty(buffer.shape(values.shape), buffer.dtype) for buffer in self.buffers if not buffer.by_column]
        flat = self._flat([*own, *columns], values.shape)
        self._by_chunks(
            lambda x, *given: self.encode(x.to("float32"), None, floors, *given),
            [(self._in_order(values), 1), *flat[len(own) :]],
            flat[: len(own)],
        )
        return [*own, *columns]

    def _flat(self, arrays: Sequence[NDArray[Any]], shape: Shape) -> "_Flat":
        return [
            (self._in_order(np.broadcast_to(array, shape)) if buffer.by_column else array.reshape(-1), buffer.per)
            for array, buffer in zip(arrays, self.buffers, strict=True)
        ]

    def _in_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Flat, and padded as the blocks are."""
        row = math.prod(values.shape[self.split :])
        if self.split and row % BLOCK:
            values = np.pad(values.reshape(math.prod(values.shape[: self.split]), row), [(0, 0), (0, -row % BLOCK)])
        return values.reshape(-1)

    def _by_chunks(self, function: Callable[..., Sequence[Value]], inputs: "_Flat", outputs: "_Flat") -> None:
        graph = Graph()
        results = function(*(leaf(graph, "input", array.dtype.name, n) for n, (array, _) in enumerate(inputs)))
        nodes = live(result.node for result in results)
        for start in range(0, max(array.size * per for array, per in inputs), CHUNK * BLOCK):
            chunks = [(array[start // per : (start + CHUNK * BLOCK) // per], per) for array, per in inputs + outputs]
            blocks = [_in_blocks(*chunk) for chunk in chunks[: len(inputs)]]
            values = interpret(nodes, lambda node, blocks=blocks: blocks[node.attr])
            for (chunk, per), result in zip(chunks[len(inputs) :], results, strict=True):
                chunk[:] = (packed(values[result.node]) if per == 2 else values[result.node]).reshape(-1)[: chunk.size]
            values.clear()


def _in_blocks(flat: NDArray[Any], per: int) -> NDArray[Any]:
    blocks = np.pad(flat, (0, -flat.size % (BLOCK // per))).reshape(-1, BLOCK // per)
    return unpacked(blocks) if per == 2 else blocks


def packed(codes: NDArray[Any]) -> NDArray[Any]:
    """Codes of four bits, two to a byte along the last axis."""
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def unpacked(pairs: NDArray[Any]) -> NDArray[Any]:
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)


_Flat = list[tuple[NDArray[Any], int]]  # flat arrays, each with how many values share an element
