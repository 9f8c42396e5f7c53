"""Tensors as hyperparameters, in shapes of their own."""

import copy
import io
import pickle

import pytest
import torch
from pytorch.twins import noise

import fusedopt as fo
import fusedopt.torch as ft

SHAPES = (3, 4, 5), (3, 1, 5)
LR, BETA1, BETA2 = torch.tensor([[0.1, 0.01, 0.3], [0.9, 0.0, 0.5], [0.999, 0.9, 0.99]]).double().view(3, 3, 1, 1)


def stack():
    return [torch.nn.Parameter(noise(shape, i, torch.float64)) for i, shape in enumerate(SHAPES)]


def run(optimizer, numbers, part=..., **hyper):
    params = optimizer.param_groups[0]["params"]
    for number in numbers:
        for param, shape in zip(params, SHAPES, strict=True):
            param.grad = noise(shape, 10 + number, torch.float64)[part]
        optimizer.step(**hyper)
    return params


def assert_as_torch_on_each_model(params, steps):
    for i in range(3):
        own = [torch.nn.Parameter(p.detach()[i]) for p in stack()]
        run(torch.optim.AdamW(own, LR[i].item(), (BETA1[i].item(), BETA2[i].item())), range(steps), i)
        torch.testing.assert_close([p[i] for p in params], own, rtol=0, atol=1e-12)


@pytest.mark.parametrize("how", ["constructor", "group", "step"])
def test_a_stack_steps_as_torch_steps_each_model(how):
    hyper = {"lr": LR, "betas": (BETA1, BETA2)}
    optimizer = ft.AdamW(stack(), **hyper) if how == "constructor" else ft.Optimizer(stack(), fo.rules.adamw)
    optimizer.param_groups[0] |= hyper if how == "group" else {}
    assert_as_torch_on_each_model(run(optimizer, range(3), **hyper if how == "step" else {}), 3)


def test_a_state_dict_a_pickle_and_a_copy_all_resume():
    params = run(first := ft.AdamW(stack(), lr=LR, betas=(BETA1, BETA2)), range(2))
    torch.save(first.state_dict(), file := io.BytesIO())
    loaded = ft.AdamW(copy.deepcopy(params), lr=LR, betas=(BETA1, BETA2))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for optimizer in (loaded, pickle.loads(pickle.dumps(first)), copy.deepcopy(first)):
        assert_as_torch_on_each_model(run(optimizer, [2]), 3)


def test_sgd_takes_arrays_by_position_a_group_keeps_its_own_rate_and_a_rate_changes_in_place():
    (first, second), rates = stack(), LR.clone()
    optimizer = ft.SGD([{"params": [first]}, {"params": [second], "lr": 0.3}], rates, BETA1, BETA2)
    first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
    for _ in range(2):
        optimizer.step()
        rates *= 0.5
    buffer = torch.where(BETA1 == 0, 1, BETA1 + 1 - BETA2)  # on the second step
    torch.testing.assert_close([first, second], [stack()[0] - LR * (1 + buffer / 2), stack()[1] - 0.3 * (1 + buffer)])


def test_a_shape_that_does_not_fit_and_a_complex_parameter_are_refused():
    optimizer = ft.AdamW(params := stack())
    with pytest.raises(ValueError, match=r'lr for "0" has shape \(3,\) but the parameter has \(3, 4, 5\)'):
        run(optimizer, [0], lr=LR.flatten())
    torch.testing.assert_close(params, stack(), rtol=0, atol=0)
    param = torch.nn.Parameter(torch.ones(2, dtype=torch.complex64))
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="cannot be broadcast, as the parameter is complex"):
        ft.SGD([param]).step(lr=torch.tensor([1.0, 2.0]))  # it would go by real and imaginary part
    assert (param == 1).all()
