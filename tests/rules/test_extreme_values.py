"""Huge gradients, NaN, variances that round away, and schedules that round to below zero."""

import numpy as np
import pytest
import torch
from rules.peers import TorchRun
from rules.trial import bound, defaults_of, is_wrapper

import fusedopt as fo
import fusedopt.torch as ft

RULES = [name for name in fo.rules.__all__ if not is_wrapper(name)]


def with_one_huge(size, steps=4):
    grads = np.random.default_rng(0).normal(size=(steps, 2, 5)).astype("float32")
    grads[1, 0, 0] = size
    return grads


@pytest.mark.parametrize(
    ("name", "peer", "hyper", "size"),
    [
        ("adam", torch.optim.Adam, {}, 1e20),
        ("adam", torch.optim.Adam, {"amsgrad": True}, 5e20),
        ("adamw", torch.optim.AdamW, {}, -1e20),
        ("adamw", torch.optim.AdamW, {"betas": (0.9, 0.999999)}, 1e22),
        ("adamw", torch.optim.AdamW, {"betas": (0.9, 0.95)}, 8e19),
        ("adamax", torch.optim.Adamax, {}, 1e20),
        ("nadam", torch.optim.NAdam, {}, 1e20),
        ("radam", torch.optim.RAdam, {}, 1e20),
        ("rmsprop", torch.optim.RMSprop, {}, 1e20),
        ("rmsprop", torch.optim.RMSprop, {"centered": True}, 1e20),
        ("rprop", torch.optim.Rprop, {}, 1e20),
        ("rprop", torch.optim.Rprop, {}, np.nan),
        ("rprop", torch.optim.Rprop, {}, np.inf),
    ],
)
def test_an_extreme_gradient_gives_what_torch_gives(name, peer, hyper, size):
    weights = np.zeros((2, 5), "float32")
    opt, run = fo.Optimizer({"w": weights}, bound(name, **hyper)), TorchRun(peer, {"w": weights}, **hyper)
    double = TorchRun(peer, {"w": weights.astype("float64")}, **hyper)  # in float32, NAdam's denominator overflows
    for grad in with_one_huge(size):
        opt.step({"w": grad})
        for each, dtype in [(run, "float32"), (double, "float64")]:
            each.set_grads({"w": grad.astype(dtype)})
            each.step()
        assert np.isfinite(weights).all()
        np.testing.assert_allclose(weights, double.weights["w"], rtol=0, atol=1e-5 * abs(weights).max())
        for slot, expected in run.state["w"].items():
            np.testing.assert_allclose(opt.state["w"][slot], expected, rtol=1e-4, err_msg=slot)


# What these keep is a whole square, which float32 cannot hold: their peers overflow too.
WHOLE_SQUARES = {"adagrad", "rowwise_adagrad", "adafactor", "novograd", "came", "shampoo", "soap", "kl_soap", "splus"}
LARGEST = {"adadelta": 5e19, "windowgrad": 8e19, "stable_adamw": 2.5e19}


@pytest.mark.parametrize("name", [name for name in RULES if name not in WHOLE_SQUARES])
def test_a_square_that_overflows_float32_leaves_the_state_that_float64_gets(name):
    def state_in(dtype):
        opt = fo.Optimizer({"w": np.ones((2, 5), dtype)}, bound(name), backend="numpy")
        for grad in with_one_huge(LARGEST.get(name, 1e20), steps=2):
            opt.step({"w": grad.astype(dtype)})
        return opt.state["w"]

    single, double = state_in("float32"), state_in("float64")
    for slot in double:
        assert np.isfinite(single[slot]).all(), slot
        if "sq" in slot or "var" in slot:
            np.testing.assert_allclose(single[slot], double[slot], rtol=1e-4, err_msg=slot)


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad", "novograd"])
def test_an_infinite_sum_of_squares_stops_its_weights_without_nan(name):
    weights = np.ones((2, 5), "float32")
    opt = fo.Optimizer(weights, bound(name), backend="numpy")
    for grad in with_one_huge(1e20):
        opt.step(grad)
    assert np.isfinite(weights).all()


