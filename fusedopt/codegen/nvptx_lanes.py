"""LLVM IR for operations on a GPU thread's lanes, in forms that become fewer instructions than the plain ones.

Narrow state makes a GPU wait for its integer units and not for memory, so each instruction an element counts.
"""

from collections.abc import Iterator

_ZERO = 4  # the first byte of a permutation's second word, which is zero in `widen`


def widen(name: str, source: str, lanes: int, size: int, place: int) -> Iterator[str]:
    """32-bit lanes that have the source's lanes of `size` bytes from byte number `place` on, and zeros around them."""
    words = f"<{lanes * size // 4} x i32>"
    yield f"{name}.words = bitcast <{lanes} x i{8 * size}> {source} to {words}"
    for lane in range(lanes):
        word, first = divmod(lane * size, 4)
        yield f"{name}.word{lane} = extractelement {words} {name}.words, i32 {word}"
        chosen = [first + byte - place if 0 <= byte - place < size else _ZERO for byte in range(4)]
        yield _permute(f"{name}.lane{lane}", f"{name}.word{lane}", "0", chosen)
    yield from _vector(name, [f"{name}.lane{lane}" for lane in range(lanes)])


def narrow(name: str, source: str, lanes: int, size: int, place: int) -> Iterator[str]:
    """The `size` bytes of each 32-bit lane from byte number `place` on. Neighbours join until they fill words."""
    yield from _lanes(name, source, lanes, "i32")
    parts = [f"{name}.lane{lane}" for lane in range(lanes)]
    for length in range(size, 3):
        chosen = [start + byte for start in (place, place + 4) for byte in range(length)]
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        parts, place = [f"{low}.joined" for low, _ in pairs], 0
        yield from (_permute(part, *pair, chosen) for part, pair in zip(parts, pairs, strict=True))
    yield from _vector(f"{name}.words", parts)
    yield f"{name} = bitcast <{len(parts)} x i32> {name}.words to <{lanes} x i{8 * size}>"


def less_product(name: str, first: str, factors: str, common: str, lanes: int) -> Iterator[str]:
    """`first - factors * common`, for a scalar `common`. Assembly negates that once, or LLVM would negate each lane."""
    kind = f"<{lanes} x i32>"
    yield f'{name}.minus = call i32 asm "neg.s32 $0, $1;", "=r,r"(i32 {common}) nounwind willreturn memory(none)'
    yield from _vector(f"{name}.minuses", [f"{name}.minus"] * lanes)
    yield f"{name}.product = mul {kind} {factors}, {name}.minuses"
    yield f"{name} = add {kind} {first}, {name}.product"


def extreme(name: str, source: str, lanes: int, op: str) -> Iterator[str]:
    """The "umax" or "umin" of 32-bit lanes. In a chain, but not in a tree, sm_90 takes in two lanes at once."""
    yield from _lanes(name, source, lanes, "i32")
    done = f"{name}.lane0"
    for lane in range(1, lanes):
        before, done = done, name if lane + 1 == lanes else f"{name}.first{lane + 1}"
        yield f"{done} = call i32 @llvm.{op}.i32(i32 {before}, i32 {name}.lane{lane})"


def all_numbers(name: str, source: str, lanes: int) -> Iterator[str]:
    """Whether no float32 lane is NaN. One comparison tests two."""
    yield from _lanes(name, source, lanes, "float")
    done = "true"
    for lane in range(0, lanes, 2):
        before, done = done, name if lane + 2 == lanes else f"{name}.first{lane + 2}"
        yield f"{name}.pair{lane} = fcmp ord float {name}.lane{lane}, {name}.lane{lane + 1}"
        yield f"{done} = and i1 {before}, {name}.pair{lane}"


def _permute(name: str, low: str, high: str, chosen: list[int]) -> str:
    """A word whose bytes are chosen from the eight of two words."""
    selector = sum(byte << 4 * place for place, byte in enumerate(chosen))
    return f"{name} = call i32 @llvm.nvvm.prmt(i32 {low}, i32 {high}, i32 {selector})"


def _lanes(name: str, source: str, lanes: int, element: str) -> Iterator[str]:
    return (f"{name}.lane{lane} = extractelement <{lanes} x {element}> {source}, i32 {lane}" for lane in range(lanes))


def _vector(name: str, words: list[str]) -> Iterator[str]:
    done = "poison"
    for lane, word in enumerate(words):
        before, done = done, name if lane + 1 == len(words) else f"{name}.first{lane + 1}"
        yield f"{done} = insertelement <{len(words)} x i32> {before}, i32 {word}, i32 {lane}"
