"""Counts, absent and scaled gradients, skipping, updates and bound steps."""

import gc
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from runtime.common import HOST, Run, assert_same, floats, momentum, normalized, ones, overwrite, whole_numbers

import fusedopt as fo


def test_an_optimizer_runs_where_its_arrays_live():
    assert "llvm" in repr(fo.Optimizer(ones(1), momentum()))
    assert "opencl" in repr(fo.Optimizer(fo.to_device(ones(1)), momentum()))


def test_two_groups_stepped_a_hundred_times_have_each_counted_a_hundred(backend):
    run = Run(backend, [ones(1), ones(2)], {"0": momentum(), "1": momentum(beta=0)})
    assert run.counts == [0, 0]
    report = run.step([ones(1), ones(2)], times=100)
    assert (run.counts, dict(report), report.skipped) == ([100, 100], {}, False)


def test_none_skips_a_tensor_and_its_count_in_any_pattern(backend):
    rule = fo.rule(lambda p, g, s: p + g * s.t)
    run, counts = Run(backend, list(np.zeros((5, 3), np.float32)), rule()), np.zeros(5)
    patterns = np.random.default_rng(0).random((12, 5)) < 0.7
    for present in [[False] * 5, *patterns[np.random.default_rng(1).integers(12, size=40)]]:
        run.step([ones(3) if is_there else None for is_there in present])
        counts += present
    assert_same((run.counts, [p[0] for p in run.params]), (list(counts), list(counts * (counts + 1) / 2)))


def test_a_tensor_starts_its_state_on_its_own_first_step(backend):
    run = Run(backend, [ones(2), ones(2)], normalized())
    run.step([ones(2), None], times=2)
    assert run.state["1"] == {"step": 0}
    overwrite(run.live[1], 10)
    run.step([ones(2), ones(2)])
    assert_same(run.params, [ones(2) * (1 - 0.5 * 3 * 4), ones(2) * (10 - 0.5 * 2)])


@pytest.mark.parametrize("start", [2**8, 2**11, 2**24, 2**31, 2**32])
def test_the_count_keeps_counting(backend, start):
    rule = fo.rule(lambda p, g, s, *, start=0: p + g * (s.t - start))
    run = Run(backend, floats(0), rule(start=start))
    run.step(floats(0))
    saved = run.opt.state_dict()
    saved["state"]["0"]["step"] = start - 1
    run.opt.load_state_dict(saved)
    run.step(ones(1), times=4)
    assert (run.counts, run.params) == ([start + 3], 0 + 1 + 2 + 3)


def test_gradients_are_divided_by_the_scale_of_each_step_and_never_written(backend):
    g = whole_numbers(20)
    run, grads = Run(backend, g * 0, momentum(lr=1.0, beta=0.0)), backend.put(g)
    expected = 0
    for scale in (3, 1.0, np.float32(65536), np.array(0.1), -2):
        run.opt.step(grads, grad_scale=scale)
        expected = expected - g / np.float32(scale)
    assert_same((run.params, backend.get(grads)), (expected, g))


@pytest.mark.parametrize("scale", [0, np.inf, np.nan, "2", None, ones(2), 1j])
def test_a_bad_scale_is_refused(scale):
    run = Run(HOST, ones(2), momentum())
    with run.refuses((ValueError, TypeError), "grad_scale"):
        run.step(floats(0, 1), grad_scale=scale)


def test_zero_grads_clears_gradients_that_the_rule_never_reads():
    g = ones(3)
    fo.Optimizer(ones(3), fo.rule(lambda p, g, s: p)(), zero_grads=True).step(g)
    assert not g.any()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_one_nonfinite_gradient_skips_the_whole_step_and_still_clears(backend, bad, steps_before):
    params = {"a": ones(3), "b": ones(40_001)}
    rules = {"a": normalized(lr=lambda t: 2.0**-t), "b": normalized()}
    run, twin = (Run(backend, params, rules, skip_nonfinite=True, zero_grads=True) for _ in range(2))
    for _ in range(steps_before):
        assert run.step(params) == twin.step(params)
    for place in (0, -1):
        spoiled = ones(40_001)
        spoiled[place] = bad
        grads = run.put({"a": ones(3), "b": spoiled})
        with run.changes_nothing():
            report = run.opt.step(grads)
        assert report.skipped
        assert np.isnan(report["total"])
        assert not any(g.any() for g in backend.get(grads).values())
    assert not run.step(params).skipped
    twin.step(params)
    assert_same((run.params, run.state), (twin.params, twin.state))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_a_step_is_skipped_for_what_is_not_finite_once_unscaled_and_for_nothing_else(dtype):
    largest = np.full(100, 65504 if dtype is np.float16 else 1.7e308 if dtype is np.float64 else 3.3e38, dtype)
    run = Run(HOST, np.ones(100, dtype), momentum(lr=0.0, beta=0.0), skip_nonfinite=True)
    assert not run.step(largest).skipped
    assert run.step(np.full(100, np.inf, dtype), grad_scale=1024).skipped
    assert run.step(largest, grad_scale=2.0**-120).skipped
    assert not run.step(None).skipped
    assert run.counts == [1]


def test_a_nonfinite_gradient_skips_tensors_whose_rule_ignores_gradients_and_the_reverse():
    rules = {"0": fo.rule(lambda p, g, s: p * 2)(), "1": momentum()}
    run = Run(HOST, [ones(1), ones(1)], rules, skip_nonfinite=True)
    with run.changes_nothing():
        assert run.step([ones(1), floats(np.nan)]).skipped
        assert run.step([floats(np.nan), ones(1)]).skipped