@pytest.mark.parametrize("beta", [0.0, 0.9, 0.999, 0.999999])
def test_scaling_before_squaring_changes_no_bit_of_a_moment(beta):
    grad = np.geomspace(1e-15, 1e19, 5000).astype("float32")
    opt = fo.Optimizer({"w": np.zeros_like(grad)}, fo.rules.adam(betas=(0.9, beta)))
    opt.step({"w": grad})
    np.testing.assert_array_equal(opt.state["w"]["exp_avg_sq"], np.float32(1 - beta) * grad**2)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    ("name", "hyper"),
    [
        ("rmsprop", {"centered": True, "alpha": 0.9}),
        ("adabelief", {"betas": (0.9, 0.9)}),
        ("yogi", {"betas": (0.9, 0.9)}),
    ],
)
def test_a_steady_gradient_leaves_no_variance_below_zero(name, hyper, state_dtype):
    grad = np.random.default_rng(0).uniform(0.5, 2, 4096).astype("float32")
    weights = np.zeros_like(grad)
    opt = fo.Optimizer(weights, bound(name, **hyper), state_dtype=state_dtype)
    for _ in range(300):
        opt.step(grad)
    assert np.isfinite(weights).all()
    assert (weights < 0).all()


def test_centered_rmsprop_is_not_centered_where_no_variance_is_left():
    weights = np.zeros(3)
    opt = fo.Optimizer({"w": weights}, fo.rules.rmsprop(lr=1.0, alpha=0.5, eps=0.0, centered=True))
    opt.step({"w": np.zeros(3)}, eps=1.0)
    opt.state["w"]["grad_avg"][:], opt.state["w"]["square_avg"][:] = 2, [3.5, 4, 4.5]
    opt.step({"w": np.full(3, 2.0)})
    np.testing.assert_allclose(weights, -2 / np.sqrt([3.75, 4, 0.25]))


def two_steps(name, **hyper):
    weights = np.zeros((2, 5))
    weights[0] = 1
    opt = fo.Optimizer(weights, bound(name), backend="numpy")
    for grad in with_one_huge(1.0, steps=2):
        opt.step(grad.astype("float64"), **hyper)
    return weights, opt.state_dict()


@pytest.mark.parametrize("name", [*RULES, "decoupled_decay"])
def test_a_rate_that_rounds_to_below_zero_is_zero(name):
    at_zero = two_steps(name, lr=0.0)
    for lr in (-3e-20, -1e-12):
        np.testing.assert_equal(two_steps(name, lr=lr), at_zero)
    with pytest.raises(ValueError, match=r"lr must be at least 0, not -1\.1e-12"):
        two_steps(name, lr=-1.1e-12)


@pytest.mark.parametrize("name", RULES)
def test_a_momentum_or_decay_that_rounds_to_below_zero_is_no_error(name):
    def at(value):
        hyper = dict.fromkeys({"momentum", "weight_decay"} & set(defaults_of(name)), value)
        if "betas" in defaults_of(name) and name not in ("schedule_free_adamw", "prodigy_plus"):
            hyper["betas"] = (value, *defaults_of(name)["betas"][1:])
        return two_steps(name, **hyper)[0]

    if name != "schedule_free_sgd":  # it divides by its momentum
        np.testing.assert_allclose(at(-3e-20), at(0.0), rtol=1e-12, atol=1e-15)


def test_a_scheduler_that_ends_below_zero_steps_and_its_checkpoint_loads():
    def run(kind):
        weights = torch.nn.Parameter(torch.ones(3))
        opt = kind([weights], lr=1e-3)
        weights.grad = torch.ones(3)
        opt.step()
        opt.param_groups[0]["lr"] = -3e-20
        opt.step()
        resumed = kind([weights])
        resumed.load_state_dict(opt.state_dict())
        resumed.step()
        return weights.detach()

    torch.testing.assert_close(run(ft.AdamW), run(torch.optim.AdamW))
