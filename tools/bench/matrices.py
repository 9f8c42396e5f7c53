"""Rules over matrices, through the PyTorch adapter."""

import importlib
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import fusedopt as fo

from .entrants import torch_like
from .models import MODELS, Shapes
from .race import OURS, Entrant, Figure, race

GPT2_LAYER = [shape for shape in MODELS["GPT-2 small"][2:14] if len(shape) == 2]
ATTENTION = GPT2_LAYER[:2]
LORA = [(8, 768), (768, 8)] * 112
MANY_SHAPES = [(8 + 4 * (i % 20), 16 + 8 * (i // 20) + i % 3) for i in range(300)]
REFRESH = 10  # steps from one of SOAP's refreshes to the next
MUON = "torch.optim.Muon"
ROUNDING = 0.08  # how far apart two iterations in bfloat16 may end


def muon() -> Iterator[Figure]:
    import torch

    import fusedopt.torch
    from fusedopt.torch.devices.routines import is_cpu_fast_in_bfloat16

    def against(peer: str, make: Any, work: str, shapes: Shapes, goal: float | None) -> Figure:
        makers = {OURS: partial(torch_like, shapes, fusedopt.torch.Muon), peer: partial(torch_like, shapes, make)}
        return race(f"Muon, {work}", makers, 1.5, ROUNDING).figure(peer, goal)

    class InFloat32(torch.optim.Muon):
        def step(self, closure: Any = None) -> Any:
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                return super().step(closure)

    yield against(MUON, torch.optim.Muon, "224 LoRA matrices of 8 x 768", LORA, 15)
    if is_cpu_fast_in_bfloat16():
        yield against(MUON, torch.optim.Muon, "224 LoRA matrices of 16 x 4,096", [(16, 4096), (4096, 16)] * 112, None)
        yield against(MUON, torch.optim.Muon, "the matrices of four GPT-2 layers", GPT2_LAYER * 4, 2.5)
        return
    # Here torch emulates bfloat16 and takes minutes for a layer. Its own code in float32 is the harder peer.
    yield against(f"{MUON}, made to use float32", InFloat32, "the matrices of one GPT-2 layer", GPT2_LAYER, 1.6)
    work = "Muon in bfloat16, the matrices of four GPT-2 layers"
    yield Figure(work, MUON, None, None, 2.5, note="this CPU has no bfloat16 products")


def many_shapes() -> Iterator[Figure]:
    """With the kernels compiled already, and with torch's own imports done."""
    import torch

    import fusedopt.torch

    def first_step(make: Any, shapes: Shapes) -> tuple[float, np.ndarray]:
        start, began = _weights(torch_like(shapes, torch.optim.SGD)), time.perf_counter()
        (entrant := torch_like(shapes, make)).step()
        return 1e3 * (time.perf_counter() - began), _weights(entrant) - start

    first_step(torch.optim.Muon, [(3, 5)])
    first_step(fusedopt.torch.Muon, MANY_SHAPES[::7])
    (ours, moved), (theirs, expected) = (first_step(m, MANY_SHAPES) for m in (fusedopt.torch.Muon, torch.optim.Muon))
    _check(MUON, moved, expected, ROUNDING)
    yield Figure("Muon, to the first step on 300 shapes of up to 84 x 130", MUON, ours, theirs, 1 / 3)


def soap() -> Iterator[Figure]:
    """The results are compared on a square matrix: another's covariance has a null space, with no unique basis."""
    import pytorch_optimizer

    peer, makers = "pytorch_optimizer.SOAP", (_ours(fo.rules.soap), pytorch_optimizer.SOAP)
    _check(peer, *(_moved(make, [(48, 48)], REFRESH + 3) for make in makers), 0.02)
    _moved(makers[0], [(rows // 3, columns // 3) for rows, columns in GPT2_LAYER[:3]], REFRESH + 1)  # compiles
    work = "SOAP, the first three matrices of a GPT-2 layer, ten steps with one refresh"
    times = _steps(makers, GPT2_LAYER[:3], REFRESH)  # the fourth is the transpose of the third
    yield Figure(work, peer, *map(statistics.mean, times), 1.5)


def psgd() -> Iterator[Figure]:
    import pytorch_optimizer
    import torch

    @fo.rule
    def psgd_kron(p: fo.Expr, g: fo.Expr, s: fo.State) -> fo.Expr:
        """Noise depends on the rule's name, so this gives the built-in rule's."""
        return fo.normal()

    peer, makers, shapes = "pytorch_optimizer.Kron", (_ours(fo.rules.psgd_kron), pytorch_optimizer.Kron), [(256, 640)]
    noise = torch_like(shapes, _ours(psgd_kron))

    def draw(like: Any, dtype: Any) -> Any:
        noise.step()
        return torch.from_numpy(_weights(noise)).reshape(like.shape)

    with mock.patch.object(torch, "randn_like", draw):
        _check(peer, *(_moved(make, shapes, 3) for make in makers), 2e-3)
    work = "PSGD-Kron, the attention matrices of a GPT-2 layer, a step that fits the factors"
    yield Figure(work, peer, *map(statistics.median, _steps(makers, ATTENTION, 3)), 1.3)


def dion2() -> Iterator[Figure]:
    """The peer is microsoft/dion, if it is on the path. It is given the paper's iteration, in our precision."""
    import torch

    from fusedopt.language.newton_schulz import _for_each_step
    from fusedopt.torch.devices.routines import is_cpu_fast_in_bfloat16

    def polar_express(x: Any, epsilon: float) -> Any:
        is_tall = x.shape[-2] > x.shape[-1]
        x = (x.mT if is_tall else x).to(torch.bfloat16 if is_cpu_fast_in_bfloat16() else torch.float32)
        x = x / (1.01 * x.norm(dim=(-2, -1), keepdim=True))
        for a, b, c in _for_each_step("polar_express", 5):
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x.mT if is_tall else x

    def theirs(params: Any) -> Any:
        if spec := importlib.util.find_spec("dion"):
            sys.modules["dion"] = importlib.util.module_from_spec(spec)  # its `__init__` needs a GPU
        return importlib.import_module("dion.dion2").Dion2(params, newton_schulz_func=polar_express)

    peer = "dion.Dion2" + ", not compiled" * (os.environ.get("TORCHDYNAMO_DISABLE") == "1")
    rules = {"Dion2": fo.rules.dion2()}
    rules |= {} if is_cpu_fast_in_bfloat16() else {"Dion2 with precision=None": fo.rules.dion2(precision=None)}
    for name, rule in rules.items():
        makers = {OURS: partial(torch_like, GPT2_LAYER, _ours(rule)), peer: partial(torch_like, GPT2_LAYER, theirs)}
        yield race(f"{name}, the matrices of one GPT-2 layer", makers, 1.0, ROUNDING).figure(peer, 1.3)


def against_heavyball() -> Iterator[Figure]:
    """Its rules differ from ours in their details, so the results are not compared. It takes minutes to compile."""
    import heavyball

    from fusedopt.torch.devices.routines import is_cpu_fast_in_bfloat16

    note = "the rules differ in details"
    soap = partial(heavyball.SOAP, precondition_frequency=REFRESH, max_precond_dim=10000, merge_dims=False)
    kron = partial(heavyball.PSGDKron, preconditioner_update_probability=1.0, max_size_triangular=8192)
    work, shapes = ("a GPT-2 layer", GPT2_LAYER) if is_cpu_fast_in_bfloat16() else ("224 LoRA matrices", LORA)
    for title, rule, name, peer, own in [
        (f"Muon, {work}", fo.rules.muon, "Muon", heavyball.Muon, shapes),
        ("SOAP, the attention matrices of a GPT-2 layer", fo.rules.soap, "SOAP", soap, ATTENTION),
        ("PSGD-Kron, the attention matrices of a GPT-2 layer", fo.rules.psgd_kron, "PSGDKron", kron, ATTENTION),
    ]:
        times = _steps((_ours(rule), peer), own, REFRESH, untimed=REFRESH + 1 if name == "SOAP" else 3)
        yield Figure(title, f"heavyball.{name}", *map(statistics.mean, times), note=note)


def _ours(rule: Any) -> Callable[..., Any]:
    import fusedopt.torch

    return partial(fusedopt.torch.Optimizer, rule=rule)


def _steps(makers: Any, shapes: Shapes, count: int, untimed: int = 1) -> list[tuple[float, ...]]:
    """The milliseconds of each optimizer's steps, taken in turns."""
    entrants = [torch_like(shapes, make, overwrites=True) for make in makers]
    rounds = [[_milliseconds(entrant) for entrant in entrants] for _ in range(untimed + count)]
    return list(zip(*rounds[untimed:], strict=True))


def _moved(make: Any, shapes: Shapes, steps: int) -> np.ndarray:
    """How far weights move from zero, with other gradients on each step."""
    import torch

    params, rng = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes], np.random.default_rng(0)
    optimizer = make(params)
    for _ in range(steps):
        for param in params:
            param.grad = torch.from_numpy(rng.standard_normal(param.shape, np.float32))
        optimizer.step()
    return np.concatenate([param.detach().numpy().ravel() for param in params])


def _check(peer: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> None:
    if not (distance := np.linalg.norm(theirs - ours) / np.linalg.norm(ours)) <= tolerance:
        raise AssertionError(f"the results of {peer} are {distance:.2g} from ours")


def _weights(entrant: Entrant) -> np.ndarray:
    assert entrant.weights
    return np.concatenate([array.ravel() for array in entrant.weights()])


def _milliseconds(entrant: Entrant) -> float:
    entrant.refresh()
    start = time.perf_counter()
    entrant.step()
    return 1e3 * (time.perf_counter() - start)
