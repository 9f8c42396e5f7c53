"""Applies a matrix along each axis of a tensor of any rank."""

from math import prod

from ..language import Expr


def unfolded(x: Expr, axis: int) -> Expr:
    """A matrix with one row for each index of that axis."""
    sides = x.shape
    return x.reshape(prod(sides[:axis]), -1).mT.reshape(sides[axis], -1)


def rotated(x: Expr, bases: dict[int, Expr]) -> Expr:
    """`bases[0].mT @ x @ bases[1]` for a matrix, and likewise along any axes."""
    sides = x.shape
    for axis, basis in bases.items():
        if axis == len(sides) - 1:
            x = (x.reshape(-1, sides[axis]) @ basis).reshape(sides)
        else:
            x = folded(basis.mT @ unfolded(x, axis), axis, sides)
    return x


def folded(rows: Expr, axis: int, sides: tuple[int, ...]) -> Expr:
    """The inverse of `unfolded`."""
    return rows.reshape(-1, prod(sides[:axis])).mT.reshape(sides)


def transposed(bases: dict[int, Expr]) -> dict[int, Expr]:
    return {axis: basis.mT for axis, basis in bases.items()}


def turned(x: Expr, is_tall: bool) -> Expr:
    """Working on a tall matrix's transpose makes the same calls as for a wide one, so both are one batch."""
    return x.mT if is_tall else x
