"""Trees move to a device and back unchanged, and the right device is chosen."""

import collections
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest

import fusedopt as fo
from fusedopt.backends.opencl import devices
from fusedopt.compiler.kernel import Target

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    "array",
    [GRID, GRID.T, GRID[::2, ::-1], GRID[:0], GRID[1, 2], np.broadcast_to(GRID, (2, 4, 6)), GRID > 5]
    + [GRID.astype(dtype) for dtype in (ml_dtypes.bfloat16, np.float16, np.float64, np.int8, np.int64, ">f4")],
)
def test_an_array_comes_back_as_it_went(array):
    back = fo.to_host(fo.to_device([GRID, array]))[1]
    assert (back.shape, back.dtype.name) == (array.shape, array.dtype.name)
    assert np.array_equal(back, array)


def test_views_of_a_device_array_can_be_read():
    placed = fo.to_device(GRID)
    for view in (lambda a: a.T, lambda a: a[1:, ::2], lambda a: a[::-1, 3], lambda a: a[2]):
        assert np.array_equal(fo.to_host(view(placed)), view(GRID))
    assert np.array_equal(fo.to_host(placed.with_queue(None)), GRID)


def test_the_structure_is_kept():
    Pair, indices = collections.namedtuple("Pair", "first second"), np.array([3, 1, 0, 0])
    placed = fo.to_device({"a": [None, Pair(GRID, None)], "b": (fo.Rows(indices, GRID + 1),)})
    assert placed["b"][0].indices is indices
    assert isinstance(placed["b"][0].values, cl.array.Array)
    back = fo.to_host(placed)
    assert back["a"][0] is back["a"][1].second is None
    assert np.array_equal(back["a"][1].first, GRID)
    assert np.array_equal(back["b"][0].values, GRID + 1)


def test_host_values_pass_through_to_host():
    array, number = fo.to_host([GRID, 3])
    assert array is GRID
    assert number == 3


def test_arrays_are_packed_by_dtype_with_little_waste():
    a, b, c = fo.to_device([np.ones(1001, np.float32), np.ones(5, np.float64), np.ones(1001, np.float32)])
    assert a.base_data == c.base_data != b.base_data
    assert a.base_data.size < 1.01 * (a.nbytes + c.nbytes)


def test_a_device_array_moves_to_another_context():
    queue = cl.CommandQueue(cl.Context([devices.default_queue().device]))
    moved = fo.to_device(fo.to_device(GRID), queue)
    assert moved.context == queue.context
    assert np.array_equal(moved.get(), GRID)


def test_what_cannot_be_moved_is_named():
    with pytest.raises(TypeError, match=r'"layer\.name" is a str'):
        fo.to_device({"layer": {"weight": GRID, "name": "first"}})
    with pytest.raises(TypeError, match='"0" is a masked array'):
        fo.to_device(np.ma.masked_less(GRID, 1))
    with pytest.raises(TypeError, match="CommandQueue"):
        fo.to_device(GRID, devices.default_queue().context)


def test_the_default_queue_is_reused():
    assert fo.to_device(GRID).queue is fo.to_device(GRID).queue


def test_pyopencl_ctx_is_honoured(monkeypatch):
    for number, platform in enumerate(cl.get_platforms()):  # nothing is built, as an old PoCL may not know this CPU
        for place, expected in enumerate(platform.get_devices()):
            monkeypatch.setenv("PYOPENCL_CTX", f"{number}:{place}")
            assert devices.default_queue().device == expected
    monkeypatch.setenv("PYOPENCL_CTX", "portable:0")
    assert devices.default_queue().device.platform.name == "Portable Computing Language"
    monkeypatch.setenv("PYOPENCL_CTX", "abacus")
    with pytest.raises(ValueError, match=r"PYOPENCL_CTX='abacus'.* 0:0 for .*Portable Computing Language"):
        fo.to_device(GRID)


def device(type, unified=False, items=1024, extensions="cl_khr_fp64", version="1.0", compiles=True):
    limits = {"max_work_group_size": items, "max_work_item_sizes": [items] * 3, "native_vector_width_float": 8}
    driver = {"driver_version": version, "available": True, "compiler_available": compiles}
    return SimpleNamespace(type=type, host_unified_memory=unified, extensions=extensions, **limits, **driver)


def test_a_gpu_with_its_own_memory_is_preferred_and_else_the_cpus_newest_driver(monkeypatch):
    found = [device(cl.device_type.GPU, compiles=False)]
    found += [device(cl.device_type.CPU, True, version=version) for version in ("3.0-rc2", "3.1+debian", "10.0")]
    found += [device(cl.device_type.GPU, True, version="99.0"), device(cl.device_type.GPU)]
    monkeypatch.setattr(devices, "all_devices", lambda: found)
    monkeypatch.setattr(cl, "Context", list)
    monkeypatch.setattr(cl, "CommandQueue", tuple)
    for best in reversed(found.copy()):
        assert devices._queue_for.__wrapped__("") == (best,)
        found.pop()


def test_kernels_are_shaped_for_the_device():
    assert devices.target_of(device(cl.device_type.CPU)) == Target(32, "float64", 1)
    assert devices.target_of(device(cl.device_type.GPU)) == Target(16, "float64", 256)
    assert devices.target_of(device(cl.device_type.GPU, items=192, extensions="")) == Target(16, "float32", 128)
