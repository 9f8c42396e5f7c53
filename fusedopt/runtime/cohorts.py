"""Sorts tensors into cohorts that take the same path through their rule, so that host math is done once for each."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..compiler.body import Body
from ..compiler.hoist import Hoisted
from ..compiler.plan import Stage
from ..language.recorder import Reads
from ..language.trace import Situation, Trace
from ..language.tracer import trace
from .hyper import Group, PerTensor, Settings, classes, is_scheduled, resolve, take_apart
from .tensors import FLOATS, Tensor

MAX_PATHS = 256  # remembered for one kind of tensor; past that, the oldest is traced again when it is needed


class Counts:
    """How often each layer has run for each tensor, and the unskipped steps, in one array so that one add moves all."""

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


class Path:
    """One way through a rule, and what has been made from it."""

    def __init__(self, title: str, traced: Trace) -> None:
        self.title = title
        self.trace = traced
        self.hoisted = Hoisted(traced)
        self.plans: dict[Hashable, list[Stage]] = {}
        self.bodies: dict[Hashable, Body] = {}


class Regroup(Exception):
    """A trace has read more of the shape than the cohorts were sorted by."""


class Paths:
    """The paths of one group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.reads = Reads.NOTHING
        self._known: dict[Hashable, list[Path]] = {}

    def candidates(self, tensor: Tensor, form: Hashable, evaluating: bool) -> list[Path]:
        return self._known.setdefault((form, tensor.dtype, self.reads.of(tensor.shard.shape), evaluating), [])

    def trace(self, situation: Situation, candidates: list[Path]) -> Path:
        path = Path(self.group.title, trace(self.group.layers, self.group.functions, situation))
        is_finer = path.trace.reads > self.reads
        if is_finer:
            self.reads = path.trace.reads
            self._known.clear()
        candidates[:] = [path, *candidates[: MAX_PATHS - 1]]
        if is_finer:
            raise Regroup
        return path


class Cohort:
    """Tensors with equal hyperparameters and counts, and alike in all that their rule has read of them."""

    def __init__(self, paths: Paths, tensors: list[Tensor], counts: Counts, evaluating: bool) -> None:
        self.group, self.tensors = paths.group, tensors
        self.first_count = tensors[0].index * counts.depth
        self.path: Path | None = None
        self.scalars: tuple[float, ...] = ()
        self.hyper: dict[str, Any] = {}  # this step's plain values
        self._paths, self._counts, self._evaluating = paths, counts, evaluating
        self._source: object = None
        self._values: dict[str, Any] = {}
        self._scheduled: list[str] = []
        self._floats: list[float] = []
        self._form: Hashable = None

    def advance(self, settings: Settings, called: dict[int, Any], grad_scale: float) -> Path:
        """Find the path of the coming step, and its `scalars`. Range checks raise here."""
        source = settings.values[self.group]
        if source is not self._source or self._scheduled:
            self._read(source, called)
        path = self.path
        if path is not None:
            scalars = path.hoisted.evaluate(self._floats, self._counts.words, self.first_count, grad_scale)
            if scalars is not None:
                self.scalars = scalars
                return path
        self.path = self._search(grad_scale)
        return self.path

    def _read(self, source: dict[str, Any], called: dict[int, Any]) -> None:
        if source is not self._source:
            self._source, index = None, self.tensors[0].index
            self._values = {n: v.values[index] if type(v) is PerTensor else v for n, v in source.items()}
            self._scheduled = [n for n, v in self._values.items() if type(v) is not float and is_scheduled(v)]
        steps, values = self._counts.steps, self._values
        self.hyper = values | {name: resolve(name, values[name], steps, called) for name in self._scheduled}
        self._floats = []
        form = take_apart(self.hyper.values(), self._floats)
        if form != self._form:
            self.path, self._form = None, form
        self._source = source

    def _search(self, grad_scale: float) -> Path:
        leader = self.tensors[0]
        arguments = self._floats, self._counts.words, self.first_count, grad_scale
        candidates = self._paths.candidates(leader, self._form, self._evaluating)
        path = next((path for path in candidates if path.hoisted.evaluate(*arguments) is not None), None)
        if path is None:
            counts = self._counts.by_tensor[leader.index].tolist()
            eps, shape = FLOATS[leader.dtype], leader.shard.shape
            situation = Situation(leader.name, shape, eps, self.hyper, counts, grad_scale, self._evaluating)
            path = self._paths.trace(situation, candidates)
        scalars = path.hoisted.evaluate(*arguments)
        assert scalars is not None, "a trace holds for the step that it was made on"
        self.scalars = scalars
        return path


class Roster:
    """The cohorts of the tensors that take part in a step."""

    def __init__(
        self, paths: Sequence[Paths], present: Sequence[object], settings: Settings, counts: Counts, evaluating: bool
    ) -> None:
        """`present` has None for a tensor that sits the step out, and else anything that sets tensors apart."""
        self.split = settings.split
        self.cohorts: list[Cohort] = []
        self._counts, self._reads = counts, [(own, own.reads) for own in paths]
        numbers = counts.by_tensor.tolist()
        for own in paths:
            varying = [classes(value) for value in settings.values[own.group].values() if type(value) is PerTensor]
            members: dict[Hashable, list[Tensor]] = {}
            for tensor in (tensor for tensor in own.group.tensors if present[tensor.index] is not None):
                i = tensor.index
                key = (
                    present[i],
                    tensor.dtype,
                    own.reads.of(tensor.shard.shape),
                    *numbers[i],
                    *[v[i] for v in varying],
                )
                members.setdefault(key, []).append(tensor)
            self.cohorts += [Cohort(own, tensors, counts, evaluating) for tensors in members.values()]
        # The first cohort to reach the model's state decides it, and a latecomer must not start it afresh.
        self.cohorts.sort(key=self._rank)
        pairs = [(tensor.index, cohort.tensors[0].index) for cohort in self.cohorts for tensor in cohort.tensors[1:]]
        self._followers, self._leaders = np.array(pairs, np.intp).reshape(-1, 2).T

    def _rank(self, cohort: Cohort) -> tuple[int, int]:
        return -self._counts.of(cohort.tensors[0]), cohort.tensors[0].index

    def still_holds(self) -> bool:
        """After steps of other rosters, which may have moved some tensors of a cohort and not others."""
        if sorted(self.cohorts, key=self._rank) != self.cohorts:
            return False
        counts = self._counts.by_tensor
        return all(own.reads == reads for own, reads in self._reads) and (
            not len(self._followers) or bool((counts[self._followers] == counts[self._leaders]).all())
        )
