"""Each wrapper around Adam, beside the same thing done around torch's or optax's Adam."""

import numpy as np
import optax
import pytest
import torch
from rules.peers import TorchRun, around_torch, arrays, optax_steps
from rules.trial import Trial, assert_close, on_every_backend, problem
from scipy import stats
from torch.optim import swa_utils

import fusedopt as fo
from fusedopt.rules import accumulate, adam, ema, gradient_noise, lookahead, schedule_free_adamw, sgd


@around_torch
def clip_grad_norm(run, max_norm):
    grad_norm = torch.nn.utils.clip_grad_norm_(run.params.values(), max_norm)
    run.step()
    return {"grad_norm": grad_norm.item()}


@around_torch
def clamp_grads(run, low, high):
    clipped = sum((p.grad.clone() != p.grad.clamp_(low, high)).sum().item() for p in run.params.values())
    run.step()
    return {"clipped": clipped}


@around_torch
def add_penalties_to_the_loss(run, l1, l2):
    with torch.enable_grad():
        l1_loss = l1 * sum(torch.where(p >= 0, p, -p).sum() for p in run.params.values())
        l2_loss = l2 / 2 * sum(p.square().sum() for p in run.params.values())
        (l1_loss + l2_loss).backward()
    run.step()
    return {"l1_loss": l1_loss.item(), "l2_loss": l2_loss.item()}


@around_torch
def adamw(run, weight_decay):
    run.step(weight_decay=weight_decay, decoupled_weight_decay=True)


@around_torch
def no_rate_at_first(run, steps):
    run.step(lr=0.01 * (run.state["matrix"].get("step", 0) >= steps))


def clamp_weights(params, steps):
    run = TorchRun(torch.optim.Adam, params, lr=0.01)
    for grads, hyper in steps:
        run.set_grads(grads)
        run.step()
        for param in run.params.values():
            param.data.clamp_(hyper["low"], hyper["high"])
        yield {"weights": run.weights}


def averaged_model(params, steps):
    run = TorchRun(torch.optim.Adam, params, lr=0.01)
    model = torch.nn.ParameterDict(run.params)
    averaged = swa_utils.AveragedModel(model)
    averaged.update_parameters(model)
    for grads, hyper in steps:
        run.set_grads(grads)
        run.step()
        averaged.avg_fn = swa_utils.get_ema_avg_fn(hyper["decay"])
        averaged.update_parameters(model)
        yield {"weights": run.weights, "evaluating": arrays(averaged.module)}


def optax_lookahead(params, steps):
    pair = optax.LookaheadParams.init_synced(params)
    for fast, slow in optax_steps(lambda k, alpha: optax.lookahead(optax.adam(0.01), k, alpha), pair, steps):
        yield {"weights": fast, "evaluating": slow}


def summed_backward_passes(params, steps):
    run = TorchRun(torch.optim.Adam, params, lr=0.01)
    for count, (grads, hyper) in enumerate(steps, 1):
        for key, param in run.params.items():
            param.backward(torch.tensor(grads[key]) / hyper["k"])
        if count % hyper["k"] == 0:
            run.step()
            run.optimizer.zero_grad()
        yield {"weights": run.weights}


def wrapping(name, peer, fixed=(), **hyper):
    return Trial(name, peer, hyper, fixed, peer_dtype="float64")


TRIALS = [
    wrapping("clip_by_global_norm", clip_grad_norm, max_norm=13.5),
    wrapping("clip_by_value", clamp_grads),
    wrapping("clip_by_value", clamp_grads, low=None),
    wrapping("penalize", add_penalties_to_the_loss, l1=0.05, l2=0.1),
    wrapping("decoupled_decay", adamw),
    wrapping("hold", no_rate_at_first),
    wrapping("project", clamp_weights, low=-0.1),
    wrapping("ema", averaged_model, decay=0.9),
    wrapping("lookahead", optax_lookahead, fixed=("k",), k=4),
    wrapping("accumulate", summed_backward_passes, fixed=("k",), k=3),
]


@on_every_backend(TRIALS)
def test_wrapped_adam_matches_the_reference(trial, backend, dtype):
    trial.check(backend, dtype)


def test_gradient_noise_is_normal_with_a_decaying_variance(backend):
    weights, grad = backend.put(np.zeros(4000, "float32")), backend.put(np.full(4000, 2, "float32"))
    opt = backend.optimizer(weights, gradient_noise(sgd(lr=1.0), eta=0.3, gamma=0.8))
    path = [backend.get(weights)]
    for _ in range(50):
        opt.step(grad)
        path.append(backend.get(weights))
    noise = (-np.diff(path, axis=0) - 2) / np.sqrt(0.3 / np.arange(1, 51)[:, None] ** 0.8)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_allclose(noise.std(axis=1), 1, atol=0.05)


def test_accumulate_takes_the_true_mean_when_k_changes():
    weights = np.zeros(1)
    opt = fo.Optimizer(weights, accumulate(sgd(lr=1.0), k=2))
    for grad, k in [(1, 2), (3, 2), (10, 5), (20, 5), (60, 5)]:
        opt.step(np.full(1, float(grad)), **{"accumulate.k": k})
    assert weights[0] == pytest.approx(-2 - 30)


@pytest.mark.parametrize("rule", [ema(adam()), lookahead(adam()), schedule_free_adamw()], ids=str)
def test_evaluation_weights_are_the_initial_weights_before_any_step(rule):
    params, _ = problem("float64", 0)
    with fo.Optimizer(params, rule).evaluating():
        assert_close(params, problem("float64", 0)[0], 0)


@pytest.mark.parametrize("steps", [5, 6])
def test_a_wrapper_passes_on_the_evaluation_weights_of_its_inner_rule(steps):
    (wrapped, grads), (alone, _) = problem("float64", 3), problem("float64", 3)
    outer = fo.Optimizer(wrapped, accumulate(schedule_free_adamw(), k=2))
    inner = fo.Optimizer(alone, schedule_free_adamw())
    for step in range(steps):
        outer.step(grads[step // 2])
    for step in range(steps // 2):
        inner.step(grads[step])
    with outer.evaluating(), inner.evaluating():
        assert_close(wrapped, alone, 1e-12)


@fo.rule
def scaled_by_momentum(p, g, s, inner):
    return inner(p, g * (1 + inner.exp_avg**2))


def test_evaluation_weights_pass_through_a_deep_nest_that_reads_inner_state():
    rule = ema(adam(), decay=1.0)
    for _ in range(30):
        rule = scaled_by_momentum(rule)
    weights = np.ones(2)
    opt = fo.Optimizer(weights, rule, backend="numpy")
    opt.step(np.ones(2))
    assert (weights < 1).all()
    with opt.evaluating():
        assert (weights == 1).all()
