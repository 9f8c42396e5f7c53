"""State takes its start on the first step that uses it, whatever was planned, shown or skipped before."""

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, momentum, ones

import fusedopt as fo

LOOKS = {
    "explain": lambda run, grads: run.opt.explain(),
    "bind": lambda run, grads: run.opt.bind(run.put(grads)),
    "skip": lambda run, grads: run.step([grad * np.inf for grad in grads]),
}


@pytest.mark.parametrize("look", LOOKS)
def test_the_models_state_starts_when_its_group_first_steps(backend, look):
    @fo.rule
    def doubling(p, g, s):
        s.init(d=5.0, per="model")
        s.d *= 2
        return s.d

    run = Run(backend, [ones(1), ones(1)], {"0": doubling(), "1": momentum()}, skip_nonfinite=True)
    LOOKS[look](run, [ones(1), ones(1)])
    run.step([None, ones(1)])
    assert list(run.state["0"]) == ["step"]
    run.step([ones(1), ones(1)])
    assert run.params[0] == 10


@pytest.mark.parametrize("look", LOOKS)
def test_state_of_a_path_that_was_only_planned_is_not_started(look):
    @fo.rule
    def optional(p, g, s, *, start="weights"):
        if start is None:
            return p
        s.init(z=p if start == "weights" else 5.0)
        s.z += 1
        return s.z

    run = Run(HOST, [ones(1)], optional(), skip_nonfinite=True)
    LOOKS[look](run, [ones(1)])
    run.step([ones(1)], start=None)
    assert list(run.opt.state_dict()["state"]["0"]) == ["step"]
    with run.refuses(fo.RuleError, "takes its start on the first step"):
        run.step([ones(1)])
    run.step([ones(1)], start="number")
    assert run.params[0] == 6


@fo.rule
def from_largest(p, g, s):
    s.init(d=fo.amax(p, per="model"), per="model")
    s.d += 1
    return s.d


@pytest.mark.parametrize("first", [None, ones(1)])
def test_a_latecomer_cannot_start_the_models_state_again(first):
    run = Run(HOST, [floats(10), floats(100)], from_largest())
    run.step([ones(1), None])
    with run.refuses(fo.RuleError, "\"1\" would start the state 'd' again"):
        run.step([first, ones(1)])


def test_the_models_state_starts_once_behind_a_wrapper_that_waits():
    run = Run(HOST, [floats(10), floats(100)], fo.rules.accumulate(from_largest()))
    run.step([ones(1), ones(1)], times=4)
    assert_same(run.params, [floats(102), floats(102)])


def test_a_start_that_was_cut_short_is_written_again(monkeypatch):
    @fo.rule
    def starting(p, g, s, *, start=0.0):
        s.init(m=start)
        return s.m

    run = Run(HOST, ones(1), starting())

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.opt._runtime.backend, "end", interrupt)
        run.step(ones(1), start=5.0)
    run.step(ones(1))
    assert run.params == 0
