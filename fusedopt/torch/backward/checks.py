"""What `in_backward` cannot work with: how each is seen, and the error that it gets."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ...compiler.plan import is_total
from ...language.errors import RuleError
from ...language.extents import MODEL, STEP
from ...language.graph import live
from ...runtime.paths import Path
from ...runtime.runtime import Runtime
from ...runtime.step import Counts
from ..distributed.flattening import FSDP1, managed_by_fsdp1
from ..instances import Instances, holding

STEPS_LOOKED_AT = 32
HOW_TO_CLIP = "To guard against spikes, wrap the rule in fusedopt.rules.clip_by_running_norm."
PARTLY_APPLIED = (
    "With in_backward, earlier gradients of this step were applied: the parameters whose .grad is None have been "
    "stepped, and the others have not. That step is over: call zero_grad() before the next."
)
SCALED = (
    "in_backward cannot be used with GradScaler: gradients are applied before it can unscale or check them. Train in "
    "bfloat16, or leave in_backward out. Weights that this backward pass stepped got scaled gradients, so go back to a "
    "checkpoint."
)
EDITED = (
    "with in_backward, gradients cannot be clipped, scaled or cleared between backward() and step(), as backward() has "
    "applied them. So one step went unclipped. Remove your clip_grad_norm_ or other change of .grad, set Trainer's "
    f"max_grad_norm to 0, and leave out Lightning's gradient_clip_val; or leave in_backward out. {HOW_TO_CLIP}"
)


class Others:
    """The other optimizers and the data-parallel wrappers that have an optimizer's parameters."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._optimizers, self._wrappers, self._fsdp1 = Instances(), Instances(), Instances()
        self._older = {id(other): weakref.ref(other) for other in self._optimizers.of(torch.optim.Optimizer)}

    def claimed(self) -> set[int]:
        """The `id` of each parameter of a newer optimizer. A dropped one often lives on, in its scheduler."""
        claimed: set[int] = set()
        for other in self._optimizers.of(torch.optim.Optimizer):
            is_older = id(other) in self._older and self._older[id(other)]() is other
            # A framework's wrapper of this optimizer has its very list of groups.
            if not is_older and getattr(other, "param_groups", None) is not self._optimizer.param_groups:
                claimed.update(map(id, params_of(other)))
        return claimed

    def refuse_wrappers(self) -> None:
        """These average the gradients over the ranks only after our hooks have run."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        params, kinds = params_of(self._optimizer), [torch.nn.parallel.DistributedDataParallel]
        kinds += [sys.modules["deepspeed"].DeepSpeedEngine] if "deepspeed" in sys.modules else []
        wrappers = self._wrappers.of(*kinds)
        # ZeRO has put other tensors in the groups, and keeps the optimizer.
        found = holding(wrappers, params) + [
            own for own in wrappers if vars(own).get("client_optimizer") == self._optimizer
        ]
        names = [type(own).__name__ for own in found] + [FSDP1.name] * bool(managed_by_fsdp1(params, self._fsdp1))
        if names:
            raise RuntimeError(
                f"in_backward cannot be used with {names[0]}: each rank would apply its own gradients before they are "
                "averaged. Shard the model with fully_shard, or leave in_backward out. Nothing was updated."
            )


def params_of(optimizer: Any) -> list[Any]:
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


def refuse_options(max_grad_norm: float | None, skip_nonfinite: bool, zero: object) -> None:
    for name in ["max_grad_norm"] * (max_grad_norm is not None) + ["skip_nonfinite"] * skip_nonfinite:
        raise ValueError(
            f"in_backward cannot be used with {name}, which needs all gradients before any is applied. "
            f"Leave one of them out. {HOW_TO_CLIP}"
        )
    if zero:
        raise ValueError(
            "in_backward cannot be used with ZeroRedundancyOptimizer, whose gradients are averaged only after the "
            "backward pass. Shard the model with fully_shard, or leave in_backward out."
        )


def warn_if_made_at_once(params: Sequence[Any], bucket_bytes: int) -> None:
    """Within a backward pass: whether one `autograd.Function`, as a compiled graph is, makes most of the gradients."""
    sizes = {id(p): p.numel() * p.element_size() for p in params if p.requires_grad and not is_lazy(p)}
    for node in Instances().of(torch.autograd.function.BackwardCFunction):
        made = [0]
        with contextlib.suppress(RuntimeError):  # its graph is gone
            made += [sizes.get(key, 0) for key in {id(getattr(to, "variable", None)) for to, _ in node.next_functions}]
        if sum(made) > max(sum(sizes.values()) / 2, max(made) + bucket_bytes):
            return warnings.warn(
                "in_backward saves little or nothing here: one operation makes most of the gradients at once, as in "
                "a model that is compiled whole. Compile each block by itself, or leave in_backward out.",
                stacklevel=1,
            )


def versions(groups: Sequence[Mapping[str, Any]]) -> list[tuple[str, torch.Tensor, int]]:
    """The hyperparameters that kernels read from tensors, with the counts of their writes so far."""
    return [
        (name, item, item._version)
        for given in groups
        for name, value in given.items()
        for item in (value.values() if isinstance(value, Mapping) else value if type(value) is tuple else [value])
        if isinstance(item, torch.Tensor) and not item.is_inference()
    ]


def refuse_totals(paths: Iterable[Path]) -> None:
    """A total over the model is known only when the step ends. Then only the model's state and reports can use it."""
    for path in set(paths):
        trace = path.trace
        values = [*trace.stores.values(), *(node for _, node in trace.reports), *(n.args[0] for n in trace.shared)]
        of_tensors = [trace.result, *(node for node in values if node.extent not in (STEP, MODEL))]
        of_tensors += [node for name, node in trace.stores.items() if trace.slots[name].extent != MODEL]
        for total in filter(is_total, live(of_tensors)):
            raise ValueError(
                f'in_backward cannot be used with {path.title}, which uses a total with per="model" ({total.origin}) '
                "in the same step: that needs all gradients before any is applied. Only a report, or state with "
                f'per="model" for a later step, can take one, as in prodigy_plus. Leave in_backward out. {HOW_TO_CLIP}'
            )
        for name in (name for name in trace.starts if trace.slots[name].extent == MODEL):
            raise ValueError(
                f'in_backward cannot be used with {path.title}, whose state {name!r} has per="model" and starts from '
                f"a computed value ({trace.starts[name].origin}). Start it from a number, or leave in_backward out."
            )


