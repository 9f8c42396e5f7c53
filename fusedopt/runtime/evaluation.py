"""Lends the parameters a rule's evaluation weights, and takes them back exactly."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ..compiler.layout import dense_strides
from ..compiler.pipeline import Pipeline
from ..compiler.plan import Stage, plan
from ..language.extents import ELEMENT
from .interrupts import uninterrupted
from .paths import Path
from .runtime import Runtime
from .standalone import Standalone
from .step import Step
from .tensors import Tensor, new_arrays

_BACKUP, _RESTORE = (Pipeline(mode, mode, [Stage(ELEMENT)]) for mode in ("backup", "restore"))
_REFUSAL = "cannot step inside `with opt.evaluating()`. Leave the block first. Nothing was updated."


@contextlib.contextmanager
def evaluating(runtime: Standalone) -> Iterator[None]:
    """Of all threads' blocks, the first to open lends the weights, and the last to close takes them back."""
    block = object()
    try:
        with runtime.lock, uninterrupted():
            runtime.evaluators.add(block)
            if runtime.backups is None:
                _lend(runtime)
        yield
    finally:
        try:
            _close(runtime, block)
        except KeyboardInterrupt:  # it may have come before signals were held
            _close(runtime, block)
            raise


def evaluation_paths(runtime: Runtime, tensors: list[Tensor] | None = None) -> tuple[Step, dict[Tensor, Path]]:
    """The paths of those tensors whose rule has evaluation weights."""
    for asks in (False, True):  # a schedule is called only if the weights depend on it
        step = runtime.look_ahead(asks)
        step.evaluating = True
        paths = {
            t: own for t, own in runtime.paths_of(step, tensors).items() if own.trace.result is not own.trace.param
        }
        if not any(step.has_scheduled(t, own.trace.result, *own.trace.fills.values()) for t, own in paths.items()):
            break
    return step, paths


def write_evaluation_weights(runtime: Runtime, step: Step, paths: dict[Tensor, Path]) -> None:
    stores = runtime.started(step, paths)
    pipelines = {
        tensor: path.pipeline("evaluate", "evaluate", functools.partial(plan, path.trace, {}, path.trace.result))
        for tensor, path in paths.items()
    }
    runtime.run_once(step, pipelines, paths, stores)


def _lend(runtime: Standalone) -> None:
    step, paths = evaluation_paths(runtime)
    views = new_arrays(runtime.backend, [(t.dtype, t.shape, dense_strides(t.shape, t.strides)) for t in paths])
    backups: list[Any] = [None] * len(runtime.tensors)
    for tensor, view in zip(paths, views, strict=True):
        backups[tensor.index] = runtime.backend.array(view)
    runtime.run_once(step, dict.fromkeys(paths, _BACKUP), {}, {}, backups)
    runtime.backups, runtime.refusal = backups, _REFUSAL
    write_evaluation_weights(runtime, step, paths)


def _close(runtime: Standalone, block: object) -> None:
    with runtime.lock, uninterrupted():
        runtime.evaluators.discard(block)
        if (backups := runtime.backups) is not None and not runtime.evaluators:
            # Should this fail, steps stay refused, and the next block to close tries again.
            pipelines = {tensor: _RESTORE for tensor in runtime.tensors if backups[tensor.index] is not None}
            runtime.run_once(runtime.look_ahead(), pipelines, {}, {}, backups)
            runtime.backups = runtime.refusal = None
