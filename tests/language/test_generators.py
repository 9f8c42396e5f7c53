"""A number from Python's or NumPy's generators would be the same on every step, so drawing one is refused."""

import random
from random import gauss

import numpy as np
import pytest

import fusedopt as fo

NEW, OLD, PLAIN = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
draw = NEW.normal


def helper():
    return np.random.rand()


DRAWING = [
    lambda p, g, s: p - np.random.normal() * g,
    lambda p, g, s: p - random.random() * g,
    lambda p, g, s: p - gauss(0, 1) * g,
    lambda p, g, s: p - NEW.normal() * g,
    lambda p, g, s: p - OLD.normal() * g,
    lambda p, g, s: p - draw() * g,
    lambda p, g, s: p - helper() * g,
    lambda p, g, s: p - g if PLAIN.random() < 0.5 else p,
]


@pytest.mark.parametrize("function", DRAWING)
def test_a_draw_is_refused_with_the_rules_line(function):
    with pytest.raises(fo.RuleError, match=rf"py:{function.__code__.co_firstlineno}: this rule draws.*fo.uniform\(\)"):
        fo.Optimizer(np.ones(3), fo.rules.clip_by_value(fo.rule(function)()))


def test_a_rule_may_name_a_generator_that_it_does_not_draw_from():
    p = np.ones(3)
    fo.Optimizer(p, fo.rule(lambda p, g, s, *, noisy=False: p - (NEW.normal() if noisy else 2) * g)).step(np.ones(3))
    assert (p == -1).all()
