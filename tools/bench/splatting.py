"""Gaussian splatting: a million Gaussians in six tensors, of which each step sees a random tenth."""

import itertools
from collections.abc import Iterator

import numpy as np

import fusedopt as fo

from .entrants import FUSED, GRADS, PARAMS, as_tensor, torch_like
from .models import filled
from .race import OURS, Entrant, Figure, race

COUNT, VIEWS = 10**6, 8
SHAPES = [(COUNT, *row) for row in [(3,), (3,), (4,), (), (1, 3), (15, 3)]]
DENSE = "our dense step"


def _masks() -> list[np.ndarray]:
    """Several, so that neither the caches nor the branch predictor know a step's rows."""
    return list(np.random.default_rng(0).random((VIEWS, COUNT)) < 0.1)


def selective() -> Entrant:
    import torch

    import fusedopt.torch as ft

    params, masks = list(map(as_tensor, filled(SHAPES, PARAMS))), itertools.cycle(map(torch.from_numpy, _masks()))
    for param, grad in zip(params, filled(SHAPES, GRADS), strict=True):
        param.grad = as_tensor(grad)
    optimizer = ft.SelectiveAdam(params)
    return Entrant(lambda: optimizer.step(next(masks)))


def listed() -> Entrant:
    optimizer, lists = fo.Optimizer(filled(SHAPES, PARAMS), fo.rules.adam()), [m.nonzero()[0] for m in _masks()]
    values = filled([(max(map(len, lists)), *shape[1:]) for shape in SHAPES], GRADS)
    grads = itertools.cycle([[fo.Rows(rows, own[: len(rows)]) for own in values] for rows in lists])
    return Entrant(lambda: optimizer.step(next(grads)))


def dense() -> Entrant:
    optimizer, grads = fo.Optimizer(filled(SHAPES, PARAMS), fo.rules.adam()), filled(SHAPES, GRADS)
    return Entrant(lambda: optimizer.step(grads))


def fused() -> Entrant:
    import torch

    return torch_like(SHAPES, lambda params: torch.optim.Adam(params, fused=True), same_results=False)


def splatting() -> Iterator[Figure]:
    """The peers step every row, so their results are not ours."""
    work = "1M Gaussians in six tensors, a random tenth visible"
    yield race(f"SelectiveAdam, {work}", {OURS: selective, FUSED: fused}).figure(FUSED, 2.5)
    yield race(f"Adam from Rows, {work}", {OURS: listed, DENSE: dense}).figure(DENSE, 2.5)
