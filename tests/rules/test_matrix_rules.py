"""Muon, NorMuon, Shampoo, SOAP and GaLore beside their peers, and beside float64 NumPy."""

import functools
import itertools
import sys

import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch
from rules.matrix_runs import FIRST, assert_matches, ours, problem, runs, theirs
from rules.peers import optax_steps
from rules.trial import assert_close

import fusedopt as fo
import fusedopt.torch as ft

MUON_SHAPES = [(5, 16), (16, 5), (6, 7)]  # long enough either way for the Gram form, and nearly square


@pytest.mark.parametrize(
    "hyper",
    [
        {},
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5, "weight_decay": 2.0},
        {"ns_steps": 4, "ns_coefficients": (2.0, -1.5, 0.5), "adjust_lr_fn": "original", "eps": 3.0},
    ],
    ids=str,
)
def test_muon_matches_torch_as_closely_as_its_bfloat16_allows(hyper):
    params, grads = problem(MUON_SHAPES)
    weights, opt = ours(fo.rules.muon(lr=0.02, **hyper), params, grads, dtype="float32")
    run = theirs(functools.partial(torch.optim.Muon, lr=0.02, **hyper), params, grads)
    assert_close(weights, run.weights, 0.03)
    assert_close(opt.state, run.state, 1e-5)


@functools.cache
def optax_muon(**hyper):
    # Its Nesterov form corrects for bias, which torch's does not. Its matrices are inputs by outputs.
    def make(lr):
        muon = optax.contrib.muon(lr, beta=0.0, nesterov=False, eps=0.0, weight_decay=0.1, **hyper)
        return optax.chain(optax.trace(0.95, nesterov=True), muon)

    params, grads = problem(MUON_SHAPES)
    params, *grads = ({key: value.T for key, value in tree.items()} for tree in (params, *grads))
    *_, weights = optax_steps(make, params, [(tree, {"lr": 0.02}) for tree in grads])
    return {key: value.T for key, value in weights.items()}


@runs({}, {"ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"})
def test_muon_matches_optax(hyper, backend, dtype):
    weights, _ = ours(fo.rules.muon(lr=0.02, precision=None, **hyper), *problem(MUON_SHAPES), backend, dtype)
    expected = optax_muon(ns_steps=2, consistent_rms=0.2) if hyper else optax_muon()
    assert_matches(weights, expected, dtype)


def test_muon_takes_a_kernel_as_one_matrix_and_experts_as_many():
    params, grads = problem([(4, 3, 5)], 3)
    for flatten, matrices in [(True, lambda x: [x.reshape(4, 15)]), (False, list)]:
        apart = [{str(i): x for i, x in enumerate(matrices(*tree.values()))} for tree in (params, *grads)]
        expected, _ = ours(fo.rules.muon(), apart[0], apart[1:])
        (weights,) = ours(fo.rules.muon(flatten=flatten), params, grads)[0].values()
        assert_close(weights, np.reshape(list(expected.values()), weights.shape), 1e-12)


def test_muon_refuses_a_vector_with_a_spelling_that_works():
    params = {"blocks": [{"weight": np.zeros((2, 3)), "bias": np.zeros(2)}]}
    with pytest.raises(ValueError, match=r"shape \(2,\)") as refusal:
        fo.Optimizer(params, fo.rules.muon())
    spelling = str(refusal.value).partition("optimizer: ")[2].partition(", or in torch")[0]
    opt = eval(spelling, {"fo": fo, "params": params})
    opt.step({"blocks": [{"weight": np.ones((2, 3)), "bias": np.ones(2)}]})
    assert "momentum_buffer" in opt.state["blocks.0.weight"] and "exp_avg" in opt.state["blocks.0.bias"]


@runs({}, {"update_scale": "match_rms", "nesterov": False, "weight_decay": 0.3, "beta2": 0.8, "eps": 0.01})
def test_normuon_matches_pytorch_optimizer(hyper, backend, dtype, monkeypatch):
    def make(params):
        *matrices, vector = params
        adamw = {"lr": 0.02, "weight_decay": hyper.get("weight_decay", 0), "eps": hyper.get("eps", 1e-10)}
        groups = [{"params": matrices, "use_muon": True}, {"params": [vector], "use_muon": False, **adamw}]
        return pytorch_optimizer.NorMuon(groups, foreach=False, **hyper)

    module = sys.modules[pytorch_optimizer.NorMuon.__module__]
    exact = functools.partial(module.zero_power_via_newton_schulz_5, dtype=torch.float64)
    monkeypatch.setattr(module, "zero_power_via_newton_schulz_5", exact)
    params, grads = problem([(6, 7), (12, 1, 2, 2), (5,)])
    weights, opt = ours(fo.rules.normuon(precision=None, **hyper), params, grads, backend, dtype)
    run = theirs(make, params, grads)
    assert_matches(weights, run.weights, dtype)
    if backend != "opencl":
        assert_matches(dict(opt.state), run.state, dtype)


