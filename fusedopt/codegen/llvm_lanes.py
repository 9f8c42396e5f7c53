"""LLVM IR that moves values between lanes, or between narrow lanes and wide ones, in forms that CPUs do quickly."""

import enum
from collections.abc import Iterable, Iterator, Sequence

from ..compiler.kernel import BLOCKS, Kernel

COPIES = 4  # how many lanes hold each block's value, in a vector of blocks
_LANES_IN_HALVES = 64  # eight registers of AVX2, whose shuffles are quick only within each half


class Order(enum.Enum):
    """Which column each lane of a vector holds.

    In any but the plain order, the two halves of a lane widen to the same lane of two registers. That takes shifts and
    masks, which are quicker than shuffles.
    """

    PLAIN = enum.auto()
    # 16-bit lanes are in memory's order. Wider ones hold the even columns, then the odd ones.
    PAIRS = enum.auto()
    # Each 16-bit register holds four columns of each of four blocks, and a block keeps to one half of the registers.
    # So one register of the blocks' values serves all four as it is, and few shuffles cross the halves.
    HALVES = enum.auto()

    def columns(self, bits: int, lanes: int) -> list[int]:
        """For a vector of `lanes` values that have so many bits each."""
        if self is Order.PAIRS and bits >= 32:
            return [*range(0, lanes, 2), *range(1, lanes, 2)]
        if self is not Order.HALVES or bits == 1:
            return list(range(lanes))
        if bits >= 32:
            return [16 * block + 4 * register + i for register in range(4) for block in range(4) for i in range(4)]
        words = [16 * half + 32 * pair + i for half in (0, 1) for i in range(4) for pair in (0, 1)]
        if bits == 16:
            return [4 * register + column for register in range(4) for column in words]
        return [8 * register + 4 * byte + column for register in (0, 1) for column in words for byte in (0, 1)]


def order_for(kernel: Kernel) -> Order:
    ops = {node.op for node in kernel.nodes}
    if not ops.isdisjoint(("gather", "scatter")):
        return Order.PLAIN
    if any(node.extent & BLOCKS for node in kernel.nodes):
        return Order.HALVES if kernel.lanes == _LANES_IN_HALVES else Order.PLAIN
    # Pairs pay if all values in memory have 16 bits.
    moved = {node.dtype for node in kernel.nodes if node.op.endswith(("_run", "_packed"))}
    is_paired = kernel.lanes >= 32 and moved == {"uint16"} and ops.isdisjoint(("reduce", "active"))
    return Order.PAIRS if is_paired else Order.PLAIN


def vector(element: str, values: Iterable[object]) -> str:
    return f"<{', '.join(f'{element} {value}' for value in values)}>"


def shuffle(name: str, typed: str, order: Sequence[int], other: str = "poison") -> str:
    kind = typed[: typed.index(">") + 1]
    return f"{name} = shufflevector {typed}, {kind} {other}, <{len(order)} x i32> {vector('i32', order)}"


def moves(source: Sequence[int], result: Sequence[int]) -> list[int]:
    """The shuffle from one order of the columns to another."""
    return list(map(source.index, result))


def resize(name: str, typed: str, order: Sequence[int], bits: int, new: int, upper: bool) -> Iterator[str]:
    """Lanes of `bits`, in that order, as one half of wider lanes; or one half of each of them.

    As a `trunc` or a `zext`, this would take a shuffle for each register.
    """
    lanes = len(order)
    halves = f"<{2 * lanes} x i{min(bits, new)}>"
    if new < bits:
        yield f"{name}.halves = bitcast {typed} to {halves}"
        yield shuffle(name, f"{halves} {name}.halves", [2 * lane + upper for lane in order])
    else:
        spread = [lane if half == upper else lanes + lane for lane in order for half in (0, 1)]
        yield shuffle(f"{name}.halves", typed, spread, "zeroinitializer")
        yield f"{name} = bitcast {halves} {name}.halves to <{lanes} x i{new}>"


