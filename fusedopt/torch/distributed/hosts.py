"""Collectives between ranks. GPU tensors go through the user's process group, and CPU tensors through one of our own.

NCCL takes no CPU tensor, and the user's gloo group may be in use on another thread, as during `dcp.async_save`.
"""

import contextlib
import pickle
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..private import private

_beside: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def all_reduce(values: torch.Tensor, operation: Any, group: Any) -> None:
    """Reduce a CPU or GPU tensor over the ranks, in place. Under NCCL the host does not wait for the GPU."""
    if not values.is_cpu:
        dist.all_reduce(values, operation, group)
    elif operation == dist.ReduceOp.MAX and not values.is_floating_point():  # ranks could differ on a zero's sign
        _maximum(values, _cpu_group(group))
    else:
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        _cpu_group(group).allreduce([values], options).wait()


def all_to_all(inbox: torch.Tensor, outbox: torch.Tensor, received: list[int], sent: list[int], group: Any) -> Any:
    """Start to send a part of `outbox` to each rank, and to fill `inbox` from each. Returns the work to wait for.

    The lists hold the parts' lengths.
    """
    if inbox.is_cpu:
        return _cpu_group(group).alltoall_base(inbox, outbox, received, sent, dist.AllToAllOptions())
    return dist.all_to_all_single(inbox, outbox, received, sent, group, async_op=True)


def all_gather(own: Any, group: Any) -> list[Any]:
    """Gather small objects. torch's own sends them through the current GPU, which a program need not have set."""
    text, rank = bytearray(pickle.dumps(own)), dist.get_rank(group)
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device="cpu")
    sizes[rank] = len(text)
    all_reduce(sizes, dist.ReduceOp.SUM, group)
    texts = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device="cpu")
    parts = texts.split(sizes.tolist())
    parts[rank].copy_(torch.frombuffer(text, dtype=torch.uint8))
    all_reduce(texts, dist.ReduceOp.SUM, group)
    return [pickle.loads(part.numpy().tobytes()) for part in parts]


def _maximum(values: torch.Tensor, group: Any) -> None:
    """Take the maximum over N ranks in ceil(log2 N) rounds, where gloo's ring takes 2(N - 1).

    Each round doubles the number of ranks that one has heard from. To hear from some twice does not change a maximum.
    """
    rank, size, heard = group.rank(), group.size(), values.clone()
    for distance in (2**k for k in range((size - 1).bit_length())):
        for work in group.recv([heard], (rank - distance) % size, 0), group.send([values], (rank + distance) % size, 0):
            work.wait()
        torch.maximum(values, heard, out=values)


def _cpu_group(group: Any) -> Any:
    """Our gloo group of the same ranks. `new_group` would hang unless all ranks had made equally many groups."""
    if group not in _beside:
        backends = dist.get_backend_config(group)
        if "cpu:" in backends and "cpu:gloo" not in backends:  # MPI, for one, has no store for gloo's ranks to meet in
            return group
        if not dist.is_gloo_available():
            raise RuntimeError("the ranks agree on each step over gloo, which this build of torch lacks. Use another.")
        # The groups that one `split_group` makes share a name, and so a place in the store.
        prefix = f"fusedopt/{dist.get_global_rank(group, 0)}"
        store_of = private("torch.distributed.distributed_c10d:_get_process_group_store", "a sharded step")
        store = dist.PrefixStore(prefix, store_of(group))
        timeout = dist.default_pg_timeout
        with contextlib.suppress(AttributeError, RuntimeError):  # not every back end shows its own
            timeout = group._get_backend(group._device_types[0]).options._timeout
        _beside[group] = dist.ProcessGroupGloo(store, dist.get_rank(group), dist.get_world_size(group), timeout)
    return _beside[group]
