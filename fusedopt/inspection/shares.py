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
from ..language.extents import ELEMENT, domain, varies
from ..language.graph import Graph, Node, live
from ..language.primitives import interpret
from ..language.values import Value, leaf
from ..runtime.options import refuse_unsound
from ..runtime.paths import Path
from ..runtime.runtime import Runtime
from ..runtime.sparse import Rows
from ..runtime.step import Step
from ..runtime.tensors import Tensor
from ..transfer import to_host


@dataclass(eq=False)
class Share:
    """One tensor's part in a step. Its arrays are fetched when they are needed, and not kept."""

    runtime: Runtime
    step: Step
    path: Path
    tensor: Tensor
    given: Any  # the gradient, as the user gave it
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        self.trace = self.path.trace
        self.rows: np.ndarray | None = None  # of a sparse gradient: each once, in order
        self.shape = self.tensor.shape
        if isinstance(self.given, Rows):
            listed = np.asarray(to_host(self.given.indices), np.int64).reshape(-1)
            self.rows, self._places = np.unique(listed, return_inverse=True)
            self.shape = (len(self.rows), *self.shape[1:])
        slots = {name: slot for name, slot in self.trace.slots.items() if slot.extent == ELEMENT}
        is_double = any(self.runtime.state.format_of(self.tensor, *item).name == "float64" for item in slots.items())
        self.compute = "float64" if is_double else self.tensor.compute

    def gradient(self, dtype: str) -> np.ndarray:
        values = self.given if self.rows is None else self.given.values
        is_on_host = isinstance(values, np.ndarray | np.generic | list | tuple | float)  # wherever the tensor is
        values = np.asarray(values if is_on_host else self.tensor.backend.fetch(values), dtype)
        if self.rows is None:
            return values
        total = np.zeros(self.shape, dtype)
        np.add.at(total, self._places, values.reshape(len(self._places), *self.shape[1:]))
        return total

    def weight(self) -> np.ndarray:
        """The parameter, with the digits that a master copy or a Kahan sum keeps beside it."""
        runtime, tensor = self.runtime, self.tensor
        stored = self.listed(tensor.backend.fetch(runtime.params[tensor.index]))
        rounding, format = ROUNDINGS[runtime.options.rounding], FLOATS[tensor.dtype]
        store = rounding.companion and tensor.slots.get(rounding.companion.slot)
        if not store or not isinstance(format, Narrow):
            return stored.astype(tensor.compute)
        kept = self.listed(tensor.backend.fetch(tensor.backend.array(store.views[0])))
        return _in_primitives(
            lambda *values: rounding.read(format, *values),
            stored.view(format.stored),
            kept.view(store.format.buffers[0].stored),
        )

    def state(self, name: str) -> np.ndarray:
        runtime, extent = self.runtime, self.trace.slots[name].extent
        store = runtime.state.held(self.tensor, name, self.trace.slots[name])
        if store and runtime.state.is_used(self.tensor, store):
            return self.listed(np.asarray(to_host(shown(self.tensor, store))), extent)
        fill = self.trace.fills.get(name)
        return np.array(self.path.scalars(self.tensor, self.step)[self.path.hoisted.scalars[fill]] if fill else 0.0)

    def listed(self, values: np.ndarray, extent: int = ELEMENT) -> np.ndarray:
        """Those of a whole tensor's values that the step touches."""
        return values[self.rows] if self.rows is not None and varies(extent, 0) else values

    def index(self, place: Sequence[Any], extent: int = ELEMENT) -> str:
        """A place among the touched values, as an index into the parameter."""
        at = [int(self.rows[i]) if self.rows is not None and not axis else int(i) for axis, i in enumerate(place)]
        return f"[{', '.join(str(i) if varies(extent, axis) else ':' for axis, i in enumerate(at)) or '()'}]"

    def leaf(self, node: Node, dtype: str) -> Any:
        runtime, tensor, op = self.runtime, self.tensor, node.op
        if op in ("param", "grad", "state"):
            return self.weight() if op == "param" else self.gradient(dtype) if op == "grad" else self.state(node.attr)
        if op == "input":
            return self.listed(tensor.backend.fetch(self.inputs[node.attr]))
        if op == "size":
            return math.prod(domain(node.attr, self.shape))
        if op in ("uniform", "normal"):
            return self._noise(node)
        if op == "hyper":
            return self.step.values_for(tensor).floats[node.attr]
        if op == "count":
            return runtime.counts.by_tensor[tensor.index, node.attr]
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

        words = (np.int64(self.tensor.noise_key(self.runtime.seed)), np.int64(self.runtime.counts.of(self.tensor)))
        return _in_primitives(draw, *words, index.astype(np.uint32), (index >> 32).astype(np.uint32))


def shares_of(runtime: Runtime, grads: Sequence[Any]) -> list[Share]:
    """Checks the step as the runtime would. The oldest tensor comes first, as it decides the model's state."""
    step = runtime.begin()
    runtime.checked_arrays(step, [*grads, *runtime.params, *step.settings.arrays])
    inputs: list[dict[str, Any]] = [{} for _ in grads]
    for (index, name), array in zip(step.settings.inputs, step.settings.arrays, strict=True):
        inputs[index][name] = array
    present = sorted((t for t in runtime.tensors if grads[t.index] is not None), key=lambda t: -runtime.counts.of(t))
    shares = []
    for tensor, path in runtime.paths_of(step, present).items():
        grad, group = grads[tensor.index], runtime.groups[tensor.group]
        refuse_unsound(tensor, group, path, isinstance(grad, Rows), runtime.options, runtime.counts)
        shares.append(Share(runtime, step, path, tensor, grad, inputs[tensor.index]))
    return shares


def _in_primitives(function: Callable[..., Value], *arrays: Any) -> np.ndarray:
    graph = Graph()
    result = function(*(leaf(graph, "input", array.dtype.name, i) for i, array in enumerate(arrays))).node
    values: np.ndarray = interpret(live([result]), lambda node: arrays[node.attr])[result]
    return values
