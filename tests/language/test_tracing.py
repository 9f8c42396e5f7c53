"""Rules are traced: any Python that leads to the math works, and plain `if` picks a kernel."""

import argparse
import dataclasses
import functools
import pickle

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, momentum, ones, whole_numbers

import fusedopt as fo


def test_lion_gives_the_bits_of_the_same_lines_in_numpy(backend):
    @fo.rule
    def lion(p, g, s, *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        b1, b2 = betas
        direction = fo.sign(b1 * s.m + (1 - b1) * g)
        s.m = b2 * s.m + (1 - b2) * g
        return p - lr * (direction + weight_decay * p)

    p, *grads = np.random.default_rng(0).standard_normal((6, 100), np.float32)
    run, m = Run(backend, p, lion(lr=3e-4, weight_decay=0.1)), 0
    for g in grads:
        run.step(g)
        p = p - 3e-4 * (np.sign(0.9 * m + (1 - 0.9) * g) + 0.1 * p)
        m = 0.99 * m + (1 - 0.99) * g
    assert_same((run.params, run.state["0"]["m"]), (p, m))


def test_helpers_closures_loops_and_decorators_trace():
    def halved(function):
        @functools.wraps(function)
        def decorated(*args, **kwargs):
            return function(*args, **kwargs) / 2

        return decorated

    def remember(s, value):
        s.seen += value
        return s.seen

    coefficients = [1, 2, 3]

    @fo.rule
    @halved
    def polynomial(p, g, s, *, lr=1.0):
        p -= lr * sum(c * g**i for i, c in enumerate(coefficients))
        return p + remember(s, g)

    run = Run(HOST, ones(2), polynomial(lr=2))
    run.step(floats(1, 2))
    assert_same(run.params, floats(-5, -15.5))


def test_a_rule_needs_no_source_file():
    scope = {"fo": fo}
    exec(compile("@fo.rule\ndef typed(p, g, s, lr=2):\n    return p - lr * g", "<stdin>", "exec"), scope)
    run = Run(HOST, ones(2), scope["typed"]())
    run.step(ones(2))
    assert_same(run.params, -ones(2))
    assert "fmul" in run.opt.kernels()[0].source


def test_binding_gives_a_rule_that_optimizers_do_not_change():
    rule = momentum(lr=2.0)
    assert isinstance(rule, fo.Rule)
    assert repr(rule) == repr(pickle.loads(pickle.dumps(rule))) == "momentum(lr=2.0, beta=0.5)"
    fo.Optimizer(ones(1), rule).hyper["lr"] = 3.0
    assert fo.Optimizer(ones(1), rule).hyper["lr"] == 2.0


def test_state_starts_at_zero_or_where_init_says_and_is_read_in_program_order(backend):
    @fo.rule
    def swap(p, g, s, *, start=3.0):
        s.init(a=start, b=p * 2, first=g)
        s.a, s.b = s.b, s.a
        s.total += s.a
        return s.total + s.first

    run = Run(backend, floats(1, 2), swap())
    assert run.state == {"0": {"step": 0}}
    run.opt.hyper["start"] = 5.0
    run.step(floats(10, 20))
    run.step(floats(0, 0), start=100.0)
    expected = {"step": 2, "a": floats(5, 5), "b": floats(2, 4), "first": floats(10, 20), "total": floats(7, 9)}
    assert_same((run.state["0"], run.params), (expected, floats(17, 29)))


def test_state_exists_only_once_a_path_touches_it(backend):
    @fo.rule
    def optional(p, g, s, *, lr=0.5, beta=0.0):
        if beta:
            g = s.m = beta * s.m + g
        return p - lr * g

    run = Run(backend, ones(3), optional())
    run.step(ones(3))
    assert list(run.state["0"]) == ["step"]
    run.step(ones(3), times=2, beta=0.5)
    run.step(ones(3))
    assert_same((run.params, run.state["0"]), (ones(3) * -1.25, {"step": 4, "m": ones(3) * 1.5}))


def test_state_that_starts_from_the_weights_in_a_late_branch_does_not_start_from_zero():
    @fo.rule
    def late(p, g, s):
        if s.t > 1:
            s.init(anchor=p)
            return s.anchor
        return p - g

    run = Run(HOST, floats(5), late())
    run.step(ones(1))
    with run.refuses(fo.RuleError, r"anchor.*before any branch"):
        run.step(ones(1))


def test_any_identifier_can_name_state_or_a_hyperparameter():
    @fo.rule
    def odd(p, g, s, *, self=1.0, grads=2.0, β=3.0):
        s.per = s._tracer = s.μ = s.p = s.items = self + grads + β
        return p + s.per

    run = Run(HOST, ones(1), odd(self=2.0))
    run.opt.step(ones(1), self=4.0, grads=5.0)
    assert_same(run.state["0"], {"step": 1} | dict.fromkeys(["per", "_tracer", "μ", "p", "items"], floats(12)))


def test_branches_on_the_count_compile_one_kernel_a_path(backend):
    @fo.rule
    def periodic(p, g, s, *, k=3):
        if s.t % k == 0:
            return p * 2
        return p + g

    run, expected = Run(backend, np.zeros(2), periodic()), 0.0
    for t in range(1, 101):
        if t == 4:
            settled = fo.cache_info().compiles
        run.step(np.ones(2), k=3 + t // 10)
        expected = expected * 2 if t % (3 + t // 10) == 0 else expected + 1
    assert_same(run.params, np.full(2, expected))
    assert fo.cache_info().compiles == settled


def test_ten_thousand_steps_of_a_schedule_and_of_branches_compile_nothing_new():
    rule = fo.rules.lookahead(fo.rules.radam(lr=lambda t: 1 / (1 + t)), k=5)
    run = Run(HOST, ones(3), rule)
    run.step(ones(3), times=10)
    settled = fo.cache_info()
    run.step(ones(3), times=10_000)
    assert fo.cache_info() == settled


@pytest.mark.parametrize("beta", [0.9, 0.999, 0.9999, 0.99999])
def test_radam_takes_the_same_branches_in_float32_as_in_float64(backend, beta):
    """A plain step is as long as the gradient, and a rectified one is less than 1."""
    run = Run(backend, floats(0), fo.rules.radam(lr=1.0, betas=(0.0, beta)))
    for t in range(1, 11):
        before = run.params
        run.step(floats(1000))
        rho = 2 / (1 - beta) - 1 - 2 * t * beta**t / (1 - beta**t)
        assert (before - run.params < 1) == (rho > 5)


def test_a_branch_is_decided_in_float64():
    rule = fo.rule(lambda p, g, s, *, x=1.0: p + (1 if x * s.t > 1 else 2))
    run = Run(HOST, floats(0), rule(x=1 + 2.0**-40))
    run.step(ones(1))
    assert run.params == 1


def test_every_form_of_condition_follows_the_hyperparameters():
    def choose(a, b, t):
        if 0 < a <= 2 and not b:
            return 1
        if a in (3, 4) or t == 2:
            return max(a, b, 3.5)
        while a > 5:
            a = a / 2
        return min(a, b)

    run = Run(HOST, np.zeros(1), fo.rule(lambda p, g, s, *, a=0, b=0: choose(a, b, s.t))())
    for t, (a, b) in enumerate([(a, b) for b in (0, 9, 1) for a in (-1, 0, 1, 2, 3, 4, 5, 11, 50)] * 2, 1):
        run.step(np.ones(1), a=a, b=b)
        assert run.params == choose(a, b, t)


def test_more_paths_than_are_remembered_stay_right():
    @fo.rule
    def binary(p, g, s, *, n=0):
        return p + sum(n * 0 + 2**i for i in range(9) if n // 2**i % 2)

    p = np.zeros(1)
    opt = fo.Optimizer(p, binary(), backend="numpy")
    for n in [*range(270), 1, 2, 3]:
        opt.step(np.ones(1), n=n)
    assert p == 269 * 270 / 2 + 6


def test_shape_ndim_size_and_eps_are_each_tensors_own(backend):
    @fo.rule
    def facts(p, g, s):
        return g * (p.size + 100 * p.ndim + 1000 * (p.shape[-1] if p.shape else 0)) * p.eps

    params = [ones(2, 3), ones(3, 2), ones(6), ones(), np.ones(4)]
    run = Run(backend, params, facts())
    run.step(params)
    numbers = [3206, 2206, 6106, 1, 4104]
    assert_same(run.params, [p * n * np.finfo(p.dtype).eps for p, n in zip(params, numbers, strict=True)])


def test_a_shape_that_is_first_read_in_mid_run_splits_the_tensors():
    run = Run(HOST, [ones(2), ones(3)], fo.rule(lambda p, g, s: p + (p.size if s.t > 2 else g))())
    run.step([ones(2), ones(3)], times=4)
    assert_same(run.params, [ones(2) * 7, ones(3) * 9])


SCALE = 2.0


def scaled(g):
    return SCALE * g


def test_globals_and_closures_are_fixed_for_the_life_of_an_optimizer(monkeypatch):
    shift = 10.0
    rule = fo.rule(lambda p, g, s: scaled(g) + shift if s.t > 1 else p)
    first = Run(HOST, ones(1), rule())
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    shift = 20.0
    second = Run(HOST, ones(1), rule())
    for run, expected in [(first, 12), (second, 23)]:
        run.step(ones(1), times=2)
        assert run.params == expected


@dataclasses.dataclass
class Record:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


HOLDERS = {
    "dict": lambda value: {"value": value},
    "namespace": lambda value: argparse.Namespace(value=value),
    "dataclass": Record,
    "object": Plain,
    "list": lambda value: [value],
}


def held(holder):
    return holder["value"] if isinstance(holder, dict) else holder[0] if isinstance(holder, list) else holder.value


@pytest.mark.parametrize("outer", HOLDERS)
@pytest.mark.parametrize("inner", [*HOLDERS, "array"])
def test_settings_inside_captured_objects_are_fixed_too(outer, inner):
    box = np.array([2.0]) if inner == "array" else HOLDERS[inner](2.0)
    config = HOLDERS[outer](box)
    read = (lambda box: box[0]) if inner == "array" else held
    run = Run(HOST, ones(1), fo.rule(lambda p, g, s: read(held(config)) * g if s.t > 1 else p)())
    if hasattr(box, "value"):
        box.value = 3.0
    else:
        box["value" if inner == "dict" else 0] = 3.0
    run.step(ones(1), times=2)
    assert run.params == 2


def test_what_a_partial_function_captures_is_fixed_too():
    scale, settings = 2.0, {"shift": 1.0}
    helper = functools.partial(lambda g, settings: scale * g + settings["shift"], settings=settings)
    run = Run(HOST, ones(1), fo.rule(lambda p, g, s: helper(g) if s.t > 1 else p)())
    scale = settings["shift"] = 5.0
    run.step(ones(1), times=2)
    assert run.params == 3


def test_a_long_chain_of_operations_needs_no_recursion(backend):
    def chain(p, g, s):
        for _ in range(600):
            p = g - p * 0.5
        return p

    p, g = whole_numbers((2, 20))
    run = Run(backend, p, fo.rule(chain)())
    run.step(g)
    assert_same(run.params, chain(p, g, None))
