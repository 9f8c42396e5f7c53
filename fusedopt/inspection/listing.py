"""The kernels of a step, as users see them."""

import functools

from ..backends.protocol import Backend
from ..compiler.kernel import Kernel
from ..compiler.pipeline import Job
from ..language.extents import ELEMENT
from ..runtime.program import Program
from ..runtime.runtime import Runtime
from ..runtime.tables import KernelCall
from .words import highlighted


class Listing:
    """One kernel. Printed, it is its source."""

    def __init__(self, backend: Backend, kernel: Kernel) -> None:
        self._backend, self._kernel = backend, kernel

    @functools.cached_property
    def source(self) -> str:
        """The LLVM IR or OpenCL C, with each line of the rule as a comment above what it became."""
        return self._backend.source(self._kernel)

    @functools.cached_property
    def assembly(self) -> str | bytes:
        """This CPU's assembly, or an OpenCL driver's binary: text if it is text, as PTX is."""
        return self._backend.assembly(self._kernel)

    @property
    def bytes_per_element(self) -> float:
        """Read plus written for each element of a parameter. It is 0 for a small stage between the passes."""
        moved = self._kernel.bytes_per_element
        return int(moved) if moved == int(moved) else moved

    def __str__(self) -> str:
        return self.source

    def _repr_html_(self) -> str:
        return highlighted(self.source, self._backend.name, "html")

    def __repr__(self) -> str:
        kernel = self._kernel
        moved = f", {self.bytes_per_element:g} bytes an element" if self.bytes_per_element else ""
        return f"<{self._backend.name} kernel: {kernel.name}, {kernel.notes[0]}{moved}>"


def kernels(runtime: Runtime) -> list[Listing]:
    """Of the latest step or, before any, of the next: the passes in order, then the small stages."""
    return [Listing(calls[0].table.backend, calls[0].kernel) for calls in calls_by_kernel(runtime.preview().program)]


def calls_by_kernel(program: Program) -> list[list[KernelCall]]:
    """Kernels that differ only in the path that made them are one."""
    groups: dict[object, list[KernelCall]] = {}
    for call in program.calls:
        groups.setdefault(_code_of(call.kernel), []).append(call)
    return sorted(groups.values(), key=lambda calls: (not is_pass(job := calls[0].work[0][0]), job.stage is None))


def is_pass(job: Job) -> bool:
    return job.stage is not None and job.stage.extent == ELEMENT


def _code_of(kernel: Kernel) -> object:
    places = {node: i for i, node in enumerate(kernel.nodes)}
    nodes = [(n.op, repr(n.attr), n.dtype, n.label, *map(places.get, n.args)) for n in kernel.nodes]
    return kernel.name, kernel.notes, kernel.streams, kernel.team, *nodes
