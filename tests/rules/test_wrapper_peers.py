"""Cautious decay, Hyperball, clipping by a running norm, ProdigyPlus and two examples, beside their peers."""

import functools
import runpy
from pathlib import Path

import heavyball
import numpy as np
import pytest
import pytorch_optimizer
import torch
from prodigyplus import ProdigyPlusScheduleFree
from rules.matrix_runs import assert_matches, ours, problem, runs, theirs
from rules.peers import TorchRun, in_float64
from rules.recorded_peers import CASES, SHAPES, recorded
from rules.trial import assert_close
from support import Backend

import fusedopt as fo
import fusedopt.torch as ft


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_the_nanochat_example_matches_nanochat():
    (hyper,) = CASES["nanochat"]
    weights, _ = ours(example("nanochat_optimizer")["nanochat"](**hyper), *problem(SHAPES["nanochat"]))
    assert_close(weights, recorded("nanochat", hyper), 1e-10)


@runs({"weight_decay": 0.5}, opencl=False)
def test_cautious_decay_matches_nanochats(hyper, backend, dtype):
    """On a wide matrix, whose rate nanochat does not scale."""
    params, grads = problem(SHAPES["nanochat"])
    rule = fo.rules.cautious_decay(example("nanochat_optimizer")["nanochat"], **hyper)
    weights, _ = ours(rule, {"(5, 8)": params["(5, 8)"]}, grads, backend, dtype)
    assert_matches(weights, recorded("nanochat", *CASES["nanochat"]), dtype, float32=1e-4)


def test_the_sam_example_matches_pytorch_optimizer():
    params, targets = problem([(3, 4), (5,)], 10)
    run = TorchRun(lambda ps: pytorch_optimizer.SAM(ps, torch.optim.AdamW, rho=0.1, lr=0.01), params)
    step = example("sharpness_aware")["sam"](params, fo.rules.adamw(lr=0.01), rho=0.1)
    for target in targets:
        step(lambda target=target: {key: (p - target[key]) ** 3 for key, p in params.items()})
        for half in (run.optimizer.first_step, run.optimizer.second_step):
            run.set_grads({key: (p - target[key]) ** 3 for key, p in run.weights.items()})
            with in_float64():
                half()
    assert_close(params, run.weights, 1e-10)


@runs({"lr": 0.02})
def test_hyperball_matches_heavyball(hyper, backend, dtype):
    params, grads = problem([(4, 7), (2, 3, 4), (5,)])
    rule = fo.rules.hyperball(fo.rules.adamw(betas=(0.0, 0.99), eps=0.0, weight_decay=0.0, **hyper))
    weights, _ = ours(rule, params, grads, backend, dtype)
    with in_float64():
        run = theirs(functools.partial(heavyball.HyperBallAdamW, storage_dtype="float64", **hyper), params, grads)
    assert_matches(weights, run.weights, dtype)


def test_hyperball_lets_a_matrix_that_starts_at_zero_move():
    params, grads = problem([(4, 7)], 3)
    params = {key: 0 * p for key, p in params.items()}
    held, free = (ours(rule, params, grads, "numpy")[0] for rule in (fo.rules.hyperball(fo.rules.adam), fo.rules.adam))
    assert_close(held, free, 1e-14)


@runs({"warmup_steps": 10}, {"warmup_steps": 0, "ratio": 1.3, "beta": 0.5, "max_norm": 100.0})
def test_clipping_by_a_running_norm_matches_adagc_on_each_tensor_alone(hyper, backend, dtype):
    params, grads = problem([(4, 7), (5,)])
    grads = [{key: g * (50 if step % 7 == 3 else 0.2) for key, g in tree.items()} for step, tree in enumerate(grads)]
    rule = fo.rules.clip_by_running_norm(fo.rules.adamw(eps=1e-30, weight_decay=0.1), **hyper)
    weights, _ = ours(rule, params, grads, backend, dtype)
    theirs_of = {"ratio": "lambda_rel", "max_norm": "lambda_abs"}
    peer = functools.partial(pytorch_optimizer.AdaGC, eps=1e-30, **{theirs_of.get(k, k): v for k, v in hyper.items()})
    with in_float64():
        expected = {key: theirs(peer, {key: p}, grads).weights[key] for key, p in params.items()}
    assert_matches(weights, expected, dtype)


def test_clipping_by_a_running_norm_steps_in_backward():
    def trained(**options):
        weights = [torch.nn.Parameter(torch.arange(3.0) + i) for i in range(2)]
        rule = fo.rules.clip_by_running_norm(fo.rules.sgd(lr=0.1), warmup_steps=2)
        optimizer = ft.Optimizer(weights, rule, **options)
        for scale in (1, 1, 100, 1):
            optimizer.zero_grad()
            (scale * weights[0] @ weights[1]).backward()
            optimizer.step()
        return weights

    torch.testing.assert_close(trained(in_backward=True), trained(), rtol=0, atol=0)


@pytest.mark.parametrize("warmup_steps", [0, 100])
def test_a_gradient_that_is_zero_or_not_finite_leaves_the_running_norm_alone(warmup_steps):
    weights = np.zeros(2)
    opt = fo.Optimizer(weights, fo.rules.clip_by_running_norm(fo.rules.sgd(lr=1.0), warmup_steps=warmup_steps))
    for size in (0.0, 0.1, 0.0):
        opt.step(size * np.array([3.0, 4.0]))
    np.testing.assert_allclose(weights, [-0.3, -0.4])
    opt.step(np.array([np.inf, 0]))
    assert opt.state["0"]["clip_by_running_norm.running_norm"] == pytest.approx(0.5)


