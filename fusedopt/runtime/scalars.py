"""The instruction that computes a step's step-wide values, once for each distinct row of hyperparameters and counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .paths import Path
from .step import Step

VECTORISED_FROM = 32  # rows on one path; with fewer, Python's floats are quicker than NumPy's calls


class Scalars:
    """Tensors with the same path, hyperparameters and counts share a row. A row goes by its first tensor's index."""

    def __init__(self, indices: list[int], paths: Sequence[Path | None], step: Step) -> None:
        settings, depth, found = step.settings.rows, step.counts.depth, dict[Any, int]()
        keys = zip(paths, map(settings.__getitem__, indices), step.counts.rows(indices), strict=True)
        rows = list(map(found.setdefault, keys, indices))
        self.row_of = dict(zip(indices, rows, strict=True))
        # The oldest tensor decides the model's state, so that a latecomer does not start it afresh.
        ranked = sorted(found.items(), key=lambda item: (-item[0][2][0], item[1]))
        self.ranks = {row: rank for rank, (_, row) in enumerate(ranked)}
        self._by_path: dict[Path, list[tuple[int, int]]] = {}
        self.offsets: dict[int, int] = {}  # of each row in `numbers`
        for (path, setting, _), row in ranked:
            if path:
                self._by_path.setdefault(path, []).append((setting, row * depth))
        self.size = 0
        for path, own in self._by_path.items():
            for _, first in own:
                self.offsets[first // depth] = self.size
                self.size += len(path.hoisted.scalars)
        self.sharing = indices, rows, list(self.ranks)  # it holds while all steps are shared out alike
        self.numbers: list[float] = []

    def evaluate(self, step: Step) -> bool:
        """Fill `numbers`. False if some tensor's step takes another path."""
        numbers: list[float] = []
        values, counts, scale = step.values, step.counts.words, step.grad_scale
        for path, rows in self._by_path.items():
            if len(rows) >= VECTORISED_FROM:
                if not _evaluate_together(path, rows, step, numbers):
                    return False
                continue
            for setting, first in rows:
                own = values[setting]
                found = path.hoisted.evaluate(own.floats, counts, first, scale) if own.form == path.form else None
                if found is None:
                    return False
                numbers += found
        self.numbers = numbers
        return True


def _evaluate_together(path: Path, rows: list[tuple[int, int]], step: Step, numbers: list[float]) -> bool:
    settings, firsts = zip(*rows, strict=True)
    values = [step.values[setting] for setting in (settings if len(set(settings)) > 1 else settings[:1])]
    if any(own.form != path.form for own in values):
        return False
    floats = np.array([own.floats for own in values]).T
    table = path.hoisted.evaluate_rows(floats, step.counts.all, np.array(firsts), step.grad_scale)
    numbers += [] if table is None else table.ravel().tolist()
    return table is not None
