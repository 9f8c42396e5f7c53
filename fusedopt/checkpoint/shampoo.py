"""Reads which blocks a stored Shampoo run has.

The first release always took blocks that divide a matrix's sides, and stored a plain `block_size`. The shapes of its
state tell that, and the run goes on with the `block_size` that asks for those blocks.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import rules
from ..language.extents import Shape
from ..language.rule import Layer
from ..rules.blocks import Blocks, BlockSize
from ..runtime.hyper import plain

Holds = Callable[[str, Shape], bool]  # whether a tensor's stored state has that slot, in that shape


def kept_blocks(
    layers: list[Layer], hyper: Mapping[str, Any], tensors: Iterable[tuple[Shape, Holds]]
) -> dict[str, Any]:
    """What to change in a group's stored hyperparameters, so that its state keeps its blocks. Mostly nothing."""
    if layers[-1].definition is not rules.shampoo:
        return {}
    given = plain({"block_size": hyper.get("block_size")}).get("block_size")
    by_pattern = given if isinstance(given, dict) else {"*": given}
    sizes = [int(n) for n in by_pattern.values() if isinstance(n, int | float) and 1 <= n < math.inf]
    if len(sizes) < len(by_pattern) or not any(
        any(_fits(shape, holds, (n, "exact")) for n in sizes) and not any(_fits(shape, holds, n) for n in sizes)
        for shape, holds in tensors
        if len(shape) > 1 and 0 not in shape
    ):
        return {}
    exact = {pattern: (n, "exact") for pattern, n in by_pattern.items()}
    return {"block_size": exact if isinstance(given, dict) else exact["*"]}


def _fits(shape: Shape, holds: Holds, block_size: BlockSize) -> bool:
    blocks = Blocks(shape, block_size)
    return all(holds(slot, (*blocks.grid, n, n)) for slot, n in (("left", blocks.height), ("right", blocks.width)))
