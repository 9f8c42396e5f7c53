"""Stands in for libcuda.so.1. Where the real one would fail, or might give a wrong result, this raises `Fault`."""

import ctypes
import threading

from fusedopt.runtime.interrupts import uninterrupted

from . import machine
from .kernels import Kernel
from .machine import CAPABILITIES, Fault

NOT_READY = 600
MOST_THREADS = 1024
PER_THREAD = 2  # the handle of each thread's own default stream


class Thread(threading.local):
    context = None  # a new thread has none

    def __init__(self):
        self.streams = {}


thread = Thread()


class Function:
    """Takes only what ctypes would pass on, given its `argtypes`."""

    def __init__(self, library, name):
        self._library, self._name, self._method = library, name, getattr(library, f"_{name}")

    def __call__(self, *arguments):
        for kind, argument in zip(self.argtypes, arguments, strict=True):
            kind.from_param(argument)
        if self._name in self._library.failures:
            return self._library.failures[self._name]
        with uninterrupted():  # as a call into C is
            return self._method(*(getattr(argument, "_obj", argument) for argument in arguments)) or 0


class Library:
    def __init__(self, version=13000):
        self.version = version
        self.failures = {}  # the status that each of these calls returns
        self.contexts = set()  # the devices that have one
        self.kernels = {}  # by handle, each with its device
        self._events, self._memory = {}, {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        return Function(self, name)

    def _device(self):
        if not thread.context:
            raise Fault("no context is current")
        return thread.context - 100

    def _stream(self, handle):
        if handle == PER_THREAD:
            return thread.streams.get(self._device()) or thread.streams.setdefault(
                self._device(), machine.Stream(self._device())
            )
        if (stream := machine.streams.get((self._device(), handle))) is None:
            raise Fault("the stream belongs to another context")
        return stream

    def _cuDriverGetVersion(self, version):
        version.value = self.version

    def _cuInit(self, flags):
        return flags

    def _cuGetErrorString(self, status, words):
        words.value = b"simulated failure"

    def _cuDeviceGetCount(self, count):
        count.value = len(CAPABILITIES)

    def _cuDeviceGet(self, device, ordinal):
        device.value = 7 + ordinal  # a handle need not be the ordinal
        return 101 * (ordinal >= len(CAPABILITIES))

    def _cuDeviceGetName(self, name, length, device):
        name.value = b"simulated"

    def _cuDeviceGetAttribute(self, value, attribute, device):
        value.value = divmod(CAPABILITIES[device - 7], 10)[(75, 76).index(attribute)]

    def _cuDevicePrimaryCtxRetain(self, context, device):
        self.contexts.add(device - 7)
        context.value = 100 + device - 7

    def _cuCtxSetCurrent(self, context):
        thread.context = context

    def _cuCtxGetCurrent(self, context):
        context.value = thread.context

    def _cuModuleLoadData(self, module, ptx):
        kernel = Kernel(ptx.decode("ascii"))
        if kernel.program.target > CAPABILITIES[self._device()]:
            raise Fault("the device cannot run this PTX")
        machine.refuse_in_a_capture("a module was loaded")
        module.value = next(machine.handles)
        self.kernels[module.value] = self._device(), kernel

    def _cuModuleGetFunction(self, function, module, name):
        function.value = module
        return 500 * (name.decode() != self.kernels[module][1].program.name)

    def _cuLaunchKernel(self, function, blocks, *rest):
        *sizes, handle, pointers, extra = rest
        (ordinal, kernel), stream, threads = self.kernels[function], self._stream(handle), sizes.pop(2)
        if ordinal != stream.ordinal:
            raise Fault("the kernel was loaded in another context")
        if not (0 < blocks < 2**31 and 0 < threads <= MOST_THREADS) or sizes != [1, 1, 1, 1, 0] or extra:
            raise Fault(f"a launch of {blocks} blocks of {threads} threads")
        if sum(kernel.program.sizes) > 4096:
            raise Fault("the arguments are too large")
        arguments = b"".join(ctypes.string_at(*pair) for pair in zip(pointers, kernel.program.sizes, strict=True))

        def run():
            if fault := kernel.run(arguments, blocks, threads, ordinal):
                raise Fault(fault)

        stream.launches += 1
        stream.enqueue(run)

    def _cuMemAlloc_v2(self, address, size):
        if not 0 < size <= machine.Memory.room:
            return 2 if size else 1
        machine.refuse_in_a_capture("memory was allocated")
        memory = machine.Memory(size, self._stream(0))
        address.value, self._memory[memory.ptr] = memory.ptr, memory

    def _cuMemFree_v2(self, address):
        self._device()
        machine.refuse_in_a_capture("memory was freed")
        del self._memory[address]

    def _cuMemHostAlloc(self, address, size, flags):
        if not 0 < size <= machine.Memory.room or flags > 7:
            return 2 if size else 1
        self._device()
        machine.refuse_in_a_capture("memory was pinned")
        memory = ctypes.create_string_buffer(b"\xa5" * (size + 256))
        address.value = ctypes.addressof(memory) + -ctypes.addressof(memory) % 256
        self._memory[address.value] = memory
        machine.admit(address.value, size, machine.PINNED)

    def _cuMemFreeHost(self, address):
        self._device()
        machine.refuse_in_a_capture("memory was freed")
        machine.expel(address)
        del self._memory[address]

    def _cuMemsetD8Async(self, address, byte, size, stream):
        if machine.owner_of(address, size) != self._device():
            raise Fault("the memory is not this device's")
        self._stream(stream).enqueue(lambda: ctypes.memset(address, byte, size))

    def _cuMemcpyAsync(self, result, source, size, stream):
        machine.copy(result, source, size, self._stream(stream))

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        mode.value, machine.rules.capture_mode = machine.rules.capture_mode, mode.value

    def _cuStreamCreate(self, handle, flags):
        handle.value = machine.Stream(self._device(), is_aside=flags == 1).ptr

    def _cuStreamSynchronize(self, stream):
        self._stream(stream).synchronize()

    def _cuStreamIsCapturing(self, stream, status):
        status.value = self._stream(stream).graph is not None

    def _cuEventCreate(self, event, flags):
        event.value = next(machine.handles)
        self._events[event.value] = self._stream(0), 0

    def _cuEventRecord(self, event, handle):
        stream = self._stream(handle)
        if stream.ordinal != self._events[event][0].ordinal or stream.graph is not None:
            raise Fault("the event is of another context, or recorded in a capture")
        self._events[event] = stream, stream.queued

    def _cuStreamWaitEvent(self, handle, event, flags):
        (other, mark), stream = self._events[event], self._stream(handle)
        if stream.graph is not None:
            raise Fault("a capture cannot depend on work outside it")
        stream.is_aside = False
        stream.enqueue(lambda: other.run_to(mark))

    def _cuEventQuery(self, event):
        machine.refuse_in_a_capture("an event was queried")
        stream, mark = self._events[event]
        return NOT_READY * (stream.done < mark)

    def _cuEventSynchronize(self, event):
        stream, mark = self._events[event]
        stream.synchronize(mark)
