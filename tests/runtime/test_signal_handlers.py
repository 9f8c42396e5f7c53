"""The host program's signal handlers are left as they were, in Python and below it."""

import asyncio
import contextlib
import ctypes
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusedopt.runtime.interrupts import uninterrupted

posix = pytest.mark.skipif(sys.platform == "win32", reason="has few signals")

HOST = """
import ctypes, faulthandler, signal, sys
import numpy as np

libc, seen = ctypes.CDLL(None), []

def actions():
    found = {number: (ctypes.c_uint32 * 64)() for number in set(signal.Signals) - {signal.SIGFPE}}
    for number, action in found.items():
        libc.sigaction(int(number), None, action)
    flags = 3 if sys.platform == "darwin" else 34
    restorer = 0x4000000  # a flag that the C library adds
    return {n.name: (a[:3], a[flags] & ~restorer, signal.getsignal(n)) for n, a in found.items()}

for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
    signal.signal(number, lambda *_: seen.append("Python"))
faulthandler.register(signal.SIGUSR1, chain=True)
signal.siginterrupt(signal.SIGTERM, False)
in_c = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: seen.append("C"))
libc.signal(int(signal.SIGUSR2), in_c)
before = actions()

import fusedopt as fo

p, g = (fo.to_device if sys.argv[1] == "opencl" else list)([np.ones(5, np.float32), np.ones(5, np.float32)])
opt = fo.Optimizer(p, fo.rules.sgd(), backend=sys.argv[1])
opt.step(g)
opt.load_state_dict(opt.state_dict())
with opt.evaluating():
    pass
assert not [name for name, action in actions().items() if action != before[name]], (before, actions())
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
    signal.raise_signal(number)
print(*seen)
"""


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@posix
@pytest.mark.parametrize("name", ["llvm", "opencl"])
def test_every_handler_and_flag_is_as_it_was_and_faulthandler_still_dumps(name):
    ran = subprocess.run([sys.executable, "-c", HOST, name], capture_output=True, text=True, timeout=300)
    assert ran.stdout == "Python C Python\n", ran.stderr
    assert "most recent call first" in ran.stderr


def test_a_handler_in_c_is_not_held_or_lost():
    libc, seen = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None), []

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def in_c(number):
        seen.append("C")
        libc.signal(number, in_c)  # Windows forgets a handler that it has called

    with handling(signal.SIGTERM, lambda *_: seen.append("Python")):
        libc.signal(int(signal.SIGTERM), in_c)
        with uninterrupted():
            signal.raise_signal(signal.SIGTERM)
            assert seen == ["C"]
        signal.raise_signal(signal.SIGTERM)
    assert seen == ["C", "C"]


def test_the_outermost_block_delivers_every_signal_though_one_raises():
    seen = []
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGTERM, lambda number, _: seen.append(number)),
        pytest.raises(KeyboardInterrupt),
        uninterrupted(),
    ):
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
        seen.append("the end")
    assert seen == ["the end", signal.SIGTERM]


def test_a_block_in_another_thread_holds_nothing():
    def handler_within():
        with uninterrupted():
            return signal.getsignal(signal.SIGINT)

    with handling(signal.SIGINT, signal.default_int_handler), ThreadPoolExecutor(1) as other:
        assert other.submit(handler_within).result() is signal.default_int_handler


@posix
def test_asyncio_gets_its_signal_once():
    async def main():
        seen = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, seen.put_nowait, "notice")
        with uninterrupted():
            signal.raise_signal(signal.SIGUSR1)
        first = await asyncio.wait_for(seen.get(), 60)
        await asyncio.sleep(0.01)
        return first, seen.qsize()

    assert asyncio.run(main()) == ("notice", 0)
