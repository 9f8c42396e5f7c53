"""Keeps signals and forks from leaving a step half done or an optimizer locked."""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

# Ctrl-C, and the notices on which a job is expected to save a checkpoint and stop.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_LOCKS: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers of those signals run when the block ends."""
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    held: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, held.setdefault)
        yield
    finally:
        for number in reversed(handlers):
            signal.signal(number, handlers[number])
        for number, frame in held.items():
            handlers[number](number, frame)


def new_lock() -> "threading.RLock":
    """A lock that a forked child finds free, even if a thread that did not come along held it."""
    lock = threading.RLock()
    _LOCKS.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _LOCKS:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
