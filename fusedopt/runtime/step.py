"""What is fixed when a step begins: its parameters, counts, hyperparameters and gradient scale."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import Backend, Unusable, View
from ..compiler.control import Leaf
from ..language.graph import Node, live
from .hyper import Settings, Values, is_per_tensor
from .tensors import Tensor

ANY_SCALE = 2.0  # in place of one that the host does not read. All that it asks of a scale is whether it is 1

Action = Callable[[], object]


class Counts:
    """How often each layer of a rule has run for each tensor, and last how many steps were taken, in one buffer."""

    def __init__(self, tensors: int, depth: int) -> None:
        self.depth = depth
        self.all, self.moves = np.zeros((2, tensors * depth + 1), np.int64)  # a step adds `moves`
        self.by_tensor = self.all[:-1].reshape(tensors, depth)  # the outermost layer first
        self.words = self.all.data  # gives Python ints, and quickly
        self.version = 0  # grows when they change in a way that may part tensors whose counts were equal

    def of(self, tensor: Tensor) -> int:
        return self.words[tensor.index * self.depth]


class Number(NamedTuple):
    """A user's array of one value, which kernels read where it is."""

    backend: Backend
    view: View
    array: Any = None  # that keeps it alive


def number_on(backends: Sequence[Backend], array: Any) -> Number | None:
    """Where kernels can read an array of one value. None if the host must."""
    for backend in backends if hasattr(array, "shape") else ():
        try:
            view = backend.own(array)
        except Unusable:
            continue
        if view and view.dtype in ("float32", "float64") and math.prod(view.shape) == 1:
            return Number(backend, view._replace(shape=(1,), strides=(1,), base=array), array)
    return None


class Step:
    """One step, from its beginning to its report. It may be applied in several parts."""

    grad_scale = 1.0
    scale: Number | None = None  # the true one, if only a device knows it
    skip: Number | None = None  # a flag on a device that skips the step
    evaluating = skipped = has_ended = is_captured = False
    advances = True  # whether the count that schedules get moves when it ends
    verdicts: Sequence[Callable[[], np.ndarray]] = ()  # of devices: not zero if they skipped it
    verdict: Number | None = None  # where a device keeps the latest of them, until the next part
    stepped: list[Any]  # the parameters that take part, if the state is watched
    commit: Sequence[Action] = ()  # what advances the counts that users see, if those are elsewhere
    is_native = True  # whether that runs no Python
    is_trial = False  # whether it is only checked, and not taken

    def __init__(self, settings: Settings, counts: Counts, params: list[Any], varying: "Varying | None") -> None:
        self.settings, self.counts, self.params, self.varying = settings, counts, params, varying
        self.values: Any = settings.values if varying is None else varying
        self.totals: dict[str, list[Callable[[], Any]]] = {}  # of the reports, from each part

    def take_from_scaler(self, grad_scale: Any, skip: Any, backends: Sequence[Backend]) -> None:
        """Set the scale, and a flag that skips the step unless it is zero. Those on `backends` are left there."""
        self.scale, self.skip = number_on(backends, grad_scale), number_on(backends, skip)
        if skip is not None and not self.skip:
            if self.is_captured:
                raise refusal("whether to skip it is known on the host. Give a float32 tensor on the device.")
            self.skipped = bool(number_in(skip) if hasattr(skip, "shape") else skip)
        self.grad_scale = ANY_SCALE if self.scale or self.skipped else _checked(grad_scale)

    def stop_guessing(self) -> bool:
        """Read the true values of hyperparameters on a device from now on. Returns whether any was guessed."""
        return self.varying is not None and self.varying.stop_guessing()

    def values_for(self, tensor: Tensor) -> Values:
        values: Values = self.values[self.settings.which[tensor.index]]
        return values

    def true_floats(self, tensor: Tensor, roots: Sequence[Node]) -> list[float]:
        """The tensor's hyperparameters, with no guess among those that `roots` depend on. It may wait for a device."""
        floats = [*self.values_for(tensor).floats]
        held = {} if self.varying is None else self.varying.held.get(self.settings.which[tensor.index], {})
        for node in live(roots) if held else ():
            if node.op == "hyper" and (number := held.get(("hyper", node.attr))):
                floats[node.attr] = float(number.backend.peek(number.view)[0])
        return floats

    def has_scheduled(self, tensor: Tensor, *roots: Node) -> bool:
        """Whether a schedule's value goes into any of these nodes of the tensor's path."""
        names = self.settings.values[self.settings.which[tensor.index]].varying
        used = [node.label or "" for node in live(roots) if node.op == "hyper"] if names else []
        return any(label.startswith(name) for label in used for name in names)


