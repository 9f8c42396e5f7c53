"""AdamW on whole models, in every storage format, on the host and on an OpenCL device."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import fusedopt as fo

from .entrants import (
    COMPILED,
    DEEPSPEED,
    FOREACH,
    FUSED,
    GRADS,
    OPTAX,
    PARAMS,
    adamw_peers,
    bytes_per_element,
    optax_step,
    ours,
    torch_like,
    torch_optim,
)
from .isolation import isolated
from .models import MODELS, Shapes, count, filled
from .movers import MOVER, device_mover, host_mover
from .race import OURS, Entrant, Figure, race

NOISE = 0.95  # a peer leads by more than the noise when our ratio is below this
GPT2 = MODELS["GPT-2 small"]


def adamw() -> Iterator[Figure]:
    goals = {"GPT-2 small": 0.95, "ResNet-50": NOISE, "1,000 tensors of 256": 10, "784-128-10 MLP": 1.5}
    for model, shapes in MODELS.items():
        makers = {OURS: partial(ours, shapes, fo.rules.adamw())} | adamw_peers(shapes, FUSED, FOREACH, OPTAX, DEEPSPEED)
        if len(shapes) < 1000:  # torch.compile takes many minutes over a thousand tensors
            makers |= adamw_peers(shapes, COMPILED)
        if count(shapes) > 10**7:
            makers[MOVER] = partial(host_mover, count(shapes), 28)
        seconds = 15 if shapes is GPT2 else 4
        yield from race(f"AdamW, {model}", makers, seconds).figures({FUSED: goals[model], MOVER: 0.9}, NOISE)

    shapes = [(2**18,)]
    makers = {OURS: partial(_decayed, shapes), "a normal step": partial(_timed_only, shapes)}
    yield race("AdamW, moments decayed towards subnormals", makers, 1).figure("a normal step", 1 / 1.2)

    fewer = "10 steps of 1,000 tensors"
    makers = {OURS: partial(ours, [(16,)] * 10_000, fo.rules.adamw()), fewer: partial(_timed_only, [(16,)] * 1000, 10)}
    yield race("AdamW, 10,000 tensors of 16", makers, 1).figure(fewer, 0.5)


def monitor() -> Iterator[Figure]:
    """Its reports should cost no more than a tenth of the step."""
    for model, shapes in MODELS.items():
        makers = {OURS: partial(ours, shapes, fo.rules.monitor(fo.rules.adamw()))}
        makers["our AdamW"] = partial(ours, shapes, fo.rules.adamw())
        yield race(f"monitor(adamw), {model}", makers, 4).figure("our AdamW", 1 / 1.1)


def _timed_only(shapes: Shapes, times: int = 1) -> Entrant:
    step = ours(shapes, fo.rules.adamw()).step
    return Entrant(lambda: [step() for _ in range(times)])


def _decayed(shapes: Shapes) -> Entrant:
    """After one tiny gradient come zeros, so both moments decay into the subnormals."""
    optimizer = fo.Optimizer(filled(shapes, PARAMS), fo.rules.adamw())
    optimizer.step([grad * 1e-15 for grad in filled(shapes, GRADS)])
    zeros = [0 * grad for grad in filled(shapes, GRADS)]
    for _ in range(600):
        optimizer.step(zeros)
    return Entrant(lambda: optimizer.step(zeros))


def first_step() -> Iterator[Figure]:
    """Large tensors are cut to a hundredth, which leaves out the time to touch the state's memory."""
    for model in ("GPT-2 small", "1,000 tensors of 256", "784-128-10 MLP"):
        shapes = [(shape[0] // 100, *shape[1:]) if count([shape]) > 500_000 else shape for shape in MODELS[model]]
        samples: dict[str, list[float]] = {OURS: [], OPTAX: []}
        for name in 3 * [OURS, OPTAX]:
            with tempfile.TemporaryDirectory() as empty:
                samples[name].append(isolated(_first_step, name, shapes, environment={"FUSEDOPT_CACHE_DIR": empty}))
        yield Figure(f"Construction to first step, {model}", OPTAX, *map(statistics.median, samples.values()), 10)


def _first_step(name: str, shapes: Shapes) -> float:
    params, grads = filled(shapes, PARAMS), filled(shapes, GRADS)
    if name == OURS:
        start = time.perf_counter()
        fo.Optimizer(params, fo.rules.adamw()).step(grads)
    else:
        import jax
        import optax

        params, grads = jax.block_until_ready(jax.device_put((params, grads)))
        start = time.perf_counter()
        transformation = optax.adamw(1e-3)
        jax.block_until_ready(optax_step(transformation)(params, transformation.init(params), grads))
    return 1e3 * (time.perf_counter() - start)


def command() -> Iterator[Figure]:
    def python(*arguments: str) -> Entrant:
        return Entrant(partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True))

    imports = "importing NumPy and llvmlite"
    makers = {
        OURS: partial(python, "-m", "fusedopt", "emit", "adamw"),
        imports: partial(python, "-c", "import numpy, llvmlite.binding"),
    }
    yield race("fusedopt emit adamw", makers, 10).figure(imports, 0.5)


def formats() -> Iterator[Figure]:
    def torchao() -> Entrant:
        from torchao.optim import AdamW8bit

        return torch_like(GPT2, AdamW8bit)

    # Rounding is most of what a 16-bit weight moves by in three steps, so the tolerances are wide.
    cases = [
        ("all bfloat16, stochastic", bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}, 2),
        ("int8 state", np.float32, {"state_dtype": "int8"}, 1),
        ("int4 state", np.float32, {"state_dtype": "int4"}, 0.8),
        ("bfloat16 state", np.float32, {"state_dtype": "bfloat16"}, NOISE),
        ("bfloat16, float32 state", bfloat16, {}, NOISE),
        ("bfloat16, Kahan", bfloat16, {"rounding": "kahan"}, NOISE),
        ("bfloat16, master weights", bfloat16, {"rounding": "master"}, NOISE),
        ("float16, float32 state", np.float16, {}, NOISE),
        ("float64", np.float64, {}, NOISE),
    ]
    for label, dtype, options, goal in cases:
        makers = {
            OURS: partial(ours, GPT2, fo.rules.adamw(), dtype, **options),
            FUSED: partial(_fused_in, dtype),
            MOVER: partial(host_mover, count(GPT2), bytes_per_element(fo.rules.adamw(), dtype, **options)),
        }
        if label == "int8 state":
            makers["torchao AdamW8bit"] = torchao
        outcome = race(f"AdamW, GPT-2 small, {label}", makers, 4, tolerance=0.3 if "int4" in label else 0.1)
        yield from outcome.figures({FUSED: goal, MOVER: 0.9}, 20)

    optimizer = fo.Optimizer(filled(GPT2, PARAMS), fo.rules.adamw(), state_dtype="int8")
    optimizer.step(filled(GPT2, GRADS))
    with tempfile.TemporaryDirectory() as folder:
        optimizer.save(path := Path(folder, "state.safetensors"))
        yield Figure("Two int8 slots on disk", "the limit", path.stat().st_size / count(GPT2), 2.2, 1, "bytes a value")


