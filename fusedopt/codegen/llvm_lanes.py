"""LLVM IR that moves values between lanes, or between narrow lanes and wide ones, in forms that CPUs do quickly."""

from collections.abc import Iterable, Iterator, Sequence


def vector(element: str, values: Iterable[object]) -> str:
    return f"<{', '.join(f'{element} {value}' for value in values)}>"


def shuffle(name: str, typed: str, order: Sequence[int], other: str = "poison") -> str:
    kind = typed[: typed.index(">") + 1]
    return f"{name} = shufflevector {typed}, {kind} {other}, <{len(order)} x i32> {vector('i32', order)}"


def in_halves(bits: int, lanes: int) -> list[int]:
    """The column that each lane holds, so that each block of 16 keeps to one half of AVX2's registers.

    No shuffle then has to cross the halves, and a 16-bit lane lies within the 32-bit lane that it came from or its
    neighbour. Bytes are in memory's order.
    """
    if bits >= 32:
        pair = [16 * half + 4 * register + lane for register in range(4) for half in (0, 1) for lane in range(4)]
    elif bits == 16:
        pair = [16 * half + 8 * r + 4 * (lane % 2) + lane // 2 for r in (0, 1) for half in (0, 1) for lane in range(8)]
    else:
        pair = list(range(32))
    return [first + column for first in range(0, lanes, 32) for column in pair]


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


def resize_in_halves(name: str, operand: str, lanes: int, bits: int, new: int, upper: bool) -> Iterator[str]:
    """As `resize`, from one order of `in_halves` to another.

    Between 16 and 32 bits it is arithmetic, which LLVM does not merge with a neighbouring shuffle into a slower one.
    """
    words, typed = f"<{lanes // 2} x i32>", f"<{lanes} x i{bits}> {operand}"
    order = moves(in_halves(bits, lanes), in_halves(new, lanes))
    low, high, down, up = (
        f"{op} {words} {{}}, splat (i32 {n})"
        for op, n in [("and", 0xFFFF), ("and", -0x10000), ("lshr", 16), ("shl", 16)]
    )
    if {bits, new} == {8, 32}:
        yield from resize_in_halves(f"{name}.short", operand, lanes, bits, 16, False)
        yield from resize_in_halves(name, f"{name}.short", lanes, 16, new, False)
    elif bits == 32:
        yield shuffle(f"{name}.even", typed, order[::2])
        yield shuffle(f"{name}.odd", typed, order[1::2])
        yield f"{name}.low = " + (down if upper else low).format(f"{name}.even")
        yield f"{name}.high = " + (high if upper else up).format(f"{name}.odd")
        yield f"{name}.pairs = or {words} {name}.low, {name}.high"
        yield f"{name} = bitcast {words} {name}.pairs to <{lanes} x i16>"
    elif new == 32:
        yield f"{name}.pairs = bitcast {typed} to {words}"
        yield f"{name}.even = " + (up if upper else low).format(f"{name}.pairs")
        yield f"{name}.odd = " + (high if upper else down).format(f"{name}.pairs")
        yield shuffle(name, f"{words} {name}.even", [i // 2 + i % 2 * lanes // 2 for i in order], f"{name}.odd")
    else:
        yield from resize(name, typed, order, bits, new, upper)


def split_pairs(name: str, typed: str, lanes: int) -> Iterator[str]:
    """16-bit values in memory's order, as the even ones and then the odd ones."""
    words = f"<{lanes // 2} x i32>"
    yield f"{name}.pairs = bitcast {typed} to {words}"
    yield f"{name}.even = and {words} {name}.pairs, splat (i32 u0xFFFF)"
    yield f"{name}.odd = lshr {words} {name}.pairs, splat (i32 16)"
    yield shuffle(f"{name}.both", f"{words} {name}.even", range(lanes), f"{name}.odd")
    yield f"{name} = trunc <{lanes} x i32> {name}.both to <{lanes} x i16>"


def join_pairs(name: str, typed: str, lanes: int) -> Iterator[str]:
    words, wide = f"<{lanes // 2} x i32>", f"<{lanes} x i32>"
    yield f"{name}.both = zext {typed} to {wide}"
    yield shuffle(f"{name}.even", f"{wide} {name}.both", range(lanes // 2))
    yield shuffle(f"{name}.odd", f"{wide} {name}.both", range(lanes // 2, lanes))
    yield f"{name}.high = shl {words} {name}.odd, splat (i32 16)"
    yield f"{name}.pairs = or {words} {name}.even, {name}.high"
    yield f"{name} = bitcast {words} {name}.pairs to <{lanes} x i16>"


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