class Varying(dict[int, Values]):
    """A step's hyperparameters, where some are schedules or arrays of one number. Each is read when first needed.

    To read an array on a device would make the host wait. So the host picks the path by a guess, which is the value
    that it read last, and the device redoes the math that depends on it, range checks included.
    """

    backends: Sequence[Backend] = ()  # whose arrays are guessed
    is_captured = False

    def __init__(self, given: list[Values], steps: int, scheduled: dict[int, Any], guesses: dict[Any, float]) -> None:
        """`scheduled` has the values, by `id`, of the schedules that need not be called."""
        self._given, self._steps, self.scheduled, self._guesses = given, steps, scheduled, guesses
        self.held: dict[int, dict[Leaf, Number]] = {}  # what stands behind the guesses in each set of values
        self.arrays: dict[int, dict[int, Any]] = {}  # all arrays of one number in each set, by place, guessed or not
        self._may_guess, self._has_guessed = True, False

    def __missing__(self, i: int) -> Values:
        own = self._given[i]
        if own.varying:
            own = Values(own.named, lambda name, value, place: self._read(i, name, value, place))
        return self.setdefault(i, own)

    def _read(self, i: int, name: str, value: Any, place: int) -> Any:
        if callable(value) and not hasattr(value := self._ask(name, value), "shape"):
            return value
        self.arrays.setdefault(i, {})[place] = value
        key, number = (i, name, place), number_on(self.backends, value)
        is_guessed = number and self._may_guess and math.isfinite(self._guesses.get(key, math.nan))
        # Without float64, a device might not agree with the host on a branch. So it redoes only what is guessed.
        if number and (is_guessed or not number.backend.lags):
            self.held.setdefault(i, {})["hyper", place] = number
        if is_guessed:
            self._has_guessed = True
            return self._guesses[key]
        found = float(number.backend.peek(number.view)[0]) if number else number_in(value)
        self._guesses[key] = found if type(found) is float else math.nan
        return found

    def _ask(self, name: str, schedule: Callable[[int], Any]) -> Any:
        """Call a schedule, once in a step, and check what it gives."""
        if self.is_captured:
            raise refusal(f"{name} is computed on the host, which a replay skips. Hold it in a tensor on the device.")
        if id(schedule) not in self.scheduled:
            result = schedule(self._steps)
            if callable(result) or is_per_tensor(result) or result is None:
                raise TypeError(f"the schedule of {name} returned {type(result).__name__}. It must return a number.")
            self.scheduled[id(schedule)] = result
        return self.scheduled[id(schedule)]

    def stop_guessing(self) -> bool:
        if not self._has_guessed:
            return False
        self._may_guess = self._has_guessed = False
        self.held.clear()
        self.clear()
        return True


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"this step cannot be captured in a CUDA graph: {reason} Nothing was updated.")


def number_in(array: Any) -> Any:
    """The value of an array that has one. pyopencl's have no `item`."""
    return (array if hasattr(array, "item") else array.get()).item()


def _checked(grad_scale: Any) -> float:
    if getattr(grad_scale, "shape", None) in ((), (1,)):
        grad_scale = number_in(grad_scale)
    if not isinstance(grad_scale, numbers.Real):
        raise TypeError(f"grad_scale must be a number, not {type(grad_scale).__name__}. Nothing was updated.")
    if not math.isfinite(grad_scale) or grad_scale == 0:
        raise ValueError(f"grad_scale must be finite and not zero, but is {grad_scale}. Nothing was updated.")
    return float(grad_scale)
