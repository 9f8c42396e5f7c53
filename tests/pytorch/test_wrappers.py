"""Gradient scalers, objects that stand in for an optimizer, and optimizers made from another's groups."""

import copy
import inspect

import pytest
import torch
from pytorch.twins import NAMES, assert_alike, give_grads, make_params, params_of, run, through_a_file, twins

import fusedopt as fo
import fusedopt.torch as ft


class Forwarding:
    """Stands in for an optimizer in the way that Lightning's wrappers do."""

    def __init__(self, optimizer):
        self.inner = optimizer
        self.__class__ = type("Wrapped", (Forwarding, type(optimizer)), {})

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        return self.inner.step()


def scaled_steps(optimizer, factors, unscales=False, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(factor * sum(p.float().sum() for p in params_of(optimizer))).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Forwarding], ids=["bare", "wrapped"])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_scaler_skips_an_overflow_and_unscales_unless_the_step_is_fused(unscales, fused, wrap):
    settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    ours, theirs = ft.SGD(make_params(), fused=fused, **settings), torch.optim.SGD(make_params(), **settings)
    for optimizer in (wrap(ours), theirs):
        scaled_steps(optimizer, (float("inf"), 1.0, float("nan"), 2.0), unscales)
    assert_alike(ours, theirs)
    assert [int(own["step"]) for own in ours.state.values()] == [2, 2, 2]
    assert params_of(ours)[-1].grad == 2
    assert not hasattr(ours, "grad_scale") and not hasattr(ours, "found_inf")


@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_a_fused_step_leaves_the_gradients_as_torchs_does(factor):
    both = twins(fused=True)
    for optimizer in both:
        scaled_steps(optimizer, [factor])
    torch.testing.assert_close(*([p.grad for p in params_of(optimizer)] for optimizer in both), rtol=0, atol=0)


def test_a_fused_step_unscales_sparse_and_shared_gradients_once():
    params, scaler = make_params([(3,)] * 3), torch.amp.GradScaler("cpu", init_scale=4.0)
    shared = scaler.scale(torch.ones(3))
    for param, grad in zip(params, [shared.to_sparse(), shared, shared], strict=True):
        param.grad = grad
    scaler.step(ft.SGD(params, fused=True))
    assert [param.grad.to_dense().tolist() for param in params] == [[1, 1, 1]] * 3


def test_every_class_takes_fused_and_only_then_does_the_scalers_work():
    for make in [*(getattr(ft, name) for name in [*NAMES, "Muon"]), ft.as_class(fo.rules.lion)]:
        assert "fused" in inspect.signature(make).parameters
        plain, fused = (make(make_params([(2, 2)]), **options) for options in ({}, {"fused": True}))
        assert not plain._step_supports_amp_scaling
        assert fused._step_supports_amp_scaling and copy.deepcopy(fused)._step_supports_amp_scaling


def test_float16_parameters_train_under_a_scaler_and_frozen_ones_do_not_count():
    single, half = make_params([(4,)]) + make_params([(4,)], torch.float16)
    start = half.detach().clone()
    optimizer = ft.SGD([single], lr=0.5)
    optimizer.add_param_group({"params": [half.requires_grad_(False)]})
    assert not optimizer._step_supports_amp_scaling
    half.requires_grad_(True)
    scaled_steps(optimizer, [1.0, 1e6])
    assert optimizer.report.skipped
    assert torch.equal(half, start - 0.5)


def test_a_step_that_raises_does_not_leave_its_scale_for_the_next():
    ours, theirs = ft.SGD(make_params(), lr=0.1, fused=True), torch.optim.SGD(make_params(), lr=0.1)
    ours.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr must be"):
        scaled_steps(ours, [1.0])
    ours.param_groups[0]["lr"] = 0.1
    for optimizer in (ours, theirs):
        scaled_steps(optimizer, [1.0])
    assert_alike(ours, theirs)


def test_all_that_is_done_through_a_wrapper_reaches_the_optimizer():
    ours, theirs = twins(lr=0.1)
    wrapper = Forwarding(ours)
    for optimizer in (wrapper, theirs):
        saved = copy.deepcopy(run(optimizer, 2).state_dict())
        run(optimizer, 1).load_state_dict(saved)
        run(optimizer, 1).add_param_group({"params": make_params([(3,)]), "lr": 0.5})
        run(optimizer, 1).state[params_of(optimizer)[0]]["exp_avg"] = torch.ones(5, 7)
        run(optimizer, 1).state = type(optimizer.state)(dict, list(optimizer.state.items())[:2])
        run(optimizer, 1)
    assert_alike(ours, theirs)
    assert "adamw" in wrapper.explain() and wrapper.kernels() and wrapper.diagnose().ok
    assert wrapper.state is ours.state
    assert list(vars(wrapper)) == ["inner"]


def test_a_wrapper_shows_the_report_and_evaluates():
    optimizer = ft.Optimizer(make_params(), fo.rules.ema(fo.rules.sgd(lr=1.0)), max_grad_norm=1.0)
    wrapper = run(Forwarding(optimizer), 1)
    assert wrapper.report["grad_norm"] > 1
    with wrapper.evaluating(), pytest.raises(RuntimeError, match="cannot step"):
        wrapper.step()
    wrapper.eval()
    optimizer.train()
    wrapper.step()


def loaded(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


@pytest.mark.parametrize("before", [lambda optimizer: optimizer, loaded, copy.deepcopy])
@pytest.mark.parametrize("make", [ft.SGD, ft.as_class(fo.rules.sgd)])
def test_an_optimizer_made_from_anothers_groups_has_its_options(make, before):
    first = before(make(make_params(), lr=0.1, momentum=0.9, max_grad_norm=0.5, state_dtype=torch.float64))
    ours = type("Distributed", (type(first),), {})(first.param_groups)
    theirs = torch.optim.SGD(make_params(), lr=0.1, momentum=0.9)
    for step in range(2):
        give_grads(theirs, step)
        torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        theirs.step()
    assert_alike(run(ours, 2), theirs)
    assert ours.state[params_of(ours)[0]]["momentum_buffer"].dtype == torch.float64
    assert set(ours.param_groups[0]) == set(make(make_params()).param_groups[0])

    assert "grad_norm" not in run(type(ours)(ours.param_groups, max_grad_norm=None), 1).report


@pytest.mark.parametrize(
    "second",
    [
        lambda first: ft.SGD([{"params": first.param_groups[0]["params"]}], lr=1),
        lambda first: type(first)([{"params": first.param_groups[0]["params"]}]),
        lambda first: type(first)([dict(group) for group in first.param_groups]),
        lambda first: type(first)(first.param_groups[0]["params"]),
        lambda first: ft.SGD(first.param_groups),
    ],
)
@pytest.mark.parametrize("make", [ft.AdamW, ft.as_class(fo.rules.adamw)])
def test_options_stay_with_an_optimizer_whose_parameters_another_is_given(make, second):
    first = make(make_params(), max_grad_norm=0.5)
    assert "grad_norm" not in run(second(first), 1).report
    assert "grad_norm" in run(first, 1).report


def test_groups_that_a_script_saves_itself_load_with_torchs_default():
    groups = through_a_file(ft.SGD(make_params(), max_grad_norm=0.5, state_dtype=torch.float64).param_groups)
    assert_alike(run(ft.SGD(groups), 1), run(torch.optim.SGD(make_params()), 1))
