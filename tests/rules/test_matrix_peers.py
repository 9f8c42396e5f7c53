"""Muon in blocks, Dion2, PSGD, KL-SOAP, SPlus, Scion and APOLLO beside their peers."""

import functools
import itertools

import numpy as np
import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.scion import LMONorm
from rules.matrix_runs import assert_matches, ours, problem, runs, theirs
from rules.peers import TorchRun, in_float64
from rules.recorded_peers import CASES, SHAPES, recorded, uncorrected_adam
from rules.trial import assert_close

import fusedopt as fo
import fusedopt.torch as ft


def sliced(tree, sizes):
    (whole,) = tree.values()
    return {str(i): part for i, part in enumerate(np.split(whole, np.cumsum(sizes)[:-1]))}


@pytest.mark.parametrize(("split", "sizes"), [(3, [8, 8, 8]), ((16, 4, 4), [16, 4, 4])])
def test_muon_in_blocks_matches_torchs_on_the_slices(split, sizes):
    params, grads = problem([(24, 6)])
    run = theirs(lambda ps: ft.Muon([{"params": ps, "split": split}], lr=0.02), params, grads)
    apart = theirs(
        functools.partial(torch.optim.Muon, lr=0.02), sliced(params, sizes), [sliced(g, sizes) for g in grads]
    )
    assert_close(sliced(run.weights, sizes), apart.weights, 0.03)


@pytest.mark.parametrize(("split", "sizes"), [(3, [4, 4, 4]), ((8, 1, 3), [8, 1, 3])])
@pytest.mark.parametrize(
    ("name", "hyper"),
    [
        ("muon", {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": "polar_express"}),
        ("normuon", {"ns_coefficients": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)], "ns_steps": 2}),
        ("normuon", {"update_scale": "match_rms", "ns_steps": 1}),
    ],
)
def test_each_block_steps_as_a_matrix_of_its_own(name, hyper, split, sizes):
    rule, (params, grads) = getattr(fo.rules, name), problem([(12, 3, 2)], 3)
    weights, _ = ours(rule(split=split, **hyper), params, grads, "numpy")
    apart, _ = ours(rule(**hyper), sliced(params, sizes), [sliced(g, sizes) for g in grads], "numpy")
    assert_close(sliced(weights, sizes), apart, 1e-12)


def test_equal_blocks_take_no_more_calls_than_one():
    plans = [fo.Optimizer(np.zeros((16, 16)), fo.rules.muon(split=n, ns_steps=1)).explain() for n in (None, 8)]
    assert plans[0].count("Call matmul") == plans[1].count("Call matmul") > 0


@pytest.mark.parametrize(
    ("hyper", "advice"),
    [
        ({"split": 5}, "split must be a number that divides the matrix's 12 rows, not 5"),
        ({"split": (8, 2)}, "split must be sizes that add up to the matrix's 12 rows"),
        ({"split": ()}, "split must be sizes"),
        ({"split": (13, -1)}, "split must be a whole number from 1 up, not -1"),
        ({"split": "heads"}, "split must be"),
        ({"ns_coefficients": "express"}, 'ns_coefficients must be "polar_express", a triple, or one for each of the 5'),
        ({"ns_coefficients": [(2.0, -1.5, 0.5)] * 3}, "one for each of the 5 steps"),
        ({"ns_coefficients": (2.0, -1.5)}, "ns_coefficients must be"),
    ],
)
def test_blocks_and_coefficients_that_do_not_fit_are_refused(hyper, advice):
    with pytest.raises(ValueError, match=advice):
        fo.Optimizer(np.zeros((12, 4)), fo.rules.muon(**hyper))


@runs(*CASES["dion2"], opencl=False)
def test_dion2_matches_its_authors(hyper, backend, dtype):
    weights, _ = ours(fo.rules.dion2(precision=None, **hyper), *problem(SHAPES["dion2"]), backend, dtype)
    assert_matches(weights, recorded("dion2", hyper), dtype)


