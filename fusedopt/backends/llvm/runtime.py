"""Turns a list of launches into one native call, on the caller's thread or shared among several."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...codegen.render import template
from ..protocol import Launch, Mailbox
from .jit import Function, Machine

RUNTIME_TEMPLATES = ("llvm/launches.ll.j2", "llvm/share.ll.j2", "llvm/pool.ll.j2", "llvm/event.ll.j2")

THREADED_FROM = 4 * 2**20  # bytes of traffic: below this, waking a thread costs about what it saves
OPENMP_SHARE = 4  # an OpenMP team is still spinning from the backward pass, so it pays on a quarter of that
MOST_THREADS = 256

_BYTES_PER_THREAD = 2**19  # at the least
_BYTES_PER_CLAIM = 2**17
_SPINS = 2048  # some tens of microseconds, which bridges the gap between passes
_PAUSE = {"x86_64": "x86.sse2.pause()", "aarch64": "aarch64.isb(i32 15)", "arm64": "aarch64.isb(i32 15)"}

# The threads' variables, in rows of 128 bytes so that no two share a cache line. All start at zero.
_ROWS = dict.fromkeys(("forked", "busy", "tickets", "current", "width", "door", "started"), 1)
_ROWS |= {"ranges": MOST_THREADS, "events": MOST_THREADS}
_shared = np.zeros((sum(_ROWS.values()), 16), np.int64)

_PYTHON_FUNCTIONS = (
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyThread_start_new_thread",
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
)

# With no declared argument types, ctypes passes its own objects on as they are, which is quickest. It frees the GIL.
_Native = ctypes.CFUNCTYPE(None)


class Call(NamedTuple):
    """A launch as native code reads it."""

    kernel: int
    jobs: int
    job_count: int
    tiles: int
    useful_threads: int
    tiles_per_claim: int


class Team(ctypes.Structure):
    """Who runs large launches. Native code reads it at each, so it may change between steps."""

    _fields_ = (("threads", ctypes.c_int64), ("openmp", ctypes.c_void_p))


def native_call(
    launches: Sequence[Launch], kernels: Sequence[Function], table: Mailbox, team: Team
) -> Callable[[], object]:
    threaded_from = THREADED_FROM // (OPENMP_SHARE if team.openmp else 1)
    pairs = zip(launches, kernels, strict=True)
    calls = [_call(launch, kernel, table, threaded_from) for launch, kernel in pairs if launch.tiles]
    words = np.array(calls, np.int64)
    listed = (words.ctypes.data, len(calls))
    arguments: tuple[int, ...]
    if not calls:
        return tuple  # native, and does nothing
    if any(call.useful_threads > 1 for call in calls):
        address, arguments = _runner(threaded=True).address, (*listed, ctypes.addressof(team))
    elif len(calls) > 1:
        address, arguments = _runner(threaded=False).address, listed
    else:
        address, arguments = calls[0].kernel, (calls[0].jobs, calls[0].job_count, 0, calls[0].tiles)
    run = functools.partial(_Native(address), *map(ctypes.c_void_p, arguments))
    vars(run)["keeps_alive"] = (launches, kernels, table, team, words)
    return run


def _call(launch: Launch, kernel: Function, table: Mailbox, threaded_from: int) -> Call:
    jobs = launch.jobs
    if launch.tiles < jobs or launch.start + jobs * launch.kernel.job_words > len(table.words):
        raise ValueError(f"a launch of {jobs} jobs and {launch.tiles} tiles does not fit its table")
    useful = min(launch.tiles, launch.traffic // _BYTES_PER_THREAD) if launch.traffic >= threaded_from else 1
    claim = max(1, launch.tiles * _BYTES_PER_CLAIM // max(launch.traffic, _BYTES_PER_CLAIM))
    return Call(
        kernel.address, table.view.address + 8 * launch.start, jobs, launch.tiles, min(useful, MOST_THREADS), claim
    )


def runner_source(machine: Machine, threaded: bool) -> str:
    pause = _PAUSE.get(machine.triple.partition("-")[0], "donothing()")
    launches = template(RUNTIME_TEMPLATES[0])
    return launches.render(threaded=threaded, most_threads=MOST_THREADS, spins=_SPINS, pause=pause)


@functools.cache
def _runner(threaded: bool) -> Function:
    starts = _shared.ctypes.data + _shared.strides[0] * np.cumsum([0, *_ROWS.values()])
    imports = dict(zip(_ROWS, starts.tolist(), strict=False))
    for name in _PYTHON_FUNCTIONS:
        imports[name] = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
    machine = Machine(effort=0)
    runner = machine.function(runner_source(machine, threaded), "run", imports)
    # Never freed: the pool's threads outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((runner, _shared)))
    return runner


def _forget_threads() -> None:
    _shared[:] = 0
    _shared[0, 0] = 1  # forked


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
