"""What is fixed when a step begins: its counts, its hyperparameters and its gradient scale."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..language.graph import Node, live
from .hyper import Settings, Values, clean, number_in, resolve, values_of
from .tensors import Tensor

ANY_SCALE = 2.0  # in place of one that the host does not read. All that it asks of a scale is whether it is 1


class Counts:
    """How often each layer has run for each tensor, and the unskipped steps, in one buffer: one add moves all."""

    def __init__(self, tensors: int, depth: int) -> None:
        self.depth = depth
        self.all = np.zeros(tensors * depth + 1, np.int64)
        self.by_tensor = self.all[:-1].reshape(tensors, depth)  # the outermost layer first
        self.words = self.all.data  # gives Python ints, and quickly

    @property
    def steps(self) -> int:
        return self.words[-1]

    def of(self, tensor: Tensor) -> int:
        return self.words[tensor.index * self.depth]

    def rows(self, indices: Sequence[int]) -> Iterator[tuple[int, ...]]:
        return zip(*self.by_tensor.take(indices, 0).T.tolist(), strict=True)


class Step:
    evaluating = skipped = has_ended = is_captured = False
    verdicts: Sequence[Callable[[], np.ndarray]] = ()  # of devices: not zero if they skipped it

    def __init__(
        self,
        settings: Settings,
        counts: Counts,
        grad_scale: Any = 1.0,
        scheduled: dict[int, Any] | None = None,
        skip: Any = None,
    ) -> None:
        """`scheduled` has the values, by `id`, of the schedules that need not be called."""
        self.settings, self.counts = settings, counts
        if skip is not None and (number_in(skip) if hasattr(skip, "shape") else skip):
            self.skipped, grad_scale = True, ANY_SCALE
        self.grad_scale = grad_scale if type(grad_scale) is float and grad_scale == 1.0 else _checked(grad_scale)
        self.totals: dict[str, list[Callable[[], np.ndarray]]] = {}  # of the reports, from each `apply`
        self.scheduled = scheduled = scheduled or {}
        self.values = _Resolved(settings.values, counts, scheduled) if settings.has_schedules else settings.values

    def assume(self, schedule: int, name: str, value: float) -> None:
        """Go by this value in place of that of the schedule with that `id`."""
        self.scheduled[schedule] = clean(name, value)
        self.values.clear()

    def values_for(self, tensor: Tensor) -> Values:
        return self.values[self.settings.rows[tensor.index]]

    def has_scheduled(self, tensor: Tensor, *roots: Node) -> bool:
        """Whether a schedule's value goes into any of these nodes of the tensor's path."""
        names = self.settings.values[self.settings.rows[tensor.index]].schedules
        used = [node.label or "" for node in live(roots) if node.op == "hyper"] if names else []
        return any(label.startswith(name) for label in used for name in names)


class _Resolved(dict[int, Values]):
    """A schedule is called once a step, and only if a tensor that takes part has it."""

    def __init__(self, values: list[Values], counts: Counts, scheduled: dict[int, Any]) -> None:
        self._values, self._counts, self._scheduled = values, counts, scheduled

    def __missing__(self, row: int) -> Values:
        own = self._values[row]
        now = {name: resolve(name, own.named[name], self._counts.steps, self._scheduled) for name in own.schedules}
        return self.setdefault(row, values_of(own.named | now) if now else own)


def _checked(grad_scale: Any) -> float:
    if getattr(grad_scale, "shape", None) in ((), (1,)):
        grad_scale = number_in(grad_scale)
    if not isinstance(grad_scale, numbers.Real):
        raise TypeError(f"grad_scale must be a number, not {type(grad_scale).__name__}. Nothing was updated.")
    if not math.isfinite(grad_scale) or grad_scale == 0:
        raise ValueError(f"grad_scale must be finite and not zero, but is {grad_scale}. Nothing was updated.")
    return float(grad_scale)
