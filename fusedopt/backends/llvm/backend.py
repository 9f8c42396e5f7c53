"""The back end: renders each kernel, compiles it for this CPU, and joins the launches into one call."""

import functools
from collections.abc import Callable, Sequence

from ...codegen.llvm import KERNEL_TEMPLATES, render
from ...codegen.render import template
from ...compiler.kernel import Kernel
from ..host import HostBackend
from ..protocol import Launch, Mailbox, Matcher
from .jit import Function, Machine, host
from .matcher import NumpyMatcher
from .runtime import MOST_THREADS, RUNTIME_TEMPLATES, Team, native_call
from .sorting import native_sorter
from .threads import default_threads, openmp_entry

for _name in (*KERNEL_TEMPLATES, *RUNTIME_TEMPLATES):
    template(_name)  # Jinja takes about as long over these as LLVM over a kernel: keep that out of the first step


class LlvmBackend(HostBackend):
    name = "llvm"
    suffix = "ll"
    native = True
    matcher: type[Matcher] = NumpyMatcher
    row_sorter = staticmethod(native_sorter)

    def __init__(self, threads: int | None = None) -> None:
        self._machine = host()
        self.target = self._machine.target
        self.team = Team()
        self.threads = default_threads() if threads is None else threads
        self._function = functools.lru_cache(256)(functools.partial(_compile, self._machine))

    @classmethod
    def for_array(cls, array: object, threads: int | None) -> "LlvmBackend":
        return cls(threads)

    @property
    def threads(self) -> int:
        """The most that a launch uses. A change holds at once, for what is already prepared too."""
        return self.team.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self.team.threads = min(threads, MOST_THREADS)

    def use_openmp_of(self, library: str) -> bool:
        """Run on the OpenMP team that the library at this path has loaded, if there is one, and not on our pool.

        Its threads spin after their own work, and would starve ours. A forked child goes back to the pool.
        """
        self.team.openmp = openmp_entry(library)
        return bool(self.team.openmp)

    def prepare(self, launches: Sequence[Launch], table: Mailbox) -> Callable[[], object]:
        return native_call(launches, [self._function(launch.kernel) for launch in launches], table, self.team)

    def source(self, kernel: Kernel) -> str:
        return render(kernel, annotated=True)

    def assembly(self, kernel: Kernel) -> str:
        return self._machine.assembly(render(kernel, annotated=False))


def _compile(machine: Machine, kernel: Kernel) -> Function:
    return machine.function(render(kernel, annotated=False), "kernel")
