"""A copy of the weights stays wide, whichever step first stores it."""

import copy

import numpy as np
import pytest
from pytorch.twins import assert_unchanged, make_params, params_of, run, snapshot

import fusedopt as fo
import fusedopt.torch as ft


@fo.rule
def anchored(p, g, s, *, how="branch", now=False, pull=0.0):
    s.init(anchor=0.0)
    if how == "branch" and s.t % 3 == 0:
        s.anchor = p
    elif how == "chain":
        if s.t == 1:
            s.anchor = 0 * g
        elif s.t == 3:
            s.anchor = p
        else:
            s.anchor = s.anchor - 0.01 * g
    elif how == "where":
        s.anchor = fo.where(s.t == 3, p, s.anchor - 0.01 * g)
    elif how == "average":
        s.anchor = fo.lerp(s.anchor, p - 0.01 * g, 1 / s.t)
    elif (how == "flag" and now) or (how == "number" and pull > 0):
        s.anchor = p
    return p - 0.01 * g + 0.1 * (s.anchor - p)


def stepped(rule, steps, **options):
    p = np.random.default_rng(0).normal(size=4096).astype("f")
    opt = fo.Optimizer(p, rule, backend="numpy", **options)
    for step in range(1, steps + 1):
        grad = np.random.default_rng(step).normal(size=p.shape).astype("f")
        opt.step(grad, **{"now": step == 3, "pull": float(step == 3)} if "now" in opt.hyper else {})
    return p, opt


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("how", ["branch", "chain", "where", "average", "flag", "number"])
def test_a_later_copy_gives_the_bits_of_wide_state(how, state_dtype):
    np.testing.assert_array_equal(
        stepped(anchored(how=how), 5, state_dtype=state_dtype)[0], stepped(anchored(how=how), 5)[0]
    )


@fo.rule
def lazy(p, g, s):
    s.init(curvature=1.0)
    if s.t % 3 == 0:
        s.curvature = fo.lerp(s.curvature, g**2, 0.5)
    new = p - 0.01 * g / s.curvature
    s.last_update = new - p
    return new


@pytest.mark.parametrize(
    ("rule", "narrow"),
    [
        (lazy(), {"curvature", "last_update"}),
        (fo.rules.sophia(), {"exp_avg", "hessian_avg"}),
        (fo.rules.adam(weight_decay=0.1), {"exp_avg", "exp_avg_sq"}),
        (fo.rules.accumulate(fo.rules.sgd(momentum=0.9, weight_decay=0.1), k=3), {"momentum_buffer"}),
    ],
    ids=["lazy", "sophia", "decay", "accumulate"],
)
def test_other_state_is_narrow_though_it_waits_or_depends_on_the_weights(rule, narrow):
    state = stepped(rule, 4, state_dtype="bfloat16")[1].state["0"]
    assert {state[name].dtype.name for name in narrow} == {"bfloat16"}


def test_a_wide_checkpoints_copy_stays_wide_under_narrow_state():
    p, wide = stepped(anchored(how="chain"), 4)
    narrow = fo.Optimizer(p, anchored(how="chain"), backend="numpy", state_dtype="int8")
    narrow.load_state_dict(wide.state_dict())
    np.testing.assert_array_equal(narrow.state["0"]["anchor"], wide.state["0"]["anchor"])


@pytest.mark.parametrize(("kind", "arguments"), [(ft.ASGD, {"t0": 1}), (ft.Optimizer, {"rule": anchored(how="chain")})])
def test_a_torch_optimizer_resumes_with_its_copy_wide(kind, arguments):
    first = run(kind(make_params([(64, 64)]), state_dtype="int8", **arguments), 4)
    second = kind(copy.deepcopy(params_of(first)), state_dtype="int8", **arguments)
    second.load_state_dict(first.state_dict())
    assert_unchanged(second, snapshot(first))
    assert not any(":" in key for key in second.state_dict()["state"][0])
