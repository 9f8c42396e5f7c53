"""Ctrl-C or a failed allocation leaves a step done or not begun, and a long run takes no more memory than a short."""

import contextlib
import gc
import inspect
import itertools
import math
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, momentum, normalized, ones, whole_numbers
from support import Backend

import fusedopt as fo

PARAMS = [whole_numbers((4, 3)), whole_numbers(5)]
GRADS = {
    "dense": [whole_numbers((4, 3), 1), whole_numbers(5, 1)],
    "sparse": [fo.Rows([3, 1, 3], whole_numbers((3, 3))), whole_numbers(5, 1)],
}


@pytest.fixture(autouse=True)
def pythons_own_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def moments_of(action, interrupt_at=None):
    """Count the moments at which Python looks for signals: a function's start and a built-in's end."""
    moments = itertools.count()

    def watch(frame, event, _):
        is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one is a call too
        if (is_start or event == "c_return") and next(moments) == interrupt_at:
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # an exception in another object's finalizer would be lost
    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(moments)


def spread(count, most):
    """Some of the early moments, and more of the last, among which the writes are."""
    return sorted({count - round(count ** (i / most)) for i in range(most + 1)} | {*range(0, count, count // 5 + 1)})


def warmed(backend, grads, steps):
    run = Run(backend, PARAMS, normalized(), zero_grads=True, skip_nonfinite=True)
    for _ in range(steps):
        run.step(grads)
    return run, run.put(grads)


def outcome(run, grads):
    return run.params, run.state, [run.backend.get(getattr(g, "values", g)) for g in grads]


def assert_done_or_not_begun(run, grads, before, after):
    """And the optimizer still works, from another thread too."""
    if run.counts == [slots["step"] for slots in before[1].values()]:
        assert_same(outcome(run, grads), before)
        with ThreadPoolExecutor(1) as other:
            other.submit(run.opt.step, grads).result()
    assert_same(outcome(run, grads), after)


@pytest.mark.parametrize(("kind", "steps_before"), [("dense", 0), ("dense", 4), ("sparse", 4)])
def test_ctrl_c_at_any_moment_leaves_a_step_done_or_not_begun(backend, kind, steps_before):
    warmed(backend, GRADS[kind], 5)  # fills the cache, so that later runs take the same way
    run, grads = warmed(backend, GRADS[kind], steps_before)
    before = outcome(run, grads)
    moments = moments_of(lambda: run.opt.step(grads))
    after, ends = outcome(run, grads), set()
    for moment in spread(moments, 10):
        run, grads = warmed(backend, GRADS[kind], steps_before)
        try:
            assert moments_of(lambda run=run, grads=grads: run.opt.step(grads), moment) <= moment
        except KeyboardInterrupt:
            ends.add(run.counts[0] - steps_before)
        assert_done_or_not_begun(run, grads, before, after)
    assert ends == {0, 1}


@pytest.mark.parametrize("kind", GRADS)
def test_a_run_that_is_interrupted_at_each_moment_in_turn_equals_one_that_is_not(kind):
    (run, _), (twin, _) = (warmed(HOST, GRADS[kind], 4) for _ in range(2))
    for moment in itertools.count():
        grads = run.put(GRADS[kind])
        try:
            moments_of(lambda grads=grads: run.opt.step(grads), moment)
            break
        except KeyboardInterrupt:
            pass
        finally:
            if run.counts != twin.counts:
                twin.step(GRADS[kind])
            assert_same((run.params, run.state), (twin.params, twin.state))
        run.step(GRADS[kind]), twin.step(GRADS[kind])  # so that the next attempt takes the usual way
    assert moment > 20


@pytest.mark.parametrize("way", ["in", "out"])
def test_ctrl_c_on_the_way_into_or_out_of_evaluating_restores_the_weights(way):
    def evaluate(moment=None):
        block = run.opt.evaluating()
        if way == "in":
            moments = moments_of(block.__enter__, moment)
            block.__exit__(None, None, None)
            return moments
        block.__enter__()
        return moments_of(lambda: block.__exit__(None, None, None), moment)

    run = Run(HOST, ones(3), fo.rules.ema(momentum()))
    run.step(ones(3))
    evaluate()
    for moment in [*range(15), *spread(evaluate() - 1, 12)]:
        with run.changes_nothing(), contextlib.suppress(KeyboardInterrupt):
            evaluate(moment)
        run.step(ones(3))


@pytest.mark.parametrize("kind", GRADS)
def test_each_allocation_of_a_first_step_may_fail(backend, kind, monkeypatch):
    run, grads = warmed(backend, GRADS[kind], 0)
    before = outcome(run, grads)
    run.opt.step(grads)
    after, place = outcome(run, grads), type(run.opt._runtime.backend)

    def failing(method):
        def call(*arguments):
            if next(calls) == failure:
                raise MemoryError("no room.")
            return method(*arguments)

        return call

    for name in ("allocate", "mailbox", "prepare"):
        monkeypatch.setattr(place, name, failing(getattr(place, name)))
    for attempt in itertools.count():
        calls, failure = itertools.count(), None
        run, grads = warmed(backend, GRADS[kind], 0)
        calls, failure = itertools.count(), attempt
        try:
            run.opt.step(grads)
            break
        except MemoryError:
            assert run.counts == [0, 0]
            assert_done_or_not_begun(run, grads, before, after)
    assert attempt >= 5


def test_state_that_does_not_fit_is_a_memory_error_that_names_the_tensor():
    # An address space has no room for state of this shape, so its elements are never touched.
    vast = np.lib.stride_tricks.as_strided(ones(1), (2**47,), (4,))
    opt = fo.Optimizer({"vast": vast}, momentum())
    with pytest.raises(MemoryError, match=r'"vast".*state_dtype'):
        opt._runtime.state.provide(step := opt._runtime.look_ahead(), opt._runtime.paths_of(step))
    assert opt.state["vast"] == {"step": 0}


def memory():
    """Python's objects, and the process's resident pages."""
    gc.collect()
    return np.array([sys.getallocatedblocks(), int(Path("/proc/self/statm").read_text().split()[1])])


def assert_flat(step, steps, allowed=lambda: 0):
    for t in range(min(steps, 500)):
        step(t)
    before = memory() - [allowed(), 0]
    for t in range(steps):
        step(t)
    objects, pages = memory() - [allowed(), 0] - before
    assert objects < 200
    assert pages < 500


def test_memory_is_flat_over_a_million_steps():
    run = Run(HOST, ones(16), momentum())
    bound = run.opt.bind(ones(16))
    assert_flat(lambda _: bound(), 10**6)
    assert run.counts == [10**6 + 500]


def test_memory_is_flat_when_each_step_differs_from_the_last(backend):
    def step(t):
        rows = fo.Rows(np.arange(1 + t % 40) % 4, ones(1 + t % 40, 3))
        report = run.step([rows, ones(5) if t % 2 else None], lr=math.sin(t) ** 2)
        assert t % 3 or report["total"] == rows.values.size + t % 2 * 5

    run = Run(backend, PARAMS, normalized(), zero_grads=True, skip_nonfinite=True)
    # OpenCL keeps two ints for each address that its driver gives a buffer. How soon one is reused depends on malloc.
    handles = run.opt._runtime.backend._viewer.handles if backend.name == "opencl" else []
    assert_flat(step, 3000 if backend.name == "llvm" else 320, lambda: 2 * len(handles))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_handler_that_saves_on_a_schedulers_notice_sees_no_half_step(monkeypatch, name):
    run, number, seen = Run(Backend("opencl"), ones(2), momentum()), getattr(signal, name), []
    run.step(ones(2))
    timeline = run.opt._runtime.backend._timeline
    enqueue = timeline.enqueue

    def enqueue_then_signal(*arguments, **options):
        event = enqueue(*arguments, **options)
        signal.raise_signal(number)
        return event

    def save(*_):
        saved = run.opt.state_dict()["state"]["0"]
        seen.append((saved["step"], saved["m"][0]))

    monkeypatch.setattr(timeline, "enqueue", enqueue_then_signal)
    before = signal.signal(number, save)
    try:
        run.step(ones(2))
        assert signal.getsignal(number) is save
    finally:
        signal.signal(number, before)
    assert set(seen) - {(1, 1.0)} == {(2, 1.5)}
