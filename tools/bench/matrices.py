"""Rules over matrices, through the PyTorch adapter."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from .entrants import torch_like
from .models import MODELS
from .race import OURS, Entrant, Figure, race

GPT2_LAYER = [shape for shape in MODELS["GPT-2 small"][2:14] if len(shape) == 2]
REFRESH = 10  # steps from one of SOAP's refreshes to the next
MUON = "torch.optim.Muon"
ROUNDING = 0.08  # how far apart two iterations in bfloat16 may end


def muon() -> Iterator[Figure]:
    import torch

    import fusedopt.torch
    from fusedopt.torch.devices.routines import is_cpu_fast_in_bfloat16

    def against(peer: str, make: Any, work: str, shapes: Any, goal: float | None) -> Figure:
        makers = {OURS: partial(torch_like, shapes, fusedopt.torch.Muon), peer: partial(torch_like, shapes, make)}
        return race(f"Muon, {work}", makers, tolerance=ROUNDING).figure(peer, goal)

    class InFloat32(torch.optim.Muon):
        def step(self, closure: Any = None) -> Any:
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                return super().step(closure)

    yield against(MUON, torch.optim.Muon, "224 LoRA matrices of 8 x 768", [(8, 768), (768, 8)] * 112, 8)
    if is_cpu_fast_in_bfloat16():
        yield against(MUON, torch.optim.Muon, "224 LoRA matrices of 16 x 4,096", [(16, 4096), (4096, 16)] * 112, None)
        yield against(MUON, torch.optim.Muon, "the matrices of four GPT-2 layers", GPT2_LAYER * 4, 1.1)
        return
    # Here torch emulates bfloat16 and takes minutes for a layer. Its own code in float32 is the harder peer.
    yield against(f"{MUON}, made to use float32", InFloat32, "the matrices of one GPT-2 layer", GPT2_LAYER, 1.1)
    torch_like(GPT2_LAYER[:2], fusedopt.torch.Muon).step()  # compiles
    entrants = [torch_like(GPT2_LAYER[:2], make) for make in (fusedopt.torch.Muon, torch.optim.Muon)]
    start = _weights(entrants[0])
    times = [_milliseconds(entrant.step) for entrant in entrants]
    ours, theirs = (_weights(entrant) - start for entrant in entrants)
    if not (distance := np.linalg.norm(theirs - ours) / np.linalg.norm(ours)) <= ROUNDING:
        raise AssertionError(f"the results of {MUON} are {distance:.2g} from ours")
    work = "Muon, the two attention matrices of one GPT-2 layer, one step"
    yield Figure(work, MUON, *times, 1.1, note="torch emulates bfloat16 on this CPU")


def soap() -> Iterator[Figure]:
    """The results are not compared: a long matrix's covariance has a null space, which has no unique basis."""
    import pytorch_optimizer

    import fusedopt as fo
    import fusedopt.torch

    optimizers = partial(fusedopt.torch.Optimizer, rule=fo.rules.soap), pytorch_optimizer.SOAP
    small = torch_like([(rows // 6, columns // 6) for rows, columns in GPT2_LAYER], optimizers[0], fresh=True)
    for _ in range(REFRESH + 1):  # compiles
        small.step()
    steps = [torch_like(GPT2_LAYER, make, fresh=True).step for make in optimizers]
    _, *period = ([_milliseconds(step) for step in steps] for _ in range(REFRESH + 1))  # the first only finds bases
    ours, theirs = (sum(own) / REFRESH for own in zip(*period, strict=True))
    work = "SOAP, the matrices of one GPT-2 layer, ten steps with one refresh"
    yield Figure(work, "pytorch_optimizer.SOAP", ours, theirs, 1.2)


def _weights(entrant: Entrant) -> np.ndarray:
    assert entrant.weights
    return np.concatenate([array.ravel() for array in entrant.weights()])


def _milliseconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)
