"""Collectives of the ranks' hosts. NCCL takes no CPU tensor, and to read a GPU's would wait for all of its work."""

import pickle
import weakref
from typing import Any

import torch
import torch.distributed as dist

_beside: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def all_reduce(values: torch.Tensor, operation: Any, group: Any) -> None:
    """Of a tensor on the CPU or a GPU. For the latter, the host does not wait under NCCL."""
    if values.is_cuda or "cpu:" in dist.get_backend_config(group):
        dist.all_reduce(values, operation, group)
        return
    options = dist.AllreduceOptions()
    options.reduceOp = operation
    _gloo_beside(group).allreduce([values], options).wait()


def all_gather(own: Any, group: Any) -> list[Any]:
    """Of small objects. torch's own sends them through the current GPU, which a program need not have set."""
    text, rank = bytearray(pickle.dumps(own)), dist.get_rank(group)
    sizes = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device="cpu")
    sizes[rank] = len(text)
    all_reduce(sizes, dist.ReduceOp.SUM, group)
    texts = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device="cpu")
    parts = texts.split(sizes.tolist())
    parts[rank].copy_(torch.frombuffer(text, dtype=torch.uint8))
    all_reduce(texts, dist.ReduceOp.SUM, group)
    return [pickle.loads(part.numpy().tobytes()) for part in parts]


def _gloo_beside(group: Any) -> Any:
    """Not from `new_group`, which hangs unless all of the ranks have made the same number of groups so far."""
    if group not in _beside:
        if not dist.is_gloo_available():
            raise RuntimeError("the ranks agree on each step over gloo, which this build of torch lacks. Use another.")
        # The groups that one `split_group` makes share a name, and so a place in the store.
        prefix = f"fusedopt/{dist.get_global_rank(group, 0)}"
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
        size, timeout = dist.get_world_size(group), dist.default_pg_timeout
        _beside[group] = dist.ProcessGroupGloo(store, dist.get_rank(group), size, timeout)
    return _beside[group]
