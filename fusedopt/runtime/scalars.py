"""Computes a step's step-wide values, once for each distinct case of path, hyperparameters and counts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .paths import Path
from .step import Step

VECTORISED_FROM = 32  # cases of one path; with fewer, Python's floats are quicker than NumPy's calls


class Case(NamedTuple):
    """Tensors whose step-wide values are equal."""

    first: int  # the index of the first of them
    path: Path | None
    values: int  # which of the step's sets of hyperparameters they have


class Scalars:
    """The step-wide values of some tensors. They hold from step to step for as long as the counts move together."""

    def __init__(self, indices: list[int], paths: Sequence[Path | None], step: Step) -> None:
        counts = step.counts.by_tensor.take(indices, 0).T.tolist()
        counts += [indices] * step.is_captured  # a step between replays may move some tensors' counts and not others'
        keys = list(zip(paths, map(step.settings.which.__getitem__, indices), *counts, strict=True))
        firsts = dict(zip(reversed(keys), reversed(indices), strict=True))
        # The oldest tensor decides the model's state, so that a latecomer does not start it afresh.
        oldest_first = sorted([(-key[2], first, key) for key, first in firsts.items()])
        numbers = {key: i for i, (_, _, key) in enumerate(oldest_first)}
        self.cases = [Case(first, key[0], key[1]) for _, first, key in oldest_first]
        self.case_of = list(map(numbers.__getitem__, keys))  # for each of the tensors
        # For each path and set of hyperparameters, the cases, each with where its counts begin.
        self._by_path: dict[Path, dict[int, dict[int, int]]] = {}
        for i, (first, path, values) in enumerate(self.cases):
            if path:
                self._by_path.setdefault(path, {}).setdefault(values, {})[i] = first * step.counts.depth
        self.offsets, self.size = [0] * len(self.cases), 0  # of each case in `numbers`
        for path, own in self._by_path.items():
            for i in itertools.chain(*own.values()):
                self.offsets[i] = self.size
                self.size += len(path.hoisted.scalars)
        self.numbers: list[float] = []

    def evaluate(self, step: Step) -> bool:
        """Fill `numbers`. Returns False if some tensor's step takes another path."""
        numbers: list[float] = []
        for path, own in self._by_path.items():
            if len(own) >= VECTORISED_FROM:
                if not _evaluate_together(path, own, step, numbers):
                    return False
                continue
            evaluate, counts = path.hoisted.evaluate, step.counts.words
            for i, cases in own.items():
                scale, prepared = step.values[i].prepared.get(path, (None, None))
                if scale != step.grad_scale:
                    prepared = path.prepare(step.values[i], step.grad_scale)
                for start in cases.values():
                    if prepared is None or (found := evaluate(prepared, counts, start)) is None:
                        return False
                    numbers += found
        self.numbers = numbers
        return True


def _evaluate_together(path: Path, own: dict[int, dict[int, int]], step: Step, numbers: list[float]) -> bool:
    values = [step.values[i] for i, cases in own.items() for _ in cases]
    if any(each.form != path.form for each in values):
        return False
    starts = np.array([start for cases in own.values() for start in cases.values()])
    floats = np.array([each.floats for each in values]).T
    table = path.hoisted.evaluate_rows(floats, step.counts.all, starts, step.grad_scale)
    numbers += [] if table is None else table.ravel().tolist()
    return table is not None
