"""Each operator and function means what NumPy's does."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, momentum, ones

import fusedopt as fo

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = [0.0, -0.0, 0.25, -0.5, 1.0, -1.0, 2.0, -2.5, 3.0, 7.75, np.inf, -np.inf, np.nan]
NAMES = ["sqrt", "square", "exp", "log", "log1p", "expm1", "tanh", "sign", "copysign", "floor", "minimum", "maximum"]
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in [*NAMES, "clip", "where", "isfinite"]},
    atan2=np.arctan2,
    rsqrt=lambda x: 1 / np.sqrt(x),
    lerp=lambda a, b, w: a + w * (b - a),
)


def exact(m, a, b):
    operators = [a + b, a - b, a * b, a / b, a // b, a % b, -a, +a, abs(a), a**2, a**-1]
    reflected = [2 + a, 2 - a, 2 * a, 2 / a, 7 // a, 7 % a, np.float32(3) * a, np.int8(3) - a]
    comparisons = [a < b, a <= b, a > b, a >= b, a == b, a != b]
    logic = [(a > 0) & (b > 0), (a > 0) | (b > 0), (a > 0) ^ (b > 0), ~(a > 0), True & (a > 0), (a > 0) * b]
    unary = [m.sqrt(a), m.rsqrt(a), m.square(a), m.sign(a), m.floor(a), m.isfinite(a)]
    binary = [m.copysign(a, b), m.minimum(a, b), m.maximum(a, b), m.lerp(a, b, 0.25), m.lerp(1, a, b)]
    choices = [m.clip(a, -1, b), m.clip(a, None, b), m.clip(a, b, None), m.where(a > b, a, 4), m.where(a, b, -b)]
    return [*operators, *reflected, *comparisons, *logic, *unary, *binary, *choices, m.where(a > 0, b > 0, b < 0)]


def elementary(m, a, b):
    return [m.exp(a), m.log(a), m.log1p(a), m.expm1(a), m.tanh(a), m.atan2(a, b), a**b, 2**a, a**3]


def only_numpy_spells(_, a, b):
    functions = [np.ceil(a), np.reciprocal(a), np.fabs(a), np.isnan(a), np.isinf(a), np.negative(a), np.positive(a)]
    logic = [np.logical_and(a, b), np.logical_or(a, b), np.logical_not(a), np.greater(a, b), np.greater_equal(1, a)]
    return [*functions, *logic, np.zeros_like(a), np.ones_like(a), np.clip(a, a_min=0, a_max=b), np.power(a, 2)]


def storing(formulas, module):
    """A rule that keeps each formula of p and g, and of two hyperparameters, as state."""

    @fo.rule
    def store(p, g, s, *, operands=None):
        for i, value in enumerate(formulas(module, *operands or (p, g))):
            setattr(s, f"x{i}", value)
        return p

    return store


def assert_formulas(run, formulas, a, b, rtol):
    state = run.state["0"]
    for i, expected in enumerate(formulas(NUMPY, a, b)):
        np.testing.assert_allclose(state[f"x{i}"], expected, rtol=rtol, atol=0, err_msg=f"formula {i} of {a}, {b}")


def pairs(dtype):
    return np.array(list(itertools.product(VALUES, VALUES)), dtype).T.copy()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("formulas", "ulps"), [(exact, 0), (elementary, 4)])
def test_math_on_elements_is_numpys(backend, formulas, ulps, dtype):
    a, b = pairs(dtype)
    run = Run(backend, a, storing(formulas, fo)())
    run.step(b)
    assert_formulas(run, formulas, a, b, ulps * np.finfo(dtype).eps)


@pytest.mark.parametrize(("formulas", "rtol"), [(exact, 0), (elementary, 1e-15)])
def test_math_on_hyperparameters_is_numpys_in_float64_where_python_would_raise(formulas, rtol):
    run = Run(HOST, np.ones(1), storing(formulas, fo)(operands=(1.0, 1.0)))
    for a, b in itertools.product(np.array(VALUES[:-1]), repeat=2):
        run.step(np.ones(1), operands=(a, b))
        assert_formulas(run, formulas, a, b, rtol)


@pytest.mark.parametrize("formulas", [exact, elementary, only_numpy_spells])
def test_numpys_spellings_trace(formulas):
    a, b = pairs("float64")
    run = Run(HOST, a, storing(formulas, NUMPY)())
    run.step(b)
    assert_formulas(run, formulas, a, b, 1e-15)


def test_numpys_reductions_trace_over_the_tensor():
    rule = fo.rule(lambda p, g, s: np.sum(g) + 10 * np.mean(g) + 100 * np.max(g) + 1000 * np.linalg.norm(g))
    run = Run(HOST, ones(2), rule())
    run.step(floats(3, -4))
    assert_same(run.params, floats(5294, 5294))


def test_the_functions_work_on_plain_numbers_too():
    assert [fo.sqrt(4), fo.rsqrt(4.0), fo.lerp(1, 3, 0.25), fo.clip(5, 0, 2), fo.where(0, 1, 2)] == [2, 0.5, 1.5, 2, 2]


def test_step_wide_math_is_float64(backend):
    run = Run(backend, np.zeros(3, np.float32), fo.rule(lambda p, g, s, *, beta=0.999: g / (1 - beta**s.t))())
    run.step(ones(3))
    assert_same(run.params, ones(3) / np.float32(1 - 0.999))


def test_a_rule_may_return_a_number_a_condition_or_its_arguments():
    for function, expected in [
        (lambda p, g, s: 3, [3, 3]),
        (lambda p, g, s: g > 0, [1, 0]),
        (lambda p, g, s: g, [5, -5]),
        (lambda p, g, s: p, [1, 1]),
        (lambda p, g, s: s.t, [1, 1]),
        (lambda p, g, s: np.float32(2), [2, 2]),
        (lambda p, g, s: fo.where(p.ndim > 1, 1.0, 4.0), [4, 4]),
    ]:
        run = Run(HOST, ones(2), fo.rule(function)())
        run.step(floats(5, -5))
        assert_same(run.params, floats(*expected))
        assert run.counts == [1]


def test_the_constants_zero_and_minus_zero_stay_apart(backend):
    def zeros(m, a, b):
        return [a * 0.0, a * -0.0, b + 0.0, b + -0.0, 0.0 - b, m.copysign(a, -0.0), m.where(a > 0, 0.0, -0.0)]

    a, b = floats(1, -1), floats(-0.0, 0.0)
    run = Run(backend, a, storing(zeros, fo)())
    run.step(b)
    for i, expected in enumerate(zeros(NUMPY, a, b)):
        assert run.state["0"][f"x{i}"].tobytes() == expected.astype(np.float32).tobytes()


def test_stores_of_state_flush_subnormals_but_the_threads_mode_is_left_alone(backend):
    run = Run(backend, ones(2), momentum())
    run.step(floats(2.0**-126, 2.0**-125))
    run.step(floats(0, 0))
    assert_same(run.state["0"]["m"], floats(0, 2.0**-126))
    assert floats(2.0**-126) / 2 > 0
