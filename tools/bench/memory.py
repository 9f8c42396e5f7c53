"""Peak resident memory, each in a process of its own, after a small run has loaded and compiled everything."""

import gc
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fusedopt as fo

from .dense import GPT2
from .entrants import FUSED, GRADS, OPTAX, PARAMS, adamw_peers, torch_like
from .isolation import isolated
from .models import Shapes, count, filled
from .race import Figure
from .sparse import WIDTH, batches

MEGABYTE = 1e6
NEEDED = "weights, gradients and state"


def _resident(key: str) -> float:
    (kilobytes,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes) / MEGABYTE


def peak_of(work: Callable[[], object]) -> float:
    """The megabytes that `work` adds at its most."""
    gc.collect()  # or what the small run left would be freed meanwhile, and hide as much
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before


def _steps(shapes: Shapes, rule: str, on_device: bool = False, **options: Any) -> Any:
    def made(seed: int) -> list[Any]:
        # One tensor at a time, so that the host's copies do not count.
        return [fo.to_device(filled([shape], seed)[0]) for shape in shapes] if on_device else filled(shapes, seed)

    params, grads = made(PARAMS), made(GRADS)
    optimizer = fo.Optimizer(params, getattr(fo.rules, rule)(), **options)
    for _ in range(3):
        optimizer.step(grads)
    if on_device:
        params[0].queue.finish()
    return optimizer


def _ours(rule: str, options: dict[str, Any]) -> float:
    _steps([(2048, 768), (768,), (300, 5000)], rule, **options)
    return peak_of(lambda: _steps(GPT2, rule, **options))


def _peer(name: str) -> float:
    def steps(shapes: Shapes) -> None:
        if name == "adapter":
            import fusedopt.torch

            entrant = torch_like(shapes, fusedopt.torch.AdamW)
        else:
            entrant = adamw_peers(shapes, name)[name]()
        for _ in range(3):
            entrant.step()

    steps([(2048, 768)])
    return peak_of(lambda: steps(GPT2))


def _checkpoint() -> float:
    optimizer = _steps(GPT2, "adamw", state_dtype="int8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        return peak_of(lambda: (optimizer.save(path), optimizer.load(path)))


def _sparse(rows: int) -> float:
    """SGD has no state, so all that it adds is the step's own."""
    table, work = np.ones((rows, WIDTH), np.float32), batches(rows, skewed=False)
    fo.Optimizer(table[:10], fo.rules.sgd()).step(fo.Rows(work[0][0] % 10, work[0][1]))
    optimizer = fo.Optimizer(table, fo.rules.sgd())
    return peak_of(lambda: [optimizer.step(fo.Rows(*batch)) for batch in work])


def memory() -> Iterator[Figure]:
    values = count(GPT2) / MEGABYTE
    factors = sum(sum(shape) for shape in GPT2) / MEGABYTE
    adamw = isolated(_ours, "adamw", {})
    for work, peak, needed in [
        ("AdamW", adamw, 16 * values),
        ("LAMB", isolated(_ours, "lamb", {}), 16 * values),
        ("Adafactor", isolated(_ours, "adafactor", {}), 8 * values + 4 * factors),
        ("AdamW on OpenCL", isolated(_ours, "adamw", {"on_device": True}), 16 * values),
        ("fusedopt.torch.AdamW", isolated(_peer, "adapter"), 16 * values),
    ]:
        yield Figure(f"{work}, GPT-2 small", NEEDED, peak, needed, 1 / 1.01, "MB")
    for peer in (FUSED, OPTAX):
        yield Figure("AdamW, GPT-2 small", peer, adamw, isolated(_peer, peer), unit="MB")
    state = isolated(_ours, "adamw", {"state_dtype": "int8"}) / values - 8
    yield Figure("Two int8 slots in memory", "the limit", state, 2.2, 1, "bytes a value")
    yield Figure("Saving and loading int8 state", "a decoded copy", isolated(_checkpoint), 8 * values, 1, "MB")
    for rows in (10**6, 10**7):
        yield Figure(f"8,192 rows of {rows:,} x 64", "the batch", isolated(_sparse, rows), 8192 * 256 / 1e6, 1, "MB")
