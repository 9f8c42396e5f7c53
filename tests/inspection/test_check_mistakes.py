"""`fo.check` reaches every branch, fails a broken one, and warns of what is only suspect."""

import math

import numpy as np
import pytest

import fusedopt as fo
from fusedopt.inspection import checking


@pytest.fixture(autouse=True)
def one_short_case(monkeypatch):
    """The kernels' accuracy is another file's subject."""
    monkeypatch.setattr(checking, "CASES", [checking.CASES[0]._replace(steps=2)])
    monkeypatch.setattr(checking, "SHAPES", ((17,), (3, 2, 17), (7, 33)))


def checked(rule):
    rule = rule if isinstance(rule, fo.Rule) else fo.rule(rule)
    return fo.check(rule, backends="numpy", dtypes="float64")


def warnings_in(report):
    return [line for line in report.splitlines() if line.startswith("Warning: ")]


@pytest.mark.parametrize(
    ("condition", "when"),
    [
        (lambda p, s, h: s.t > 1000, "On step 1001,"),
        (lambda p, s, h: s.t == 123_456_789, "On step 123456789,"),
        (lambda p, s, h: s.t >= 2 * h["warmup"], "On step 100000,"),
        (lambda p, s, h: s.t > h["warmup"] and s.t % 7000 == 0, "On step 56000,"),
        (lambda p, s, h: 0.999**s.t < 0.5, "On step 693,"),
        (lambda p, s, h: s.evaluating, "While evaluating"),
        (lambda p, s, h: p.ndim == 4, "for shape (16, 8, 3, 3)"),
        (lambda p, s, h: p.size > 10**6, "for shape (1024, 4096)"),
        (lambda p, s, h: p.ndim == 1 and s.t > 500, "On step 501, for shape"),
        (lambda p, s, h: h["flag"], "with flag=True"),
        (lambda p, s, h: h["decay"], "with decay=0.5"),
        (lambda p, s, h: h["decay"] > 37, "with decay=1000.0"),
        (lambda p, s, h: h["mode"] in ("soft", "hard"), "with mode='soft'"),
        (lambda p, s, h: h["limit"] is not None, "with limit=0.5"),
        (lambda p, s, h: h["flag"] and h["decay"] and s.t > 99, "On step 100, with flag=True and decay=0.5"),
    ],
)
def test_a_typo_on_any_branch_fails_with_the_way_there(condition, when):
    def mistyped(p, g, s, *, warmup=50_000, flag=False, decay=0.0, mode="plain", limit=None):
        s.moment = 0.9 * s.moment + g
        if condition(p, s, {"warmup": warmup, "flag": flag, "decay": decay, "mode": mode, "limit": limit}):
            return p - 0.1 * moment  # noqa: F821
        return p - 0.1 * s.moment

    report = checked(mistyped)
    assert not report.ok and when in report and "return p - 0.1 * moment" in report


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda p, g, s: p - s.momnet, "s.momnet is read but never assigned"),
        (lambda p, g, s: p - math.sqrt(g), "fo.sqrt"),
        (lambda p, g, s: None, "must return the new p"),
        (lambda p, g, s: p - fo.mean(g, per="row"), "2 or more axes"),
        (lambda p, g, s: p - fo.sqrt(g), "NaN"),
    ],
)
def test_a_late_fault_inside_a_wrapper_fails(late, message):
    rule = fo.rule(lambda p, g, s: late(p, g, s) if s.t > 300 else p - g / p.ndim)
    report = checked(fo.rules.accumulate(rule, k=2))
    assert not report.ok and message in report


def test_a_rule_may_refuse_shapes_values_and_late_steps():
    def strict(p, g, s, *, lr=0.1, total=1000, fancy=False, scale=None):
        rows, columns = p.shape
        if fancy:
            raise NotImplementedError
        if lr < 0 or s.t > total:
            raise ValueError("out of range")
        return p - lr * (1 - s.t / total) * (scale[0] if scale else 1) * g / (rows * columns)

    report = checked(strict)
    assert report.ok and not warnings_in(report)


def test_a_rule_may_keep_its_weights_on_a_sphere():
    assert not warnings_in(checked(lambda p, g, s: (p - 1e-3 * g) / fo.norm(p - 1e-3 * g)))


def only_checked(p, g, s, *, lr=0.1, eps=1e-8):
    if eps < 0:
        raise ValueError("eps")
    return p - lr * g


def misread(p, g, s):
    if s.evaluating:
        return s.avreage
    s.average = 0.9 * s.average + 0.1 * p
    return p - g


def dead_end(p, g, s):
    if p.shape == (5, 5, 5):
        return p - 2 * g
    return p - g


@pytest.mark.parametrize(
    ("rule", "warning"),
    [
        (lambda p, g, s, *, lr=1e-4: p + lr * fo.sign(g), "climbs"),
        (lambda p, g, s, *, lr=0.1: 0.9 * p + lr * g / 100, "climbs"),
        (lambda p, g, s: p + g if s.t > 5000 else p - g, "climbs: from step 5001"),
        (lambda p, g, s: p + g if p.ndim == 1 else p - g, "climbs"),
        (lambda p, g, s, *, lr=0.1: -lr * g, "return the update"),
        (lambda p, g, s, *, lr=0.1: -lr * (g + 0.01 * p), "return the update"),
        (lambda p, g, s: -g if s.t > 200 else p - g, "on step 201"),
        (fo.rule(lambda p, g, s, inner: fo.update(inner, p, g))(fo.rules.adamw()), "return the update"),
        (lambda p, g, s, *, lr=0.1, decay=0.01: p - lr * g, "decay is never used"),
        (lambda p, g, s, *, nesterov=False: p - g, "nesterov is never used"),
        (lambda p, g, s, *, betas=(0.9, 0.99): p - betas[0] * betas[0] * g, "betas[1] is never used"),
        (lambda p, g, s, *, decay=0.01: [p * decay, p - g][1], "decay is never used"),
        (only_checked, "eps is never used"),
        (misread, "s.avreage is read while evaluating"),
        (dead_end, "reaches this line"),
    ],
)
def test_what_is_suspect_gets_one_warning_and_passes(rule, warning):
    report = checked(rule)
    assert report.ok and [warning in line for line in warnings_in(report)] == [True]


def built_in(name):
    definition = getattr(fo.rules, name)
    return definition(fo.rules.adamw()) if definition.wraps else definition()


@pytest.mark.parametrize(
    "rule",
    [
        *map(built_in, fo.rules.__all__),
        fo.rules.adamw(maximize=True, lr=lambda step: 1e-3 / (1 + step)),
        fo.rules.project(fo.rules.sgd(lr=np.float32(0.1)), low=5.0, high=6.0),
        fo.rules.lookahead(fo.rules.accumulate(fo.rules.radam(), k=3), k=100, alpha=0.1),
        fo.rules.hold(fo.rules.lion(), steps=500),
    ],
    ids=lambda rule: repr(rule).partition("(")[0],
)
def test_no_built_in_rule_raises_an_alarm(rule):
    report = checked(rule)
    assert report.ok and not warnings_in(report), report


def test_a_back_end_that_cannot_build_anything_is_skipped(monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-Dfloat=broken")
    report = fo.check(fo.rules.sgd, backends=["numpy", "opencl"], dtypes="float32")
    assert report.ok and "skipped" in report and "Not checked on opencl: it cannot build" in report
