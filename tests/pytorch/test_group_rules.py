"""An `Optimizer` with no one rule: patterns to rules, and groups that each name their own."""

import copy

import pytest
import torch
from pytorch.twins import make_params, run, through_a_file

import fusedopt as fo
import fusedopt.torch as ft

NAMES = ["blocks.0.weight", "blocks.0.bias", "blocks.1.weight"]
RULES = {"blocks.*.weight": fo.rules.sgd(lr=0.1, momentum=0.9), "*": fo.rules.adamw(lr=0.01)}


def named():
    return list(zip(NAMES, make_params([(4, 3), (4,), (4, 3)]), strict=True))


@pytest.mark.parametrize("cycles", [False, True])
def test_each_parameter_is_stepped_by_its_patterns_rule_through_a_copy_and_a_resume(cycles):
    ours, (a, b, c) = ft.Optimizer(iter(named()), RULES, weight_decay=0.5), dict(named()).values()
    assert [(group["name"], group["param_names"]) for group in ours.param_groups] == [
        ("blocks.*.weight", NAMES[::2]),
        ("*", NAMES[1:2]),
    ]
    theirs = [torch.optim.SGD([a, c], 0.1, 0.9, weight_decay=0.5), torch.optim.AdamW([b], 0.01, weight_decay=0.5)]
    fresh = ft.Optimizer(copy.deepcopy(named()), RULES)
    ours = copy.deepcopy(ours)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 10) for each in (ours, *theirs) if cycles]
    params = [param for group in ours.param_groups for param in group["params"]]
    for step in range(4):
        run(ours, 1, step)
        a.grad, c.grad, b.grad = (param.grad for param in params)
        for each in (*theirs, *schedulers):
            each.step()
    torch.testing.assert_close(params, [a, c, b])
    fresh.load_state_dict(through_a_file(ours.state_dict()))
    torch.testing.assert_close(fresh.state_dict()["state"], ours.state_dict()["state"])


def test_patterns_cut_groups_which_keep_their_keys_and_their_own_rules():
    first, second, third = named()
    groups = [{"params": iter([first, second]), "lr": 0.5}, {"params": [third], "rule": fo.rules.lion}]
    optimizer = ft.Optimizer(groups, RULES, lr=0.25, eps=1.0)
    found = [(group["param_names"], group["lr"], group.get("eps")) for group in optimizer.param_groups]
    assert found == [(NAMES[:1], 0.5, None), (NAMES[1:2], 0.5, 1.0), (NAMES[2:], 0.25, None)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ft.Optimizer(named()), TypeError, "no rule of its own"),
        (lambda: ft.Optimizer(make_params(), RULES), ValueError, "named_parameters"),
        (lambda: ft.Optimizer(torch.nn.Linear(1, 1), RULES), TypeError, "not a Linear"),
        (lambda: ft.Optimizer(named(), {"*.weight": fo.rules.sgd}), ValueError, 'matches "blocks.0.bias"'),
        (lambda: ft.Optimizer(named(), dict(reversed(RULES.items()))), ValueError, "first match wins"),
        (lambda: ft.Optimizer(named(), RULES, beta=0.5), TypeError, "Did you mean 'betas'"),
        (lambda: ft.Optimizer(named(), {"*": "adamw"}), TypeError, "expected a rule"),
    ],
)
def test_mistakes_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_later_group_must_name_its_rule_too():
    optimizer, late = ft.Optimizer(named(), RULES), [("late", *make_params([(2,)]))]
    with pytest.raises(ValueError, match='each group needs a "rule"'):
        optimizer.add_param_group({"params": late})
    optimizer.add_param_group({"params": late, "rule": fo.rules.sgd(lr=0.5)})
    assert [group["lr"] for group in run(optimizer, 1).param_groups] == [0.1, 0.01, 0.5]
