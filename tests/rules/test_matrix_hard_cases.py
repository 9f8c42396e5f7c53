"""Layouts, shapes and gradients on which other libraries' matrix optimizers have failed."""

import ml_dtypes
import numpy as np
import pytest
import torch
from rules.trial import assert_close

import fusedopt as fo
import fusedopt.torch as ft

RULES = {
    "muon": fo.rules.muon(),
    "normuon": fo.rules.normuon(),
    "shampoo": fo.rules.shampoo(precondition_frequency=2),
    "soap": fo.rules.soap(precondition_frequency=2),
    "galore": fo.rules.galore(rank=2, update_proj_gap=2),
    "dion2": fo.rules.dion2(),
    "scion": fo.rules.scion(),
    "psgd_kron": fo.rules.psgd_kron(),
    "kl_soap": fo.rules.kl_soap(),
    "splus": fo.rules.splus(inverse_steps=2),
    "apollo": fo.rules.apollo(fo.rules.adamw(), rank=2, update_proj_gap=2),
}
BASES = {"shampoo": ["left_root", "right_root"], "soap": ["basis_0", "basis_1"], "galore": ["basis"]}

every_rule = pytest.mark.parametrize("name", RULES)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def stepped(name, weights, grads):
    opt = fo.Optimizer({"w": weights}, RULES[name])
    for grad in grads:
        opt.step({"w": grad})
    return opt


@every_rule
def test_a_channels_last_kernel_steps_as_a_contiguous_one(name):
    def channels_last(x):
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)

    plain, grads = np.zeros((6, 2, 3, 3), "f"), normal(4, 6, 2, 3, 3)
    strided = channels_last(plain)
    stepped(name, plain, grads)
    stepped(name, strided, [channels_last(grad) if i % 2 else grad for i, grad in enumerate(grads)])
    assert plain.all() or (name in ("dion2", "splus") and plain.any())  # which leave some weights at zero
    assert_close(strided, plain, 1e-5)


@every_rule
@pytest.mark.parametrize("shape", [(5, 1, 1, 1), (1, 5), (1, 1)])
def test_a_matrix_of_one_row_or_column_descends(name, shape):
    weights, grad = np.zeros(shape, "f"), normal(*shape)
    stepped(name, weights, [grad] * 4)
    assert np.isfinite(weights).all() and (weights * grad).sum() < 0


@every_rule
@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("kind", ["zero", "rank 1", "1e-30", "1e30"])
def test_a_degenerate_gradient_gives_a_finite_update(name, kind, first):
    weights, grads = np.ones((6, 14), "f"), normal(6, 6, 14)
    if kind == "rank 1":
        grads[first:] = normal(6, 1) * normal(14)
    else:
        grads[first : first + 2] *= 0 if kind == "zero" else float(kind)
    stepped(name, weights, grads)
    assert np.abs(weights - 1).max() < 0.5


@pytest.mark.parametrize("name", BASES)
def test_a_decomposition_that_fails_leaves_the_old_basis(name, monkeypatch):
    def fail(*args, **options):
        raise np.linalg.LinAlgError

    weights, grads = np.zeros((5, 5), "f"), normal(6, 5, 5)
    opt = stepped(name, weights, grads[:1])
    before = {slot: opt.state["w"][slot].copy() for slot in BASES[name]}
    for kind in ("qr", "eigh", "svd"):
        monkeypatch.setattr(np.linalg, kind, fail)
    for grad in grads[1:4]:
        opt.step({"w": grad})
    np.testing.assert_equal({slot: opt.state["w"][slot] for slot in before}, before)
    monkeypatch.undo()
    for grad in grads[4:]:
        opt.step({"w": grad})
    assert np.isfinite(weights).all()
    assert not any(np.allclose(opt.state["w"][slot], old) for slot, old in before.items())


@pytest.mark.parametrize("shape", [(16, 256), (256, 64), (48, 48)])
def test_muons_direction_stays_short_in_bfloat16(shape, monkeypatch):
    monkeypatch.setattr("fusedopt.torch.devices.cpu.is_cpu_fast_in_bfloat16", lambda: True)  # whatever this CPU has
    side, random = min(shape), np.random.default_rng(0)
    index = np.arange(side)
    spectra = [index < 1, index < 2, 0.5**index, 0.1**index, 0.8**index, 1 / (1 + index) ** 2] * 8
    params = [torch.nn.Parameter(torch.zeros(shape)) for _ in spectra]
    for param, spectrum in zip(params, spectra, strict=True):
        u, _, vh = np.linalg.svd(random.normal(size=shape), full_matrices=False)
        param.grad = torch.tensor(u * spectrum @ vh).bfloat16().float()
    ft.Muon(params, lr=1 / max(1, shape[0] / shape[1]) ** 0.5).step()
    norms = torch.linalg.matrix_norm(torch.stack(params).detach(), 2)
    assert 0.6 < norms.min() < norms.max() < 1.3


@pytest.mark.parametrize("name", ["muon", "normuon"])
def test_the_momentum_of_bfloat16_weights_is_not_normalized_in_place(name):
    grad = normal(4, 9).astype(ml_dtypes.bfloat16)
    rule = getattr(fo.rules, name)(nesterov=False, momentum=0.75)
    opt = fo.Optimizer({"w": np.zeros_like(grad)}, rule, state_dtype="bfloat16")
    opt.step({"w": grad})
    np.testing.assert_equal(opt.state["w"]["momentum_buffer"].astype("f"), grad.astype("f") / 4)
