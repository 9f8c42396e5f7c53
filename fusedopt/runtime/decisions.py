"""Runs the small kernels by which a device decides on a step: whether it is skipped, and its step-wide values.

They leave a verdict in the device's memory. A GPU's kernels look at it themselves, so the host queues the whole step
and reads it later. On any other back end the host reads it at once. compiler/control.py has the kernels.
"""

import functools
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
from .tensors import new_arrays

MATH, SKIP, FAULT, COMMIT = range(4)  # when a job runs. A later verdict replaces an earlier one


class Control:
    """The words that one device gets for a step: the verdict, data, and the jobs of the small kernels."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._mailbox = backend, backend.mailbox(64)

    def start(self) -> None:
        self._words = array("q", TAKEN)
        self._jobs: dict[tuple[int, Kernel], list[tuple[int, Mapping[str, int], Mapping[str, int]]]] = {}

    def word(self, number: int) -> View:
        """A word of the verdict, once it has been sent."""
        return self._mailbox.view.part(8 * number, "int64", (1,), (1,))

    def data(self, code: str, values: Any) -> int:
        """Add values for a job to read. Returns their offset."""
        offset = 8 * len(self._words)
        self._words.frombytes(array(code, values).tobytes())
        return offset

    def add(self, when: int, kernel: Kernel, given: Mapping[str, int], tiles: int = 1, **own: int) -> None:
        """Add a job. `given` has positions and fields by label, and `own` offsets of `data`."""
        self._jobs.setdefault((when, kernel), []).append((tiles, given, {"verdict": 0, "fault": 0, **own}))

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

    controls: list[Control]
    before: list[Action]  # the step's instructions up to the verdict
    after: list[Action]  # those that follow its writes
    may_skip: bool
    waits: bool  # whether the host must know the verdict before the writes
    kept: object  # what the jobs read


class Decider:
    """Prepares the decisions of one optimizer, and numbers the faults that a device may find."""

    def __init__(self) -> None:
        self._controls = functools.cache(Control)
        self._messages: list[tuple[str, ...]] = [(), ()]  # of each fault: the parts around its detail
        self._firsts: dict[object, int] = {}

    def fault(self, verdict: int) -> str:
        """What was wrong with a step whose verdict is above 1."""
        detail, number = divmod(verdict, FAULTS)
        return str(detail - 1).join(self._messages[number])

    def decide(self, step: Step, selection: Selection, replays: Replays | None, ends: bool) -> Decision | None:
        """None for a step that leaves nothing to the devices."""
        program, maths = selection.program, maths_of(step, selection, bool(replays))
        unchecked = [index for index in selection.sparse.values() if index.bad]
        skips = bool(step.skip or (program.checks_gradients and program.tables))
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
        kept: dict[tuple[int, Control], Number] = {}
        fault = {"fault": replays.fault.position} if replays and step.is_captured else {}

        def position(number: Number, control: Control) -> int:
            key = number.view.position, control
            return (kept.get(key) or kept.setdefault(key, _on(control.backend, number))).view.position

        def veto(control: Control, when: int, number: Number, **given: int) -> None:
            kernel = veto_kernel(control.backend.target, number.view.dtype, when == FAULT)
            control.add(when, kernel, {"source": position(number, control), **given})

        for control in controls:
            control.start()
            for number in [step.skip, replays and replays.retired]:
                if number:
                    veto(control, SKIP, number)
            for index in unchecked:
                name, rows = index.tensor.name, index.tensor.shape[0]
                first = self._first(name, [("the index at place ", f' for "{name}" was not from 0 to {rows - 1}')])
                veto(control, FAULT, Number(index.tensor.backend, index.bad), first_fault=first, **fault)  # type: ignore[arg-type]
            if replays:
                moves = control.data("q", step.counts.moves.tobytes())
                given = {"counts": replays.counts.position}
                control.add(COMMIT, commit_kernel(control.backend.target), given, len(step.counts.moves), moves=moves)
        for control, (mailbox, _, table) in zip(controls, selection.mailboxes, strict=False):
            if NONFINITE in table.totals:
                veto(control, SKIP, Number(table.backend, table.view(table.totals[NONFINITE])))
            for own in (own for own in maths if own.math.kernel(table.backend.target).streams):
                given = {stream_of(leaf): position(number, control) for leaf, number in own.leaves.items()} | fault
                self._add_math(control, step, selection, own, given, mailbox.view.position, replays)
                mailbox.forget()
        sent = [control.send() for control in controls]
        step.verdict = Number(backends[0], controls[0].word(0)) if may_skip and not waits else None
        before = [*(own[MATH] for own in sent), *program.reading, *(own[t] for own in sent for t in (SKIP, FAULT))]
        return Decision(controls, before, [own[COMMIT] for own in sent], may_skip, waits, kept)

    def _add_math(
        self,
        control: Control,
        step: Step,
        selection: Selection,
        own: Math,
        given: dict[str, int],
        numbers: int,
        replays: Replays | None,
    ) -> None:
        scalars, depth = selection.scalars, step.counts.depth
        values, start = step.values[scalars.cases[own.case].values], scalars.cases[own.case].first * depth
        counts = tuple(step.counts.words[start : start + depth])
        if step.is_captured:
            refuse_changing_branches(own.path, own.math, tuple(values.floats), step.grad_scale, counts)
        given["first_fault"] = self._firsts.get(own.math) or self._first(own.math, _failures(own))
        given["count"] = numbers + 8 * own.case
        given["scalars"] = numbers + 8 * (len(scalars.cases) + scalars.offsets[own.case])
        given["counts"] = replays.counts.position + 8 * start if replays else 0
        known = control.data("d", own.math.known(values.floats, step.grad_scale, counts))
        control.add(MATH, own.math.kernel(control.backend.target), given, known=known)

    def _first(self, key: object, messages: Sequence[tuple[str, ...]]) -> int:
        """The number of the first of these faults."""
        if key not in self._firsts:
            self._firsts[key] = len(self._messages)
            self._messages += messages
        return self._firsts[key]


def maths_of(step: Step, selection: Selection, counts_too: bool) -> list[Math]:
    """The step-wide math that depends on numbers which only a device knows. There is none if the host knows all."""
    held, maths = step.varying.held if step.varying is not None else {}, []
    for case, (_, path, values) in enumerate(selection.scalars.cases if held or step.scale or counts_too else ()):
        assert path
        leaves = held.get(values, {}) | ({SCALE: step.scale} if step.scale else {})
        dtypes = {leaf: number.view.dtype for leaf, number in leaves.items()}
        if (key := (counts_too, *dtypes.items())) not in path.maths:
            math = path.maths[key] = DeviceMath(path.title, path.hoisted, path.trace.guards, dtypes, counts_too)
            is_held = [any(n.op == "hyper" and n in math.nodes for n in live([guard])) for guard in math.guards]
            math.branches = [
                g for g, own in zip(math.guards, is_held, strict=True) if own and not path.is_range_check(g)
            ]
        maths.append(Math(case, path, path.maths[key], leaves))
    return maths


def needs_true_values(step: Step, selection: Selection, counts_too: bool) -> bool:
    """Whether guesses will not do, as the host branches on one, scales a product by one, or fills state with one."""
    for _, path, math, _ in maths_of(step, selection, counts_too):
        needs = [(node, "to choose a branch (write it with fo.where)") for node in math.branches]
        needs += [(node, "to scale a matrix product") for node in selection.program.factors & math.nodes]
        if needs and step.is_captured:
            raise rule_error(
                f"{path.title} cannot be captured in a CUDA graph: the host needs this value, {needs[0][1]}, but it "
                "may change on the device between replays. Nothing was updated.",
                needs[0][0].origin,
            )
        if needs or (selection.new and not math.nodes.isdisjoint(path.trace.fills.values())):
            return True
    return False


def _on(backend: Backend, number: Number) -> Number:
    """The number, or a copy of it on that back end."""
    if backend is number.backend:
        return number
    (room,) = new_arrays(backend, [(number.view.dtype, (1,), (1,))])
    backend.copy(room, number.backend, number.view)
    return Number(backend, room)


def _failures(own: Math) -> list[tuple[str, ...]]:
    messages = []
    for guard in own.math.guards:
        names = sorted({node.label or node.op for node in live([guard]) if node in own.math.nodes and not node.args})
        where = f" at {guard.origin}" if guard.origin else ""
        messages.append(f"{' or '.join(names)} failed the test of {own.path.title}{where}")
    return [(message,) for message in messages + ["grad_scale was zero or not finite"] * (SCALE in own.leaves)]