def resize_in_pairs(
    name: str, operand: str, order: Order, lanes: int, bits: int, new: int, upper: bool
) -> Iterator[str]:
    """As `resize`, for lanes that are not in the plain order.

    It is arithmetic, which LLVM does not merge with a neighbouring shuffle into a slower one.
    """
    if {bits, new} == {8, 32}:
        yield from resize_in_pairs(f"{name}.short", operand, order, lanes, bits, 16, False)
        yield from resize_in_pairs(name, f"{name}.short", order, lanes, 16, new, False)
        return
    half, wide = sorted((bits, new))
    words, typed = f"<{lanes // 2} x i{wide}>", f"<{lanes} x i{bits}> {operand}"
    sources = moves(order.columns(bits, lanes), order.columns(new, lanes))
    low, high, down, up = (
        f"{op} {words} {{}}, splat (i{wide} {n})"
        for op, n in [("and", (1 << half) - 1), ("and", -1 << half), ("lshr", half), ("shl", half)]
    )
    if new < bits:
        yield shuffle(f"{name}.even", typed, sources[::2])
        yield shuffle(f"{name}.odd", typed, sources[1::2])
        yield f"{name}.low = " + (down if upper else low).format(f"{name}.even")
        yield f"{name}.high = " + (high if upper else up).format(f"{name}.odd")
        yield f"{name}.pairs = or {words} {name}.low, {name}.high"
        yield f"{name} = bitcast {words} {name}.pairs to <{lanes} x i{new}>"
    else:
        yield f"{name}.pairs = bitcast {typed} to {words}"
        yield f"{name}.even = " + (up if upper else low).format(f"{name}.pairs")
        yield f"{name}.odd = " + (high if upper else down).format(f"{name}.pairs")
        yield shuffle(name, f"{words} {name}.even", [i // 2 + i % 2 * lanes // 2 for i in sources], f"{name}.odd")


def shifted_constant(name: str, op: str, constant: int, counts: str) -> Iterator[str]:
    """A byte's value, shifted by each of sixteen 16-bit counts. AVX2 has no such shift, but can look bytes up."""
    words, register = "<16 x i16>", "<32 x i8>"
    if op == "shr":  # a place with its top bit set gives zero
        table, factor = [constant >> count for count in range(16)], 1
        yield f"{name}.places = or {words} {counts}, splat (i16 u0x8000)"
    else:  # the two bytes of a power of two
        table, factor = [(1 << count) & 255 for count in range(16)], constant
        yield f"{name}.twice = mul {words} {counts}, splat (i16 u0x0101)"
        yield f"{name}.places = xor {words} {name}.twice, splat (i16 u0x0800)"
    yield f"{name}.table = bitcast {register} {vector('i8', 2 * table)} to {register}"
    yield f"{name}.bytes = bitcast {words} {name}.places to {register}"
    yield f"{name}.found = call {register} @llvm.x86.avx2.pshuf.b({register} {name}.table, {register} {name}.bytes)"
    yield f"{name}.words = bitcast {register} {name}.found to {words}"
    yield f"{name} = mul {words} {name}.words, splat (i16 {factor})"


def unpack(name: str, packed: str, lanes: int) -> Iterator[str]:
    """Bytes of two four-bit codes, as a byte for each code."""
    words = f"<{lanes // 2} x i16>"
    yield f"{name}.low = zext <{lanes // 2} x i8> {packed} to {words}"
    yield f"{name}.high = shl {words} {name}.low, splat (i16 4)"
    yield f"{name}.both = or {words} {name}.low, {name}.high"
    yield f"{name}.pairs = and {words} {name}.both, splat (i16 u0x0F0F)"
    yield f"{name} = bitcast {words} {name}.pairs to <{lanes} x i8>"


def pack(name: str, typed: str, lanes: int) -> Iterator[str]:
    words = f"<{lanes // 2} x i16>"
    yield f"{name}.pairs = bitcast {typed} to {words}"
    yield f"{name}.high = lshr {words} {name}.pairs, splat (i16 4)"
    yield f"{name}.both = or {words} {name}.pairs, {name}.high"
    yield f"{name} = trunc {words} {name}.both to <{lanes // 2} x i8>"
