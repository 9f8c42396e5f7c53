"""Concatenation, `put`, triangles and solves with batches, bfloat16 products, narrow state and the inspection tools."""

import numpy as np
import pytest
import scipy.linalg
import torch
from matrices.eager import randoms

import fusedopt as fo
import fusedopt.torch as ft


@fo.rule
def solving(p, g, s, *, lower=False):
    return fo.solve_triangular(p, g, lower)


def test_solves_are_one_batch_only_if_they_read_the_same_triangle():
    params, grads = [p + 5 * np.eye(3) for p in randoms([(3, 3)] * 3)], randoms([(3, 3)] * 3, 1)
    expected = [scipy.linalg.solve_triangular(params[i], grads[i], lower=i == 1) for i in range(3)]
    opt = fo.Optimizer(params, {"1": solving(lower=True), "*": solving()})
    assert "Call solve_triangular, a batch of 2 tensors" in opt.explain() and "3 x 3, lower" in opt.explain()
    opt.step(grads)
    np.testing.assert_allclose(params, expected, rtol=1e-12)


def test_a_join_and_a_triangle_take_no_call_and_the_triangle_no_copy():
    weights = np.zeros((512, 512), np.float32)
    joined = fo.Optimizer(weights, fo.rule(lambda p, g, s: fo.concatenate([p[256:], g[:256]])))
    assert "Call" not in joined.explain()
    masked = fo.Optimizer(weights, fo.rule(lambda p, g, s: p - fo.triu(g)))
    (source,) = (kernel.source for kernel in masked.kernels() if "%g" in kernel.source)
    assert "%p" in source and "Call" not in masked.explain()


def test_arange_counts_exactly_past_the_whole_numbers_of_float32():
    weights = np.zeros(2**24 + 4, np.float16)
    fo.Optimizer(weights, fo.rule(lambda p, g, s: fo.arange(p.size) % 4)).step(
        np.broadcast_to(np.float16(0), 2**24 + 4)
    )
    assert weights[-8:].tolist() == [0, 1, 2, 3] * 2


def test_parts_that_are_joined_for_a_bfloat16_product_are_stored_in_it(monkeypatch):
    @fo.rule
    def joined(p, g, s):
        x = fo.concatenate([fo.matmul(g, p, "bfloat16"), g * p], 1)
        return fo.matmul(x, x.mT, "bfloat16") + fo.put(p, fo.argsort(g[0])[:1], fo.matmul(g, g, "bfloat16")[:1], 0)

    monkeypatch.setattr("fusedopt.torch.devices.cpu.is_cpu_fast_in_bfloat16", lambda: True)
    p, g = randoms([(6, 6)] * 2, dtype=np.float32)
    weights = torch.nn.Parameter(torch.tensor(p))
    weights.grad = torch.tensor(g)
    ft.Optimizer([weights], joined).step()
    x = np.hstack([g @ p, g * p])
    p[g[0].argmin()] = (g @ g)[0]
    assert 1e-5 < np.abs(weights.detach().numpy() - x @ x.T - p).max() / np.abs(x @ x.T).max() < 0.02


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda p, g, s: fo.concatenate([p[:1], fo.log(g)[1:]]), r"log(g) is nan"),
        (lambda p, g, s: fo.put(p, fo.argsort(p[0])[:1], fo.sqrt(g)[2:], 0), "sqrt(g) is nan"),
        (lambda p, g, s: fo.cholesky(g), "cholesky(g) is nan"),
        (lambda p, g, s: fo.solve_triangular(p, g), "solve_triangular(p, g) is nan"),
    ],
)
def test_diagnose_finds_the_operation(function, found):
    assert found in fo.Optimizer(np.zeros((3, 3)), fo.rule(function)).diagnose(np.diag([1.0, 1, -1]) + 0.1)


def test_check_passes_a_rule_with_each_of_them():
    @fo.rule
    def whitened(p, g, s):
        if p.ndim != 2:
            return p - g
        both = fo.concatenate([g, fo.tril(p)], 1)
        x = fo.solve_triangular(fo.cholesky(both @ both.mT + fo.eye(p.shape[0])), g, lower=True)
        return p - 0.1 * fo.put(x, fo.argsort(fo.arange(p.shape[1]))[:1], 0, 1)

    report = fo.check(whitened, backends=["numpy"], dtypes="float32")
    assert report.ok, report


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda m, g: fo.solve_triangular(m + 9 * fo.eye(64), g), "float32"),
        (lambda m, g: fo.cholesky(m + 9 * fo.eye(64)), "float32"),
        (lambda m, g: fo.concatenate([m[32:], g[:32]]) @ g, "bfloat16"),
        (lambda m, g: fo.put(g, fo.argsort(g[0])[:32], m[:32], 0) @ g, "bfloat16"),
    ],
)
def test_narrow_state_is_kept_wider_for_what_it_goes_into(use, expected):
    @fo.rule
    def using(p, g, s):
        s.m = 0.5 * s.m + 0.01 * g
        return p - use(s.m, g)

    opt = fo.Optimizer(np.zeros((64, 64), np.float32), using, state_dtype="int4", backend="numpy")
    opt.step(np.ones((64, 64), np.float32))
    assert opt.state["0"]["m"].dtype == expected
