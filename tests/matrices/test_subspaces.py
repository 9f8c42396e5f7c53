"""`fo.update` with values of another shape runs the inner rule as if those were a parameter."""

import numpy as np
import pytest
from matrices.eager import randoms
from runtime.common import HOST, Run
from support import Backend

import fusedopt as fo

INTERPRETER = Backend("numpy")
SHAPE, RULES = (4, 6), fo.rules


@fo.rule
def first_rows(p, g, s, inner, *, rows=2, start=1):
    if s.t < start:
        return p
    return p + fo.concatenate([fo.update(inner, p[:rows], g[:rows]), np.zeros_like(p[rows:])])


def assert_like_a_parameter(backend, inner, rows=2, start=1, outer=None):
    wrapped = outer or (lambda rule: rule)
    (p,) = randoms([SHAPE])
    run, alone = Run(backend, p.copy(), wrapped(first_rows(inner, rows=rows, start=start))), p[:rows].copy()
    reference = fo.Optimizer(alone, wrapped(inner), backend="numpy")
    for step in range(1, 5):
        (g,) = randoms([SHAPE], step)
        run.step(g)
        if step >= start:
            reference.step(g[:rows])
    np.testing.assert_allclose(run.params, np.concatenate([alone, p[rows:]]), rtol=1e-9)
    for name, expected in reference.state["0"].items() if outer is None else ():
        assert np.shape(run.state["0"][name]) == np.shape(expected)
        np.testing.assert_allclose(run.state["0"][name], expected, rtol=1e-9, err_msg=name)
    return run


def test_adam_in_a_subspace_on_every_back_end(backend):
    assert_like_a_parameter(backend, RULES.adamw(lr=0.1))


@pytest.mark.parametrize("rows", [1, 3, 4])  # one row would also broadcast to the parameter
@pytest.mark.parametrize(
    "inner",
    [
        RULES.adafactor(),
        RULES.rowwise_adagrad(),
        RULES.prodigy(),
        RULES.muon(ns_steps=1),
        RULES.cautious(RULES.lookahead(RULES.lamb(), k=2)),
        RULES.accumulate(RULES.schedule_free_adamw()),
    ],
    ids=lambda rule: repr(rule).partition("(")[0],
)
def test_state_of_every_extent_follows_the_shape(inner, rows):
    assert_like_a_parameter(INTERPRETER, inner, rows)


def test_a_wrapper_may_leave_its_inner_rule_out_at_first():
    assert_like_a_parameter(INTERPRETER, RULES.schedule_free_adamw(), start=3)


def test_a_wrapper_outside_may_leave_both_out():
    assert_like_a_parameter(INTERPRETER, RULES.adamw(), outer=RULES.accumulate)


@pytest.mark.parametrize("start", [1, 3])
def test_evaluation_weights_in_a_subspace_are_not_the_parameters(start):
    (p,) = randoms([SHAPE])
    opt = fo.Optimizer(p, first_rows(RULES.schedule_free_adamw(), start=start), backend="numpy")
    for step in range(4):
        opt.step(*randoms([SHAPE], step))
        trained = p.copy()
        with opt.evaluating():
            np.testing.assert_equal(p, trained)


def test_a_subspace_of_a_subspace_and_a_single_number():
    scaled = fo.rule(lambda p, g, s, inner: p * (1 + fo.update(inner, 0, fo.sum(p * g))))
    run = assert_like_a_parameter(INTERPRETER, scaled(RULES.adam(lr=0.1)))
    assert run.state["0"]["exp_avg"].shape == ()


def test_noise_has_the_shape_and_the_wrapper_gets_the_new_state():
    @fo.rule
    def noisy(p, g, s):
        s.last = fo.uniform()
        return p

    run = Run(HOST, np.zeros(SHAPE), fo.rule(lambda p, g, s, inner: (fo.update(inner, 0, g.mT) + inner.last).mT)(noisy))
    run.step(np.ones(SHAPE))
    assert len(np.unique(run.params)) == 24 and (run.params == run.state["0"]["last"].T).all()


def test_a_small_change_keeps_its_digits():
    run = Run(
        HOST, np.full(SHAPE, 1e3), fo.rule(lambda p, g, s, inner: fo.update(inner, p.mT, g.mT).mT)(RULES.sgd(lr=1e-12))
    )
    run.step(np.ones(SHAPE))
    np.testing.assert_allclose(run.params, -1e-12, rtol=1e-14)


def test_a_wrapper_can_ask_whether_the_inner_rule_has_a_name():
    rule = fo.rule(lambda p, g, s, inner: inner(p, g) + getattr(inner, "momentum", 5) + hasattr(inner, "exp_avg"))
    for inner, expected in [(RULES.sgd(momentum=0.5), 0.5), (RULES.adam(), 6)]:
        run = Run(INTERPRETER, np.zeros(2), rule(inner))
        run.step(np.zeros(2))
        assert (run.params == expected).all()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda p, g, s, inner: fo.update(inner, p, g.mT), r"\(4, 6\) and a g of shape \(6, 4\).*give 0 for p"),
        (lambda p, g, s, inner: inner(p.mT, g.mT), "without fo.update"),
        (lambda p, g, s, inner: inner.exp_avg + fo.update(inner, 0, g[:1]), "read before fo.update"),
    ],
)
def test_mistakes_are_refused_at_their_line(function, advice):
    with pytest.raises(fo.RuleError, match=advice) as caught:
        fo.Optimizer(np.ones(SHAPE), fo.rule(function)(RULES.adam()))
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
