"""Reductions and state of every extent, reports, and the passes that they cost."""

import tracemalloc

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, normalized, ones, view, whole_numbers

import fusedopt as fo

REFERENCES = {
    "sum": np.sum,
    "mean": np.mean,
    "amax": np.amax,
    "norm": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
}


def reducing(per="tensor"):
    """An axis comes from a closure, as a number among the hyperparameters is known only at run time."""

    @fo.rule
    def keep_each(p, g, s):
        s.init(per=per, **dict.fromkeys(REFERENCES, 0.0))
        for name in REFERENCES:
            setattr(s, name, getattr(fo, name)(g, per=per))
        return s.amax - g

    return keep_each()


def axes_of(per, ndim):
    if isinstance(per, int):
        return tuple(axis for axis in range(ndim) if axis != per % ndim)
    return {"row": -1, "column": -2, "tensor": None}[per]


def assert_reduced(run, name, g, per):
    how = {"axis": axes_of(per, g.ndim), "keepdims": per != "tensor"}
    state = run.backend.get(dict(run.opt.state[name]))
    for slot, reference in REFERENCES.items():
        expected = reference(g.astype(np.float64), **how)
        assert state[slot].shape == expected.shape
        np.testing.assert_allclose(state[slot], expected, rtol=1e-7, err_msg=f"{slot} of {g.shape}")
    assert state["sum"].dtype == (np.float64 if per == "tensor" else np.float32)
    assert_same(run.params[int(name)], np.amax(g, **how) - g)


@pytest.mark.parametrize("per", ["row", "column", 0, -1, "tensor"])
def test_each_extent_reduces_the_axes_that_it_names(backend, per):
    g = whole_numbers((3, 5, 7, 19))
    run = Run(backend, [g * 0], reducing(per=per))
    run.step([g])
    assert_reduced(run, "0", g, per)


