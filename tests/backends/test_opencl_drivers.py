"""What differs between drivers: their binaries, and contexts of several devices."""

import os
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pytest

import fusedopt as fo
from fusedopt import cache
from fusedopt.backends.opencl import devices

TWO_DEVICES = """
import numpy as np
import pyopencl as cl
import fusedopt as fo
from fusedopt.backends.opencl.devices import default_queue

first, second = default_queue().device.platform.get_devices()
for _ in ("built", "from the disk"):
    context = cl.Context([first, second])
    for own, other in [(second, first), (first, second)]:
        p = fo.to_device(np.ones(5, np.float32), cl.CommandQueue(context, own))
        g = fo.to_device(np.ones(5, np.float32), cl.CommandQueue(context, other))
        fo.Optimizer(p, fo.rules.sgd(lr=0.25)).step(g)
        assert (p.get() == 0.75).all()
    print(fo.cache_info().compiles)
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE_DIR", str(tmp_path))


def compiles_in_a_new_context():
    before = fo.cache_info().compiles
    queue = cl.CommandQueue(cl.Context([devices.default_queue().device]))
    p, g = fo.to_device([np.ones(5, np.float32)] * 2, queue)
    fo.Optimizer(p, fo.rules.sgd(lr=0.25)).step(g)
    assert (p.get() == 0.75).all()
    return fo.cache_info().compiles - before


def test_either_device_of_a_context_steps():
    two = os.environ | {"POCL_DEVICES": "pthread pthread"}
    ran = subprocess.run([sys.executable, "-c", TWO_DEVICES], env=two, capture_output=True, text=True, timeout=300)
    assert ran.stdout.split() == ["1", "1"], ran.stderr


def test_a_cached_binary_that_the_driver_refuses_is_a_miss_and_is_replaced(tmp_path):
    assert compiles_in_a_new_context() == 1
    for entry in tmp_path.iterdir():
        cache._write(entry.name, b"the binary of another driver" * 9)
    assert [compiles_in_a_new_context(), compiles_in_a_new_context()] == [1, 0]


def test_a_driver_may_refuse_even_its_own_binaries(monkeypatch):
    monkeypatch.setattr(cl.Program, "binaries", [b"not what it loads" * 9], raising=False)
    assert [compiles_in_a_new_context(), compiles_in_a_new_context()] == [1, 1]