def prodigy_plus_peer(params, grads, slice_p=11, **hyper):
    class Peer(ProdigyPlusScheduleFree):
        def get_sliced_tensor(self, tensor):
            return super().get_sliced_tensor(tensor, slice_p)

    with in_float64():
        return theirs(functools.partial(Peer, **hyper), params, grads)


def drifting(shapes):
    """Gradients that keep their direction, so that the step size grows."""
    params, (drift, *grads) = problem(shapes, 61)
    return params, [{key: g + drift[key] for key, g in tree.items()} for tree in grads]


@runs(
    {},
    {"slice_p": 1, "betas": (0.8, 0.9), "beta3": 0.9, "weight_decay": 0.5, "d0": 1e-4, "d_coef": 1.2, "eps": 0.01},
    {"factored": False, "d_limiter": False, "use_stableadamw": False, "lr": 0.1},
    opencl=False,
)
def test_prodigy_plus_matches_its_author(hyper, backend, dtype):
    params, grads = drifting([(3, 33), (2, 4, 32), (4, 7), (25,)])
    weights, opt = ours(fo.rules.prodigy_plus(**hyper), params, grads, backend, dtype)
    run = prodigy_plus_peer(params, grads, **hyper)
    assert run.optimizer.param_groups[0]["d"] > 10 * hyper.get("d0", 1e-6)
    assert_matches(weights, run.weights, dtype, float32=1e-3)
    if backend == "llvm":
        run.optimizer.eval()
        placed = {key: np.array(value) for key, value in weights.items()}
        again = fo.Optimizer(placed, fo.rules.prodigy_plus(**hyper))
        again.load_state_dict(opt.state_dict())
        with again.evaluating():
            assert_matches(placed, run.weights, dtype, float32=1e-3)


def test_prodigy_plus_steps_a_tall_matrix_as_its_author_steps_the_transpose():
    params, grads = drifting([(3, 33)])
    tall = [{key: x.T.copy() for key, x in tree.items()} for tree in (params, *grads)]
    weights, _ = ours(fo.rules.prodigy_plus(slice_p=1), tall[0], tall[1:])
    assert_close(weights["(3, 33)"].T, prodigy_plus_peer(params, grads, slice_p=1).weights["(3, 33)"], 1e-10)


@pytest.mark.parametrize("slice_p", [1, 11])
def test_prodigy_plus_steps_a_tensor_without_the_others_gradients(slice_p):
    params, grads = drifting([(3, 33), (25,)])
    rule = fo.rules.prodigy_plus(slice_p=slice_p)
    changed = [*grads[:19], grads[19] | {"(25,)": -9 * grads[19]["(25,)"]}]
    (a, first), (b, second) = (ours(rule, params, own, "numpy") for own in (grads[:20], changed))
    np.testing.assert_equal(a["(3, 33)"], b["(3, 33)"])
    assert first.state["(3, 33)"]["d_numerator"] != second.state["(3, 33)"]["d_numerator"]


@pytest.mark.parametrize(("backend", "dtype"), [("llvm", "float64"), ("opencl", "float32")])
def test_qk_clip_matches_muon_clip(backend, dtype):
    backend, (params, grads) = Backend(backend), problem([(8, 6), (12, 6), (4, 6)], 5)
    (query, key, other), hyper = params, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
    roles = [{"qk_clip": "query", "attention_name": "a"}, {"qk_clip": "key", "attention_name": "a"}, {}]

    def muon_clip(tensors):
        groups = [{"params": [p], "use_muon": True, **role} for p, role in zip(tensors, roles, strict=True)]
        return pytorch_optimizer.MuonClip(groups, qk_clip_threshold=30, qk_clip_alpha=0.75, **hyper)

    muon = fo.rules.muon(nesterov=False, adjust_lr_fn="match_rms_adamw", precision=None, **hyper)
    run, weights = TorchRun(muon_clip, params), backend.put({name: p.astype(dtype) for name, p in params.items()})
    opt = backend.optimizer(weights, fo.rules.qk_clip(muon, threshold=30, exponent={query: 0.75, "*": 0.25}))
    for tree, largest in zip(grads, np.random.default_rng(0).uniform(-10, 90, (5, 4)).astype("f"), strict=True):
        run.set_grads(tree)
        with in_float64():
            run.optimizer.step(attention_max_logits={"a": torch.from_numpy(largest)})
        logits = dict.fromkeys([query, key], backend.put(largest)) | {other: None}
        opt.step(backend.put({name: g.astype(dtype) for name, g in tree.items()}), logits=logits)
    assert_matches(backend.get(weights), run.weights, dtype)


def test_qk_clip_scales_a_bias_and_refuses_heads_that_do_not_divide_the_rows():
    params = {"bias": np.ones(4), "by_head": np.ones((2, 1, 3))}
    opt = fo.Optimizer(params, fo.rules.qk_clip(fo.rules.sgd(lr=0.0)))
    grads = {name: p.copy() for name, p in params.items()}
    opt.step(grads, logits=np.array([400.0, 50.0]))
    for bad in (np.full(3, 400.0), np.full((2, 1), 400.0), np.ones(0)):
        with pytest.raises(ValueError, match="logits must be a vector with one value for each head"):
            opt.step(grads, logits=bad)
    assert params["bias"].tolist() == [0.5, 0.5, 1, 1] and params["by_head"][:, 0, 2].tolist() == [0.5, 1]
