"""Runs a rule beside its peer: 50 steps as given, then a change to one hyperparameter every other step."""

import copy
import functools
import inspect
from dataclasses import dataclass, field

import numpy as np
import pytest
from support import Backend

import fusedopt as fo

STEADY_STEPS = 50
TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
# "fresh" starts at zero, so that its weights show the updates alone. "idle" is zero, and so are its gradients.
SHAPES = {"matrix": (6, 19), "stack": (2, 3, 5), "fresh": (19,), "idle": (6, 19)}

# A valid value for each numeric hyperparameter that is far from its default. A rule's own name goes first.
CHANGED = {
    "logits": 110.0, "threshold": 90.0, "exponent": 1.0,
    "lr": 0.03, "betas": (0.7, 0.8, 0.6), "eps": 0.02, "eps_root": 0.03, "weight_decay": 0.2, "momentum": 0.6,
    "dampening": 0.3, "alpha": 0.6, "rho": 0.7, "beta": 0.3, "gamma": 0.8, "base": 1.5, "sign_decay": 0.4,
    "lr_decay": 0.05, "initial_accumulator_value": 0.3, "momentum_decay": 0.1, "lambd": 0.3, "t0": 2.0,
    "etas": (0.3, 1.1), "step_sizes": (0.008, 0.009), "beta2_decay": -0.4, "d": 1.5, "adafactor.eps": (0.9, 2.0),
    "trust_coefficient": 0.02, "warmup_steps": 200, "r": 1.0, "weight_lr_power": 1.0, "beta3": 0.5, "d0": 2e-3,
    "d_coef": 30.0, "growth_rate": 1.01, "prodigy.lr": 0.7, "max_norm": 3.0, "low": -0.3, "high": 0.4, "l1": 0.1,
    "l2": 0.2, "eta": 0.5, "k": 3, "steps": 100, "decay": 0.5, "clip_power": 0.0, "lr_1d_factor": 0.4,
    "betas_1d": (0.6, 0.7), "weight_decay_1d": 0.3, "hessian": 30.0, "came.eps": (0.02, 0.03), "clip_threshold": 0.4,
    "clipping": 0.5, "adaptive_clip.eps": 5.0, "lamb": 0.7, "cautious.eps": 0.9, "adopt.eps": 1.5,
    "sophia.eps": 5.0, "blocks": 1,
    "ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw", "muon.eps": 50.0,
    "precision": None, "update_scale": "match_rms", "beta2": 0.5, "adamw_betas": (0.5, 0.6),
    "shampoo_beta": 0.5, "matrix_eps": 0.5, "precondition_frequency": 3, "block_size": 3, "max_precondition_dim": 6,
    "rank": 2, "update_proj_gap": 4, "scale": 2.0, "split": 2, "fraction": 0.7, "ef_decay": 0.5, "dion2.eps": 50.0,
    "norm_type": "sign", "precondition_lr": 0.3, "max_size_triangular": 6, "ema_rate": 0.5, "inverse_steps": 2,
    "nonstandard_constant": 0.1, "max_dim": 7, "scale_type": "tensor", "max_growth": 1.0, "ratio": 0.5, "slice_p": 2,
    "max_update_rms": 0.1,
    "clip_by_running_norm.warmup_steps": 100, "clip_by_running_norm.max_norm": 0.1,
}  # fmt: skip


def defaults_of(name):
    parameters = inspect.signature(getattr(fo.rules, name)).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key != "inner"}


def is_wrapper(name):
    return "inner" in inspect.signature(getattr(fo.rules, name)).parameters


def bound(name, **hyper):
    """The rule, or the wrapper around Adam."""
    return getattr(fo.rules, name)(*[fo.rules.adam(lr=0.01)] * is_wrapper(name), **hyper)


def full_name(name, key):
    return f"{name}.{key}" if is_wrapper(name) else key


def changed(name, key):
    default = defaults_of(name)[key]
    if isinstance(default, bool):
        return not default
    value = CHANGED.get(f"{name}.{key}", CHANGED[key])
    return value[: len(default)] if isinstance(default, tuple) else value


