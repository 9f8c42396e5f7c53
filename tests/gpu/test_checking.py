"""`fo.check` on the simulated driver."""

import pytest
import simulator

import fusedopt as fo
from fusedopt.backends.cuda import driver, libraries
from fusedopt.codegen import nvptx

CUDA = {"backends": ["cuda"], "dtypes": ["float32"]}


@fo.rule
def gram(p, g, s):
    if p.shape != (7, 33):
        raise ValueError("one shape is enough")
    return p - 0.01 * g @ (g.T @ fo.sign(g))


def test_a_wrong_kernel_fails(monkeypatch):
    simulator.install()
    render = nvptx.render
    monkeypatch.setattr(nvptx, "render", lambda *given, **named: render(*given, **named).replace("fsub", "fadd"))
    assert not fo.check(fo.rules.sgd, **CUDA).ok


def test_the_drivers_own_memory_serves_unless_the_rule_needs_a_librarys_routines(monkeypatch):
    simulator.install()
    assert fo.check(gram, **CUDA).ok
    monkeypatch.setattr(libraries, "LIBRARIES", {})
    assert fo.check(fo.rules.sgd(momentum=0.9), backends="cuda", dtypes="bfloat16").ok
    with pytest.raises(RuntimeError, match="needs torch's or CuPy's routines"):
        fo.check(gram, **CUDA)


def test_without_a_gpu_it_is_skipped(monkeypatch):
    def missing():
        raise RuntimeError

    monkeypatch.setattr(driver, "driver", missing)
    report = fo.check(fo.rules.sgd, backends=["numpy", "cuda"], dtypes="float32")
    assert report.ok and "Not checked on cuda: no NVIDIA driver" in report
