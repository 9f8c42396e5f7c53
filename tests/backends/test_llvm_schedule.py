"""In a long loop, what follows a root runs a turn late. No result may show it."""

import llvmlite.binding
import numpy as np
import pytest
from ml_dtypes import bfloat16

import fusedopt as fo

pytestmark = pytest.mark.skipif(not llvmlite.binding.get_host_cpu_features().get("avx2"), reason="needs AVX2")


@fo.rule
def lagging(p, g, s, *, rates=1.0):
    """After the root it uses a condition, and the old value of a slot that it has overwritten by then."""
    last, s.last = s.last, g
    s.v = 0.5 * s.v + g**2
    return p - rates * fo.where(g > 0, g, last) / (fo.sqrt(s.v) + 1e-3)


def test_the_bits_are_those_of_the_interpreter_for_any_number_of_turns(monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", "avx2")
    rng, results = np.random.default_rng(0), []
    shapes = [(1,), (31,), (32,), (64,), (65,), (129,), (16384 + 64,), (3, 288)]
    grads = [[rng.normal(size=shape).astype(bfloat16) for shape in shapes] for _ in range(3)]
    rates = [rng.random((3, 1) if len(shape) == 2 else 1, "f") for shape in shapes]
    for backend in ("numpy", "llvm"):
        params = [np.ones(shape, bfloat16) for shape in shapes]
        opt = fo.Optimizer(params, lagging(rates=rates), backend=backend, state_dtype={"*/v": "bfloat16"})
        for own in grads:
            opt.step(own)
        results.append(([p.view(np.uint16) for p in params], opt.state_dict()["state"]))
    assert all("@late" in str(kernel.source) for kernel in opt.kernels())
    np.testing.assert_equal(*results)
