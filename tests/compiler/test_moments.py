"""Which state a block-wise format must never round to zero."""

import numpy as np
import pytest

import fusedopt as fo
from fusedopt import rules


def kept_beside_an_outlier(rule):
    """The slots in which the small neighbours of a huge gradient are still not zero."""
    g = np.resize(np.float32([1e12, *[1e-3] * 15]), 4096)
    opt = fo.Optimizer(np.ones_like(g), rule, state_dtype={"*/[a-z]*": "int4_unscaled"}, backend="numpy")
    opt.step(g)
    narrow = [key.removesuffix(":int4") for key in opt.state_dict()["state"]["0"] if key.endswith(":int4")]
    return {slot for slot in narrow if opt.state["0"][slot].all()}


@fo.rule
def late_division(p, g, s):
    """Divides only on the next step, by another slot that is made from this one."""
    update = s.m / s.root
    s.root = s.v**0.5
    s.v = 0.9 * s.v + 0.1 * fo.maximum(g, 0) * fo.maximum(g, 0)
    s.m = 0.9 * s.m + abs(g)
    return p - fo.where(s.t > 2, update, 0)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (rules.sgd(momentum=0.9), set()),
        (rules.lion(), set()),
        (rules.adamw(amsgrad=True), {"exp_avg_sq", "max_exp_avg_sq"}),
        (rules.adam(weight_decay=0.1, maximize=True), {"exp_avg_sq"}),
        (rules.adamax(), {"exp_inf"}),
        (rules.adagrad(), {"sum"}),
        (rules.rmsprop(centered=True), {"square_avg"}),
        (rules.adadelta(), {"square_avg", "acc_delta"}),
        (rules.adabelief(), {"exp_avg_var"}),
        (rules.yogi(), {"exp_avg_sq"}),
        (rules.clip_by_value(rules.lamb(), low=-1e11, high=1e11), {"exp_avg_sq"}),
        (rules.clip_by_global_norm(rules.adamw(), max_norm=1e13), {"exp_avg_sq"}),
        (late_division(), {"v"}),
    ],
    ids=lambda value: "" if isinstance(value, set) else repr(value)[:30],
)
def test_second_moments_are_raised_and_all_else_may_become_zero(rule, expected):
    assert kept_beside_an_outlier(rule) == expected
