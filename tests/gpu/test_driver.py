"""Devices, streams and threads, and what a user is told when the driver or the device cannot be used."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulator
from gpu.common import Pair
from runtime.common import momentum, ones
from simulator import cupy, libcuda, machine

import fusedopt as fo
from fusedopt import cache
from fusedopt.backends.cuda import driver, launches, libraries
from fusedopt.backends.cuda.queue import Queue


@pytest.fixture(autouse=True)
def _simulated():
    simulator.install()


def test_importing_and_stepping_on_the_cpu_touch_no_driver():
    program = """
import sys
sys.addaudithook(lambda event, given: event == "ctypes.dlopen" and "cuda" in str(given) and sys.exit(str(given)))
import numpy as np, fusedopt as fo
fo.Optimizer(np.ones(1), fo.rules.sgd, backend="numpy").step(np.ones(1))
assert not [name for name in sys.modules if name.startswith("fusedopt.backends.cuda")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_step_follows_the_last_whatever_its_stream_and_thread():
    pair = Pair(momentum)
    with simulator.Stream(0):
        pair.both(0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pair.both, 1).result()
    with simulator.Stream(0):
        pair.both(2)
        pair.assert_same()


def test_one_handle_for_each_threads_own_stream_does_not_pass_for_one_stream(monkeypatch):
    monkeypatch.setattr(cupy.Library, "stream", lambda _: libcuda.PER_THREAD)
    monkeypatch.setattr(cupy.Library, "allocate", libraries.DriverLibrary.allocate)
    pair = Pair(fo.rules.sgd(lr=1))
    grads = pair.put(pair.grads(0))
    pair.step(grads)
    machine.finish()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pair.step, grads).result()
    for _ in range(2):
        pair.host.step(pair.grads(0))
    backend = pair.opt._runtime.backend
    np.testing.assert_equal(backend.fetch(pair.params["a"]), pair.expected["a"])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_what_is_collected_during_a_capture_waits_for_its_work_and_leaves_the_capture_alone():
    device = driver.device(0)
    queue = Queue(device, libraries.DriverLibrary(0))
    with queue.turn() as turn:
        pinned, (owner, address) = device.allocate_pinned(8, queue.done), queue.library.allocate(8)
        device.copy(ctypes.addressof(pinned), address, 8, turn.stream)
    queue.keep([])
    stream = simulator.Stream(0)
    stream.graph = simulator.Graph()
    try:
        del pinned
        machine.finish()
        del queue, turn, owner
    finally:
        stream.graph = None


def test_a_device_that_is_not_current_is_stepped_and_the_context_is_put_back():
    with cupy.Device(1):
        weights, grads = cupy.asarray(ones(3)), cupy.asarray(ones(3))
    opt, before = fo.Optimizer(weights, momentum), (libcuda.thread.context, machine.defaults[0].launches)
    opt.step(grads)
    assert (libcuda.thread.context, machine.defaults[0].launches) == before
    assert opt.state["0"]["m"].device.id == 1
    assert ".target sm_75" in opt.kernels()[0].assembly
    for grads, place in ((cupy.asarray(ones(3)), "cuda:0"), (ones(3), "the CPU")):
        with pytest.raises(TypeError, match=f"is on {place}, but the optimizer runs on cuda:1"):
            opt.step(grads)
    assert weights.get().tolist() == [0.5] * 3


def test_the_host_runs_far_ahead_with_new_gradients_and_a_pass_is_one_launch():
    pair, stream = Pair(momentum, {str(i): (i,) for i in range(2, 40)}), machine.current_stream()
    pair.both(0)
    for step in range(5):
        grads, before = pair.put(pair.grads(step)), stream.launches
        with simulator.no_waiting():
            pair.step(grads)
        assert stream.launches - before == 2, "one sends the table"
        pair.host.step(pair.grads(step))
    pair.assert_same()


