"""`opt.profile`: where the time of some steps goes."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..language.errors import Origin
from ..language.formula import place_of
from ..runtime.program import Instruction, Observer, Program
from ..runtime.runtime import Runtime
from ..runtime.step import Action
from ..runtime.tables import Table
from .words import counted, table
from .work import Work, work_of


@dataclass
class Row:
    """The totals of one pass, library call or transfer."""

    name: str
    lines: tuple[Origin, ...]  # of the rule
    runs: int = 0
    seconds: float = 0.0
    nbytes: float = 0
    flops: float = 0


class Profile(Observer):
    """The time of the steps in a `with opt.profile()` block. Print it.

    `rows` has the totals of each pass, call and transfer. `seconds` is the time of all `steps`, and `python_seconds`
    the part that is in no row.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._rows: dict[object, Row] = {}
        self._lock, self._thread = threading.Lock(), threading.local()  # Hogwild's threads step at once

    @property
    def rows(self) -> list[Row]:
        """In the order in which they first ran."""
        return list(self._rows.values())

    @property
    def python_seconds(self) -> float:
        return self.seconds - sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        if not (self.rows and self.seconds):
            return "No step ran in the block."
        steps, quoted = max(self.steps, 1), set[Origin]()
        cells, notes = [["", "runs", "time", "share", "speed"]], list[list[str]]([[]])
        for row in [*self.rows, Row("Python", (), 0, self.python_seconds)]:
            amount, unit = (row.flops, "GFLOP/s") if row.flops else (row.nbytes, "GB/s")
            speed = (
                f"{amount / row.seconds / 1e9:,.{2 if amount > 1e8 * row.seconds else 4}f} {unit}"
                if amount and row.seconds
                else ""
            )
            runs, share = f"{row.runs / steps:.3g}" if row.runs else "", f"{row.seconds / self.seconds:.0%}"
            cells.append([row.name, runs, _duration(row.seconds / steps), share, speed])
            again = [place_of(line).partition("   ")[0] for line in row.lines if line in quoted]
            notes.append([", ".join(again)] * bool(again) + [place_of(n) for n in row.lines if n not in quoted])
            quoted.update(row.lines)
        lines = [f"{counted(self.steps, 'step')}, of {_duration(self.seconds / steps)} each. In one step:"]
        for line, own in zip(table(cells), notes, strict=True):
            lines += [line, *(f"    {note}" for note in own)]
        return "\n".join(lines)

    def wrap(self, program: Program, instruction: Instruction, action: Action) -> Action:
        queues = [own for own in program.tables if own.backend.queued]
        return functools.partial(self._run, queues, work_of(instruction), action)

    def _run(self, queues: Sequence[Table], work: Work, action: Action) -> None:
        if any(own.backend.is_capturing() for own in queues):  # nothing runs yet, and no wait is allowed
            action()
            return
        self._excluding(_wait)(queues)  # for the user's earlier work, such as a backward pass
        start = time.perf_counter()
        action()
        _wait(queues)
        seconds = time.perf_counter() - start
        with self._lock:
            row = self._rows.setdefault(work[:2], Row(work.name, work.lines))
            row.runs, row.seconds = row.runs + 1, row.seconds + seconds
            row.nbytes, row.flops = row.nbytes + work.nbytes, row.flops + work.flops

    def _including(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """`method`, with its time counted once however it nests. A closure that it is given is the user's time."""

        def timed(*arguments: Any, **keywords: Any) -> Any:
            if getattr(self._thread, "is_timing", False):
                return method(*arguments, **keywords)
            self._thread.is_timing, start = True, time.perf_counter()
            try:
                return method(*(self._excluding(x) if callable(x) else x for x in arguments), **keywords)
            finally:
                self._thread.is_timing = False
                self._add(time.perf_counter() - start)

        return timed

    def _excluding(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def untimed(*arguments: Any) -> Any:
            was_timing, self._thread.is_timing = getattr(self._thread, "is_timing", False), False
            start = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self._thread.is_timing = was_timing
                self._add((start - time.perf_counter()) * was_timing)

        return untimed

    def _add(self, seconds: float) -> None:
        with self._lock:
            self.seconds += seconds


@contextlib.contextmanager
def profile(runtime: Runtime, owner: object, *methods: str) -> Iterator[Profile]:
    """Steps enter by those `methods` of `owner`. They are shadowed for the block, so other steps pay nothing."""
    if "profile" in runtime.observers:
        raise RuntimeError("this optimizer is being profiled already. Leave the outer block first.")
    found = Profile()
    try:
        runtime.observers["profile"] = found
        with runtime.lock:
            if runtime.latest and not runtime.replays:  # or preparing its launches would count as the first step's time
                runtime.latest.program.observe(runtime.observers, ends_step=False)
        vars(owner).update({name: found._including(getattr(owner, name)) for name in methods})
        yield found
    finally:
        runtime.observers.pop("profile", None)
        for name in methods:
            vars(owner).pop(name, None)


def _wait(queues: Sequence[Table]) -> None:
    for own in queues:
        own.backend.peek(own.memory.table.view.part(0, "int64", (1,), (1,)))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
