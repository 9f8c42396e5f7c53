"""Lends the parameters a rule's evaluation weights, and takes them back exactly."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..compiler.pipeline import Pipeline
from ..compiler.plan import Stage, plan
from ..language.extents import ELEMENT
from .interrupts import uninterrupted
from .paths import Path
from .runtime import Runtime
from .step import Step
from .tensors import Tensor, new_arrays

_BACKUP, _RESTORE = (Pipeline(mode, mode, [Stage(ELEMENT)]) for mode in ("backup", "restore"))


@contextlib.contextmanager
def evaluating(runtime: Runtime, tensors: Sequence[Tensor] | None = None) -> Iterator[None]:
    """Of all threads' blocks, the first to open lends the weights, and the last to close takes them back."""
    block = object()
    try:
        with runtime.lock, uninterrupted():
            runtime.evaluators.add(block)
            if runtime.backups is None:
                _lend(runtime, tensors)
        yield
    finally:
        try:
            _close(runtime, block)
        except KeyboardInterrupt:  # it may have come before signals were held
            _close(runtime, block)
            raise


def evaluation_paths(runtime: Runtime, tensors: Sequence[Tensor] | None) -> tuple[Step, dict[Tensor, Path]]:
    """Of the tensors whose rule has evaluation weights."""
    for step in (runtime.look_ahead(), runtime.begin()):  # a schedule is called only if the weights depend on it
        step.evaluating = True
        paths = {
            t: path for t, path in runtime.paths_of(step, tensors).items() if path.trace.result is not path.trace.param
        }
        if not any(
            step.has_scheduled(tensor, path.trace.result, *path.trace.fills.values()) for tensor, path in paths.items()
        ):
            break
    return step, paths


def _lend(runtime: Runtime, tensors: Sequence[Tensor] | None) -> None:
    step, paths = evaluation_paths(runtime, tensors)
    backups: list[Any] = [None] * len(runtime.tensors)
    for backend in dict.fromkeys(tensor.backend for tensor in paths):
        own = [tensor for tensor in paths if tensor.backend is backend]
        for tensor, view in zip(own, new_arrays(backend, [(t.dtype, t.shape, t.strides) for t in own]), strict=True):
            backups[tensor.index] = backend.array(view)
    runtime.run_once(step, [(tensor, None, _BACKUP) for tensor in paths], backups)
    runtime.backups = backups
    write_evaluation_weights(runtime, step, paths)


def write_evaluation_weights(runtime: Runtime, step: Step, paths: dict[Tensor, Path]) -> None:
    runtime.start_state(step, paths)
    work = [
        (tensor, path, path.pipeline("evaluate", "evaluate", lambda path=path: plan(path.trace, {}, path.trace.result)))  # type: ignore[misc]
        for tensor, path in paths.items()
    ]
    runtime.run_once(step, work)


def _close(runtime: Runtime, block: object) -> None:
    with runtime.lock, uninterrupted():
        runtime.evaluators.discard(block)
        if (backups := runtime.backups) is not None and not runtime.evaluators:
            # Should this fail, steps stay refused, and the next block to close tries again.
            work = [(tensor, None, _RESTORE) for tensor in runtime.tensors if backups[tensor.index] is not None]
            runtime.run_once(Step(runtime.hyper.settings, runtime.counts), work, backups)
            runtime.backups = None
