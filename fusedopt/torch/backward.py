"""`in_backward=True`: applies gradients a bucket at a time while `backward()` makes them, and frees them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..language.errors import RuleError
from ..language.extents import MODEL, STEP
from ..runtime.hyper import alike
from ..runtime.paths import Path
from ..runtime.report import Report
from ..runtime.runtime import Runtime
from ..runtime.step import Counts, Step
from ..runtime.tensors import Tensor
from . import cuda

BUCKET_BYTES = 4 * 2**20  # enough that a launch is worth its cost, and little beside a model
STEPS_LOOKED_AT = 32  # for a reduction over the model that a wrapper holds back, as `accumulate` does

_REDUCING_LATER = {"DistributedDataParallel", "DDP", "FullyShardedDataParallel"}
_LEFT_BEHIND = (
    "The parameters whose .grad is None have been stepped, and the others have not. "
    "That step is over: call zero_grad() before the next."
)

# Only the newest optimizer of a parameter takes its gradient, as a dropped one may not have been collected yet.
_hooks = WeakIdKeyDictionary()


class Backward:
    """One optimizer's hooks, and the step that is open from the first gradient until `step()`."""

    def __init__(self, bound: Callable[[], Any], take: Callable[..., Any]) -> None:
        """Both are the optimizer's methods: for its binding, and for a step through `gradients` and `apply`."""
        self._bound, self._take = weakref.WeakMethod(bound), weakref.WeakMethod(take)
        self._lock = threading.RLock()  # each device has its own thread in a backward pass
        self._accumulating = 0
        self._handles = [torch.nn.modules.module.register_module_forward_pre_hook(_weakly(self._refuse_ddp))]
        self._watched = WeakIdKeyDictionary()
        weakref.finalize(self, _remove, self._handles)
        self.close()

    def close(self) -> None:
        """Forget the open step, if there is one."""
        self._step: Step | None = None
        self._runtime: Any = None  # between steps it may be replaced, and its state must then be freed
        self._has_applied = False
        self._seen: set[int] = set()  # the `id` of each parameter that has had its gradient in this step
        self._bucket: dict[int, torch.Tensor] | None = {}  # None stands for all that have one
        self._bytes = 0
        self._stream: Any = None  # that has made the gradients in the bucket, or None for the CPU

    def watch(self, params: Sequence[torch.Tensor]) -> None:
        for param in params:
            is_watched = param in self._watched and self._watched[param] is _hooks[param]
            if param.requires_grad and not is_watched and not torch.nn.parameter.is_lazy(param):
                if param in _hooks:
                    _hooks[param].remove()
                _hooks[param] = self._watched[param] = param.register_post_accumulate_grad_hook(_weakly(self._arrive))
                self._handles.append(_hooks[param])

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def _arrive(self, param: torch.Tensor) -> None:
        with self._lock, self._abandoning():
            if id(param) in self._seen:
                raise _second_gradient(param, self._runtime)
            if self._accumulating or param.grad is None:
                return
            self._open()
            if id(param) not in self._listed:  # it has been taken out of the groups
                return
            assert self._bucket is not None
            stream = cuda.stream_of(param) if param.is_cuda else None
            is_same = stream == self._stream  # torch answers false to `stream != None`
            if self._bucket and not is_same:  # no other stream has waited for them
                with contextlib.nullcontext() if self._stream is None else cuda.using(self._stream):
                    self._flush(list(self._bucket.values()))
            self._stream = stream
            self._seen.add(id(param))
            self._bucket[id(param)] = param
            self._bytes += param.numel() * param.element_size()  # a `DTensor`'s whole, so that all ranks fill alike
            if self._bytes >= BUCKET_BYTES:
                self._flush(list(self._bucket.values()))

    def finish(self, params: Sequence[torch.Tensor], is_scaled: bool, hyper: Mapping[str, Any]) -> None:
        """Apply what is left, and end the step."""
        with self._lock, self._abandoning():
            if is_scaled:
                raise RuntimeError(
                    "in_backward cannot be used with GradScaler: gradients are applied before it can unscale or check "
                    "them. Train in bfloat16, or leave in_backward out. Weights that this backward pass stepped got "
                    "scaled gradients, so go back to a checkpoint."
                )
            if hyper:
                raise _changed(next(iter(hyper)))
            left = [param for param in params if param.grad is not None]
            for param in (p for p in left if id(p) in self._seen and id(p) not in (self._bucket or ())):
                raise _second_gradient(param, self._runtime)
            self.watch(left)  # they may have been frozen, lazy or another optimizer's until now
            self._open()
            self._bucket = None
            self._flush(left)
            self.close()

    def _open(self) -> None:
        if self._step is None:
            binding = self._bound()()  # type: ignore[misc]
            self._runtime, self._listed = binding.runtime, {id(each.param) for each in binding.members + binding.idle}
            self._step = self._runtime.begin()
            self._given = [dict(group.given) for group in self._runtime.groups]
            self._once: set[str] = set()  # the reports that are the same for all tensors

    def _flush(self, params: list[torch.Tensor]) -> None:
        self._take()(None, {}, self)  # type: ignore[misc]
        for param in params:
            param.grad = None
        self._bucket, self._bytes, self._has_applied = {}, 0, True

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        """An error ends the step, so that the next backward pass starts a new one."""
        try:
            yield
        except BaseException as error:
            if self._has_applied:
                self._runtime.end(self._step)
                if "in_backward" not in str(error):
                    error.add_note(f"With in_backward, earlier gradients of this step were applied. {_LEFT_BEHIND}")
            self.close()
            raise

    def gradients(self, params: Sequence[torch.Tensor]) -> list[Any]:
        return [param.grad if self._bucket is None or id(param) in self._bucket else None for param in params]

    def apply(self, runtime: Runtime, grads: list[Any]) -> Report:
        step = self._step
        assert step
        if runtime.hyper.settings is not step.settings:
            for given, group in zip(self._given, runtime.groups, strict=False):
                for name in (name for name, value in given.items() if not alike(value, group.given.get(name))):
                    raise _changed(name)
            # A group or a lazy parameter has joined. A new runtime would take a first step that is half done for done.
            runtime.counts.all[-1] = self._runtime.counts.steps
            self._runtime, self._step = runtime, runtime.begin()
            self._step.totals, step = step.totals, self._step
        self._refuse_totals(runtime.paths_of(step, [t for t in runtime.tensors if grads[t.index] is not None]))
        runtime.apply(step, grads, ends=self._bucket is None)
        if self._bucket is not None:
            return Report({}, False)
        for name in self._once & step.totals.keys():
            del step.totals[name][1:]
        return runtime.end(step)

    def check(self, runtime: Runtime) -> None:
        """Refuse now what the first steps would."""
        counts = Counts(*runtime.counts.by_tensor.shape)
        kinds = {(t.group, t.dtype, t.shape): t for t in runtime.tensors}
        self._once = set()
        for taken in range(STEPS_LOOKED_AT):
            paths = {}
            counts.by_tensor[:] = runtime.counts.by_tensor + taken
            with contextlib.suppress(ValueError, RuleError):  # that step will say so itself, if it comes
                paths = runtime.paths_of(runtime.look_ahead(counts=counts), list(kinds.values()))
            self._refuse_totals(paths)

    def _refuse_totals(self, paths: Mapping[Tensor, Path]) -> None:
        for path in set(paths.values()):
            trace = path.trace
            if trace.shared or any(slot.extent == MODEL for slot in trace.slots.values()):
                where = f" ({trace.shared[0].origin})" if trace.shared else ""
                raise ValueError(
                    f'in_backward cannot be used with {path.title}, which has a value with per="model"{where}: that '
                    "needs all gradients before any is applied. Clip each tensor by itself, or leave in_backward out."
                )
            self._once.update(name for name, node in trace.reports if node.extent == STEP)

    def _refuse_ddp(self, module: torch.nn.Module, _: object) -> None:
        """DDP leaves no mark on a parameter, and reduces its gradient only after our hook has run."""
        kind: Any = type(module)
        if _reduces_later(kind) and any(param in self._watched for param in module.parameters()):
            raise RuntimeError(
                f"in_backward cannot be used with {kind.__name__}: each rank would apply its own gradients "
                "before they are averaged. Shard the model with fully_shard, or leave in_backward out. "
                "Nothing was updated."
            )


