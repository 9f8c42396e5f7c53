"""A bad rule is refused with the user's line and what to write instead."""

import functools
import math
import re

import numpy as np
import pytest
from runtime.common import HOST, Run, momentum, ones

import fusedopt as fo

# One rule a line, so that the line of the lambda is the line of the fault.
BAD = [
    (lambda p, g, s: p if g > 0 else g, "fo.where"),
    (lambda p, g, s: p if fo.norm(g) > 1 else g, "fo.where"),
    (lambda p, g, s: p if fo.sum(g, per="model") else g, "fo.where"),
    (lambda p, g, s: p if s.m else g, "fo.where"),
    (lambda p, g, s: (s.init(x=0.0, per="tensor"), p if s.x else g)[1], "fo.where"),
    (lambda p, g, s: p if fo.uniform() < 0.5 else g, "fo.where"),
    (lambda p, g, s: max(p, g), "fo.maximum"),
    (lambda p, g, s: fo.where(0 < g < 1, p, g), "&"),
    (lambda p, g, s: math.sqrt(g), "fo.sqrt"),
    (lambda p, g, s, lr=1.0: p * math.exp(lr), "fo.exp"),
    (lambda p, g, s: p * math.floor(s.t), "fo.floor"),
    (lambda p, g, s: p * int(s.t), "fo.floor"),
    (lambda p, g, s: round(g), "fo.floor"),
    (lambda p, g, s, k=2.5: sum(g for _ in range(k)), "k is used as an integer, but is 2.5"),
    (lambda p, g, s: [p, g][s.t], "plain integer"),
    (lambda p, g, s: [*g], "fo.sum"),
    (lambda p, g, s: g.sqrt(), "fo.sqrt"),
    (lambda p, g, s: g.mean(dim=1), r"no \.mean.*fo\.mean"),
    (lambda p, g, s: g.abs(), r"Write abs\(x\)"),
    (lambda p, g, s: g.clamp_(min=0), "fo.clip"),
    (lambda p, g, s: s.m.mul_(0.9), "operators"),
    (lambda p, g, s: g / p.numel(), "p.size"),
    (lambda p, g, s: g.view(-1), "x.reshape"),
    (lambda p, g, s: g.erf(), "Build it from arithmetic"),
    (lambda p, g, s: fo.max(g), "no fo.max.*fo.maximum.*fo.amax"),
    (lambda p, g, s: fo.mean(g, axis=-1), 'per="row" reduces the last axis'),
    (lambda p, g, s: g * math.cos(s.t), "schedule"),
    (lambda p, g, s: s["m"], "not a dict"),
    (lambda p, g, s: p if "m" in s else g, "s.t == 1"),
    (lambda p, g, s: p if len(s) else g, "s.t == 1"),
    (lambda p, g, s: p & g, "brackets"),
    (lambda p, g, s: np.tan(g), "np.tan is not part"),
    (lambda p, g, s: np.asarray(g), "NumPy array"),
    (lambda p, g, s: np.sum(g, axis=0), "per="),
    (lambda p, g, s: np.add(p, g, out=p), "plain call"),
    (lambda p, g, s: p * np.ones(3), "as a hyperparameter"),
    (lambda p, g, s: np.ones(3) * p, "as a hyperparameter"),
    (lambda p, g, s: p * "2", "str"),
    (lambda p, g, s: p * 1j, "complex"),
    (lambda p, g, s: p + None, "NoneType"),
    (lambda p, g, s: p * undefined, "undefined"),  # noqa: F821
    (lambda p, g, s: None, "must return the new p"),
    (lambda p, g, s: (p, s), "must return the new p"),
    (lambda p, g, s: (setattr(s, "moment", g), p - s.momnet)[1], "momnet.*Did you mean 'moment'"),
    (lambda p, g, s: p / s.step, "s.t"),
    (lambda p, g, s: (s.m, s.init(m=1.0)), "at the top"),
    (lambda p, g, s: (s.init(m=1.0), s.init(m=2.0)), "once"),
    (lambda p, g, s: s.init(m=p, per="tensor"), "Reduce it first"),
    (lambda p, g, s: (s.init(r=0.0, per="tensor"), setattr(s, "r", g)), "each tensor.*each element"),
    (lambda p, g, s: s.init(t=1.0), "reserved"),
    (lambda p, g, s: s.report(g, "size"), "needs a name"),
    (lambda p, g, s: fo.sum(g, per="rows"), "'rows' is not an extent"),
    (lambda p, g, s: fo.sum(g, per=True), "not an extent"),
    (lambda p, g, s: fo.sum(g, per="row"), r'"bias" has shape \(3,\).*p.ndim'),
    (lambda p, g, s: fo.mean(g, per="column"), r'"bias" has shape \(3,\)'),
    (lambda p, g, s: fo.norm(g, per=1), "2 or more axes"),
    (lambda p, g, s: s.init(r=0.0, per=-2), "2 or more axes"),
    (lambda p, g, s: functools.reduce(lambda x, _: x * g + p, range(10**9), p), "more than 5,000 operations"),
    (lambda p, g, s: next(x for x in iter(lambda: s.t, None) if x < 0), "Does this loop end"),
    (lambda p, g, s, inner: inner(inner(p, g), g), "inner is called twice"),
    (lambda p, g, s, inner: inner(p, g, lrr=1.0), "Did you mean 'lr'"),
    (lambda p, g, s, inner: inner(p, g) + inner.velocity, "no hyperparameter or state 'velocity'"),
    (lambda p, g, s, inner: setattr(inner, "lr", 1.0), r"inner\(p, g, lr=...\)"),
    (lambda p, g, s, inner: inner(g), "missing 1 required"),
]


