"""What LLVM IR needs to skip the work for which a kernel's guard is false. llvm/rows.ll.j2 has the loops."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..language.graph import Node, live


class Guard(NamedTuple):
    """The body of the function that tests a tile or a row."""

    of_rows: bool
    lines: Sequence[object]
    value: str
    flag: str | None  # the address of a byte, if the guard only tests that it is not zero


def flag_of(guard: Node) -> Node | None:
    """The load, if the guard is a mask of bytes that lie at equal distances."""
    if guard.op != "ne" or (guard.args[0].op, guard.args[1].op, guard.args[1].attr) != ("convert", "const", 0):
        return None
    (load,) = guard.args[0].args
    return load if load.dtype == "uint8" and [node for node in live([load]) if node.op == "load"] == [load] else None


def leave_unless(guard: str, lanes: int) -> Iterator[str]:
    """Ends the function for one vector if no lane is on. `lanes` is 0 for a scalar."""
    if lanes:
        yield f"%guard.any = call i1 @llvm.vector.reduce.or.v{lanes}i1(<{lanes} x i1> {guard})"
    yield f"br i1 {'%guard.any' if lanes else guard}, label %guard.on, label %guard.off"
    yield from ("guard.off:", "ret void", "guard.on:")
