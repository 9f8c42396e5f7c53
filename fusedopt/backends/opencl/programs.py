"""Builds kernels, through the cache."""

import dataclasses
import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from ... import cache
from ...codegen.opencl import render
from ...codegen.render import template
from ...compiler.kernel import Kernel
from .devices import describe

ZERO_TILE = 1 << 16  # bytes for each work-group

_OLD_POCL = (
    "\nThis PoCL is older than the CPU, as the one that pip installs can be. Install a newer one, such as Debian's: "
    "`apt install pocl-opencl-icd`. fo.to_device then takes that, unless a queue or PYOPENCL_CTX names the old one."
)


class Program:
    """One built kernel, which all threads and optimizers of a context share."""

    def __init__(self, queue: cl.CommandQueue, program: cl.Program, binary: bytes, team: int) -> None:
        (self._kernel,) = program.all_kernels()
        self._lock = threading.Lock()  # arguments are set on the kernel, not passed to a launch
        self.binary = binary
        self.team = team
        self.most_items = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)

    def launch(
        self, queue: cl.CommandQueue, tiles: int, arguments: Sequence[Any], wait_for: list[cl.Event]
    ) -> cl.Event:
        with self._lock:
            for index, argument in enumerate(arguments):
                self._kernel.set_arg(index, argument)
            return cl.enqueue_nd_range_kernel(queue, self._kernel, (tiles * self.team,), (self.team,), None, wait_for)


def program_for(queue: cl.CommandQueue, kernel: Kernel) -> Program:
    """`kernel`, built for a smaller team if it needs too many registers for its own."""
    program = program_of(queue, render(kernel, annotated=False), kernel.name, kernel.team)
    if program.most_items < kernel.team:
        return program_for(queue, dataclasses.replace(kernel, team=kernel.team // 2))
    return program


def byte_program(queue: cl.CommandQueue, name: str, team: int) -> Program:
    """The kernel "zero" or "copy"."""
    source = template("opencl/bytes.cl.j2").render(name=name, tile=ZERO_TILE)
    program = program_of(queue, source, name, team, counted=False)
    return byte_program(queue, name, team // 2) if program.most_items < team else program


def program_of(queue: cl.CommandQueue, source: str, name: str, team: int, counted: bool = True) -> Program:
    """The one kernel in `source`. A cached binary that the driver refuses is a miss."""
    device = queue.device
    options = ["-cl-std=CL1.2", "-w"]
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    built: list[cl.Program] = []

    def build() -> bytes:
        built.append(_build(queue, source, options, name))
        # In a context of several devices, some drivers list an empty binary for each of the others, and some none.
        return max(built[0].binaries, key=len, default=b"")

    def load(binary: bytes) -> Program:
        # What has just been built is used as it is: a driver need not accept even its own binary.
        program = built[0] if built else cl.Program(queue.context, [device], [binary]).build(options, [device])
        return Program(queue, program, binary, team)

    driver = (device.platform.name, device.platform.version, device.name, device.version, device.driver_version)
    key = ("opencl", *driver, *options, os.environ.get("PYOPENCL_BUILD_OPTIONS", ""), source)
    return cache.compiled(key, build, load, counted=counted, scope=(queue.context, device, team))


def _build(queue: cl.CommandQueue, source: str, options: list[str], name: str) -> cl.Program:
    try:
        program = cl.Program(queue.context, source)
        program.build(options, [queue.device], cache_dir=False)  # type: ignore[arg-type]  # pyopencl's own cache is off
    except cl.Error as error:
        lines = dict(enumerate(source.splitlines(), 1))
        blamed = dict.fromkeys(int(number) for number in re.findall(r"(?::|line )(\d+):", str(error)))
        shown = "".join(f"\nline {number}: {lines[number].strip()}" for number in blamed if number in lines)
        advice = _OLD_POCL if "unknown target CPU" in str(error) else ""
        raise RuntimeError(
            f"{describe(queue.device)} could not build the kernel of {name}. The driver said:\n{error}\n{shown}{advice}"
        ) from None
    return program
