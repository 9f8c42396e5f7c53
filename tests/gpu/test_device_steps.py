"""What a device decides by itself: skips, numbers that it holds, and sparse indices. All on the simulated driver."""

import gc
import warnings

import numpy as np
import pytest
import simulator
from gpu.common import Pair, noise, number
from runtime.common import momentum, normalized
from simulator import cupy, machine

import fusedopt as fo

ADAMW = fo.rules.adamw(lr=0.1)


def spoiled(grads):
    grads["b"][3] = np.inf
    return grads


@pytest.mark.parametrize("zero_grads", [False, True])
def test_skip_nonfinite_never_waits_for_its_own_step(zero_grads):
    pair, reports = Pair(normalized, skip_nonfinite=True, zero_grads=zero_grads), []
    for step, is_bad in enumerate([True, False, True, True, False, False]):
        grads = spoiled(pair.grads(step)) if is_bad else pair.grads(step)
        given, expected = pair.put(grads), pair.host.step(grads)
        with simulator.no_waiting(but_for_earlier_work=True):
            reports.append((pair.step(given), expected))
        np.testing.assert_equal(fo.to_host(given), grads)
    for found, expected in reports:
        assert found.skipped == expected.skipped
        np.testing.assert_allclose(found["total"], expected["total"], rtol=1e-12)
    pair.assert_same()
    assert pair.opt.state["a"]["step"] == 3


def test_a_skipped_first_step_leaves_no_state():
    pair = Pair(ADAMW, skip_nonfinite=True)
    pair.step(pair.put(spoiled(pair.grads(0))))
    assert dict(pair.opt.state["a"]) == {"step": 0}


def test_the_next_step_waits_for_the_verdict_and_not_for_later_work():
    pair = Pair(ADAMW, skip_nonfinite=True)
    grads = pair.put(pair.grads(0))
    pair.step(grads)
    stream = machine.current_stream()
    stepped, done = stream.queued, []
    stream.enqueue(lambda: done.append("the next backward pass"))
    pair.step(grads)
    assert 0 < stream.done <= stepped
    assert not done


def test_a_scale_and_a_flag_in_the_devices_memory():
    pair = Pair(fo.rules.clip_by_global_norm(ADAMW, max_norm=0.5))
    for step, (scale, found) in enumerate([(4, 1), (1, 0), (0.0, 1), (8, 0), (3, 0)]):
        grads, given = pair.put(pair.grads(step)), (number(scale), None, number(found))
        with simulator.no_waiting(but_for_earlier_work=True):
            report = pair.step(grads, *given)
        assert not report.was_skipped_on_host
        assert report.skipped == found
        if not found:
            pair.host.step(pair.grads(step), grad_scale=scale)
    pair.assert_same()


@pytest.mark.parametrize("backend", ["llvm", "cuda"], indirect=True)
def test_a_flag_on_the_host(backend):
    weights = backend.put(np.ones(3, np.float32))
    runtime = backend.optimizer(weights, momentum)._runtime
    grads = [backend.put(np.ones(3, np.float32))]
    assert runtime.step(grads, 0.0, None, np.ones(1)).was_skipped_on_host
    assert not runtime.step(grads, np.full(1, 2.0), None, False).skipped
    assert (backend.get(weights).tolist(), runtime.counts.all[-1]) == ([0.75] * 3, 1)


def test_a_learning_rate_in_the_devices_memory_is_read_only_once():
    pair, lr, beta = Pair(ADAMW), number(0.5), number(0.5, np.float64)
    pair.opt.hyper.update(lr=lr, betas=(0.9, beta))
    pair.both(0, lr=0.5, betas=(0.9, 0.5))
    for step, value in enumerate([0.25, 0.0, 0.75]):
        lr[...], beta[...], grads = value, value, pair.put(pair.grads(step))
        with simulator.no_waiting(but_for_earlier_work=True):
            done = machine.current_stream().queued
            pair.step(grads)
        assert machine.current_stream().done < done
        pair.host.step(pair.grads(step), lr=value, betas=(0.9, value))
    pair.assert_same(1e-6)


@pytest.mark.parametrize(
    ("lr", "scale", "words"), [(-1, 2, "lr failed the test of momentum at .*common.py"), (1, 0, "grad_scale was zero")]
)
def test_a_bad_number_skips_its_step_and_the_next_one_says_so(lr, scale, words):
    pair, held = Pair(momentum, zero_grads=True), number(0.5)
    pair.opt.hyper["lr"] = held
    pair.step(pair.put(pair.grads(0)), number(1)), pair.host.step(pair.grads(0))
    held[...], grads = lr, pair.put(pair.grads(1))
    assert pair.step(grads, number(scale)).skipped
    held[...] = 0.5
    with pytest.raises(ValueError, match=f"skipped an earlier step, as {words}"):
        pair.step(grads)
    pair.assert_same()
    pair.step(grads), pair.host.step(pair.grads(1))
    pair.assert_same()


