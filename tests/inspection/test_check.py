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
        (fo.rules.adam(betas=(0.9, np.full(3, 0.9))), {}, "betas must be one value"),
        (plain, {"backends": ["metal"]}, "backend='metal'"),
        (plain, {"dtypes": []}, "dtypes is empty"),
    ],
)
def test_refuses(rule, options, message):
    with pytest.raises(ValueError, match=message):
        fo.check(rule, **options)


@fo.rule
def peaked(p, g, s, *, slip=""):
    s.init(peak=0.0, per="tensor")
    s.init(total=0.0, per="model")
    s.peak = 0.9 * s.peak + 0.1 * fo.amax(abs(g))
    s.total = fo.sum(s.peak, per="model") if slip == "spreads" else 0
    scaled = g / abs(g) if slip == "unguarded" else g
    return p - 0.1 * scaled / (s.peak + 1e-8) * fo.cos(1e-20 * s.total)


@pytest.mark.parametrize("slip", ["", "spreads", "unguarded"])
def test_what_goes_wrong_only_with_an_empty_tensor_is_a_warning(slip):
    report = fo.check(peaked(slip=slip), **QUICK)
    assert report.ok == (slip != "unguarded") == ("g / abs(g)" not in report)
    assert "fo.amax(abs(g))" in report.partition("Warning: the rule gives NaN or infinity only if a tensor is empty")[2]


def test_the_advice_for_empty_tensors_ends_the_warning():
    @fo.rule
    def guarded(p, g, s, inner):
        if not p.size:
            return p
        return inner(p, g)

    assert "empty" not in fo.check(guarded(peaked), **QUICK)


@fo.rule
def fragile(p, g, s, *, slip=""):
    negligible = 1e-30 * g * 1e-30  # it underflows too, and does no harm
    if slip == "state":
        s.v = 0.9 * s.v + g**4
        return p - g / (s.v**0.25 + 1) + negligible
    if slip == "swallowed":
        size = fo.sqrt(fo.sqrt(g**4 + 1))
    elif slip == "small":
        size = fo.where(g == 0, 1, fo.minimum(abs(g), 1) ** 4) ** 0.25
    else:
        size = 1 / (fo.exp(fo.tanh(g)) - 1 + 1e-25)
        return p - 1 / size
    return p - g / size + negligible


@pytest.mark.parametrize(
    ("slip", "line", "words"),
    [
        ("state", "s.v = 0.9 * s.v + g**4", "overflows in float32"),
        ("swallowed", "size = fo.sqrt(fo.sqrt(g**4 + 1))", "overflows in float32"),
        ("small", "size = fo.where(g == 0", "underflows in float32"),
        ("cancels", "size = 1 / (fo.exp", "loses its digits in float32"),
    ],
)
def test_gives_the_line_that_float32_cannot_follow(slip, line, words):
    report = fo.check(fragile(slip=slip), **QUICK)
    quoted, account = report.partition("starts here:\n")[2].splitlines()[:2]
    assert not report.ok and line in quoted and words in account and "even in float64" not in report
