"""What one instruction of a program is called, which lines of the rule it comes from, and how much it does."""

import math
from typing import NamedTuple

from ..language.errors import Origin
from ..language.extents import STEP
from ..runtime.batches import LibraryCall, Transfer
from ..runtime.program import Exchange, Instruction
from ..runtime.tables import Evaluate, KernelCall


class Work(NamedTuple):
    name: str
    lines: tuple[Origin, ...] = ()
    nbytes: float = 0  # read plus written. For sparse rows it is the most that the step has room for.
    flops: float = 0  # of a matrix product, counted in full even if it is symmetric


def work_of(instruction: Instruction) -> Work:
    if isinstance(instruction, KernelCall):
        kernel, stages = instruction.kernel, {job.stage for job, _ in instruction.work if job.stage}
        if not stages:
            return Work("bookkeeping between passes")
        nodes = [node for stage in stages for node in (*stage.nodes(), *stage.reductions)]
        loaded = {node for stage in stages for node in stage.nodes() if stage.loads(node)}
        lines = {
            node.origin for node in nodes if node.origin and node.args and node.extent != STEP and node not in loaded
        }
        nbytes = sum(job.values * len(own) for job, own in instruction.work) * kernel.bytes_per_element
        return Work(f"{kernel.name}, {kernel.notes[0]}", tuple(sorted(lines)), nbytes)
    if isinstance(instruction, LibraryCall):
        (i, call), count = next(iter(instruction.calls.items())), len(instruction.calls)
        nbytes = count * sum(math.prod(ref.shape) * ref.buffer.itemsize for ref in (*call.inputs, *call.outputs))
        flops = 2 * count * math.prod(call.outputs[0].shape) * call.inputs[0].shape[-1] if call.op == "matmul" else 0
        title = instruction.scratch.entries[i].pipeline.title
        return Work(f"{title}, {call.op}", (call.node.origin,) if call.node.origin else (), nbytes, flops)
    if isinstance(instruction, Transfer):
        local = [move.source if move.gathers else move.target for *_, move in instruction.moves]
        return Work("transfer of sharded matrices", (), sum(math.prod(r.shape) * r.buffer.itemsize for r in local))
    if isinstance(instruction, Exchange):
        nbytes = sum(table.view(at, total.size).nbytes for total in instruction.totals for table, at in total.places)
        return Work("exchange of totals", (), nbytes)
    if isinstance(instruction, Evaluate):
        return Work(f"{instruction.title}, in torch's operations")
    return Work("wait for a transfer")
