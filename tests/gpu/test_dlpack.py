"""Arrays of libraries that fusedopt knows only through DLPack, on the CPU and on the simulated driver."""

import gc

import numpy as np
import pytest
import simulator
from runtime.common import momentum, ones
from simulator import cupy

import fusedopt as fo
from fusedopt.backends import dlpack


class Foreign:
    def __init__(self, array, place=None):
        self._array, self._place = array, place or array.__dlpack_device__()

    def __dlpack_device__(self):
        return self._place

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Foreign, Old])
@pytest.mark.parametrize("backend", ["llvm", "cuda"], indirect=True)
def test_a_strided_array_is_stepped_in_place(backend, kind):
    weights, grads = backend.put(ones(6)), backend.put(np.arange(3, dtype=np.float32))
    opt = fo.Optimizer(kind(weights[::2]), momentum)
    opt.step(kind(grads))
    assert backend.get(weights).tolist() == [1, 1, 0.5, 1, 0, 1]
    assert backend.get(opt.state["0"]["m"]).tolist() == [0, 1, 2]


def test_another_librarys_stream_is_waited_for_and_sees_the_step():
    simulator.install()
    with simulator.Stream(0):
        weights = cupy.asarray(ones(3))
        opt = fo.Optimizer(Foreign(weights), momentum)
        opt.step(Foreign(cupy.asarray(ones(3))))
        assert weights.get().tolist() == [0.5] * 3


def test_state_in_the_drivers_memory_is_shared_and_outlives_its_optimizer():
    simulator.install()
    opt = fo.Optimizer(Foreign(cupy.asarray(ones(3))), momentum)
    opt.step(cupy.asarray(3 * ones(3)))
    state = Foreign(opt.state["0"]["m"])
    del opt
    gc.collect()
    assert dlpack.place_of(state) == ("cuda", 0)
    assert fo.to_host(state).tolist() == [3] * 3


def test_a_matrix_rule_needs_a_library_with_routines():
    simulator.install()
    weights = cupy.asarray(ones(3, 3))
    with pytest.raises(TypeError, match="needs torch's or CuPy's routines"):
        fo.Optimizer(Foreign(weights), fo.rules.muon).step(cupy.asarray(ones(3, 3)))
    assert (weights.get() == 1).all()


def test_jax_gives_gradients_but_no_parameters():
    import jax.numpy as jnp

    weights, frozen = ones(3), jnp.ones(3)
    fo.Optimizer(weights, momentum).step(frozen)
    assert weights.tolist() == [0.5] * 3
    with pytest.raises(TypeError, match="is a JAX array, which is immutable"):
        fo.Optimizer(frozen, momentum)
    with pytest.raises(ValueError, match="read-only"):
        fo.Optimizer(weights, momentum, zero_grads=True).step(frozen)
    assert frozen.tolist() == [1] * 3


@pytest.mark.parametrize(("code", "name"), [(8, "mps"), (10, "rocm")])
def test_other_makers_devices_are_refused(code, name):
    with pytest.raises(ValueError, match=f'"0" is on a {name} device, but .* only on the CPU or a CUDA GPU. Move it'):
        fo.Optimizer(Foreign(ones(3), (code, 0)), momentum)