def refuse_options(max_grad_norm: float | None, skip_nonfinite: bool, zero: object) -> None:
    for name in ["max_grad_norm"] * (max_grad_norm is not None) + ["skip_nonfinite"] * skip_nonfinite:
        raise ValueError(
            f"in_backward cannot be used with {name}, which needs all gradients before any is applied. "
            "Leave one of them out."
        )
    if zero:
        raise ValueError(
            "in_backward cannot be used with ZeroRedundancyOptimizer, whose gradients are averaged only after the "
            "backward pass. Shard the model with fully_shard, or leave in_backward out."
        )


@functools.lru_cache(1024)
def _reduces_later(kind: type) -> bool:
    return any(own.__name__ in _REDUCING_LATER and own.__module__.startswith("torch.") for own in kind.__mro__)


def _second_gradient(param: torch.Tensor, runtime: Runtime) -> RuntimeError:
    name = next((f'"{t.name}"' for t, own in zip(runtime.tensors, runtime.params, strict=True) if own is param), None)
    return RuntimeError(
        f"with in_backward, {name or f'a parameter of shape {tuple(param.shape)}'} got a second gradient before "
        "step(). Run all but the last backward pass inside `with opt.accumulating():`, and checkpoint activations "
        f"with use_reentrant=False. {_LEFT_BEHIND}"
    )


def _changed(name: str) -> RuntimeError:
    return RuntimeError(
        f"with in_backward, {name} cannot change between backward() and step(): gradients have been applied with its "
        f"old value. Set it, or step the scheduler, after step() or before backward(). {_LEFT_BEHIND}"
    )


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Parameters outlive their optimizer, and must not keep it or its state alive."""
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(*arguments: Any) -> None:
        if alive := reference():
            alive(*arguments)

    return hook


def _remove(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
