"""Steps whose tensors change, and optimizers with many groups, through the PyTorch adapter."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .entrants import FUSED, GRADS, PARAMS
from .models import MODELS, Shapes, count, filled
from .race import OURS, Entrant, Figure, race

ROUNDS = 7


def changing() -> Iterator[Figure]:
    import torch

    import fusedopt.torch as ft

    adamw = {OURS: ft.AdamW, FUSED: partial(torch.optim.AdamW, fused=True)}
    work = "128 experts of three 64 x 128 tensors, a random half without gradients"
    yield race(work, {name: partial(_experts, make) for name, make in adamw.items()}).figure(FUSED, 3)

    makers = {OURS: partial(_tables, ft.SparseAdam), "torch SparseAdam": partial(_tables, torch.optim.SparseAdam)}
    yield race("Eight sparse tables, 32 to 2,048 rows of each", makers).figure("torch SparseAdam", 6)

    makers = {name: partial(_first_gradients, make) for name, make in adamw.items()}
    yield race("400 steps, each with the first gradient of one of 400 tensors", makers).figure(FUSED, 1)

    makers = {name: partial(_one_group_at_a_time, make) for name, make in adamw.items()}
    yield race("ResNet-50 as two flat groups, shown one at a time", makers).figure(FUSED, 1.1)

    steady = "Our steady step"
    makers = {name: partial(_gaussians, make, 16) for name, make in adamw.items()}
    makers[steady] = partial(_gaussians, ft.AdamW, 0)
    work = "200,000 Gaussians, after parameters and state were replaced by longer ones"
    yield from race(work, makers, 6).figures({steady: 0.8})

    cases = {"one": (300, 1, False), "groups": (300, 300, False), "added": (300, 100, True)}
    cases |= {
        f"{name} x 10": (3000, 10 * groups if groups > 1 else 1, adds) for name, (_, groups, adds) in cases.items()
    }
    times = _medians({name: partial(_to_first_step, ft.AdamW, *case) for name, case in cases.items()})
    for name, work in [
        ("groups", "300 groups of one tensor"),
        ("added", "300 tensors by 100 calls of add_param_group"),
    ]:
        yield Figure(f"To the first step: {work}", "One group of 300", times[name], times["one"], 1 / 3)
    for name, work in [("one", "tensors"), ("groups", "groups"), ("added", "calls")]:
        yield Figure(
            f"The same with ten times the {work}", "Ten times the time", times[f"{name} x 10"], 10 * times[name], 0.9
        )


def _params(shapes: Shapes) -> tuple[list[Any], list[Any]]:
    import torch

    params = [torch.nn.Parameter(torch.from_numpy(array)) for array in filled(shapes, PARAMS)]
    return params, list(map(torch.from_numpy, filled(shapes, GRADS)))


def _stepping(optimizer: Any, params: list[Any], turns: list[list[Any]], warm_up: int) -> Entrant:
    """The time includes setting the gradients."""
    gradients = itertools.cycle(turns)

    def step() -> None:
        for param, grad in zip(params, next(gradients), strict=True):
            param.grad = grad
        optimizer.step()

    for _ in range(warm_up):
        step()
    return Entrant(step, lambda: [param.detach() for param in params])


def _experts(make: Callable[..., Any]) -> Entrant:
    params, grads = _params([(64, 128)] * 384)
    random = np.random.default_rng(0)
    chosen = [np.repeat(random.permutation(128) < 64, 3) for _ in range(997)]
    return _stepping(
        make(params), params, [[g if on else None for g, on in zip(grads, own, strict=True)] for own in chosen], 20
    )


def _tables(make: Callable[..., Any], rows: int = 100_000, width: int = 64) -> Entrant:
    import torch

    params, grads = _params([(rows, width)] * 8)
    random = np.random.default_rng(0)

    def drawn(values: Any) -> Any:
        indices = torch.from_numpy(random.integers(rows, size=(1, random.integers(32, 2049))))
        return torch.sparse_coo_tensor(indices, values[: indices.shape[1]], values.shape, check_invariants=False)

    return _stepping(make(params), params, [list(map(drawn, grads)) for _ in range(499)], 100)


def _first_gradients(make: Callable[..., Any]) -> Entrant:
    """Each turn has a new optimizer, whose constructor is not timed."""
    params, grads = _params([(256,)] * 400)
    optimizer: Any = None

    def prepare() -> None:
        nonlocal optimizer
        optimizer = make(params)
        gc.collect()

    def steps() -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
            optimizer.step()
            param.grad = None

    return Entrant(steps, lambda: [param.detach() for param in params], prepare=prepare)


def _one_group_at_a_time(make: Callable[..., Any]) -> Entrant:
    """As DeepSpeed's ZeRO-2 steps: each group is one flat tensor, and `param_groups` holds one group in each call."""
    shapes = MODELS["ResNet-50"]
    params, grads = _params([(count([s for s in shapes if (len(s) > 1) == decays]),) for decays in (True, False)])
    optimizer = make([{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.0}])

    def step() -> None:
        groups = optimizer.param_groups
        for group, param, grad in zip(groups, params, grads, strict=True):
            param.grad, optimizer.param_groups = grad, [group]
            optimizer.step()
            param.grad, optimizer.param_groups = None, groups

    return Entrant(step, lambda: [param.detach() for param in params])


def _gaussians(make: Callable[..., Any], added: int, rows: int = 200_000) -> Entrant:
    """Before each step every parameter and its state get `added` rows, as in Gaussian splatting. That is not timed."""
    import torch

    params, grads = _params([(rows, *shape) for shape in [(3,), (3,), (4,), (), (1, 3), (15, 3)]])
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = make([{"params": [param]} for param in params])
    optimizer.step()
    groups = optimizer.param_groups

    def longer(values: Any) -> Any:
        return torch.cat([values.detach(), values.detach()[:added]])

    def grow() -> None:
        for group in groups:
            (old,) = group["params"]
            new = torch.nn.Parameter(longer(old))
            new.grad, group["params"] = longer(old.grad), [new]
            optimizer.state[new] = {k: v if k == "step" else longer(v) for k, v in optimizer.state.pop(old).items()}

    def weights() -> list[Any]:
        return [group["params"][0].detach()[:rows] for group in groups]

    return Entrant(optimizer.step, weights, prepare=grow if added else None)


def _to_first_step(make: Callable[..., Any], tensors: int, groups: int, adds: bool) -> float:
    params, grads = _params([(256,)] * tensors)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    listed = [{"params": params[i::groups], "lr": 1e-3 * (1 + i / groups)} for i in range(groups)]
    start = time.perf_counter()
    optimizer = make(listed[:1] if adds else listed)
    for group in listed[1:] if adds else ():
        optimizer.add_param_group(group)
    optimizer.step()
    return time.perf_counter() - start


def _medians(runs: dict[str, Callable[[], float]]) -> dict[str, float]:
    """In milliseconds, of runs taken in turns. The first round, which compiles, is left out."""

    def afresh(run: Callable[[], float]) -> float:
        gc.collect()  # or one run pays for a full collection that the others brought about
        return run()

    rounds = [[afresh(run) for run in runs.values()] for _ in range(1 + ROUNDS)][1:]
    return {name: 1e3 * statistics.median(times) for name, times in zip(runs, zip(*rounds, strict=True), strict=True)}
