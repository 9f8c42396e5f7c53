"""Turns the IR behind a kernel's PTX into a function of the host, with a check before each access."""

import ctypes
import dataclasses
import functools
import hashlib
import itertools
import os
import re
import subprocess
from pathlib import Path

from fusedopt import cache
from fusedopt.backends.llvm import jit

INTRINSICS = {
    "read.ptx.sreg.tid.x": "sim_thread",
    "read.ptx.sreg.ctaid.x": "sim_block",
    "barrier0": "sim_barrier",
    "bar.warp.sync": "sim_sync_warp",
    "shfl.sync.bfly.i32": "sim_shuffle",
}
CHECKS = ("sim_check", "sim_check_lane", "sim_check_lanes")
SIZES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4, "double": 8, "ptr": 8}
OWN = ("%source", ".totals")  # a kernel's arguments, and what is in registers on a device

PLAIN = re.compile(r"(?:= load|store) (?:<(\d+) x )?(\w+).*, ptr (%[\w.]+)(?:, align (\d+))?$")
MASKED = re.compile(r"call .*@llvm\.masked\.\w+\.v(\d+)[if](\d+)\..*ptr(>?) (%[\w.]+), i32 \d+, <\d+ x i1> (%[\w.]+)")
SIGNATURE = re.compile(r"define ptx_kernel void @(\w+)\((.*)\) nounwind(?: \"nvvm.maxntid\"=\"(\d+)\")?")


@functools.cache
def native():
    source = Path(__file__).with_name("threads.c")
    path = cache.folder() / f"threads-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O2", "-fcf-protection=none", "-shared", "-fPIC", source, "-o", partial], check=True)
        partial.replace(path)
    library = ctypes.PyDLL(path)  # it keeps the GIL, as its state is global
    library.admit.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int
    library.expel.argtypes = (ctypes.c_uint64,)
    library.owner_of.argtypes = ctypes.c_uint64, ctypes.c_uint64
    library.run.argtypes = ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int] * 4
    library.run.restype = ctypes.c_char_p
    return library


class Kernel:
    def __init__(self, source):
        self.name, parameters, most = SIGNATURE.search(source).groups()
        self.most_threads = int(most or 1024)
        parameters = [text.rpartition(" %")[0].replace(" addrspace(1)", "") for text in parameters.split(", ")]
        self.sizes = [8 * int(*re.findall(r"byval\(\[(\d+) x i64", kind) or [1]) for kind in parameters]
        self._as_fibres = bool(re.search(r"call .*@llvm\.nvvm\.(bar|shfl)", source))
        names = [*INTRINSICS.values(), *CHECKS]
        imports = {name: ctypes.cast(getattr(native(), name), ctypes.c_void_p).value for name in names}
        machine = dataclasses.replace(jit.host(), effort=0)
        self._function = machine.function(for_host(source) + starter(self.name, parameters), "start", imports)

    def run(self, values, blocks, threads, ordinal):
        """`values` has the bytes of each argument. Returns what went wrong, if anything did."""
        buffers = [ctypes.create_string_buffer(value, len(value)) for value in values]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, buffers))
        fault = native().run(self._function.address, pointers, blocks, threads, self._as_fibres, ordinal)
        return fault and fault.decode()


def for_host(source):
    source = source.replace("ptx_kernel ", "").replace(" addrspace(1)", "").replace("addrspacecast", "bitcast")
    source = re.sub(r"@llvm\.nvvm\.([\w.]+)", lambda name: "@" + INTRINSICS[name[1]], source)
    numbers = itertools.count()
    lines = [new for line in source.split("\n") for new in (*checks(line, numbers), line)]
    return "\n".join([*lines, *(f"declare void @{name}(ptr, i32, i32)" for name in CHECKS), ""])


def checks(line, numbers):
    if (plain := PLAIN.search(line)) and not plain[3].endswith(OWN):
        size = int(plain[1] or 1) * SIZES[plain[2]]
        yield f"  call void @sim_check(ptr {plain[3]}, i32 {size}, i32 {plain[4] or size})"
    elif masked := MASKED.search(line):
        (lanes, bits, scatters, at, mask), name = masked.groups(), f"%check.{next(numbers)}"
        size, mask = int(bits) // 8, f"<{lanes} x i1> {mask}"
        if not scatters:
            yield f"  {name}.bits = bitcast {mask} to i{lanes}"
            yield f"  {name} = zext i{lanes} {name}.bits to i32"
            yield f"  call void @sim_check_lanes(ptr {at}, i32 {size}, i32 {name})"
        for lane in range(int(lanes) if scatters else 0):
            yield f"  {name}.at{lane} = extractelement <{lanes} x ptr> {at}, i32 {lane}"
            yield f"  {name}.bit{lane} = extractelement {mask}, i32 {lane}"
            yield f"  {name}.{lane} = zext i1 {name}.bit{lane} to i32"
            yield f"  call void @sim_check_lane(ptr {name}.at{lane}, i32 {size}, i32 {name}.{lane})"


def starter(name, parameters):
    """A function that takes the arguments as cuLaunchKernel does."""
    lines, given = ["define void @start(ptr %all) {"], []
    for i, kind in enumerate(parameters):
        lines += [f"  %slot{i} = getelementptr ptr, ptr %all, i32 {i}", f"  %at{i} = load ptr, ptr %slot{i}"]
        lines += [] if "byval" in kind else [f"  %value{i} = load {kind}, ptr %at{i}"]
        given.append(f"{kind} %{'at' if 'byval' in kind else 'value'}{i}")
    return "\n".join([*lines, f"  call void @{name}({', '.join(given)})", "  ret void", "}", ""])
