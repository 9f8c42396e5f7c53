"""Puts one step's few numbers on a device without waiting for it: step-wide values, noise keys and the verdict."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...compiler.control import FAULTS
from ...language.extents import STEP
from ...language.graph import Node, live
from ...language.ops import OPS
from ...language.primitives import interpret
from ...runtime.decisions import Math
from ...runtime.selection import Selection
from ...runtime.step import Step
from ...runtime.tensors import noise_key
from .arrays import input_part, plain, real_view
from .autograd import is_followed
from .operations import TORCH, dtype_of, number, uploaded


class Numbers:
    """Computes and keeps the step-wide values, noise keys and checks of one step on one device."""

    def __init__(self, step: Step, selection: Selection, device: torch.device) -> None:
        self._step, self._selection, self._device = step, selection, device
        self._scalars: dict[int, Any] = {}  # by case
        self._values: dict[tuple[int, str], dict[Node, Any]] = {}  # by case and dtype

    def scalars(self, i: int, dtype: str) -> Any:
        """A tensor's step-wide values. Autograd gets a list, or it would follow all of them for one."""
        scalars = self._selection.scalars
        if (case := scalars.case_of[i]) not in self._scalars:
            nodes = self._selection.paths[i].hoisted.scalars  # type: ignore[union-attr]
            if values := self._recomputed(case, dtype):
                each = [number(values[node], dtype, self._device) for node in nodes]
                self._scalars[case] = each if torch.is_grad_enabled() else torch.stack(each)
            else:
                own = torch.tensor(
                    scalars.numbers[scalars.offsets[case] :][: len(nodes)], dtype=dtype_of(dtype), device="cpu"
                )
                self._scalars[case] = uploaded(own, self._device)
        return self._scalars[case]

    def _recomputed(self, case: int, dtype: str) -> dict[Node, Any]:
        """Redo the step-wide math in torch, if a hyperparameter is only guessed or autograd must follow one."""
        step, (first, path, which) = self._step, self._selection.scalars.cases[case]
        if not path or step.varying is None or (case, dtype) in self._values:
            return self._values.get((case, dtype), {})
        floats: list[Any] = [*step.values[which].floats]
        for place, array in step.varying.arrays.get(which, {}).items():
            if ("hyper", place) in step.varying.held.get(which, ()) or is_followed(array):
                floats[place] = number(array, dtype, self._device)
        counts = step.counts.by_tensor[first].astype(float).tolist()
        leaves: dict[str, Any] = {"hyper": floats, "count": counts, "grad_scale": {None: step.grad_scale}}
        values: dict[Node, Any] = {}
        for node in path.hoisted.nodes if any(map(torch.is_tensor, floats)) else ():
            if not node.args:
                values[node] = leaves[node.op][node.attr] if node.op in leaves else node.attr
            elif any(torch.is_tensor(values[arg]) for arg in node.args):
                operands = (number(values[x], "bool" if x.dtype == "bool" else dtype, self._device) for x in node.args)
                values[node] = TORCH.elementwise[node.op](*operands)
            else:
                values[node] = OPS[node.op].on_host(*map(values.__getitem__, node.args))
        return self._values.setdefault((case, dtype), values)

    def without_data(self, i: int, dtype: str) -> dict[Node, Any]:
        """Compute all of a tensor's rule that needs only counts and hyperparameters, those in arrays too."""
        settings, tensor, path = self._step.settings, self._selection.tensors[i], self._selection.paths[i]
        values = self._recomputed(self._selection.scalars.case_of[i], dtype).copy()
        arrays = dict(zip(settings.inputs, settings.arrays[tensor.index :: len(self._step.params)], strict=True))
        for node in live([path.trace.result, *path.trace.stores.values()]) if path and path.trace.inputs else ():
            kind = dtype_of("bool" if node.dtype == "bool" else dtype)
            if node.op == "input":
                array = own if torch.is_tensor(own := arrays[node.attr]) else torch.from_numpy(np.array(own, float))
                values[node] = input_part(plain(real_view(array, tensor), []), node, tensor).to(kind).to(self._device)
            elif node.op == "const":
                values[node] = torch.tensor(node.attr, dtype=kind, device=self._device)
            elif path and node in path.hoisted.scalars:
                values[node] = self.scalars(i, dtype)[path.hoisted.scalars[node]].to(kind)
            elif node.op in TORCH.elementwise and node.extent != STEP and all(arg in values for arg in node.args):
                values[node] = TORCH.elementwise[node.op](*map(values.__getitem__, node.args))
        return values

    def keys(self, nodes: Sequence[Node], members: list[int]) -> torch.Tensor:
        """The noise keys, with a row for each node and a column for each tensor. Their 64-bit hashes are the host's."""
        tensors, seed = [self._selection.tensors[i] for i in members], self._selection.state.options.seed
        words = {"key": [noise_key(seed, t.name) for t in tensors], "count": list(map(self._step.counts.of, tensors))}
        values = interpret(live(nodes), lambda node: np.array(words[node.attr], np.int64).view(np.uint64))
        table = np.stack([values[node] for node in nodes]).astype(np.uint32).view(np.int32)
        return uploaded(torch.from_numpy(table), self._device)

    def faults(
        self, maths: Sequence[Math], dtype: str, number_of: Callable[[Any], int]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each check that only a device can make: whether it fails, and the verdict if so. The first counts."""
        found = []
        for case, _, math, _ in maths:
            values = self._recomputed(case, dtype)
            for detail, (guard, way) in enumerate(math.guards.items(), 1):
                found.append((values[guard] != way, number(number_of(math) + detail * FAULTS, "int64", self._device)))
        for index in (index for index in self._selection.sparse.values() if index.bad and index.given.nbytes):
            given, rows = index.given.base.to(self._device), index.tensor.shape[0]
            is_bad = (given < 0).logical_or(given >= rows)
            found.append((is_bad.any(), number_of((index.tensor.name, rows)) + (is_bad.int().argmax() + 1) * FAULTS))
        return found
