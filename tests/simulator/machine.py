"""Two devices, their memory and their streams. No work is done until something waits for it."""

import collections
import contextlib
import ctypes
import itertools
import threading

import numpy as np

from fusedopt.runtime.interrupts import uninterrupted

from .kernels import native

CAPABILITIES = (90, 75)
PINNED, HOST = -1, -2  # in place of a device, as the owner of memory
QUEUE_LENGTH = 1024  # past this the oldest work is done, as a real driver blocks

lock = threading.RLock()
freed = collections.deque(maxlen=64)  # small buffers are kept for a while, so that no other gets their address
handles = itertools.count(0x1000)


class Fault(AssertionError):
    """A real device would have failed, or might have given a wrong result."""


class Rules(threading.local):
    may_wait = True
    capture_mode = 0


rules = Rules()


def refuse_in_a_capture(what):
    """Unless the thread's mode is the relaxed one."""
    if rules.capture_mode != 2 and any(stream.graph is not None for stream in list(streams.values())):
        raise Fault(f"{what} during a capture")


@contextlib.contextmanager
def no_waiting(but_for_earlier_work=False):
    """The host may not wait for a device; or only for work that was queued before the block."""
    rules.may_wait = {stream: stream.queued for stream in streams.values()} if but_for_earlier_work else {}
    try:
        yield
    finally:
        rules.may_wait = True


class Stream:
    def __init__(self, ordinal, ptr=None, is_aside=False):
        self.is_aside = is_aside  # it waits for no other, so neither does whoever waits for it
        self.ordinal, self.ptr = ordinal, next(handles) if ptr is None else ptr
        self.work = collections.deque()
        self.queued = self.done = self.launches = 0
        self.graph = None  # that it is being captured into
        streams[ordinal, self.ptr] = self

    def enqueue(self, action):
        with uninterrupted(), lock:
            if self.graph is not None:
                self.graph.work.append(action)
                return
            self.work.append(action)
            self.queued += 1
            self.run_to(self.queued - QUEUE_LENGTH)

    def run_to(self, mark):
        with lock:
            while self.done < mark:
                self.done += 1
                self.work.popleft()()

    def synchronize(self, mark=None):
        """The host waits."""
        mark = self.queued if mark is None else mark
        refuse_in_a_capture("the host waited")
        if self.graph is not None:
            raise Fault("the host waited for a stream that is being captured")
        if rules.may_wait is not True and not self.is_aside and mark > rules.may_wait.get(self, 0):
            raise Fault("the host waited for the device")
        self.run_to(mark)

    def wait_stream(self, other):
        mark = other.queued
        self.enqueue(lambda: other.run_to(mark))

    def __enter__(self):
        current.streams = [*current.streams, self]
        return self

    def __exit__(self, *error):
        current.streams = current.streams[:-1]


class Current(threading.local):
    """As an array library sees it. The driver has its own idea of the current device."""

    ordinal = 0
    streams = ()


current = Current()
streams = {}
defaults = [Stream(ordinal, 0) for ordinal in range(len(CAPABILITIES))]


def current_stream(ordinal=None):
    ordinal = current.ordinal if ordinal is None else ordinal
    return next((stream for stream in reversed(current.streams) if stream.ordinal == ordinal), defaults[ordinal])


def finish():
    """Do all work, so that its faults show."""
    for stream in list(streams.values()):
        stream.run_to(stream.queued)


class Graph:
    """`with Graph() as graph:` captures on a new stream, as torch.cuda.graph does."""

    def __init__(self, ordinal=0):
        self.work, self.pool, self._stream = [], [], Stream(ordinal)

    def __enter__(self):
        finish()
        self._stream.__enter__().graph = self
        return self

    def __exit__(self, *error):
        self._stream.graph = None
        self._stream.__exit__()

    def replay(self):
        for action in self.work:
            current_stream(self._stream.ordinal).enqueue(action)


class Memory:
    """Bytes that hold rubbish until they are written. Like a library's, they are freed in their stream's order."""

    room = 2**36  # the largest allocation

    def __init__(self, size, stream, owner=None):
        if size > Memory.room:
            raise MemoryError(f"out of memory allocating {size} bytes")
        raw = np.full(size + 256, 0xA5, np.uint8) if size < 2**26 else np.zeros(size + 256, np.uint8)
        self.bytes = raw[-raw.ctypes.data % 256 :][: max(size, 1)]
        self.ptr, self._stream = self.bytes.ctypes.data, stream
        admit(self.ptr, max(size, 1), stream.ordinal if owner is None else owner)
        if stream.graph is not None:
            stream.graph.pool.append(self)

    def __del__(self):
        if not hasattr(self, "ptr") or native is None:
            return
        ptr, kept = self.ptr, self.bytes

        def release():
            native().expel(ptr)
            freed.extend([kept] * (kept.size < 2**16))

        self._stream.work.append(release)  # with no lock: this may run anywhere
        self._stream.queued += 1


def admit(address, size, owner):
    """Let memory of the host pose as a device's, or as pinned, until `expel`."""
    assert native().admit(address, size, owner)


def expel(address):
    native().expel(address)


def owner_of(address, size):
    owner = native().owner_of(address, size)
    if owner < HOST:
        raise Fault(f"{size} bytes at {address:#x} run past their allocation")
    return owner


def copy(result, source, size, stream):
    """As cuMemcpyAsync: ordinary memory of the host is read at once, and written after a wait."""
    owners = owner_of(result, size), owner_of(source, size)
    if HOST in owners and (stream.graph is not None or owners[0] == owners[1]):
        raise Fault("a copy of the host's ordinary memory, in a capture or with no device at either end")
    staged = ctypes.string_at(source, size) if owners[1] == HOST else source

    def move():
        if any(was != HOST and owner_of(at, size) != was for at, was in ends):
            raise Fault("memory was freed before its copy")
        ctypes.memmove(result, staged, size)

    ends = list(zip((result, source), owners, strict=True))
    stream.enqueue(move)
    if owners[0] == HOST:
        stream.synchronize()
