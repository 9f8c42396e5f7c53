"""Wrappers: their names, counts, overrides and view of the inner rule, and evaluation weights."""

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, momentum, ones, overwrite

import fusedopt as fo


@fo.rule
def doubled(p, g, s, inner, *, factor=2.0):
    s.m += g
    s.report("seen", g)
    return inner(p, g * factor)


@fo.rule
def every(p, g, s, inner, *, k=2):
    return p if s.t % k else inner(p, g)


@fo.rule
def trailing(p, g, s, inner, *, shift=0.0):
    s.init(previous=p)
    if s.evaluating:
        return s.previous + shift
    s.previous = p
    return inner(p, g)


def test_a_wrapper_fuses_and_its_names_carry_its_own(backend):
    run = Run(backend, ones(2), doubled(doubled(momentum(), factor=3.0)))
    assert dict(run.opt.hyper) == {"lr": 0.5, "beta": 0.5, "doubled.factor": 3.0, "doubled_2.factor": 2.0}
    assert run.step(floats(1, 2), **{"doubled_2.factor": 4.0}) == {"seen": 3 + 12}
    counts = dict.fromkeys(["step", "doubled.step", "doubled_2.step"], 1)
    assert_same(run.state["0"], counts | {"m": floats(12, 24), "doubled.m": floats(4, 8), "doubled_2.m": floats(1, 2)})
    assert [kernel.bytes_per_element for kernel in run.opt.kernels()][0] == 36  # noqa: RUF015
    with run.refuses(ValueError, "Did you mean 'doubled.factor'"):
        run.step(ones(2), factor=1.0)


def test_each_layer_counts_the_steps_on_which_it_ran():
    counting = fo.rule(lambda p, g, s: s.t)
    run = Run(HOST, [ones(1), ones(1)], every(every(counting(), k=3)))
    run.step([ones(1), ones(1)], times=7)
    run.step([ones(1), None], times=6)
    assert_same(run.params, [floats(2), floats(1)])
    assert run.state["0"] == {"every_2.step": 13, "every.step": 6, "step": 2}
    assert run.state["1"] == {"every_2.step": 7, "every.step": 3, "step": 1}


def test_an_inner_rules_state_starts_when_it_first_runs():
    @fo.rule
    def anchored(p, g, s):
        s.init(anchor=p, base=7.0)
        return s.anchor + s.base

    run = Run(HOST, ones(1), every(anchored()))
    run.step(ones(1))
    run.live[:] = 5
    run.step(ones(1), times=3)
    assert run.params == 12


def test_an_override_holds_for_that_call_and_may_vary_by_element(backend):
    @fo.rule
    def overriding(p, g, s, inner):
        moved = inner(p, g, lr=inner.lr * fo.amax(abs(p)) * abs(g), beta=0)
        s.rate = inner.lr
        return moved

    run = Run(backend, floats(1, 2), overriding(momentum()))
    run.step(floats(1, -3))
    assert_same((run.params, run.state["0"]["overriding.rate"]), (floats(0, 11), floats(0.5, 0.5)))
    with run.refuses(ValueError, "lr must not be negative"):
        run.step(ones(2), lr=-1.0)


def test_overrides_and_reads_reach_through_other_wrappers():
    @fo.rule
    def outer(p, g, s, inner):
        return inner(p, g, lr=inner.factor, factor=inner.lr * 8) + 1000 * inner.t

    run = Run(HOST, floats(0), outer(doubled(momentum())))
    run.step(ones(1))
    assert run.params == 1000 - 2 * 4


def test_inner_state_is_old_before_the_call_and_new_after_it(backend):
    @fo.rule
    def watching(p, g, s, inner):
        s.before = inner.m
        moved = inner(p, g)
        s.after = inner.m
        return moved

    run = Run(backend, ones(1), watching(momentum()))
    run.step(floats(4), times=2)
    assert (run.state["0"]["watching.before"], run.state["0"]["watching.after"]) == (4, 6)


def test_wrappers_nest_deeply():
    rule = momentum(lr=1.0)
    for _ in range(60):
        rule = fo.rule(lambda p, g, s, inner: inner(p, g + 1))(rule)
    run = Run(HOST, floats(0), rule)
    run.step(floats(0))
    assert run.params == -60


def test_a_nest_that_python_cannot_follow_is_a_rule_error():
    rule = momentum()
    for _ in range(1000):
        rule = fo.rule(lambda p, g, s, inner: inner(p, g))(rule)
    with pytest.raises(fo.RuleError):
        fo.Optimizer(ones(1), rule)


def test_evaluation_weights_are_lent_and_the_weights_come_back_bit_for_bit(backend):
    odd = np.array([0x7FC01234, 0x80000000, 1, 0x40000000], np.uint32).view(np.float32)
    run = Run(backend, {"a": floats(1, 2, 3, 4), "b": ones(4)}, {"a": trailing(momentum()), "b": momentum()})
    run.step({"a": ones(4), "b": ones(4)})
    overwrite(run.live["a"], odd)
    with run.refuses(ZeroDivisionError, "division"), run.opt.evaluating():
        with run.opt.evaluating():
            pass
        assert_same(run.params, {"a": floats(1, 2, 3, 4), "b": ones(4) / 2})
        raise ZeroDivisionError("division")
    assert run.params["a"].tobytes() == odd.tobytes()


def test_no_kind_of_step_is_taken_while_evaluating(backend):
    run = Run(backend, ones(4), trailing(momentum()))
    g = run.put(ones(4))
    bound = run.opt.bind(g)
    bound()
    with run.opt.evaluating():
        for step in (lambda: run.opt.step(g), lambda: run.opt.updates(g), bound):
            with run.refuses(RuntimeError, "evaluating"):
                step()
    bound()
    assert_same(run.params, ones(4) * -0.25)


def test_the_outermost_rule_that_asks_decides_and_nothing_is_stored():
    run = Run(HOST, ones(1), doubled(trailing(trailing(momentum(), shift=100.0), shift=10.0)))
    with run.changes_nothing(), run.opt.evaluating():
        assert run.params == 11
    run.live[:] = 2
    run.step(ones(1))
    with run.changes_nothing(), run.opt.evaluating():
        assert run.params == 12


def test_evaluation_weights_may_use_reductions_counts_and_masks():
    @fo.rule
    def centred(p, g, s, *, mask=1.0):
        return mask * (p - fo.mean(p, per="model")) * s.t if s.evaluating else p

    params = [floats(1, 2), floats(6)]
    run = Run(HOST, params, centred(mask=[floats(1, 0), floats(1)]))
    run.step(params, times=2)
    with run.changes_nothing(), run.opt.evaluating():
        assert_same(run.params, [floats(-4, 0), floats(6)])
