"""`in_backward=True`: applies gradients a bucket at a time while `backward()` makes them, and frees them."""

import contextlib
import functools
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
        self._applied = Applied()
        self._step: Step | None = None
        self._runtime: Any = None  # between steps it may be replaced, and its state must then be freed
        self._totals: list[totals.Totals] = []  # of each bucket that has been applied
        self._callback: Callable[[], object] | None = None  # a weak reference to it, until the backward pass ends
        self._seen: set[int] = set()  # the `id` of each parameter that has had its gradient in this step
        self._bucket: dict[int, torch.Tensor] = {}  # those of them that have yet to be stepped
        self._is_ending = False  # whether `step()` has been called
        self._fill = 0.0  # of the bucket, in a CPU's bytes
        self._stream: Any = None  # that has made the gradients in the bucket, or None for the CPU

    def watch(self, params: Sequence[Any]) -> None:
        """Hook the parameters, or hook them anew."""
        hook = self._hook()
        for param in params:
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                if id(param) in self._hooks:
                    self._hooks[id(param)].remove()
                self._hooks[id(param)] = param.register_post_accumulate_grad_hook(hook)
                # After `swap_tensors`, autograd calls none of a parameter's hooks until they are set again.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def _hook(self) -> Callable[[Any], None]:
        """The function that autograd calls with each parameter whose gradient is complete."""
        reference = weakref.ref(self)  # parameters outlive their optimizer, and must not keep its state alive

        def hook(param: Any) -> None:
            # It runs between products that leave the caches cold, so the usual gradient takes no further call.
            if not (own := reference()):
                return
            with own._lock:
                key, is_running = id(param), own._callback and own._callback() and not own._accumulating
                is_due = is_running and key in own._listed and key not in own._seen and param.grad is not None
                is_plain = is_due and param.is_cpu and own._stream is None and not own._runtime.inner
                if is_plain and (fill := own._fill + param.numel() * param.itemsize) < BUCKET_BYTES:
                    own._seen.add(key)
                    own._bucket[key], own._fill = param, fill
                else:
                    own._arrive(param)

        # `torch.compiler.disable` would take longer than the hook. This marks its code, and wraps nothing.
        return private("torch._dynamo.decorators:skip", "in_backward")(hook)

    @torch.compiler.disable
    def _arrive(self, param: Any) -> None:
        """Take in any gradient: open the step if need be, and apply the bucket once it is full."""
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
            self._applied.hide()
            self._add(param)
            if not self._callback:
                self._await_end()
        except BaseException as error:
            self._abandon(error)
            raise

    def _add(self, param: Any) -> None:
        if self._runtime.inner and param.is_cpu and is_dtensor(param) and param.device_mesh.device_type == "cuda":
            cuda.wait_for_stream()  # FSDP2's `CPUOffloadPolicy` may still be copying the gradient to the host
        stream = cuda.stream_of(param) if (is_cuda := param.is_cuda) else None
        is_same = stream == self._stream  # torch answers false to `stream != None`
        if self._bucket and not is_same:  # no other stream has waited for them
            with contextlib.nullcontext() if self._stream is None else cuda.using(self._stream):
                self._flush()
        self._stream = stream
        self._seen.add(id(param))
        self._bucket[id(param)] = param
        size = param.numel() * param.itemsize  # a `DTensor`'s whole, so that all ranks fill alike
        self._fill += size / GPU_BUCKETS if is_cuda else size
        if self._fill >= BUCKET_BYTES:
            self._flush()

    def _await_end(self) -> None:
        """Have the stand-ins shown when this backward pass ends."""
        self._callback = weakref.ref(end := functools.partial(self._show, self._applied))
        try:
            self._at_end(end)
        except RuntimeError:  # the hook was called by hand, outside a backward pass
            return end()
        if not self._has_seen_graph:
            self._has_seen_graph = True
            checks.warn_if_made_at_once(checks.params_of(self._optimizer), BUCKET_BYTES)

    @torch.compiler.disable
    def _show(self, applied: Applied) -> None:
        with self._lock:
            if applied is self._applied:  # or its step has been abandoned
                self._callback = None
                applied.show()

    def finish(self, params: Sequence[torch.Tensor], is_scaled: bool, hyper: Mapping[str, Any]) -> None:
        """Apply what is left, and end the step."""
        with self._lock:
            try:
                self._applied.hide()
                if is_scaled:
                    raise RuntimeError(checks.SCALED)
                if hyper:
                    raise checks.changed(next(iter(hyper)))
                left = [param for param in params if param.grad is not None]
                for param in (p for p in left if id(p) in self._seen and id(p) not in self._bucket):
                    raise checks.second_gradient(param, self._runtime)
                if unseen := [param for param in left if id(param) not in self._seen]:
                    self.watch(unseen)  # frozen, lazy or swapped since they were hooked
                self._open()
                self._is_ending = True
                self._optimizer._take(None, {}, self)
            except BaseException as error:
                self._abandon(error)
                raise
            for param in left:
                param.grad = None
            self.close()

    def _open(self) -> None:
        if self._step is None:
            self._others.refuse_wrappers()
            runtime, params = self._optimizer._current()
            if not runtime.counts.words[-1]:
                runtime.read_counts(params)
            self._begin(runtime, params)
            self._given = [group.given for group in runtime.groups]
            self._versions = checks.versions(self._given)

    def _begin(self, runtime: Any, params: list[Any]) -> None:
        self._runtime, self._step = runtime, runtime.begin(params, runtime.hyper.settings)
        self._places = dict(zip(map(id, params), itertools.count()))
        self._listed = self._places.keys() - self._others.claimed()

    def _flush(self) -> None:
        self._optimizer._take(None, {}, self)
        params, self._bucket, self._fill = list(self._bucket.values()), {}, 0.0
        self._applied.add(params, None if self._runtime.inner else self._totals[-1].squares())
        for param in params:
            param.grad = None

    def _abandon(self, error: BaseException | None = None) -> None:
        """End the step after an error, so that the next backward pass starts a new one."""
        if error is not None and self._totals:
            error.add_note(checks.PARTLY_APPLIED)
        try:
            if self._totals:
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

    def apply(self, runtime: Any, params: list[Any]) -> Report:
        """Step the bucket. Its errors reach the other ranks, as those of any step do."""
        assert self._step
        if self._applied.is_edited:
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
        grads = [param.grad for param in params] if self._is_ending else [None] * len(params)
        for key, param in () if self._is_ending else self._bucket.items():
            grads[self._places[key]] = param.grad
        runtime.take_part(self._step, grads, ends=self._is_ending)
        self._totals.append(totals.Totals.of_latest(runtime, self._step))
        return self._end() if self._is_ending else NOTHING_TO_REPORT


def _remove(hooks: dict[int, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