@pytest.mark.parametrize(("function", "advice"), BAD)
def test_a_bad_rule_is_refused_at_its_line(function, advice):
    inner = [momentum()] * ("inner" in function.__code__.co_varnames)
    with pytest.raises(fo.RuleError, match=advice) as caught:
        fo.Optimizer({"bias": ones(3)}, fo.rule(function)(*inner))
    place, line = str(caught.value).splitlines()
    assert re.search(advice, place)  # the quoted line holds the pattern too
    assert place.startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert line.strip().startswith("(lambda p, g, s")


@pytest.mark.parametrize("name", ["t", "step", "init", "report", "evaluating"])
def test_reserved_names_cannot_be_assigned(name):
    with pytest.raises(fo.RuleError, match=f"s.{name} is reserved"):
        fo.Optimizer(ones(3), fo.rule(lambda p, g, s: setattr(s, name, g))())


def test_a_fault_in_a_helper_is_reported_at_the_helpers_line():
    def helper(x):
        return math.log(x)

    with pytest.raises(fo.RuleError, match=re.escape("return math.log(x)")):
        fo.Optimizer(ones(3), fo.rule(lambda p, g, s: helper(g))())


def test_a_fault_on_a_late_branch_leaves_the_optimizer_usable(backend):
    @fo.rule
    def mistyped(p, g, s, *, wrong=True):
        if wrong and s.t > 1:
            return p - s.velocity
        return p + g

    run = Run(backend, np.ones(3), mistyped())
    run.step(np.ones(3))
    for _ in range(2):
        with run.refuses(fo.RuleError, "s.velocity is read but never assigned"):
            run.step(np.ones(3))
    run.step(np.ones(3), wrong=False)
    assert (run.params == 3).all()


@pytest.mark.parametrize("declared", [False, True])
def test_state_that_only_some_steps_assign_works_once_it_is_declared_as_advised(declared):
    @fo.rule
    def anchored(p, g, s):
        if declared:
            s.init(anchor=0.0)
        if s.t == 1:
            s.anchor = g
        return p + s.anchor

    run = Run(HOST, np.zeros(3), anchored())
    run.step(np.full(3, 2.0))
    if declared:
        run.step(np.ones(3))
        assert (run.params == 4).all()
    else:
        with run.refuses(fo.RuleError, r"only some steps assign it, put s.init\(anchor=0.0\) at the top"):
            run.step(np.ones(3))


def test_a_wrong_extent_is_traced_to_its_reduction():
    @fo.rule
    def crossed(p, g, s):
        s.init(v=0.0, per="row")
        s.v += fo.mean(g * g, per="column")
        return p

    with pytest.raises(fo.RuleError, match=r"each row, but is given one for each column, through sum\(g \* g\)"):
        fo.Optimizer(ones(2, 3), crossed())


def test_state_keeps_one_extent():
    @fo.rule
    def fickle(p, g, s, *, per="tensor"):
        s.init(v=0.0, per=per)
        s.v += 1
        return p

    run = Run(HOST, ones(2, 3), fickle())
    run.step(ones(2, 3))
    with run.refuses(ValueError, "'v' of \"0\".*each tensor.*each row"):
        run.step(ones(2, 3), per="row")


def test_traced_values_do_not_outlive_their_trace():
    class Leak:
        pass

    @fo.rule
    def leaky(p, g, s):
        if s.t > 1:
            return p - Leak.previous
        Leak.previous = g
        return p

    run = Run(HOST, ones(3), leaky())
    run.step(ones(3))
    with run.refuses(fo.RuleError, "earlier trace.*s.name"):
        run.step(ones(3))
    for outside in (lambda: Leak.previous + 1, fo.uniform, lambda: fo.sum(1.0)):
        with pytest.raises(fo.RuleError, match="only inside a rule"):
            outside()


def test_a_rule_that_calls_itself_without_end_is_a_rule_error():
    def endless(p, g, s):
        return endless(p, g, s)

    with pytest.raises(fo.RuleError, match="return endless"):
        fo.Optimizer(ones(3), fo.rule(endless)())


def test_evaluation_weights_cannot_use_the_gradient():
    run = Run(HOST, ones(3), fo.rule(lambda p, g, s: p - g if s.evaluating else p)())
    with run.refuses(fo.RuleError, "no gradient while evaluating"), run.opt.evaluating():
        pass


@pytest.mark.parametrize(
    "function", [lambda p, g: p, lambda p, g, s, inner, lr: p, lambda *args: 0, lambda p, g, s, **hyper: p]
)
def test_a_wrong_signature_is_refused(function):
    with pytest.raises(fo.RuleError, match=rf"test_bad_rules.py:{function.__code__.co_firstlineno}: a rule"):
        fo.rule(function)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.rule(3), "function or a lambda"),
        (lambda: momentum(0.1), "by name"),
        (lambda: momentum(bta=0.1), "Did you mean 'beta'"),
        (lambda: momentum(momentum()), "wraps no inner rule"),
        (lambda: fo.rule(lambda p, g, s, *, lr: p)(), "needs a value for 'lr'"),
        (lambda: fo.rules.ema(), "give it one inner rule"),
        (lambda: fo.rules.ema(0.9), "give it one inner rule"),
        (lambda: fo.Optimizer(ones(1), fo.rules.ema), "give it one inner rule"),
        (lambda: fo.Optimizer(ones(1), lambda p, g, s: p), "@fo.rule"),
        (lambda: fo.Optimizer(ones(1), "adam"), "expected a rule"),
    ],
)
def test_a_rule_that_is_bound_wrongly_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()
