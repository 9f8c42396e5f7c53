"""Puts one optimizer's work in order, whichever stream and thread each piece of it comes from."""

import collections
from typing import Any

from .driver import Device, Event
from .libraries import Library


class Queue:
    def __init__(self, device: Device, library: Library) -> None:
        self.device, self.library = device, library
        self.has_work = False  # whether `done` marks the end of any yet
        self._kept: collections.deque[tuple[Event, Any]] = collections.deque()
        with device.current():
            self.done = Event(device)

    def turn(self) -> "Turn":
        return Turn(self)

    def is_capturing(self) -> bool:
        with self.device.current():
            return self.device.is_capturing(self.library.stream())

    def keep(self, arrays: Any) -> None:
        """Until the work so far is done: another library would reuse their memory without regard to our stream."""
        with self.turn() as turn:
            turn.refuse_capture()
            while self._kept and self._kept[0][0].has_passed():
                self._kept.popleft()
            event = Event(self.device)
            event.record(turn.stream)
            self._kept.append((event, arrays))

    def __del__(self) -> None:
        if self._kept:
            self._kept[-1][0].wait_in_finalizer()


class Turn:
    """In its block the device is current, and `stream`, the library's current one, follows the queue's earlier work."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._current = queue, queue.device.current()
        self._has_waited = False

    def __enter__(self) -> "Turn":
        queue = self._queue
        self._current.__enter__()
        try:
            self.stream = queue.library.stream()
            self.is_captured = queue.device.is_capturing(self.stream)
            # A capture can depend on nothing outside it: whoever starts one waits first.
            # The same handle need not be the same stream: one number stands for each thread's own.
            if queue.has_work and not self.is_captured:
                queue.done.hold_up(self.stream)
        except BaseException:
            self._current.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if not (self.is_captured or self._has_waited):
                self._queue.done.record(self.stream)
                self._queue.has_work = True
        finally:
            self._current.__exit__()

    def wait(self) -> None:
        """The last thing in a block: the host waits for all work so far."""
        self.refuse_capture()
        self._queue.device.wait_for(self.stream)
        self._has_waited = True

    def refuse_capture(self) -> None:
        if self.is_captured:
            raise RuntimeError(
                "this needs the host and the device to meet, which they cannot while a CUDA graph is being captured. "
                "Keep every array of the step on the device, and read state and reports outside the capture."
            )
