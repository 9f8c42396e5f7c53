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
from ..runtime.arrays import GRAD, PARAM
from ..runtime.paths import Path
from ..runtime.runtime import Runtime
from ..runtime.sparse import Rows, refuse_unsound_rows
from ..runtime.step import Step
from ..runtime.tensors import Store, Tensor, noise_key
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
        stores = self.runtime.outline(self.step, {self.tensor: self.path})[self.tensor]
        formats = [stores[name].format.name for name, slot in self.trace.slots.items() if slot.extent == ELEMENT]
        self.compute = "float64" if "float64" in formats else self.tensor.compute

    def stores(self) -> dict[str, Store]:
        """The tensor's state that is in use now."""
        stores = self.runtime.state.held(self.step, {self.tensor: self.path})[0][self.tensor]
        return {name: store for name, store in stores.items() if store.filled is None}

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
        stored = self.listed(tensor.backend.fetch(runtime.convert(tensor, PARAM, self.step.params[tensor.index])))
        rounding, format = ROUNDINGS[runtime.options.rounding], FLOATS[tensor.dtype]
        store = rounding.companion and self.stores().get(rounding.companion.slot)
        if not store or not isinstance(format, Narrow):
            return stored.astype(tensor.compute)
        kept = self.listed(tensor.backend.fetch(tensor.backend.array(store.views[0])))
        return _in_primitives(
            lambda *values: rounding.read(format, *values),
            stored.view(format.stored),
            kept.view(store.format.buffers[0].stored),
        )

    def state(self, name: str) -> np.ndarray:
        if store := self.stores().get(name):
            values = shown(self.tensor.backend, store, self.tensor.shape)
            values = values if isinstance(values, np.ndarray) else self.tensor.backend.fetch(values)
            return self.listed(values, self.trace.slots[name].extent)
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
            return self._input(node)
        if op == "size":
            return math.prod(domain(node.attr, self.shape))
        if op in ("uniform", "normal"):
            return self._noise(node)
        if op == "hyper":
            return self.step.values_for(tensor).floats[node.attr]
        if op == "count":
            return runtime.counts.by_tensor[tensor.index, node.attr]
        return 1.0 if op == "grad_scale" else node.attr

    def _input(self, node: Node) -> np.ndarray:
        tensor = self.tensor
        values = tensor.backend.fetch(self.runtime.convert(tensor, ("input", node.attr), self.inputs[node.attr]))
        if node.shape is not None:
            return values
        if self.trace.inputs[node.attr] is not None or values.shape != tensor.shape:
            sides = enumerate(zip(tensor.shard.offset, tensor.shape, strict=True))
            part = [slice(at, at + n) if varies(node.extent, axis) else slice(None) for axis, (at, n) in sides]
            values = values.reshape(domain(node.extent, tensor.shard.shape))[(*part, ...)]
        return self.listed(values, node.extent)

    def _noise(self, node: Node) -> np.ndarray:
        whole, shape = (self.tensor.shape, self.shape) if node.shape is None else (node.shape, node.shape)
        axes = list(np.indices(shape, np.int64, sparse=True))
        if self.rows is not None:
            axes[0] = self.rows[axes[0]]
        index = sum((axis * stride for axis, stride in zip(axes, dense_strides(whole), strict=True)), np.int64(0))

        def draw(key: Value, count: Value, low: Value, high: Value) -> Value:
            noise = Noise(key.view("uint64"), count.view("uint64"), low, high if math.prod(whole) > 2**32 else None)
            return (noise.uniform if node.op == "uniform" else noise.normal)(repr(node.attr), self.compute)

        words = (
            np.int64(noise_key(self.runtime.options.seed, self.tensor.name)),
            np.int64(self.runtime.counts.of(self.tensor)),
        )
        return _in_primitives(draw, *words, index.astype(np.uint32), (index >> 32).astype(np.uint32))


def shares_of(runtime: Runtime, grads: Sequence[Any]) -> list[Share]:
    """Checks the step as the runtime would. The oldest tensor comes first, as it decides the model's state."""
    step, count, shares = runtime.look_ahead(asks=True), len(grads), []
    runtime.check_arrays(step, grads)
    present = sorted((t for t in runtime.tensors if grads[t.index] is not None), key=step.counts.of, reverse=True)
    for tensor, path in runtime.paths_of(step, present).items():
        if isinstance(grad := runtime.convert(tensor, GRAD, grads[tensor.index]), Rows):
            counts = step.counts.by_tensor[tensor.index].tolist()
            refuse_unsound_rows(tensor, runtime.groups[tensor.group], path.trace, counts)
        inputs = dict(zip(step.settings.inputs, step.settings.arrays[tensor.index :: count], strict=True))
        shares.append(Share(runtime, step, path, tensor, grad, inputs))
    return shares


def _in_primitives(function: Callable[..., Value], *arrays: Any) -> np.ndarray:
    graph = Graph()
    result = function(*(leaf(graph, "input", array.dtype.name, i) for i, array in enumerate(arrays))).node
    values: np.ndarray = interpret(live([result]), lambda node: arrays[node.attr])[result]
    return values
