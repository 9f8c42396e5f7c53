"""Choosing a device, and what the compiler must know of it."""

import functools
import os
import re
import signal
import threading

import pyopencl as cl

from ...compiler.kernel import Target
from ..signals import keeping_handlers

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU maker's OpenCL driver, or PoCL, a driver for the CPU: "
    "`apt install pocl-opencl-icd`, or `pip install 'pyopencl[pocl]'`. NumPy arrays need no driver."
)
_choosing = threading.Lock()
_process = os.getpid()  # this module is imported only to use a driver


def refuse_forked() -> None:
    """A driver's threads do not come along in a fork, so the child would wait for them for ever."""
    if os.getpid() != _process:
        raise RuntimeError(
            "OpenCL cannot be used in a process that was forked after its parent used it. Fork before the first "
            'fo.to_device, or use multiprocessing\'s "spawn". NumPy arrays can still be stepped here.'
        )


def all_devices() -> list[cl.Device]:
    """The devices of every driver: none if no driver is installed."""
    # The LLVM in a driver takes over most signals as it starts. PoCL needs SIGFPE, for kernels that divide by zero.
    with keeping_handlers(but=[signal.SIGFPE]):
        try:
            platforms = cl.get_platforms()
        except cl.LogicError:  # how the loader says that it has no driver
            return []
        return [device for platform in platforms for device in platform.get_devices()]


def default_queue() -> cl.CommandQueue:
    """One queue for the process, so that trees moved at different times share a context."""
    refuse_forked()
    with _choosing:
        return _queue_for(os.environ.get("PYOPENCL_CTX", ""))


@functools.cache
def _queue_for(choice: str) -> cl.CommandQueue:
    devices = all_devices()
    if not devices:
        raise RuntimeError(_NO_DRIVER)
    if not choice:
        return cl.CommandQueue(cl.Context([max(devices, key=_preference)]))
    try:
        chosen = cl.choose_devices(interactive=False, answers=choice.split(":"))
    except (RuntimeError, cl.Error) as error:
        raise ValueError(
            f"PYOPENCL_CTX={choice!r} picks no device: {error}. Write PLATFORM:DEVICE, each a number or part of a "
            f"name. The devices are {', '.join(map(_choice, devices))}."
        ) from None
    return cl.CommandQueue(cl.Context(chosen[:1]))


def _preference(device: cl.Device) -> tuple[bool, bool, bool, list[int]]:
    """GPUs come first, those with their own memory before the rest. Of a CPU's drivers, an old one may not know it."""
    is_gpu = bool(device.type & cl.device_type.GPU)
    version = [] if is_gpu else [int(number) for number in re.findall(r"\d+", device.driver_version)[:2]]
    return bool(device.available and device.compiler_available), is_gpu, not device.host_unified_memory, version


def _choice(device: cl.Device) -> str:
    platform = device.platform
    return f"{cl.get_platforms().index(platform)}:{platform.get_devices().index(device)} for {describe(device)}"


def describe(device: cl.Device) -> str:
    return f'"{device.name.strip()}" ({device.platform.name.strip()})'


def target_of(device: cl.Device) -> Target:
    wide = "float64" if "cl_khr_fp64" in device.extensions.split() else "float32"
    if device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU:
        return Target(min(max(4 * device.native_vector_width_float, 16), 64), wide)
    most = min(256, device.max_work_group_size, device.max_work_item_sizes[0])
    return Target(16, wide, team=1 << (most.bit_length() - 1))
