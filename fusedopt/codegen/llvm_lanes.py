"""LLVM IR that moves values between lanes, or between narrow lanes and wide ones, in forms that CPUs do quickly."""

from collections.abc import Iterable, Iterator, Sequence


def vector(element: str, values: Iterable[object]) -> str:
    return f"<{', '.join(f'{element} {value}' for value in values)}>"


def shuffle(name: str, typed: str, order: Sequence[int], other: str = "poison") -> str:
    kind = typed[: typed.index(">") + 1]
    return f"{name} = shufflevector {typed}, {kind} {other}, <{len(order)} x i32> {vector('i32', order)}"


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


def halve(name: str, typed: str, lanes: int, bits: int, upper: bool) -> Iterator[str]:
    """One half of each lane, which has twice `bits`. As a `trunc`, it would take a shuffle for each register."""
    halves = f"<{2 * lanes} x i{bits}>"
    yield f"{name}.halves = bitcast {typed} to {halves}"
    yield shuffle(name, f"{halves} {name}.halves", range(upper, 2 * lanes, 2))


def double(name: str, typed: str, lanes: int, bits: int) -> Iterator[str]:
    """Each lane as the upper half of one with `bits`."""
    order = [half for lane in range(lanes) for half in (lanes + lane, lane)]
    yield shuffle(f"{name}.halves", typed, order, "zeroinitializer")
    yield f"{name} = bitcast <{2 * lanes} x i{bits // 2}> {name}.halves to <{lanes} x i{bits}>"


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
