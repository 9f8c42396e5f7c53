"""A sweep of stacked models, each with its own hyperparameters, against the same step with one value of each."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import fusedopt as fo

from .entrants import GRADS, PARAMS
from .models import Shapes, count, filled
from .race import OURS, Entrant, Figure, race

MODELS, ONE = 64, "Our step with one rate"


def stacked() -> Iterator[Figure]:
    """The arrays repeat one value, so that the results can be compared. Kernels cannot know that."""
    lr, beta1, beta2 = (np.full((MODELS, 1, 1), value) for value in (1e-3, 0.9, 0.999))
    for inputs, hidden, goal in [(784, 128, 0.95), (64, 32, None)]:
        shapes: Shapes = [(MODELS, inputs, hidden), (MODELS, 1, hidden), (MODELS, hidden, 10), (MODELS, 1, 10)]
        for what, hyper in [("A rate", {"lr": lr}), ("A rate and betas", {"lr": lr, "betas": (beta1, beta2)})]:
            work = f"{what} for each of {MODELS} stacked models of {count(shapes) // MODELS:,} weights, AdamW"
            yield race(work, {OURS: partial(_adamw, shapes, **hyper), ONE: partial(_adamw, shapes)}).figure(ONE, goal)


def _adamw(shapes: Shapes, **hyper: Any) -> Entrant:
    params, grads = filled(shapes, PARAMS), filled(shapes, GRADS)
    return Entrant(partial(fo.Optimizer(params, fo.rules.adamw(**hyper)).step, grads), lambda: params)
