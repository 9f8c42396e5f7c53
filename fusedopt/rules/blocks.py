"""Cuts a tensor into a grid of equal matrices, as Shampoo does."""

from math import prod

from ..language import Expr, concatenate
from .checks import require, whole
from .terms import zeros_like

BlockSize = int | tuple[int, str]


class Blocks:
    """The grid for a tensor of that shape, seen as its first axis by the rest. The last blocks may end in zeros."""

    def __init__(self, shape: tuple[int, ...], block_size: BlockSize) -> None:
        self._shape, self._sides = shape, (shape[0], prod(shape[1:]))
        self.height, self.width = (_length(side, block_size) for side in self._sides)
        self.grid = -(-self._sides[0] // self.height), -(-self._sides[1] // self.width)
        self._padded = self.grid[0] * self.height, self.grid[1] * self.width

    def cut(self, x: Expr) -> Expr:
        """`x` in the shape `(*grid, height, width)`."""
        if self._padded != self._sides:
            x = _with_zeros(x.reshape(self._sides), *self._padded)
        return x.reshape(self.grid[0], self.height, -1).mT.reshape(*self.grid, self.width, self.height).mT

    def join(self, blocks: Expr) -> Expr:
        """The inverse of `cut`."""
        x = blocks.mT.reshape(self.grid[0], -1, self.height).mT.reshape(self._padded)
        return x[: self._sides[0], : self._sides[1]].reshape(self._shape)


def check_block_size(block_size: BlockSize) -> None:
    if isinstance(block_size, tuple):
        require(block_size[1:] == ("exact",), "block_size", block_size, 'a number, or a pair such as (1024, "exact")')
    whole(1, block_size=block_size[0] if isinstance(block_size, tuple) else block_size)


def _length(side: int, block_size: BlockSize) -> int:
    """Of the blocks along one side. Short blocks take far more state, as each has covariances along the other side."""
    most = min(side, int(block_size[0] if isinstance(block_size, tuple) else block_size))
    divisor = next(n for n in range(most, 0, -1) if side % n == 0)
    if isinstance(block_size, tuple) or 2 * divisor >= most:
        return divisor
    count = -(-side // most)
    return -(-side // count)


def _with_zeros(x: Expr, rows: int, columns: int) -> Expr:
    """A matrix with zeros below and to the right of it, up to a shape that is at most twice its own."""
    x = concatenate([x, zeros_like(x[:, : columns - x.shape[1]])], 1)
    return concatenate([x, zeros_like(x[: rows - x.shape[0]])], 0)