def problem(dtype, steps):
    """Parameters and gradients with the same values in both dtypes. Gradients drift, as real ones do."""
    random = np.random.default_rng(0)

    def draw(zeros):
        return {key: random.normal(size=shape) * (key not in zeros) for key, shape in SHAPES.items()}

    def cast(tree):
        return {key: value.astype("float32").astype(dtype) for key, value in tree.items()}

    params, drift = draw(("fresh", "idle")), draw(("idle",))
    grads = [{key: 0.5 * drift[key] + noise for key, noise in draw(("idle",)).items()} for _ in range(steps)]
    return cast(params), [cast(tree) for tree in grads]


def assert_close(actual, expected, tolerance, where=""):
    """Each array's error is relative to its largest value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(actual[key], value, tolerance, f"{where} {key}")
        return
    assert np.shape(actual) == np.shape(expected), where
    assert np.isfinite(expected).all(), where
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=where)


@dataclass(frozen=True, eq=False)
class Trial:
    """`peer(params, steps)` takes pairs of gradients and hyperparameters, and after each yields what to expect.

    That is a dict of "weights" and, if the peer has them, "evaluating", "state" and "reports".
    """

    name: str
    peer: object
    hyper: dict = field(default_factory=dict)
    fixed: tuple = ()  # hyperparameters that the peer cannot change in mid-run
    dtypes: tuple = ("float32", "float64")
    peer_dtype: str | None = None

    def __str__(self):
        return "-".join([self.name, *self.hyper])

    @functools.cached_property
    def changes(self):
        keys = [key for key, value in defaults_of(self.name).items() if not isinstance(value, bool)]
        keys = [key for key in keys if key not in self.fixed]
        return {STEADY_STEPS + 2 * index: {key: changed(self.name, key)} for index, key in enumerate(keys)}

    @property
    def length(self):
        return STEADY_STEPS + 2 * len(self.changes) + 4

    def check(self, backend, dtype):
        backend = Backend(backend)
        params, grads = problem(dtype, self.length)
        params = backend.put(params)
        opt = backend.optimizer(params, bound(self.name, **self.hyper))
        for step, expected in enumerate(_expected(self, self.peer_dtype or dtype)):
            for key, value in self.changes.get(step, {}).items():
                opt.hyper[full_name(self.name, key)] = value
            actual = {"reports": opt.step(backend.put(grads[step]))}
            if step not in (0, STEADY_STEPS - 1, self.length - 1):
                continue
            with opt.evaluating():
                actual["evaluating"] = backend.get(params)
            actual["weights"] = backend.get(params)
            if "state" in expected:
                actual["state"] = {key: _state(opt.state[key], slots) for key, slots in expected["state"].items()}
            assert_close(actual, expected, TOLERANCE[dtype], f"step {step + 1}:")


def _state(live, expected):
    assert set(live) | {"step"} == set(expected) | {"step"}
    return {slot: live[slot] if slot == "step" else fo.to_host(live[slot]) for slot in expected}


@functools.cache
def _expected(trial, dtype):
    params, grads = problem(dtype, trial.length)
    hypers = [defaults_of(trial.name) | trial.hyper]
    for step in range(trial.length):
        hypers.append(hypers[-1] | trial.changes.get(step, {}))
    return [copy.deepcopy(outcome) for outcome in trial.peer(params, list(zip(grads, hypers[1:], strict=True)))]


def on_every_backend(trials):
    """The interpreter is slow to run, so it takes each trial once. OpenCL is slow to build: each rule once."""
    firsts = {trial.name: trial for trial in reversed(trials)}.values()
    runs = [(trial, "llvm", dtype) for trial in trials for dtype in trial.dtypes]
    runs += [(trial, "numpy", trial.dtypes[-1]) for trial in trials]
    runs += [(trial, "opencl", trial.dtypes[0]) for trial in firsts]
    return pytest.mark.parametrize(("trial", "backend", "dtype"), runs, ids=str)
