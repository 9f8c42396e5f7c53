"""Runs the small kernels by which a device decides on a step: whether it is skipped, and its step-wide values.

They leave a verdict in the device's memory. A GPU's kernels look at it themselves, so the host queues the whole step
and reads it later. On any other back end the host reads it at once. compiler/control.py has the kernels.
"""

import functools
import os
import warnings
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..backends.protocol import Backend, Launch, View
from ..compiler.control import FAULTS, SCALE, TAKEN, DeviceMath, Leaf, commit_kernel, stream_of, veto_kernel
from ..compiler.kernel import Kernel
from ..compiler.plan import NONFINITE
from ..language.errors import rule_error
from ..language.graph import live
from .paths import Path
from .replays import Replays, refuse_changing_branches
from .selection import Selection
from .step import Action, Number, Step, refusal
from .tables import Evaluation
from .tensors import new_arrays

MATH, SKIP, FAULT, COMMIT = range(4)  # when a job runs. A later verdict replaces an earlier one


class Control:
    """The words that one device gets for a step: the verdict, and the small kernels' jobs with their data."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._mailbox = backend, backend.mailbox(64)

    def start(self) -> None:
        self._words = array("q", TAKEN)
        self._jobs: dict[tuple[int, Kernel], list[tuple[int, dict[str, int], dict[str, int]]]] = {}
        self._numbers: dict[int, Number] = {}  # that the jobs read, by their first position

    def word(self, number: int) -> View:
        """A word of the verdict, once it has been sent."""
        return self._mailbox.view.part(8 * number, "int64", (1,), (1,))

    def position(self, number: Number) -> int:
        """Where this device can read the number. One that is on another device is copied."""
        if (key := number.view.position) not in self._numbers:
            if number.backend is not self.backend:
                (room,) = new_arrays(self.backend, [(number.view.dtype, (1,), (1,))])
                self.backend.copy(room, number.backend, number.view)
                number = Number(self.backend, room)
            self._numbers[key] = number
        return self._numbers[key].view.position

    def add(self, when: int, kernel: Kernel, given: dict[str, int], tiles: int = 1, **data: bytes) -> None:
        """Add a job. `given` has positions and fields by label, and `data` the streams that are sent with it."""
        offsets = {"verdict": 0, "fault": 0}
        for label, values in data.items():
            offsets[label] = 8 * len(self._words)
            self._words.frombytes(values)
        self._jobs.setdefault((when, kernel), []).append((tiles, given, offsets))

    def veto(self, when: int, number: Number, **given: int) -> None:
        """Add a job that skips the step unless the number is zero."""
        kernel = veto_kernel(self.backend.target, number.view.dtype, when == FAULT)
        self.add(when, kernel, {"source": self.position(number), **given})

    def send(self) -> list[Action]:
        """Returns what runs the jobs of each time."""
        words, launches = self._words, [list[Launch]() for _ in range(COMMIT + 1)]
        size = len(words) + sum(kernel.job_words * len(jobs) for (_, kernel), jobs in self._jobs.items())
        if len(self._mailbox.words) < size:
            self._mailbox = self.backend.mailbox(size + size // 4)
        base = self._mailbox.view.position
        for (when, kernel), jobs in self._jobs.items():
            labels, start, first = [*(stream.label for stream in kernel.streams), *kernel.fields], len(words), 0
            for tiles, given, own in jobs:
                words.extend([first, *[given[label] if label in given else base + own[label] for label in labels]])
                first += tiles
            launches[when].append(Launch(kernel, start, len(jobs), first, 0))
        self._mailbox.words[:size] = words
        self._mailbox.forget()
        self._mailbox.send()
        return [self.backend.prepare(own, self._mailbox) if own else int for own in launches]


class Math(NamedTuple):
    """The device's share of the step-wide math of one case."""

    case: int
    path: Path
    math: DeviceMath
    leaves: dict[Leaf, Number]


class Decision(NamedTuple):
    """All that the devices need to decide on a step, which they have been sent."""

    controls: Sequence[Control | Evaluation]
    before: list[Action]  # the step's instructions up to the verdict
    after: list[Action]  # those that follow its writes
    may_skip: bool
    waits: bool  # whether the host must know the verdict before the writes


