"""One test body for the simulated driver and for a real GPU. `pytest -m gpu` runs only the real ones."""

import contextlib

import pytest
import simulator
import torch
from pytorch import posing
from pytorch.real_gpu import Gpus
from pytorch.twins import SHAPES, noise, params_of
from simulator import machine

real = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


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


def on(devices, shapes=SHAPES, dtype=torch.float32):
    """The values of `make_params`, on each of the devices in turn."""
    devices = [devices] if isinstance(devices, str) else devices
    values = (noise(shape, i, dtype).to(devices[i % len(devices)]) for i, shape in enumerate(shapes))
    return list(map(torch.nn.Parameter, values))


def assert_alike(ours, theirs, tolerance=2e-6):
    mine, others = ([param.detach().cpu() for param in params_of(optimizer)] for optimizer in (ours, theirs))
    torch.testing.assert_close(mine, others, rtol=tolerance, atol=tolerance)
