"""Turns launches over tables of jobs into OpenCL launches, each of which takes one buffer for each stream."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ...codegen.opencl import OFFSET_BITS
from ..protocol import Launch, Mailbox, View
from .programs import Program
from .timeline import Timeline
from .views import Viewer


class DeviceMailbox(Mailbox):
    def __init__(self, words: int, view: View, timeline: Timeline) -> None:
        super().__init__(np.zeros(words, np.int64), view)
        self.sends = 0
        self._timeline = timeline

    def send(self) -> None:
        self.sends += 1
        if self.words.size:
            self._timeline.enqueue(
                cl.enqueue_copy, self.view.base, self.words.copy(), dst_offset=self.view.address, is_blocking=False
            )


class _Run(NamedTuple):
    """Consecutive jobs whose buffers agree."""

    program: Program
    tiles: int
    jobs: tuple[cl.Buffer, np.int64, np.int32]  # the table, the first job's word, and how many there are
    handles: list[int]  # of the buffers, so that none of the user's is kept alive


class Launcher:
    def __init__(
        self, launches: Sequence[tuple[Launch, Program]], table: DeviceMailbox, viewer: Viewer, timeline: Timeline
    ) -> None:
        self._launches, self._table, self._viewer, self._timeline = launches, table, viewer, timeline
        self._runs: list[_Run] = []
        self._sends = -1

    def __call__(self) -> None:
        if self._sends != self._table.sends:
            self._runs = [run for launch, program in self._launches for run in self._split(launch, program)]
            self._sends = self._table.sends
        for program, tiles, jobs, handles in self._runs:
            # The values of a sparse gradient that lists no rows lie in no buffer.
            buffers = [cl.MemoryObject.from_int_ptr(handle) if handle else None for handle in handles]
            self._timeline.enqueue(program.launch, tiles, (*jobs, *buffers))

    def _split(self, launch: Launch, program: Program) -> Iterator[_Run]:
        words, view = launch.kernel.job_words, self._table.view
        rows = self._table.words[launch.start :][: launch.jobs * words].reshape(-1, words)
        buffers = rows[:, 1 : 1 + len(launch.kernel.streams)] >> OFFSET_BITS
        firsts = [0, *(np.flatnonzero((buffers[1:] != buffers[:-1]).any(axis=1)) + 1).tolist()]
        for first, end in itertools.pairwise([*firsts, launch.jobs]):
            tiles = (rows[end, 0] if end < launch.jobs else launch.tiles) - rows[first, 0]
            jobs = view.base, np.int64(view.address // 8 + launch.start + first * words), np.int32(end - first)
            yield _Run(program, int(tiles), jobs, [self._viewer.handles[number] for number in buffers[first].tolist()])
