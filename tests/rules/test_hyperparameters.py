"""Every hyperparameter of every built-in rule can be changed in mid-run, and has its range checked."""

import functools
import re

import numpy as np
import pytest
from rules.trial import bound, changed, defaults_of, full_name, is_wrapper, problem

import fusedopt as fo

HYPERPARAMETERS = [(name, key) for name in fo.rules.__all__ for key in defaults_of(name)]
STARTING_VALUES = [
    ("adagrad", "initial_accumulator_value"),
    ("rowwise_adagrad", "initial_accumulator_value"),
    ("yogi", "initial_accumulator_value"),
    ("rprop", "lr"),
    ("adam_mini", "blocks"),
    ("normuon", "transposed"),
    ("shampoo", "block_size"),
    ("galore", "rank"),
    ("apollo", "rank"),
    ("apollo", "update_proj_gap"),
    ("psgd_kron", "max_size_triangular"),
    ("prodigy_plus", "slice_p"),
    ("clip_by_running_norm", "max_norm"),
]
# Tested with the matrix rules: these show only in bfloat16 products, on more than two axes, or on a long side.
ELSEWHERE = ("precision", "flatten", "factored")
FOR_VECTORS = [("normuon", "adamw_betas"), ("scion", "eps"), ("splus", "nonstandard_constant")]
ONLY_MATRICES = ("muon", "dion2")
# Settings under which each of a rule's hyperparameters matters.
ACTIVE = {
    "sgd": {"momentum": 0.9},
    "adam": {"weight_decay": 0.1, "betas": (0.9, 0.5)},
    "adamw": {"betas": (0.9, 0.5)},
    "keras_adam": {"betas": (0.9, 0.5)},
    "nadam": {"weight_decay": 0.1},
    "radam": {"weight_decay": 0.1},
    "prodigy": {"weight_decay": 0.1, "lr": 0.9},
    "schedule_free_adamw": {"warmup_steps": 20},
    "hold": {"steps": 2},
    "adopt": {"weight_decay": 0.1},
    "clip_by_running_norm": {"warmup_steps": 3},
    "prodigy_plus": {"slice_p": 1, "lr": 2.0},
    "sophia": {"hessian": 100.0},
    "qk_clip": {"logits": 101.0},
    "schedule_free_sgd": {"warmup_steps": 20},
}


def one_tensor(dtype, steps):
    params, grads = problem(dtype, steps)
    return params["matrix"], [tree["matrix"] for tree in grads]


@functools.cache
def final_weights(name, vector, key=None, at=None, **hyper):
    params, grads = one_tensor("float64", 12)
    if vector:
        params, grads = params[0], [grad[0] for grad in grads]
    opt = fo.Optimizer(params, bound(name, **ACTIVE.get(name, {}), **hyper), backend="numpy")
    for step, grad in enumerate(grads):
        if step == at:
            opt.hyper[full_name(name, key)] = changed(name, key)
        opt.step(grad)
    trained = params.copy()
    with opt.evaluating():
        return np.stack([trained, params])


@pytest.mark.parametrize(("name", "key"), [pair for pair in HYPERPARAMETERS if pair[1] not in ELSEWHERE])
def test_a_change_takes_effect(name, key):
    at = 0 if (name, key) in STARTING_VALUES else 6
    vector = "_1d" in key or (name, key) in FOR_VECTORS
    hyper = {"d_limiter": False} if name == "prodigy_plus" and key != "d_limiter" else {}  # which hides the estimate
    after = final_weights(name, vector, key, at, **hyper)
    assert np.isfinite(after).all()
    assert not np.allclose(after, final_weights(name, vector, **hyper), rtol=1e-9, atol=0)


def assert_refused(name, key, value, shown, **hyper):
    params, grads = one_tensor("float32", 2)
    opt = fo.Optimizer(params, bound(name, **hyper), backend="numpy")
    opt.step(grads[0])
    before = opt.state_dict(), params.copy()
    with pytest.raises(ValueError, match=rf"{key}.*{re.escape(str(shown))}"):
        opt.step(grads[1], **{full_name(name, key): value})
    np.testing.assert_equal((opt.state_dict(), params), before)


@pytest.mark.parametrize(("name", "key"), [pair for pair in HYPERPARAMETERS if not isinstance(changed(*pair), bool)])
def test_nan_is_refused_by_name_before_any_write(name, key):
    valid = changed(name, key)
    if not isinstance(valid, tuple):
        assert_refused(name, key, np.nan, "NaN")
        return
    for index in range(len(valid)):
        assert_refused(name, key, (*valid[:index], np.nan, *valid[index + 1 :]), "NaN")


