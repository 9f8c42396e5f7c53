"""Keeps the counts and the state true when the torch back end fails between two tensors, as for lack of memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...runtime.journal import some_names
from ...runtime.runtime import Runtime
from ...runtime.selection import Selection
from ...runtime.step import Step
from ..devices.gpu import OutOfMemoryError


@contextlib.contextmanager
def counting_stepped(runtime: Runtime, step: Step, selection: Selection, block: Any) -> Iterator[None]:
    """Enter the step's `block`. If it fails, count the step for the tensors that were written, and say which."""
    try:
        with block:
            yield
    except Exception as error:
        outcome = _count(runtime, step, selection)
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise OutOfMemoryError(f"the torch back end ran out of memory. {outcome} {error}") from error
        error.add_note(outcome)  # most of torch's allocators raise a plain RuntimeError
        raise


def _count(runtime: Runtime, step: Step, selection: Selection) -> str:
    program, counts = selection.program, runtime.counts
    left = set().union(*(own.unstepped for own in program.evaluations))
    begun = [program.instructions.index(own.running) for own in program.evaluations if own.running]
    ran = program.instructions[: max(begun, default=0)]
    waiting = [call for call in program.calls if call not in ran]
    left.update(i for call in waiting for job, own in call.work if job.stage and job.stage.writes for i in own)
    untouched = [selection.tensors[i] for i in sorted(left)]
    if len(untouched) == len(selection.tensors) or (step.verdict and step.verdict.view.base.item()):
        return "Nothing was updated."
    counts.moves[-1] = 0
    counts.moves[:-1].reshape(counts.by_tensor.shape)[[tensor.index for tensor in untouched]] = 0
    counts.all += counts.moves
    for action in step.commit:
        action()
    for tensor in untouched:
        selection.new.pop(tensor, None)
    runtime.keep(step, selection)
    runtime.forget()
    outcome = "Each tensor, with its state and count, is either stepped or untouched."
    shared = " State that all tensors share is as it was." * bool(program.writers)
    return f"{outcome}{shared} Untouched: {some_names(untouched) or 'none'}."
