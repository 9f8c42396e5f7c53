"""A bare `state_dtype` ruins no rule: a slot that the format would harm is kept wider, by the rule's own math."""

import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt import rules

GRID = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "narrow_state.py"))
OWN = {name: GRID["RULES"][name] for name in ("belief", "deviation", "mean_size", "dual_average")}
each_format = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])


def formats_in(opt):
    return dict(re.findall(r"^ +([\w.]+), (\w+) +[\d.,]+ \w*B", str(opt.explain()), re.MULTILINE))


def stepped(rule, state_dtype, shape=(64, 64)):
    opt = fo.Optimizer(np.ones(shape, "f"), rule, state_dtype=state_dtype, backend="numpy")
    opt.step(np.random.default_rng(0).normal(size=shape).astype("f"))
    return opt


def largest_move(rule, shape, gradients, state_dtype):
    p, largest = np.zeros(shape, "f"), 0.0
    opt = fo.Optimizer(p, rule, state_dtype=state_dtype)
    for grad in gradients:
        before = p.copy()
        opt.step(grad.astype("f"))
        largest = max(abs(p - before).max(), largest)
    assert np.isfinite(p).all()
    return largest


@each_format
def test_soap_stays_steady_on_an_embedding(state_dtype):
    def largest(seed, state_dtype):
        rng = np.random.default_rng(seed)
        gradients = (rng.normal(size=(128, 64)) * (rng.permutation(128) < 16)[:, None] for _ in range(200))
        return largest_move(rules.soap(), (128, 64), gradients, state_dtype)

    assert 1e-3 < largest(1, state_dtype) < 0.1
    assert largest(0, state_dtype) < 1.5 * largest(0, "float32")  # which itself makes one move of about 0.1


@each_format
def test_centered_rmsprop_stays_steady_on_steady_gradients(state_dtype):
    gradients = np.random.default_rng(0).normal(1, 0.3, (600, 64, 64))
    assert 1e-2 < largest_move(rules.rmsprop(centered=True), (64, 64), gradients, state_dtype) < 0.2


@pytest.mark.parametrize("shape", [(64, 64), (64, 100), (4096,), (2, 2048), (32, 16, 3, 3)], ids=str)
@pytest.mark.parametrize("factor", [100, 1000])
def test_int4_adamw_moves_the_columns_beside_a_loud_one(shape, factor):
    is_loud = (np.arange(np.prod(shape[1:] or shape)) % 16 == 0).reshape(shape[1:] or shape) & np.ones(shape, bool)

    def moved(state_dtype):
        p, rng = np.zeros(shape, "f"), np.random.default_rng(0)
        opt = fo.Optimizer(p, rules.adamw(), state_dtype=state_dtype)
        for _ in range(300):
            opt.step(np.float32(rng.normal(1, 1, shape) * np.where(is_loud, factor, 1)))
        return -p[~is_loud].mean()

    assert moved("int4") == pytest.approx(0.21, rel=0.15)


def cells():
    """The rules that int4 once ruined, and a few of all the others. tools/narrow_state.py runs every cell."""
    rng = random.Random(0)
    for rule in ("muon", "adamax", "rprop", "ademamix", "lion", "adan", "adadelta", *OWN):
        yield rule, rng.choice(GRID["PROBLEMS"]), "int4"
    for rule in rng.sample(sorted(GRID["RULES"]), 4):
        yield rule, rng.choice(GRID["PROBLEMS"]), rng.choice(["bfloat16", "int8", "int4"])
    yield from (("adamw", problem, "int4") for problem in GRID["PROBLEMS"])


@pytest.mark.parametrize(("rule", "problem", "state_dtype"), list(cells()))
def test_narrow_state_ends_near_float32_with_no_wild_move(rule, problem, state_dtype):
    found = GRID["ratios"](rule, problem, state_dtype)
    assert GRID["is_within"](found, state_dtype), found


@fo.rule
def rotated(p, g, s):
    """Keeps its momentum in the parameter's own basis, and its second moment in another."""
    basis = fo.qr(g).Q
    s.m = 0.9 * s.m + g
    s.v = 0.9 * s.v + (basis.mT @ g) ** 2
    return p - basis @ (basis.mT @ s.m * fo.rsqrt(s.v + 1e-12))


@fo.rule
def polar(p, g, s):
    s.m = 0.9 * s.m + g
    u, _, vh = fo.svd(s.m)
    return p - u @ vh


@fo.rule
def later(p, g, s):
    """Adam at first. Only its hundredth step shows the harm."""
    s.m, s.v = fo.lerp(s.m, g, 0.1), fo.lerp(s.v, g * g, 0.1)
    return p - s.m / (fo.sqrt(s.v - s.m**2 if s.t >= 100 else s.v) + 1e-8)


