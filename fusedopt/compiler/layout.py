"""Chooses how a body walks one tensor: the order of its axes, which of them merge, and the size of a tile.

Axes are sorted into memory order and merged wherever every operand allows it, so most tensors are one flat run. What
is left becomes columns (the vectorised loop), rows, and outer axes that only the tile's number selects.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..formats import BLOCK
from ..language.extents import Shape, domain
from .body import POSITION, Body, Operand
from .kernel import MOST_GUARDED_ROWS, Target
from .noise import DITHER_GROUP

AHEAD = 8  # how many sparse rows ahead to prefetch
AHEAD_BYTES, CACHE_LINE = 2048, 64  # the same for dense runs: a CPU's own prefetcher starts anew in every page
CPU_TILE = 16384  # elements: long enough to hide a tile's start, short enough to share out
# A CPU cannot look far enough ahead to overlap the turns of a loop this long, so each turn takes several registers.
INTERLEAVED_WORK = range(48, 1000)  # beyond that, the time to compile would outweigh it
INTERLEAVED, INTERLEAVED_COLUMNS = 4, 256  # registers, twice as many with blocks; the shortest rows that gain
LONG_BLOCK_WORK = 280  # two slots. With more, `long_block_lanes` would leave a GPU too few threads
GATHERED_COLUMNS = 256  # so that the cache lines of a strided operand are still there for the next row
SHORT_ROW = 512  # elements. On a CPU, a guard's tile of such rows is several times as tall, as few may be on
SUMMING_TILES = 256  # a run is given longer tiles only if it keeps this many, to occupy a GPU
SUMMED_COLUMNS, SUMMED_ROWS = 4096, 256  # column sums stay in cache, and their parts take little memory


class Pattern(NamedTuple):
    """As much of a layout as shapes the code. All lengths, and other strides, are run-time values."""

    steps: tuple[tuple[int | None, ...], ...]  # for each operand and dimension: 0, 1, or None for any other stride
    team: int
    lanes: int
    whole_blocks: bool  # each vector is whole blocks of block-wise state
    # If set, the columns count through the last `inner` dimensions in C order, and these operands lie in that order.
    in_order: frozenset[int] | None
    inner: int = 1
    looks_ahead: bool = False  # it has a guard and short rows, so it prefetches a later row and not later columns
    # A CPU that visits scattered short rows spends most of its time on their ends and addresses, so it is told more:
    tail: int = 0  # how many columns are left after a row's whole vectors, if any are
    alike: tuple[int, ...] = ()  # for each operand, the first that has the same strides
    aligned: int = 1  # the index of each vector's first element is a multiple of this


class Layout(NamedTuple):
    pattern: Pattern
    tiles: int
    fields: dict[object, int]
    parts: dict[Operand, int]  # how many partial results each sum leaves
    slow: str | None  # why it is slower than it could be


class _Dimension(NamedTuple):
    size: int
    strides: Shape  # of each operand
    listed: bool = False  # the axis of sparse rows


def dense_strides(shape: Shape, like: Shape | None = None) -> Shape:
    """The strides of a new array, in C order or with its axes in the same memory order as `like`."""
    strides, stride = [0] * len(shape), 1
    axes = range(len(shape))
    for axis in reversed(axes if like is None else sorted(axes, key=lambda axis: -abs(like[axis]))):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


def _lanes(body: Body, target: Target, long_runs: bool) -> int:
    lanes = max(2, target.vector_bytes // np.dtype(body.compute).itemsize)
    if target.interleaves and long_runs and body.work in INTERLEAVED_WORK:
        return max(2 * INTERLEAVED * lanes, 2 * BLOCK) if body.blocks else INTERLEAVED * lanes
    if target.long_block_lanes and long_runs and body.blocks and _has_room(body):
        return target.long_block_lanes
    return (target.block_lanes or BLOCK) if body.blocks else lanes


def _has_room(body: Body) -> bool:
    """Whether a GPU's thread has the registers for more of each block."""
    return body.compute == "float32" and body.work < LONG_BLOCK_WORK and not body.sparse


def _has_narrow_runs(body: Body, columns: _Dimension, target: Target) -> bool:
    """Whether it takes twice the lanes to fill an access, and the registers allow that."""
    runs = [(o, step) for o, step in zip(body.operands, columns.strides, strict=True) if step and o != POSITION]
    is_narrow = all(step == 1 and np.dtype(operand.dtype).itemsize <= 2 for operand, step in runs)
    return is_narrow and 0 < len(runs) <= target.narrow_runs and not body.blocks


