"""Random rules, wrappers, arrays and options agree with the float64 model. `tools/soak.py` runs many more."""

from collections import Counter

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from properties.cases import Case, Gradient, Group, Setup, Step, Tensor, draw_case
from properties.shrink import as_program, failure_of, shrink
from properties.trial import run_case

import fusedopt as fo

MOMENTUM = """\
def first(p, g, s, *, lr=0.1, k=2, mask=1.0):
    s.m = 0.9 * s.m + g
    return p - lr * s.m"""


@pytest.mark.parametrize(
    ("name", "large", "count"),
    [("numpy", False, 16), ("llvm", False, 12), ("llvm", True, 2), ("opencl", False, 2), ("cuda", False, 2)],
)
def test_each_case_agrees_with_the_model_or_is_refused_by_name(name, large, count):
    tally = Counter()

    # A smaller seed is not a smaller case, so shrinking is left to the soak tool.
    @settings(max_examples=count, phases=[Phase.generate])
    @given(st.integers(0, 199))
    def check(seed):
        case = draw_case(seed, name, large)
        note(as_program(case))
        tally.update(run_case(case))

    check()
    assert tally["tight arrays"] > tally["arrays"] / 2, "the model's bounds are too wide to show much"


@pytest.mark.parametrize(("name", "team", "seeds"), [("numpy", 4, range(5)), ("opencl", 8, [4]), ("opencl", 64, [23])])
def test_each_case_agrees_with_the_model_in_the_loops_of_a_gpu(name, team, seeds):
    tally = sum((run_case(draw_case(seed, name, team=team)) for seed in seeds), Counter())
    assert tally["tight arrays"] > tally["arrays"] / 2, "the model's bounds are too wide to show much"


def test_an_error_of_one_part_in_100_000_is_found_and_shrunk(monkeypatch):
    step = fo.Optimizer.step
    monkeypatch.setattr(fo.Optimizer, "step", lambda opt, grads, **_: step(opt, grads, grad_scale=1.00001))
    tensors = {"g0_t0": Tensor((5, 7), layout="fortran"), "g0_t1": Tensor((9,))}
    steps = (Step(dict.fromkeys(tensors, Gradient())),) * 3
    case = Case(0, MOMENTUM, tensors, (Group(("first",)),), steps, {"seed": 1}, Setup("numpy"), Setup("numpy"))

    smallest, error = shrink(case, failure_of(case), seconds=60)

    assert (len(smallest.steps), len(smallest.tensors), smallest.options) == (1, 1, {})
    with pytest.raises(AssertionError, match=r"the state \[g0_t. m\].* out of bounds"):
        exec(as_program(smallest), {})
    assert "out of bounds" in str(error)
