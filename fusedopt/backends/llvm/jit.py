"""From LLVM IR to machine code, and from that to a function in this process."""

import contextlib
import functools
import itertools
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from ... import cache
from ...compiler.kernel import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# JITLink lays a library's code and constants out together, so no relocation is out of range however many are loaded.
# llvmlite cannot start it on Windows. The older linker puts sections anywhere, so there each address takes 64 bits.
_JIT = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)
_library_numbers = itertools.count()

if hasattr(os, "register_at_fork"):
    # A fork waits for any thread that is inside LLVM, which would leave the child's copy locked and half changed.
    _lock = llvm.ffi.lib._lock._lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Function(NamedTuple):
    """Machine code, which stays loaded for as long as this is held."""

    address: int
    tracker: Any


@dataclass(frozen=True)
class Machine:
    """What to generate code for. A CPU's name plays no part: a virtual machine may mask features that it implies."""

    triple: str = llvm.get_process_triple()
    features: str = ""
    effort: int = 1  # of the code generator, from 0 to 3
    cpu: str = "generic"  # or a GPU's architecture

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def target(self) -> Target:
        return Target(
            self.vector_bytes, interleaves=True, narrow_sums=True, converts_half="+f16c" in self.features.split(",")
        )

    def assembly(self, source: str) -> str:
        with self._module(source) as module:
            return _target_machine(self).emit_assembly(module)

    def object_code(self, source: str) -> bytes:
        with self._module(source) as module:
            return _target_machine(self).emit_object(module)

    def function(self, source: str, name: str, imports: Mapping[str, int] | None = None) -> Function:
        """Compile and link, through the cache. Kernels have no `imports`, and only they count in `cache_info`."""
        key = ("llvm", llvmlite.__version__, str(llvm.llvm_version_info), repr(self), source)
        link = functools.partial(_link, name=name, imports=imports or {})
        return cache.compiled(key, lambda: self.object_code(source), link, counted=imports is None)

    @contextlib.contextmanager
    def _module(self, source: str) -> Iterator[Any]:
        machine = _target_machine(self)
        # A shared context would keep every constant. It must outlive its module, which the garbage collector does not
        # see to when a traceback holds both.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = self.triple, str(machine.target_data)
            module.verify()
            if self.effort:
                # The IR is vectorised and hoisted already. A full pipeline would only take longer.
                passes = llvm.create_new_module_pass_manager()
                passes.add_always_inliner_pass()
                passes.add_sroa_pass()
                passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
            yield module


def host() -> Machine:
    """This CPU. `FUSEDOPT_CPU_FEATURES=avx2`, or `sse2`, keeps the code to those features and what they imply."""
    return _host(os.environ.get("FUSEDOPT_CPU_FEATURES", ""))


@functools.cache
def _host(only: str) -> Machine:
    features = llvm.get_host_cpu_features()
    if only:
        chosen = [name.strip() for name in only.split(",")]
        if lacking := [name for name in chosen if not features.get(name)]:
            raise ValueError(
                f"FUSEDOPT_CPU_FEATURES names {lacking[0]!r}, which this CPU does not have. Unset it, or choose from "
                f"{', '.join(sorted(name for name, present in features.items() if present))}."
            )
        features = dict.fromkeys(chosen, True)
    # The absent ones sort last, where they overrule what another feature implies.
    return Machine(features=",".join(sorted(("+" if present else "-") + name for name, present in features.items())))


@functools.cache
def _target_machine(machine: Machine) -> Any:
    # On Windows, llvmlite's "jitdefault" is the large model in an ELF object. COFF's relocations need ordered sections.
    reloc, model = ("static", "jitdefault") if "windows" in machine.triple else ("pic", "small")
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=machine.effort, reloc=reloc, codemodel=model
    )


def _link(code: bytes, name: str, imports: Mapping[str, int]) -> Function:
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
    for symbol, address in imports.items():
        library.import_symbol(symbol, address)
    try:
        tracker = library.link(_JIT, f"fusedopt{next(_library_numbers)}")
    except RuntimeError:
        _check_room_for(code)
        raise
    return Function(tracker[name], tracker)


def _check_room_for(code: bytes) -> None:
    """LLVM does not say why a link failed. So ask the system for what the linker needed, and raise if it refuses."""
    size = len(code) + 16 * mmap.PAGESIZE  # each section starts on a page of its own
    how: dict[str, Any] = {}
    if sys.platform != "win32":
        how = {"flags": mmap.MAP_PRIVATE, "prot": mmap.PROT_READ | mmap.PROT_EXEC}
    try:
        mmap.mmap(-1, size).close()
        mmap.mmap(-1, size, **how).close()
    except PermissionError as error:
        raise PermissionError(
            'this system does not let the process run code that it has compiled. Allow that, or use backend="numpy".'
        ) from error
    except OSError as error:
        raise MemoryError(
            f"there is no memory left to load a compiled kernel ({error.strerror}). Free some, or raise the limit of "
            "the process, such as ulimit -v."
        ) from error