def lay_out(body: Body, shape: Shape, strides: Mapping[Operand, Shape], target: Target, whole: bool = False) -> Layout:
    """An operand without `strides` is dense in C order over its extent. With `whole`, each sum leaves one part."""
    dimensions = _dimensions(body, shape, strides)
    codes = [body.operands.index(operand) for operand in body.blocks]
    whole_blocks = all(dimension.strides[i] % BLOCK == 0 for dimension in dimensions[:-1] for i in codes)
    if codes and not whole_blocks and any(operand in body.writes for operand in body.blocks):
        return _in_c_order(body, dimensions, target)
    is_short = len(dimensions) > 1 and dimensions[-1].size < min(target.team, 32) * _lanes(body, target, False) // 2
    if body.guard and target.team > 1 and is_short and not (codes or body.sparse):  # most of a team would be idle
        return _as_one_run(body, [], dimensions, target)
    # Memory order, unless the parts of some sum would then be nearly as large as the tensor.
    allowed = max(4096, math.prod(dimension.size for dimension in dimensions) // 32)
    most_tiles = allowed // 2  # with more, each would hold only a few elements
    best: tuple[int, Layout] | None = None
    for order in _orders(dimensions):
        layout = _tile(body, order, target, whole, whole_blocks and order[-1] is dimensions[-1])
        scratch = sum((n - 1) * math.prod(domain(operand.extent, shape)) for operand, n in layout.parts.items())
        if best is None or (scratch < best[0] and layout.tiles <= most_tiles):
            best = scratch, layout
        if best[0] <= allowed or body.sparse or (codes and body.writes):
            break
    assert best
    return best[1]


def with_alignment(layout: Layout, body: Body, first_index: int) -> Layout:
    """Notes if vectors line up with the groups of elements that share their dithers' hash."""
    if POSITION not in body.operands:
        return layout
    pattern, i = layout.pattern, body.operands.index(POSITION)
    aligned = min(pattern.lanes, DITHER_GROUP)
    starts = [first_index, *(layout.fields["stride", i, d] for d in range(len(pattern.steps[i]) - pattern.inner))]
    return layout if any(at % aligned for at in starts) else layout._replace(pattern=pattern._replace(aligned=aligned))


def _dimensions(body: Body, shape: Shape, given: Mapping[Operand, Shape]) -> list[_Dimension]:
    """From the outermost in memory to the innermost, merged."""
    strides = []
    for operand in body.operands:
        own = domain(operand.extent, shape)
        steps = given.get(operand) or dense_strides(own)
        strides.append([step * (size != 1) for step, size in zip(steps, own, strict=True)])
    full = [operand for operand in [*body.blocks, *body.writes, *body.reads] if operand.extent == body.extent]
    lead = strides[body.operands.index(full[0])] if full else list(dense_strides(shape))
    sizes = domain(body.extent, shape)
    merged: list[_Dimension] = []
    for axis in sorted(range(body.sparse, len(shape)), key=lambda axis: -abs(lead[axis])):
        inner = _Dimension(sizes[axis], tuple(steps[axis] for steps in strides))
        if merged and inner.size != 1 and merged[-1].strides == tuple(s * inner.size for s in inner.strides):
            merged[-1] = inner._replace(size=merged[-1].size * inner.size)
        elif inner.size != 1:
            merged.append(inner)
    # A lone element is a run of one, and so shares the code of long runs.
    merged = merged or [
        _Dimension(1, tuple(int(operand in full or operand in body.writes) for operand in body.operands))
    ]
    if body.sparse:
        merged.insert(-1, _Dimension(sizes[0], tuple(steps[0] for steps in strides), listed=True))
    return merged


def _orders(dimensions: list[_Dimension]) -> list[list[_Dimension]]:
    """Each choice of rows and columns, from the best for memory to the worst."""
    places = range(len(dimensions))
    pairs = itertools.permutations(reversed(places), 2)
    orders = [[*(dimensions[i] for i in places if i not in (c, r)), dimensions[r], dimensions[c]] for c, r in pairs]
    return orders or [dimensions]


def _tile(body: Body, dimensions: list[_Dimension], target: Target, whole: bool, whole_blocks: bool) -> Layout:
    *outer, rows, columns = (
        dimensions if len(dimensions) > 1 else [_Dimension(1, (0,) * len(body.operands)), *dimensions]
    )
    is_long = len(dimensions) == 1 or (columns.size >= INTERLEAVED_COLUMNS and (whole_blocks or not body.blocks))
    lanes = _lanes(body, target, is_long and set(columns.strides) <= {0, 1})
    if _has_narrow_runs(body, columns, target):
        lanes *= 2
    skips_rows = len(dimensions) > 1 and bool(body.guard or body.sparse)
    if skips_rows and target.team == 1 and not (body.blocks or body.sums):  # a narrower vector is quicker to mask
        lanes = min(lanes, max(2, 1 << (columns.size - 1).bit_length()))
    sums = [body.operands.index(operand) for operand in body.sums]
    team = min(target.team, 32) if len(dimensions) > 1 and columns.size <= 64 * lanes else target.team
    elements = CPU_TILE if target.team == 1 else team * lanes * target.turns
    if len(dimensions) == 1 and not body.writes:  # one team adds up all tiles' partial sums, so leave it fewer
        elements *= max(1, min(target.longer_sums, columns.size // (elements * SUMMING_TILES)))
    gathered = [o.label for o, s in zip(body.operands, columns.strides, strict=True) if s not in (0, 1)]
    gathered = [label for label in gathered if label != "index"]
    sums_columns = rows.size > 1 and any(columns.strides[i] and not rows.strides[i] for i in sums)
    width = elements
    if rows.size > 1 and (gathered or sums_columns):
        width = max(team * lanes, GATHERED_COLUMNS if gathered or target.team > 1 else SUMMED_COLUMNS)
    width = columns.size if whole and not columns.strides[sums[0]] else min(width, columns.size)
    height = rows.size if whole else max(elements // max(width, 1), SUMMED_ROWS if sums_columns else 1)
    is_scattered = skips_rows and target.team == 1 and width == columns.size <= SHORT_ROW
    looks_ahead = is_scattered and bool(body.guard)
    height = min(4 * height if looks_ahead else height, MOST_GUARDED_ROWS) if body.guard else height
    column_tiles, row_tiles = -(-columns.size // max(width, 1)), -(-rows.size // max(height, 1))

    strides, parts = [list(dimension.strides) for dimension in dimensions], {}
    fields: dict[object, int] = {"columns": columns.size, "tile_columns": width, "column_tiles": column_tiles}
    fields |= {"rows": rows.size, "tile_rows": height, "row_tiles": row_tiles}
    for i in sums:
        # Each tile along a summed dimension has its own copy of the results.
        count, kept = 1, math.prod(dimension.size for dimension in dimensions if dimension.strides[i])
        for name, dimension, tiles in [("column_part", columns, column_tiles), ("row_part", rows, row_tiles)]:
            fields[name, i] = 0 if dimension.strides[i] else count * kept
            count *= 1 if dimension.strides[i] else tiles
        for d, dimension in enumerate(outer):
            strides[d][i] = dimension.strides[i] or count * kept
            count *= 1 if dimension.strides[i] else dimension.size
        parts[body.operands[i]] = count
    pattern = Pattern(_steps(strides), team, lanes, whole_blocks and bool(body.blocks), None, 1, looks_ahead)
    if is_scattered and not (body.blocks or sums):
        each = list(zip(*strides, strict=True))
        pattern = pattern._replace(tail=columns.size % lanes if lanes <= 16 else 0, alike=tuple(map(each.index, each)))
    slow = f"{' and '.join(gathered)} must be gathered, being strided or in another order" if gathered else None
    if not slow and rows.size > 1 and columns.size < lanes and not skips_rows:
        slow = f"its runs of {columns.size} are shorter than a vector of {lanes}"
    tiles = math.prod(dimension.size for dimension in outer) * row_tiles * column_tiles
    return Layout(pattern, tiles, fields | _geometry(dimensions, strides), parts, slow)


def _in_c_order(body: Body, dimensions: list[_Dimension], target: Target) -> Layout:
    """Blocks must be written whole, but do not line up with the runs: each lane works out its own coordinates."""
    dimensions = sorted(dimensions, key=lambda dimension: not dimension.listed)
    codes, first = body.operands.index(body.blocks[0]), int(body.sparse)
    while not _is_dense(dimensions[first:], codes):  # its rows are padded to whole blocks
        first += 1
    slow = f"its state is in blocks of {BLOCK} in C order, which its runs of {dimensions[-1].size} do not line up with"
    return _as_one_run(body, dimensions[:first], dimensions[first:], target)._replace(slow=slow)


def _as_one_run(body: Body, outer: list[_Dimension], inner: list[_Dimension], target: Target) -> Layout:
    """The columns count through all the `inner` dimensions, and operands that do not lie in that order are gathered."""
    in_order = frozenset(i for i in range(len(body.operands)) if _is_dense(inner, i))
    run = _Dimension(math.prod(d.size for d in inner), tuple(int(i in in_order) for i in range(len(body.operands))))
    plain = replace(target, interleaves=False, long_block_lanes=0)
    flat = _tile(body, [*outer, run], plain, whole=False, whole_blocks=True)
    strides = [[flat.fields["stride", i, d] for i in range(len(body.operands))] for d in range(len(outer))]
    strides += [list(dimension.strides) for dimension in inner]
    return flat._replace(
        pattern=flat.pattern._replace(steps=_steps(strides), in_order=in_order, inner=len(inner)),
        fields=flat.fields | _geometry([*outer, *inner], strides),
    )


def _is_dense(dimensions: list[_Dimension], operand: int) -> bool:
    return tuple(d.strides[operand] for d in dimensions) == dense_strides(tuple(d.size for d in dimensions))


def _steps(strides: list[list[int]]) -> tuple[tuple[int | None, ...], ...]:
    known = [(0,)] * (len(strides) - 1) + [(0, 1)]
    rows = (
        [stride if stride in allowed else None for stride in row] for row, allowed in zip(strides, known, strict=True)
    )
    return tuple(zip(*rows, strict=True))


def _geometry(dimensions: list[_Dimension], strides: list[list[int]]) -> dict[object, int]:
    fields: dict[object, int] = {("length", d): dimension.size for d, dimension in enumerate(dimensions)}
    return fields | {("stride", i, d): stride for d, row in enumerate(strides) for i, stride in enumerate(row)}
