"""Groups cost little to add, and an optimizer nothing once it is dropped."""

import gc
import weakref

import pytest
import torch
from pytorch.twins import assert_alike, make_params, params_of, run

import fusedopt.torch as ft
from fusedopt.compiler import bodies
from fusedopt.runtime import paths


def test_a_new_group_is_neither_traced_nor_planned(monkeypatch):
    both = [run(module.AdamW(make_params([(6,)])), 1) for module in (ft, torch.optim)]
    monkeypatch.delattr(paths, "trace")
    monkeypatch.delattr(bodies, "lower")
    for optimizer in both:
        for i, param in enumerate(make_params([(6,)] * 40)):
            optimizer.add_param_group({"params": [param], "lr": 0.01 * i})
            run(optimizer, int(i % 16 == 0), i)
        run(optimizer, 2)
    assert_alike(*both)


@pytest.mark.parametrize("group", [0, 2])
def test_a_parameter_that_any_group_has_is_refused_in_another(group):
    optimizer = ft.AdamW([{"params": [param]} for param in make_params()])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": optimizer.param_groups[group]["params"]})
    assert len(optimizer.param_groups) == 3


@pytest.mark.parametrize("make", [ft.AdamW, ft.Adagrad, lambda params: ft.NAdam(params, max_grad_norm=1.0)])
def test_dropping_an_optimizer_frees_its_state_without_the_collector(make):
    run(make(make_params()), 1)  # torch's first step imports modules, whose frames are left in a cycle
    gc.collect()
    gc.disable()
    try:
        optimizer = run(make(make_params()), 4)
        optimizer.add_param_group({"params": make_params([(2,)])})
        run(optimizer, 1).state_dict()
        shown = [weakref.ref(value) for value in optimizer.state[params_of(optimizer)[0]].values()]
        runtime = weakref.ref(optimizer._runtime)
        del optimizer
        assert runtime() is None and not any(value() is not None for value in shown)
    finally:
        gc.enable()
