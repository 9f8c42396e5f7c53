"""`opt.peek`."""

import numpy as np
import pytest
import torch

import fusedopt as fo
import fusedopt.torch as ft


def direction(m):
    size = fo.norm(m, per="row")
    return m / size


@fo.rule
def by_rows(p, g, s, *, lr=0.5, betas=(0.5, 0.25)):
    s.m = betas[0] * s.m + g
    unused = fo.amax(g, per="model") + s.t  # noqa: F841
    is_rising = g > 0  # noqa: F841
    step = direction(s.m)
    return p - lr * step


def test_it_gives_each_variable_of_the_coming_step_and_changes_nothing(backend):
    grads = {"w": np.float32([[3, -4], [0, 2]]), "other": np.float32([[7, 0]])}
    params = backend.put({name: np.ones_like(g) for name, g in grads.items()})
    opt = backend.optimizer(params, by_rows)
    opt.step(backend.put(grads))
    before, state = backend.get(params), opt.state_dict()
    seen, step = opt.peek("w", backend.put(grads)), np.array([[0.6, -0.8], [0, 1]])
    expected = {"p": 1 - step / 2, "g": grads["w"], "lr": 0.5, "betas[0]": 0.5, "betas[1]": 0.25, "unused": 9}
    expected |= {"is_rising": grads["w"] > 0, "step": step, "s.m": 1.5 * grads["w"], "return": 1 - step}
    expected |= {"direction.m": 1.5 * grads["w"], "direction.size": [[7.5], [3]]}
    assert seen.keys() == expected.keys()
    for name, values in expected.items():
        assert type(seen[name]) is np.ndarray and seen[name].shape == np.shape(values)
        np.testing.assert_allclose(seen[name], values, atol=1e-6)
        seen[name][...] = 0
    np.testing.assert_equal((backend.get(params), opt.state_dict()), (before, state))


def test_a_wrappers_variables_have_its_prefix_and_a_rule_that_does_not_run_has_none():
    opt = fo.Optimizer(np.ones(2), fo.rules.accumulate(fo.rules.clip_by_global_norm(fo.rules.sgd(lr=1.0))))
    grad = np.array([3.0, 4.0])
    assert all(name.startswith("accumulate.") or name == "return" for name in opt.peek("0", grad))
    opt.step(grad)
    seen = opt.peek("0", 3 * grad)
    assert seen["clip_by_global_norm.grad_norm"] == 10 and seen["accumulate.mean_grad"].tolist() == [6, 8]
    assert seen["accumulate.s.gathered"] == 0 and seen["g"] == pytest.approx([0.6, 0.8])


def test_sparse_gradients_give_the_listed_rows_and_bad_names_are_refused():
    opt = fo.Optimizer({"table": np.zeros((9, 1)), "idle": np.zeros(1)}, fo.rules.sgd())
    grads = {"table": fo.Rows([7, 2, 7], np.array([[1.0], [2.0], [4.0]])), "idle": None}
    assert opt.peek("table", grads)["g"].tolist() == [[2], [5]]
    with pytest.raises(ValueError, match="Did you mean 'table'"):
        opt.peek("tabel", grads)
    with pytest.raises(ValueError, match='"idle" has no gradient'):
        opt.peek("idle", grads)


def test_in_torch_it_takes_a_name_or_a_parameter_and_foretells_a_rule_over_matrices():
    weight = torch.nn.Parameter(torch.zeros(4, 6))
    weight.grad = torch.tensor([1.0, 4.0, 2.0, 3.0])[:, None] * torch.eye(4, 6)
    optimizer = ft.Optimizer([("weight", weight)], fo.rules.dion2(fraction=0.5, precision=None))
    seen = optimizer.peek("weight")
    assert seen["top"].tolist() == [1, 3] and seen["top"].dtype == np.int64 and not optimizer.state
    np.testing.assert_equal(optimizer.peek(weight), seen)
    with pytest.raises(ValueError, match="not a parameter of this optimizer"):
        optimizer.peek(weight.grad)
    optimizer.step()
    np.testing.assert_allclose(weight.detach(), seen["return"], rtol=1e-3)
