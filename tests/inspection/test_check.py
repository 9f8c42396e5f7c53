"""`fo.check` passes sound rules, and fails fragile rules and wrong kernels."""

import numpy as np
import pytest
import simulator

import fusedopt as fo
from fusedopt.backends.opencl import devices
from fusedopt.compiler import lower

QUICK = {"backends": ["llvm"], "dtypes": ["float32"]}


@fo.rule
def plain(p, g, s, *, lr=0.1):
    return p - lr * g


def test_runs_on_every_back_end():
    simulator.install()
    report = fo.check(plain, dtypes=[np.float32])
    rows = [line.split() for line in report.splitlines() if " float32 " in line]
    assert [(row[0], row[4]) for row in rows] == [("numpy", "ok"), ("llvm", "ok"), ("opencl", "ok"), ("cuda", "ok")]
    assert report.ok and 2**-26 < report.worst < 2**-22


def test_runs_in_every_dtype_and_excuses_signs_too_close_to_call():
    report = fo.check(fo.rules.lion, backends=["llvm"])
    assert report.ok and all(f" {dtype} " in report for dtype in ("float64", "float32", "float16", "bfloat16"))
    assert 2**-10 < report.worst <= 2**-8  # half of bfloat16's last place


def test_reductions_noise_and_shapes_that_a_rule_refuses():
    @fo.rule
    def by_rows(p, g, s):
        s.init(peak=1.0, per="row")
        s.init(seen=0.0, per="model")
        s.peak = fo.maximum(s.peak, fo.amax(abs(g), per="row"))
        s.seen += fo.mean(g * g, per="model")
        return p - (g + fo.normal()) / (s.peak + fo.sqrt(s.seen))

    assert fo.check(by_rows, **QUICK).ok


def test_fails_a_rule_that_cancels_its_digits():
    @fo.rule
    def cancels(p, g, s):
        return p - (fo.exp(fo.tanh(g)) - 1)

    report = fo.check(cancels, **QUICK)
    assert not report.ok and report.worst == pytest.approx(1) and "tiny gradients" in report


def test_gives_the_line_that_fails_even_in_float64():
    @fo.rule
    def unguarded(p, g, s):
        return p - g / abs(g)

    report = fo.check(unguarded, **QUICK)
    assert not report.ok and "zero gradients" in report and "return p - g / abs(g)" in report


def test_names_state_that_no_step_reads():
    @fo.rule
    def mistyped(p, g, s):
        if s.t == 1:
            s.vv = s.last = g * g
            return p
        s.v = 0.9 * s.v + s.last
        s.last = g * g
        return p - g / (s.v + 1)

    report = fo.check(mistyped, **QUICK)
    assert report.ok and report.count("is written, but none") == 1 and "s.vv is written" in report


def test_fails_a_kernel_that_is_slightly_wrong(monkeypatch):
    monkeypatch.setitem(lower._SPELLINGS, "mul", lambda a, b: a * b * 1.001)
    report = fo.check(plain, **QUICK)
    assert not report.ok and report.worst == pytest.approx(1e-3, rel=0.3)


def test_says_what_it_could_not_run(monkeypatch):
    monkeypatch.setattr(devices, "all_devices", list)
    report = fo.check(plain, backends=["llvm", "opencl"], dtypes="float32")
    assert report.ok and "Not checked on opencl: no OpenCL device was found." in report
    with pytest.raises(RuntimeError, match="no OpenCL device"):
        fo.check(plain, backends="opencl")


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (fo.rules.sgd(lr=-1), {}, "lr must be at least 0"),
        (plain(lr=np.ones(3)), {}, "lr must be one value"),
        (plain, {"backends": ["metal"]}, "backend='metal'"),
        (plain, {"dtypes": []}, "dtypes is empty"),
    ],
)
def test_refuses(rule, options, message):
    with pytest.raises(ValueError, match=message):
        fo.check(rule, **options)
