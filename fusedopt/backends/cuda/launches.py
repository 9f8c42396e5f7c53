"""Compiles kernels through the cache, launches them, and sends them the host's words."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import cache
from ...codegen.nvptx import ENTRY
from ...codegen.render import template
from ..llvm.nvptx import cache_key, ptx
from ..protocol import Mailbox, View
from .driver import Device
from .queue import Queue

MOST_BLOCKS = 2**31 - 1
PUT_WORDS = 500  # a launch takes 4,096 bytes of arguments on every device
MOST_PUTS = 256  # a driver queues about a thousand launches before it blocks


def function_for(device: Device, source: str, counted: bool = True) -> int:
    """The kernel that some IR defines. We keep its PTX, and the driver keeps its own cache of what it makes of that."""
    key, load = cache_key(source, device.capability), functools.partial(device.load, name=ENTRY)
    return cache.compiled(key, lambda: ptx(source, device.capability).encode(), load, counted=counted, scope=device)


@functools.cache
def utility(device: Device, name: str, **variables: Any) -> int:
    """One of the kernels in templates/cuda that no rule goes into."""
    return function_for(device, template(f"cuda/{name}.ll.j2").render(entry=ENTRY, **variables), counted=False)


class Arguments:
    """Of a kernel that takes 64-bit words. The last may stand for an array of them."""

    def __init__(self, words: Sequence[int], room: int = 0) -> None:
        self.words = (ctypes.c_int64 * (len(words) + room))(*words)
        first = ctypes.addressof(self.words)
        self.pointers = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))


Ready = tuple[int, int, int, Arguments]  # a function, its numbers of blocks and of threads, and its arguments


class DeviceMailbox(Mailbox):
    """Its words travel as the arguments of a kernel, which the driver copies at once.

    So no buffer waits to be read however far ahead the host is, and a captured graph holds the words that it was sent.
    """

    def __init__(self, words: int, view: View, queue: Queue) -> None:
        super().__init__(np.zeros(words, np.int64), view)
        self._queue, self._put = queue, utility(queue.device, "put", most=PUT_WORDS)
        self._arguments = Arguments([0, 0, 0], PUT_WORDS - 1)
        self._payload = ctypes.addressof(self._arguments.words) + 16
        self._starts = range(0, 8 * words, 8 * PUT_WORDS)
        self._sent: dict[int, bytes] = {}

    def forget(self) -> None:
        self._sent = {}

    def send(self) -> None:
        queue, text, sent = self._queue, self.words.tobytes(), self._sent
        with queue.turn() as turn:
            pieces = {start: text[start : start + 8 * PUT_WORDS] for start in self._starts}
            new = [start for start, piece in pieces.items() if turn.is_captured or sent.get(start) != piece]
            self._sent = {}  # unknown, should this be cut short
            if len(new) > MOST_PUTS and not turn.is_captured:
                queue.device.copy(self.view.address, self.words.ctypes.data, len(text), turn.stream)
                new = []
            for start in new:
                piece = pieces[start]
                self._arguments.words[:2] = [self.view.address + start, len(piece) // 8]
                ctypes.memmove(self._payload, piece, len(piece))
                queue.device.launch(self._put, 1, len(piece) // 8, turn.stream, self._arguments.pointers)
            self._sent = pieces
