"""One test body for the simulated driver and for a real GPU. `pytest -m gpu` runs only the real ones."""

import contextlib
import threading

import pytest
import simulator
import torch
from pytorch import posing
from pytorch.twins import SHAPES, noise, params_of
from simulator import machine

BUSY_CYCLES = 500_000_000  # about a quarter of a second
real = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


class Gpus:
    def at_most(self, devices):
        """The first GPU stands in for a second that is not there."""
        return [name if self.count > 1 else name.replace("cuda:1", "cuda:0") for name in devices]


class Simulated(Gpus):
    count, Thread = 2, posing.Thread
    synchronize = staticmethod(machine.finish)

    def without_waiting(self, holds=True):
        machine.finish()
        return simulator.no_waiting(but_for_earlier_work=True) if holds else contextlib.nullcontext()

    def side_stream(self):
        """Its work is done late."""
        return simulator.Stream(0)

    def captured(self, action):
        with simulator.Graph() as graph:
            action()
        return graph.replay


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


def on(devices, shapes=SHAPES, dtype=torch.float32):
    """The values of `make_params`, on each of the devices in turn."""
    devices = [devices] if isinstance(devices, str) else devices
    values = (noise(shape, i, dtype).to(devices[i % len(devices)]) for i, shape in enumerate(shapes))
    return list(map(torch.nn.Parameter, values))


def assert_alike(ours, theirs, tolerance=2e-6):
    mine, others = ([param.detach().cpu() for param in params_of(optimizer)] for optimizer in (ours, theirs))
    torch.testing.assert_close(mine, others, rtol=tolerance, atol=tolerance)
