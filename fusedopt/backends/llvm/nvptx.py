"""From LLVM IR to PTX, which NVIDIA's driver compiles for its device. This needs no device and no driver."""

import functools
import itertools
import re

import llvmlite
import llvmlite.binding as llvm

from .jit import Machine

# The compute capabilities that we write PTX for. A driver compiles it for any later device. For 100 and later, LLVM
# would pair operations as `mul.rn.f32x2` and `add.rn.f32x2`, which ptxas 12.9 and 13.0 fuse in spite of `.rn`.
ARCHITECTURES = (60, 70, 75, 80, 86, 89, 90)
DEFAULT_ARCHITECTURE = 75

_MARK = re.compile(r"\t// begin inline asm\n\t// (\d+)\n\t// end inline asm")


@functools.cache
def machine_for(capability: int) -> Machine:
    """For the newest of those architectures that a device of this compute capability, such as 86, can run."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = max(known for known in ARCHITECTURES if known <= capability)
    # Each architecture implies the oldest PTX that has it, and `shfl.sync` is newer than the oldest two.
    return Machine("nvptx64-nvidia-cuda", "+ptx63" * (architecture < 75), effort=3, cpu=f"sm_{architecture}")


def cache_key(source: str, capability: int) -> tuple[str, ...]:
    return "ptx", llvmlite.__version__, str(llvm.llvm_version_info), repr(machine_for(capability)), source


def ptx(source: str, capability: int) -> str:
    # The parser gives an access with no alignment that of its type, for which it must know the layout.
    return machine_for(capability).assembly(f'target datalayout = "e-i64:64" {source}')


def annotated_ptx(source: str, capability: int = DEFAULT_ARCHITECTURE) -> str:
    """The PTX of annotated IR, with its first comment and the rule's lines. Only their numbers go through LLVM."""
    lines = source.split("\n")
    marked = [
        f'  call void asm sideeffect "// {number}", ""()' if line.startswith("  ; ") else line
        for number, line in enumerate(lines)
    ]
    code = ptx("\n".join(marked), capability)
    header = [_as_comment(line) + "\n" for line in itertools.takewhile(lambda line: line.startswith(";"), lines)]
    return "".join(header) + _MARK.sub(lambda mark: "\n\t" + _as_comment(lines[int(mark[1])]), code)


def _as_comment(line: str) -> str:
    """PTX is ASCII, even in its comments."""
    return "//" + line.lstrip()[1:].encode("ascii", "backslashreplace").decode()
