"""A step that is ready to run: its table of jobs, its scratch memory, and the calls that launch it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..backends.protocol import ITEMSIZE, Backend, Launch, View
from ..compiler.loops import Looped
from ..compiler.plan import NONFINITE
from .feed import Feed
from .jobs import Block, Job, Part, Planner, Round, Source, Spot, Sum

Action = Callable[[], object]
# Adds ("add") or takes the largest ("max") of each array across processes, in place. All of them call it alike.
Combine = Callable[[str, list[np.ndarray]], None]


class Program:
    def __init__(self, backend: Backend, planner: Planner, parts: Sequence[Part], combine: Combine | None) -> None:
        self.parts = parts
        self.launches: list[list[Job]] = []  # in order; the jobs of one share a kernel
        self.reading: list[Action] = []  # up to the decision to skip, if there is one
        self.writing: list[Action] = []
        self._backend, self._combine, self._wide = backend, combine, backend.target.wide
        self._make_mailbox(planner)
        rounds = list(planner.rounds(parts))
        views = backend.allocate([block.size for block in planner.blocks]) if planner.blocks else []
        self._memory |= dict(zip(planner.blocks, views, strict=True))
        self.scratch_bytes = sum(block.size for block in planner.blocks)
        self.reports = {key: self._view(total) for key, total in planner.model.items() if isinstance(key, str)}
        self.nonfinite = backend.array(self._view(planner.model[NONFINITE])) if NONFINITE in planner.model else None
        self._assemble(rounds)
        self.is_native = backend.native and len(self.writing) <= 1
        self._moves = -1

    def load(self, feed: Feed, scalars: Sequence[float], counts: Sequence[int]) -> None:
        """Give it this step's addresses, step-wide values, and each part's count."""
        if self._moves != feed.moves:
            self._table.words[self._patched] = feed.matcher.addresses[self._arrays]
            self._table.send()
            self._moves = feed.moves
        self._scalars[:] = scalars
        if counts:
            self._counts[:] = counts
        if self._backend.queued:
            self._mailbox.send()

    def _make_mailbox(self, planner: Planner) -> None:
        block, word, at = Block(), ITEMSIZE[self._wide], 0
        for i, part in enumerate(self.parts):
            planner.scalars[part] = Spot(block, 8 * len(self.parts) + at * word), Spot(block, 8 * i)
            at += len(part.path.hoisted.scalars) if part.path else 0
        self._mailbox = self._backend.mailbox(len(self.parts) + at + 1)
        self._counts = self._mailbox.words[: len(self.parts)]
        self._scalars = self._mailbox.words[len(self.parts) :].view(self._wide)[:at]
        self._memory = {block: self._mailbox.view}

    def _assemble(self, rounds: list[Round]) -> None:
        words: list[int] = []
        patches: list[tuple[int, int]] = []
        waves = [[_by_kernel(jobs) for jobs in (turn.fills, turn.jobs, turn.totals)] for turn in rounds]
        launches = [[self._launch(jobs, words, patches) for wave in own for jobs in wave] for own in waves]
        self._table = self._backend.mailbox(len(words) + 1)
        self._table.words[:-1] = words
        self._patched, self._arrays = np.array(patches, np.intp).reshape(-1, 2).T.copy()
        self.counts_steps = any(o.role == "count" for jobs in self.launches for o in jobs[0].looped.streams)
        pending: list[Launch] = []
        for turn, own in zip(rounds, launches, strict=True):
            pending += own
            shared = turn.shared if self._combine else []
            if pending and (shared or turn.decides or turn is rounds[-1]):
                self.writing.append(self._backend.prepare(pending, self._table))
                pending = []
            for kind in sorted({total.kind for total in shared}):
                assert self._combine
                arrays = [self._backend.array(self._view(total)) for total in shared if total.kind == kind]
                self.writing.append(functools.partial(self._combine, kind, arrays))
            if turn.decides:
                self.reading, self.writing = self.writing, []

    def _launch(self, jobs: list[Job], words: list[int], patches: list[tuple[int, int]]) -> Launch:
        kernel, start, tiles = jobs[0].looped.kernel, len(words), 0
        sources = [[self._place(source) for source in job.sources] for job in jobs]
        for job, own in zip(jobs, sources, strict=True):
            patches += [(at, source) for at, source in enumerate(own, len(words) + 1) if isinstance(source, int)]
            words += [tiles, *[0 if isinstance(source, int) else source.address for source in own], *job.fields]
            tiles += job.layout.tiles
        self.launches.append(jobs)
        traffic = sum(job.values for job in jobs) * max(kernel.bytes_per_element, 8)
        return Launch(kernel, start, tiles, int(traffic), sources)

    def _place(self, source: Source) -> View | int:
        return self._memory[source.block].part(source.offset, "uint8", (), ()) if isinstance(source, Spot) else source

    def _view(self, total: Sum) -> View:
        return self._memory[total.block].part(0, self._wide, (total.kept,), (1,))


def _by_kernel(jobs: list[Job]) -> list[list[Job]]:
    groups: dict[Looped, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.looped, []).append(job)
    return list(groups.values())
