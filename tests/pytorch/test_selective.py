"""`SelectiveAdam` beside gsplat's formula in float64, and under the edits that its trainers make."""

import copy
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fusedopt.torch as ft

ROWS = [(3,), (), (15, 3)]


def make(count=40, **options):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(count, *row)) for row in ROWS]
    groups = [{"params": param, "lr": 0.01 * (i + 1), "name": str(i)} for i, param in enumerate(params)]
    return params, ft.SelectiveAdam(groups, eps=1e-3, betas=(0.8, 0.95), **options)


def give_gradients(params, seed):
    torch.manual_seed(seed)
    for param in params:
        param.grad = torch.randn_like(param)
    return torch.rand(len(params[0])) < 0.5


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x[:, None], torch.Tensor.float], ids=["bool", "column", "float"]
)
def test_it_follows_gsplats_formula(form):
    params, optimizer = make()
    right = [[param.detach().double().numpy(), *np.zeros((2, *param.shape))] for param in params]
    for seed in range(1, 5):
        visible = give_gradients(params, seed)
        optimizer.step(visibility=form(visible))
        for (p, m, v), group in zip(right, optimizer.param_groups, strict=True):
            on = visible.numpy()
            g = group["params"][0].grad.double().numpy()[on]
            m[on], v[on] = 0.8 * m[on] + 0.2 * g, 0.95 * v[on] + 0.05 * g * g
            p[on] -= group["lr"] * m[on] / (np.sqrt(v[on]) + 1e-3)
    for param, own in zip(params, right, strict=True):
        state = optimizer.state[param]
        assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}  # trainers index every key but "step" by row
        np.testing.assert_allclose([param.detach(), state["exp_avg"], state["exp_avg_sq"]], own, 1e-5, 1e-6)


@pytest.mark.parametrize("way", ["ours", "gsplat's", "a copy"])
def test_it_resumes(way):
    (params, optimizer), (others, resumed) = make(), make()
    optimizer.step(give_gradients(params, 1))
    saved = copy.deepcopy(optimizer.state_dict())
    if way == "gsplat's":  # it has the groups of torch's Adam, and never counts
        peer = torch.optim.Adam(
            [{"params": g["params"], "lr": g["lr"]} for g in optimizer.param_groups], 1, (0.8, 0.95), 1e-3
        )
        peer.state.update({param: optimizer.state[param] | {"step": torch.tensor(0.0)} for param in params})
        saved = copy.deepcopy(peer.state_dict())
    resumed.load_state_dict(saved)
    for other, param in zip(others, params, strict=True):
        other.data.copy_(param)
    if way == "a copy":
        others, resumed = copy.deepcopy((params, optimizer))
    optimizer.step(give_gradients(params, 2))
    resumed.step(give_gradients(others, 2))
    assert all(map(torch.equal, params, others))


@pytest.mark.parametrize(
    ("visibility", "error", "message"),
    [(torch.ones(39, dtype=torch.bool), ValueError, r"has shape \(39,\)"), (None, TypeError, "must be a tensor")],
)
def test_a_visibility_that_does_not_fit_changes_nothing(visibility, error, message):
    params, optimizer = make()
    give_gradients(params, 1)
    with pytest.raises(error, match=message):
        optimizer.step(visibility)
    assert all(map(torch.equal, params, make()[0]))


def test_the_example_fits_its_picture_as_it_densifies_and_prunes_also_with_narrow_state(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gaussian_splatting.py"))
    results = []
    for state_dtype in ("float32", "int8"):
        arguments = ["--state-dtype", state_dtype, "--output", str(tmp_path / "fit.png")]
        example["main"](arguments, size=24, window=12, count=90, steps=120, rounds=2)
        printed = capsys.readouterr().out
        assert "pruned 5 and split 25, which leaves 127" in printed
        target, fitted = np.split(np.asarray(Image.open(tmp_path / "fit.png"), float), 2, axis=1)
        results.append((np.mean((fitted - target) ** 2), int(re.search(r"(\d+) bytes", printed)[1])))
        assert results[-1][0] < 0.15 * target.var((0, 1)).mean()
    assert results[1][0] < 1.2 * results[0][0] and results[1][1] < 0.4 * results[0][1]
