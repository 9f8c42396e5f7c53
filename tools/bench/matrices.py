"""Rules over matrices, through the PyTorch adapter."""

import time
from collections.abc import Iterator
from functools import partial

from .entrants import torch_like
from .models import MODELS
from .race import OURS, Figure, race

GPT2_LAYER = [shape for shape in MODELS["GPT-2 small"][2:14] if len(shape) == 2]
REFRESH = 10  # steps from one of SOAP's refreshes to the next


def muon() -> Iterator[Figure]:
    import torch

    import fusedopt.torch

    peer = "torch.optim.Muon"
    for work, shapes, goal in [
        ("224 LoRA matrices of 8 x 768", [(8, 768), (768, 8)] * 112, 8),
        ("224 LoRA matrices of 16 x 4,096", [(16, 4096), (4096, 16)] * 112, None),
        ("the matrices of four GPT-2 layers", GPT2_LAYER * 4, 1.1),
    ]:
        optimizers = {OURS: fusedopt.torch.Muon, peer: torch.optim.Muon}
        makers = {name: partial(torch_like, shapes, make) for name, make in optimizers.items()}
        yield race(f"Muon, {work}", makers, tolerance=0.08).figure(peer, goal)  # both round to bfloat16


def soap() -> Iterator[Figure]:
    """The results are not compared: a long matrix's covariance has a null space, which has no unique basis."""
    import pytorch_optimizer

    import fusedopt as fo
    import fusedopt.torch

    optimizers = partial(fusedopt.torch.Optimizer, rule=fo.rules.soap), pytorch_optimizer.SOAP
    steps = [torch_like(GPT2_LAYER, make, fresh=True).step for make in optimizers]
    seconds = [0.0, 0.0]
    for number in range(-REFRESH - 1, REFRESH):  # the first step and one period are not timed, as they compile
        for side, step in enumerate(steps):
            start = time.perf_counter()
            step()
            seconds[side] += (number >= 0) * (time.perf_counter() - start)
    ours, theirs = (1e3 * total / REFRESH for total in seconds)
    yield Figure("SOAP, the matrices of one GPT-2 layer, with refreshes", "pytorch_optimizer.SOAP", ours, theirs, 1.2)
