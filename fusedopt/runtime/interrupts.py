"""Keeps signals and forks from leaving a step half done or an optimizer locked."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these functions in enums, at ten times the cost
import os
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..backends.signals import action_of, set_action

# Ctrl-C, and the notices on which a job is expected to save a checkpoint and stop.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS: list[int] = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_LOCKS: "weakref.WeakSet[Any]" = weakref.WeakSet()

_main_thread = threading.main_thread().ident
_held: dict[int, FrameType | None] = {}  # the signals that have come
_hold = _held.setdefault


class uninterrupted:
    """A block that holds those signals back from Python's handlers until it ends. Handlers in C are left alone."""

    __slots__ = ("_replaced",)

    def __enter__(self) -> None:
        self._replaced: list[tuple[int, Callable[..., object], Any]] = []
        if threading.get_ident() != _main_thread:  # no other runs handlers
            return
        try:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not _hold:
                    action = action_of(number)
                    self._replaced.append((number, handler, action))
                    try:
                        _signal.signal(number, _hold)
                    finally:
                        set_action(number, action, None)  # Python has just put its own there
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        """Each handler is put back, and gets its signal, even if another raises meanwhile."""
        if not self._replaced:
            return
        number, handler, action = self._replaced.pop()
        try:
            try:
                _signal.signal(number, handler)
            except BaseException:  # from a handler that was back already. Python calls those first
                _signal.signal(number, handler)
                raise
            finally:
                set_action(number, action, None)
        finally:
            try:
                if self._replaced:
                    self.__exit__()
            finally:
                if number in _held:
                    handler(number, _held.pop(number))


def new_lock() -> "threading.RLock":
    """A lock that a forked child finds free, even if a thread that did not come along held it."""
    lock = threading.RLock()
    _LOCKS.add(lock)
    return lock


def _after_fork() -> None:
    global _main_thread
    _main_thread = threading.get_ident()
    _held.clear()  # they were sent to the parent
    for lock in _LOCKS:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
