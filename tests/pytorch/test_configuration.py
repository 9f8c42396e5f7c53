"""Hyperparameters in the types that configuration libraries give."""

from collections import UserDict, UserList

import numpy as np
import pytest
import torch
from pytorch.twins import assert_alike, make_params, params_of, run, through_a_file, twins

import fusedopt as fo
import fusedopt.torch as ft

BETAS = (0.5, 0.75)
SEQUENCES = [UserList, np.array, torch.tensor, lambda betas: UserList(map(np.float32, betas))]
NUMBERS = [np.float32, np.float64, np.array, torch.tensor, lambda number: torch.tensor([number])]
WAYS = {
    "argument": lambda hyper: (ft.Adamax(make_params(), **hyper), {}),
    "group": lambda hyper: (ft.Adamax([{"params": make_params(), **hyper}]), {}),
    "keyword": lambda hyper: (ft.Optimizer(make_params(), fo.rules.adamax, **hyper), {}),
    "rule": lambda hyper: (ft.Optimizer(make_params(), fo.rules.adamax(**hyper)), {}),
    "one step": lambda hyper: (ft.Adamax(make_params()), hyper),
    "later": lambda hyper: (optimizer := ft.Adamax(make_params()), optimizer.param_groups[0].update(hyper) or {}),
}


@pytest.mark.parametrize("way", WAYS)
def test_any_sequence_and_any_kind_of_number(way):
    theirs = run(torch.optim.Adamax(make_params(), lr=0.125, betas=BETAS, maximize=True), 2)
    for sequence, number in zip([*SEQUENCES, tuple], NUMBERS, strict=True):
        ours, hyper = WAYS[way]({"betas": sequence(BETAS), "lr": number(0.125), "maximize": np.True_})
        ours.register_step_pre_hook(lambda _, args, __, hyper=hyper: (args, hyper))
        assert_alike(run(ours, 2), theirs)
        if not hyper:
            heir = WAYS[way]({})[0]
            heir.load_state_dict(ours.state_dict())
            assert tuple(heir.param_groups[0]["betas"]) == BETAS


def test_any_mapping_of_patterns_and_a_checkpoint_that_torch_loads_safely():
    betas = UserDict({"a": UserList(BETAS), "*": UserList([0.9, 0.999])})
    ours = ft.Optimizer(zip("abc", make_params(), strict=True), fo.rules.adam, betas=betas, lr=0.1)
    first, *others = make_params()
    theirs = torch.optim.Adam([{"params": [first], "betas": BETAS}, {"params": others}], lr=0.1)
    assert_alike(run(ours, 2), run(theirs, 2))
    assert through_a_file(ours.state_dict())["param_groups"][0]["betas"] == {"a": BETAS, "*": (0.9, 0.999)}


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_an_optimizer_of_arrays_takes_them_too(sequence):
    theirs = run(torch.optim.Adam(make_params([(3,)]), lr=0.1, betas=BETAS), 1)
    (param,) = params_of(theirs)
    grad, weights = param.grad.numpy().copy(), make_params([(3,)])[0].detach().numpy()
    optimizer = fo.Optimizer(weights, fo.rules.adam(lr=0.1, betas=sequence(BETAS)))
    optimizer.step(grad)
    theirs.param_groups[0]["betas"], optimizer.hyper["betas"] = BETAS[::-1], sequence(BETAS[::-1])
    theirs.step()
    optimizer.step(grad)
    np.testing.assert_allclose(weights, param.detach(), rtol=1e-6)


def test_nesterov_may_meet_a_momentum_of_zero_in_a_group_or_a_warm_up():
    ours, theirs = twins("SGD", lr=0.1, momentum=0.9, nesterov=True)
    for optimizer in (ours, theirs):
        optimizer.add_param_group({"params": make_params([(4,)]), "momentum": 0})
        for step, momentum in enumerate([0.0, 0.45, 0.9, 0.0, 0.9]):
            optimizer.param_groups[0]["momentum"] = momentum
            run(optimizer, 1, step)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("unset", [None, 0])
def test_a_flag_that_a_configuration_leaves_unset_is_false_as_in_torch(unset):
    ours, theirs = twins("Adam", capturable=unset, amsgrad=unset, maximize=unset, fused=unset)
    assert_alike(run(ours, 2), run(theirs, 2))


@pytest.mark.parametrize("hyper", [{"weight_decay": {"*": 0.1}}, {"lr": lambda step: 0.1}])
def test_torchs_classes_say_which_class_takes_patterns_and_schedules(hyper):
    with pytest.raises(TypeError, match=r"as_class\(fusedopt.rules.adamw\)"):
        ft.AdamW(make_params(), **hyper)
