"""Lets a CUDA graph replay a step. The host does not run then, so the device keeps a copy of the counts."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..backends.protocol import Backend
from ..compiler.control import TAKEN, DeviceMath
from ..compiler.hoist import compile_on_host
from ..language.errors import rule_error
from ..language.graph import live
from ..language.shapes import DECOMPOSITIONS
from .paths import Path
from .program import Program
from .step import Number
from .tensors import new_arrays

_PERIODIC = {"mod", "floordiv", "floor", "sin", "cos"}
_AHEAD = (*range(1, 1024), *(round(1.1**power) for power in range(73, 290)))  # up to 10**12 steps


class Replays:
    """The device's copy of the counts, which all graphs of one optimizer share."""

    def __init__(self, backend: Backend, counts: int) -> None:
        self.backend, self.seen = backend, np.zeros(counts, np.int64)  # what the copy was when the host last knew
        self.has_graphs = False  # if so, a replay may move it at any time
        (self._words,) = new_arrays(backend, [("int64", (len(TAKEN) + counts,), (1,))])
        self.fault = self._words.part(0, "int64", (1,), (1,))  # the verdict of a replay that was skipped for one
        self.retired = Number(backend, self._words.part(8, "int64", (1,), (1,)))  # unless zero, replays do nothing
        self.counts = self._words.part(8 * len(TAKEN), "int64", (counts,), (1,))

    def send(self, counts: np.ndarray) -> None:
        if not np.array_equal(self.seen, counts):
            self.backend.poke(self.counts, counts)
            self.seen = counts.copy()

    def fetch(self) -> tuple[int, np.ndarray]:
        """The verdict of any replay that had a fault since the last call, and the counts."""
        words = self.backend.peek(self._words)
        if words[0]:
            self.backend.poke(self.fault, np.zeros(1, np.int64))
        return int(words[0]), words[len(TAKEN) :]

    def retire(self) -> None:
        """Make the graphs step nothing. Their memory stays, as they may yet be replayed."""
        self.backend.poke(self.retired.view, np.ones(1, np.int64))


def refuse_decompositions(program: Program) -> None:
    for title, op in program.routines:
        if op in DECOMPOSITIONS:
            raise ValueError(
                f"{title} uses {op}, which waits for the device, so it cannot be used with capturable=True. "
                "Leave that out. Nothing was updated."
            )


@functools.lru_cache(1)  # each tensor is checked in turn, and most are alike
def refuse_changing_branches(
    path: Path, device_math: DeviceMath, floats: Sequence[float], grad_scale: float, counts: Sequence[int]
) -> None:
    """Raise if a later count would take another branch. The device checks each replay too, and skips such a one."""
    for guard in device_math.guards:
        nodes = live([guard])
        if not any(node.op == "count" for node in nodes):
            continue
        prepare, evaluate = compile_on_host(nodes, {guard: path.trace.guards[guard]}, [])
        prepared = prepare(floats, grad_scale)
        numbers = [*floats, *(node.attr for node in nodes if node.op == "const")]
        near = [int(n) - count + i for n in numbers if math.isfinite(n) for count in counts for i in (-1, 0, 1)]
        moves = [*path.trace.ran, *[False] * len(counts)]
        later = (
            [count + ahead * moves[i] for i, count in enumerate(counts)] for ahead in (*_AHEAD, *near) if ahead > 0
        )
        is_periodic = any(node.op in _PERIODIC and "count" in {own.op for own in live([node])} for node in nodes)
        if is_periodic or any(evaluate(prepared, own, 0) is None for own in later):
            raise rule_error(
                f"{path.title} cannot be captured in a CUDA graph at this step: this branch depends on the count, and "
                "would go the other way in a later replay. Write it with fo.where, or capture once it has settled. "
                "Nothing was updated.",
                guard.origin,
            )