@pytest.mark.parametrize(
    ("rule", "state_dtype", "expected", "reason"),
    [
        (rules.adamw(), "int4", {"exp_avg": "int4", "exp_avg_sq": "int4"}, None),
        (rules.adamw(), "bfloat16", {"exp_avg": "bfloat16", "exp_avg_sq": "bfloat16"}, None),
        (rules.rmsprop(), "int4", {"square_avg": "int4"}, None),
        (rules.adabelief(), "int8", {"exp_avg": "int8", "exp_avg_var": "int8"}, None),
        (OWN["belief"], "int8", {"fast": "int8", "surprise": "int8", "low": "int8"}, None),
        (OWN["deviation"], "bfloat16", {"a": "float32", "b": "float32"}, "a is float32.*difference under a root"),
        (later(), "int8", {"m": "float32", "v": "float32"}, "v is float32.*difference under a root"),
        (OWN["mean_size"], "int4", {"top": "int8", "bottom": "int8"}, "top is int8.*divides it by bottom"),
        (OWN["dual_average"], "int8", {"start": "float32", "total": "float32", "squares": "int8"}, "does not decay"),
        (rules.sgd(momentum=0.9), "int4", {"momentum_buffer": "int4"}, None),
        (rules.sgd(momentum=0.99), "int4", {"momentum_buffer": "int8"}, "slow average, with a decay of 0.99,"),
        (rules.sgd(momentum=0.999), "int8", {"momentum_buffer": "bfloat16"}, "decay of 0.999,"),
        (rules.accumulate(rules.sgd()), "int8", {"accumulate.total": "bfloat16"}, "does not decay"),
        (rules.muon(), "int8", {"momentum_buffer": "bfloat16"}, "matrix product"),
        (rotated(), "bfloat16", {"m": "float32", "v": "bfloat16"}, "m is float32.*rotated"),
        (polar(), "bfloat16", {"m": "float32"}, "goes into svd"),
        (rules.ema(rules.sgd()), "int8", {"ema.average": "float32"}, "copy of the weights"),
        (rules.adam(), {"*/exp_avg_sq": "float32", "*": "int4"}, {"exp_avg": "int8"}, "divides it by exp_avg_sq"),
        (OWN["deviation"], {"0/*": "int8"}, {"a": "float32", "b": "float32"}, "difference"),
        (OWN["deviation"], {"*/a": "int4", "*b": "int8"}, {"a": "int4", "b": "int8"}, None),
        (rules.ema(rules.sgd()), {"*/ema.*": "bfloat16"}, {"ema.average": "bfloat16"}, None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_slot_gets_the_narrowest_sound_format_unless_it_is_named(rule, state_dtype, expected, reason):
    opt = stepped(rule, state_dtype)
    assert formats_in(opt).items() >= expected.items()
    assert re.search(reason, opt.explain()) if reason else "kept wider" not in opt.explain()


def test_a_change_in_mid_run_that_needs_float32_is_refused():
    opt, grad = stepped(rules.rmsprop(), "bfloat16"), np.ones((64, 64), "f")
    with pytest.raises(ValueError, match=r"'square_avg'.*made in bfloat16.*difference.*Nothing was updated"):
        opt.step(grad, centered=True)
    opt.step(grad)
    assert opt.state["0"]["step"] == 2


def test_a_decay_that_warms_up_is_judged_by_the_rules_default():
    assert formats_in(stepped(rules.ademamix(betas=(0.9, 0.999, 0.9)), "int4"))["exp_avg_slow"] == "bfloat16"


def test_each_tensor_is_judged_by_its_own_hyperparameters():
    params = {name: np.ones((64, 64), "f") for name in ("quick", "slow")}
    opt = fo.Optimizer(params, rules.sgd(momentum={"quick": 0.9, "slow": 0.999}), state_dtype="int8", backend="numpy")
    opt.step({name: p.copy() for name, p in params.items()})
    state = opt.state_dict()["state"]
    assert [state[name]["momentum_buffer"].dtype.name for name in params] == ["uint8", "bfloat16"]


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_load_widens_a_slot_that_its_format_would_harm(state_dtype):
    named = stepped(rules.rmsprop(centered=True), {"*/square_avg": "int8", "*/grad_avg": "int8"})
    opt = fo.Optimizer(np.ones((64, 64), "f"), rules.rmsprop(centered=True), state_dtype=state_dtype)
    opt.load_state_dict(named.state_dict())
    assert formats_in(opt) == {"square_avg": "float32", "grad_avg": "float32"}
    np.testing.assert_equal(dict(opt.state["0"]), dict(named.state["0"]))


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        *((kind, {}, torch.bfloat16) for kind in (ft.AdamW, ft.Adam, ft.Adagrad, ft.Adamax, ft.Rprop, ft.Muon)),
        (ft.SGD, {"momentum": 0.99}, torch.bfloat16),
        (ft.RMSprop, {}, torch.bfloat16),
        (ft.RMSprop, {"centered": True}, torch.float32),
    ],
)
def test_a_bfloat16_parameters_state_is_bfloat16_unless_that_would_harm_it(kind, options, dtype):
    param = torch.ones(8, 8, dtype=torch.bfloat16, requires_grad=True)
    optimizer, param.grad = kind([param], **options), torch.ones_like(param)
    optimizer.step()
    assert {value.dtype for value in optimizer.state[param].values() if value.ndim} == {dtype}