def numpy_shampoo(p, grads, *, lr, betas, weight_decay, precondition_frequency, block, matrix_eps, eps=1e-8):
    (b1, b2), (height, width) = betas, block
    shape, p = p.shape, p.reshape(len(p), -1).copy()
    for top, left in itertools.product(range(0, len(p), height), range(0, p.shape[1], width)):
        at = np.s_[top : top + height, left : left + width]
        m = v = rows = columns = 0
        for t, grad in enumerate(grads, 1):
            g = grad.reshape(p.shape)[at]
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            rows, columns = b2 * rows + (1 - b2) * g @ g.T, b2 * columns + (1 - b2) * g.T @ g
            if t == 1 or t % precondition_frequency == 0:
                factors = [np.linalg.svd(each / (1 - b2**t)) for each in (rows, columns)]
                before, after = (u @ np.diag((s + matrix_eps) ** -0.25) @ u.T for u, s, _ in factors)
            adam = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
            direction = before @ m @ after
            p[at] -= lr * (direction * np.linalg.norm(adam) / np.linalg.norm(direction) + weight_decay * p[at])
    return p.reshape(shape)


@runs({"block_size": 4, "matrix_eps": 0.1}, {"block_size": 1024, "matrix_eps": 1e-3})
def test_shampoo_matches_numpy_in_blocks_and_gives_a_vector_adamw(hyper, backend, dtype):
    adam = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.2}
    blocks = {(8, 6): (4, 3), (7, 5): (4, 3), (5, 2, 2): (3, 4)}  # some of the last are shorter
    blocks = blocks if hyper["block_size"] == 4 else {(8, 6): (8, 6), (3, 2, 2): (3, 4)}
    params, grads = problem([*blocks, (5,)])
    weights, _ = ours(fo.rules.shampoo(precondition_frequency=7, **adam, **hyper), params, grads, backend, dtype)
    expected = theirs(functools.partial(torch.optim.AdamW, **adam), params, grads).weights
    for key, block in ((str(shape), block) for shape, block in blocks.items()):
        own = {"precondition_frequency": 7, "block": block, "matrix_eps": hyper["matrix_eps"], **adam}
        expected[key] = numpy_shampoo(params[key], [tree[key] for tree in grads], **own)
    assert_matches(weights, expected, dtype)


@pytest.mark.parametrize(("rows", "block_size"), [(30_522, 1024), (32_003, 1024), (50_257, 1024), (50_257, 512)])
def test_shampoos_state_is_like_that_for_a_round_number_of_rows(rows, block_size):
    shapes = []

    @fo.rule
    def watching(p, g, s, inner):
        shapes.extend([inner.left.shape, inner.right.shape])
        return inner(p, g)

    # No step is taken, so no page of the parameter or of the state is touched.
    fo.Optimizer(np.empty((rows, 768), np.float32), watching(fo.rules.shampoo(block_size=block_size)))
    width = 768 if block_size == 1024 else 384
    ideal = rows * 768 / (block_size * width) * (block_size**2 + width**2)
    assert sum(map(np.prod, shapes[:2])) < 1.03 * ideal


def test_shampoo_matches_pytorch_optimizer_in_the_papers_form():
    params, grads = problem([(5, 5), (3, 7)])
    form = {"betas": (0.0, 0.9), "shampoo_beta": 1.0, "precondition_frequency": 1, "graft": False}
    weights, _ = ours(fo.rules.shampoo(lr=0.1, matrix_eps=0.01, **form), params, grads)
    run = theirs(functools.partial(pytorch_optimizer.Shampoo, lr=0.1, matrix_eps=0.01), params, grads)
    assert_close(weights, run.weights, 1e-5)  # it decomposes in float32


@runs(
    {"max_precondition_dim": 6},
    {"max_precondition_dim": 6, "betas": (0.8, 0.9), "shampoo_beta": 0.7, "precondition_frequency": 3, "eps": 0.01},
)
def test_soap_matches_pytorch_optimizer(hyper, backend, dtype, monkeypatch):
    """No covariance here has a null space, which has no unique basis."""
    to = torch.Tensor.to  # the peer takes its QR in float32
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *args, **more: x if args == (torch.float32,) else to(x, *args))
    params, grads = problem([(5, 5), (4, 9), (9, 4), (5,), *[(3, 4, 2, 7)] * ((backend, dtype) == FIRST[0])])
    weights, _ = ours(fo.rules.soap(**hyper), params, grads, backend, dtype)
    run = theirs(functools.partial(pytorch_optimizer.SOAP, **hyper), params, grads)
    assert_matches(weights, run.weights, dtype, float32=1e-4)  # close eigenvalues amplify rounding


