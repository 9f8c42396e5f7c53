"""fusedopt and its peers, each set up as its own documentation advises, on the same values."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import fusedopt as fo

from .models import Shapes, count, filled
from .race import Entrant

FUSED, FOREACH, DEFAULT, COMPILED = "torch fused", "torch foreach", "torch default", "torch.compile"
OPTAX, DEEPSPEED = "optax", "DeepSpeed CPU Adam"
PARAMS, GRADS = 1, 2  # seeds


def ours(shapes: Shapes, rule: Any, dtype: Any = np.float32, on_device: bool = False, **options: Any) -> Entrant:
    params, grads = filled(shapes, PARAMS, dtype), filled(shapes, GRADS, dtype)
    if on_device:
        params, grads = fo.to_device(params), fo.to_device(grads)
    optimizer = fo.Optimizer(params, rule, **options)

    def step_and_wait() -> None:
        optimizer.step(grads)
        params[0].queue.finish()

    step = step_and_wait if on_device else lambda: optimizer.step(grads)
    return Entrant(step, lambda: fo.to_host(params), count(shapes) * bytes_per_element(rule, dtype, **options))


def bytes_per_element(rule: Any, dtype: Any = np.float32, **options: Any) -> float:
    """Of a matrix, averaged over steps, as some rules do more on every k-th."""
    params, grads, moved = np.ones((64, 64), dtype), np.ones((64, 64), dtype), []
    optimizer = fo.Optimizer(params, rule, **options)
    for _ in range(31):
        optimizer.step(grads)
        moved.append(sum(kernel.bytes_per_element for kernel in optimizer.kernels()))
    return float(np.mean(moved[-10:]))


def as_tensor(array: np.ndarray) -> Any:
    """In NumPy's memory, so that every entrant's weights get the same kind of pages."""
    import torch

    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


def torch_like(
    shapes: Shapes,
    make: Callable[..., Any],
    dtype: Any = np.float32,
    *,
    compiled: bool = False,
    clip: float | None = None,
    overwrites: bool = False,
    fresh: bool = False,
    same_results: bool = True,
) -> Entrant:
    """Any `torch.optim.Optimizer`. With `fresh`, every step finds other gradient tensors than the last."""
    import torch

    arrays = filled(shapes, PARAMS, dtype)
    params = [torch.nn.Parameter(as_tensor(array)) for array in arrays]
    sets = [[as_tensor(grad) for grad in filled(shapes, GRADS, dtype)] for _ in range(1 + 2 * fresh)]

    def give(grads: list[Any]) -> None:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    give(sets[0])
    optimizer = make(params)
    getattr(optimizer, "train", tuple)()
    if compiled:
        torch.compiler.reset()  # or after eight entrants, torch would stop compiling the next line's function
    optimize = torch.compile(lambda: optimizer.step()) if compiled else optimizer.step

    def step() -> None:
        if fresh:
            sets.append(sets.pop(0))
            give(sets[0])
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        optimize()

    refresh = (lambda: give(list(map(as_tensor, filled(shapes, GRADS, dtype))))) if overwrites or clip else tuple
    return Entrant(step, (lambda: arrays) if same_results else None, refresh=refresh)


def torch_optim(shapes: Shapes, name: str, dtype: Any = np.float32, compiled: bool = False, **hyper: Any) -> Entrant:
    import torch

    return torch_like(shapes, lambda params: getattr(torch.optim, name)(params, **hyper), dtype, compiled=compiled)


def optax_step(transformation: Any) -> Callable[..., Any]:
    import jax
    import optax

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def optax_jit(shapes: Shapes, name: str, **hyper: Any) -> Entrant:
    import jax
    import optax

    transformation = getattr(optax, name)(**hyper)
    params, grads = ([jax.numpy.array(array) for array in filled(shapes, seed)] for seed in (PARAMS, GRADS))
    held, update = [params, transformation.init(params)], optax_step(transformation)

    def step() -> None:
        held[:] = update(*held, grads)
        held[0][-1].block_until_ready()  # one computation gives them all

    return Entrant(step, lambda: [np.array(array) for array in held[0]])


def adamw_peers(shapes: Shapes, *names: str) -> dict[str, Callable[[], Entrant]]:
    def deepspeed() -> Entrant:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return torch_like(shapes, lambda params: DeepSpeedCPUAdam(params, weight_decay=0.01))

    peers = {
        FUSED: lambda: torch_optim(shapes, "AdamW", fused=True),
        FOREACH: lambda: torch_optim(shapes, "AdamW", foreach=True),
        COMPILED: lambda: torch_optim(shapes, "AdamW", compiled=True),
        OPTAX: lambda: optax_jit(shapes, "adamw", learning_rate=1e-3, weight_decay=0.01),
        DEEPSPEED: deepspeed,
    }
    return {name: peers[name] for name in names}
