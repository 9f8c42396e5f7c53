"""A hostile stand-in for NVIDIA's driver and two GPUs, which interprets our kernels' PTX. It is not a GPU.

It defers every launch and copy until something waits, keeps streams and devices apart, records and replays graphs, and
raises `Fault` on a missing context, a misaligned, out-of-bounds or freed access, or a wait under `no_waiting`.
"""

import functools

from fusedopt.backends.cuda import driver, libraries

from . import cupy
from .libcuda import Library
from .machine import PINNED, Fault, Graph, Memory, Stream, admit, current_stream, expel, finish, no_waiting

__all__ = ["PINNED", "Fault", "Graph", "Memory", "Stream", "admit", "cupy", "current_stream", "expel", "no_waiting"]

libraries.LIBRARIES["simulator"] = cupy.__name__, "Library"
library = Library()


@functools.cache
def _driver():
    return driver.Driver(library)


def install():
    """Until the end of the test, when tests/conftest.py calls `uninstall`."""
    driver._loaded = _driver()


def uninstall():
    driver._loaded = None
    library.failures.clear()
    finish()
