"""Puts together the small kernels by which one device decides on a step. See compiler/control.py."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..backends.protocol import Launch, View
from ..backends.streams import StreamBackend
from ..compiler.control import FAULTS, SCALE, TAKEN
from ..compiler.kernel import Kernel
from ..language.graph import live
from .held import Row

MATH, SKIP, FAULT, COMMIT = range(4)  # the turns. A later verdict replaces an earlier one


class Control:
    """The words that the device gets for a step: the verdict, data, and jobs."""

    def __init__(self, backend: StreamBackend) -> None:
        self.backend, self._mailbox = backend, backend.mailbox(64)
        self.clear()

    def clear(self) -> None:
        self._words = array("q", TAKEN)
        self._jobs: dict[tuple[int, Kernel], list[tuple[int, Mapping[str, int], Mapping[str, int]]]] = {}
        self.kept: list[object] = []  # what the jobs read

    def word(self, number: int) -> View:
        """Of the verdict, once it has been sent."""
        return self._mailbox.view.part(8 * number, "int64", (1,), (1,))

    def data(self, code: str, values: Any) -> int:
        """Returns its offset."""
        offset = 8 * len(self._words)
        self._words.frombytes(array(code, values).tobytes())
        return offset

    def add(self, turn: int, kernel: Kernel, given: Mapping[str, int], tiles: int = 1, **own: int) -> None:
        """`given` has positions and fields by label, and `own` offsets of `data`."""
        self._jobs.setdefault((turn, kernel), []).append((tiles, given, {"verdict": 0, "fault": 0, **own}))

    def send(self) -> list[Callable[[], object]]:
        """Returns what runs each turn."""
        words, launches = self._words, [list[Launch]() for _ in range(COMMIT + 1)]
        size = len(words) + sum(kernel.job_words * len(jobs) for (_, kernel), jobs in self._jobs.items())
        if len(self._mailbox.words) < size:
            self._mailbox = self.backend.mailbox(size + size // 4)
        base = self._mailbox.view.position
        for (turn, kernel), jobs in self._jobs.items():
            labels, start, first = [*(stream.label for stream in kernel.streams), *kernel.fields], len(words), 0
            for tiles, given, own in jobs:
                words.extend([first, *[given[label] if label in given else base + own[label] for label in labels]])
                first += tiles
            launches[turn].append(Launch(kernel, start, len(jobs), first, 0))
        self._mailbox.words[:size] = words
        self._mailbox.forget()
        self._mailbox.send()
        return [self.backend.prepare(own, self._mailbox) if own else int for own in launches]


class Faults:
    """Numbers what a device may find wrong with a step, for when the host learns of it."""

    def __init__(self) -> None:
        self._messages: list[tuple[str, ...]] = [(), ()]  # the parts around the detail
        self._firsts: dict[object, int] = {}

    def _first(self, key: object, messages: Callable[[], Sequence[tuple[str, ...]]]) -> int:
        if key not in self._firsts:
            self._firsts[key] = len(self._messages)
            self._messages += messages()
        return self._firsts[key]

    def of_indices(self, name: str, rows: int) -> int:
        return self._first(name, lambda: [("the index at place ", f' for "{name}" was not from 0 to {rows - 1}')])

    def of_math(self, row: Row) -> int:
        return self._first(row.math, lambda: [(message,) for message in _failures(row)])

    def message(self, verdict: int) -> str:
        detail, number = divmod(verdict, FAULTS)
        return str(detail - 1).join(self._messages[number])


def _failures(row: Row) -> list[str]:
    messages = []
    for guard in row.math.guards:
        names = sorted({node.label or node.op for node in live([guard]) if node in row.math.nodes and not node.args})
        where = f" at {guard.origin}" if guard.origin else ""
        messages.append(f"{' or '.join(names)} failed the test of {row.path.title}{where}")
    return messages + ["grad_scale was zero or not finite"] * (SCALE in row.leaves)
