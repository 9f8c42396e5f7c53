"""Loads a kernel's PTX, and runs it in the interpreter that threads.c and instructions.c hold."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from fusedopt import cache

from . import ptx

SOURCES = [Path(__file__).with_name(name) for name in ("threads.c", "instructions.c")]


class Launch(ctypes.Structure):
    """As in threads.c."""

    _fields_ = (
        ("code", ctypes.POINTER(ptx.Instruction)),
        ("registers", ctypes.POINTER(ctypes.c_uint64)),
        ("parameters", ctypes.c_char_p),
        ("executed", ctypes.POINTER(ctypes.c_uint64)),
        *((name, ctypes.c_int) for name in ("register_count", "parameter_bytes", "shared_bytes")),
        *((name, ctypes.c_int) for name in ("blocks", "threads", "device", "at")),
    )


@functools.cache
def native():
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in SOURCES)).hexdigest()
    path = cache.folder() / f"threads-{digest[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        options = ["-O2", "-ffp-contract=off", "-fno-semantic-interposition", "-shared", "-fPIC"]
        subprocess.run(["cc", *options, SOURCES[0], "-lm", "-o", partial], check=True)
        partial.replace(path)
    library = ctypes.PyDLL(path)  # it keeps the GIL, as its state is global
    library.admit.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int
    library.expel.argtypes = (ctypes.c_uint64,)
    library.owner_of.argtypes = ctypes.c_uint64, ctypes.c_uint64
    library.run.argtypes = (ctypes.POINTER(Launch),)
    library.run.restype = library.operations.restype = ctypes.c_char_p
    return library


class Kernel:
    def __init__(self, text):
        self.program = program = ptx.parse(text, native().operations().decode().split())
        self._registers = (ctypes.c_uint64 * len(program.registers))(*program.registers)
        self.executed = (ctypes.c_uint64 * len(program.texts))()  # how often each instruction has run, in any thread

    def run(self, arguments, blocks, threads, ordinal):
        """`arguments` has the bytes of each in turn. Returns what went wrong, if anything did."""
        sizes = len(self._registers), len(arguments), self.program.shared_bytes
        arrays = self.program.instructions, self._registers, arguments, self.executed
        launch = Launch(*arrays, *sizes, blocks, threads, ordinal)
        fault = native().run(launch)
        return fault and f"{fault.decode()}, at: {self.program.texts[launch.at]}"
