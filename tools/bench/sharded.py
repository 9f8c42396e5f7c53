"""Muon on shards, in two gloo processes of one thread each, against the same step with one of its savings left out."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any
from unittest import mock

from .models import Shapes
from .race import Figure

RANKS, ROUNDS = 2, 9

# The shapes, what ours is set against, and the patch that gives that.
CASES: dict[str, tuple[Shapes, str, tuple[str, Any]]] = {
    "Muon on three stacks of 16 experts, 256 x 512": (
        [(16, 256, 512)] * 3,
        "Each stack at a home",
        ("fusedopt.runtime.paths.Path.stays_in_place", lambda *_: False),
    ),
    "Muon on 32 matrices, 256 x 1,024": (
        [(256, 1024)] * 32,
        "No overlap",
        ("fusedopt.runtime.batches.MOST_WAVES", 1),
    ),
}


def sharded() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, get_context("spawn")) as ranks:
        results = list(ranks.map(_on_rank, range(RANKS), [folder] * RANKS))
    for work, (_, against, _) in CASES.items():
        ours, theirs = (max(own[work][side][0] for own in results) for side in range(2))
        sent = [sum(own[work][side][1] for own in results) / 2**20 for side in range(2)]
        note = f"{sent[0]:.3g} MiB travel, against {sent[1]:.3g}"
        yield Figure(f"{work}, on {RANKS} ranks", against, ours, theirs, note=note)


def _on_rank(rank: int, folder: str) -> dict[str, list[tuple[float, int]]]:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    try:
        return {work: _race(shapes, patch) for work, (shapes, _, patch) in CASES.items()}
    finally:
        dist.destroy_process_group()


def _race(shapes: Shapes, patch: tuple[str, Any]) -> list[tuple[float, int]]:
    """For ours and then the other: the median milliseconds of a step, and the bytes that this rank sends in one."""
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor

    import fusedopt as fo
    import fusedopt.torch as ft

    mesh, optimizers, sent = dist.init_device_mesh("cpu", (RANKS,)), [], []
    for conditions in (contextlib.nullcontext(), mock.patch(*patch)):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(distribute_tensor(torch.zeros(shape), mesh, [Shard(0)])) for shape in shapes]
        for param in params:
            param.grad = distribute_tensor(torch.randn(param.shape), mesh, [Shard(0)])
        with conditions:
            optimizers.append(optimizer := ft.Optimizer(params, fo.rules.muon(flatten=False)))
            optimizer.step()
            optimizer.step()
        sent.append(_bytes_sent(optimizer))
    for ours, theirs in zip(*(each.param_groups[0]["params"] for each in optimizers), strict=True):
        assert (ours - theirs).to_local().norm() < 0.05 * ours.to_local().norm()  # products may round to bfloat16

    def timed(optimizer: Any) -> float:
        dist.barrier()
        start = time.perf_counter()
        optimizer.step()
        return 1e3 * (time.perf_counter() - start)

    rounds = [list(map(timed, optimizers)) for _ in range(ROUNDS)]
    return list(zip(map(statistics.median, zip(*rounds, strict=True)), sent, strict=True))


def _bytes_sent(optimizer: Any) -> int:
    """To other ranks, in one step."""
    from torch.distributed import ProcessGroupGloo

    total, send = 0, ProcessGroupGloo.alltoall_base

    def counting(group: Any, inbox: Any, outbox: Any, received: list[int], sent: list[int], options: Any) -> Any:
        nonlocal total
        total += sum(sent) - sent[group.rank()]
        return send(group, inbox, outbox, received, sent, options)

    with mock.patch.object(ProcessGroupGloo, "alltoall_base", counting):
        optimizer.step()
    return total
