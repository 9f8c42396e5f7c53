"""Adds up the totals over the model from bucket to bucket, and computes what depends on them when the step ends.

A bucket's program leaves out the stages that run once for the whole model. So every bucket reads the model's old state.
"""

import copy
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ...compiler.pipeline import Pipeline
from ...compiler.plan import SQUARES, plan_step
from ...language.extents import MODEL
from ...runtime.paths import Path
from ...runtime.program import Program
from ...runtime.step import Counts, Step
from ..devices import gpu
from ..devices.cpu import as_tensor


class Totals:
    """Those of one step."""

    def __init__(self) -> None:
        self._so_far: dict[Hashable, tuple[str, list[torch.Tensor]]] = {}  # the kind of each, and the buckets' parts
        # For each path with such stages, its oldest tensor: minus its count, its index, its counts, and its parameter.
        self._oldest: dict[Path, tuple[int, int, list[int], Any]] = {}

    def add(self, runtime: Any, step: Step) -> None:
        """Take in the bucket that has just been stepped."""
        selection = runtime.latest
        for key, total in selection.program.totals.items():
            if not isinstance(key, str):  # a report adds up its own parts
                self._so_far.setdefault(key, (total.kind, []))[1].append(as_tensor(total.arrays[0]).clone())
        for first, path, _ in selection.scalars.cases:
            if _last_stages(path).stages:
                counts = [count - ran for count, ran in zip(step.counts.by_tensor[first], path.trace.ran, strict=False)]
                own = -counts[0], first, counts, step.params[first]
                self._oldest[path] = min(self._oldest.get(path, own), own, key=lambda each: each[:2])

    @property
    def squares(self) -> list[torch.Tensor]:
        """Each bucket's sum of its gradients' squares. Kernels take it if they are on one device of one process."""
        return self._so_far.get(SQUARES, ("add", []))[1]

    def finish(self, runtime: Any, step: Step, places: Mapping[int, int]) -> None:
        """Write the model's state, and add its reports to the step's. `places` has each parameter's index by `id`."""
        oldest, self._oldest = self._oldest, {}
        paths = {runtime.tensors[places[id(own[3])]]: path for path, own in oldest.items() if id(own[3]) in places}
        if not paths:
            return
        stores = {
            tensor: {
                name: runtime.state.find_shared(step, tensor, name, slot)
                for name, slot in path.trace.slots.items()
                if slot.extent == MODEL
            }
            for tensor, path in paths.items()
        }
        step.stop_guessing()
        before = copy.copy(step)  # with the counts that those tensors had
        before.counts = Counts(*step.counts.by_tensor.shape)
        for tensor, path in paths.items():
            before.counts.by_tensor[tensor.index, : len(path.trace.ran)] = oldest[path][2]
        pipelines = {tensor: _last_stages(path) for tensor, path in paths.items()}
        last = runtime.planner.run_once(before, pipelines, paths, stores, runtime, prepare=self._send)
        for key, (i, _) in last.program.writers.items():
            runtime.state.link(step.params, key, writer=last.tensors[i])
        for name, (backend, view) in last.program.reports.items():
            step.totals.setdefault(name, []).append(backend.fetch_later(view))

    def _send(self, program: Program) -> None:
        for table in (*program.tables, *program.evaluations):
            for key in table.totals.keys() & self._so_far.keys():
                kind, parts = self._so_far[key]
                joined = torch.cat([part.to(parts[-1].device) for part in parts])
                place = as_tensor(table.backend.array(table.view(table.totals[key])))
                gpu.copy(place, joined.amax() if kind == "max" else joined.sum())


def _last_stages(path: Path) -> Pipeline:
    return path.pipeline("last stages", "step", functools.partial(_of_model, path))


def _of_model(path: Path) -> list[Any]:
    return [stage for stage in plan_step(path.trace, False, False, False, {}) if stage.extent == MODEL]
