"""Times a rule's step in turns with a kernel that only moves as many bytes."""

import math
import os
import statistics
import time
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from ..inspection.dry import dry_runtime
from ..inspection.explanation import bytes_moved
from ..inspection.words import size
from ..language import Expr, Rule, State, rule
from ..language.extents import Shape
from ..optimizer import Optimizer
from ..transfer import to_device
from .terminal import progress

_WARM_UP = 2  # the first steps compile, and touch the state's pages
_MOVER_BYTES = 28


class Timing(NamedTuple):
    """Medians."""

    device: str
    seconds: float
    moved: float
    speed: float  # in bytes a second
    memory_speed: float


@rule
def _mover(p: Expr, g: Expr, s: State) -> Expr:
    s.a += g
    s.b += g
    return p + g


class _Runner:
    def __init__(self, rule: Any, backend: str, dtype: str, shape: Shape, **options: Any) -> None:
        random = np.random.default_rng(0)
        arrays: list[Any] = [np.asarray(random.standard_normal(shape, np.float32), dtype) for _ in range(2)]
        param, grad = to_device(arrays) if backend == "opencl" else arrays
        optimizer = Optimizer(param, rule, **options)
        self.runtime, self._step = optimizer._runtime, optimizer.bind(grad)
        self._wait = param.queue.finish if backend == "opencl" else lambda: None

    def __call__(self) -> tuple[float, float]:
        """The seconds that one step takes, and the bytes that it moves, which some rules vary from step to step."""
        start = time.perf_counter()
        self._step()
        self._wait()
        return time.perf_counter() - start, bytes_moved(self.runtime.preview().program)


def measure(
    rule: Rule, backend: str, dtype: str, shape: Shape, steps: int, threads: int | None, **options: Any
) -> Timing:
    planned = bytes_moved(dry_runtime(rule, backend, dtype, shape, **options).preview().program)
    needed = 2 * planned + 8 * math.prod(shape)
    if hasattr(os, "sysconf") and needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"this needs up to {size(needed)}, but the machine has {size(memory)}. Give a smaller --shape."
        )
    runner = _Runner(rule, backend, dtype, shape, threads=threads, **options)
    # A rule's first step may do little but start its state, so a later one sets the size.
    usual = max(runner()[1] for _ in range(_WARM_UP))
    mover = _Runner(_mover, backend, "float32", (max(int(usual) // _MOVER_BYTES, 1),), threads=threads)
    own, plain = zip(*[(runner(), mover()) for _ in progress(range(_WARM_UP + steps))][_WARM_UP:], strict=True)
    seconds, moved = map(statistics.median, zip(*own, strict=True))
    speeds = (statistics.median(nbytes / taken for taken, nbytes in turns) for turns in (own, plain))
    return Timing(runner.runtime.backend.device, seconds, moved, *speeds)
