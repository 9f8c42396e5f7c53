"""int8 in equal steps: its frozen bytes, its error, and which state takes it."""

import math

import numpy as np
import pytest
from rewrites import evaluate
from runtime.common import HOST, Run, assert_same

import fusedopt as fo
from fusedopt.formats import LINEAR

linear = LINEAR["int8"]
NAMED = {"*/[a-z]*": "int8"}  # every slot, by its name


def round_trip(x, dither, floors=False):
    inputs = np.float32(x), np.asarray(dither, np.uint32)
    return evaluate(lambda x, dither: (linear.decode(*linear.encode(x, lambda: dither, floors)),), *inputs)[0]


def documented_value(code, exponent, fraction):
    """The format as docs/checkpoints.md gives it."""
    size = {126: math.inf, 127: math.nan}.get(code % 128, code % 128 * (1 + fraction / 128) * 2.0 ** (exponent - 127))
    return -size if code >= 128 else size


@pytest.mark.parametrize(("exponent", "fraction"), [(1, 0), (100, 127), (127, 37), (248, 3)])
def test_bytes_mean_what_the_docs_say(exponent, fraction):
    arrays = [np.arange(256, dtype=np.uint8), np.full(16, exponent, np.uint8), np.full(16, fraction, np.uint8)]
    expected = [documented_value(code, exponent, fraction) for code in range(256)]
    np.testing.assert_array_equal(linear.to_values(arrays, (256,)), expected)


def test_zero_bytes_are_zeros():
    assert linear.to_values([np.zeros(n, np.uint8) for n in (39, 3, 3)], (39,)).tobytes() == bytes(4 * 39)


def test_the_error_is_under_a_124th_of_the_largest_at_any_scale():
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((4096, 16)) * 2 ** rng.uniform(-115, 125, (4096, 1)))
    error = abs(round_trip(x, rng.integers(0, 1 << 16, x.shape)) - x)
    assert (error <= abs(x).max(axis=1, keepdims=True) / 124).all()


def test_rounding_has_no_bias():
    block = np.random.default_rng(0).standard_normal(16, np.float32)
    mean = round_trip(block, np.arange(1 << 16)[:, None]).mean(axis=0, dtype=np.float64)
    np.testing.assert_allclose(mean, block, rtol=0, atol=abs(block).max() * 2.0**-21)


def test_the_ends_of_the_range():
    x = np.float32([np.inf, -np.inf, np.nan, 125, -3, 0, 1e-39, 1e-30] * 2)
    np.testing.assert_array_equal(round_trip(x, 0x1234), [np.inf, -np.inf, np.nan, 125, -3, 0, 0, 0] * 2)
    np.testing.assert_array_equal(round_trip(x, 0x1234, floors=True)[5:8], [0, 0, 1])
    np.testing.assert_allclose(round_trip([-np.finfo(np.float32).max] * 16, 0xFFFF), -3.4e38, rtol=1e-3)


@fo.rule
def adam_then_orthogonal(p, g, s):
    s.m, s.v = fo.lerp(s.m, g, 0.1), fo.lerp(s.v, g * g, 0.01)
    return p - 0.01 * fo.orthogonalize(s.m / (fo.sqrt(s.v) + 1e-8))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (fo.rules.muon(), ["momentum_buffer:multiples"]),
        (fo.rules.accumulate(fo.rules.muon()), ["accumulate.total:multiples", "momentum_buffer:multiples"]),
        (adam_then_orthogonal, []),
        (fo.rules.adamw(), []),
    ],
)
def test_named_state_takes_it_if_a_product_gets_it_unscaled(rule, expected):
    opt = fo.Optimizer(np.ones((64, 64), np.float32), rule, state_dtype=NAMED)
    for _ in range(2):
        opt.step(np.eye(64, dtype=np.float32))
    assert [key for key in opt.state_dict()["state"]["0"] if key.endswith(":multiples")] == expected


def test_muons_momentum_stays_near_float64s_on_every_back_end_and_resumes(backend, tmp_path):
    rule, start = fo.rules.muon(ns_steps=1), np.zeros((63, 67), np.float32)
    grads = np.random.default_rng(0).standard_normal((30, *start.shape), np.float32)
    run, host, exact = *(Run(own, start, rule, state_dtype=NAMED) for own in (backend, HOST)), 0.0
    for grad in grads:
        host.step(grad)
        exact = 0.95 * exact + 0.05 * grad.astype(np.float64)
    for grad in grads[:-1]:
        run.step(grad)
    run.opt.save(tmp_path / "state")
    resumed = Run(backend, run.params, rule, state_dtype=NAMED)
    resumed.opt.load(tmp_path / "state")
    resumed.step(grads[-1])
    found = resumed.state["0"]["momentum_buffer"]
    assert_same(found, host.state["0"]["momentum_buffer"])
    assert np.linalg.norm(found - exact) < 0.025 * np.linalg.norm(exact)
