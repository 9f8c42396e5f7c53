"""Makes reductions span the model under `ZeroRedundancyOptimizer`, which gives each rank some whole parameters."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ...compiler.shard import Shard
from ...language.extents import MODEL
from ..devices.cpu import unsupported
from ..devices.gpu import Devices
from ..params import Param
from ..private import private
from ..state.counts import new_count


def enclosing_zero(params: Iterable[torch.Tensor]) -> Any:
    """The `ZeroRedundancyOptimizer` whose constructor is making an optimizer for its part, `params`, if one is.

    It keeps its process group to itself, and without that a norm of the model would cover one rank's part alone.
    """
    kind = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe() if kind else None
    while kind and frame:
        if frame.f_code is inspect.unwrap(kind.__init__).__code__:
            zero = frame.f_locals["self"]
            partition = private("torch.distributed.optim:ZeroRedundancyOptimizer._partition_parameters", kind.__name__)
            part = {id(param) for group in partition(zero)[zero.rank] for param in group["params"]}
            return zero if part == set(map(id, params)) else None
        frame = frame.f_back
    return None


def add_stand_ins(zero: Any, groups: int, tensors: list[Param], devices: Devices) -> list[torch.Tensor]:
    """Add an empty tensor to each group, through which a rank that has nothing to step there joins its reductions."""
    arrays = []
    for i, param in ((i, p) for i, group in enumerate(zero.param_groups[:groups]) for p in group["params"][:1]):
        shape, device = tuple(param.shape) or (1,), "cpu" if unsupported(param) else param.device
        arrays.append(torch.empty((0, *shape[1:]), dtype=torch.float32, device=device))
        tensors.append(Param.of(len(tensors), f"<{len(tensors)}>", i, arrays[-1], devices, None))
        tensors[-1].shard = Shard(shape, (0,) * len(shape), (), owner=False, is_home=False)
    return arrays


def catch_up(runtime: Any, params: list[Any]) -> None:
    """Give the stand-ins the counts and the model's state that only other ranks have after a load or a new group."""
    state, before = runtime.state, runtime.marks
    marks = list(map(id, state.entries.values()))  # ZeRO loads by putting new dicts there
    if runtime.peers.agree_before_step(asks=before is None or marks[: len(before)] != before):
        runtime.read_counts(params)
        oldest = {t.group: t for t in sorted(runtime.tensors, key=runtime.counts.of) if t.shard.owner and not t.is_idle}
        progress = {}
        for tensor, path in runtime.paths_of(runtime.look_ahead(), list(oldest.values())).items():
            others = [name for name, slot in path.trace.slots.items() if slot.extent != MODEL]
            own = {key: value for key, value in state.of(params, tensor).items() if key not in others}
            numbers = {key: value.item() for key, value in own.items() if getattr(value, "shape", None) == ()}
            progress[tensor.group] = runtime.counts.of(tensor), numbers
        ranks = runtime.peers.gather(progress)
        for index, own in state.stand_ins.items():
            group = runtime.tensors[index].group
            count, numbers = max(
                (rank[group] for rank in ranks if group in rank), key=lambda pair: pair[0], default=(0, {})
            )
            own.clear()
            own |= {key: new_count(value) for key, value in numbers.items() if count}
        runtime.counts.all[-1] = max((count for rank in ranks for count, _ in rank.values()), default=0)
    runtime.marks = marks
