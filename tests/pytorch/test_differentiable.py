"""Gradients through steps, against torch's own and against finite differences."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from pytorch.twins import lazy

import fusedopt as fo
import fusedopt.torch as ft

CLASSES = ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop"]


def leaves(*values):
    random = torch.Generator().manual_seed(0)
    made = (torch.randn(own, generator=random) if isinstance(own, tuple) else torch.tensor(own) for own in values)
    return [own.double().requires_grad_() for own in made]


def unrolled(make, start, target, steps=3, **hyper):
    params = [start.clone(), start.flip(0) * 2]
    optimizer = make(params, differentiable=True, **hyper)
    for _ in range(steps):
        for param in params:
            param.grad = (param - target).tanh()
        optimizer.step()
    return sum(param.sin().sum() for param in params)


@pytest.mark.parametrize("name", CLASSES)
def test_gradients_match_torchs(name):
    inputs, hyper = (
        leaves((3, 2), (3, 2)),
        {"lr": 0.125, "steps": 1 if name in ("Adamax", "Rprop") else 3},
    )  # as far as torch's go
    ours, theirs = (unrolled(getattr(module, name), *inputs, **hyper) for module in (ft, torch.optim))
    expected = torch.autograd.grad(theirs, inputs, materialize_grads=True)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, materialize_grads=True), expected, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(
    "rule",
    [
        lambda lr, x: fo.rules.adamw(lr=lr, betas=(x, 0.9), weight_decay=x),
        lambda lr, x: fo.rules.adafactor(lr=lr, weight_decay=x),
        lambda lr, x: fo.rules.clip_by_global_norm(fo.rules.sgd(lr=lr, momentum=0.5), max_norm=x),
        lambda lr, x: fo.rules.muon(lr=lr, momentum=x, ns_steps=2, precision=None),
        lambda lr, x: fo.rules.prodigy(lr=lr, d0=x),
        lambda lr, x: fo.rules.adam(lr=lambda steps: lr / (steps + 1), betas=lambda _: (x, 0.9)),
        lambda lr, x: fo.rules.rprop(lr=lr, etas=(x, 1.2)),
        lambda lr, x: fo.rules.adagrad(lr=lr, initial_accumulator_value=x),
    ],
)
def test_gradients_match_finite_differences_for_weights_and_hyperparameters(rule):
    def loss(start, target, lr, x):
        return unrolled(functools.partial(ft.Optimizer, rule=rule(lr, x)), start, target)

    assert torch.autograd.gradcheck(loss, leaves((3, 2), (3, 2), 0.1, 0.6), fast_mode=True, atol=1e-6, rtol=1e-4)


def test_gradients_reach_max_grad_norm():
    def loss(start, target, most):
        return unrolled(ft.SGD, start, target, lr=0.5, max_grad_norm=most)

    assert torch.autograd.gradcheck(loss, leaves((3, 2), (3, 2), 0.3), fast_mode=True)


def test_gradients_reach_an_array_of_rates():
    def loss(start, target, rates):
        return unrolled(functools.partial(ft.Optimizer, rule=fo.rules.adam(lr=rates.abs())), start, target, 2)

    assert torch.autograd.gradcheck(loss, leaves((3, 2), (3, 2), (3, 2)), fast_mode=True)


@pytest.mark.parametrize("rule", [fo.rules.adam, fo.rules.lamb, fo.rules.adafactor, fo.rules.muon, fo.rules.prodigy])
def test_a_root_of_zero_gives_no_nan(rule):
    start, lr = torch.zeros(3, 2, requires_grad=True), torch.tensor(0.1, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        loss = unrolled(functools.partial(ft.Optimizer, rule=rule(lr=lr)), start, 0.0, 1)
        assert all(own.isfinite().all() for own in torch.autograd.grad(loss, [start, lr]))


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda g: fo.where(g > 0, fo.sqrt(g), 0), 0.25),
        (lambda g: fo.where(g > -1, fo.log1p(g), 0), 0.2),
        (lambda g: 1 / (1 + fo.exp(1000 * g)) + g // 3, 0),
    ],
)
def test_a_finite_step_has_finite_gradients(function, slope):
    grad, param = torch.tensor([-1.0, 4.0], requires_grad=True), torch.zeros(2)
    param.grad = grad.clone()
    ft.Optimizer([param], fo.rule(lambda p, g, s: p + function(g)), differentiable=True).step()
    assert torch.autograd.grad(param.sum(), grad)[0].tolist() == pytest.approx([0, slope])


def test_a_negative_base_has_a_gradient_though_its_exponent_has_none():
    @fo.rule
    def cubed(p, g, s, *, lr=0.5, power=3.0):
        return p - lr * g**power

    (grad, lr), param = leaves([-2.0, 2.0], 0.5), torch.zeros(2).double()
    param.grad = grad.clone()
    ft.Optimizer([param], cubed(lr=lr, power=6 * lr), differentiable=True).step()
    assert torch.autograd.grad(param.sum(), grad)[0].tolist() == [-6, -6]


@pytest.mark.parametrize("rows", [[0, 0, 0], [0, 1, 1]])
@pytest.mark.parametrize("name", ["SOAP", "KLSOAP", "Shampoo", "SPlus", "GaLore"])
def test_a_decomposition_of_a_singular_matrix_gives_no_nan(name, rows):
    start, lr = leaves((3, 2), 0.1)
    optimizer = getattr(ft, name)([param := start.clone()], lr=lr, differentiable=True)
    for _ in range(3):
        param.grad = param.tanh() * torch.tensor(rows)[:, None]
        optimizer.step()
    assert all(own.isfinite().all() for own in torch.autograd.grad(param.sin().sum(), [start, lr]))


def evaluated(optimizer):
    with torch.inference_mode(), optimizer.evaluating():
        pass


def reloaded(optimizer):
    optimizer.eval()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.train()


@pytest.mark.parametrize("convert", [torch.clone, lambda x: torch.complex(x, x.flip(0))], ids=["real", "complex"])
@pytest.mark.parametrize("between", [evaluated, reloaded])
def test_an_evaluation_or_a_load_between_steps_cuts_no_gradient(between, convert):
    def loss(start):
        rule = fo.rules.ema(fo.rules.adam(lr=0.25, eps=0.5), decay=0.5)
        optimizer = ft.Optimizer([param := convert(start)], rule, differentiable=True)
        for _ in range(3):
            param.grad = param.clone().sin()
            optimizer.step()
            between(optimizer)
        return param.abs().sum()

    assert torch.autograd.gradcheck(loss, leaves((3,)), fast_mode=True)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_state_that_would_be_codes_is_kept_wide(name):
    inputs = leaves((64, 64), (64, 64))
    ours, theirs = (unrolled(make, *inputs, lr=0.125) for make in (getattr(ft, name), torch.optim.AdamW))
    torch.testing.assert_close(*(torch.autograd.grad(own, inputs) for own in (ours, theirs)), rtol=1e-4, atol=1e-4)


def test_a_class_that_takes_a_model_steps_its_cloned_weights():
    def loss(lr):
        model = copy.deepcopy(first)
        for layer in model:
            layer._parameters = {name: param.clone() for name, param in layer._parameters.items()}
        optimizer = ft.MuonWithAdamW(model, lr=lr, differentiable=True)
        for param in model.parameters():
            param.grad = param.clone().sin()
        optimizer.step()
        return model(torch.ones(2).double()).sum()

    first = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(3)]).double()
    assert torch.autograd.gradcheck(loss, leaves(0.1))


@fo.rule
def decayed(p, g, s, *, decay=0.0):
    return p - g - decay * p if decay > 0 else p - g


@fo.rule
def decayed_by_a_product(p, g, s, *, lr=0.5, decay=0.0):
    return p - g - lr * decay * p if (lr * decay != 0) & (s.t > 0) else p - g


@fo.rule
def decayed_where(p, g, s, *, decay=0.0):
    return fo.where(decay > 0, p - decay * p, p) - g


@fo.rule
def decayed_twice(p, g, s, inner, *, decay=0.0):
    return inner(p, g, weight_decay=2 * decay)


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (fo.rules.sgd, "weight_decay", 0.0),
        (fo.rules.sgd, "momentum", 0.0),
        (fo.rules.powerball, "gamma", 0.5),
        (fo.rules.prodigy, "lr", 0.0),
        (fo.rules.prodigy_plus, "lr", 0.0),
        (fo.rules.schedule_free_sgd, "lr", 0.0),
        (fo.rules.schedule_free_adamw, "lr", 0.0),
        (decayed, "decay", 0.0),
        (decayed_by_a_product, "decay", 0.0),
        (decayed_where, "decay", 0.0),
        (functools.partial(decayed_twice, fo.rules.sgd(lr=0.1)), "decay", 0.0),
    ],
)
def test_a_value_at_which_a_gradient_would_be_lost_is_refused(rule, name, value):
    def loss(x):
        return unrolled(functools.partial(ft.Optimizer, rule=rule(**{name: x})), start, 0.0)

    start, tied, moved = leaves((3,), value, value + 1e-4)
    with pytest.raises(ValueError, match=f"{name} is exactly {value}"):
        loss(tied)
    assert torch.autograd.gradcheck(loss, [moved])


@pytest.mark.parametrize(
    "make",
    [
        lambda x, params, **more: ft.Optimizer(params, fo.rules.sgd(lr=0.1, weight_decay=lambda t: x * t / 4), **more),
        lambda x, params, **more: ft.Optimizer(params, decayed_by_a_product(lr=x), **more),
        lambda x, params, **more: ft.Adam(
            [{"params": [param], "weight_decay": x * i} for i, param in enumerate(params)], 0.1, eps=0.1, **more
        ),
    ],
    ids=["a warm-up", "a product with a plain zero", "a group without decay"],
)
def test_a_zero_that_no_learned_number_moves_is_taken(make):
    start, x = leaves((3,), 0.25)
    assert torch.autograd.gradcheck(lambda x: unrolled(functools.partial(make, x), start, 0.0), [x])


@fo.rule
def decayed_where_a_product(p, g, s, *, lr=0.5, decay=0.0):
    return fo.where(lr * decay != 0, p - lr * decay * p, p) - g


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (fo.rules.sgd, "weight_decay"),
        (fo.rules.schedule_free_sgd, "lr"),
        (decayed_where, "decay"),
        (decayed_where_a_product, "decay"),
    ],
)
def test_a_learned_zero_in_an_array_is_refused_but_a_masked_one_is_taken(rule, name):
    def loss(x):
        return unrolled(functools.partial(ft.Optimizer, rule=rule(**{name: x})), start, 0.0)

    start, tied, moved = leaves((3,), [0.25, 0.0, 0.5], [0.25, 0.125, 0.5])
    with pytest.raises(ValueError, match=f"a value of {name} is exactly 0.0"):
        loss(tied)
    assert torch.autograd.gradcheck(lambda x: loss(x * torch.tensor([1, 0, 1])), [moved])


@pytest.mark.parametrize("shape", [(2,), (3, 1), (3, 2)])
def test_learned_zeros_whose_slopes_cancel_are_refused(shape):
    start, x = leaves((3, 2), 0.0)
    signs = torch.arange(math.prod(shape)).reshape(shape) - (math.prod(shape) - 1) / 2
    with pytest.raises(ValueError, match="a value of decay is exactly"):
        unrolled(functools.partial(ft.Optimizer, rule=decayed_where_a_product(decay=x * signs)), start, 0.0)


def test_a_learned_array_is_taken_beside_shortcuts_on_plain_numbers():
    start, lr = leaves((3,), [0.25, 0.125, 0.5])
    assert torch.autograd.gradcheck(
        lambda x: unrolled(functools.partial(ft.Optimizer, rule=fo.rules.adan(lr=x)), start, 0.0), [lr]
    )


@pytest.mark.parametrize("decay", [torch.ones(3), np.ones(3)[::-1]], ids=["torch", "reversed NumPy"])
def test_a_learned_zero_is_refused_in_a_product_with_a_plain_array(decay):
    start, lr = leaves((3,), 0.0)
    rule = decayed_where_a_product(lr=lr, decay=decay)
    with pytest.raises(ValueError, match="lr is exactly 0"):
        unrolled(functools.partial(ft.Optimizer, rule=rule), start, 0.0)


def test_a_decay_rate_a_power_of_two_from_one_is_taken():
    start, beta = leaves((3,), 1 - 2**-10)
    assert torch.autograd.gradcheck(lambda x: unrolled(ft.RMSprop, start, 0.0, lr=0.01, alpha=x), [beta])


def test_a_column_of_zeros_is_no_anomaly():
    def gradients(detects):
        start, lr = leaves((3, 3), 0.1)
        with torch.autograd.set_detect_anomaly(detects):
            optimizer = ft.Adafactor([param := start.clone()], lr=lr, differentiable=True)
            for _ in range(3):
                param.grad = param * torch.arange(3)
                optimizer.step()
            return torch.autograd.grad(param.sum(), [start, lr])

    torch.testing.assert_close(gradients(True), gradients(False))


def test_a_rate_and_a_decoupled_decay_may_start_from_zero():
    start, lr, decay = leaves((3,), 0.0, 0.0)
    param = start.detach().clone()
    param.grad = torch.ones_like(param)
    ft.AdamW([param], lr=lr, weight_decay=decay, eps=0.0, differentiable=True).step()
    assert torch.autograd.grad(param.sum(), lr)[0].item() == pytest.approx(-3)


def test_in_backward_is_refused():
    with pytest.raises(ValueError, match="Leave one of them out"):
        ft.SGD([torch.ones(3)], in_backward=True, differentiable=True)


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (lambda x: torch.complex(x, x.flip(0)), 1e-6),
        (lambda x: x.bfloat16(), 0.05),
        (lambda x: x.half(), 0.01),
        (lambda x: x.float().to(lazy()), 1e-5),
    ],
    ids=["complex", "bfloat16", "float16", "two devices"],
)
def test_gradients_match_torchs_for_other_kinds_of_tensor(convert, tolerance):
    def gradient(make, convert):
        params = [convert(start), start.float()]
        optimizer = make(params, lr=0.25, betas=(0.5, 0.75), eps=0.5, differentiable=True)
        for _ in range(2):
            for param in params:
                param.grad = param.clone().sin()
            optimizer.step()
        return torch.autograd.grad(sum(param.abs().square().sum().cpu() for param in params), start)

    (start,) = leaves((3, 2))
    exact = convert if convert(start).is_complex() else torch.clone
    torch.testing.assert_close(
        gradient(ft.Adam, convert), gradient(torch.optim.Adam, exact), atol=tolerance, rtol=tolerance
    )


def test_a_16_bit_step_gives_the_bits_that_it_does_without_autograd():
    start = leaves((64,))[0].bfloat16()
    params = [start.clone(), start.detach().clone()]
    for param, options in zip(params, [{"differentiable": True}, {"backend": "torch"}], strict=True):
        param.grad = param.clone().sin()
        ft.Adam([param], **options).step()
    assert torch.equal(*params)


def test_gradients_flow_through_a_norm_of_two_devices():
    def gradients(device):
        params = [start.float().to(device), start.float().cos()]
        optimizer = ft.SGD(params, lr=lr, max_grad_norm=0.5, differentiable=True)
        for param in params:
            param.grad = param.clone().sin()
        optimizer.step()
        return torch.autograd.grad(params[1].square().sum(), [start, lr])

    start, lr = leaves((3, 2), 0.5)
    torch.testing.assert_close(gradients(lazy()), gradients("cpu"), atol=1e-6, rtol=1e-5)


def test_gradients_flow_through_sparse_rows():
    def loss(start, values):
        param = start.clone()
        optimizer = ft.Adagrad([param], lr=0.5, eps=0.5, differentiable=True)
        for _ in range(2):
            param.grad = torch.sparse_coo_tensor(
                [[2, 0, 2]], values * param[:3].clone(), param.shape, check_invariants=True
            )
            optimizer.step()
        return param.sin().sum()

    assert torch.autograd.gradcheck(loss, leaves((4, 2), (3, 2)), fast_mode=True)


@pytest.mark.parametrize(
    ("odd", "options", "message"),
    [
        (lambda x: x, {}, "a leaf that requires grad"),
        (lambda x: x.bfloat16(), {"rounding": "master"}, '"nearest" or "stochastic"'),
        (lambda x: x.float().repeat(2048), {"state_dtype": {"*/exp_avg": "int8"}}, "its state must be floats"),
        (lambda x: x.float().to(lazy()), {"rule": fo.rules.prodigy}, "needs one device"),
    ],
)
def test_what_gradients_cannot_flow_through_is_refused_before_any_write(odd, options, message):
    (start,) = leaves((3,))
    params = [start.clone(), odd(start)]
    optimizer = ft.Optimizer(params, **{"rule": fo.rules.adam} | options, differentiable=True)
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert torch.equal(params[0], start) and not any(own["step"] for own in optimizer.state.values())


def test_its_checkpoint_loads_into_an_ordinary_optimizer():
    param = leaves((3,))[0].clone()
    param.grad = param.clone().sin()
    ours, plain = ft.Adam([param], differentiable=True), ft.Adam([other := param.detach().clone()])
    ours.step()
    plain.load_state_dict(ours.state_dict())
    torch.testing.assert_close(plain.state[other], ours.state[param])
    assert "the torch back end" not in plain.explain()
