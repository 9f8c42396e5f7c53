"""Our classes take the calls that Megatron's `HybridDeviceOptimizer` makes of a CPU optimizer."""

from collections import defaultdict

import pytest
import torch
from pytorch.twins import noise

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.torch.runtime import TorchRuntime

pytestmark = pytest.mark.filterwarnings("error")

KEYS = {"offload_fraction": 1.0, "param_update_in_fp32": True, "lr_mult": 1.0, "wd_mult": 1.0, "max_lr": 1.0, "lr": 0.1}
SETTINGS = {
    "AdamW": {"weight_decay": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "bias_correction": True, "fused": True},
    "SGD": {"weight_decay": 0.1, "momentum": 0.9},
}


def build(cls, param, **settings):
    """It gets no keywords: all settings, Megatron's own too, are keys of the group."""
    return cls([{"params": [param], "cpu_optimizer_cls": cls} | KEYS | settings])


def step(optimizer, param, seed):
    optimizer.param_groups = [group | {"lr": 0.1 / (1 + seed)} for group in optimizer.param_groups]
    param.grad = noise(param.shape, seed)
    optimizer.step()
    optimizer.state[param]["master_param"] = param
    return optimizer.param_groups


@pytest.mark.parametrize("name", SETTINGS)
def test_it_trains_and_resumes_as_torch_does(name):
    params = []
    for cls in (getattr(ft, name), getattr(torch.optim, name)):
        optimizer = build(cls, param := noise((70,), 9), **SETTINGS[name])
        for seed in range(5):
            if seed == 3:  # a load builds a new optimizer, and assigns its state
                saved = {key: value.clone() for key, value in optimizer.state[param].items()}
                optimizer = build(cls, param, **SETTINGS[name])
                optimizer.state = defaultdict(dict, {param: saved})
            step(optimizer, param, seed)
        params.append(param)
    torch.testing.assert_close(*params)


def test_copies_of_the_groups_are_not_planned_for_again(monkeypatch):
    optimizer = build(ft.AdamW, param := noise((70,), 9))
    monkeypatch.setattr(TorchRuntime, "__init__", None)
    groups = [step(optimizer, param, seed) for seed in range(3)]  # kept, so that each has another `id`
    assert optimizer.state[param]["step"] == len(groups)


def test_a_rule_that_needs_a_whole_parameter_is_refused():
    with pytest.raises(ValueError, match="Megatron's optimizer has flattened"):
        build(ft.as_class(fo.rules.lamb), noise((70,), 9))
