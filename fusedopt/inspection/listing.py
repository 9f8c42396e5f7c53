"""The kernels of a step, as users see them."""

import functools

from ..backends.protocol import Backend
from ..compiler.kernel import Kernel
from ..language.extents import ELEMENT
from ..runtime.engine import Engine
from ..runtime.jobs import Job
from ..runtime.program import Program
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


def kernels(engine: Engine) -> list[Listing]:
    """Of the latest step or, before any, of the next: the passes in order, then the small stages."""
    return [Listing(engine.backend, jobs[0].looped.kernel) for jobs in jobs_by_kernel(engine.preview().program)]


def jobs_by_kernel(program: Program) -> list[list[Job]]:
    """Kernels that differ only in the path that made them are one."""
    groups: dict[object, list[Job]] = {}
    for jobs in program.launches:
        groups.setdefault(_code_of(jobs[0].looped.kernel), []).extend(jobs)
    return sorted(groups.values(), key=lambda jobs: (not is_pass(jobs[0]), jobs[0].stage is None))


def is_pass(job: Job) -> bool:
    return job.stage is not None and job.stage.extent == ELEMENT


def _code_of(kernel: Kernel) -> object:
    places = {node: i for i, node in enumerate(kernel.nodes)}
    nodes = [(n.op, repr(n.attr), n.dtype, n.label, *map(places.get, n.args)) for n in kernel.nodes]
    return kernel.name, kernel.notes, kernel.streams, kernel.team, *nodes
