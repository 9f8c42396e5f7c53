"""The optimizer's share of a real DeepSpeed ZeRO-2 step with CPU offload, in one process on gloo."""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .entrants import FUSED
from .race import CHECKED_STEPS, OURS, Entrant, Figure, race

CPU_ADAM = "DeepSpeedCPUAdam"  # DeepSpeed builds it on first use, with ninja and a C++ compiler
LAYERS, WIDTH = 8, 2048
CONFIG = {
    "train_batch_size": 2,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 2 * WIDTH**2},
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}


def offload(seconds: float = 15) -> Iterator[Figure]:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    import deepspeed
    import torch

    import fusedopt.torch

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # one rank needs none, and it would be compiled
    deepspeed.utils.logger.setLevel(logging.ERROR)
    peers = {CPU_ADAM: deepspeed.ops.adam.DeepSpeedCPUAdam, FUSED: partial(torch.optim.AdamW, fused=True)}
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        for state_dtype, goals in [("float32", {CPU_ADAM: 1.3, FUSED: 1.1}), ("bfloat16", {CPU_ADAM: 1.7})]:
            classes = {OURS: partial(fusedopt.torch.AdamW, state_dtype=state_dtype)} | {
                own: peers[own] for own in goals
            }
            times: dict[str, list[float]] = {name: [] for name in classes}
            makers = {name: partial(_engine, make, times[name]) for name, make in classes.items()}
            work = f"AdamW in a ZeRO-2 offload step, {LAYERS * WIDTH**2 / 1e6:.0f}M weights, {state_dtype} state"
            outcome = race(work, makers, seconds, tolerance=0.05)
            for name in outcome.milliseconds:  # those were of whole training steps
                outcome.milliseconds[name] = 1e3 * statistics.median(times[name][CHECKED_STEPS:])
            yield from outcome.figures(goals)
        torch.distributed.destroy_process_group()


def _engine(make: Callable[..., Any], times: list[float]) -> Entrant:
    """Each training step adds to `times` the seconds that it spent in the optimizer, for both groups."""
    import deepspeed
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    groups = [
        {"params": [layer.weight for layer in model], "weight_decay": 0.1},
        {"params": [layer.bias for layer in model], "weight_decay": 0.0},
    ]
    optimizer, inputs = make(groups, lr=1e-6), torch.randn(2, WIDTH, dtype=torch.bfloat16)
    engine, untimed = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0], optimizer.step

    def timed() -> None:
        start = time.perf_counter()
        untimed()
        times[-1] += time.perf_counter() - start

    def step() -> None:
        times.append(0.0)
        engine.backward(engine(inputs).float().square().sum())
        engine.step()

    optimizer.step = timed
    return Entrant(step, lambda: [group["params"][0].detach() for group in optimizer.param_groups])
