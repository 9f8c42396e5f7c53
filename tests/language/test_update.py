"""`fo.update` gives an inner rule's change, with the digits that `inner(p, g) - p` loses."""

import numpy as np
import pytest
from runtime.common import HOST, Run, ones

import fusedopt as fo

LR, DECAY = 1e-9, 0.25
P, G = np.array([1000.0, -3.0, 0.5]), np.array([1.0, -2.0, 700.0])

# Each inner rule, and its change in a closed form that does not cancel.
CHANGES = [
    (lambda p, g, lr: p, 0 * G),
    (lambda p, g, lr: p - lr, -LR + 0 * G),
    (lambda p, g, lr: p - lr * g, -LR * G),
    (lambda p, g, lr: -lr * g + p, -LR * G),
    (lambda p, g, lr: -(lr * g - p), -LR * G),
    (lambda p, g, lr: -lr * DECAY * p + (p - lr * g), -LR * (G + DECAY * P)),
    (lambda p, g, lr: (1 - lr * DECAY) * p - lr * g, -LR * (G + DECAY * P)),
    (lambda p, g, lr: (p - lr * g) * (1 - lr * DECAY), -LR * (G * (1 - LR * DECAY) + DECAY * P)),
    (lambda p, g, lr: (1 - lr) * (1 - 2 * lr) * p, (2 * LR**2 - 3 * LR) * P),
    (lambda p, g, lr: (p - lr * g) / (1 + lr * DECAY), -LR * (G + DECAY * P) / (1 + LR * DECAY)),
    (lambda p, g, lr: (2 * p - lr * g) / 2, -LR * G / 2),
    (lambda p, g, lr: p * (1 - lr * g), -LR * G * P),
    (lambda p, g, lr: p * fo.exp(-lr * g), np.expm1(-LR * G) * P),
    (lambda p, g, lr: fo.lerp(p, p - g * lr, DECAY), -LR * G * DECAY),
    (lambda p, g, lr: (1 - lr) * p + lr * (p - g), -LR * G),
    (lambda p, g, lr: fo.where(g > 0, p - lr * g, p), np.where(G > 0, -LR * G, 0)),
    (lambda p, g, lr: fo.where(g > 0, p - lr * g, 0), np.where(G > 0, -LR * G, -P)),
    (lambda p, g, lr: fo.clip(p - lr * g, -1, 2000), [-LR, 2, -700 * LR]),
    (lambda p, g, lr: 0.5 * p + g, G - 0.5 * P),
    (lambda p, g, lr: fo.sign(p) * g, np.sign(P) * G - P),
    (lambda p, g, lr: p * p / (g + 1e-8), P * P / (G + 1e-8) - P),
    (lambda p, g, lr: 2.0, 2 - P),
]


@fo.rule
def change(p, g, s, inner):
    return fo.update(inner, p, g)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(("function", "expected"), CHANGES)
def test_the_change_keeps_its_digits(function, expected, dtype, tolerance):
    run = Run(HOST, P.astype(dtype), change(fo.rule(lambda p, g, s, *, lr=LR: function(p, g, lr))()))
    run.step(G.astype(dtype))
    np.testing.assert_allclose(run.params, expected, rtol=tolerance)


def test_the_inner_rule_keeps_its_state_and_takes_overrides(backend):
    doubled = fo.rule(lambda p, g, s, inner: p + 2 * fo.update(inner, p, g, lr=inner.lr / 2))
    runs = [Run(backend, P, rule) for rule in (fo.rules.adamw(lr=0.1), doubled(fo.rules.adamw(lr=0.1)))]
    for run in runs:
        for step in range(3):
            run.step(G * (-2) ** step)
    np.testing.assert_allclose(runs[1].params, runs[0].params, rtol=1e-13)


def test_the_change_is_from_the_weights_that_the_inner_rule_is_given():
    run = Run(HOST, P, fo.rule(lambda p, g, s, inner: fo.update(inner, 3 * p, g))(fo.rules.sgd(lr=LR)))
    run.step(G)
    np.testing.assert_allclose(run.params, -LR * G, rtol=1e-14)


def test_a_change_that_is_the_same_everywhere_still_counts_for_each_element():
    total = fo.rule(lambda p, g, s, inner: fo.sum(fo.update(inner, p, g)))
    run = Run(HOST, P, total(fo.rule(lambda p, g, s: p - 2)()))
    run.step(G)
    assert (run.params == -6).all()


def test_the_result_of_inner_in_place_of_inner_is_refused():
    with pytest.raises(fo.RuleError, match=r"Write fo.update\(inner, p, g\)"):
        fo.Optimizer(ones(3), fo.rule(lambda p, g, s, inner: fo.update(inner(p, g), p, g))(fo.rules.sgd()))