@pytest.mark.parametrize("per", ["row", "column", 0, 1, -1, "tensor"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_reductions_hold_for_shapes_that_are_thin_or_span_tiles(per, order):
    shapes = [(1, 1), (1, 33), (33, 1), (2, 40_001), (20_001, 3), (301, 1, 130), (2, 300, 70)]
    grads = [whole_numbers(shape) - 9 for shape in shapes]
    run = Run(HOST, [np.zeros_like(g, order=order) for g in grads], reducing(per=per))
    run.step(grads)
    for i, g in enumerate(grads):
        assert_reduced(run, str(i), g, per)


def test_nan_reaches_every_reduction_of_its_own_row_only(backend):
    g = whole_numbers((3, 5, 7, 19))
    g[0, 0, 0, 0] = g[1, 1, 1, 18] = np.nan
    g[2, 2, 2] = -np.inf
    run = Run(backend, [np.zeros_like(g)], reducing(per="row"))
    run.step([g])
    with np.errstate(invalid="ignore"):
        assert_reduced(run, "0", g, "row")


def test_the_models_reductions_span_groups_dtypes_and_counts_but_not_absent_tensors(backend):
    params = {"a": ones(3), "b": np.ones((2, 2)), "c": ones(2), "empty": ones(0)}
    run = Run(backend, params, {"a": reducing(per="model"), "*": reducing(per="model")})
    run.step({"a": ones(3), "b": None, "c": None, "empty": None})
    run.step({"a": floats(1, 2, -2), "b": np.array([[4.0, 0], [0, 0]]), "c": None, "empty": ones(0)})
    expected = {"sum": 5, "mean": 5 / 7, "amax": 4, "norm": 5}
    assert_same([run.state["a"], run.state["b"]], [expected | {"step": 2}, expected | {"step": 1}])
    assert_same(run.params, {"a": floats(3, 2, 6), "b": np.array([[0, 4], [4, 4]]), "c": ones(2), "empty": ones(0)})


def test_only_tensors_that_reach_a_model_reduction_share_it():
    @fo.rule
    def by_rank(p, g, s):
        if p.ndim == 1:
            return fo.sum(g, per="model")
        return fo.sum(g, per="model") * 10

    params = [ones(2), ones(3), ones(2, 2), ones(1, 1, 3), ones(9)]
    run = Run(HOST, params, {"4": fo.rule(lambda p, g, s: fo.sum(g, per="model"))(), "*": by_rank()})
    run.step(params)
    assert [p.flat[0] for p in run.params] == [5, 5, 70, 70, 9]


def test_the_models_state_moves_once_a_step_and_every_tensor_reads_the_old_value(backend):
    @fo.rule
    def shared(p, g, s):
        s.init(total=100.0, per="model")
        before = s.total
        s.total += fo.sum(fo.amax(g), per="model")
        return before

    run = Run(backend, [ones(2), ones(3), ones(4)], {"0": shared(), "*": shared()})
    run.step([ones(2), ones(3) * 2, None], times=2)
    run.step([None, ones(3), ones(4)])
    assert [p[0] for p in run.params] == [103, 106, 106]
    assert [slots["total"] for slots in run.state.values()] == [108] * 3


def test_reductions_of_reductions_and_factored_state(backend):
    def factored(g, rows, columns, mean):
        rows = 0.5 * rows + mean(g * g, "row")
        columns = 0.5 * columns + mean(g * g, "column")
        update = g / (rows / mean(rows, "column") * columns) ** 0.5
        return rows, columns, update / mean(update * update, "tensor") ** 0.5

    @fo.rule
    def rule(p, g, s):
        s.init(rows=1.0, per="row")
        s.init(columns=fo.mean(abs(p), per="column"), per="column")
        s.rows, s.columns, update = factored(g, s.rows, s.columns, fo.mean)
        return p - update

    p, *grads = whole_numbers((3, 2, 21, 37), dtype=np.float64)
    run, rows, columns = Run(backend, p, rule()), 1.0, abs(p).mean(-2, keepdims=True)
    for g in grads:
        run.step(g)
        rows, columns, update = factored(g, rows, columns, lambda x, per: x.mean(axes_of(per, 3), keepdims=True))
        p = p - update
    np.testing.assert_allclose(run.params, p, rtol=1e-11)


def test_reductions_of_nothing_give_no_nan():
    run = Run(HOST, [ones(0, 3), ones(3, 0)], reducing(per="row"))
    run.step([ones(0, 3), ones(3, 0)])
    zeros = np.zeros((3, 1))
    assert_same(run.state["1"], {"step": 1, "sum": zeros, "mean": zeros, "norm": zeros, "amax": zeros - np.inf})


def test_a_norm_survives_squares_that_float32_cannot_hold(backend):
    run = Run(backend, [ones(2), ones(2)], reducing())
    run.step([floats(3, 4) * 2**100, floats(3, 4) * 2.0**-100])
    assert [slots["norm"] for slots in run.state.values()] == [5 * 2.0**100, 5 * 2.0**-100]


@pytest.mark.parametrize("backend", ["llvm", "opencl"], indirect=True)
def test_a_sum_of_a_hundred_million_float32_values_is_accurate_and_repeats(backend):
    @fo.rule
    def total(p, g, s):
        s.report("total", g)
        return p

    row = np.random.default_rng(0).random(10**4, np.float32)
    g = view(backend, backend.put(row), lambda row: np.broadcast_to(row, (10**4, 10**4)))
    p = np.empty(g.shape, np.float32)  # never touched, so it takes no memory
    opt = backend.optimizer(p if backend.name == "llvm" else type(g)(g.queue, g.shape, g.dtype), total())
    first, second = (opt.step(g)["total"] for _ in range(2))
    assert first == second == pytest.approx(row.sum(dtype=np.float64) * 10**4, rel=1e-12)


def test_a_report_adds_up_over_its_own_extent(backend):
    @fo.rule
    def reporting(p, g, s, *, lr=0.25):
        s.report("clipped", abs(g) > 4)
        s.report("rows", fo.amax(g, per="row"))
        s.report("tensors", fo.amax(g))
        s.report("model", fo.amax(g, per="model"))
        s.report("rate", lr)
        s.report("twice", g)
        s.report("twice", p)
        return p

    grads = [whole_numbers((5, 9)), whole_numbers((3, 40), seed=1)]
    run = Run(backend, [ones(5, 9), ones(3, 40)], {"0": reporting(), "1": reporting()})
    report = run.step(grads)
    run.step([-grads[0], None])
    assert not report.skipped
    assert dict(report) == {
        "clipped": sum((abs(g) > 4).sum() for g in grads),
        "rows": sum(g.max(axis=1).sum() for g in grads),
        "tensors": sum(g.max() for g in grads),
        "model": max(g.max() for g in grads),
        "rate": 0.25,
        "twice": sum(g.sum() + g.size for g in grads),
    }
    assert report.get("absent") is None
    with pytest.raises(KeyError, match="Did you mean 'clipped'"):
        report["cliped"]


def test_a_report_exists_on_the_steps_that_make_it():
    @fo.rule
    def sometimes(p, g, s):
        if s.t % 2 == 0:
            s.report("size", g)
        return p

    run = Run(HOST, ones(3), sometimes())
    assert [dict(run.step(ones(3) * t)) for t in range(1, 5)] == [{}, {"size": 6}, {}, {"size": 12}]


def reports_and_keeps_a_norm(p, g, s):
    s.init(last=0.0, per="tensor")
    s.report("norm", fo.norm(g, per="model"))
    moved, s.last = p - g / (1 + s.last), fo.norm(g)
    return moved


@pytest.mark.parametrize(
    ("rule", "options", "traffic"),
    [
        (fo.rules.adam(), {}, [28]),
        (fo.rules.adam(), {"zero_grads": True}, [32]),
        (fo.rules.ema(fo.rules.clip_by_value(fo.rules.penalize(fo.rules.adam()))), {}, [36]),
        (fo.rule(reports_and_keeps_a_norm)(), {}, [12]),
        (fo.rule(lambda p, g, s: p - g * fo.norm(p) / fo.norm(g, per="model") + fo.sum(g, per="row"))(), {}, [8, 12]),
        (fo.rule(lambda p, g, s: p - g / fo.norm(g - fo.mean(g)))(), {}, [4, 4, 12]),
        (fo.rule(lambda p, g, s: (fo.norm(g), p - g)[1])(), {}, [12]),
        (fo.rules.adam(), {"skip_nonfinite": True}, [4, 28]),
        (fo.rules.clip_by_global_norm(fo.rules.adam()), {"skip_nonfinite": True}, [4, 28]),
    ],
)
def test_a_rule_takes_the_fewest_passes(rule, options, traffic):
    p = ones(64, 4096)
    opt = fo.Optimizer(p, rule, backend="numpy", **options)
    for _ in range(2):
        opt.step(ones(64, 4096))
    assert [round(k.bytes_per_element) for k in opt.kernels()[: len(traffic)]] == traffic
    assert not any(round(k.bytes_per_element) for k in opt.kernels()[len(traffic) :])


@pytest.mark.parametrize(("rule", "slots"), [(normalized(), 2), (reducing(per="column"), 0), (reducing(per="row"), 0)])
def test_no_temporary_is_the_size_of_a_parameter(rule, slots):
    p, g = ones(2, 2000, 4000)
    Run(HOST, p[:600, :100], rule).step(g[:600, :100])
    tracemalloc.start()
    try:
        fo.Optimizer(p, rule).step(g)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert slots <= peak / p.nbytes < slots + 0.1


def test_a_total_of_the_model_stays_one_however_often_its_line_is_traced():
    @fo.rule
    def through_a_builtin(p, g, s):
        return sum(fo.sum(x, per="model") for x in [g]) + 0 * p.size

    grads = [ones(size) for size in range(1, 41)]
    run = Run(HOST, grads, through_a_builtin())
    run.step(grads)
    assert {p[0] for p in run.params} == {820}


def test_one_call_that_reduces_the_model_in_two_ways_keeps_two_totals():
    @fo.rule
    def chosen(p, g, s, *, kind):
        return getattr(fo, kind)(g, per="model")

    run = Run(HOST, [ones(2), ones(2)], {"0": chosen(kind="amax"), "1": chosen(kind="sum")})
    run.step([floats(1, 2), floats(10, 20)])
    assert [p[0] for p in run.params] == [2, 30]


def test_ones_like_has_the_extent_of_its_argument_and_is_a_constant_start(backend):
    @fo.rule
    def counting(p, g, s):
        s.init(m=np.ones_like(g))
        return s.m * np.sum(np.ones_like(g)) + 100 * np.sum(np.zeros_like(fo.sum(g, per="row")) + 1)

    run = Run(backend, ones(2, 3), counting(), state_dtype="bfloat16")
    run.step(ones(2, 3))
    assert (run.params == 206).all()
    assert run.state["0"]["m"].dtype == "bfloat16"


def test_unrelated_totals_do_not_wait_for_each_other_whatever_the_tensors_axes(backend):
    @fo.rule
    def reporting(p, g, s):
        s.init(a=2.0, per=-1 if p.ndim else "tensor")
        s.report("a", fo.mean(s.a + 1, per="model"))
        return p - g

    run = Run(backend, [ones(3), ones()], reporting(), skip_nonfinite=True)
    assert run.step([floats(1, 2, 3), ones()])["a"] == 3
    assert [p.tolist() for p in run.params] == [[0, -1, -2], 0]


def test_totals_that_really_wait_for_each_other_are_refused():
    @fo.rule
    def crossed(p, g, s):
        for kind in (fo.sum, fo.amax) if p.ndim == 1 else (fo.amax, fo.sum):
            g = g * (fo.sum(g, per="model") if kind is fo.sum else fo.amax(g, per="model"))
        return p - g

    run = Run(HOST, [ones(3), ones(2, 2)], crossed())
    with pytest.raises(fo.RuleError, match="different orders"):
        run.step([ones(3), ones(2, 2)])
    assert all((p == 1).all() for p in run.params)
