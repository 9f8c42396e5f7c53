"""What the first release saved, as a `state_dict` or as a pickle, goes on as it did there."""

import io
import platform

import pytest
import torch
from pytorch.released.record import LATER, MAKERS, PATH, params_of, run

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.compiler.noise import ROUNDS, Noise

EXACT = {"rtol": 0, "atol": 0} if platform.machine() in ("x86_64", "AMD64") else {}  # it was recorded on x86-64


@pytest.fixture(scope="module")
def recorded():
    return torch.load(PATH, weights_only=False)


def dither_as_released(monkeypatch):
    """Stochastic rounding draws the noise that the releases drew, so that their steps can be matched bit for bit."""

    def dither(noise):
        number, which = divmod(noise._dithers, 3)
        noise._dithers += 1
        x = noise._round(noise._round(noise._index, *ROUNDS[0], "dither"), *ROUNDS[1 + number % 2], f"dither {number}")
        return (x >> 16, (x ^ (x >> 16)) & 0xFFFF, (x * ROUNDS[0][1]) >> 16)[which]

    monkeypatch.setattr(Noise, "dither", dither)


@pytest.mark.parametrize("form", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", MAKERS)
def test_it_loads_whole_and_resumes(recorded, name, form, monkeypatch):
    dither_as_released(monkeypatch)
    old = recorded["runs"][name]
    if form == "pickle":
        optimizer = torch.load(io.BytesIO(old["pickle"]), weights_only=False)
    else:
        optimizer = MAKERS[name]()
        if name == "int8 state":  # its rounding was the default then, and is not recorded
            optimizer = ft.RMSprop(params_of(optimizer), rounding="nearest")
        optimizer.load_state_dict(old["state_dict"])
        for param, weights in zip(params_of(optimizer), old["weights"], strict=True):
            param.data.copy_(weights)
    saved = optimizer.state_dict()
    torch.testing.assert_close(saved["state"], old["state_dict"]["state"], rtol=0, atol=0)
    groups = [{key: value for key, value in group.items() if key != "rule"} for group in saved["param_groups"]]
    assert groups == old["state_dict"]["param_groups"]
    assert optimizer._step_supports_amp_scaling == (name in ("fused", "master"))
    for steps, weights in zip(LATER, old["later"], strict=False):
        torch.testing.assert_close(run(optimizer, steps), weights, **EXACT)


def test_a_pickle_finds_each_rule_that_it_may_name(recorded):
    assert len(recorded["rules"]) > 30
    assert all(rule is getattr(fo.rules, name) for name, rule in recorded["rules"].items())