def test_an_array_like_the_last_is_not_described_again_and_any_other_is(monkeypatch):
    weights = cupy.asarray(ones(2, 2))
    opt, values = fo.Optimizer(weights, fo.rules.sgd(lr=1)), np.float32([[1, 2], [3, 4]])
    opt.step(cupy.asarray(values))
    with monkeypatch.context() as patch:
        patch.setattr(cupy.Library, "view", None)
        opt.step(cupy.asarray(-values))
    with cupy.Device(1):
        elsewhere = cupy.asarray(values)
    odd = cupy.zeros(17, "uint8").cut(lambda host: host[1:].view(np.float32).reshape(2, 2))
    for bad, words in [(elsewhere, "cuda:1"), (odd, "cannot read"), (cupy.asarray(values[:1]), "shape")]:
        with pytest.raises((TypeError, ValueError), match=words):
            opt.step(bad)
        opt.step(cupy.asarray(0 * values))
    opt.step(cupy.asarray(values).cut(np.transpose))
    opt.step(cupy.asarray(values.astype(np.float16)))
    np.testing.assert_equal(weights.get(), 1 - values.T - values)


def test_ptx_is_kept_on_disk(monkeypatch, tmp_path):
    @fo.rule
    def unseen(p, g, s):
        return p - 0.8125 * g

    monkeypatch.setenv("FUSEDOPT_CACHE_DIR", str(tmp_path))
    Pair(momentum).both(0)
    for _ in range(2):
        pair = Pair(unseen)
        pair.both(0)
        pair.assert_same()
        monkeypatch.setattr(cache, "_memory", type(cache._memory)())
        monkeypatch.setattr(launches, "ptx", None)


class TestTrouble:
    def test_no_driver(self, monkeypatch):
        def missing(name):
            raise OSError("no such file")

        simulator.uninstall()
        monkeypatch.setattr(ctypes, "CDLL", missing)
        with pytest.raises(
            RuntimeError, match=r"NVIDIA's driver \(.*cuda.*\) could not be loaded: no such file. Install"
        ):
            fo.Optimizer(cupy.asarray(ones(3)), momentum)

    def test_an_old_driver_or_device(self, monkeypatch):
        with pytest.raises(RuntimeError, match=r"is for CUDA 10\.2, and fusedopt needs 11\.4 or later\. Install"):
            driver.Driver(libcuda.Library(10020))
        monkeypatch.setattr(libcuda, "CAPABILITIES", (52, 52))
        monkeypatch.setattr(driver, "_loaded", driver.Driver(libcuda.Library()))
        with pytest.raises(RuntimeError, match=r"cuda:0 .* has compute capability 5\.2.* Use a newer GPU"):
            fo.Optimizer(cupy.asarray(ones(3)), momentum)

    def test_ptx_that_the_driver_does_not_know(self):
        @fo.rule
        def newer(p, g, s):
            s.m += 0.4375 * g
            return p - s.m

        pair = Pair(newer)
        simulator.library.failures["cuModuleLoadData"] = driver.CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        with pytest.raises(RuntimeError, match="Install a newer NVIDIA driver"):
            pair.both(0)
        simulator.library.failures.clear()
        self.assert_goes_on(pair)

    @pytest.mark.parametrize("room", [1000, 10_000])
    def test_no_memory_left(self, monkeypatch, room):
        pair = Pair(momentum, {"a": (3000,), "b": (9,)}, skip_nonfinite=True)
        grads = pair.put(pair.grads(0))
        with monkeypatch.context() as patch:
            patch.setattr(machine.Memory, "room", room)
            with pytest.raises(MemoryError, match=r'no room on cuda:0 .* state of "a".* Nothing was updated'):
                pair.step(grads)
        self.assert_goes_on(pair)

    def test_a_fork_after_cuda_has_started(self, monkeypatch):
        pair = Pair(momentum)
        pair.both(0)
        with monkeypatch.context() as patch:
            patch.setattr(driver.driver(), "process", -1)
            for action in (lambda: pair.both(1), lambda: Pair(momentum)):
                with pytest.raises(RuntimeError, match=r'before this process was forked.*"spawn"'):
                    action()
        self.assert_goes_on(pair)

    def test_a_fork_after_another_library_has_started_it(self):
        library = libcuda.Library()
        library.failures["cuInit"] = driver.CUDA_ERROR_NOT_INITIALIZED
        with pytest.raises(RuntimeError, match="before this process was forked"):
            driver.Driver(library)

    @staticmethod
    def assert_goes_on(pair):
        pair.assert_same()
        pair.both(1)
        pair.assert_same()
