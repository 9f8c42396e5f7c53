"""Products skip the half of their work that symmetry or a triangle makes needless, and only then."""

import itertools

import numpy as np
import pytest
import torch
from matrices.eager import assert_like_numpy, randoms
from matrices.test_plan import products  # noqa: F401
from runtime.common import HOST

import fusedopt as fo
import fusedopt.torch as ft


def polynomials(f, g, p):
    gram = g @ g.mT
    return (2 * f.eye(5) + gram @ gram - 3 * gram) @ (gram @ gram @ gram - gram)


SYMMETRIC = {
    "a sandwich": lambda f, g, p: p @ (g @ g.mT) @ p.mT,
    "a sandwich from the right": lambda f, g, p: p.mT @ (abs(g.mT @ g) @ p),
    "polynomials in one matrix": polynomials,
}
UNSYMMETRIC = {
    "a square": lambda f, g, p: g @ g,
    "two symmetric matrices": lambda f, g, p: (g @ g.mT) @ (g.mT @ g),
    "a sandwich of any matrix": lambda f, g, p: p @ g @ p.mT,
    "a sandwich that is not transposed": lambda f, g, p: p @ (g @ g.mT) @ p,
    "an element-wise square": lambda f, g, p: ((gram := g @ g.mT) * gram) @ gram,
    "a number added": lambda f, g, p: ((gram := g @ g.mT) + 1) @ gram,
    "scaled rows": lambda f, g, p: p @ (g @ g.mT * g[:, :1]) @ p.mT,
    "a diagonal": lambda f, g, p: (f.eye(5) * (gram := g @ g.mT)) @ gram,
    "an addend": lambda f, g, p: g @ g.mT + g,
}


@pytest.mark.parametrize("name", [*SYMMETRIC, *UNSYMMETRIC])
def test_a_product_is_called_symmetric_if_it_is(name, products):  # noqa: F811
    formula = (SYMMETRIC | UNSYMMETRIC)[name]
    assert_like_numpy(HOST, lambda f, p, g, s: formula(f, g, p), [(5, 5)], steps=1)
    assert products[-1]["symmetric"] == (name in SYMMETRIC)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda g, p: np.triu(g) @ np.tril(p), ("upper", "lower")),
        (lambda g, p: g @ np.triu(p).mT, (None, "lower")),
        (lambda g, p: (np.triu(p) - np.triu(g) @ np.triu(p)) @ g, ("upper", None)),
        (lambda g, p: (np.triu(p) - np.triu(g) @ np.tril(p)) @ np.triu(g, -1), (None, None)),
        (lambda g, p: (np.triu(p) + 1) @ np.where(g > 0, np.triu(g), g), (None, None)),
        (lambda g, p: np.triu(p[:, :3]) @ np.triu(g[:3]), (None, None)),
    ],
)
def test_a_factor_is_called_triangular_if_it_is(formula, expected, products):  # noqa: F811
    assert_like_numpy(HOST, lambda f, p, g, s: formula(g, p), [(5, 5)], steps=1)
    assert products[-1]["triangles"] == expected


@pytest.mark.parametrize("name", ["psgd_kron", "muon"])
def test_rules_in_strips_agree_with_whole_products(name, monkeypatch):
    def moved():
        param = torch.nn.Parameter(torch.zeros(200, 700))
        opt = ft.Optimizer([param], getattr(fo.rules, name)(**{"precision": None} if name == "muon" else {}))
        for grad in randoms([(200, 700)] * 2, dtype=np.float32):
            param.grad = torch.from_numpy(grad)
            opt.step()
        return param.detach()

    threads = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: min(threads, 2))  # more take taller strips
    in_strips = moved()
    monkeypatch.setattr("fusedopt.torch.devices.routines.TorchRoutines._strips", lambda *_: 1)
    assert (in_strips - moved()).norm() < 1e-4 * in_strips.norm()


def test_shapes_share_their_kernels_and_keep_their_own_numbers():
    def scaled(f, p, g, s):
        s.m = s.m + g / f.norm(g, per="row") / p.shape[1]
        return p - (s.m @ g.mT @ g) * p.shape[0] + abs(g) ** (1 + p.shape[0] % 2)  # an exponent is part of the code

    def kernels(shapes):
        run = assert_like_numpy(HOST, scaled, shapes)
        return {call.kernel for call in run.opt._runtime.latest.program.calls}

    assert len(kernels([(5, 9), (6, 9), (7, 11), (8, 13), (9, 10), (10, 12)])) == len(kernels([(5, 9), (6, 9)]))


def iteration(precision="bfloat16", scaled=(True, True, True), also=lambda x: 0.0):
    def formula(f, p, g, s):
        x = g.reshape(2, 3, 8) / 8
        for i, is_scaled in enumerate(scaled):
            before, gram = x, f.matmul(x, x.mT, precision)
            x = f.matmul(0.5 * gram - f.matmul(gram, gram, precision) + (i + 1) * f.eye(3), x, precision)
            x = (2 + i) * before + x if is_scaled else x
        return x.reshape(p.shape) + also(before)

    return formula


@pytest.mark.parametrize(
    ("formula", "long"),
    [
        *((iteration(scaled=pair), 2) for pair in itertools.product([False, True], repeat=2)),
        (iteration(), 4),
        (iteration(precision=None), 6),
        (iteration(scaled=(True, True), also=lambda x: x.reshape(6, 8)), 4),
    ],
)
def test_two_steps_that_may_round_take_the_long_products_of_one(formula, long, products):  # noqa: F811
    assert_like_numpy(HOST, formula, [(6, 8)], steps=1)
    assert sum(8 in call["lengths"] for call in products) == long
