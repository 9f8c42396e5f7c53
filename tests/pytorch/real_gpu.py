"""What a test does with a real GPU. tools/test-gpu.sh uses this too, so it needs no test package."""

import contextlib
import threading

import torch

BUSY_CYCLES = 500_000_000  # about a quarter of a second


class Gpus:
    def at_most(self, devices):
        """The first GPU stands in for a second that is not there."""
        return [name if self.count > 1 else name.replace("cuda:1", "cuda:0") for name in devices]


class Real(Gpus):
    Thread = threading.Thread

    @property
    def count(self):
        return torch.cuda.device_count()

    def synchronize(self):
        for ordinal in range(min(self.count, 2)):
            torch.cuda.synchronize(ordinal)

    @contextlib.contextmanager
    def without_waiting(self, holds=True):
        self.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)
        (slept := torch.cuda.Event()).record()
        yield
        assert not (holds and slept.query()), "the host waited for the device"

    @contextlib.contextmanager
    def side_stream(self):
        self.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            yield
        self.synchronize()

    def captured(self, action):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            action()
        return graph.replay
