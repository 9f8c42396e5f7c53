"""What is traced, planned and compiled belongs to a kind of tensor, so other tensors in a step cost only table rows."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, momentum, normalized, ones, whole_numbers

import fusedopt as fo
from fusedopt.compiler import bodies, pipeline
from fusedopt.runtime import paths, scalars


@pytest.fixture
def work(monkeypatch):
    """The names of the costly functions, each time that one is called."""
    calls = []
    for module, name in [(paths, "trace"), (bodies, "lower"), (pipeline, "Plan")]:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))
    return calls


def test_any_subset_of_tensors_is_stepped_as_each_would_be_alone(backend, work):
    random, shapes = np.random.default_rng(0), [(4, 3), (5,)] * 10
    run = Run(backend, [whole_numbers(shape, i) for i, shape in enumerate(shapes)], momentum())
    weights, moments = run.params, [np.zeros(shape) for shape in shapes]
    for step in range(12):
        grads = [whole_numbers(shape, step) if random.random() < 0.5 else None for shape in shapes]
        run.step(grads)
        for p, m, g in zip(weights, moments, grads, strict=True):
            if g is not None:
                m[...] = 0.5 * m + g
                p -= 0.5 * m
    assert_same(run.params, weights)
    assert sorted(work) == ["Plan", "Plan", "lower", "trace"]


def test_any_number_of_rows_needs_one_plan_for_each_range_of_sizes(work):
    run = Run(HOST, [np.zeros((70, 3), np.float32) for _ in range(4)], momentum(lr=1.0, beta=0.0))
    random, expected = np.random.default_rng(0), np.zeros((4, 70, 3))
    for _ in range(40):
        lengths = random.integers(1, 65, size=4)
        run.step([fo.Rows(np.arange(length), ones(length, 3)) for length in lengths])
        expected -= (np.arange(70) < lengths[:, None])[..., None]
    assert_same(run.params, list(expected))
    assert sorted(work) == ["Plan"] * 2 + ["lower", "trace"]  # up to 16 rows, and up to 256


@pytest.mark.parametrize("rule", ["adamw", "radam", "nadam", "asgd"])
def test_many_groups_share_their_traces_and_get_the_bits_of_one(rule, work, monkeypatch):
    def train():
        params = [np.linspace(1, 2, 7) for _ in range(80)]
        opt = fo.Optimizer(params, {str(i): getattr(fo.rules, rule)(lr=0.01 * (i + 1)) for i in range(80)})
        for step in range(9):
            opt.step([np.cos(p * step) if (i + step) % 5 else None for i, p in enumerate(params)])
        return params

    together = train()
    assert work.count("trace") <= 3
    monkeypatch.setattr(scalars, "VECTORISED_FROM", 10**6)
    assert_same(together, train())


def test_a_bad_value_among_many_groups_stops_the_whole_step():
    run = Run(HOST, [ones(2) for _ in range(50)], {str(i): momentum(lr=i) for i in range(50)})
    run.step([ones(2)] * 50)
    run.opt.groups["37"]["lr"] = -1.0
    with run.refuses(ValueError, "lr must not be negative"):
        run.step([ones(2)] * 50)


def test_a_step_in_parts_gives_the_bits_of_a_whole_one_and_counts_once(backend):
    asked, rule = [], fo.rules.gradient_noise(fo.rules.adamw(lr=lambda step: asked.append(step) or 0.1 / (1 + step)))
    parts, whole = (Run(backend, [whole_numbers(9, i) for i in range(3)], rule) for _ in range(2))
    runtime, grads = parts.opt._runtime, [whole_numbers(9, i + 5) for i in range(3)]
    asked.clear()
    for _ in range(3):
        step = runtime.begin(runtime.params, runtime.hyper.settings)
        for i in (2, 0, 1):
            runtime.apply(step, [grad if j == i else None for j, grad in enumerate(parts.put(grads))], False)
        runtime.end(step)
    assert asked == [0, 1, 2]
    whole.step(grads, times=3)
    assert_same((parts.params, parts.state), (whole.params, whole.state))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_dropping_an_optimizer_frees_its_state_without_the_collector(state_dtype):
    gc.collect()
    gc.disable()
    try:
        rule = fo.rules.ema(normalized())
        opt = fo.Optimizer([ones(9), ones(4, 2)], rule, skip_nonfinite=True, state_dtype=state_dtype)
        with contextlib.suppress(ValueError):
            opt.step([ones(9), ones(4, 2)], **{"ema.decay": 2.0})
        for _ in range(4):
            opt.step([ones(9), fo.Rows([1], ones(1, 2))])
        with opt.evaluating():
            opt.explain(), opt.state_dict()
        memory = opt.state["0"]["m"]
        while memory.base is not None:
            memory = memory.base
        memory = weakref.ref(memory)
        del opt
        assert memory() is None
    finally:
        gc.enable()


def test_explain_prints_the_program():
    text = fo.Optimizer([ones(9)], fo.rules.clip_by_global_norm(momentum()), skip_nonfinite=True).explain()
    lines = [line.split()[0] for line in text.partition("The program:\n")[2].partition("\n\n")[0].splitlines()]
    assert lines == ["Scalars:", "Kernel", "Unless", "Kernel", "Kernel", "Commit:"]  # the second reports the norm
