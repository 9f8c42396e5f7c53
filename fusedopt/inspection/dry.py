"""A runtime with no arrays and no device, which plans and renders a step but cannot take one."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..backends.host import HostBackend
from ..backends.llvm.jit import host
from ..backends.protocol import ITEMSIZE, Launch, Mailbox, View
from ..backends.routines import ArrayRoutines, Routines
from ..codegen import llvm, nvptx, opencl
from ..compiler.kernel import Kernel, Target
from ..compiler.layout import dense_strides
from ..language.errors import RuleError
from ..language.extents import Shape
from ..runtime.options import Options, one_of
from ..runtime.standalone import Standalone
from ..runtime.tensors import FLOATS

TARGETS = {"llvm": "llvm", "opencl": "opencl", "nvvm": "cuda", "ptx": "cuda"}  # and the back end of each
MOST_ELEMENTS = 2**48

_GPUS = {"opencl": Target(vector_bytes=16, team=256), "cuda": nvptx.TARGET}
_RENDERERS = {"llvm": llvm.render, "opencl": opencl.render, "cuda": nvptx.render}
_BEYOND_MEMORY = 2**60  # so that no place overlaps a real array, which a hyperparameter may be


class DryBackend(HostBackend):
    """Its arrays are `View`s of addresses that hold nothing. Only mailboxes, which the host fills, are real."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.device, self.target = ("the CPU", host().target) if name == "llvm" else ("a GPU", _GPUS[name])
        self._end = _BEYOND_MEMORY

    def view(self, array: object) -> View:
        return array if isinstance(array, View) else super().view(array)

    def allocate(self, sizes: Sequence[int]) -> list[View]:
        views = []
        for size in sizes:
            views.append(View("uint8", (size,), (1,), True, self._end, self._end, self))
            self._end += size
        return views

    def mailbox(self, words: int) -> Mailbox:
        return Mailbox(np.zeros(words, np.int64), self.allocate([8 * words])[0])

    def array(self, view: View) -> View:
        return view

    @functools.cached_property
    def routines(self) -> Routines:
        return ArrayRoutines(np, self.array)

    def prepare(self, launches: Sequence[Launch], table: Mailbox) -> Callable[[], object]:
        return _refuse

    def source(self, kernel: Kernel) -> str:
        return _RENDERERS[self.name](kernel, annotated=True)

    def assembly(self, kernel: Kernel) -> str:
        return host().assembly(llvm.render(kernel, annotated=False)) if self.name == "llvm" else _refuse()


def dry_runtime(rule: Any, target: str, dtype: Any, shape: Any, **options: Any) -> Standalone:
    """For one dense parameter. With no `shape` it is a vector, or a matrix if the rule refuses that."""
    one_of("target", target, tuple(TARGETS))
    if shape is None:
        with contextlib.suppress(RuleError, ValueError):
            return dry_runtime(rule, target, dtype, (1024,), **options)
        shape = (1024, 1024)
    dtype, shape = float_name(dtype), checked_shape(shape)
    backend = DryBackend(TARGETS[target])
    param = backend.allocate([math.prod(shape) * ITEMSIZE[dtype]])[0].part(0, dtype, shape, dense_strides(shape))
    return Standalone({"0": param}, rule, Options.checked(**options), backend)


def float_name(dtype: Any) -> str:
    name: str = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    one_of("dtype", name, tuple(FLOATS))
    return name


def checked_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be whole numbers, such as (768, 3072), not {shape!r}.") from None
    if min(sizes, default=1) < 1 or math.prod(sizes) > MOST_ELEMENTS or len(sizes) > 32:
        raise ValueError(f"shape must have 1 to 2**48 elements, in at most 32 axes of 1 or more, but is {sizes}.")
    return sizes


def _refuse() -> NoReturn:
    raise RuntimeError("this needs arrays on a device.")