def psgd_noise(params, steps):
    """Noise depends on the names of the rule and of the tensor."""

    @fo.rule
    def psgd_kron(p, g, s):
        return fo.normal()

    drawn = {key: value.copy() for key, value in params.items()}
    opt = fo.Optimizer(drawn, psgd_kron, backend="numpy")
    for _ in range(steps):
        opt.step({key: 0 * value for key, value in drawn.items()})
        yield [torch.tensor(value, dtype=torch.float64) for value in drawn.values()]


@runs({}, {"precondition_frequency": 4, "max_size_triangular": 4, "momentum": 0.5, "weight_decay": 0.3}, opencl=False)
def test_psgd_kron_matches_pytorch_optimizer_given_the_same_noise(hyper, backend, dtype, monkeypatch):
    params, grads = problem([(4, 7), (5,), *[(3, 1, 5, 2), ()] * ((backend, dtype) == ("llvm", "float64"))])
    weights, _ = ours(fo.rules.psgd_kron(**hyper), params, grads, backend, dtype)
    every = hyper.get("precondition_frequency", 1)
    noise = list(psgd_noise({key: np.array(p, dtype) for key, p in params.items()}, len(grads)))
    draws = itertools.chain(*noise[every - 1 :: every])
    monkeypatch.setattr(torch, "randn_like", lambda x, dtype: next(draws))
    peer = functools.partial(pytorch_optimizer.Kron, pre_conditioner_update_probability=1 / every, **hyper)
    with in_float64():
        assert_matches(weights, theirs(peer, params, grads).weights, dtype)


def test_psgd_kron_fits_as_often_as_its_peer_and_not_on_zeros():
    schedule = pytorch_optimizer.optimizer.psgd.precondition_update_prob_schedule()
    opt, factors = fo.Optimizer(np.zeros(3), fo.rules.psgd_kron()), [1.0]
    for step in range(5000):
        opt.step(np.arange(3.0) * (step >= 10))
        factors.append(opt.state["0"]["q_0"][2])
    fits = np.diff(factors) != 0
    assert not fits[:10].any() and fits[10:501].all()
    assert fits[10:].sum() == pytest.approx(sum(1 / np.ceil(1 / float(schedule(n))) for n in range(10, 5000)), rel=0.01)


@runs(*CASES["kl_soap"], opencl=False)
def test_kl_soap_matches_emerging_optimizers(hyper, backend, dtype):
    weights, _ = ours(fo.rules.kl_soap(**hyper), *problem(SHAPES["kl_soap"]), backend, dtype)
    assert_matches(weights, recorded("kl_soap", hyper), dtype, float32=1e-3)  # close eigenvalues amplify rounding


def test_kl_soaps_first_step_in_float32_is_the_polar_factor_and_not_noise():
    params, grads = problem([(6, 9)], 1)
    weights, _ = ours(fo.rules.kl_soap(lr=1.0, weight_decay=0.0), params, grads, "numpy", "float32")
    u, _, vh = np.linalg.svd(grads[0]["(6, 9)"], full_matrices=False)
    assert_close(params["(6, 9)"] - weights["(6, 9)"], u @ vh, 1e-4)


def test_kl_soap_gives_adamw_to_what_it_does_not_rotate():
    params, grads = problem([(5,), (4, 6)])
    weights, _ = ours(fo.rules.kl_soap(max_precondition_dim=3), params, grads)
    assert_close(weights, theirs(lambda ps: torch.optim.AdamW(ps, 3e-3, (0.9, 0.95)), params, grads).weights, 1e-10)


@runs(
    {"inverse_steps": 7}, {"inverse_steps": 3, "max_dim": 5, "betas": (0.8, 0.9), "ema_rate": 0.9, "weight_decay": 1.0}
)
def test_splus_matches_pytorch_optimizer(hyper, backend, dtype):
    params, grads = problem([(5, 5), (5,), (2, 3, 2), *[(4, 9), (4, 5)] * ("max_dim" in hyper)])
    weights, opt = ours(fo.rules.splus(**hyper), params, grads, backend, dtype)
    with in_float64():
        run = theirs(functools.partial(pytorch_optimizer.SPlus, **hyper), params, grads)
        assert_matches(weights, run.weights, dtype)
        run.optimizer.eval()
    assert_matches({key: fo.to_host(opt.state[key]["average"]) for key in weights}, run.weights, dtype)