class Faults:
    """Numbers the sources of the faults that a device may find, and keeps one that the user has yet to hear of."""

    def __init__(self) -> None:
        self.unraised = 0  # the verdict of an earlier step that had a fault, until a step has raised it
        self.unread: list[Callable[[], np.ndarray]] = []  # the verdicts that the host has yet to read
        self.replayed: list[Callable[[], np.ndarray]] = []  # where the replays of graphs leave a fault
        self._process = os.getpid()
        self._sources: dict[DeviceMath | tuple[str, int], int] = {}  # some math, or a table's name and rows

    def describe(self, verdict: int) -> str:
        """What was wrong with a step whose verdict is above 1."""
        detail, number = divmod(verdict, FAULTS)
        if isinstance(source := list(self._sources)[number], DeviceMath):
            return source.fault(detail)
        return f'the index at place {detail - 1} for "{source[0]}" was not from 0 to {source[1] - 1}'

    def number(self, source: DeviceMath | tuple[str, int]) -> int:
        return self._sources.setdefault(source, len(self._sources))

    def warn(self) -> None:
        """Warn of skipped steps when a run ends, as no later step will raise their error."""
        if not self._sources or self._process != os.getpid():  # a forked child must not touch the device
            return
        verdicts = (int(read()[0]) for read in (*self.unread, *self.replayed))
        if verdict := self.unraised or next((own for own in verdicts if own > 1), 0):
            message = f"the device skipped the last steps of this optimizer, as {self.describe(verdict)}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class Decider:
    """Prepares the decisions of one optimizer, and lives as long as that does."""

    def __init__(self) -> None:
        self.faults = Faults()
        self._controls = functools.cache(Control)
        weakref.finalize(self, self.faults.warn)

    def decide(
        self, step: Step, selection: Selection, replays: Replays | None, ends: bool, earlier: Number | None
    ) -> Decision | None:
        """None for a step that leaves nothing to the devices. A fault in the `earlier` verdict skips this step too."""
        program, maths = selection.program, maths_of(step, selection, bool(replays))
        unchecked = [(index.tensor, index.bad) for index in selection.sparse.values() if index.bad]
        skips = bool(step.skip or program.checks_gradients)
        if program.evaluations and not program.tables:
            if not (skips or unchecked or earlier or any(own.math.guards for own in maths)):
                return None
            decide = functools.partial(program.evaluations[0].decide, maths, earlier, self.faults.number)
            return Decision(program.evaluations[:1], [*program.reading, decide], [], True, skips)
        if not (skips or maths or unchecked or replays):
            return None
        backends = [table.backend for table in program.tables] or [(replays or step.skip).backend]  # type: ignore[union-attr]
        may_skip = skips or bool(unchecked) or any(own.math.guards or SCALE in own.leaves for own in maths)
        # A library's routine knows of no verdict, and only a product is safe on what skipped kernels left unwritten.
        waits = (skips and not ends) or any(op != "matmul" for _, op in program.routines)
        waits = may_skip and (waits or not all(own.is_async for own in backends) or bool(program.evaluations))
        if waits and step.is_captured:
            raise refusal("the rule sorts, and the host would have to know first whether the step is skipped.")
        controls = [Control(own) if step.is_captured else self._controls(own) for own in backends]

        def fault_of(source: DeviceMath | tuple[str, int]) -> dict[str, int]:
            lasting = {"fault": replays.fault.position} if replays and step.is_captured else {}
            return {"fault_source": self.faults.number(source), **lasting}

        for control in controls:
            control.start()
            for number in filter(None, [step.skip, replays.retired if replays else None]):
                control.veto(SKIP, number)
            for tensor, bad in unchecked:
                control.veto(FAULT, Number(tensor.backend, bad), **fault_of((tensor.name, tensor.shape[0])))
            if replays:
                kernel, moves = commit_kernel(control.backend.target), step.counts.moves
                control.add(COMMIT, kernel, {"counts": replays.counts.position}, len(moves), moves=moves.tobytes())
        for control, (mailbox, _, table) in zip(controls, selection.mailboxes, strict=False):
            if NONFINITE in table.totals:
                control.veto(SKIP, Number(table.backend, table.view(table.totals[NONFINITE])))
            for case, path, math, leaves in (own for own in maths if own.math.kernel(table.backend.target).streams):
                scalars, depth = selection.scalars, step.counts.depth
                floats, start = step.values[scalars.cases[case].values].floats, scalars.cases[case].first * depth
                counts = tuple(step.counts.words[start : start + depth])
                if step.is_captured:
                    refuse_changing_branches(path, math, tuple(floats), step.grad_scale, counts)
                given = {stream_of(leaf): control.position(number) for leaf, number in leaves.items()} | fault_of(math)
                given["count"] = mailbox.view.position + 8 * case
                given["scalars"] = mailbox.view.position + 8 * (len(scalars.cases) + scalars.offsets[case])
                given["counts"] = replays.counts.position + 8 * start if replays else 0
                known = array("d", math.known(floats, step.grad_scale, counts))
                control.add(MATH, math.kernel(table.backend.target), given, known=known.tobytes())
                mailbox.forget()
        sent = [control.send() for control in controls]
        before = [*(own[MATH] for own in sent), *program.reading, *(own[t] for own in sent for t in (SKIP, FAULT))]
        return Decision(controls, before, [own[COMMIT] for own in sent], may_skip, waits)


def maths_of(step: Step, selection: Selection, counts_too: bool) -> list[Math]:
    """The step-wide math that depends on numbers which only a device knows. There is none if the host knows all."""
    held, maths = step.varying.held if step.varying is not None else {}, []
    for case, (_, path, values) in enumerate(selection.scalars.cases if held or step.scale or counts_too else ()):
        assert path
        leaves = held.get(values, {}) | ({SCALE: step.scale} if step.scale else {})
        dtypes = {leaf: number.view.dtype for leaf, number in leaves.items()}
        if (key := (counts_too, *dtypes.items())) not in path.maths:
            path.maths[key] = DeviceMath(path.title, path.hoisted, path.trace.guards, dtypes, counts_too)
        maths.append(Math(case, path, path.maths[key], leaves))
    return maths


def needs_true_values(step: Step, selection: Selection, counts_too: bool) -> bool:
    """Whether guesses will not do, as the host branches on one, scales a product by one, or fills state with one."""
    for _, path, math, _ in maths_of(step, selection, counts_too):
        branches = [guard for guard in math.hyper_guards if not path.is_range_check(guard)]
        needs = [(node, "to choose a branch (write it with fo.where)") for node in branches]
        needs += [(node, "to scale a matrix product") for node in selection.program.factors & math.nodes]
        if needs and step.is_captured:
            raise rule_error(
                f"{path.title} cannot be captured in a CUDA graph: the host needs this value, {needs[0][1]}, but it "
                "may change on the device between replays. Nothing was updated.",
                needs[0][0].origin,
            )
        starts = [*path.trace.fills.values(), *live(path.trace.starts.values() if selection.sparse else ())]
        if needs or (selection.new and not math.nodes.isdisjoint(starts)):
            return True
    return False