@runs({"rank": 2, "update_proj_gap": 7, "scale": 0.5}, {"rank": 99, "update_proj_gap": 200, "scale": 0.25})
def test_galore_matches_pytorch_optimizer_given_the_same_signs(hyper, backend, dtype, monkeypatch):
    def basis(projector, grad, projection_type, **_):
        """The peer's own is in float32, with LAPACK's signs."""
        u = torch.linalg.svd(grad if projection_type == "left" else grad.T, full_matrices=False).U[:, : projector.rank]
        u = u * u.gather(0, u.abs().argmax(0, keepdim=True)).sign()
        return u if projection_type == "left" else u.T

    projector = sys.modules[pytorch_optimizer.GaLore.__module__].GaLoreProjector
    monkeypatch.setattr(projector, "get_orthogonal_matrix", basis)
    params, grads = problem([(4, 9), (9, 4), (5, 5), (5,)])
    weights, opt = ours(fo.rules.galore(weight_decay=0.5, **hyper), params, grads, backend, dtype)
    peer = functools.partial(pytorch_optimizer.GaLore, weight_decay=0.5, projection_type="std", **hyper)
    assert_matches(weights, theirs(peer, params, grads).weights, dtype)
    assert opt.state["(4, 9)"]["exp_avg"].shape == (min(hyper["rank"], 4), 9)


def test_galore_matches_the_unchanged_peer_until_a_refresh():
    hyper = {"rank": 2, "update_proj_gap": 200, "scale": 0.25}
    params, grads = problem([(4, 9), (9, 4)])
    run = theirs(functools.partial(pytorch_optimizer.GaLore, projection_type="std", **hyper), params, grads)
    assert_close(ours(fo.rules.galore(**hyper), params, grads)[0], run.weights, 1e-5)


@pytest.mark.parametrize("shape", [(5, 6), (3, 9), (2, 9, 3)])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_orthogonalize_applies_each_steps_polynomial_to_the_singular_values(shape, steps):
    triples = [(4.0, -6.0, 2.5), (3.0, -3.2, 1.2), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)][:steps]
    rule = fo.rule(lambda p, g, s: fo.orthogonalize(g, steps, triples))
    params, grads = problem([shape], 1)
    u, s, vh = np.linalg.svd(*grads[0].values(), full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True)
    for a, b, c in triples:
        s = a * s + b * s**3 + c * s**5
    assert_close(*ours(rule(), params, grads)[0].values(), u * s[..., None, :] @ vh, 1e-12)


@pytest.mark.parametrize("front_door", ["arrays", "torch"])
def test_spectral_unclamped_is_torchs_muon_at_a_rate_scaled_by_the_root_of_rows_over_columns(front_door):
    params, grads = problem([(4, 16), (16, 4)], 3)
    hyper = {"lr": 0.02, "weight_decay": 0.0, "adjust_lr_fn": "spectral_unclamped"}
    if front_door == "torch":
        weights = theirs(functools.partial(ft.Muon, **hyper), params, grads).weights
    else:
        weights, _ = ours(fo.rules.muon(**hyper), params, grads)

    def peer(params):
        """torch's own scale is 1 for the wide matrix, where the root is a half, and the root for the tall one."""
        groups = [{"params": [p], "lr": 0.02 * scale} for p, scale in zip(params, [0.5, 1], strict=True)]
        return torch.optim.Muon(groups, weight_decay=0.0)

    assert_close(weights, theirs(peer, params, grads).weights, 0.03)


@pytest.mark.parametrize(("steps", "low", "high"), [(5, 0.84, 1.13), (10, 1 - 1e-9, 1 + 1e-9)])
def test_polar_express_moves_every_value_above_a_thousandth_of_the_norm_towards_one(steps, low, high):
    small = np.geomspace(1e-3, 0.7, 400)
    values, weights = np.stack([small, np.sqrt(1 - small**2)], -1), np.zeros((400, 2, 4))
    rule = fo.rule(lambda p, g, s: fo.orthogonalize(g, steps, "polar_express"))
    fo.Optimizer(weights, rule()).step(values[..., None] * np.eye(2, 4))
    assert low <= np.linalg.diagonal(weights).min() and weights.max() <= high


def test_polar_express_stays_in_range_in_bfloat16(monkeypatch):
    monkeypatch.setattr("fusedopt.torch.devices.cpu.is_cpu_fast_in_bfloat16", lambda: True)
    weights = torch.nn.Parameter(torch.zeros(2000, 4, 16))
    weights.grad = torch.randn(weights.shape, generator=torch.Generator().manual_seed(0))
    optimizer = ft.Optimizer([weights], fo.rule(lambda p, g, s: fo.orthogonalize(g, 5, "polar_express")))
    optimizer.step()
    values = torch.linalg.svdvals(weights.detach())
    assert "stored as bfloat16" in optimizer.explain() and values.min() > 0.8 and values.max() < 1.2
