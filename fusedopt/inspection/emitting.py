"""`fo.emit`: a rule's source code, with no arrays and no device."""

import re
from collections.abc import Sequence
from typing import Any

from ..backends.llvm.nvptx import annotated_ptx
from ..runtime.runtime import Runtime
from .dry import dry_runtime
from .listing import kernels

_DEFINITIONS = {"llvm": r"^define [^@]*(@[\w.]+)\(", "opencl": r"^(?!__kernel)\w[\w ]* (\w+)\("}
_DEFINITIONS["cuda"] = _DEFINITIONS["llvm"]


def emit(rule: Any, target: str = "llvm", dtype: Any = "float32", shape: Sequence[int] | int | None = None) -> str:
    """The code of the first step of `rule` on one dense parameter: by default a vector, or a matrix if it needs one.

    `target` is "llvm" for this CPU's LLVM IR, "opencl", "ptx" for NVIDIA's sm_75, or "nvvm" for the IR behind that.
    A rule with reductions gives all its kernels as one file, in the order of `Optimizer.kernels`.
    """
    return as_one_file(dry_runtime(rule, target, dtype, shape), target)


def as_one_file(runtime: Runtime, target: str) -> str:
    """Each kernel is a file of its own, so after the first their functions are numbered and nothing is redeclared."""
    lines: list[str] = []
    for number, kernel in enumerate(kernels(runtime)):
        names = re.findall(_DEFINITIONS[runtime.backend.name], kernel.source, re.MULTILINE) if number else []
        use = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?=\()")
        for line in kernel.source.split("\n"):
            if not (line.startswith(("declare ", "@")) and line in lines):
                is_code = names and not line.lstrip().startswith((";", "//"))
                lines.append(use.sub(rf"\1_of_{number}", line) if is_code else line)
    source = "\n".join(lines)
    return annotated_ptx(source) if target == "ptx" else source