def refuse_first_steps(runtime: Runtime) -> None:
    """Refuse now a total that the first steps would take, even one that a wrapper holds back, as `accumulate` does."""
    counts = Counts(*runtime.counts.by_tensor.shape)
    kinds = {(t.group, t.dtype, t.shape): t for t in runtime.tensors if not t.is_idle}
    for taken in range(STEPS_LOOKED_AT):
        paths = {}
        counts.by_tensor[:] = runtime.counts.by_tensor + taken
        with contextlib.suppress(ValueError, RuleError):  # that step will say so itself, if it comes
            paths = runtime.paths_of(runtime.look_ahead(counts=counts), list(kinds.values()))
        refuse_totals(paths.values())


def second_gradient(param: torch.Tensor, runtime: Runtime) -> RuntimeError:
    name = next(
        (f'"{t.name}"' for t, own in zip(runtime.tensors, runtime.parameters(), strict=False) if own is param), None
    )
    return RuntimeError(
        f"with in_backward, {name or f'a parameter of shape {tuple(param.shape)}'} got a second gradient before "
        "step(). Under a framework, set Lightning's accumulate_grad_batches or Trainer's gradient_accumulation_steps "
        "to 1, or leave in_backward out: it saves nothing while gradients are added up. In a loop of your own, run "
        "all but the last backward pass inside `with opt.accumulating():`, and do not skip step(). Checkpoint "
        "activations with use_reentrant=False."
    )


def changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"with in_backward, {name} cannot change between backward() and step(): gradients have been applied with its "
        "old value. Set it, or step the scheduler, after step() or before backward()."
    )
