"""What the coming step would read, tensor by tensor, as NumPy arrays on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checkpoint.view import shown
from ..compiler.layout import dense_strides
from ..compiler.noise import Noise
from ..formats import FLOATS, ROUNDINGS, Narrow
from ..language.extents import ELEMENT, MODEL, domain, varies
from ..language.graph import Graph, Node, live
from ..language.primitives import interpret
from ..language.values import Value, leaf
from ..runtime.cohorts import Cohort, Paths, Regroup, Roster
from ..runtime.engine import Engine
from ..runtime.feed import Intake
from ..runtime.hyper import take_apart
from ..runtime.options import refuse_unsound
from ..runtime.sparse import Rows
from ..runtime.state import model_slot
from ..runtime.tensors import Tensor
from ..transfer import to_host


@dataclass(eq=False)
class Share:
    """One tensor's part in a step. Its arrays are fetched when they are needed, and not kept."""

    engine: Engine
    cohort: Cohort
    tensor: Tensor
    given: Any  # the gradient, as the user gave it
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        assert self.cohort.path
        self.path, self.trace = self.cohort.path, self.cohort.path.trace
        self.rows: np.ndarray | None = None  # of a sparse gradient: each once, in order
        self.shape = self.tensor.shape
        if isinstance(self.given, Rows):
            listed = np.asarray(to_host(self.given.indices), np.int64).reshape(-1)
            self.rows, self._places = np.unique(listed, return_inverse=True)
            self.shape = (len(self.rows), *self.shape[1:])
        slots = {name: slot for name, slot in self.trace.slots.items() if slot.extent == ELEMENT}
        is_double = any(self.engine.state.format_of(self.tensor, *item).name == "float64" for item in slots.items())
        self.compute = "float64" if is_double else self.tensor.compute

    def gradient(self, dtype: str) -> np.ndarray:
        if self.rows is None:
            return np.asarray(to_host(self.given)).astype(dtype, copy=False)
        total = np.zeros(self.shape, dtype)
        values = np.asarray(to_host(self.given.values)).astype(dtype, copy=False)
        np.add.at(total, self._places, values.reshape(len(self._places), *self.shape[1:]))
        return total

    def weight(self) -> np.ndarray:
        """The parameter, with the digits that a master copy or a Kahan sum keeps beside it."""
        engine, tensor = self.engine, self.tensor
        stored = self.listed(engine.backend.fetch(engine.params[tensor.index]))
        rounding, format = ROUNDINGS[engine.options.rounding], FLOATS[tensor.dtype]
        store = rounding.companion and tensor.slots.get(rounding.companion.slot)
        if not store or not isinstance(format, Narrow):
            return stored.astype(tensor.compute)
        kept = self.listed(engine.backend.fetch(engine.backend.array(store.views[0])))
        return _in_primitives(
            lambda *values: rounding.read(format, *values),
            stored.view(format.stored),
            kept.view(store.format.buffers[0].stored),
        )

    def state(self, name: str) -> np.ndarray:
        engine, extent = self.engine, self.trace.slots[name].extent
        shared = engine.state.model.get(model_slot(self.cohort.group, name)) if extent == MODEL else None
        store = shared or self.tensor.slots.get(name)
        if store and engine.state.is_used(self.tensor, store):
            return self.listed(np.asarray(to_host(shown(engine, self.tensor, store))), extent)
        fill = self.trace.fills.get(name)
        return np.array(self.cohort.scalars[self.path.hoisted.scalars[fill]] if fill else 0.0)

    def listed(self, values: np.ndarray, extent: int = ELEMENT) -> np.ndarray:
        """Those of a whole tensor's values that the step touches."""
        return values[self.rows] if self.rows is not None and varies(extent, 0) else values

    def index(self, place: Sequence[Any], extent: int = ELEMENT) -> str:
        """A place among the touched values, as an index into the parameter."""
        at = [int(self.rows[i]) if self.rows is not None and not axis else int(i) for axis, i in enumerate(place)]
        return f"[{', '.join(str(i) if varies(extent, axis) else ':' for axis, i in enumerate(at)) or '()'}]"

    def leaf(self, node: Node, dtype: str) -> Any:
        engine, tensor, op = self.engine, self.tensor, node.op
        if op in ("param", "grad", "state"):
            return self.weight() if op == "param" else self.gradient(dtype) if op == "grad" else self.state(node.attr)
        if op == "input":
            return self.listed(engine.backend.fetch(self.inputs[node.attr]))
        if op == "size":
            return math.prod(domain(node.attr, self.shape))
        if op in ("uniform", "normal"):
            return self._noise(node)
        if op == "hyper":
            floats: list[float] = []
            take_apart(self.cohort.hyper.values(), floats)
            return floats[node.attr]
        if op == "count":
            return engine.counts.by_tensor[tensor.index, node.attr]
        return 1.0 if op == "grad_scale" else node.attr

    def _noise(self, node: Node) -> np.ndarray:
        whole, shape = (self.tensor.shape, self.shape) if node.shape is None else (node.shape, node.shape)
        axes = list(np.indices(shape, np.int64, sparse=True))
        if self.rows is not None:
            axes[0] = self.rows[axes[0]]
        index = sum((axis * stride for axis, stride in zip(axes, dense_strides(whole), strict=True)), np.int64(0))

        def draw(key: Value, count: Value, low: Value, high: Value) -> Value:
            noise = Noise(key.view("uint64"), count.view("uint64"), low, high if math.prod(whole) > 2**32 else None)
            return (noise.uniform if node.op == "uniform" else noise.normal)(repr(node.attr), self.compute)

        words = (np.int64(self.tensor.noise_key(self.engine.seed)), np.int64(self.engine.counts.of(self.tensor)))
        return _in_primitives(draw, *words, index.astype(np.uint32), (index >> 32).astype(np.uint32))


def shares_of(engine: Engine, grads: Sequence[Any]) -> list[Share]:
    """Checks the step as the engine would. It traces afresh, so that the engine learns nothing from it."""
    settings, tensors = engine.hyper.settings, engine.tensors
    arrays = [*grads, *engine.params, *settings.arrays]
    Intake(engine.backend, tensors, False).receive(arrays, settings.inputs, engine.state.spans)
    present = [None if grad is None else isinstance(grad, Rows) for grad in grads]
    paths, called = [Paths(group) for group in engine.groups], dict[int, Any]()
    inputs: list[dict[str, Any]] = [{} for _ in tensors]
    for (index, name), array in zip(settings.inputs, settings.arrays, strict=True):
        inputs[index][name] = array
    while True:
        cohorts = Roster(paths, present, settings, engine.counts, False).cohorts
        try:
            for cohort in cohorts:
                path = cohort.advance(settings, called, 1.0)
                refuse_unsound(cohort, path, bool(present[cohort.tensors[0].index]), engine.options, engine.counts)
        except Regroup:
            continue
        return [Share(engine, c, t, grads[t.index], inputs[t.index]) for c in cohorts for t in c.tensors]


def _in_primitives(function: Callable[..., Value], *arrays: Any) -> np.ndarray:
    graph = Graph()
    result = function(*(leaf(graph, "input", array.dtype.name, i) for i, array in enumerate(arrays))).node
    values: np.ndarray = interpret(live([result]), lambda node: arrays[node.attr])[result]
    return values
