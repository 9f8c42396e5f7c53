"""NumPy's BLAS and LAPACK, on as many threads as the optimizer may use.

A BLAS's own threads spin for many milliseconds after each call, and would starve the kernels that run in between. So
the BLAS is held to one thread, and a batch is shared among threads that sleep when they are idle.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import threadpoolctl

from .protocol import View
from .routines import ArrayRoutines

_WORK_FOR_A_THREAD = 1 << 21  # in multiplications: less takes about as long as waking one
_STRIP = 128  # the fewest rows of a triangle that are worth a product of their own
_PANEL = 256  # rows of a product that one thread takes, where there are too few matrices to go round


class _Process:
    """What all optimizers share. A forked child makes its own."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), "fusedopt-blas")
        self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()
        self._users = 0
        self._limit: Any = None

    @contextlib.contextmanager
    def serial_blas(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit = self._blas.limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


@functools.cache
def _process(pid: int) -> _Process:
    return _Process()


class BlasRoutines(ArrayRoutines):
    def __init__(self, array: Callable[[View], np.ndarray], threads: Callable[[], int]) -> None:
        super().__init__(np, array)
        self._threads = threads

    def _strips(self, out: Any, length: int, precision: str | None) -> int:
        return min(length // _STRIP, 8)

    def _products(
        self, pieces: list[list[Any]], precision: str | None, symmetric: bool, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        if sum(len(out) for out, *_ in pieces) < self._threads():
            pieces = [
                [out[:, rows], a[:, rows], b, *(c[:, rows] for c in addend)]
                for out, a, b, *addend in pieces
                for rows in (slice(first, first + _PANEL) for first in range(0, out.shape[1], _PANEL))
            ]
        super()._products(pieces, precision, symmetric, alpha, beta)

    def _each(self, function: Callable[..., None], pieces: list[list[Any]]) -> None:
        tasks = []
        for arrays in pieces:
            work = arrays[0][0].size * max(min(array.shape[1:]) if array.ndim > 2 else 1 for array in arrays)
            size = -(-_WORK_FOR_A_THREAD // max(work, 1))
            tasks += [[array[first : first + size] for array in arrays] for first in range(0, len(arrays[0]), size)]
        numbers = itertools.count()

        def take_turns() -> None:
            with np.errstate(all="ignore"):
                while (number := next(numbers)) < len(tasks):
                    function(*tasks[number])

        process = _process(os.getpid())
        with process.serial_blas():
            helpers = [process.pool.submit(take_turns) for _ in range(min(self._threads(), len(tasks)) - 1)]
            try:
                take_turns()
            finally:
                wait(helpers := [helper for helper in helpers if not helper.cancel()])
            for helper in helpers:
                helper.result()