@runs(
    {"weight_decay": 0.3},
    {"constraint": True, "momentum": 0.5, "scale": 3.0},
    *({"norm_type": name} for name in ("sign", "row", "column")),
)
def test_scion_matches_pytorch_optimizer(hyper, backend, dtype):
    kind = {"sign": LMONorm.SIGN, "row": LMONorm.ROW, "column": LMONorm.COL}.get(hyper.get("norm_type"), LMONorm.AUTO)
    params, grads = problem([(5, 8), (8, 5), *[(4, 3, 2, 2), (5,)] * (kind == LMONorm.AUTO)])
    weights, _ = ours(fo.rules.scion(precision=None, **hyper), params, grads, backend, dtype)
    with in_float64():
        run = theirs(functools.partial(pytorch_optimizer.SCION, **hyper | {"norm_type": kind}), params, grads)
    assert_matches(weights, run.weights, dtype)


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
@pytest.mark.parametrize("hyper", CASES["apollo"], ids=str)
def test_apollo_matches_its_authors_given_the_same_projections(hyper, backend):
    weights, opt = ours(fo.rules.apollo(uncorrected_adam, **hyper), *problem(SHAPES["apollo"]), backend)
    assert_matches(weights, recorded("apollo", hyper), "float64")
    assert opt.state["(9, 4)"]["m"].shape == (9, hyper["rank"])


def test_apollo_matches_pytorch_optimizer_at_full_rank(backend, monkeypatch):
    """That one projects the update back, which changes nothing if the projection is a rotation."""
    params, grads = problem([(4, 9)], 20)
    rotation = np.linalg.qr(params["(4, 9)"][:, :4]).Q
    grads[0] = {"(4, 9)": np.zeros((4, 9))}  # for the step that draws a projection
    placed = backend.put(params)
    opt = backend.optimizer(placed, fo.rules.apollo(uncorrected_adam(weight_decay=0.0), max_growth=np.inf))
    opt.step(backend.put(grads[0]))
    saved = opt.state_dict()
    saved["state"]["(4, 9)"]["apollo.projection"] = rotation
    opt.load_state_dict(saved)

    projector = pytorch_optimizer.optimizer.apollo.GaLoreProjector
    monkeypatch.setattr(projector, "get_orthogonal_matrix", lambda *_, **__: torch.tensor(rotation))
    hyper = {"rank": 4, "update_proj_gap": 200, "scale": 1.0, "projection_type": "std", "scale_type": "channel"}
    run = TorchRun(pytorch_optimizer.APOLLO, params, correct_bias=False, **hyper)
    for tree in grads[1:]:
        opt.step(backend.put(tree))
        run.set_grads(tree)
        run.step()
        run.optimizer.state[run.params["(4, 9)"]].pop("scaling_grad")  # no limit on growth
    assert_close(backend.get(placed), run.weights, 1e-10)


def test_apollo_climbs_if_its_inner_rule_does_and_starts_from_a_zero_gradient():
    params, grads = problem([(4, 9), (5,)], 3)
    grads[0] = {key: 0 * g for key, g in grads[0].items()}
    up, _ = ours(fo.rules.apollo(fo.rules.adamw(maximize=True), rank=2), params, grads, "numpy")
    negated = [{key: -g for key, g in tree.items()} for tree in grads]
    down, _ = ours(fo.rules.apollo(fo.rules.adamw(), rank=2), params, negated, "numpy")
    assert_close(up, down, 1e-12)
    assert np.abs(up["(4, 9)"] - params["(4, 9)"]).mean() > 1e-4
