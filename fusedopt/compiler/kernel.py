"""The frozen description of a kernel, which feeds both a template and a launcher.

A launch runs one kernel over a table of jobs, one for each tensor. A job is a row of 64-bit words:

    its first tile | the address of each stream, in bytes | each field

Tiles are numbered across the launch, and every job has one or more. They are independent, so any thread or work-group
may run any of them. A kernel runs one tile:

    the tile's nodes
    for row in range(*rows):                        # only if `rows` is set
        the row's nodes
        for column in range(*columns, lanes):       # the last vector may be partly active
            the column's nodes, where a `fold` is:
                for repeat in range(*repeats): the repeat's nodes

If there is a `guard`, a tile or a row in which it stands and is false must not run. If it stands in the columns, a
vector in which it is false in every lane need not run. A kernel with a guard has no `reduce`.

A node's `extent` holds the bits below, which say where it stands and whether it is a vector. The operands of a
primitive are all equally wide. Offsets are int64 and count a stream's elements. Beside `const` and the
primitives, the ops are:

    tile, row, column, repeat   int64: the tile's number within its job, and the loops' counters
    row_ahead                   int64: a row before the `horizon` that is on, or this one; only to prefetch by
    field                       int64: the job's field number `attr`
    iota                        the vector 0, 1, 2, ...
    active                      the vector that is true in each lane before the end of the columns
    splat(narrower)             the vector of that scalar, or of each block's value
    parts(scalar, ...)          the vector whose columns, in equal runs, hold each of those scalars
    load(offset)                a scalar of stream number `attr`
    load_run(offset)            consecutive elements, one a lane or block; an inactive one touches no memory and is zero
    gather(offsets)             likewise, one element for each lane's offset
    store(offset, scalar), store_run(offset, vector), scatter(offsets, vector)
    load_packed(offset), store_packed(offset, vector)
                                runs of four-bit codes, two to a byte, the first in the low bits; each lane is a uint8,
                                and a byte is touched if its first lane is active
    prefetch(offset)            a hint, which may be ignored and may point anywhere
    fold(vector)                zero plus the vector of each repeat, added in order
    reduce(offset, vector)      `attr` is (stream, "add" or "max"). Combines all lanes of every vector of the row, if
                                the node stands in a row, or else of the tile, in a fixed order from `IDENTITY`, and
                                stores the scalar when that ends. Inactive lanes hold the identity already.
"""

import math
from dataclasses import dataclass

from ..language.graph import Node

TILE, ROW, COLUMN, REPEAT = 0, 1, 2, 4
LANES, BLOCKS = 8, 16  # a value for each lane; or for each block of lanes, in a kernel that has several

# A CPU lists the rows that are on within a page of its stack, as a larger frame would need a helper on Windows.
MOST_GUARDED_ROWS, HORIZON = 1024, 128  # in a tile of a kernel with a guard; and after it, to look ahead to

IDENTITY = {"add": 0.0, "max": -math.inf}


@dataclass(frozen=True)
class Target:
    """What the compiler needs to know of a device."""

    vector_bytes: int
    wide: str = "float64"  # the most precise dtype that it has
    team: int = 1  # the most work-items that share a tile's columns: a power of two, 1 on a CPU
    interleaves: bool = False  # whether it takes vectors of several registers, and of several blocks
    converts_half: bool = False  # whether `convert` goes between float16 and float32
    narrow_sums: bool = False  # whether `reduce` can add float32 terms as they are, and store a float64 total
    turns: int = 16  # vectors for each work-item of a team, in one tile
    longer_sums: int = 1  # how many times as long a tile may be, in a long run that is only summed
    block_lanes: int = 0  # if set, neighbouring work-items share a block, and each takes this many of its elements
    long_block_lanes: int = 0  # if set, it takes this many instead in long runs, where its registers allow that
    narrow_runs: int = 0  # a loop over at most this many arrays, none wider than 16 bits, takes twice the lanes


@dataclass(frozen=True)
class Stream:
    label: str  # the user's text
    dtype: str  # float32, float64, int64 or an unsigned integer; narrow floats travel as their bits
    written: bool


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str  # the user's text
    notes: tuple[str, ...]  # for the header comment; the user's text
    streams: tuple[Stream, ...]
    fields: tuple[str, ...]
    lanes: int
    team: int
    rows: tuple[Node, Node] | None  # known for the tile; may be an empty range
    columns: tuple[Node, Node]  # known for the tile; never empty
    repeats: tuple[Node, Node] | None  # known for the row
    nodes: tuple[Node, ...]  # operands first; within a loop, loads come before stores
    bytes_per_element: float
    guard: Node | None = None  # a condition, which comes before every node that it does not need
    horizon: Node | None = None  # with a guard of rows: known for the tile, and at most `HORIZON` past its rows
    tail: int = 0  # if it is not 0, a vector that is partly active has this many active lanes

    @property
    def job_words(self) -> int:
        return 1 + len(self.streams) + len(self.fields)

    def within(self, loop: int) -> list[Node]:
        """The nodes that stand directly in `loop`."""
        return [node for node in self.nodes if loop_of(node) == loop]


def loop_of(node: Node) -> int:
    return next((loop for loop in (REPEAT, COLUMN, ROW) if node.extent & loop), TILE)


def is_vector(node: Node) -> bool:
    return bool(node.extent & LANES)
