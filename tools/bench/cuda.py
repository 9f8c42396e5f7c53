"""The PyTorch adapter on an NVIDIA GPU. Each step is waited for, so a figure includes the host's share."""

import gc
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .entrants import FUSED, GRADS, PARAMS
from .models import MODELS, Shapes, count
from .race import OURS, SAMPLE, Entrant, Figure, race

COPY = "a copy of as many bytes"
COPIED_VALUES = 2**28  # far more than a cache holds
SECONDS = 2.0

_ATTENTION: Shapes = [(2048,), (2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
_FEED_FORWARD: Shapes = [(2048,), (8192, 2048), (8192, 2048), (2048, 8192)]
SHAPES: dict[str, Shapes] = {
    "GPT-2 small": MODELS["GPT-2 small"],
    "Llama 1B": [(128256, 2048), *16 * (_ATTENTION + _FEED_FORWARD), (2048,)],
    "the 448 tensors of a LoRA": [(16, 4096), (4096, 16)] * 224,
    "1,000 tensors of 256": MODELS["1,000 tensors of 256"],
}


class Case(NamedTuple):
    model: str
    label: str
    dtype: str
    options: Mapping[str, Any]
    goal: float | None  # against torch fused
    peers: tuple[str, ...] = ()


_STOCHASTIC, _EIGHT_BITS = {"rounding": "stochastic"}, ("bitsandbytes AdamW8bit", "torchao AdamW8bit")
CASES = [
    Case("GPT-2 small", "float32", "float32", {}, 1.35, (COPY,)),
    Case("Llama 1B", "float32", "float32", {}, 1.1, (COPY,)),
    Case("the 448 tensors of a LoRA", "float32", "float32", {}, 4),
    Case("1,000 tensors of 256", "float32", "float32", {}, None),
    Case("Llama 1B", "clipped", "float32", {"max_grad_norm": 1.0}, 1.35),
    Case("Llama 1B", "all bfloat16", "bfloat16", _STOCHASTIC | {"state_dtype": "bfloat16"}, 1.25),
    Case("Llama 1B", "bfloat16, int8 state", "bfloat16", _STOCHASTIC | {"state_dtype": "int8"}, 1, _EIGHT_BITS),
]


def cuda() -> Iterator[Figure]:
    import torch

    for case in CASES:
        work = f"AdamW, {case.model}, {case.label}"
        if not torch.cuda.is_available():
            yield Figure(work, FUSED, None, None, case.goal, note="torch finds no CUDA GPU")
            continue
        for peer in (FUSED, *case.peers):  # two at a time, as each takes up to 20 GB
            goal = {FUSED: case.goal, COPY: 0.9}.get(peer)
            try:
                figure = _against(f"{work}, on {torch.cuda.get_device_name()}", case, peer, goal)
            except (MemoryError, torch.OutOfMemoryError):
                figure = Figure(work, peer, None, None, goal, note="the GPU has too little memory")
            gc.collect()
            torch.cuda.empty_cache()
            yield figure


def _against(work: str, case: Case, peer: str, goal: float | None) -> Figure:
    import fusedopt.torch

    shapes = SHAPES[case.model]
    makers = {OURS: partial(_entrant, shapes, case.dtype, partial(fusedopt.torch.AdamW, **case.options))}
    makers[peer] = _copier if peer == COPY else partial(_peer, peer, shapes, case)
    # Rounding is much of what a 16-bit weight moves by in three steps.
    outcome = race(work, makers, SECONDS, tolerance=2e-3 if case.dtype == "float32" else 0.2)
    if COPY in outcome.milliseconds:
        outcome.traffic = 28 * count(shapes)  # four float32 arrays are read, and three written
        outcome.milliseconds[COPY] *= outcome.traffic / (8 * COPIED_VALUES)
    return outcome.figure(peer, goal)


def _peer(name: str, shapes: Shapes, case: Case) -> Entrant:
    import torch

    if name == FUSED:
        return _entrant(shapes, case.dtype, partial(torch.optim.AdamW, fused=True), case.options.get("max_grad_norm"))
    if name.startswith("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit
    else:
        from torchao.optim import AdamW8bit
    return Entrant(_entrant(shapes, case.dtype, AdamW8bit).step)  # other 8-bit codes give other results


def _entrant(shapes: Shapes, dtype: str, make: Callable[..., Any], clip: float | None = None) -> Entrant:
    import torch

    def drawn(seed: int) -> Iterator[Any]:
        torch.manual_seed(seed)
        return (torch.randn(shape, device="cuda").mul_(0.02).to(getattr(torch, dtype)) for shape in shapes)

    def refresh() -> None:
        for param, grad in zip(params, drawn(GRADS), strict=True):
            param.grad = grad

    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
        torch.cuda.synchronize()

    def weights() -> list[np.ndarray]:
        return [p.detach().flatten()[:: p.numel() // SAMPLE + 1].float().cpu().numpy() for p in params]

    params = [torch.nn.Parameter(values) for values in drawn(PARAMS)]
    optimizer = make(params)
    refresh()
    return Entrant(step, weights, refresh=refresh if clip else tuple)


def _copier() -> Entrant:
    import torch

    source, result = torch.zeros(2, COPIED_VALUES, device="cuda")
    return Entrant(lambda: (result.copy_(source), torch.cuda.synchronize()))