OUT_OF_RANGE = {
    "lr": -0.5, "weight_decay": -0.5, "momentum": -0.5, "eps_root": -0.5, "rho": 1.5, "beta": 1.0, "beta3": 1.0,
    "lr_decay": -0.5, "initial_accumulator_value": -0.5, "momentum_decay": -0.5, "beta2_decay": 0.5, "d": 0.5,
    "d0": 0.0, "growth_rate": 0.5, "base": 0.0, "max_norm": -0.5, "l1": -0.5, "l2": -0.5, "decay": 1.5, "k": 2.5,
    "steps": -1.0, "eta": -0.5, "gamma": -0.5, "warmup_steps": -1.0, "trust_coefficient": 0.0, "eps": -0.5,
    "alpha": -np.inf, "dampening": np.inf, "lambd": np.inf, "sign_decay": np.inf, "r": np.inf, "d_coef": 0.0,
    "weight_lr_power": np.inf, "clip_power": -0.5, "lr_1d_factor": -0.5, "betas_1d": 1.0, "weight_decay_1d": -0.5,
    "clip_threshold": 0.0, "clipping": -0.5, "lamb": -0.5, "blocks": 2.5, "ns_steps": 100, "beta2": 1.0, "rank": 0,
    "shampoo_beta": 1.5, "matrix_eps": 0.0, "precondition_frequency": 2.5, "block_size": 0, "update_proj_gap": 0,
    "adjust_lr_fn": "rms", "precision": "float16", "update_scale": "rms", "max_precondition_dim": 0, "scale": -0.5,
    "split": 0, "fraction": 1.5, "ef_decay": -0.5, "norm_type": "nuclear", "precondition_lr": 1.0, "ema_rate": 1.0,
    "max_size_triangular": 0, "inverse_steps": 0, "nonstandard_constant": -0.5, "max_dim": 0, "scale_type": "row",
    "max_growth": 0.5, "ratio": 0.0, "slice_p": 0, "max_update_rms": 0.0, "exponent": 1.5,
}  # fmt: skip


@pytest.mark.parametrize(("name", "key"), [(name, key) for name, key in HYPERPARAMETERS if key in OUT_OF_RANGE])
def test_a_value_out_of_range_is_refused_by_name_before_any_write(name, key):
    value, valid = -0.5 if name == "sophia" and key == "rho" else OUT_OF_RANGE[key], changed(name, key)
    assert_refused(name, key, (value,) * len(valid) if isinstance(valid, tuple) else value, value)


@pytest.mark.parametrize("name", [name for name, key in HYPERPARAMETERS if key == "betas"])
def test_a_beta_of_one_is_refused(name):
    assert_refused(name, "betas", (1.0, *changed(name, "betas")[1:]), 1.0)


@pytest.mark.parametrize(
    ("name", "hyper", "key", "value", "shown"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}, "momentum", 0.0, 0.0),
        ("sgd", {"momentum": 0.9, "nesterov": True}, "dampening", 0.1, 0.1),
        ("rprop", {}, "etas", (0.5, 0.9), 0.9),
        ("schedule_free_adamw", {}, "betas", (0.0, 0.9), 0.0),
        ("clip_by_value", {}, "low", 2.0, 2.0),
        ("project", {"high": 1.0}, "low", 2.0, 2.0),
        ("accumulate", {}, "k", 0, 0),
    ],
)
def test_values_that_do_not_fit_together_are_refused(name, hyper, key, value, shown):
    assert_refused(name, key, value, shown, **hyper)


@pytest.mark.parametrize("name", [name for name in fo.rules.__all__ if not is_wrapper(name)])
def test_schedules_through_zero_change_no_kernel(name):
    params, grads = problem("float32", 1)
    if name in ONLY_MATRICES:
        del params["fresh"], grads[0]["fresh"]
    opt = fo.Optimizer(params, bound(name))
    for _ in range(7):
        opt.step(grads[0])
    sources = [kernel.source for kernel in opt.kernels()]
    for value in (0.0, 0.1):
        opt.step(grads[0], **dict.fromkeys({"lr", "weight_decay"} & set(defaults_of(name)), value))
        assert [kernel.source for kernel in opt.kernels()] == sources
    assert all(np.isfinite(array).all() for array in params.values())


@pytest.mark.parametrize("name", fo.rules.__all__)
def test_zero_gradients_and_odd_shapes_give_no_nan(name):
    params = [np.ones(()), np.zeros((2, 3)), np.ones((2, 3)), np.ones((0, 3)), np.ones((3, 0))]
    params = params[name in ONLY_MATRICES :]
    opt = fo.Optimizer(params, bound(name), backend="numpy")
    for _ in range(7):
        opt.step([np.zeros_like(array) for array in params])
    assert all(np.isfinite(array).all() for array in params)


@pytest.mark.parametrize("betas", [0.9, (0.9,), (0.9, 0.9, 0.9), (None, 0.9)])
def test_betas_of_the_wrong_form_are_refused(betas):
    assert_refused("adam", "betas", betas, betas)
