"""`in_backward=True`: applies gradients a bucket at a time while `backward()` makes them, and frees them."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...runtime.hyper import alike
from ...runtime.report import NOTHING_TO_REPORT, Report
from ...runtime.step import Step
from ..devices import cuda
from ..distributed.meshes import is_dtensor
from ..private import private
from . import checks, totals
from .applied import Applied

BUCKET_BYTES = 4 * 2**20  # enough that a launch is worth its cost, and little beside a model
GPU_BUCKETS = 16  # a GPU's bucket is this many times as large: it steps 4 MiB far sooner than Python can ask for more


class Backward:
    """One optimizer's hooks, and the step that is open from the first gradient until `step()`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._at_end = private("torch.autograd:Variable._execution_engine.queue_callback", "in_backward")
        self._lock = threading.RLock()  # each device has its own thread in a backward pass
        self._accumulating = 0
        self._others = checks.Others(optimizer)
        self._has_seen_graph = False
        self._hooks: dict[int, Any] = {}  # by `id`: torch cannot swap a parameter that has a weak reference
        weakref.finalize(self, _remove, self._hooks)
        self._applied = Applied()
        self.close()

    def close(self) -> None:
        """Forget the open step, if there is one."""
        self._applied.hide()
        self._applied, self._are_intact = Applied(), True
        self._step: Step | None = None
        self._runtime: Any = None  # between steps it may be replaced, and its state must then be freed
        self._has_applied, self._totals = False, list[totals.Totals]()
        self._callback: Callable[[], object] | None = None  # a weak reference to it, until the backward pass ends
        self._seen: set[int] = set()  # the `id` of each parameter that has had its gradient in this step
        self._bucket: dict[int, torch.Tensor] | None = {}  # None stands for all that have one
        self._fill = 0.0  # of the bucket, in a CPU's bytes
        self._stream: Any = None  # that has made the gradients in the bucket, or None for the CPU

    def watch(self, params: Sequence[Any]) -> None:
        """Hook the parameters, or hook them anew."""
        for param in params:
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                if id(param) in self._hooks:
                    self._hooks[id(param)].remove()
                self._hooks[id(param)] = param.register_post_accumulate_grad_hook(_hook_for(self))
                # After `swap_tensors`, autograd calls none of a parameter's hooks until they are set again.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def _arrive(self, param: Any) -> None:
        """It runs for every gradient, between products that leave the caches cold. So it makes few calls."""
        with self._lock:
            try:
                if self._callback and not self._callback():  # autograd dropped it, as that backward pass failed
                    self._abandon()
                if id(param) in self._seen:
                    raise checks.second_gradient(param, self._runtime)
                if self._accumulating or param.grad is None:
                    return
                if self._step is None and id(param) not in self._others.claimed():
                    self._open()
                if self._step is None or id(param) not in self._listed:  # it is in no group, or a newer optimizer's
                    return
                if not self._callback:
                    self._are_intact &= self._applied.hide()
                self._add(param)
                if not self._callback:
                    self._await_end()
            except BaseException as error:
                self._abandon(error)
                raise

    def _add(self, param: Any) -> None:
        assert self._bucket is not None
        if self._runtime.inner and param.is_cpu and is_dtensor(param) and param.device_mesh.device_type == "cuda":
            cuda.wait_for_stream()  # FSDP2's `CPUOffloadPolicy` may still be copying the gradient to the host
        stream = cuda.stream_of(param) if (is_cuda := param.is_cuda) else None
        is_same = stream == self._stream  # torch answers false to `stream != None`
        if self._bucket and not is_same:  # no other stream has waited for them
            with contextlib.nullcontext() if self._stream is None else cuda.using(self._stream):
                self._flush(list(self._bucket.values()))
        self._stream = stream
        self._seen.add(id(param))
        self._bucket[id(param)] = param
        size = param.numel() * param.element_size()  # a `DTensor`'s whole, so that all ranks fill alike
        self._fill += size / GPU_BUCKETS if is_cuda else size
        if self._fill >= BUCKET_BYTES:
            self._flush(list(self._bucket.values()))

    def _await_end(self) -> None:
        """Have the stand-ins shown when this backward pass ends."""

        def end() -> None:
            with self._lock:
                if self._callback is reference:
                    self._callback = None
                    self._applied.show()

        self._callback = reference = weakref.ref(end)
        try:
            self._at_end(end)
        except RuntimeError:  # the hook was called by hand, outside a backward pass
            return end()
        if not self._has_seen_graph:
            self._has_seen_graph = True
            checks.warn_if_made_at_once(checks.params_of(self._optimizer), BUCKET_BYTES)

    def finish(self, params: Sequence[torch.Tensor], is_scaled: bool, hyper: Mapping[str, Any]) -> None:
        """Apply what is left, and end the step."""
        with self._lock, self._abandoning():
            self._are_intact &= self._applied.hide()
            if is_scaled:
                raise RuntimeError(checks.SCALED)
            if hyper:
                raise checks.changed(next(iter(hyper)))
            left = [param for param in params if param.grad is not None]
            for param in (p for p in left if id(p) in self._seen and id(p) not in (self._bucket or ())):
                raise checks.second_gradient(param, self._runtime)
            self.watch([p for p in left if id(p) not in self._seen])  # frozen, lazy or swapped since it was hooked
            self._open()
            self._bucket = None
            self._optimizer._take(None, {}, self)
            for param in left:
                param.grad = None
            self.close()

    def _open(self) -> None:
        if self._step is None:
            self._others.refuse_wrappers()
            self._begin(*self._optimizer._current())
            self._given = [group.given for group in self._runtime.groups]
            self._versions = checks.versions(self._given)

    def _begin(self, runtime: Any, params: list[Any]) -> None:
        if self._step is None and not runtime.counts.words[-1]:
            runtime.read_counts(params)
        self._runtime, self._step = runtime, runtime.begin(params, runtime.hyper.settings)
        self._places = dict(zip(map(id, params), itertools.count()))
        self._listed = self._places.keys() - self._others.claimed()

    def _flush(self, params: list[torch.Tensor]) -> None:
        self._optimizer._take(None, {}, self)
        self._bucket, self._fill, self._has_applied = {}, 0.0, True
        if self._runtime.links or self._runtime.inner or (squares := self._totals[-1].squares()) is None:
            self._applied.add(params)
        else:
            self._applied.add_measured(params, squares)
        for param in params:
            param.grad = None

    def _abandon(self, error: BaseException | None = None) -> None:
        """An error ends the step, so that the next backward pass starts a new one."""
        if error is not None and self._has_applied:
            error.add_note(checks.PARTLY_APPLIED)
        try:
            if self._has_applied:
                self._end()
        finally:
            self.close()

    def _end(self) -> Report:
        assert self._step
        buckets, self._totals = self._totals, []  # an error must not have them counted twice
        totals.finish(buckets, self._runtime, self._step, self._places)
        self._runtime.latest = None  # it has only the last bucket, and `explain()` should show all tensors
        report: Report = self._runtime.end(self._step)
        return report

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon(error)
            raise

    def apply(self, runtime: Any, params: list[Any]) -> Report:
        """Step the bucket. Its errors reach the other ranks, as those of any step do."""
        assert self._step
        if not self._are_intact:
            raise RuntimeError(checks.EDITED)
        for name in (name for name, tensor, version in self._versions if tensor._version != version):
            raise checks.changed(name)
        if runtime.hyper.settings is not self._step.settings:
            for given, group in zip(self._given, runtime.groups, strict=False):
                for name in (name for name, value in given.items() if not alike(value, group.given.get(name))):
                    raise checks.changed(name)
            earlier = self._step  # a group has joined
            self._begin(runtime, params)
            self._step.totals, self._step.verdicts = earlier.totals, earlier.verdicts
        step, grads = self._step, [param.grad for param in params] if self._bucket is None else [None] * len(params)
        for key, param in (self._bucket or {}).items():
            grads[self._places[key]] = param.grad
        runtime.take_part(step, grads, ends=self._bucket is None)
        self._totals.append(totals.Totals.of_latest(runtime, step))
        return self._end() if self._bucket is None else NOTHING_TO_REPORT


def _hook_for(backward: Backward) -> Callable[[Any], None]:
    """Parameters outlive their optimizer, and must not keep it or its state alive."""
    reference = weakref.ref(backward)

    @torch.compiler.disable
    def hook(param: Any) -> None:
        if alive := reference():
            alive._arrive(param)

    return hook


def _remove(hooks: dict[int, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
