"""Groups that have a rule of their own, or keys that another optimizer gave them."""

import pytest
import torch
from pytorch.twins import assert_alike, make_params, params_of, run, through_a_file
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

import fusedopt as fo
import fusedopt.torch as ft

SCHEDULERS = {
    "OneCycleLR": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=10, base_momentum=0.5),
    "CyclicLR": lambda optimizer: CyclicLR(optimizer, 0.01, 0.1, step_size_up=3, base_momentum=0.5),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(("usual", "other"), [("Muon", "AdamW"), ("AdamW", "Muon"), ("AdamW", "SGD")])
def test_a_scheduler_cycles_the_momentum_of_every_rule(usual, other, scheduler):
    (a, b), (c, d) = (make_params([(6, 4), (5, 3)]) for _ in range(2))
    mixed = getattr(ft, usual)([{"params": [a]}, {"params": [b], "rule": getattr(fo.rules, other.lower())()}])
    # torch's Muon multiplies in bfloat16, so ours stands in for it.
    apart = [getattr(ft if name == "Muon" else torch.optim, name)([p]) for name, p in ((usual, c), (other, d))]
    schedulers = [SCHEDULERS[scheduler](optimizer) for optimizer in (mixed, *apart)]
    for step in range(8):
        run(mixed, 1, step)
        c.grad, d.grad = a.grad, b.grad
        for each in (*apart, *schedulers):
            each.step()
    torch.testing.assert_close([a, b], [c, d], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make", [ft.Muon, ft.as_class(fo.rules.ema(fo.rules.normuon))])
@pytest.mark.parametrize("keys", [{"use_muon": False}, {"is_muon": False}, {"algorithm": "adamw"}], ids=str)
def test_a_group_that_asks_not_to_have_muon_does_not_get_it(make, keys):
    hidden, embedding = make_params([(6, 4), (5, 3)])
    with pytest.raises(ValueError, match=r'"rule": fusedopt\.rules\.adamw'):
        make([{"params": [hidden], "use_muon": True}, {"params": [embedding], **keys}])
    make([{"params": [hidden], "use_muon": True}, {"params": [embedding], "rule": fo.rules.adamw(), **keys}])


def test_adamw_decays_a_group_of_adams_as_torch_does():
    def from_adam(module):
        return module.AdamW(torch.optim.Adam(make_params(), lr=0.1, weight_decay=0.5).param_groups)

    ours, theirs = (run(from_adam(module), 3) for module in (ft, torch.optim))
    assert_alike(ours, theirs)
    saved = run(torch.optim.Adam(params_of(from_adam(ft)), lr=0.1, weight_decay=0.5), 1).state_dict()
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(through_a_file(saved))
        run(optimizer, 2)
    assert_alike(ours, theirs)
