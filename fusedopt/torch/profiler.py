"""Shows each pass, call and transfer of a step by name in `torch.profiler`."""

import torch

from ..inspection.work import work_of
from ..runtime.program import Instruction, Observer, Program
from ..runtime.step import Action

STATUS, FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"  # a step reads it without a call


def toggle(observers: dict[str, Observer]) -> None:
    """The profiler has started or stopped since the last step."""
    if not observers.pop(FLAG, None):
        observers[FLAG] = _Names()


class _Names(Observer):
    def wrap(self, program: Program, instruction: Instruction, action: Action) -> Action:
        name = f"fusedopt: {work_of(instruction).name}"

        def run() -> None:
            with torch.profiler.record_function(name):
                action()

        return run
