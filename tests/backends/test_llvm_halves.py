"""With AVX2, a kernel that touches blocks keeps its lanes in an order of its own. No result may show it."""

import llvmlite.binding
import numpy as np
import pytest
from ml_dtypes import bfloat16

import fusedopt as fo

pytestmark = pytest.mark.skipif(not llvmlite.binding.get_host_cpu_features().get("avx2"), reason="needs AVX2")


@fo.rule
def mixed(p, g, s, *, mask=True, weight=1.0, limit=1.0):
    """Has inputs of each width, conditions on them, noise, and values for each row and column."""
    s.m = fo.where(mask & (g < limit), 0.5 * s.m + g * weight, fo.uniform())
    s.v = s.v + g**2
    s.report("first", fo.where(weight > 2, s.m, 0.0))
    return p - s.m / (fo.sqrt(s.v) + fo.amax(abs(g), per="row") + fo.amax(abs(g), per="column"))


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rounding"), [(np.float16, "int8", "kahan"), (bfloat16, "int4", "residual")]
)
def test_the_bits_are_those_of_the_interpreter(monkeypatch, dtype, state_dtype, rounding):
    monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", "avx2,f16c")
    rng, shape, results = np.random.default_rng(0), (13, 336), []
    rule = mixed(mask={"w": rng.random(shape) < 0.8}, weight={"w": rng.integers(-3, 5, shape, np.int16)})
    grads = (rng.normal(size=(2, *shape)) * 10 ** rng.uniform(-3, 1, shape)).astype(dtype)
    for backend in ("numpy", "llvm"):
        params = {"w": np.ones(shape, dtype)}
        opt = fo.Optimizer(params, rule, backend=backend, state_dtype=state_dtype, rounding=rounding)
        reports = [opt.step({"w": grad})["first"] for grad in grads]
        results.append((params["w"].tobytes(), {k: np.array(v).tobytes() for k, v in opt.state["w"].items()}, reports))
    assert any("<64 x i16>" in str(kernel.source) for kernel in opt.kernels())
    assert results[1] == (*results[0][:2], pytest.approx(results[0][2], rel=1e-12))
