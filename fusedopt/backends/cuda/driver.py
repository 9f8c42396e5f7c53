"""NVIDIA's driver, through ctypes. Nothing is loaded until `device` is first called."""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

OLDEST_DRIVER = 11040  # CUDA 11.4
OLDEST_CAPABILITY = 60

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_void_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
}
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_INITIALIZED = 3
CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
CUDA_ERROR_NOT_READY = 600
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_EVENT_DISABLE_TIMING = 2
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_DEVICEMAP = 1, 2

_WAY_OUT = 'In fusedopt.torch, backend="torch" steps without these kernels.'
_UPDATE = f"Install a newer NVIDIA driver. {_WAY_OUT}"
_ADVICE = (
    ([CUDA_ERROR_UNSUPPORTED_PTX_VERSION], _UPDATE),
    (range(700, 720), "Earlier work on the device may be the cause."),
    (range(900, 909), "Capture CUDA graphs on a non-blocking stream, and do no other work on the GPU meanwhile."),
)
_FORKED = (
    "CUDA was started before this process was forked, and a forked child cannot use it. "
    'Start processes with multiprocessing\'s "spawn" method, or fork before anything touches the GPU.'
)


class Driver:
    def __init__(self, library: Any) -> None:
        self.process = os.getpid()
        self._library = library
        self._functions: dict[str, Callable[..., int]] = {}
        self._devices: dict[int, Device] = {}
        if (version := self.get(c_int, "cuDriverGetVersion")) < OLDEST_DRIVER:
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise RuntimeError(f"NVIDIA's driver here is for CUDA {found}, and fusedopt needs 11.4 or later. {_UPDATE}")
        self.call("cuInit", 0)
        self.count = self.get(c_int, "cuDeviceGetCount")

    def status(self, name: str, *arguments: Any) -> int:
        if (function := self._functions.get(name)) is None:
            function = getattr(self._library, name)
            function.argtypes, function.restype = SIGNATURES[name], c_int
            self._functions[name] = function
        return function(*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.status(name, *arguments):
            raise self.error(name, status)

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """What a call stores through its first argument."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value

    def error(self, name: str, status: int) -> Exception:
        if status == CUDA_ERROR_OUT_OF_MEMORY:
            return MemoryError(f"the CUDA device has no memory left for {name}. Free other arrays on it.")
        if status == CUDA_ERROR_NOT_INITIALIZED:
            return RuntimeError(_FORKED)
        words = c_char_p()
        self.status("cuGetErrorString", status, byref(words))
        advice = next((text for codes, text in _ADVICE if status in codes), "Check that nvidia-smi shows the device.")
        advice = advice if _WAY_OUT in advice else f"{advice} {_WAY_OUT}"
        return RuntimeError(f"{name} failed with CUDA error {status}: {(words.value or b'unknown').decode()}. {advice}")

    def device(self, ordinal: int) -> "Device":
        if self.process != os.getpid():
            raise RuntimeError(_FORKED)
        return self._devices.get(ordinal) or self._devices.setdefault(ordinal, Device(self, ordinal))


class Device:
    """Call its methods inside `with device.current():`. The context is the primary one, which is torch's too."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self._handle = handle = driver.get(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        self.name = f"cuda:{ordinal} ({name.value.decode(errors='replace')})"
        major = driver.get(c_int, "cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
        minor = driver.get(c_int, "cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
        self.capability: int = 10 * major + minor
        if self.capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"{self.name} has compute capability {major}.{minor}, and fusedopt needs 6.0 or later. "
                f"Use a newer GPU, or keep the parameters on the CPU. {_WAY_OUT}"
            )
        self._context: int | None = None  # making one takes memory, so only a device that is used gets it
        self._events: dict[weakref.ref[Any], int] = {}  # their handles, by their owners
        self._dropped: list[weakref.ref[Any]] = []

    def current(self) -> "_Current":
        if self.driver.process != os.getpid():
            raise RuntimeError(_FORKED)
        self._context = self._context or self.driver.get(c_void_p, "cuDevicePrimaryCtxRetain", self._handle)
        return _Current(self.driver, self._context)

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Makes it current, for calls that touch no captured stream. A capture in progress would refuse them."""
        mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
        with self.current():
            self.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.driver.status("cuThreadExchangeStreamCaptureMode", byref(mode))

    @functools.cached_property
    def _side_stream(self) -> int:
        stream: int = self.driver.get(c_void_p, "cuStreamCreate", CU_STREAM_NON_BLOCKING)
        return stream

    def load(self, ptx: bytes, name: str) -> int:
        """A kernel's handle. Its module is never unloaded: that would wait for the device, and a graph may hold it."""
        with self.beside_captures():
            module = self.driver.get(c_void_p, "cuModuleLoadData", ptx)
            function: int = self.driver.get(c_void_p, "cuModuleGetFunction", module, name.encode())
        return function

    def launch(self, function: int, blocks: int, threads: int, stream: int, arguments: Any) -> None:
        """`arguments` is an array of pointers to their values, which the driver has copied when this returns."""
        self.driver.call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, None)

    def allocate(self, size: int, owner: object) -> int:
        """Zeros, in the order of the default stream, that are freed with `owner`. Freeing waits for the device."""
        address: int = self.driver.get(c_uint64, "cuMemAlloc_v2", size)
        weakref.finalize(owner, self.release, "cuMemFree_v2", address).atexit = False
        self.driver.call("cuMemsetD8Async", address, 0, size, 0)
        return address

    def allocate_pinned(self, size: int, used: "Event") -> "ctypes.Array[c_ubyte]":
        """Zeros in the host's memory, which kernels reach at the same address. Freeing waits for `used`."""
        flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
        address = self.driver.get(c_void_p, "cuMemHostAlloc", size, flags)
        memory = (c_ubyte * size).from_address(address)
        weakref.finalize(memory, self._free_pinned, address, used).atexit = False
        ctypes.memset(address, 0, size)
        return memory

    def _free_pinned(self, address: int, used: "Event") -> None:
        used.wait_in_finalizer()  # not for the whole context: that would end any capture, even in the relaxed mode
        self.release("cuMemFreeHost", address)

    def copy(self, result: int, source: int, size: int, stream: int) -> None:
        """Either address may be the host's. Memory of the host that is not pinned has been read when this returns."""
        self.driver.call("cuMemcpyAsync", result, source, size, stream)

    def copy_aside(self, result: int, source: int, size: int, after: "Event") -> None:
        """Wait for an event, and then for a copy, which neither waits for the users' streams nor joins their graphs."""
        with self.beside_captures():
            after.wait()
            self.copy(result, source, size, self._side_stream)
            self.wait_for(self._side_stream)

    def wait_for(self, stream: int) -> None:
        self.driver.call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.driver.call("cuStreamIsCapturing", stream, byref(status))
        return bool(status.value)

    def event_for(self, owner: object) -> int:
        """It is used again once `owner` is gone. No Python runs then, as Ctrl-C in a finalizer would be lost."""
        try:
            handle = self._events.pop(self._dropped.pop())
        except IndexError:
            handle = self.driver.get(c_void_p, "cuEventCreate", CU_EVENT_DISABLE_TIMING)
        self._events[weakref.ref(owner, self._dropped.append)] = handle
        return handle

    def release(self, name: str, *handles: int) -> None:
        """A call for a finalizer, which may run on any thread, during a capture, or in a forked child."""
        if self.driver.process == os.getpid():
            with self.beside_captures():
                self.driver.status(name, *handles)


class _Current:
    """Most often the context is current already, and then there is nothing that Ctrl-C could leave half done."""

    def __init__(self, driver: Driver, context: int | None) -> None:
        self._driver, self._context = driver, context

    def __enter__(self) -> None:
        self._before = self._driver.get(c_void_p, "cuCtxGetCurrent")
        if self._before != self._context:
            self._driver.call("cuCtxSetCurrent", self._context)

    def __exit__(self, *error: object) -> None:
        if self._before != self._context:
            self._driver.status("cuCtxSetCurrent", self._before)


class Event:
    """A place in a stream. It is made and used inside `with device.current():`."""

    def __init__(self, device: Device) -> None:
        self._device, self._driver, self._handle = device, device.driver, device.event_for(self)

    def record(self, stream: int) -> None:
        self._driver.call("cuEventRecord", self._handle, stream)

    def hold_up(self, stream: int) -> None:
        """Later work of that stream waits for it. The host does not."""
        self._driver.call("cuStreamWaitEvent", stream, self._handle, 0)

    def wait(self) -> None:
        self._driver.call("cuEventSynchronize", self._handle)

    def wait_in_finalizer(self) -> None:
        self._device.release("cuEventSynchronize", self._handle)

    def has_passed(self) -> bool:
        with self._device.beside_captures():
            return self._driver.status("cuEventQuery", self._handle) != CUDA_ERROR_NOT_READY


_loaded: Driver | None = None


def driver() -> Driver:
    global _loaded
    if _loaded is None:
        name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            raise RuntimeError(
                f"NVIDIA's driver ({name}) could not be loaded: {error}. Install it, or in a container pass the GPU "
                f"through (docker run --gpus all). No CUDA toolkit is needed. {_WAY_OUT}"
            ) from None
        _loaded = Driver(library)
    return _loaded


def device(ordinal: int) -> Device:
    return driver().device(ordinal)