def test_without_skipping_nan_stays_in_its_element(backend):
    run = Run(backend, ones(3), momentum())
    assert not run.step(floats(1, np.nan, np.inf)).skipped
    assert_same(run.params, floats(0.5, np.nan, -np.inf))


def test_updates_are_what_step_would_have_added(backend):
    params = {"a": [whole_numbers((3, 5)), None, whole_numbers(4, dtype=np.float64)], "b": (ones(2),)}
    grads = {"a": [whole_numbers((3, 5), 1), None, whole_numbers(4, 1, np.float64)], "b": (None,)}
    run = Run(backend, params, momentum())
    first, second = (run.opt.updates(run.put(grads)) for _ in range(2))
    for updates, factor in [(first, -0.5), (second, -0.75)]:
        assert_same(backend.get(updates), {"a": [g if g is None else g * factor for g in grads["a"]], "b": (None,)})
    assert [first["a"][0].dtype, first["a"][2].dtype] == ["float32", "float64"]
    assert_same((run.params, run.counts), (params, [2, 2, 0]))
    run.step(grads)
    assert_same(run.params["a"][0], params["a"][0] - 0.875 * grads["a"][0])


def test_updates_of_16_bit_weights_are_float32_and_land_on_what_step_writes():
    p, g = np.random.default_rng(0).standard_normal((2, 7, 30)).astype(bfloat16)
    stepped = np.asfortranarray(p)
    updates = fo.Optimizer(np.asfortranarray(p), momentum(lr=0.1), rounding="nearest").updates(g)
    fo.Optimizer(stepped, momentum(lr=0.1), rounding="nearest").step(g)
    assert updates.dtype == np.float32
    assert_same(p + updates, stepped)


def test_updates_are_zero_for_a_skipped_step_and_for_a_rule_that_waits():
    run = Run(HOST, ones(2), fo.rules.accumulate(momentum()), skip_nonfinite=True, zero_grads=True)
    grads = [floats(1, 1), floats(np.inf, 1), floats(3, 3)]
    assert_same([run.opt.updates(g) for g in grads], [floats(0, 0), floats(0, 0), floats(-1, -1)])
    assert not np.any(grads)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_updates_of_16_bit_weights_are_not_rounded_by_default(backend, dtype):
    opt = backend.optimizer(backend.put(np.ones(3, dtype)), fo.rules.sgd(lr=2**-16))
    assert_same(backend.get(opt.updates(backend.put(floats(1, -2, 3)))), floats(-1, 2, -3) * 2**-16)


@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master"])
def test_updates_refuse_a_rounding_that_needs_a_write(rounding):
    run = Run(HOST, np.ones(2, bfloat16), momentum(), rounding=rounding)
    with run.refuses(ValueError, 'rounding="nearest"'):
        run.opt.updates(ones(2))


def test_a_bound_step_sees_new_values_hyperparameters_and_loaded_state(backend):
    run, grads = Run(backend, [ones(2)], normalized()), backend.put([ones(2)])
    with run.changes_nothing():
        bound = run.opt.bind(grads)
    assert bound() == {"total": 2}
    saved = run.opt.state_dict()
    overwrite(grads[0], [-4, 2])
    run.opt.hyper["lr"] = 1.0
    assert bound() == {"total": -2}
    assert_same(run.params, [1 - 2 * floats(1, 2.5)])
    run.step([ones(2)])
    run.opt.load_state_dict(saved)
    bound()
    assert_same((run.params, run.counts), ([1 - floats(1, 2.5)], [2]))


def test_a_bound_step_keeps_its_buffers_and_its_optimizer_alive(backend):
    p, grads = backend.put(ones(3)), {"p": backend.put(ones(3))}
    bound = backend.optimizer({"p": p}, momentum()).bind(grads)
    buffer = weakref.ref(grads.pop("p"))
    gc.collect()
    bound()
    assert_same(backend.get(p), ones(3) / 2)
    del bound
    gc.collect()
    assert buffer() is None


def test_several_bound_steps_take_turns(backend):
    run = Run(backend, [ones(3), ones(3)], momentum(lr=1.0, beta=0.0))
    trees = [[ones(3), ones(3)], [ones(3) * 10, ones(3) * 20], [None, ones(3) * 100]]
    for step in [run.opt.bind(run.put(grads)) for grads in trees] * 5:
        step()
    assert_same((run.params, run.counts), ([ones(3) * -54, ones(3) * -604], [10, 15]))


def test_a_dropped_optimizer_frees_its_parameters_and_state_without_the_collector(backend):
    gc.disable()
    try:
        run = Run(backend, ones(3), normalized())
        run.step(ones(3), times=4)
        state = run.opt.state["0"]["m"]
        while getattr(state, "base", None) is not None:
            state = state.base
        kept = [weakref.ref(run.live), weakref.ref(state)]
        del run, state
        assert [reference() is None for reference in kept] == [True, True]
    finally:
        gc.enable()


def test_tensors_that_differ_only_in_dtype_each_read_their_own_eps():
    params = [np.ones(2, dtype) for dtype in ("float16", "float32", "float64")]
    fo.Optimizer(params, fo.rule(lambda p, g, s: p.eps)).step([p.copy() for p in params])
    assert [p[0] for p in params] == [np.finfo(p.dtype).eps for p in params]
