"""The instruction that computes a step's step-wide values, once for each distinct row of hyperparameters and counts."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .paths import Path
from .step import Step

VECTORISED_FROM = 32  # sets of hyperparameters on one path; with fewer, Python's floats are quicker than NumPy's calls


class Scalars:
    """Tensors with the same path, hyperparameters and counts share a row. A row goes by its first tensor's index."""

    def __init__(self, indices: list[int], paths: Sequence[Path | None], step: Step) -> None:
        depth, found = step.counts.depth, dict[Any, int]()
        counts = step.counts.by_tensor.take(indices, 0).T.tolist()
        counts += [indices] * step.is_captured  # a step between replays may move some tensors' counts and not others'
        keys = zip(paths, map(step.settings.rows.__getitem__, indices), *counts, strict=True)
        rows = list(map(found.setdefault, keys, indices))
        self.indices, self.row_of = indices, dict(zip(indices, rows, strict=True))
        # The oldest tensor decides the model's state, so that a latecomer does not start it afresh.
        ranked = sorted([(-key[2], row, key[0], key[1]) for key, row in found.items()])
        self.ranks = {row: rank for rank, (_, row, _, _) in enumerate(ranked)}
        self.sharing = indices, rows, list(self.ranks)  # it holds while all steps are shared out alike
        # For each path and set of hyperparameters, where the counts of each row begin.
        self._by_path: dict[Path, dict[int, list[int]]] = {}
        for _, row, path, setting in ranked:
            if path:
                self._by_path.setdefault(path, {}).setdefault(setting, []).append(row * depth)
        self.offsets: dict[int, int] = {}  # of each row in `numbers`
        self.size = 0
        for path, own in self._by_path.items():
            for first in itertools.chain(*own.values()):
                self.offsets[first // depth] = self.size
                self.size += len(path.hoisted.scalars)
        self.numbers: list[float] = []

    def evaluate(self, step: Step) -> bool:
        """Fill `numbers`. False if some tensor's step takes another path."""
        numbers: list[float] = []
        for path, own in self._by_path.items():
            if len(own) >= VECTORISED_FROM:
                if not _evaluate_together(path, own, step, numbers):
                    return False
                continue
            for setting, firsts in own.items():
                if (prepared := path.prepare(step.values[setting], step.grad_scale)) is None:
                    return False
                for first in firsts:
                    if (found := path.hoisted.evaluate(prepared, step.counts.words, first)) is None:
                        return False
                    numbers += found
        self.numbers = numbers
        return True


def _evaluate_together(path: Path, own: dict[int, list[int]], step: Step, numbers: list[float]) -> bool:
    values = [step.values[setting] for setting, firsts in own.items() for _ in firsts]
    if any(each.form != path.form for each in values):
        return False
    floats, firsts = np.array([each.floats for each in values]).T, np.array([*itertools.chain(*own.values())])
    table = path.hoisted.evaluate_rows(floats, step.counts.all, firsts, step.grad_scale)
    numbers += [] if table is None else table.ravel().tolist()
    return table is not None