@pytest.mark.parametrize(("lr", "count"), [(-1, 1), (0.5, 0)])
def test_a_bad_number_in_the_last_step_is_warned_of_but_a_plain_skip_is_not(lr, count):
    pair, held = Pair(momentum, skip_nonfinite=True), number(0.5)
    pair.opt.hyper["lr"] = held
    pair.both(0)
    held[...] = lr
    pair.step(pair.put(spoiled(pair.grads(1)) if lr > 0 else pair.grads(1)))
    gc.collect()
    with warnings.catch_warnings(record=True, action="always") as seen:
        del pair
        gc.collect()
    assert sum("skipped the last steps of this optimizer, as lr failed" in str(own.message) for own in seen) == count


def test_a_first_value_that_is_refused_is_not_remembered():
    pair, lr = Pair(momentum), number(0.5)
    pair.opt.hyper["lr"] = lr
    for bad in (-1, np.nan):
        lr[...] = bad
        with pytest.raises(ValueError, match=r"lr (must not be negative|is NaN)"):
            pair.step(pair.put(pair.grads(0)))
    lr[...] = 0.5
    pair.both(0)
    pair.assert_same()


def test_a_real_branch_on_such_a_number_and_a_start_from_it_get_its_true_value():
    @fo.rule
    def branching(p, g, s, *, lr=0.5, first=1.0):
        s.init(m=first)
        s.m += g
        return p - lr * s.m if lr > 0.3 else p + g

    pair, lr, first = Pair(branching), number(0.5), number(1)
    pair.opt.hyper.update(lr=lr, first=first)
    for step, value in enumerate([0.5, 0.25, 0.75]):
        lr[...], first[...] = value, 3 + step
        pair.both(step, ["a"] if step == 0 else None, lr=value, first=3 + step)
    pair.assert_same()


def test_a_rule_that_sorts_is_not_run_on_what_a_skipped_step_left():
    @fo.rule
    def ranked(p, g, s):
        return p - fo.take(g, fo.argsort(g)[..., ::-1], -1)

    pair = Pair(ranked, {"a": (3, 5)})
    assert pair.step(pair.put(pair.grads(0)), 1.0, None, number(1)).was_skipped_on_host
    pair.step(pair.put(pair.grads(0)), 1.0, None, number(0)), pair.host.step(pair.grads(0))
    pair.assert_same()


class TestSparse:
    SHAPES = {"a": (3000, 3), "b": (9,)}  # noqa: RUF012

    def rows(self, indices):
        values = noise((*indices.shape, 3), indices.size)
        dense = {"b": noise((9,), 0)}
        return ({"a": fo.Rows(put(indices), put(values)), "b": put(dense["b"])} for put in (cupy.asarray, np.array))

    def test_indices_stay_on_the_device(self):
        pair, rng = Pair(ADAMW, self.SHAPES), np.random.default_rng(0)
        shapes = [(1,), (), (64,), (5, 13), (0,), (1024,), (2500,)]
        for shape, dtype in zip(shapes, ["int64", "int64", "uint8", "int32", "int64", "int64", "int64"], strict=True):
            ours, theirs = self.rows(np.array(rng.integers(0, 200 if dtype == "uint8" else 3000, shape), dtype))
            with simulator.no_waiting(but_for_earlier_work=True):
                queued = machine.current_stream().queued
                pair.step(ours)
            assert machine.current_stream().done < queued
            pair.host.step(theirs)
        pair.assert_same()

    def test_indices_may_be_on_the_host_in_one_step_and_on_the_device_in_the_next(self):
        pair = Pair(ADAMW, self.SHAPES)
        for step, put in enumerate([np.array, cupy.asarray] * 3):
            ours, theirs = self.rows(indices := np.array([5, 9, 5]) + step)
            pair.step(ours | {"a": fo.Rows(put(indices), ours["a"].values)})
            pair.host.step(theirs)
        pair.assert_same()

    @pytest.mark.parametrize("bad", [-1, 3000, 2**62, -(2**63)])
    def test_one_out_of_range_skips_the_whole_step(self, bad):
        pair = Pair(ADAMW, self.SHAPES, skip_nonfinite=True)
        assert pair.step(next(self.rows(np.array([5, 2999, bad, 0])))).skipped
        ours, theirs = self.rows(np.array([5, 2999, 5, 0]))
        with pytest.raises(ValueError, match='the index at place 2 for "a" was not from 0 to 2999'):
            pair.step(ours)
        pair.assert_same()
        pair.step(ours), pair.host.step(theirs)
        pair.assert_same()
