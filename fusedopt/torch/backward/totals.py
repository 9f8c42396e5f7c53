"""Adds up the totals over the model from bucket to bucket, and computes what depends on them when the step ends.

A bucket's program leaves out the stages that run once for the whole model. So every bucket reads the model's old state.
"""

import copy
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...compiler.pipeline import Pipeline
from ...compiler.plan import SQUARES, plan_step
from ...language.extents import MODEL
from ...runtime.paths import Path
from ...runtime.program import Program
from ...runtime.step import Counts, Step
from ..devices import gpu
from ..devices.cpu import as_tensor


class Totals(NamedTuple):
    """What one bucket adds to the totals over the model."""

    parts: dict[Hashable, tuple[str, torch.Tensor]]  # each with its kind, "add" or "max"
    readers: list[tuple[Path, list[int], Any]]  # the paths with stages for the model: with counts, and a parameter
    skipped: torch.Tensor | None  # the verdict of a GPU. Unless it is zero, no kernel has written the parts

    @classmethod
    def of_latest(cls, runtime: Any, step: Step) -> "Totals":
        """Those of the bucket that has just been stepped."""
        totals, verdict, step.verdict = runtime.latest.program.totals, step.verdict, None
        # A report, whose key is its name, adds up its own parts.
        parts = {
            key: (own.kind, as_tensor(own.arrays[0]).clone()) for key, own in totals.items() if type(key) is not str
        }
        readers = [
            (path, (step.counts.by_tensor[first, : len(path.trace.ran)] - path.trace.ran).tolist(), step.params[first])
            for first, path, _ in runtime.latest.scalars.cases
            if _last_stages(path).stages
        ]
        return cls(parts, readers, verdict and verdict.backend.array(verdict.view).clone())

    def squares(self) -> torch.Tensor | None:
        """The sum of the applied gradients' squares. Kernels take it if they are on one device of one process."""
        _, squares = self.parts.get(SQUARES, (None, None))
        return squares if squares is None or self.skipped is None else squares.masked_fill(self.skipped != 0, 0)


def finish(buckets: Sequence[Totals], runtime: Any, step: Step, places: Mapping[int, int]) -> None:
    """Write the model's state, and add its reports to the step's. `places` has each parameter's index by `id`."""
    if not any(bucket.readers for bucket in buckets):
        return
    buckets = [bucket for bucket in buckets if not bucket.skipped]  # waits for a GPU that may have skipped one
    readers = [(path, n, places[id(p)]) for bucket in buckets for path, n, p in bucket.readers if id(p) in places]
    paths, counts = dict[Any, Path](), Counts(*step.counts.by_tensor.shape)
    for path, own, index in sorted(readers, key=lambda reader: (-reader[1][0], reader[2])):
        if path not in paths.values():  # its oldest tensor runs the stages, with the counts that it had
            paths[runtime.tensors[index]], counts.by_tensor[index, : len(own)] = path, own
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
    before = copy.copy(step)
    before.counts = counts
    pipelines = {tensor: _last_stages(path) for tensor, path in paths.items()}
    last = runtime.run_once(before, pipelines, paths, stores, (), functools.partial(_send, buckets))
    for key, (i, _) in last.program.writers.items():
        runtime.state.link(step.params, key, writer=last.tensors[i])
    for name, (backend, view) in last.program.reports.items():
        step.totals.setdefault(name, []).append(backend.fetch_later(view))


def _send(buckets: Sequence[Totals], program: Program) -> None:
    for table in (*program.tables, *program.evaluations):
        for key, offset in table.totals.items():
            if parts := [bucket.parts[key] for bucket in buckets if key in bucket.parts]:
                kind, last = parts[-1]
                joined = torch.cat([part.to(last.device) for _, part in parts])
                place = as_tensor(table.backend.array(table.view(offset)))
                gpu.copy(place, joined.amax() if kind == "max" else joined.sum())


def _last_stages(path: Path) -> Pipeline:
    def of_model() -> list[Any]:
        return [stage for stage in plan_step(path.trace, False, False, False, {}) if stage.extent == MODEL]

    return path.pipeline("last stages", "step", of_model)
