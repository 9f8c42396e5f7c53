"""Keeps the counts and the state true when the torch back end fails between two tensors, as for lack of memory."""

import torch

from ...runtime.journal import some_names
from ...runtime.runtime import Runtime
from ...runtime.selection import Selection
from ...runtime.step import Step
from ..devices.gpu import OutOfMemoryError


def count_stepped(runtime: Runtime, step: Step, selection: Selection, error: Exception) -> None:
    """Count the step for the tensors that have been written, and raise an error that says which have not."""
    program, counts = selection.program, runtime.counts
    left = set().union(*(own.unstepped for own in program.evaluations))
    begun = [program.instructions.index(own.running) for own in program.evaluations if own.running]
    ran = program.instructions[: max(begun, default=0)]
    waiting = [call for call in program.calls if call not in ran]
    left.update(i for call in waiting for job, own in call.work if job.stage and job.stage.writes for i in own)
    untouched = [selection.tensors[i] for i in sorted(left)]
    outcome = "Nothing was updated."
    if len(untouched) < len(selection.tensors):
        counts.moves[-1] = 0
        counts.moves[:-1].reshape(counts.by_tensor.shape)[[tensor.index for tensor in untouched]] = 0
        counts.all += counts.moves
        for action in step.commit:
            action()
        for tensor in untouched:
            selection.new.pop(tensor, None)
        runtime.keep(step, selection)
        runtime.forget()
        names = some_names(untouched) or "none"
        outcome = f"Each tensor, with its state and count, is either stepped or untouched. Untouched: {names}."
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        raise OutOfMemoryError(f"the torch back end ran out of memory. {outcome} {error}") from error
    error.add_note(outcome)  # most of torch's allocators raise a plain RuntimeError
