"""Where kernels run. `protocol.py` says what a back end does, and `BACKENDS` says where to find each."""

import importlib
from typing import NamedTuple

from . import dlpack
from .protocol import Backend


class Registered(NamedTuple):
    module: str  # imported on first use, as it loads a compiler or a driver
    name: str  # of the class
    memory: str | None = None  # the kind whose arrays it steps when no back end is named


BACKENDS = {
    "llvm": Registered(".llvm", "LlvmBackend", dlpack.CPU),
    "opencl": Registered(".opencl", "OpenclBackend", "pyopencl"),
    "cuda": Registered(".cuda", "CudaBackend", dlpack.CUDA),
    "numpy": Registered(".numpy", "NumpyBackend"),
}


def backend_for(array: object, name: str | None = None, threads: int | None = None) -> Backend:
    """For an optimizer whose first parameter is `array`: the one that is named, or the one for where it lives."""
    memory = "pyopencl" if "pyopencl" in dlpack.libraries_of(array) else (dlpack.place_of(array) or [dlpack.CPU])[0]
    entry = BACKENDS[name or next((name for name, entry in BACKENDS.items() if entry.memory == memory), "llvm")]
    backend: type[Backend] = getattr(importlib.import_module(entry.module, __name__), entry.name)
    return backend.for_array(array, threads)
