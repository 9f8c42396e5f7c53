"""Finds the way that a step takes through a rule's plain `if`s, and traces the rule when that way is new."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..compiler.bodies import Bodies
from ..compiler.control import DeviceMath
from ..compiler.hoist import Hoisted
from ..compiler.moments import second_moments
from ..compiler.pipeline import Pipeline
from ..compiler.plan import Stage
from ..compiler.shard import Shard
from ..compiler.stacks import Stack
from ..language.capture import snapshot
from ..language.graph import Node
from ..language.paths import is_range_check, nearby_paths, trace
from ..language.recorder import Reads
from ..language.rule import Layer, title_of
from ..language.trace import Situation
from .hyper import Values
from .needs import Needs, ruins
from .step import Step
from .tensors import FLOATS, Tensor

MAX_PATHS = 256  # remembered for one kind of tensor; past that, the oldest is traced again when it is needed
MAX_KINDS = 1024  # likewise for a rule: a mask that grows with its tensors makes new ones throughout a run


class Path:
    """One way through a rule."""

    def __init__(
        self,
        layers: list[Layer],
        functions: Sequence[Callable[..., Any]],
        situation: Situation,
        form: Hashable,
        bodies: Bodies,
    ) -> None:
        self._given = given = layers, functions, situation
        self.title, self.trace, self.form = title_of(layers), trace(*given), form
        self._is_check = functools.cache(functools.partial(is_range_check, *given))
        self.hoisted = Hoisted(self.trace)
        self._bodies = bodies if self.trace.reads == Reads.SHAPE else None  # other shapes have the same stages
        self.pipelines: dict[Hashable, Pipeline] = {}
        self.entries: dict[Hashable, Any] = {}  # what has been planned for it, by the layouts of arrays and state
        self.maths: dict[Hashable, DeviceMath] = {}  # its step-wide math on a device, by the values that are there

    @functools.cached_property
    def second_moments(self) -> frozenset[str]:
        return second_moments(self.trace.stores, self.trace.result)

    @functools.cached_property
    def needs(self) -> Needs:
        """What this step, or another, needs of the slots' formats."""
        return Needs(self._given[0], nearby_paths(*self._given))

    @functools.cached_property
    def ruins(self) -> dict[str, str]:
        """The slots that this path itself needs in float32, and why."""
        return ruins(self.trace)

    @functools.cached_property
    def stack(self) -> Stack:
        return Stack(self.trace)

    def stays_in_place(self, shard: Shard) -> bool:
        """Whether it is a rule over matrices that can step this shard where it lies, as a part of a stack."""
        is_stack = shard.axes == (0,) and shard.shape[0] > 1 and 0 not in shard.shape
        return is_stack and bool(self.trace.shaped) and self.stack.suits(shard)

    def is_second_moment(self, slot: str) -> bool | None:
        """Whether the slot holds a second moment. None if this path does not store it."""
        return slot in self.second_moments if slot in self.trace.stores else None

    def is_range_check(self, guard: Node) -> bool:
        """Whether the condition's other outcome only raises an error."""
        return self._is_check(list(self.trace.guards).index(guard))

    def pipeline(self, key: Hashable, mode: str, stages: Callable[[], list[Stage]]) -> Pipeline:
        """The pipeline of those stages, which is made once for each key."""
        if key not in self.pipelines:
            self.pipelines[key] = Pipeline(self.title, mode, stages(), self.hoisted, self._bodies)
        return self.pipelines[key]

    def prepare(self, values: Values, grad_scale: float) -> Any:
        """The step-wide math that needs no count, or None if the hyperparameters lead to another path."""
        scale, prepared = values.prepared.get(self, (None, None))
        if scale != grad_scale:
            prepared = self.hoisted.prepare(values.floats, grad_scale) if values.form == self.form else None
            values.prepared[self] = grad_scale, prepared
        return prepared

    def scalars(self, tensor: Tensor, step: Step) -> Any:
        """The tensor's step-wide values, or None if its step takes another path."""
        prepared, counts = self.prepare(step.values_for(tensor), step.grad_scale), step.counts
        return None if prepared is None else self.hoisted.evaluate(prepared, counts.words, tensor.index * counts.depth)


class Paths:
    """The paths of one rule within its wrappers, which all groups that have that rule share."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self._functions = [snapshot(layer.definition.function) for layer in layers]
        self._known: dict[Hashable, list[Path]] = {}
        self._bodies = Bodies()

    def find(self, tensor: Tensor, step: Step) -> Path | None:
        """The path that the tensor takes, if it has been traced."""
        kind = step.values_for(tensor).form, tensor.dtype, step.evaluating
        for reads in Reads:
            for path in self._known.get((kind, reads.of(tensor.shard.shape)), ()):
                if path.scalars(tensor, step) is not None:
                    return path
        return None

    def forget_layouts(self) -> None:
        """Drop what has been planned for particular shapes. The traces stay."""
        for path in (path for known in self._known.values() for path in known):
            path.entries, path.pipelines = {}, {}

    def trace(self, tensor: Tensor, step: Step) -> Path:
        """Trace the path that the tensor takes. Range checks raise here."""
        values, shape = step.values_for(tensor), tensor.shard.shape
        counts, eps = step.counts.by_tensor[tensor.index].tolist(), FLOATS[tensor.dtype]
        situation = Situation(tensor.name, shape, eps, values.named, counts, step.grad_scale, step.evaluating)
        path = Path(self._layers, self._functions, situation, values.form, self._bodies)
        known = self._known.setdefault(((values.form, tensor.dtype, step.evaluating), path.trace.reads.of(shape)), [])
        known[:] = [path, *known[: MAX_PATHS - 1]]
        if len(self._known) > MAX_KINDS:
            del self._known[next(iter(self._known))]
        return path