def _fused_in(dtype: object) -> Entrant:
    """torch's float16 second moment underflows, so its results are not ours."""
    entrant = torch_optim(GPT2, "AdamW", dtype, fused=True)
    return Entrant(entrant.step) if dtype is np.float16 else entrant


def opencl() -> Iterator[Figure]:
    queue = fo.to_device(np.zeros(1, np.float32)).queue
    device, values, small = queue.device.name, 2**24, MODELS["1,000 tensors of 256"]
    on_device = partial(ours, rule=fo.rules.adamw(), on_device=True)
    makers = {OURS: partial(on_device, [(values,)]), MOVER: partial(device_mover, queue, values)}
    yield race(f"AdamW, 16M values, on {device}", makers).figure(MOVER, 0.95)
    makers = {OURS: partial(on_device, small)} | adamw_peers(small, FUSED)
    yield race(f"AdamW, 1,000 packed tensors of 256, on {device}", makers).figure(FUSED, 4)
    for model, goal in {"GPT-2 small": 0.95, "1,000 tensors of 256": 1}.items():
        makers = {OURS: partial(on_device, MODELS[model]), "torch fused on CUDA": partial(_cuda, MODELS[model])}
        yield race(f"AdamW, {model}, on {device}", makers, 1).figure("torch fused on CUDA", goal)


def _cuda(shapes: Shapes) -> Entrant:
    import torch

    params = [torch.from_numpy(array).cuda().requires_grad_() for array in filled(shapes, PARAMS)]
    for param, grad in zip(params, filled(shapes, GRADS), strict=True):
        param.grad = torch.from_numpy(grad).cuda()
    optimizer = torch.optim.AdamW(params, fused=True)
    return Entrant(lambda: (optimizer.step(), torch.cuda.synchronize()), lambda: [p.detach().cpu() for p in params])
